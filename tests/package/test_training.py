import copy

import pytest
import torch
from package.interpreted import interpreted, program_for
from plans import FREE_LINKS, is_split
from torch import nn
from toys import batch, eager_ranks, mlp, regression_step

import shardwise as sw
from shardwise.io.package import read_weights

PINS = {"model.0.weight": "S0", "model.2.weight": "S1"}
OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.05, fused=True),
    "AMSGrad": lambda parameters: torch.optim.Adam(parameters, lr=0.05, amsgrad=True),
    "tensor lr": lambda parameters: torch.optim.Adam(parameters, lr=torch.tensor(0.05), foreach=False),
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "dampened": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, dampening=0.5),
    "RAdam": lambda parameters: torch.optim.RAdam(parameters, lr=0.05),
    "NAdam": lambda parameters: torch.optim.NAdam(parameters, lr=0.05),
    "ASGD": lambda parameters: torch.optim.ASGD(parameters, lr=0.05),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.05),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, lr=0.05),
}


def assert_holds(program, model, optimizer):
    torch.testing.assert_close(sw.gather(program.model), model.state_dict())
    torch.testing.assert_close(sw.gather(program.optimizer)["state"], optimizer.state_dict()["state"])


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


@pytest.mark.full(but=["AdamW"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_loaded_step_trains_as_one_device_does(ranks, name):
    def run():
        model = mlp()
        optimizer = OPTIMIZERS[name](model.parameters())
        program = program_for(regression_step, (model, optimizer, batch(0)), pins=PINS)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (program.optimizer, optimizer)]
        for seed in range(8):  # The originals serve as the reference, so export cannot have changed them.
            torch.testing.assert_close(program(batch(seed)), regression_step(model, optimizer, batch(seed)))
            for scheduler in schedulers:
                scheduler.step()
        assert_holds(program, model, optimizer)
        assert is_split(program.plan) and program.model.get_parameter("0.weight").local.shape == (5, 6)

    ranks(2, run)


def test_export_changes_nothing():
    model = mlp()
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for steps in (0, 1):
        before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()))
        attributes = set(vars(optimizer))
        program = program_for(regression_step, (model, optimizer, batch(0)))
        after = model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert set(vars(optimizer)) == attributes and all(p.grad is None for p in model.parameters())
        assert program.optimizer.param_groups[0]["lr"] == 0.05 * 0.5**steps
        torch.testing.assert_close(program(batch(1)), regression_step(model, optimizer, batch(1)))
        assert_holds(program, model, optimizer)
        scheduler.step()


def test_a_schedule_may_start_at_zero_and_move_the_betas():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    program = program_for(regression_step, (model, optimizer, batch(0)))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9) for o in (program.optimizer, optimizer)]
    for seed in range(6):
        torch.testing.assert_close(program(batch(seed)), regression_step(model, optimizer, batch(seed)))
        for scheduler in schedulers:
            scheduler.step()
    assert_holds(program, model, optimizer)


@pytest.mark.full
def test_gradients_accumulate_between_calls_of_several_shapes(ranks):
    def step(model, optimizer, x, update):
        loss = model(x).square().mean()
        loss.backward()
        if update:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def run():
        model = mlp()
        optimizer = adamw(model)
        calls = [(8, False), (8, True), (5, True)]
        program = program_for(step, *[(model, optimizer, batch(0, rows), update) for rows, update in calls], pins=PINS)
        shard = program.model.get_parameter("0.weight").local
        for seed, (rows, update) in enumerate(calls[index] for index in (0, 0, 1, 2, 0, 2, 1)):
            x = batch(seed, rows)
            torch.testing.assert_close(program(x, update), step(model, optimizer, x, update))
        assert_holds(program, model, optimizer)
        assert program.model.get_parameter("0.weight").local is shard

    ranks(2, run)


def test_tied_frozen_and_running_state(ranks):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.frozen = nn.Embedding(11, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)
            self.head, self.unused = nn.Linear(8, 11, bias=False), nn.Linear(2, 2)
            self.head.weight = self.embed.weight
            self.frozen.requires_grad_(False)
            self.register_buffer("offset", torch.arange(1.0, 2).expand(8), persistent=False)

        def forward(self, ids):
            return self.head(self.frozen(self.norm(self.embed(ids))) + self.offset)

    def run():
        torch.manual_seed(0)
        model, ids = Model(), torch.tensor([0, 10, 3, 3, 7])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
        program = program_for(regression_step, (model, optimizer, ids), pins={"model.embed.weight": "S0", "x": "S0"})
        with pytest.raises(IndexError, match="No state was changed"):
            program(ids + 1)
        for _ in range(3):
            torch.testing.assert_close(program(ids), regression_step(model, optimizer, ids))
        assert_holds(program, model, optimizer)
        state = sw.gather(program)
        assert list(state) == [*(f"model.{key}" for key in model.state_dict()), "optimizer"]
        assert state["model.head.weight"] is state["model.embed.weight"]

    ranks(2, run)


def test_a_step_that_is_sharded_already_can_be_exported(ranks, tmp_path):
    def run():
        model, plain = mlp(), mlp()
        optimizer, plain_optimizer = adamw(model), adamw(plain)
        step = eager_ranks(regression_step, pins=PINS)
        torch.testing.assert_close(step(model, optimizer, batch(0)), regression_step(plain, plain_optimizer, batch(0)))
        with interpreted():
            step.export(tmp_path / "step.swpkg", model, optimizer, batch(0))
        weights = read_weights(tmp_path / "step.swpkg", "model")
        torch.testing.assert_close(weights, plain.state_dict())
        torch.testing.assert_close(step(model, optimizer, batch(1)), regression_step(plain, plain_optimizer, batch(1)))

    ranks(2, run)


@pytest.mark.full
def test_state_dicts_move_between_programs_and_plain_objects(ranks):
    def run():
        model = mlp()
        optimizer = adamw(model)
        first, second, third = (
            program_for(regression_step, (model, optimizer, batch(0)), pins=pins)
            for pins in (PINS, {"model.0.weight": "S1"}, PINS)
        )
        for seed in range(2):
            torch.testing.assert_close(first(batch(seed)), regression_step(model, optimizer, batch(seed)))
        second.load_state_dict(first.state_dict())
        third.model.load_state_dict(model.state_dict())
        third.optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        first.load_state_dict(sw.gather(first))
        expected = regression_step(model, optimizer, batch(2))
        for program in (first, second, third):
            torch.testing.assert_close(program(batch(2)), expected)
            assert_holds(program, model, optimizer)

    ranks(2, run)


def test_state_that_does_not_fit_is_refused():
    model = mlp()
    optimizer = adamw(model)
    program = program_for(regression_step, (model, optimizer, batch(0)))
    state = sw.gather(program) | {"model.0.bias": torch.zeros(3), "model.2.bias": torch.zeros(4), "extra": 1}
    with pytest.raises(ValueError, match=r"extra is unexpected; model.0.bias has shape \[3\], not \[10\]"):
        program.load_state_dict(state)
    assert_holds(program, model, optimizer)

    group = program.optimizer.param_groups[0]
    group["amsgrad"] = True
    with pytest.raises(sw.Error, match="amsgrad is True, but was False at export"):
        program(batch(0))
    group |= {"amsgrad": False, "weight_decay": 0.0}
    with pytest.raises(ValueError, match=r"weight_decay is 0.0, not 0.01"):
        program(batch(0))
    group["weight_decay"] = 0.01
    with pytest.raises(sw.Error, match="Call the program instead"):
        program.optimizer.step()
    program(batch(0))
    program.model.double()
    with pytest.raises(sw.Error, match=r"model.0.weight to be float32\[10, 6\] on cpu, but it has become float64"):
        program(batch(0))


class Recurrent(nn.Module):
    """Assigns to its attributes: a tensor that appears at the first call, and a flag."""

    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.is_warm = nn.LSTMCell(6, 4), None, False

    def forward(self, x):
        self.hidden = tuple(part.detach() for part in self.cell(x if self.is_warm else 2 * x, self.hidden))
        self.is_warm = True
        return self.hidden[0]


def test_attributes_that_a_step_assigns_carry_over(ranks):
    def run():
        torch.manual_seed(0)
        model = Recurrent()
        program, resumed = (program_for(model, batch(0), pins={"cell.weight_ih": "S1"}) for _ in range(2))
        assert model.hidden is None and not model.is_warm
        for seed in range(3):
            torch.testing.assert_close(program(batch(seed)), model(batch(seed)))
        resumed.load_state_dict(sw.gather(program))
        torch.testing.assert_close(resumed(batch(3)), model(batch(3)))

    ranks(2, run)


def test_a_count_is_held_and_other_python_state_that_never_settles_is_refused():
    def step(model, x):
        model.calls += model.each
        return model(x) * (model.calls if model.each == 1 else 1)

    model = mlp()
    model.calls, model.each = 0, 1
    program = program_for(step, (model, batch(0)))
    for count in range(1, 20):
        torch.testing.assert_close(program(batch(0)), model(batch(0)) * count)
    assert model.calls == 0
    model.calls, model.each = "", "a"
    with pytest.raises(sw.CaptureError, match=r"every call gives model.calls a new Python value"):
        program_for(step, (model, batch(0)))


def test_a_method_holds_its_object():
    class Trainer:
        def __init__(self):
            self.model, self.scale, self.total = mlp(), 2.0, torch.zeros(())
            self.optimizer = adamw(self.model)

        def plain(self, x):
            loss = regression_step(self.model, self.optimizer, x * self.scale).detach()
            self.total = self.total + loss
            return self.total

        step = sw.compile(plain, hardware=FREE_LINKS)

    trainer = Trainer()
    with interpreted() as path:
        trainer.step.export(path, batch(0))
        program = sw.load_program(path)
    for seed in range(3):
        torch.testing.assert_close(program(batch(seed)), trainer.plain(batch(seed)))
    torch.testing.assert_close(program.state_dict()["self.total"], trainer.total)
    torch.testing.assert_close(program.optimizer.state_dict()["state"], trainer.optimizer.state_dict()["state"])

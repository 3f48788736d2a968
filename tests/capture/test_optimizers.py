import copy
import inspect
from functools import partial

import pytest
import torch
from plans import is_split
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from toys import batch, mlp, regression_step, simulated, trace_count, train_both

import shardwise as sw

BATCHES = [batch(seed) for seed in range(4)]
PINS = {"model.0.weight": "S0", "model.2.weight": "S1"}
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "sgd momentum": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "sgd dampening": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, foreach=True),
    "sgd fused": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True, maximize=True),
    "adam": partial(optim.Adam, amsgrad=True, weight_decay=0.1, foreach=True),
    "adam tensor lr": lambda params: optim.Adam(params, lr=torch.tensor(0.01)),
    "adamw fused": partial(optim.AdamW, fused=True),
    "adamax": optim.Adamax,
    "adadelta": optim.Adadelta,
    "adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.5),
    "adagrad fused": partial(optim.Adagrad, fused=True),
    "adafactor": partial(optim.Adafactor, weight_decay=0.1),
    "asgd": partial(optim.ASGD, t0=1.0),
    "nadam": partial(optim.NAdam, weight_decay=0.1, decoupled_weight_decay=True),
    "radam": optim.RAdam,
    "rmsprop": partial(optim.RMSprop, centered=True, momentum=0.5),
    "rprop": optim.Rprop,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_follows_one_device(name):
    step = simulated(regression_step, 3, pins=PINS)
    train_both(step, regression_step, mlp(), lambda model: OPTIMIZERS[name](model.parameters()), BATCHES * 2)
    assert trace_count(step) <= 3


KERNELS = [
    (kind, kernel)
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    for kernel in ("foreach", "fused")
    if kernel in inspect.signature(kind).parameters
]


@pytest.mark.parametrize(("kind", "kernel"), KERNELS)
def test_every_kernel_with_groups_and_a_scheduler(kind, kernel):
    def make(model):
        first, second = ({"params": layer.parameters()} for layer in (model[0], model[2]))
        return kind([first, second | {"lr": 0.02, "maximize": True}], lr=0.01, **{kernel: True})

    def schedule(_, optimizer):
        return lr_scheduler.ExponentialLR(optimizer, 0.5).step

    step = simulated(regression_step, pins=PINS)
    train_both(step, regression_step, mlp(), make, BATCHES, schedule)
    assert trace_count(step) <= 2


def test_state_that_is_loaded_or_extended_between_steps_is_followed():
    def change(model, optimizer):
        start = copy.deepcopy(optimizer.state_dict())
        changes = [
            lambda: optimizer.load_state_dict(start),
            lambda: optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.1}),
            lambda: optimizer.state[model[0].weight]["step"].fill_(7),
            lambda: None,
        ]
        return lambda: changes.pop(0)()

    step = simulated(regression_step, pins=PINS)
    train_both(step, regression_step, mlp(), lambda model: optim.Adam(model[0].parameters()), BATCHES, change)


def test_muon_follows_one_device():
    model = mlp()
    optimizer = optim.Muon([model[0].weight, model[2].weight])
    step = simulated(regression_step, pins=PINS)
    for data in BATCHES[:2]:  # It works in bfloat16, so the tolerance has to follow the rounding.
        assert is_split(step.check(model, optimizer, data).plan)
        step(model, optimizer, data)


def test_an_optimizer_of_the_users_own():
    class SignMomentum(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.01})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    if not state:
                        state.update(count=0, average=torch.zeros_like(p))
                    state["count"] += 1
                    torch._foreach_lerp_([state["average"]], [p.grad], 0.5)
                    p.data -= group["lr"] / state["count"] * state["average"].sign()

    step = simulated(regression_step, pins=PINS)
    train_both(step, regression_step, mlp(), lambda model: SignMomentum(model.parameters()), BATCHES)
    assert trace_count(step) == 2


@pytest.mark.parametrize("make", [optim.AdamW, partial(optim.SGD, momentum=0.9)])
def test_the_first_step_runs_the_same_program_as_the_rest(make):
    model = mlp()
    step, optimizer = simulated(regression_step), make(model.parameters())
    before = step.plan(model, optimizer, BATCHES[0])
    assert not optimizer.state
    step(model, optimizer, BATCHES[0])
    assert step.plan(model, optimizer, BATCHES[0]).fingerprint == before.fingerprint


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 4),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=10),
    ],
)
def test_schedulers_need_no_new_trace(schedule):
    def groups(model):
        return optim.AdamW([{"params": model[0].parameters(), "weight_decay": 0}, {"params": model[2].parameters()}])

    step = simulated(regression_step, pins=PINS)
    train_both(step, regression_step, mlp(), groups, BATCHES * 2, lambda _, optimizer: schedule(optimizer).step)
    assert trace_count(step) == 2  # Before and after the optimizer has state.


def test_frozen_and_unused_parameters_stay_as_they_are():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.unused, self.live = (
                nn.Linear(6, 6).requires_grad_(False),
                nn.Linear(6, 6),
                nn.Linear(6, 4),
            )

        def forward(self, x):
            return self.live(self.frozen(x))

    def step_keeping_grads(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    model = Model()
    before = copy.deepcopy(model)
    step = simulated(step_keeping_grads, pins={"model.*.weight": "S0"})
    _, optimizer = train_both(step, step_keeping_grads, model, lambda m: optim.AdamW(m.parameters()), BATCHES)
    for name in ("frozen", "unused"):
        layer = getattr(model, name)
        assert torch.equal(layer.weight, getattr(before, name).weight)
        assert layer.weight.grad is None and layer.weight not in optimizer.state
    assert model.live.weight.grad is not None


def test_a_parameter_that_is_unfrozen_later_counts_its_own_steps():
    def thaw(model, _):
        model[0].requires_grad_(False)
        return lambda: model[0].requires_grad_(True)

    step = simulated(regression_step, pins=PINS)
    model, optimizer = train_both(step, regression_step, mlp(), lambda m: optim.Adam(m.parameters()), BATCHES, thaw)
    assert [optimizer.state[layer.weight]["step"] for layer in (model[0], model[2])] == [3, 4]


def test_tied_weights_are_one_parameter_with_both_names():
    def tied_step(model, optimizer, ids):
        loss = nn.functional.cross_entropy(model(ids), ids.flip(0))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11, bias=False))
    model[1].weight = model[0].weight
    step, ids = simulated(tied_step, pins={"model.1.weight": "S0"}), torch.tensor([0, 10, 5, 6, 5])
    state = train_both(step, tied_step, model, lambda m: optim.SGD(m.parameters(), 0.5), [ids] * 3)
    layouts = step.plan(*state, ids).layouts
    assert layouts["model.0.weight"] == layouts["model.1.weight"] == "S0"
    assert model[0].weight is model[1].weight


@pytest.mark.parametrize(("kind", "norm"), [(2, 13), (torch.inf, 12)])
def test_clipping_sees_split_and_replicated_gradients_once(kind, norm):
    def clip(model):
        ((model[0] * torch.tensor([3.0, 4.0])).sum() + 12 * model[1].sum()).backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 1.0, kind)

    model = nn.ParameterList([torch.ones(2), torch.ones(1)])
    step = simulated(clip, pins={"model.0": "S0", "model.1": "R"})
    assert is_split(step.plan(model))
    assert step(model) == norm
    torch.testing.assert_close(torch.cat([p.grad for p in model]), torch.tensor([3, 4, 12]) / norm)


def test_gradients_accumulate_over_calls():
    def micro_step(model, optimizer, given):
        x, is_last = given
        (model(x).square().mean() / 2).backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    batches = [(x, index % 2 == 1) for index, x in enumerate(BATCHES)]
    train_both(simulated(micro_step, pins=PINS), micro_step, mlp(), lambda m: optim.Adam(m.parameters()), batches)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "bfloat16"])
def test_short_floats(weights):
    def mixed_step(model, optimizer, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=weights == torch.float32):
            output = model(x)
        output.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return output

    model, x = mlp().to(weights), BATCHES[0].to(weights)
    step, optimizer = simulated(mixed_step, pins=PINS), optim.AdamW(model.parameters())
    for _ in range(2):
        assert is_split(step.check(model, optimizer, x).plan)
        assert step(model, optimizer, x).dtype == torch.bfloat16
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == weights


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_recomputes_the_same_dropout_mask(reentrant):
    def gradients(model, x, recompute):
        again = partial(checkpoint, model[1:], use_reentrant=reentrant)
        (again if recompute else model[1:])(model[0](x)).square().sum().backward()
        grads = [p.grad for p in model.parameters()]
        model.zero_grad()
        return grads

    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2))
    step, results = simulated(gradients, pins={"x": "S0"}), []
    for recompute in (False, True):
        torch.manual_seed(1)
        results.append(step(model, BATCHES[0], recompute))
    torch.testing.assert_close(*results)
    assert is_split(step.check(model, BATCHES[0], True).plan)


def test_gradient_hooks_run():
    model = mlp()
    step, optimizer = simulated(regression_step, pins=PINS), optim.SGD(model.parameters(), 0.1)
    step(model, optimizer, BATCHES[0])
    model[0].weight.register_hook(lambda grad: grad * 0)
    before = sw.gather(model)
    step(model, optimizer, BATCHES[0])
    assert torch.equal(model[0].weight, before["0.weight"])
    assert not torch.equal(model[2].weight, before["2.weight"])
    assert is_split(step.plan(model, optimizer, BATCHES[0]))


def test_no_tensor_is_mistaken_for_a_freed_stand_in():
    """Stand-ins are known by their ids, which Python hands out again."""

    class Remembering(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["zeros"] = torch.zeros_like(parameter)
                for key in range(8):
                    self.state[parameter][key] = parameter + key

    model = torch.nn.ParameterList(torch.randn(20, 2).unbind())
    optimizer = Remembering(model.parameters(), {})
    simulated(lambda model, optimizer: optimizer.step(), 1)(model, optimizer)
    for parameter in model:
        expected = {"zeros": torch.zeros(2)} | {key: parameter + key for key in range(8)}
        torch.testing.assert_close(optimizer.state[parameter], expected)


@pytest.mark.parametrize("steps_the_wrapper", [False, True])
def test_a_wrapper_that_shares_an_optimizers_state_counts_each_step_once(steps_the_wrapper):
    model = mlp()
    inner = optim.Adam(model.parameters())
    wrapper = copy.copy(inner)  # As Lightning makes one.
    step = simulated(lambda model, used, other, x: regression_step(model, used, x), pins=PINS)
    for x in BATCHES:
        step(model, *([wrapper, inner] if steps_the_wrapper else [inner, wrapper]), x)
    assert wrapper.state is inner.state and {state["step"].item() for state in inner.state.values()} == {len(BATCHES)}

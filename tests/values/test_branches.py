"""Python that branches on tensors."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from package.interpreted import program_for
from plans import FREE_LINKS
from torch import nn
from torch.testing import assert_close
from toys import assert_same_state, batch, eager_ranks, mlp, simulated
from values.twins import PINS, follow, loss_of, sgd, update

import shardwise as sw
from shardwise.backends import simulator

BAD = batch(0).index_fill(0, torch.tensor([7]), torch.nan)
MIXED = [batch(0), BAD, batch(1), batch(2), BAD, BAD, batch(3)]


def skipping(model, optimizer, x):
    (loss := loss_of(model, x)).backward()
    if is_fine := bool(nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()):
        optimizer.step()
    optimizer.zero_grad()
    return loss.item(), is_fine


def returning_early(model, optimizer, x):
    loss = loss_of(model, x)
    if torch.isnan(loss):
        return None
    update(optimizer, loss)
    return loss.detach()


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)


@pytest.mark.parametrize("step", [skipping, returning_early])
@pytest.mark.parametrize("first", [0, 1])
def test_each_path_is_traced_once(step, first):
    stats = follow(step, MIXED[first:], plain_sgd)[0]
    assert stats.traces == 2 and "the way that the step goes at" in stats.reasons[0]


@pytest.mark.full
def test_real_ranks_take_one_path_when_only_one_has_the_bad_row(ranks):
    def run():
        ours, theirs = ((m, torch.optim.AdamW(m.parameters())) for m in (mlp(), mlp()))
        step = sw.compile(skipping, pins=PINS, hardware=FREE_LINKS)
        for x in MIXED:
            own = sw.from_local(x.chunk(2)[dist.get_rank()])
            assert_close(step(*ours, own), skipping(*theirs, x), equal_nan=True, rtol=1e-5, atol=1e-6)
        assert_same_state(ours, theirs)
        return sw.stats(step).programs

    assert ranks(2, run, timeout=280) == [2, 2]


def halving(model, x):
    y, count = model(x), 0
    while y.abs().max() > 0.05:
        y, count = y / 2, count + 1
    return y, count


FUNCTIONS = {
    "while": halving,
    "max and min": lambda model, x: (max(model(x).sum(), x.sum()), min(model(x).mean(), 0.0)),
    "cond": lambda model, x: torch.cond(model(x).sum() > x[0, 0], lambda y: y.sin(), lambda y: y * 2, (x,)),
    "and, or, not": lambda model, x: x + 1 if not model(x).sum() < 0 or (x[0, 0] > 0 and x[0, 1] > 0) else x,
    "a number compared": lambda model, x: (model(x).sum().item() > x[0, 0].item(), (x[0, 0] > 0).item()),
    "equal and in": lambda model, x: (torch.equal(x, x.abs()), torch.allclose(model(x), model(x)), 0 in x.argmax(1)),
    "a size": lambda model, x: (x[: int(model(x).argmax() % 2) + 1], x[:, : x[0].argmax() % 2]),
    "an index that the branch protects": lambda model, x: (
        x[i] if (i := (model(x)[:2, 0] * 40).long().abs()).max() < 8 else x
    ),
}


@pytest.mark.filterwarnings("ignore:sw.compile has traced")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_control_flow(name):
    function, model = torch.no_grad()(FUNCTIONS[name]), mlp()
    step, batches = simulated(function, pins=PINS), [batch(seed) * (seed + 0.1) for seed in range(5)]
    for x in batches:
        assert_close(step(model, x), function(model, x))
    traces = sw.stats(step).traces
    for x in batches:
        assert_close(step(model, x), function(model, x))
    assert sw.stats(step).traces == traces and step.plan(model, x).layouts["model.0.weight"] == "S0"


class Diverged(Exception):
    pass


@pytest.mark.parametrize("starts_badly", [False, True])
def test_an_error_on_the_true_path_is_raised_and_changes_nothing(starts_badly):
    def step(model, optimizer, x):
        update(optimizer, loss := loss_of(model, x))
        if not (loss < 5 and loss.item() > 0):
            raise Diverged("the loss is too large")

    compiled, ours, theirs = simulated(step, pins=PINS), *((m, sgd(m)) for m in (mlp(), mlp()))
    for x in [batch(0), BAD, batch(1)][starts_badly:]:
        if x is BAD:
            with pytest.raises(Diverged, match="too large"):
                compiled(*ours, x)
        else:
            compiled(*ours, x)
            step(*theirs, x)
        assert_same_state(ours, theirs)


def test_a_message_with_a_value_is_eagers_and_later_calls_are_one_graph():
    def step(model, x):
        if not (loss := loss_of(model, x)) < 5:
            raise Diverged(f"the loss is {loss.item():.2f}")
        return loss.item()

    compiled, model = simulated(step, fullgraph=False, pins=PINS), mlp()
    for _ in range(2):
        assert compiled(model, batch(0)) == pytest.approx(step(model, batch(0)))
        with pytest.raises(Diverged, match="the loss is nan"):
            compiled(model, BAD)
    assert sw.stats(compiled).eager == []


@pytest.mark.filterwarnings("ignore:sw.compile runs")
def test_a_path_that_cannot_be_traced_runs_as_python():
    def step(model, x):
        return model(x).detach().numpy() if model(x).sum() > x[0, 0] - 1 else x

    compiled, model = simulated(step, fullgraph=False), mlp()
    for x in (batch(0) + 100, batch(0) - 100):
        assert_close(compiled(model, x), step(model, x))


@pytest.mark.parametrize("random_side", ["both", "guessed", "true"])
def test_a_wrong_guess_draws_no_extra_random_numbers(random_side):
    def side(x, is_true):
        return torch.dropout(x, 0.5, True) if random_side in ("both", "true" if is_true else "guessed") else x + 1

    def guessing(model, x):
        return side(x, bool(model(x).sum().isnan()))

    results = []
    for function in (guessing, lambda model, x: side(x, True)):
        step, model = simulated(function), mlp()
        torch.manual_seed(0)
        results.append((step(model, BAD), torch.rand(1)))
    assert_close(*results, equal_nan=True, rtol=0, atol=0)


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        kept = [not torch.rand([]) < 0.3 for _ in self.layers]
        for layer, is_kept in zip(self.layers, kept, strict=True):
            x = x + layer(x) if is_kept else x
        return x, kept


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:sw.compile has traced")
def test_layer_drop_on_ranks_with_different_seeds(ranks):
    def run():
        torch.manual_seed(0)
        module, paths = eager_ranks(model := LayerDrop(), pins={"layers.0.weight": "S0"}), []
        plain = copy.deepcopy(model)
        torch.manual_seed(dist.get_rank())
        for _ in range(12):
            y, kept = module(expected := batch(0).requires_grad_())
            for layer, is_kept in zip(plain.layers, kept, strict=True):
                expected = expected + layer(expected) if is_kept else expected
            assert_close(y, expected)
            torch.autograd.backward([y.sum(), expected.sum()])
            assert_close(
                [p.grad if p.grad is None else sw.gather(p.grad) for p in model.parameters()],
                [p.grad for p in plain.parameters()],
            )
            model.zero_grad()
            plain.zero_grad()
            paths.append(tuple(kept))
        return paths

    first, second = ranks(2, run)
    assert first == second and len(set(first)) > 2


@pytest.mark.full(but=["False"])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(fused):
    def step(model, optimizer, scaler, x):
        scaler.scale(loss := loss_of(model, x)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item(), scaler.get_scale()

    def adam(model):
        return torch.optim.Adam(model.parameters(), fused=fused)

    stats, ours, theirs = follow(step, MIXED * 2, adam, lambda _: [torch.amp.GradScaler("cpu", growth_interval=2)])
    assert ours[2].state_dict() == theirs[2].state_dict() and stats.traces <= 3, stats.reasons


def test_a_checkpointed_block_branches_alike_when_it_runs_again():
    def step(model, optimizer, x):
        def block(x):
            return y.sin() if (y := model(x)).sum() > x[0, 0] else y.exp().tanh()

        update(optimizer, torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False).sum())

    assert follow(step, [batch(0) + shift for shift in (50, -50, 50)], plain_sgd)[0].traces == 2


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:sw.compile has traced")
def test_paths_without_end_are_refused_with_the_line():
    def step(x):
        return x[: int(x[0])].sum()

    compiled = simulated(step, 1)
    with pytest.raises(sw.CaptureError, match=r"(?s)multiply without end.*x\[: int\(x\[0\]\)\]"):
        for n in range(40):
            assert compiled(torch.full((64,), float(n))) == n * n
    assert compiled(torch.full((64,), 29.0)) == 29 * 29

    def forever(x):
        while x > 0:
            x = x + 1

    with (
        mock.patch("shardwise.frontend.scalars.values.MOST_DECISIONS", 64),
        pytest.raises(sw.CaptureError, match="over 64 times"),
    ):
        simulated(forever, 1)(torch.ones(()))


def heavy():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


def on_the_data(model, optimizer, x):
    update(optimizer, loss_of(model, x * 2 if x[0, 0] > 5 else x))


def on_the_gradient(model, optimizer, x):
    loss_of(model, x).backward()
    if model[0].weight.grad.norm() + x[0, 0] < 5:
        optimizer.step()
    optimizer.zero_grad()


@pytest.mark.full
@pytest.mark.parametrize(("function", "pattern"), [(on_the_gradient, "in turn"), (on_the_data, "random")])
def test_two_paths_cost_little_more_than_the_one_that_is_taken(function, pattern):
    model, x, chance = heavy(), torch.randn(64, 64), random.Random(0)
    step, optimizer = simulated(function, 2, pins=PINS), plain_sgd(model)

    def products(step, values):
        with mock.patch.object(simulator, "run_node", wraps=simulator.run_node) as run_node:
            for value in values:
                x[0, 0] = value
                step(model, optimizer, x)
        return sum(call.args[0].op is torch.ops.aten.mm.default for call in run_node.call_args_list)

    values = [10 * (index % 2 if pattern == "in turn" else chance.random() < 0.5) for index in range(50)]
    products(step, values[:20])
    mixed, steady = products(step, values[20:]), 0
    for value in (0, 10):
        products(alone := simulated(function, 2, pins=PINS), [value] * 2)
        steady += products(alone, [value]) * values[20:].count(value)
    assert 0 < steady <= mixed <= 1.3 * steady


def test_check_follows_the_real_path_and_plan_says_what_it_assumes():
    model = mlp()
    step, state = simulated(returning_early, pins=PINS), (model, sgd(model))
    assert "the result" in step.check(*state, batch(0)).errors and "the result" not in step.check(*state, BAD).errors
    with torch.device("meta"):
        plan = step.plan(hollow := mlp(), sgd(hollow), torch.ones(8, 6))
    line = returning_early.__code__.co_firstlineno + 2
    assert plan.assumed == [f"False at {__file__}:{line}"] and "This is the default path" in str(plan)
    step(*state, batch(0))
    assert not step.plan(*state, batch(0)).assumed


def test_a_saved_plan_gives_its_layouts_to_the_other_paths():
    plan = simulated(returning_early, pins=PINS).plan(model := mlp(), sgd(model), batch(0))
    assert (
        follow(returning_early, MIXED, compiled=lambda f, pins: sw.compile(f, backend="simulator", plan=plan))[
            0
        ].programs
        == 2
    )


def test_a_path_that_the_data_rules_out_is_never_compiled(ranks):
    def run():
        x, step = torch.zeros(64, 64), eager_ranks(on_the_data, pins=PINS)
        x[0, 0], ours, theirs = 10, *((m, plain_sgd(m)) for m in (heavy(), heavy()))
        step(*ours, sw.from_local(x.chunk(2)[dist.get_rank()]))
        on_the_data(*theirs, x)
        assert_same_state(ours, theirs)
        return [compilation.is_built for compilation in step._programs._compilations]

    assert ranks(2, run) == [[True, False]] * 2


def test_a_package_holds_the_paths_that_it_was_shown(ranks):
    def run():
        ours, theirs = ((m, sgd(m)) for m in (mlp(), mlp()))
        both = program_for(skipping, (*ours, batch(0)), (*ours, BAD), pins=PINS)
        for x in MIXED:
            assert_close(both(x), skipping(*theirs, x), equal_nan=True, rtol=1e-5, atol=1e-6)
        assert_close(sw.gather(both.model), theirs[0].state_dict())
        one = program_for(skipping, (*ours, batch(0)), pins=PINS)
        with pytest.raises(ValueError, match=r"no code for the way that this call goes at .*test_branches.py:\d+"):
            one(BAD)
        assert_close(sw.gather(one.model), mlp().state_dict(), rtol=0, atol=0)
        assert one(batch(0))[1] is True

    ranks(2, run)


@pytest.mark.full
def test_a_package_holds_a_scheduler_and_a_scaler(ranks, tmp_path):
    def step(model, optimizer, scheduler, scaler, x):
        scaler.scale(loss := loss_of(model, x)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        return loss.item(), scheduler.last_epoch, scaler.get_scale()

    def state():
        optimizer = sgd(model := mlp())
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50), torch.amp.GradScaler("cpu")

    def run():
        ours, theirs = state(), state()

        def exported(model, optimizer, x):
            return step(model, optimizer, *ours[2:], x)

        program, resumed = (program_for(exported, (*ours[:2], batch(0)), pins=PINS) for _ in range(2))
        for seed in range(20):
            if seed == 3:
                sw.save(tmp_path / "saved", program=program)
                sw.load(tmp_path / "saved", program=(program := resumed))
            assert_close(program(batch(seed)), step(*theirs, batch(seed)), rtol=1e-4, atol=1e-6)
        assert ours[2].last_epoch == 0

    ranks(2, run)


def test_ranks_that_compare_with_different_numbers_fail_alike(ranks):
    def run():
        step = eager_ranks(lambda model, x, limit: model(x).sum().item() > limit, pins=PINS)
        with pytest.raises(sw.RankError, match="limit"):
            step(mlp(), batch(0), 100.0 * dist.get_rank() - 50)

    ranks(2, run)

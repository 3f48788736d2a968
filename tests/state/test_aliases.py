"""Tensors that share memory with state go on doing so when it is split, moved, gathered or filled."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from toys import batch, eager_ranks, mlp, regression_step, simulated

import shardwise as sw
from shardwise.tensor.geometry import Geometry
from shardwise.tensor.sharded import ShardedTensor

PINS = {"model.0.weight": "S0", "model.2.weight": "S1", "model.*.bias": "R"}
OTHER_PINS = {"model.0.weight": "S1", "model.2.weight": "R", "model.0.bias": "S0"}


def aliases_of(model, optimizer):
    weight = model[0].weight
    with torch.no_grad():
        without_grad = weight[1]
    views = [weight.data, weight.detach()[2:7, ::2], weight.data.t(), weight.data.view(-1)[5:], weight.data[:0]]
    views += [weight.data[3].expand(2, 6), model[2].weight.data.view(torch.complex64).conj(), without_grad]
    moments = [value.detach()[1:] for state in optimizer.state.values() for value in state.values()]
    return [model.state_dict(), optimizer.state_dict()["state"], views, moments, weight.chunk(2)[1].detach()]


def values(tree):
    with torch.no_grad():
        return sw.gather(tree)


def pair():
    """Two equal models, with optimizers that have state already."""
    pairs = [(model, torch.optim.SGD(model.parameters(), 0.1, 0.9)) for model in (mlp(), mlp())]
    for each in pairs:
        regression_step(*each, batch(0))
    return pairs


@pytest.mark.full(but=["2"])
@pytest.mark.parametrize("size", [2, 3])
def test_aliases_follow_through_every_change_of_layout(ranks, size, tmp_path):
    def run():
        ours, theirs = pair()
        first, second = eager_ranks(regression_step, pins=PINS), eager_ranks(regression_step, pins=OTHER_PINS)
        old_memory = weakref.ref(ours[0][0].weight.untyped_storage())
        taken = [[], []]

        def take_write_and_compare():
            for aliases, state in zip(taken, (ours, theirs), strict=True):
                aliases.append(aliases_of(*state))
                aliases[0][2][1].mul_(0.5)
                aliases[-1][0]["2.weight"].add_(0.1)
            assert_close(values([taken[0], ours[0]]), values([taken[1], theirs[0]]))

        for step in (first, second, first):
            take_write_and_compare()
            assert_close(step(*ours, batch(1)), regression_step(*theirs, batch(1)))
            assert type(ours[0][0].weight) is ShardedTensor and old_memory() is None
        with sw.gathered(ours[0]):
            take_write_and_compare()
            assert type(taken[0][0][0]["0.weight"]) is torch.Tensor
            old_memory = weakref.ref(ours[0][0].weight.untyped_storage())
        assert old_memory() is None
        sw.save(tmp_path, model=mlp(1))
        sw.load(tmp_path, model=ours[0])
        theirs[0].load_state_dict(mlp(1).state_dict())
        assert_close(first(*ours, batch(2)), regression_step(*theirs, batch(2)))
        take_write_and_compare()

    ranks(size, run, timeout=120)


def test_a_gradients_alias_and_a_differentiable_view_follow(ranks):
    def accumulate(model, x):
        model(x).square().sum().backward()

    def train(model, step):
        accumulate(model, batch(0))
        grad, rows = model[0].weight.grad.detach(), model[0].weight[2:5]
        step(model, batch(1))
        rows.square().sum().backward()
        return sw.gather([grad, model[0].weight.grad])

    def run():
        model = mlp()
        assert_close(train(model, eager_ranks(accumulate, pins=PINS)), train(mlp(), accumulate))
        assert type(model[0].weight.grad) is ShardedTensor

    ranks(2, run, timeout=120)


def test_one_rank_may_hold_aliases_alone_and_without_any_nothing_is_searched(ranks):
    def run():
        model, step = mlp(), eager_ranks(regression_step, pins=PINS)
        optimizer, state = torch.optim.SGD(model.parameters(), 0.1), model.state_dict() if dist.get_rank() else {}
        with mock.patch.object(gc, "get_referrers", wraps=gc.get_referrers) as search:
            for _ in range(2):
                step(model, optimizer, batch(0))
        assert not state or state["0.weight"].local is model[0].weight.local
        return search.call_count

    without, with_aliases = ranks(2, run, timeout=120)
    assert without == 0 and with_aliases in (1, 2)  # A second time if objects were frozen.


@pytest.mark.full
def test_parameters_that_are_views_of_a_flat_buffer(ranks):
    def train(step, other_step):
        model = mlp()
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, model.parameters())
        optimizer, across, memory = torch.optim.SGD(model.parameters(), 0.1), flat[55:75], flat.untyped_storage()
        memory, found = weakref.ref(memory), []
        for each in (step, other_step):
            found.append(each(model, optimizer, batch(0)))
            flat.mul_(0.9)
            across[3:] += 0.1
            found.append(sw.gather([flat, across, flat.norm(), model]))
        return found, memory() is None, type(model[0].weight)

    def run():
        ours = train(eager_ranks(regression_step, pins=PINS), eager_ranks(regression_step, pins=OTHER_PINS))
        assert_close(ours[0], train(regression_step, regression_step)[0])
        assert ours[1:] == (True, ShardedTensor)

    ranks(2, run, timeout=120)


def test_weights_that_share_memory_stay_tied(ranks):
    def tied():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 6))
        model[1].weight.data = model[0].weight.data.t()
        return model

    def run():
        model, plain = tied(), tied()
        with pytest.raises(sw.CaptureError, match=r"shares memory with another tensor.*pin both to 'R'"):
            eager_ranks(model, pins={"0.weight": "S0", "1.weight": "S0"})(batch(0))
        for each, module in ((model, eager_ranks(model)), (plain, plain)):
            for seed in range(2):
                regression_step(module, torch.optim.SGD(each.parameters(), 0.1), batch(seed))
        assert_close(sw.gather(model), plain.state_dict())

    ranks(2, run, timeout=120)


def test_a_step_that_writes_to_sharded_state_refuses_its_alias(ranks):
    @torch.no_grad()
    def change(model, other):
        model[0].weight.add_(1)
        return other.sum()

    def run():
        model = mlp()
        eager_ranks(model, pins={"0.weight": "S0"})(batch(0))
        for alias in (model[0].weight.detach(), model[0].weight.detach()[3]):
            with pytest.raises(sw.CaptureError, match="share memory, and the step changes one"):
                eager_ranks(change)(model, alias)

    ranks(2, run, timeout=120)


@pytest.mark.full
def test_a_numpy_array_is_refused_on_every_rank(ranks):
    def run():
        (model, optimizer), theirs = pair()
        step, state, alias = eager_ranks(regression_step, pins=PINS), model.state_dict(), model[0].weight.detach()
        array = model[0].weight.detach().numpy()[1] if dist.get_rank() else None
        with pytest.raises(sw.CaptureError, match=r"NumPy array shares the memory .* \[10, 6\].*copy\(\)"):
            step(model, optimizer, batch(1))
        assert array is None or array.tolist() == theirs[0][0].weight[1].tolist()
        array = None
        assert_close(step(model, optimizer, batch(1)), regression_step(*theirs, batch(1)))
        assert_close(sw.gather([state, alias]), [theirs[0].state_dict(), theirs[0][0].weight])

    ranks(2, run, timeout=120)


@pytest.mark.full
def test_aliases_of_a_model_that_is_never_whole(ranks, tmp_path):
    class KeepsAView(nn.Linear):
        def __init__(self):
            super().__init__(130, 130)
            self.rows = [self.weight.detach()[60:70]]

    def run():
        torch.manual_seed(0)
        sw.save(tmp_path, model=KeepsAView())
        for fill in (sw.materialize, lambda model: sw.load(tmp_path, model=model), None):
            with torch.device("meta") if fill else sw.build_sharded():
                model = KeepsAView()
            state = model.state_dict()
            if fill:
                fill(model)
            model.weight.data.add_(1)
            assert type(model.weight) is ShardedTensor
            assert_close(sw.gather([state, *model.rows]), [sw.gather(model), sw.gather(model.weight)[60:70]])

    ranks(2, run, timeout=120)


def test_assigning_data_in_a_step_leaves_the_old_values_to_aliases(ranks):
    def decay(model):
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.5

    def train(model, step):
        states = []
        for _ in range(2):
            states.append(model.state_dict())
            step(model)
        return sw.gather([*states, model])

    def run():
        model = mlp()
        assert_close(train(model, eager_ranks(decay, pins=PINS)), train(mlp(), decay))
        assert type(model[0].weight) is ShardedTensor

    ranks(2, run, timeout=120)


def test_assignments_to_data_that_would_change_what_is_shared_are_refused():
    def tie(a, b):
        a.data = b.data

    def swap(a, b):
        a.data, b.data = b.data, a.data

    def subtract(a, b):
        a.data -= b

    a, b = batch(0), batch(1)
    row = a[1]
    with pytest.raises(sw.CaptureError, match=r"leaves a and b sharing memory.*copy_"):
        simulated(tie)(a, b)
    with pytest.raises(sw.CaptureError, match=r"assigns to a\.data.*would not see the change"):
        simulated(swap)(a, b)
    simulated(subtract)(a, b)
    assert_close(row, batch(0)[1] - batch(1)[1])


def test_overlap_is_exact():
    matrix = torch.zeros(4, 6)
    left, right, row = map(Geometry.of, (matrix[:, :3], matrix[:, 3:], matrix[2].view(torch.uint8)))
    assert not left.overlaps(right) and left.overlaps(row) and right.overlaps(row)
    assert Geometry.of(matrix).contains(row) and not left.contains(Geometry.of(matrix[1]))

"""Training on real ranks, and what becomes of the model and optimizer."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from plans import is_split
from torch import nn
from torch.testing import assert_close
from toys import (
    TINY,
    Decoder,
    assert_same_state,
    batch,
    eager_ranks,
    mlp,
    regression_step,
    tokens_for,
    train_both,
    train_step,
)

import shardwise as sw

PINS = {"model.0.weight": "S0", "model.2.weight": "S1"}


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


@pytest.mark.full(but=["shm-2-None"])
@pytest.mark.parametrize(("size", "mesh"), [(2, None), (3, 3), (4, sw.Mesh(2, 2))], ids=str)
def test_a_transformer_trains_as_on_one_device(ranks, transport, size, mesh):
    def run():
        torch.manual_seed(0)
        model = Decoder(TINY)
        step = eager_ranks(train_step, mesh)
        train_both(step, train_step, model, lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9), [tokens_for(TINY)] * 3)
        return model.head.weight.local.numel() / model.head.weight.numel()

    assert max(ranks(size, run, timeout=120)) < 1.2 / size


def test_state_is_sharded_in_place_from_rank_0(ranks):
    def run():
        model, plain = mlp(seed=dist.get_rank()), mlp(seed=0)
        ours, theirs = (model, adam(model)), (plain, adam(plain))
        for state in (ours, theirs):  # Optimizer state from before, and a result that still refers to the weights.
            regression_step(*state, batch(0))
        earlier, weight = model(batch(0)), model[0].weight
        weight.note = "kept"
        step = eager_ranks(regression_step, pins=PINS | {"*.bias": "R"})
        assert_close(step(*ours, batch(1)), regression_step(*theirs, batch(1)))
        assert_same_state(ours, theirs)
        assert model[0].weight is weight and isinstance(weight, nn.Parameter) and weight.note == "kept"
        assert earlier.requires_grad and weight.requires_grad
        return weight.shape, weight.local.shape, ours[1].state[weight]["exp_avg"].local.shape

    assert ranks(2, run) == [((10, 6), (5, 6), (5, 6))] * 2


def test_a_shard_is_never_taken_for_the_whole(ranks):
    def run():
        model = mlp()
        optimizer = adam(model)
        eager_ranks(regression_step, pins=PINS)(model, optimizer, batch(0))
        weight = model[0].weight
        uses = [
            lambda: weight.detach().numpy(),
            lambda: np.asarray(weight.detach()),
            lambda: torch.from_dlpack(weight.detach()),
        ]
        uses += [
            lambda: pickle.loads(pickle.dumps(weight)),
            lambda: torch.empty(0).set_(weight.untyped_storage()).view(10, 6),
        ]
        for use in uses[dist.get_rank() :: 2]:  # No rank needs another for that.
            assert_close(torch.as_tensor(use()), sw.gather(weight))
        other = weight.detach().clone()
        other[-1, -1] += 1
        assert torch.equal(weight, weight.detach().clone()) and not torch.equal(weight, other)
        assert_close(sw.gather(copy.deepcopy(model)), sw.gather(model))
        model.load_state_dict(mlp(seed=5).state_dict())
        assert_close(sw.gather(model), mlp(seed=5).state_dict())
        assert_close(sw.gather(model.double()), mlp(seed=5).double().state_dict())
        return repr(weight)

    assert "shape=[10, 6], dtype=torch.float64, layout='S0'" in ranks(2, run)[0]


def test_a_copy_trains_on_its_own_and_a_state_dict_goes_back_in(ranks):
    def run():
        step, model = eager_ranks(regression_step, pins=PINS), mlp()
        ours = train_both(step, regression_step, model, adam, [batch(0)])
        twin, best, before = copy.deepcopy(ours), copy.deepcopy(model.state_dict()), sw.gather(model)
        step(*twin, batch(1))
        assert_close(sw.gather(model), before)
        step(*ours, batch(1))
        assert_close(sw.gather(model), sw.gather(twin[0]))
        model.load_state_dict(best)
        assert_close(sw.gather(model), before)

    ranks(2, run)


def test_a_gathered_model_runs_eagerly_and_is_sharded_again_with_its_changes(ranks):
    def run():
        step, model, plain = eager_ranks(regression_step, pins=PINS), mlp(), mlp()
        ours, theirs = (model, adam(model)), (plain, adam(plain))
        weight = model[0].weight
        assert_close(step(*ours, batch(0)), regression_step(*theirs, batch(0)))
        with pytest.raises(KeyError), torch.inference_mode(), sw.gathered(model):
            assert type(weight) is nn.Parameter and not {"local", "placement", "rank"} & vars(weight).keys()
            assert_close(model(batch(2)), plain(batch(2)))
            raise KeyError
        with sw.gathered(model), torch.no_grad():
            for each in (model, plain):
                each[0].weight[7] = 1
        assert weight.local.shape == (5, 6)
        assert_close(step(*ours, batch(1)), regression_step(*theirs, batch(1)))
        assert_same_state(ours, theirs)
        return sw.stats(step).programs

    assert ranks(2, run) == [1, 1]


def test_gathered_state_resumes_in_a_plain_or_a_sharded_optimizer(ranks):
    def run():
        step, model = eager_ranks(regression_step, pins=PINS), mlp()
        ours = train_both(step, regression_step, model, adam, [batch(0)])
        plain = mlp(seed=1)
        theirs = plain, adam(plain)
        for sharded, whole in zip(ours, theirs, strict=True):
            whole.load_state_dict(sw.gather(sharded))
            sharded.load_state_dict(sw.gather(sharded))
        assert_close(step(*ours, batch(1)), regression_step(*theirs, batch(1)))
        assert_same_state(ours, theirs)

    ranks(2, run)


def test_several_programs_share_a_model(ranks):
    def backward(model, x):
        model(x).square().mean().backward()

    def run():
        model, plain = mlp(), mlp()
        ours, theirs = (model, adam(model)), (plain, adam(plain))
        accumulate, evaluate = eager_ranks(backward, pins=PINS), eager_ranks(model)
        other_pins = eager_ranks(regression_step, pins={"model.0.weight": "S1"})
        for seed in range(3):
            with torch.no_grad():
                assert_close(evaluate(batch(9)), plain(batch(9)))
            for _ in range(2):
                accumulate(model, batch(seed))
                backward(plain, batch(seed))
            assert_close(sw.gather(model[0].weight.grad), plain[0].weight.grad)
            if seed == 0:
                for _, optimizer in (ours, theirs):  # Element-wise, so it works on shards in eager code.
                    optimizer.step()
                    optimizer.zero_grad()
            else:
                assert_close(other_pins(*ours, batch(seed)), regression_step(*theirs, batch(seed)))
            assert_same_state(ours, theirs)
        return model[0].weight.local.shape

    assert ranks(2, run) == [(10, 3)] * 2


def test_dropout_follows_rank_0s_seed_and_matches_any_mesh(ranks):
    def function(x):
        return nn.functional.dropout(x)

    def run():
        torch.manual_seed(dist.get_rank())
        step = eager_ranks(function, pins={"x": "S1"})
        return [step(torch.ones(8, 8)) for _ in range(2)]

    torch.manual_seed(0)
    alone = eager_ranks(function)
    expected = [alone(torch.ones(8, 8)) for _ in range(2)]
    assert not torch.equal(*expected)
    assert_close(ranks(2, run), [expected] * 2)


@pytest.mark.full
def test_the_default_hardware_is_measured_once_and_a_device_mesh_is_accepted(ranks):
    def run():
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("model",))
        plans = []
        for _ in range(2):
            step = sw.compile(lambda x: x.sum(), mesh, backend="eager", pins={"x": "S0"})
            assert step(torch.ones(6)) == 6
            plans.append(step.plan(torch.ones(6)))
        assert is_split(plans[0]) and plans[0].hardware == plans[1].hardware
        return plans[0].mesh, plans[0].hardware

    first, second = ranks(2, run)
    assert first == second and first[0] == sw.Mesh(model=2) and first[1].flops > 1e8


def test_non_contiguous_state_and_arguments(ranks):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 2)).to(memory_format=torch.channels_last)
        images = torch.randn(4, 6, 6, 3).permute(0, 3, 1, 2)
        step = eager_ranks(regression_step, pins={"model.0.weight": "S0", "model.1.*": "R"})
        train_both(step, regression_step, model, adam, [images] * 2)

    ranks(2, run)

"""torchao's float8 training, emulated."""

import pytest
import torch
import torch.distributed as dist
from ddp.twins import beside_ddp
from plans import FREE_LINKS, is_split, with_a_random_plan
from quantised.formats import sgd, train_step
from torch import nn
from torch.testing import assert_close
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from toys import simulated

import shardwise as sw


def model():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 16))
    return convert_to_float8_training(layers, config=Float8LinearConfig(emulate=True))


def rows(seed):
    """The last rows are far larger, so a scale that a rank took from its own rows would show."""
    return torch.randn(16, 32, generator=torch.Generator().manual_seed(seed)) * torch.logspace(-3, 0, 16)[:, None]


@pytest.mark.parametrize("seed", range(3))
def test_scales_are_those_of_whole_tensors(seed):
    ours, theirs = ((each, sgd(each)) for each in (model(), model()))
    step = with_a_random_plan(seed, is_split, lambda: simulated(train_step, 2 + seed % 2), *ours, rows(0))
    assert_close(step(*ours, rows(0)), train_step(*theirs, rows(0)))
    assert_close(ours[0].state_dict(), theirs[0].state_dict())


@pytest.mark.full(but=["eager"])
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_real_ranks(ranks, backend):
    def run():
        ours, theirs = ((each, sgd(each)) for each in (model(), model()))
        module = sw.compile(ours[0], pins={"*.weight": "S0"}, backend=backend, hardware=FREE_LINKS)
        train_step(module, ours[1], sw.from_local(rows(0).chunk(2)[dist.get_rank()]))
        train_step(*theirs, rows(0))
        assert_close(sw.gather(ours[0]), theirs[0].state_dict())
        return ours[0][0].weight.local.shape

    assert ranks(2, run) == [(24, 32)] * 2


def test_in_the_wrapper_each_rank_scales_its_own_rows(ranks):
    def script(wrap):
        wrapped = wrap(model())
        return train_step(wrapped, sgd(wrapped), rows(0) * 10 ** -dist.get_rank()), wrapped.state_dict()

    beside_ddp(ranks, 2, script, pins={"*.weight": "S0"})

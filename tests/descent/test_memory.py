"""A step that falls back keeps its state sharded, and stays within `memory=`."""

import pytest
import torch
from allocations import most_allocated
from descent.pairs import descending, share_held, train_beside_eager, train_step, warnings_of_descent
from torch import nn

import shardwise as sw

WIDTH, DEPTH = 256, 8
WEIGHTS = DEPTH * WIDTH * WIDTH * 4


class Leaf(nn.Linear):
    """It cannot be traced, and has no layers."""

    def forward(self, x):
        return (x @ self.weight.T).tanh() * float(x.detach().numpy().std() > 0)


class Stack(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(kind(WIDTH, WIDTH, bias=False) for _ in range(DEPTH))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x) * float(x.detach().numpy().std() > 0)
        return x.square().mean()


def data(count):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kind", [nn.Linear, Leaf])
def test_a_model_that_no_rank_could_train_whole(ranks, kind):
    def run():
        budget = int(2.4 * WEIGHTS)  # Weights, gradients and momentum take 1.5 of it, if they are split.
        hardware = sw.Hardware(1e9, 1e9, 1e3, 1)  # With room, this would replicate everything.
        model = Stack(kind)
        step, _ = train_beside_eager(model, [data(4)] * 2, memory=budget, hardware=hardware)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        with warnings_of_descent():
            step(model, optimizer, data(4))
        peak = 2 * share_held(model) * WEIGHTS + most_allocated(lambda: step(model, optimizer, data(4)))
        assert share_held(model) < 0.6 and peak <= budget

    ranks(2, run)


def test_a_rank_keeps_only_its_share_of_what_python_saves(ranks):
    def run():
        model, x = Stack(Leaf), data(1024)
        whole = most_allocated(lambda: model(x))
        module = descending(model)
        with warnings_of_descent():
            module(x)
        assert most_allocated(lambda: module(x)) < 0.8 * whole

    ranks(2, run)


@pytest.mark.parametrize(("count", "share"), [(4, 1), (4096, 2.4)], ids=["the state", "the activations"])
def test_what_cannot_fit_is_refused(ranks, count, share):
    def run():
        model, step = Stack(Leaf), descending(train_step, memory=int(share * WEIGHTS))
        with pytest.raises(sw.PlanError, match=r"no plan fits.*Raise memory="):
            step(model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), data(count))

    ranks(2, run)

"""`create_graph=True` through a compiled module."""

import pytest
import torch
from descent.pairs import WIDTH, block, descending, eager_names, rows, train_beside_eager, warnings_of_descent
from torch import nn

import shardwise as sw
from shardwise.tensor.gather import is_split

BATCHES = [rows(seed) for seed in range(3)]


def critic(*more):
    torch.manual_seed(0)
    return nn.Sequential(*block(), *more, nn.Tanh(), nn.Linear(WIDTH, 1))


def with_a_penalty(model, optimizer, x):
    x = x.clone().requires_grad_()
    score = model(x).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    (loss := score + (slope.norm(dim=1) - 1).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def on_the_weights(model, optimizer, x):
    grads = torch.autograd.grad(model(x).square().mean(), list(model.parameters()), create_graph=True)
    (loss := sum(grad.square().sum() for grad in grads)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@pytest.mark.parametrize("step", [with_a_penalty, on_the_weights])
@pytest.mark.parametrize("more", [(), (nn.BatchNorm1d(WIDTH),)], ids=["plain", "with buffers"])
def test_training_on_a_gradient(ranks, step, more):
    def run():
        model = critic(*more).double()
        module, texts = train_beside_eager(model, [x.double() for x in BATCHES], False, step, pins={"0.weight": "S0"})
        assert is_split(model[0].weight) and eager_names(module) == ["the backward of Sequential"]
        assert len(texts) == 1 and "create_graph" in texts[0]

    ranks(2, run)


def test_dropout_has_the_forwards_mask(ranks):
    def run():
        module, x = descending(nn.Sequential(nn.Dropout(), *critic()), pins={"1.weight": "S0"}), rows(0)
        score = module(x.requires_grad_()).sum()
        with warnings_of_descent():
            (slope,) = torch.autograd.grad(score, x, create_graph=True)
        torch.testing.assert_close(slope, torch.autograd.grad(score, x)[0])
        assert 0 < slope.count_nonzero() < slope.numel()

    ranks(2, run)


def test_fullgraph_refuses(ranks):
    def run():
        score = descending(critic(), fullgraph=True)(x := rows(0).requires_grad_()).sum()
        with pytest.raises(sw.Error, match="create_graph"):
            torch.autograd.grad(score, x, create_graph=True)

    ranks(2, run)

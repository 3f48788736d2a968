import copy

import torch
from torch import nn
from torch.testing import assert_close
from toys import batch, eager_ranks, mlp, simulated

import shardwise as sw


def test_a_later_step_moves_state_only_if_it_cannot_fit(ranks):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4096, bias=False)).requires_grad_(False)
        x = torch.randn(2, 3)
        expected = model(x).sum()
        eager_ranks(lambda model, x: model(x), pins={"model.0.weight": "S1:3"})(model, x)  # One rank has it all.
        shapes = []
        for memory in (None, 3 * 4096 * 4):
            assert_close(eager_ranks(lambda model, x: model(x).sum(), memory=memory)(model, x), expected)
            shapes.append(model[0].weight.local.shape)
        return shapes

    assert ranks(2, run) == [[(4096, 3), (2048, 3)]] * 2


def test_an_eager_optimizer_follows_compiled_accumulation(ranks):
    def accumulate(model, x):
        model(x).square().mean().backward()

    def train(model, step):
        optimizer = torch.optim.Adam(model.parameters())
        for index in range(6):
            step(model, batch(index))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return sw.gather(model)

    def run():
        model = mlp()
        plain = copy.deepcopy(model)
        assert_close(train(model, eager_ranks(accumulate, pins={"model.0.weight": "S0"})), train(plain, accumulate))
        return model[0].weight.local.shape

    assert ranks(2, run) == [(5, 6)] * 2


def test_a_decorator_does_not_hide_the_names_of_arguments():
    model = mlp()
    step = simulated(torch.no_grad()(lambda model, x: model(x)), pins={"x": "S0"})
    assert_close(step(model, x=batch(0)), model(batch(0)))
    assert step.plan(model, batch(0)).layouts.keys() >= {"x", "model.0.weight"}

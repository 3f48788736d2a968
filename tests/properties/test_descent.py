"""Random trees of modules that mix traceable and untraceable Python, with effects, beside eager."""

import contextlib
import io
import logging
import queue
import random
import types

import numpy as np
import pytest
import torch
from descent.pairs import (
    WIDTH,
    descending,
    rank,
    rows,
    seed_everything,
    sgd,
    share_held,
    train_step,
    warnings_of_descent,
)
from torch import nn
from torch.testing import assert_close
from toys import assert_same_state

import shardwise as sw

CALLS = 4
logger = logging.getLogger("random trees")


def count(self, world, x):
    self.calls += 1
    return x + self.calls / 10


def average(self, world, x):
    self.mean.lerp_(x.detach().mean(0), 0.5)
    return x - self.mean


def remember(self, world, x):
    world.values.append(x.mean().item())
    return x


def show(self, world, x):
    print("rows", len(x), self.calls)
    return x


def call_back(self, world, x):
    sw.callback(world.queue.put, -self.calls)
    return x


def write(self, world, x):
    with open(world.path, "a") as file:
        file.write(f"{self.calls} ")
    return x


def log(self, world, x):
    logger.warning("call %d", self.calls)
    return x


def put(self, world, x):
    world.queue.put(self.calls)
    return x


def catch(self, world, x):
    try:
        return x / x.round().unique().numel()
    except Exception:
        return x


TRACEABLE = [
    *(count, average, remember, show, call_back),
    lambda self, world, x: x.tanh() + x.mean(0),
    lambda self, world, x: x * self.gain,
    lambda self, world, x: x * world.factor,
    lambda self, world, x: x / max(x.abs().max().item(), 1.0),
]
UNTRACEABLE = [
    *(write, log, put, catch),
    lambda self, world, x: x * random.uniform(0.5, 1),
    lambda self, world, x: x[np.random.permutation(len(x))],
    lambda self, world, x: x - float(np.median(x.detach().numpy())),
    lambda self, world, x: x + x[x[:, 0] >= x[:, 0].median()].mean(0),
    lambda self, world, x: x * next(world.numbers),
]


def sometimes(statement):
    return lambda self, world, x: statement(self, world, x) if x[0].sum() > x[1].sum() else x


class Tree(nn.Module):
    def __init__(self, chance, depth):
        super().__init__()
        self.calls, self.gain = 0, nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.linear = nn.Linear(WIDTH, WIDTH) if chance.random() < 0.7 else nn.Identity()
        self.branches = nn.ModuleList(Tree(chance, depth - 1) for _ in range(chance.randint(1, 2) if depth else 0))
        statements = chance.choices(TRACEABLE, k=2) + chance.choices(UNTRACEABLE, k=chance.random() < 0.4)
        statements += [lambda self, world, x, i=i: self.branches[i](world, x) for i in range(len(self.branches))]
        chance.shuffle(statements)
        self.statements = [sometimes(each) if chance.random() < 0.2 else each for each in statements]

    def forward(self, world, x):
        x = self.linear(x) * self.gain
        for statement in self.statements:
            x = statement(self, world, x)
        return x


def step(model, optimizer, world, x):
    return train_step(lambda x: model(world, x).square().mean(), optimizer, x)


def trained(seed, path, compile_step, compile_model):
    """The losses, the state, and all that Python did."""
    torch.manual_seed(seed)
    model, logged, printed = Tree(random.Random(seed), depth=2), io.StringIO(), io.StringIO()
    world = types.SimpleNamespace(
        values=[], queue=queue.Queue(), path=path, numbers=iter(np.linspace(1, 2, 99).tolist())
    )
    call, module, optimizer, losses = compile_step(step), compile_model(model), sgd(model), []
    path.touch()
    logger.handlers = [logging.StreamHandler(logged)]
    seed_everything(0 if (call, module) == (step, model) else rank())
    with contextlib.redirect_stdout(printed):
        for index in range(CALLS):
            world.factor = 1 + index // 2
            losses.append(call(module, optimizer, world, rows(seed + index, 6 + index % 2)))
    counts = [tree.calls for tree in model.modules() if isinstance(tree, Tree)]
    effects = counts, list(world.queue.queue), path.read_text(), logged.getvalue(), printed.getvalue()
    return (losses, world.values), (model, optimizer), effects


@pytest.mark.full(but=["0", "1"])
@pytest.mark.parametrize("seed", range(16))
def test_a_random_tree_trains_and_acts_as_in_eager(ranks, tmp_path, seed):
    def run():
        def compiled(function):
            return descending(function, pins={"*gain": "S0"})

        def plain(function):
            return function

        expected = trained(seed, tmp_path / f"eager-{rank()}", plain, plain)
        with warnings_of_descent() as texts:
            found = trained(seed, tmp_path / f"ours-{rank()}", *[(compiled, plain), (plain, compiled)][seed % 2])
        assert_close(found[0], expected[0], rtol=1e-5, atol=1e-5)
        assert_same_state(found[1], expected[1])
        assert found[2] == expected[2] and len(texts) <= 1 and share_held(found[1][0]) < 1

    ranks(2, run)

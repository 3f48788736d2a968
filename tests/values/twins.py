"""Running a step compiled and plain, side by side."""

import copy

import torch
from plans import is_split
from torch.testing import assert_close
from toys import assert_same_state, mlp, simulated

import shardwise as sw

PINS = {"model.0.weight": "S0"}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def follow(function, batches, make_optimizer=sgd, extra=lambda optimizer: (), make=mlp, compiled=simulated):
    """Compare each result and the state. `extra` makes further arguments. Gives the stats, and both sides' state."""
    torch.manual_seed(0)
    models = (model := make()), copy.deepcopy(model)
    ours, theirs = ((m, optimizer := make_optimizer(m), *extra(optimizer)) for m in models)
    step = compiled(function, pins=PINS)
    for x in batches:
        found, expected = step(*ours, x), function(*theirs, x)
        assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-5)
        assert_plain(found, expected)
        assert_same_state(ours[:2], theirs[:2])
    stats = sw.stats(step)
    assert is_split(step.plan(*ours, batches[0]))
    return stats, ours, theirs


def assert_plain(found, expected):
    assert type(found) is type(expected)
    if isinstance(found, (tuple, list)):
        for pair in zip(found, expected, strict=True):
            assert_plain(*pair)


def loss_of(model, x):
    return model(x).square().mean()


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

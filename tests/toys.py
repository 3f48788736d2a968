"""Small models and steps, and ways to compare a compiled step with the plain one."""

import copy

import torch
from plans import FREE_LINKS, is_split
from torch import nn
from workloads import WORKLOADS, Decoder, Workload, tokens_for, train_step

import shardwise as sw

__all__ = ["WORKLOADS", "Decoder", "Workload", "tokens_for", "train_step"]

TINY = Workload(dim=16, layers=2, batch=3, seq=5, vocab=11, head_dim=4)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 4))


def batch(seed, rows=8):
    return torch.randn(rows, 6, generator=torch.Generator().manual_seed(seed))


def regression_step(model, optimizer, x):
    loss = (model(x) - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def simulated(fn, mesh=2, fullgraph=True, **options):
    """One graph by default, so that falling back to Python cannot hide a fault of the tracer."""
    return sw.compile(fn, mesh, backend="simulator", hardware=FREE_LINKS, fullgraph=fullgraph, **options)


def split_rows(fn, *args, **options):
    """On simulated ranks, with the argument `x` split by rows. `args` are a call on which to assert that."""
    step = simulated(fn, pins={"x": "S0"}, **options)
    assert is_split(step.plan(*args))
    return step


def eager_ranks(fn, mesh=None, fullgraph=True, **options):
    return sw.compile(fn, mesh, backend="eager", hardware=FREE_LINKS, fullgraph=fullgraph, **options)


def trace_count(compiled):
    return sw.stats(compiled).traces


def assert_same_state(compiled_state, plain_state):
    for ours, theirs in zip(compiled_state, plain_state, strict=True):
        ours, theirs = sw.gather(ours), theirs.state_dict()
        if "param_groups" in theirs:
            ours, theirs = ours["state"], theirs["state"]
        torch.testing.assert_close(ours, theirs)


def train_both(step, function, model, make_optimizer, batches, between=None):
    """Train `model` with the compiled step and a copy with the plain function, and compare them after every step."""
    plain = copy.deepcopy(model)
    ours, theirs = (model, make_optimizer(model)), (plain, make_optimizer(plain))
    hooks = [between(*state) if between else lambda: None for state in (ours, theirs)]
    for data in batches:
        torch.testing.assert_close(step(*ours, data), function(*theirs, data))
        assert_same_state(ours, theirs)
        for hook in hooks:
            hook()
    assert is_split(step.plan(*ours, batches[0]))
    return ours


def unseen(function):
    """A trace takes this function's calls for shardwise's own, and lets them happen."""
    function.__code__ = function.__code__.replace(co_filename=sw.__file__)
    return function

"""Running a step that falls back to Python beside the plain one."""

import copy
import random
import warnings
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from plans import FREE_LINKS
from torch import nn
from torch.testing import assert_close
from toys import assert_same_state

import shardwise as sw
from shardwise.tensor.gather import is_split

WIDTH = 8


def descending(fn, mesh=None, backend="eager", **options):
    return sw.compile(fn, mesh, backend=backend, **{"hardware": FREE_LINKS} | options)


def on_the_simulator(fn, **options):
    return descending(fn, 2, "simulator", **options)


@contextmanager
def warnings_of_descent():
    """Gives a list, which has their texts once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if str(warning.message).startswith("sw.compile runs")]


def seed_everything(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def rows(seed, count=6):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def block():
    return nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH))


class Around(nn.Module):
    """Two blocks, with `between(self, y)` between them."""

    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.between = block(), block(), between
        self.scale = nn.Parameter(torch.rand(WIDTH, WIDTH))

    def forward(self, x):
        return self.second(self.between(self, self.first(x)) @ self.scale).square().mean()


def sgd(model):
    """Its momentum holds each gradient."""
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def train_step(model, optimizer, x):
    loss = model(**x).loss if isinstance(x, dict) else model(x)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def train_beside_eager(model, batches, whole_step=True, step=train_step, given=lambda x: x, **options):
    """Compare each loss and the final state. The ranks' seeds differ, and eager has rank 0's.

    The whole step is compiled, or else only the model. Gives what was compiled, and the texts of its warnings.
    """
    plain = copy.deepcopy(model)
    ours, theirs = (model, sgd(model)), (plain, sgd(plain))
    seed_everything(0)
    expected = [step(*theirs, x) for x in copy.deepcopy(batches)]  # A model may write to its arguments.
    seed_everything(rank())
    compiled = descending(step if whole_step else model, **options)
    with warnings_of_descent() as texts:
        for x, loss in zip(batches, expected, strict=True):
            found = compiled(*ours, given(x)) if whole_step else step(compiled, ours[1], given(x))
            assert_close(found, loss)
            assert type(found) is type(loss)
    assert_same_state(ours, theirs)
    return compiled, texts


def eager_names(compiled):
    return [line.partition(":")[0] for line in sw.stats(compiled).eager]


def share_held(model):
    """How much of a model's parameters this rank has."""
    held = sum((p.local if is_split(p) else p).numel() for p in model.parameters())
    return held / sum(p.numel() for p in model.parameters())

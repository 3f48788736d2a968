"""Running one function on the same ranks, with torch's wrapper and then with ours."""

import random
import warnings
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from plans import FREE_LINKS
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import shardwise as sw
from shardwise._torch.ddp import TorchDDP
from shardwise.comm.job import leave_job
from shardwise.tensor.gather import is_split

WIDTH = 8
PINS = {"0.weight": "S0", "2.weight": "S1"}


def ours(module, **options):
    return sw.DistributedDataParallel(module, **{"backend": "eager", "hardware": FREE_LINKS} | options)


def alone_in_a_job(function, *args):
    """A job that has wrapped a module treats eager code differently, so later tests get a new one."""
    result = function(*args)
    if dist.is_initialized():
        dist.barrier()
    leave_job()
    return result


def beside_ddp(ranks, count, script, check=None, runs_python=False, **options):
    """`script(wrap)` gives what is compared. `check` gets our wrappers, on each rank. Gives what that returns."""

    def run():
        wrappers, results = [], []

        def wrap(module, **arguments):
            wrappers.append(ours(module, **arguments | options))
            return wrappers[-1]

        for each in (partial(TorchDDP), wrap):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(dist.get_rank())
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "shardwise runs" if runs_python else "`broadcast_buffers`")
                results.append(tree_map_only(torch.Tensor, sw.gather, script(each)))
            results[-1] = results[-1], torch.rand(1), random.random()  # The generators have moved alike.
            dist.barrier()
        assert_close(results[1], results[0])
        return (check or assert_split)(*wrappers)

    return ranks(count, alone_in_a_job, run)


def assert_split(*wrappers):
    assert all(any(map(is_split, wrapper.parameters())) for wrapper in wrappers)


def mlp(*more):
    return nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH), *more)


def sgd(model):
    """Its momentum holds each gradient."""
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def state_of(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"], [p.grad for p in model.parameters()]


def train(model, loss_of, steps=3, optimizer=None):
    optimizer, losses = optimizer or sgd(model), []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(loss := loss_of(step))
        loss.backward()
        optimizer.step()
    return losses, state_of(model, optimizer)


def joint_plan(wrapper):
    """Of the program that all ranks run together, if they have."""
    compilation = wrapper._replica.joint.latest
    return compilation and compilation.planned.plan

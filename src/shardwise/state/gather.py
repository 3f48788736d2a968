"""Whole tensors from sharded ones."""

import copy
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import ops
from shardwise.comm.job import current_job
from shardwise.errors import Error
from shardwise.source import user_line
from shardwise.state.dtensors import is_dtensor
from shardwise.state.sharded import ShardedTensor
from shardwise.state.shards import assemble


def gather(x: Any) -> Any:
    """The whole tensor, or the plain `state_dict()` of a module or optimizer, as one device would have it.

    Every rank must call it, and every rank gets the result. The tensors are copies. Lists, tuples and dicts of
    these things are gathered item by item.
    """
    return _gathered(x, {})


def _gathered(x: Any, done: dict[Any, tuple[Any, Tensor]]) -> Any:
    if isinstance(x, torch.nn.Module):
        return _gathered(x.state_dict(keep_vars=True), done)
    if isinstance(x, Tensor):
        if id(x) not in done:  # Tied weights stay one tensor.
            done[id(x)] = x, whole(x) if isinstance(x, ShardedTensor) or is_dtensor(x) else x.detach().clone()
        return done[id(x)][1]
    if isinstance(x, dict):
        result = copy.copy(x)
        for key, value in x.items():
            result[key] = _gathered(value, done)
        return result
    if isinstance(x, (list, tuple)):
        return getattr(type(x), "_make", type(x))([_gathered(item, done) for item in x])
    return _gathered(x.state_dict(), done) if hasattr(x, "state_dict") else x


def whole(tensor: Any) -> Tensor:
    """A sharded tensor or DTensor, gathered."""
    if is_dtensor(tensor):
        return tensor.detach().full_tensor()
    job = current_job()
    if job.size != tensor.placement.mesh.size:
        raise Error(f"{tensor!r} cannot be gathered in a job of {job.size}. Gather before the job ends.")
    spec = ops.transfer_spec("all_gather", (job.everyone,), source=user_line(), name="sw.gather")
    (shards,) = ops.finish(ops.begin([tensor.local], spec))
    return assemble(shards, tuple(tensor.shape), tensor.placement)

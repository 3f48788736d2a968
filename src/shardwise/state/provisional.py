"""Holding state that no plan has placed yet, so that each rank has only its share."""

import math

import torch
from torch import Tensor

from shardwise.comm.job import Job
from shardwise.layout.layout import Layout, Shape, even_split
from shardwise.layout.mesh import Mesh
from shardwise.state.sharded import ShardedTensor
from shardwise.state.shards import Placement, take_shard

SMALL = 2**14  # Tensors with fewer elements, such as biases and norms, stay whole.


def provisional_placement(shape: Shape, ranks: int) -> Placement | None:
    """A split of the first dimension that wastes at most an eighth on padding, else of the longest."""
    if ranks == 1 or math.prod(shape) < SMALL:
        return None
    fitting = (dim for dim, size in enumerate(shape) if -size % ranks <= size // 8)
    dim, mesh = next(fitting, shape.index(max(shape))), Mesh(ranks)
    return Placement(mesh, Layout((even_split(dim, shape[dim], (0,), mesh),)))


def blank(shape: Shape, dtype: torch.dtype, device: torch.device, placement: Placement | None, job: Job) -> Tensor:
    """A tensor to be filled."""
    if placement is None:
        return torch.empty(shape, dtype=dtype, device=device)
    local_shape = placement.layout.local_shape(shape)
    is_padded = any(split.is_padded(shape, placement.mesh) for split in placement.layout.splits)
    local = (torch.zeros if is_padded else torch.empty)(local_shape, dtype=dtype, device=device)
    return _provisional(local, shape, placement, job)


def share_of(whole: Tensor, job: Job) -> Tensor:
    """What this rank keeps of a tensor that is the same on every rank."""
    shape = tuple(whole.shape)
    placement = provisional_placement(shape, job.size)
    return whole if placement is None else _provisional(take_shard(whole, placement, job.rank), shape, placement, job)


def default_device() -> torch.device:
    """Where tensors that leave the meta device go, unless something says otherwise."""
    device = torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device


def _provisional(local: Tensor, shape: Shape, placement: Placement, job: Job) -> ShardedTensor:
    tensor = ShardedTensor(local, shape, placement, job.rank)
    tensor.is_provisional = True
    return tensor

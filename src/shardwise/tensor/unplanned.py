"""Holding state that no plan has placed yet, so that each rank has only its share."""

import math

import torch
from torch import Tensor

from shardwise.comm.job import Job
from shardwise.ir.layout.layout import Layout, Shape, even_split
from shardwise.ir.layout.mesh import Mesh
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import Placement, dense_strides, is_padded, take_shard

SMALL = 2**14  # Tensors with fewer elements, such as biases and norms, stay whole.
_SMALL_PART = 2**9
_PACKED_BLOCK = 256  # A long vector may be a quantised weight's bytes. Runs of this length keep its blocks whole.


def placement_of_weight(weight: Tensor, ranks: int) -> Placement | None:
    """As `unplanned_placement`, for a parameter or a part of a quantised one, whose scales are small but many."""
    return unplanned_placement(tuple(weight.shape), ranks, is_part=not isinstance(weight, torch.nn.Parameter))


def unplanned_placement(shape: Shape, ranks: int, is_part: bool = False) -> Placement | None:
    """A split of the first dimension that wastes at most an eighth on padding, else of the longest."""
    if ranks == 1 or math.prod(shape) < (_SMALL_PART if is_part else SMALL):
        return None
    fitting = (dim for dim, size in enumerate(shape) if -size % ranks <= size // 8)
    dim, mesh = next(fitting, shape.index(max(shape))), Mesh(ranks)
    unit = 1
    if math.prod(shape) == shape[dim] and shape[dim] % _PACKED_BLOCK == 0 and shape[dim] >= 8 * ranks * _PACKED_BLOCK:
        unit = _PACKED_BLOCK
    return Placement(mesh, Layout((even_split(dim, shape[dim], (0,), mesh, unit=unit),)))


def blank(like: Tensor, dtype: torch.dtype, device: torch.device, placement: Placement | None, job: Job) -> Tensor:
    """A tensor to be filled, with the shape and memory format of `like`."""
    shape = tuple(like.shape)
    if placement is None:
        return torch.empty_strided(shape, dense_strides(like), dtype=dtype, device=device)
    local_shape = placement.layout.local_shape(shape)
    local = (torch.zeros if is_padded(placement, shape) else torch.empty)(local_shape, dtype=dtype, device=device)
    return _unplanned(local, like, placement, job.rank)


def share_of(whole: Tensor, job: Job) -> Tensor:
    """What this rank keeps of a tensor that is the same on every rank."""
    return share_in(unplanned_placement(tuple(whole.shape), job.size), whole, job.rank)


def share_in(placement: Placement | None, whole: Tensor, rank: int) -> Tensor:
    """As `share_of`, for a rank that may not have joined its job yet."""
    if placement is None:
        return whole
    return _unplanned(take_shard(whole, placement, rank), whole, placement, rank)


def in_format_of(share: Tensor, like: Tensor) -> Tensor:
    """A share with the memory format of `like`."""
    if share.stride() == like.stride():
        return share
    if isinstance(share, ShardedTensor):
        return _unplanned(share.local, like, share.placement, share.rank)
    return share.new_empty_strided(share.shape, dense_strides(like)).copy_(share)


def default_device() -> torch.device:
    """Where tensors that leave the meta device go, unless something says otherwise."""
    device = torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device


def _unplanned(local: Tensor, like: Tensor, placement: Placement, rank: int) -> ShardedTensor:
    tensor = ShardedTensor(local, tuple(like.shape), placement, rank, dense_strides(like))
    tensor.is_unplanned = True
    return tensor

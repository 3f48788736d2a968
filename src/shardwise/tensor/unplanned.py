"""Shards state that no plan has placed yet, so that no rank holds a whole model while that is built or loaded.

Such a tensor is marked `is_unplanned`, and the first plan is free to give it another layout. A rank's *share* of a
tensor is its shard, or the whole tensor if that is small.
"""

import math

import torch
from torch import Tensor

from shardwise.comm.job import Job
from shardwise.ir.layout.layout import Layout, Shape, even_split
from shardwise.ir.layout.mesh import Mesh
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import Placement, dense_strides, is_padded, take_shard

SMALL = 2**14  # Tensors with fewer elements, such as biases and norms, stay whole.
_SMALL_PART = 2**9  # The same limit for the parts of a quantised weight, whose scales are small but many.
_PACKED_BLOCK = 256  # A long vector may be a quantised weight's bytes. Runs of this length keep its blocks whole.


def placement_of_weight(weight: Tensor, ranks: int) -> Placement | None:
    """Like `unplanned_placement`, for a parameter or for a part of a quantised one."""
    return unplanned_placement(tuple(weight.shape), ranks, is_part=not isinstance(weight, torch.nn.Parameter))


def unplanned_placement(shape: Shape, ranks: int, is_part: bool = False) -> Placement | None:
    """Choose a placement for a tensor of this shape, or None if it is to stay whole.

    It splits the first dimension for which at most an eighth is wasted on padding, or else the longest.
    """
    if ranks == 1 or math.prod(shape) < (_SMALL_PART if is_part else SMALL):
        return None
    fitting = (dim for dim, size in enumerate(shape) if -size % ranks <= size // 8)
    dim = next(fitting, shape.index(max(shape)))
    mesh = Mesh(ranks)
    unit = 1
    if math.prod(shape) == shape[dim] and shape[dim] % _PACKED_BLOCK == 0 and shape[dim] >= 8 * ranks * _PACKED_BLOCK:
        unit = _PACKED_BLOCK
    return Placement(mesh, Layout((even_split(dim, shape[dim], (0,), mesh, unit=unit),)))


def empty_in_placement(
    like: Tensor, dtype: torch.dtype, device: torch.device, placement: Placement | None, job: Job
) -> Tensor:
    """Make an uninitialised tensor in this placement, with the shape and memory format of `like`. Padding is zero."""
    shape = tuple(like.shape)
    if placement is None:
        return torch.empty_strided(shape, dense_strides(like), dtype=dtype, device=device)
    local_shape = placement.layout.local_shape(shape)
    allocate = torch.zeros if is_padded(placement, shape) else torch.empty
    local = allocate(local_shape, dtype=dtype, device=device)
    return _unplanned(local, like, placement, job.rank)


def share_of(whole: Tensor, job: Job) -> Tensor:
    """Return this rank's share of a tensor that is the same on every rank."""
    return share_in(unplanned_placement(tuple(whole.shape), job.size), whole, job.rank)


def share_in(placement: Placement | None, whole: Tensor, rank: int) -> Tensor:
    """Like `share_of`, with a given placement, and for a rank that may not have joined its job yet."""
    if placement is None:
        return whole
    return _unplanned(take_shard(whole, placement, rank), whole, placement, rank)


def in_format_of(share: Tensor, like: Tensor) -> Tensor:
    """Return the share with the memory format of `like`. A plain tensor is copied if need be."""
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

"""Cutting a whole tensor into shards, and putting shards together again."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.layout.layout import Layout, Shape
from shardwise.layout.mesh import Axes, Mesh


class Placement(NamedTuple):
    mesh: Mesh
    layout: Layout

    @staticmethod
    def of(mesh: Mesh, layout: Layout) -> "Placement | None":
        """None for a whole tensor, on whatever mesh. Names of axes do not matter."""
        return Placement(Mesh(*mesh.shape), layout) if layout.splits else None

    @property
    def axes(self) -> Axes:
        """Those along which ranks hold different parts."""
        return tuple(sorted(self.layout.used_axes))


@lru_cache(maxsize=4096)
def is_padded(placement: Placement, shape: Shape) -> bool:
    """Whether any rank's shard has padding."""
    return any(split.is_padded(shape, placement.mesh) for split in placement.layout.splits)


def take_shard(whole: Tensor, placement: Placement, rank: int, padding: Any = 0) -> Tensor:
    mesh, layout = placement
    shape = tuple(whole.shape)
    shard = torch.empty(layout.local_shape(shape), dtype=whole.dtype, device=whole.device)
    if is_padded(placement, shape):
        shard.fill_(padding)
    for box in layout.boxes(shape, mesh, rank):
        shard[box.in_shard] = whole.detach()[box.in_whole]
    return shard


def assemble(shards: Mapping[int, Tensor], shape: Shape, placement: Placement, strides: Shape | None = None) -> Tensor:
    """The whole tensor, from the shards of enough ranks. Among replicas, the first counts."""
    like = next(iter(shards.values()))
    whole = like.new_empty(shape) if strides is None else like.new_empty_strided(shape, strides)
    for rank in sorted(shards, reverse=True):
        for box in placement.layout.boxes(shape, placement.mesh, rank):
            whole[box.in_whole] = shards[rank][box.in_shard]
    return whole


def dense_strides(tensor: Tensor) -> Shape:
    """The tensor's strides, or those of its clone if its elements overlap or have gaps."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """`order` has the dimensions from the outermost in."""
    return torch.empty_permuted(shape, list(order), device="meta").stride()


def with_strides(tensor: Tensor, strides: Shape | None) -> Tensor:
    """The tensor, or a copy."""
    if strides is None or strides == tensor.stride():
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

"""Cuts a whole tensor into shards, and puts shards together again. Nothing here communicates."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.ir.layout.layout import Layout, Shape, Split
from shardwise.ir.layout.mesh import Axes, Mesh, position, rank_groups, ranks_along, wide_axes

_MANY_RUNS = 16  # A shard that has more separate runs of elements than this is copied through one strided view.


class Placement(NamedTuple):
    """How a tensor is split over the ranks: a layout, and the mesh whose axes it refers to."""

    mesh: Mesh
    layout: Layout

    @staticmethod
    def of(mesh: Mesh, layout: Layout) -> "Placement | None":
        """Make a placement that leaves out the names of the mesh's axes. Return None if nothing is split."""
        return Placement(Mesh(*mesh.shape), layout) if layout.splits else None

    @property
    def axes(self) -> Axes:
        """The mesh axes along which ranks hold different parts."""
        return tuple(sorted(self.layout.used_axes))

    @property
    def holders(self) -> list[int]:
        """Ranks that together hold each part once."""
        return list(rank_groups(self.mesh, self.axes)[0])

    def is_even_by_rows(self, shape: Shape) -> bool:
        """Whether the holders' shards, one after another, are the whole tensor."""
        rows, rest = divmod(shape[0], ranks_along(self.mesh, self.axes))
        return not rest and self.layout.splits == (Split(0, 1, rows, self.axes),)


@lru_cache(maxsize=4096)
def is_padded(placement: Placement, shape: Shape) -> bool:
    """Whether any rank's shard has padding."""
    return any(split.is_padded(shape, placement.mesh) for split in placement.layout.splits)


def take_shard(whole: Tensor, placement: Placement, rank: int, padding: float = 0) -> Tensor:
    """Copy one rank's shard out of a whole tensor. The shard is contiguous, and its padding is set to `padding`."""
    mesh, layout = placement
    shape = tuple(whole.shape)
    shard = torch.empty(layout.local_shape(shape), dtype=whole.dtype, device=whole.device)
    if (runs := _runs_of(whole.detach(), placement, rank)) is not None:
        shard.view(runs.shape).copy_(runs)
        return shard
    if is_padded(placement, shape):
        shard.fill_(padding)
    for box in layout.boxes(shape, mesh, rank):
        shard[box.in_shard] = whole.detach()[box.in_whole]
    return shard


def assemble(shards: Mapping[int, Tensor], shape: Shape, placement: Placement, strides: Shape | None = None) -> Tensor:
    """Build the whole tensor from shards, given by rank. Where ranks hold the same part, the lowest counts."""
    like = next(iter(shards.values()))
    whole = like.new_empty(shape) if strides is None else like.new_empty_strided(shape, strides)
    for rank in sorted(shards, reverse=True):
        if (runs := _runs_of(whole, placement, rank)) is not None:
            runs.copy_(shards[rank].reshape(runs.shape))
            continue
        for box in placement.layout.boxes(shape, placement.mesh, rank):
            whole[box.in_whole] = shards[rank][box.in_shard]
    return whole


def _runs_of(whole: Tensor, placement: Placement, rank: int) -> Tensor | None:
    """Return one view of a rank's elements if they lie in many equal runs, which would be slow to copy one by one."""
    splits, shape = placement.layout.splits, tuple(whole.shape)
    if len(splits) != 1 or splits[0].outer <= _MANY_RUNS or is_padded(placement, shape):
        return None
    dim, outer, inner, axes = splits[0]
    return whole.unflatten(dim, (outer, -1, inner)).select(dim + 1, position(placement.mesh, axes, rank))


def dense_strides(tensor: Tensor) -> Shape:
    """The tensor's strides, or those of its clone if its elements overlap or have gaps."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """Return the strides of a dense tensor whose dimensions lie in memory in this order, from the outermost in."""
    return torch.empty_permuted(shape, list(order), device="meta").stride()


def with_strides(tensor: Tensor, strides: Shape | None) -> Tensor:
    """Return the tensor if it has these strides or none are given, and otherwise a copy that has them."""
    if strides is None or strides == tensor.stride():
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def stack_shards(whole: Tensor, placement: Placement) -> Tensor:
    """Stack every rank's shard along a new first dimension. The result may be a view of `whole`."""
    mesh, split = placement.mesh, _simple_split(placement)
    if split is None:
        return torch.stack([take_shard(whole, placement, rank) for rank in range(mesh.size)])
    if missing := split.inner * mesh.size - whole.shape[split.dim]:
        whole = torch.nn.functional.pad(whole, (0, 0) * (whole.ndim - 1 - split.dim) + (0, missing))
    return whole.unflatten(split.dim, (mesh.size, split.inner)).movedim(split.dim, 0).contiguous()


def join_shards(stacked: Tensor, shape: Shape, placement: Placement) -> Tensor:
    """Undo `stack_shards`, and return the contiguous whole. The result may be a view of `stacked`."""
    if (split := _simple_split(placement)) is None:
        return assemble({rank: stacked[rank] for rank in placement.holders}, shape, placement)
    padded = stacked.movedim(0, split.dim).flatten(split.dim, split.dim + 1)
    return padded.narrow(split.dim, 0, shape[split.dim]).contiguous()


def _simple_split(placement: Placement) -> Split | None:
    """Return the placement's split if it has only one, which gives each rank in turn one run of a dimension."""
    split, *others = placement.layout.splits
    if not others and split.outer == 1 and split.axes == wide_axes(placement.mesh):
        return split
    return None

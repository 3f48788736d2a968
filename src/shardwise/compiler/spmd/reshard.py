"""The local work before and after a collective that moves a tensor from one layout to another.

Lowering inlines these functions. Each takes the move, the whole tensor's type, the mesh, and this rank's tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._torch.symbols import traced
from shardwise.ir.graph import TensorType
from shardwise.ir.layout.layout import Layout, Shape
from shardwise.ir.layout.mesh import Mesh, position, ranks_along
from shardwise.ir.layout.route import Move


class _DimSplit(NamedTuple):
    """How a move divides a local dimension: into blocks of `block` elements, each cut into `ranks` runs of `run`."""

    dim: int
    block: int
    ranks: int
    run: int


def take_slice(move: Move, whole: TensorType, mesh: Mesh, tensor: Tensor, rank: Tensor) -> Tensor:
    """Take this rank's piece, for a move that only splits the tensor further and so needs no collective."""
    cut = _split_of(move, move.after, whole.shape, mesh)
    place = position(mesh, move.axes, rank).reshape(1)
    return _split_by_rank(tensor, cut).index_select(cut.dim + 1, place).flatten(cut.dim, cut.dim + 2)


def before_collective(move: Move, whole: TensorType, mesh: Mesh, tensor: Tensor) -> Tensor:
    """Arrange a shard for the move's collective. To scatter, the first dimension must have a piece for each rank."""
    if move.kind not in ("reduce_scatter", "all_to_all"):
        return tensor
    cut = _split_of(move, move.after, whole.shape, mesh)
    return _split_by_rank(tensor, cut).movedim(cut.dim + 1, 0).flatten(cut.dim + 1, cut.dim + 2)


def after_collective(move: Move, whole: TensorType, mesh: Mesh, received: Tensor) -> Tensor:
    """Make the shard in the new layout from the collective's result. After a gather, join the pieces, less padding."""
    if move.kind not in ("all_gather", "all_to_all"):
        return received
    cut = _split_of(move, move.before, whole.shape, mesh)
    blocks = received.unflatten(cut.dim + 1, (-1, cut.run)).movedim(0, cut.dim + 1).flatten(cut.dim + 1, cut.dim + 2)
    return blocks.narrow(cut.dim + 1, 0, cut.block).flatten(cut.dim, cut.dim + 1)


def _split_of(move: Move, finer: Layout, shape: Shape, mesh: Mesh) -> _DimSplit:
    """Describe the split along the move's axes. `finer` is the layout that has it: that before the move, or after."""
    (split,) = (split for split in finer.splits if move.axes[-1] in split.axes)
    count = ranks_along(mesh, move.axes)
    run = split.inner
    block = split.period(shape) if split.axes == move.axes else count * run
    for within in finer.splits:  # A split that is nested in this one shortens what a rank holds.
        if within.dim == split.dim and within.outer > split.outer:
            block, run = (length // within.period(shape) * within.inner for length in (block, run))
    return _DimSplit(split.dim, traced(block), count, traced(run))


def _split_by_rank(tensor: Tensor, cut: _DimSplit) -> Tensor:
    """Reshape the split dimension into (blocks, ranks, run), and pad each block if it is too short."""
    blocks = tensor.unflatten(cut.dim, (-1, cut.block))
    if padding := cut.ranks * cut.run - cut.block:
        blocks = torch.constant_pad_nd(blocks, [0, 0] * (tensor.ndim - cut.dim - 1) + [0, padding])
    return blocks.unflatten(cut.dim + 1, (cut.ranks, cut.run))

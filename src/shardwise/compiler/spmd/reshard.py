"""The local work on each side of a move between layouts."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._torch.symbols import traced
from shardwise.ir.graph import TensorType
from shardwise.ir.layout.layout import Layout, Shape
from shardwise.ir.layout.mesh import Mesh, position, ranks_along
from shardwise.ir.layout.route import Move


class _Cut(NamedTuple):
    """How a rank's dimension relates to its pieces: blocks of `block` elements, each cut into `ranks` runs of `run`."""

    dim: int
    block: int
    ranks: int
    run: int


def take_slice(move: Move, whole: TensorType, mesh: Mesh, tensor: Tensor, rank: Tensor) -> Tensor:
    cut = _cut(move, move.after, whole.shape, mesh)
    place = position(mesh, move.axes, rank).reshape(1)
    return _pieces(tensor, cut).index_select(cut.dim + 1, place).flatten(cut.dim, cut.dim + 2)


def before_transfer(move: Move, whole: TensorType, mesh: Mesh, tensor: Tensor) -> Tensor:
    """The tensor to give to the move's collective: for a scatter, one piece for each rank."""
    if move.kind not in ("reduce_scatter", "all_to_all"):
        return tensor
    cut = _cut(move, move.after, whole.shape, mesh)
    return _pieces(tensor, cut).movedim(cut.dim + 1, 0).flatten(cut.dim + 1, cut.dim + 2)


def after_transfer(move: Move, whole: TensorType, mesh: Mesh, received: Tensor) -> Tensor:
    """The shard in the move's new layout: for a gather, the ranks' pieces joined, less their padding."""
    if move.kind not in ("all_gather", "all_to_all"):
        return received
    cut = _cut(move, move.before, whole.shape, mesh)
    blocks = received.unflatten(cut.dim + 1, (-1, cut.run)).movedim(0, cut.dim + 1).flatten(cut.dim + 1, cut.dim + 2)
    return blocks.narrow(cut.dim + 1, 0, cut.block).flatten(cut.dim, cut.dim + 1)


def _cut(move: Move, finer: Layout, shape: Shape, mesh: Mesh) -> _Cut:
    """The cut that the move's axes make in `finer`, which is its layout before or after."""
    (split,) = (split for split in finer.splits if move.axes[-1] in split.axes)
    count = ranks_along(mesh, move.axes)
    block, run = split.period(shape) if split.axes == move.axes else count * split.inner, split.inner
    for within in finer.splits:
        if within.dim == split.dim and within.outer > split.outer:
            block, run = (length // within.period(shape) * within.inner for length in (block, run))
    return _Cut(split.dim, traced(block), count, traced(run))


def _pieces(tensor: Tensor, cut: _Cut) -> Tensor:
    """The tensor with its dimension as (blocks, ranks, run)."""
    blocks = tensor.unflatten(cut.dim, (-1, cut.block))
    if padding := cut.ranks * cut.run - cut.block:
        blocks = torch.constant_pad_nd(blocks, [0, 0] * (tensor.ndim - cut.dim - 1) + [0, padding])
    return blocks.unflatten(cut.dim + 1, (cut.ranks, cut.run))

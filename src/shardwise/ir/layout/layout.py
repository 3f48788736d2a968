"""Layouts, which say where the elements of one tensor live on a mesh. `text.py` has their written form."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardwise.ir.layout.mesh import Axes, Mesh, position, ranks_along
from shardwise.ir.layout.sizes import piece

Shape = tuple[int, ...]  # In a graph or a layout, any size may be a symbolic `Size` too.


class Split(NamedTuple):
    """The sharding of one dimension over some mesh axes. It sees the dimension as (outer, ranks, inner).

    The dimension is `outer` equal blocks. Of each block, the rank at place p along `axes` holds the `inner` elements
    from p * inner on. Those past the end of the block are padding, which may hold any value.
    """

    dim: int
    outer: int
    inner: int
    axes: Axes

    def period(self, shape: Shape) -> int:
        """The length of one block."""
        return shape[self.dim] // self.outer

    def is_padded(self, shape: Shape, mesh: Mesh) -> bool:
        """Whether the ranks' pieces together are longer than a block."""
        return self.inner * ranks_along(mesh, self.axes) != self.period(shape)


def even_split(dim: int, size: int, axes: Axes, mesh: Mesh, outer: int = 1, unit: int = 1) -> Split:
    """Return the split with the least padding that keeps runs of `unit` elements together."""
    units = size // outer // unit
    return Split(dim, outer, unit * piece(units, ranks_along(mesh, axes)), axes)


class Layout(NamedTuple):
    """How one tensor is distributed. Each mesh axis splits a dimension, holds a partial sum, or else replicates.

    Along the `pending` axes, the tensor's value is the sum of what the ranks hold. Splits are sorted, so of two on one
    dimension the coarser comes first. Build one with `Layout.of`, which sorts them.
    """

    splits: tuple[Split, ...] = ()
    pending: Axes = ()

    @staticmethod
    def of(splits: Iterable[Split], pending: Iterable[int] = ()) -> "Layout":
        return Layout(tuple(sorted(splits)), tuple(sorted(pending)))

    @property
    def used_axes(self) -> Axes:
        """The mesh axes along which the tensor is not replicated."""
        return self.pending + tuple(axis for split in self.splits for axis in split.axes)

    def without(self, split: Split) -> "Layout":
        return Layout(tuple(other for other in self.splits if other != split), self.pending)

    def with_split(self, split: Split) -> "Layout":
        return Layout.of((*self.splits, split), self.pending)

    def renumbered(self, new_dims: Iterable[int]) -> "Layout":
        """Return the same layout for a tensor whose dimension d has moved to `new_dims[d]`."""
        moved = tuple(new_dims)
        return Layout.of((split._replace(dim=moved[split.dim]) for split in self.splits), self.pending)

    def nests(self, shape: Shape) -> bool:
        """Whether each split lies within the pieces of the coarser one on its dimension."""
        return all(
            coarse.inner % fine.period(shape) == 0 and fine.outer % coarse.outer == 0
            for coarse, fine in itertools.pairwise(self.splits)
            if coarse.dim == fine.dim
        )

    def local_shape(self, shape: Shape) -> Shape:
        """The shape that every rank holds, padding included."""
        sizes = list(shape)
        for split in self.splits:
            sizes[split.dim] = sizes[split.dim] // split.period(shape) * split.inner
        return tuple(sizes)

    def boxes(self, shape: Shape, mesh: Mesh, rank: int) -> Iterator["Box"]:
        """Yield the rectangular parts of the whole tensor that `rank` holds. They leave out padding."""
        runs = [self._runs(dim, shape, mesh, rank) for dim in range(len(shape))]
        for corner in itertools.product(*runs):
            offset, local_offset, size = (tuple(run[field] for run in corner) for field in range(3))
            yield Box(offset, local_offset, size)

    def _runs(self, dim: int, shape: Shape, mesh: Mesh, rank: int) -> list[tuple[int, int, int]]:
        """List the ranges of one dimension that the rank holds, as (start in the whole, start in the shard, length)."""
        runs = [(0, 0, shape[dim])]
        for split in self.splits:
            if split.dim == dim:
                period = split.period(shape)
                first = position(mesh, split.axes, rank) * split.inner
                length = min(split.inner, period - first)
                runs = [
                    (start + block * period + first, (local_start // period + block) * split.inner, length)
                    for start, local_start, size in runs
                    for block in range(size // period)
                    if length > 0
                ]
        return runs


class Box(NamedTuple):
    """A rectangle that starts at `offset` in the whole tensor and at `local_offset` in a rank's shard."""

    offset: Shape
    local_offset: Shape
    size: Shape

    @property
    def in_whole(self) -> tuple[slice, ...]:
        """The index that selects this box from the whole tensor."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.size, strict=True))

    @property
    def in_shard(self) -> tuple[slice, ...]:
        """The index that selects this box from the rank's shard."""
        return tuple(slice(start, start + size) for start, size in zip(self.local_offset, self.size, strict=True))


REPLICATED = Layout()

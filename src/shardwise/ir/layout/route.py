"""Finds the cheapest route from one layout to another: a series of moves, each a collective or a local slice."""

import heapq
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from shardwise.ir.layout.layout import Layout, Shape, Split
from shardwise.ir.layout.mesh import Axes, Mesh, ranks_along
from shardwise.ir.layout.sizes import elements

Kind = Literal["slice", "all_gather", "all_reduce", "reduce_scatter", "all_to_all"]


class Move(NamedTuple):
    """One step of a route. The cost model, the lowering and the scheduler all read this description."""

    kind: Kind
    axes: Axes
    before: Layout
    after: Layout


def traffic(kind: str, given: float, ranks: int) -> float:
    """Return how much each rank sends in a collective among `ranks`, if its input has the size `given`."""
    if kind == "slice":
        return 0
    if kind == "permute":
        return given
    if kind == "all_gather":
        return given * (ranks - 1)
    return given * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)


def given_elements(move: Move, shape: Shape, mesh: Mesh) -> int:
    """Return the number of elements in each rank's input to the move, padding included."""
    if move.kind == "reduce_scatter":
        return elements(move.after.local_shape(shape)) * ranks_along(mesh, move.axes)
    return elements(move.before.local_shape(shape))


def route(source: Layout, target: Layout, shape: Shape, mesh: Mesh) -> tuple[Move, ...] | None:
    """Return the moves with the least traffic, or None if `target` has a partial sum that `source` lacks."""
    if not set(target.pending) <= set(source.pending):
        return None
    return _router(target, shape, mesh).route(source)


_PricedRoute = tuple[float, int, tuple[Move, ...]]  # Traffic, the number of moves, and the moves.


class _Router:
    """Dijkstra's search toward one target. The planner asks from many sources, so each search builds on the last."""

    def __init__(self, target: Layout, shape: Shape, mesh: Mesh) -> None:
        self._target, self._shape, self._mesh = target, shape, mesh
        self._known: dict[Layout, _PricedRoute] = {target: (0, 0, ())}  # The best route from each source so far.
        self._steps = cache(self._find_steps)

    def route(self, source: Layout) -> tuple[Move, ...]:
        queue: list[tuple[float, int, tuple[Move, ...], Layout]] = [(0, 0, (), source)]
        visited = set()
        while source not in self._known:
            sent, length, moves, layout = heapq.heappop(queue)
            if layout == self._target:
                self._known[source] = sent, length, moves
            elif layout not in visited:
                visited.add(layout)
                for more, move in self._steps(layout):
                    # From a layout whose best route is known, go straight to the target.
                    known = self._known.get(move.after)
                    rest, count, later = known or (0, 0, ())
                    end = self._target if known else move.after
                    heapq.heappush(queue, (sent + more + rest, length + 1 + count, (*moves, move, *later), end))
        return self._known[source][2]

    def _find_steps(self, layout: Layout) -> list[tuple[float, Move]]:
        """List the valid moves from a layout, each with its traffic."""
        shape, mesh = self._shape, self._mesh
        moves = [move for move in _moves(layout, self._target, mesh) if move.after.nests(shape)]
        # In whole numbers, so that ties fall the same way whichever routes are known already.
        return [(round(traffic(m.kind, given_elements(m, shape, mesh), ranks_along(mesh, m.axes))), m) for m in moves]


_router = lru_cache(maxsize=1 << 13)(_Router)


@lru_cache(maxsize=1 << 13)
def _prefixes(split: Split, mesh: Mesh) -> list[Split]:
    """Return the split over its first axis only, over its first two, and so on up to the split itself."""
    return [
        split._replace(axes=split.axes[:count], inner=split.inner * ranks_along(mesh, split.axes[count:]))
        for count in range(1, len(split.axes) + 1)
    ]


def _moves(layout: Layout, target: Layout, mesh: Mesh) -> Iterator[Move]:
    """Yield the moves that may lead toward the target. The caller drops those whose splits do not nest."""
    to_sum = tuple(axis for axis in layout.pending if axis not in target.pending)
    if to_sum:
        yield Move("all_reduce", to_sum, layout, Layout(layout.splits, target.pending))
    # Undo a split, or only its last axes.
    for split in layout.splits:
        rest = layout.without(split)
        yield Move("all_gather", split.axes, layout, rest)
        for coarser in _prefixes(split, mesh)[:-1]:
            yield Move("all_gather", split.axes[len(coarser.axes) :], layout, rest.with_split(coarser))
    # Build one of the target's splits, or extend the part of it that the layout has, by one or more axes.
    for wanted in target.splits:
        stages = _prefixes(wanted, mesh)
        held = next((stage for stage in stages if stage in layout.splits), None)
        done = len(held.axes) if held else 0
        rest = layout.without(held) if held else layout
        for stage in stages[done:]:
            axes = stage.axes[done:]
            after = rest.with_split(stage)
            if not set(axes) & set(layout.used_axes):
                yield Move("slice", axes, layout, after)
            elif set(axes) <= set(to_sum):
                yield Move("reduce_scatter", axes, layout, Layout.of(after.splits, set(layout.pending) - set(axes)))
            for other in layout.splits:
                if other.axes == axes and other.dim != stage.dim:
                    yield Move("all_to_all", axes, layout, after.without(other))

"""Scheduling a lowered program within a memory budget."""

import math
from bisect import bisect_right
from collections.abc import Collection
from operator import attrgetter
from typing import Any, NamedTuple

from shardwise.graph.ir import Graph, Value
from shardwise.layout.conditions import Condition
from shardwise.layout.sizes import Size, applied, at
from shardwise.lowering.estimate import Estimate, estimate, input_bytes
from shardwise.lowering.in_place import settled
from shardwise.lowering.memory import Life, lifetimes, memory_profile
from shardwise.lowering.program import Program
from shardwise.lowering.recompute import recomputed
from shardwise.lowering.schedule import compacted, scheduled
from shardwise.lowering.work import Work

# How many heavy operators a transfer may be in flight across, when memory is short.
_SHORT_REACHES = (6, 1)
_MOST_TRIES = 4
_MUCH_ROOM = 1.5
_GROWTH, _MOST_STEPS = 1.03, 512


class Fitted(NamedTuple):
    program: Program
    figures: Estimate
    unbounded_bytes: int


def fit(lowered: Program, work: Work, fuses: bool, budget: float, scratch: Collection[int] = ()) -> Fitted:
    """If nothing fits, the smallest that was found, which is then the same for every budget that the state fits in."""

    def finished(program: Program, reach: float) -> Fitted:
        program = settled(scheduled(program, work, reach), scratch)
        figures = estimate(program, work, fuses)
        return Fitted(program, figures, figures.peak_bytes if reach == math.inf else free.unbounded_bytes)

    free: Fitted = finished(lowered, math.inf)
    inputs = input_bytes(lowered)
    if free.figures.peak_bytes <= budget or inputs > budget > 0:
        return free
    compact = compacted(lowered, work)
    for reach in _SHORT_REACHES if budget else ():
        program, target = compact, budget - inputs
        for _ in range(_MOST_TRIES):
            program = recomputed(program, work, fuses, target)
            reached = memory_profile(lifetimes(program.graph, fuses), len(program.graph.nodes)).max()
            fitted = finished(program, reach)
            if fitted.figures.peak_bytes <= budget:
                return fitted
            if reached > target:
                break
            target = reached - 1.05 * (fitted.figures.peak_bytes - budget)  # Transfers in flight take the difference.
    smallest = finished(recomputed(compact, work, fuses, 0), _SHORT_REACHES[-1])
    return min(free, smallest, key=lambda fitted: fitted.figures.peak_bytes)


def room_to_grow(program: Program, fuses: bool, spare: int) -> list[Condition]:
    """The sizes at which the program takes at most `spare` bytes more."""
    graph = program.graph
    if not (symbols := graph.symbols().values()):
        return []
    lives = lifetimes(graph, fuses)

    def scaled(step: int) -> dict[str, int]:
        return {symbol.name: int(symbol.planned * _GROWTH**step) for symbol in symbols}

    def peak(step: int) -> float:
        def nbytes(value: Value) -> float:
            return float(at(value.numel(), sizes) * value.dtype.itemsize)

        sizes = scaled(step)
        return memory_profile(lives, len(graph.nodes), nbytes).max() + sum(map(nbytes, graph.inputs))

    # With much room, a rough bound lets one size grow far. Otherwise each is limited as if all grew in proportion.
    bound, budget = _upper_bound(graph, lives), int(peak(0) + spare)
    if type(bound) is Size and _MUCH_ROOM * bound.planned <= budget:
        return [Condition(applied("<=", bound, budget), "the memory budget")]
    largest = scaled(max(bisect_right(range(_MOST_STEPS), peak(0) + spare, key=peak) - 1, 0))
    return [Condition(applied("<=", Size.of(s), largest[s.name]), "the memory budget") for s in symbols]


def _upper_bound(graph: Graph, lives: dict[Value, Life]) -> Size | int:
    """Of the peak, as if the tensors of each size had theirs at one time."""
    alike: dict[Any, dict[Value, Life]] = {}
    for value, life in lives.items():
        alike.setdefault(type(count := value.numel()) is Size and count, {})[value] = life
    bound = sum(value.numel() * value.dtype.itemsize for value in graph.inputs)
    for count, own in alike.items():
        weight = attrgetter("dtype.itemsize" if count else "nbytes")
        bound += (count or 1) * int(memory_profile(own, len(graph.nodes), weight).max())
    return bound

"""How far a program's variable sizes may grow before it outgrows its budget."""

from bisect import bisect_right
from operator import attrgetter
from typing import Any

from shardwise.compiler.spmd.liveness import Life, lifetimes, memory_profile
from shardwise.compiler.spmd.program import Program
from shardwise.ir.graph import Graph, Value
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.sizes import Size, applied, at

_MUCH_ROOM = 1.5
_GROWTH, _MOST_STEPS = 1.03, 512


def room_to_grow(program: Program, fuses: bool, spare: int) -> list[Condition]:
    """The sizes at which the program takes at most `spare` bytes more."""
    graph = program.graph
    every = {**graph.symbols(), **{n: s for body in program.bodies() for n, s in body.graph.symbols().items()}}.values()
    if not (symbols := [symbol for symbol in every if not symbol.is_late]):
        return []
    lives = lifetimes(graph, fuses)

    def scaled(step: int) -> dict[str, int]:
        return {symbol.name: int(symbol.planned * _GROWTH**step) for symbol in every}

    def peak(step: int) -> float:
        def nbytes(value: Value) -> float:
            return float(at(value.numel(), sizes) * value.dtype.itemsize)

        sizes = scaled(step)
        return memory_profile(lives, len(graph.nodes), nbytes).max() + sum(map(nbytes, graph.inputs))

    # With much room, a rough bound lets one size grow far. Otherwise each is limited as if all grew in proportion.
    bound, budget = _upper_bound(graph, lives), int(peak(0) + spare)
    if type(bound) is Size and len(symbols) == len(every) and _MUCH_ROOM * bound.planned <= budget:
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

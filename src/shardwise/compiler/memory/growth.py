"""Finding how far a program's variable sizes may grow before it outgrows its memory budget.

A program is fitted for one planned value of each size, but serves others too. The limits that are found here become
conditions of the program, so a call with larger sizes does not use it.
"""

from bisect import bisect_right
from operator import attrgetter

from shardwise.compiler.spmd.liveness import Life, lifetimes, memory_profile
from shardwise.compiler.spmd.program import Program
from shardwise.ir.graph import Graph, Value
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.sizes import Size, applied, at

_MUCH_ROOM = 1.5  # The rough bound is used if the budget is at least this multiple of it.
_GROWTH = 1.03  # Otherwise all sizes are grown by this factor at a time,
_MOST_STEPS = 512  # up to so many times.


def room_to_grow(program: Program, fuses: bool, spare: int) -> list[Condition]:
    """Return conditions on the variable sizes, under which the program takes at most `spare` bytes more."""
    graph = program.graph
    symbols = dict(graph.symbols())
    for body in program.bodies():
        symbols |= body.graph.symbols()
    # An unbacked size is known only once the program runs, so no condition can limit it.
    backed = [symbol for symbol in symbols.values() if not symbol.is_late]
    if not backed:
        return []
    lives = lifetimes(graph, fuses)

    def sizes_after(steps: int) -> dict[str, int]:
        return {symbol.name: int(symbol.planned * _GROWTH**steps) for symbol in symbols.values()}

    def peak_after(steps: int) -> float:
        sizes = sizes_after(steps)

        def nbytes(value: Value) -> float:
            return float(at(value.numel(), sizes) * value.dtype.itemsize)

        return memory_profile(lives, len(graph.nodes), nbytes).max() + sum(map(nbytes, graph.inputs))

    # With much room, a rough bound lets one size grow far. Otherwise each is limited as if all grew in proportion.
    budget = peak_after(0) + spare
    bound = _upper_bound(graph, lives)
    if type(bound) is Size and len(backed) == len(symbols) and _MUCH_ROOM * bound.planned <= int(budget):
        return [Condition(applied("<=", bound, int(budget)), "the memory budget")]
    steps = max(bisect_right(range(_MOST_STEPS), budget, key=peak_after) - 1, 0)
    largest = sizes_after(steps)
    return [Condition(applied("<=", Size.of(symbol), largest[symbol.name]), "the memory budget") for symbol in backed]


def _upper_bound(graph: Graph, lives: dict[Value, Life]) -> Size | int:
    """Bound the peak by a formula in the variable sizes.

    Tensors with the same symbolic number of elements form a group, as do all of fixed size. The bound assumes that all
    groups reach their own peaks at once.
    """
    groups: dict[int | None, dict[Value, Life]] = {}
    for value, life in lives.items():
        count = value.numel()
        groups.setdefault(count if type(count) is Size else None, {})[value] = life
    bound = sum(value.numel() * value.dtype.itemsize for value in graph.inputs)
    for numel, group in groups.items():
        if numel is None:
            bound += int(memory_profile(group, len(graph.nodes)).max())
        else:
            bound += numel * int(memory_profile(group, len(graph.nodes), attrgetter("dtype.itemsize")).max())
    return bound

"""Branches on data-dependent scalars, and how a trace guesses their outcomes when its tensors have no values.

A trace follows one outcome of each such branch. The run then checks them, and if one was wrong the call starts again,
with the values that it has learnt.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from shardwise.ir.graph import Graph, Value

# The real values of the numbers that a call reads from tensors. A key is a hash of all that leads to the number, so
# within one call, equal keys mean equal values on whatever path.
KnownValues = Mapping[str, Any]
NOTHING_KNOWN: KnownValues = MappingProxyType({})

# Computes the real elements of a vector in a graph, or gives None if it declines. Its last argument is a function that
# gives the contents of the graph's inputs.
Evaluate = Callable[[Graph, Value, Callable[[Value], Any]], list[Any] | None]


class BranchDecision(NamedTuple):
    """Which way a branch on a data-dependent scalar went, or the value of such an int that Python needed."""

    line: str
    outcome: Any


Path = tuple[BranchDecision, ...]  # All of a trace's decisions, in order.


class WrongGuess(Exception):
    """A run has found that the call takes another path than its trace did. The run has changed nothing."""

    def __init__(self, known: KnownValues, line: str) -> None:
        self.known = known
        self.line = line


class BranchHints(NamedTuple):
    """Where a trace gets the outcome of a branch from, in this order.

    If none of them gives it, the trace takes the default path: the outcome for finite numbers and full masks.
    """

    known: KnownValues = NOTHING_KNOWN
    likely: Sequence[Path] = ()  # The paths of earlier calls. The likeliest comes first.
    concrete_eval: Evaluate | None = None

    def expected(self, path: Path, line: str) -> BranchDecision | None:
        """Return what the likeliest earlier call that began with `path` decided next, if that was at this line."""
        for other in self.likely:
            if len(other) > len(path) and other[: len(path)] == path and other[len(path)].line == line:
                return other[len(path)]
        return None

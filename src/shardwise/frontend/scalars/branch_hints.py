"""What Python decides by the values of tensors, and how a trace guesses that before there are any."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from shardwise.ir.graph import Graph, Value

Known = Mapping[str, Any]  # The true values of reads, by their keys. Equal keys mean equal values, on whatever path.
NOTHING_KNOWN: Known = MappingProxyType({})
Evaluate = Callable[[Graph, Value, Callable[[Value], Any]], list[Any] | None]  # The last gives an input's contents.


class Decision(NamedTuple):
    """Which way a branch went, or the value of an int that Python needed."""

    line: str
    outcome: Any


Path = tuple[Decision, ...]


class WrongGuess(Exception):
    """A run has found that the call takes another path. It has changed nothing."""

    def __init__(self, known: Known, line: str) -> None:
        self.known, self.line = known, line


class BranchHints(NamedTuple):
    """Where a decision's outcome comes from, in this order. With none of them, it is that for ordinary values."""

    known: Known = NOTHING_KNOWN
    likely: Sequence[Path] = ()  # Those of earlier calls, the likeliest first.
    oracle: Evaluate | None = None

    def expected(self, path: Path, line: str) -> Decision | None:
        """What earlier calls decided at this line, after that path."""
        nexts = (other[len(path)] for other in self.likely if len(other) > len(path) and other[: len(path)] == path)
        return next((decision for decision in nexts if decision.line == line), None)

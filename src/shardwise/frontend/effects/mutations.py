"""The changes that a step makes to Python state at every call, such as `self.count += 1` or `losses.append(x)`.

Each such change would give the next call another signature, and so another trace. So a trace reports them, and later
signatures allow for them: the number becomes a traced scalar, and the list's items are left out.
"""

from __future__ import annotations

import collections
import enum
import threading
from collections.abc import Callable, Iterable
from typing import Any

from shardwise.frontend.scalars.traced import TracedScalar
from shardwise.ir.recorder import Untraceable

_MOST_NUMBERS = 1024
_NUMBER_CONTAINERS = (list, tuple, dict, collections.defaultdict)


class Mutation(enum.Enum):
    """How a step keeps changing one entry."""

    CHANGES = enum.auto()  # It gets other numbers at every call, so they are traced scalars, like a float argument.
    GROWS = enum.auto()  # A list or deque is appended to and never read, so its items do not matter.
    NONE = enum.auto()  # One of those was tried, and did not hold.


class Mutations(dict[str, Mutation]):
    """All that is known of one function's mutations, by the name that a signature gives the entry."""

    learns_numbers = True  # Whether traces may add entries of the kind CHANGES for the numbers that they assign.


def holds_only_numbers(value: object) -> bool:
    """Whether a value is a number, or a few of them in lists, tuples and dicts."""
    waiting: list[Any] = [value]
    for item in waiting:
        kind = type(item)
        if kind in _NUMBER_CONTAINERS and len(waiting) + len(item) <= _MOST_NUMBERS:
            waiting += item.values() if isinstance(item, dict) else item
        elif kind not in (int, float, TracedScalar):
            return False
    return True


class ListWasRead(Untraceable):
    """The step does more with a list than append to it."""


class AppendOnlyProxy:
    """Takes the place, during a trace, of a list or deque that the step is assumed only to append to.

    Appending calls `defer` with the real method and its argument, so that each run can make that call. Any other use
    ends the trace. For other threads, it acts as the real container.
    """

    def __init__(self, name: str, real: Any, defer: Callable[[Any, Any], None]) -> None:
        self.name = name
        self.real = real
        self.was_read = False
        self._defer = defer
        self._thread = threading.get_ident()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `isinstance`.
        return type(self.real)

    def append(self, item: object) -> None:
        self._call(self.real.append, item)

    def extend(self, items: Iterable[object]) -> None:
        self._call(self.real.extend, list(items))

    def __iadd__(self, items: Iterable[object]) -> AppendOnlyProxy:
        self.extend(items)
        return self

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.real, name)
        if threading.get_ident() == self._thread:
            self.was_read = True
            raise ListWasRead(f"it reads {self.name}, which the trace had assumed that it only appends to.")
        return found

    def _call(self, method: Callable[[Any], None], argument: object) -> None:
        if threading.get_ident() == self._thread:
            self._defer(method, argument)
        else:
            method(argument)


def _forward_to_getattr(name: str) -> Callable[..., Any]:
    """Make a special method that counts as a read. Python looks those up in the class, past `__getattr__`."""
    return lambda self, *args: self.__getattr__(name)(*args)


for _name in ("len", "iter", "reversed", "getitem", "setitem", "delitem", "contains", "add", "mul", "eq", "ne", "repr"):
    setattr(AppendOnlyProxy, f"__{_name}__", _forward_to_getattr(f"__{_name}__"))
AppendOnlyProxy.__radd__ = _forward_to_getattr("__add__")  # type: ignore[attr-defined]

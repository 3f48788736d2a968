"""What steps have been seen to do to Python state, so that later signatures need not take each change for a new one."""

import collections
import enum
import threading
from collections.abc import Callable, Iterable
from typing import Any

from shardwise.frontend.scalars.traced import TracedScalar
from shardwise.ir.recorder import Untraceable

_MOST_NUMBERS = 1024


class Mutation(enum.Enum):
    CHANGES = enum.auto()  # An entry gets other numbers at every call, so they are live, like an argument's.
    GROWS = enum.auto()  # A list or deque is appended to and never read, so its items do not matter.
    NONE = enum.auto()  # One of those was tried, and did not hold.


class Mutations(dict[str, Mutation]):
    """By the name that a signature gives the entry."""

    learns_numbers = True


def holds_only_numbers(value: object) -> bool:
    """A number, or a few of them in lists, tuples and dicts."""
    waiting = [value]
    for item in waiting:
        kind = type(item)
        if kind in (list, tuple, dict, collections.defaultdict) and len(waiting) + len(item) <= _MOST_NUMBERS:  # type: ignore[arg-type]
            waiting += item.values() if isinstance(item, dict) else item  # type: ignore[arg-type]
        elif kind not in (int, float, TracedScalar):
            return False
    return True


class IsRead(Untraceable):
    """The step does more with a list than append to it."""


class Appending:
    """Stands in for a list or deque that only grows. `defer` notes a method and its argument for each run."""

    def __init__(self, name: str, real: Any, defer: Callable[[Any, Any], None]) -> None:
        vars(self).update(name=name, real=real, was_read=False, _defer=defer, _thread=threading.get_ident())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def append(self, item: object) -> None:
        (self._defer if threading.get_ident() == self._thread else _at_once)(self.real.append, item)

    def extend(self, items: Iterable[object]) -> None:
        (self._defer if threading.get_ident() == self._thread else _at_once)(self.real.extend, list(items))

    def __iadd__(self, items: Iterable[object]) -> "Appending":
        self.extend(items)
        return self

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.real, name)
        if threading.get_ident() == self._thread:
            self.was_read = True
            raise IsRead(f"it reads {self.name}, which it was taken only to append to.")
        return found


def _at_once(method: Callable[[Any], None], argument: object) -> None:
    method(argument)


def _reading(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.__getattr__(name)(*args)


for _name in ("len", "iter", "reversed", "getitem", "setitem", "delitem", "contains", "add", "mul", "eq", "ne", "repr"):
    setattr(Appending, f"__{_name}__", _reading(f"__{_name}__"))
Appending.__radd__ = _reading("__add__")  # type: ignore[attr-defined]

"""What one trace read beyond its call's signature, in a form that is quick to check at every call."""

import ctypes
import gc
import operator
from collections.abc import Callable, Sequence, Sized
from itertools import compress, count, repeat
from typing import Any, NamedTuple

from shardwise.frontend.guards.namespaces import MISSING, Entry
from shardwise.frontend.guards.walk import PLAIN, Digest

_BY_VALUE = {*PLAIN, float, complex}
_MARK = [MISSING]
_POINTER = ctypes.sizeof(ctypes.c_void_p)


class EntryGuard(NamedTuple):
    """A key of a dict has a value, which may be MISSING."""

    name: str
    entries: dict[Any, Any]
    key: object
    value: object
    entry: Entry | None = None  # What a signature needs in order to follow the value and its successors.


class SizeGuard(NamedTuple):
    name: str
    sized: Sized
    size: int
    tolerates: Callable[[], bool] = bool  # Asked if it has another size.


class ValueGuard(NamedTuple):
    name: str
    read: Callable[[], object]
    value: object
    holder: object = None  # A cell, function, list or set. The value stays the same while this holds the same objects.
    entry: Entry | None = None


Guard = EntryGuard | SizeGuard | ValueGuard


class Guards:
    def __init__(self, guards: Sequence[Guard] = ()) -> None:
        self._of_entries = [guard for guard in guards if isinstance(guard, EntryGuard)]
        self._of_sizes = [guard for guard in guards if isinstance(guard, SizeGuard)]
        of_values = [guard for guard in guards if isinstance(guard, ValueGuard)]
        self._of_values = [guard for guard in of_values if guard.holder is None]
        self._of_holders = [guard for guard in of_values if guard.holder is not None]
        # Each holder is followed by a mark, so that an item cannot pass from one to the next unseen.
        self._holders = [holder for guard in self._of_holders for holder in (guard.holder, _MARK)]
        self._held = Objects([MISSING])
        self._dicts, self._keys = [g.entries for g in self._of_entries], [g.key for g in self._of_entries]
        self._values = Objects([guard.value for guard in self._of_entries])
        self._sized, self._sizes = [g.sized for g in self._of_sizes], [g.size for g in self._of_sizes]

    def names(self) -> list[str]:
        return [
            guard.name
            for guards in (self._of_entries, self._of_sizes, self._of_values, self._of_holders)
            for guard in guards
        ]

    def broken(self) -> Guard | None:
        """The first that no longer holds."""
        values = tuple(map(dict.get, self._dicts, self._keys, repeat(MISSING)))
        if not self._values.are(values):
            for index in compress(count(), map(operator.is_not, values, self._values.items)):
                if not is_same(values[index], self._values.items[index]):
                    return self._of_entries[index]
        if (sizes := list(map(len, self._sized))) != self._sizes:
            for index in compress(count(), map(operator.ne, sizes, self._sizes)):
                if not self._of_sizes[index].tolerates():
                    return self._of_sizes[index]
            self._sizes = sizes
        for guard in self._of_values:
            if not is_same(guard.read(), guard.value):
                return guard
        if not self._held.are(held := tuple(gc.get_referents(*self._holders))):
            for guard in self._of_holders:
                if not is_same(guard.read(), guard.value):
                    return guard
            self._held = Objects(held)
        return None


class Objects:
    """Thousands of objects, which it keeps alive."""

    def __init__(self, items: Sequence[object]) -> None:
        self.items = tuple(items)
        self._addresses = _addresses(self.items)

    def are(self, others: tuple[object, ...]) -> bool:
        """Whether those are the very same, in the same order."""
        return _addresses(others) == self._addresses


def _addresses(items: tuple[object, ...]) -> bytes:
    """A tuple's own array of them. Comparing two is twenty times as fast as asking `is` of each pair."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * _POINTER)


def is_same(first: object, second: object) -> bool:
    """Whether Python code could not tell them apart, short of `is`."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is Digest:
        return first == second
    if isinstance(first, tuple) and isinstance(second, tuple):
        are_alike = len(first) == len(second)
        return are_alike and (_addresses(first) == _addresses(second) or all(map(is_same, first, second)))
    return type(first) in _BY_VALUE and repr(first) == repr(second)

"""The guards on what one trace read beyond its call's signature, in a form that is quick to check at every call.

`reads.py` finds them.
"""

import ctypes
import gc
import operator
from collections.abc import Callable, Sequence, Sized
from itertools import compress, count, repeat
from typing import Any, NamedTuple

from shardwise.frontend.guards.kinds import PLAIN, Digest
from shardwise.frontend.guards.namespaces import MISSING, NamespaceEntry

_COMPARED_BY_VALUE = {*PLAIN, float, complex}
_SEPARATOR = [MISSING]
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


class EntryGuard(NamedTuple):
    """Holds while `entries[key]` is `value`. A value of MISSING means that there is no such key."""

    name: str
    entries: dict[Any, Any]
    key: object
    value: object
    entry: NamespaceEntry | None = None  # What to add to the signature, to follow this value and those that replace it.


class SizeGuard(NamedTuple):
    """Holds while `sized` has the length `size`, or else if `tolerates` says that the change does not matter."""

    name: str
    sized: Sized
    size: int
    tolerates: Callable[[], bool] | None = None


class ValueGuard(NamedTuple):
    """Holds while `read()` gives `value`."""

    name: str
    read: Callable[[], object]
    value: object
    holder: object = None  # A cell, function, list or set. While this holds the same objects, `read` is not called.
    entry: NamespaceEntry | None = None  # As for `EntryGuard`.


Guard = EntryGuard | SizeGuard | ValueGuard


class ObservedGuards:
    """All of a trace's observed guards. There may be thousands, so each kind is laid out in lists to check in bulk."""

    def __init__(self, guards: Sequence[Guard] = ()) -> None:
        self._of_entries = [guard for guard in guards if isinstance(guard, EntryGuard)]
        self._dicts = [guard.entries for guard in self._of_entries]
        self._keys = [guard.key for guard in self._of_entries]
        self._values = IdentityTuple([guard.value for guard in self._of_entries])

        self._of_sizes = [guard for guard in guards if isinstance(guard, SizeGuard)]
        self._sized = [guard.sized for guard in self._of_sizes]
        self._sizes = [guard.size for guard in self._of_sizes]

        of_values = [guard for guard in guards if isinstance(guard, ValueGuard)]
        self._of_values = [guard for guard in of_values if guard.holder is None]
        self._of_holders = [guard for guard in of_values if guard.holder is not None]
        # Each holder is followed by a separator, so that an item cannot pass from one to the next unseen.
        self._holders = [holder for guard in self._of_holders for holder in (guard.holder, _SEPARATOR)]
        self._held = IdentityTuple([MISSING])  # What they held at the last check. This first value matches nothing.

    def names(self) -> list[str]:
        """Return the name of every guard."""
        kinds = self._of_entries, self._of_sizes, self._of_values, self._of_holders
        return [guard.name for guards in kinds for guard in guards]

    def broken(self) -> Guard | None:
        """Return the first guard that no longer holds, or None if all do."""
        values = tuple(map(dict.get, self._dicts, self._keys, repeat(MISSING)))
        if not self._values.matches(values):
            replaced = map(operator.is_not, values, self._values.items)
            for index in compress(count(), replaced):
                if not is_same(values[index], self._values.items[index]):
                    return self._of_entries[index]

        sizes = list(map(len, self._sized))
        if sizes != self._sizes:
            resized = map(operator.ne, sizes, self._sizes)
            for size_guard in compress(self._of_sizes, resized):
                if size_guard.tolerates is None or not size_guard.tolerates():
                    return size_guard
            self._sizes = sizes

        for guard in self._of_values:
            if not is_same(guard.read(), guard.value):
                return guard

        held = tuple(gc.get_referents(*self._holders))
        if not self._held.matches(held):
            for guard in self._of_holders:
                if not is_same(guard.read(), guard.value):
                    return guard
            self._held = IdentityTuple(held)
        return None


class IdentityTuple:
    """Thousands of objects that can be compared with others by identity, all at once. It keeps them alive."""

    def __init__(self, items: Sequence[object]) -> None:
        self.items = tuple(items)
        self._addresses = _addresses(self.items)

    def matches(self, others: tuple[object, ...]) -> bool:
        """Whether those are the very same objects, in the same order."""
        return _addresses(others) == self._addresses


def _addresses(items: tuple[object, ...]) -> bytes:
    """Copy a tuple's array of pointers. Comparing two of those is twenty times as fast as asking `is` of each pair."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * _POINTER_BYTES)


def is_same(first: object, second: object) -> bool:
    """Whether Python code could not tell two values apart, except with `is`."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is Digest:
        return first == second
    if isinstance(first, tuple) and isinstance(second, tuple):
        if len(first) != len(second):
            return False
        return _addresses(first) == _addresses(second) or all(map(is_same, first, second))
    return type(first) in _COMPARED_BY_VALUE and repr(first) == repr(second)  # `==` would confuse 0.0 with -0.0.

"""Everything that Python code can read a value from, seen as a mapping: lists, attributes, cells and globals."""

import inspect
import os
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from shardwise._torch.tracing import PARAMETER_MARK
from shardwise.source import is_user_file

Holder = MutableMapping[Any, Any]


class Items(Holder):
    """A list."""

    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __getitem__(self, index: int) -> Any:
        return self._items[index]

    def __setitem__(self, index: int, value: Any) -> None:
        self._items[index : index + 1] = [value]

    def __delitem__(self, index: int) -> None:
        del self._items[index:]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self._items)))

    def __len__(self) -> int:
        return len(self._items)

    def values(self) -> Any:
        return self._items


class _PartOfMapping(Holder):
    """Those of `_entries` that a subclass iterates over."""

    _entries: Any

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Entries(_PartOfMapping):
    """Some entries of a dict, such as the globals that one function uses."""

    def __init__(self, entries: Any, names: Iterable[str]) -> None:
        self._entries, self._names = entries, tuple(names)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self._entries)

    def values(self) -> Any:
        return [self._entries[name] for name in self._names if name in self._entries]


class Attributes(Entries):
    """Some attributes of a class, a closure's cell or an object with slots."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        super().__init__(_AttributeAccess(owner), names)


class _AttributeAccess:
    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner)[name] if isinstance(self._owner, type) else getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __contains__(self, name: str) -> bool:
        try:
            self[name]
        except (AttributeError, KeyError, ValueError):  # ValueError is an empty cell.
            return False
        return True


class TensorAttributes(_PartOfMapping):
    """What users have set on a tensor, such as `weight.lr_scale`. While it is lent, those of its substitute."""

    def __init__(self, tensor: Any) -> None:
        kind: Any = type(tensor)
        self.tensor, self._entries, self._hidden = tensor, vars(tensor), _own_fields(kind)

    @contextmanager
    def lent_to(self, substitute: Any) -> Iterator[None]:
        real, contents = (self._entries, self._hidden), dict(self)
        self._entries, self._hidden = vars(substitute), frozenset(vars(substitute).keys() - contents.keys())
        self.update(contents)
        try:
            yield
        finally:
            self._entries, self._hidden = real

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._entries if name not in self._hidden)

    def values(self) -> Any:
        return [value for name, value in self._entries.items() if name not in self._hidden] if self._entries else ()


@cache
def _own_fields(kind: type) -> frozenset[str]:
    """What a tensor subclass declares for itself, and the fields that a plain tensor gains when it is sharded."""
    declared = (name for base in kind.__mro__ for name in inspect.get_annotations(base))
    return frozenset([*declared, "local", "placement", "rank", PARAMETER_MARK])


def slots_of(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if "__" not in name]


def attributes_of(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def restore(holder: Holder, contents: dict[Any, Any]) -> None:
    for key in [key for key in holder if key not in contents][::-1]:
        del holder[key]
    present = dict(holder.items())
    for key, value in contents.items():
        if key not in present or present[key] is not value:
            holder[key] = value


def is_own_file(filename: str) -> bool:
    """Whether a file is the user's own, and not part of an installed package."""
    return is_user_file(filename) and f"-packages{os.sep}" not in filename

"""Everything that Python code can read a value from, seen as a mapping: lists, attributes, cells and globals."""

import dis
import os
from collections.abc import Iterable, Iterator, MutableMapping
from functools import cache
from types import CodeType, FunctionType
from typing import Any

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


class Entries(Holder):
    """Some entries of a dict, such as the globals that one function uses."""

    def __init__(self, entries: Any, names: Iterable[str]) -> None:
        self._entries, self._names = entries, tuple(names)

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self._entries)

    def __len__(self) -> int:
        return sum(1 for _ in self)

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


@cache
def names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that code uses, nested functions included; and every name or text in it."""
    used = [op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")]
    mentioned = [*code.co_names, *(text for text in code.co_consts if isinstance(text, str))]
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            used += names_in(nested)[0]
            mentioned += names_in(nested)[1]
    return tuple(dict.fromkeys(used)), tuple(dict.fromkeys(mentioned))


def attributes_in_reach(function: FunctionType, kind: type) -> list[str]:
    """The attributes of a `kind` object that `function` may read, itself or through functions and methods."""
    names: dict[str, None] = dict.fromkeys(("__call__", "__getitem__", "__iter__", "__len__"))
    waiting, visited = [function, *(getattr(kind, name, None) for name in names)], set()
    while waiting:
        current = waiting.pop()
        current = getattr(current, "fget", None) or getattr(current, "__func__", current)
        if isinstance(current, FunctionType) and current not in visited:
            visited.add(current)
            waiting.append(getattr(current, "__wrapped__", None))
            if is_own_file(current.__code__.co_filename):
                used, mentioned = names_in(current.__code__)
                names.update(dict.fromkeys(mentioned))
                waiting += [current.__globals__.get(name) for name in used]
                waiting += [getattr(kind, name, None) for name in mentioned]
                for cell in current.__closure__ or ():
                    waiting += Attributes(cell, ["cell_contents"]).values()
    return list(names)

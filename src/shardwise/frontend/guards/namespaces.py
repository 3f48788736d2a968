"""Everything that Python code can read a value from, seen as a mapping: lists, attributes, cells and globals.

Such a *namespace* lets a trace treat them all alike: it reads them, swaps fake tensors in, finds what the step has
assigned, and puts the old values back. A dict is its own namespace.
"""

import inspect
from collections.abc import Container, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch

from shardwise._torch.tracing import PARAMETER_MARK

Namespace = MutableMapping[Any, Any]

MISSING: Any = object()  # The value of an entry that does not exist.


class NamespaceEntry(NamedTuple):
    """One attribute or variable, in the form in which it can be added to a signature."""

    prefix: str  # What its dotted name begins with.
    namespace: Namespace  # It has only this one key.


class Items(Namespace):
    """A list, as a mapping from its indices. Setting the next index appends, and deleting one cuts the list there."""

    def __init__(self, items: list[Any]) -> None:
        self.owner = items

    def __getitem__(self, index: int) -> Any:
        return self.owner[index]

    def __setitem__(self, index: int, value: object) -> None:
        self.owner[index : index + 1] = [value]

    def __delitem__(self, index: int) -> None:
        del self.owner[index:]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.owner)))

    def __len__(self) -> int:
        return len(self.owner)

    def values(self) -> Any:
        return self.owner


class _PartOfMapping(Namespace):
    """A view of some keys of the mapping `_entries`. A subclass says which, by its `__iter__`."""

    _entries: Any

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __setitem__(self, name: str, value: object) -> None:
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Entries(_PartOfMapping):
    """Some entries of a dict, such as the globals that one function uses."""

    def __init__(self, entries: object, names: Iterable[str]) -> None:
        self.owner = self._entries = entries
        self.names = tuple(names)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if name in self._entries)

    def values(self) -> Any:
        return [self._entries[name] for name in self.names if name in self._entries]


class Attributes(Entries):
    """Some attributes of a class, a closure's cell or an object with slots."""

    def __init__(self, owner: object, names: Iterable[str]) -> None:
        super().__init__(_AttributeAccess(owner), names)
        self.owner = owner


class _AttributeAccess:
    """Makes an object's attributes look like the items of a dict. Of a class, it sees none that are inherited."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return vars(self._owner)[name] if isinstance(self._owner, type) else getattr(self._owner, name)
        except (AttributeError, ValueError):  # ValueError is an empty cell.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __contains__(self, name: str) -> bool:
        try:
            self[name]
        except KeyError:
            return False
        return True


class TensorAttributes(_PartOfMapping):
    """The attributes that users have set on a tensor, such as `weight.lr_scale`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        kind: Any = type(tensor)
        self.tensor = tensor
        self._entries = vars(tensor)
        self._hidden = _own_fields(kind)

    @contextmanager
    def lent_to(self, substitute: torch.Tensor) -> Iterator[None]:
        """Copy the attributes to a substitute, such as a fake tensor, and be a view of its attributes in the block."""
        real = self._entries, self._hidden
        contents = dict(self)
        self._entries = vars(substitute)
        self._hidden = frozenset(vars(substitute).keys() - contents.keys())
        self.update(contents)
        try:
            yield
        finally:
            self._entries, self._hidden = real

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._entries if name not in self._hidden)

    def values(self) -> Any:
        if not self._entries:
            return ()
        return [value for name, value in self._entries.items() if name not in self._hidden]


class BareTensors:
    """Tensors on which users have set nothing, as on nearly all parameters. They are checked together."""

    def __init__(self, namespaces: list[TensorAttributes]) -> None:
        self._by_fields: dict[frozenset[str], list[dict[str, Any]]] = {}
        for namespace in namespaces:
            self._by_fields.setdefault(namespace._hidden, []).append(namespace._entries)

    def are_bare(self) -> bool:
        """Whether each tensor still has no attributes but its own fields."""
        return all(fields.issuperset(chain(*filter(None, dicts))) for fields, dicts in self._by_fields.items())


@cache
def _own_fields(kind: type) -> frozenset[str]:
    """Return the fields that a tensor subclass declares, and those that a plain tensor gains when it is sharded."""
    declared = (name for base in kind.__mro__ for name in inspect.get_annotations(base))
    return frozenset([*declared, "local", "placement", "rank", PARAMETER_MARK])


def places_of(namespace: Namespace) -> Iterable[tuple[int, Any]]:
    """Return the *place* of each named entry: the id of what holds it, and its key. All views of it agree on that."""
    if isinstance(namespace, Entries):
        return [(id(namespace.owner), name) for name in namespace.names]
    if isinstance(namespace, dict):
        return [(id(namespace), key) for key in list(namespace) if type(key) is str]
    return []


def slots_of(kind: type) -> list[str]:
    """Return the names of a class's slots, with the inherited ones, but without those like `__weakref__`."""
    return [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if "__" not in name]


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's attributes, from both its `__dict__` and its slots."""
    slots = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def contents_of(namespace: Namespace) -> dict[Any, Any]:
    """Return a copy of the entries. That of a dict is made in one go, since another thread may be changing it."""
    return namespace.copy() if type(namespace) is dict else dict(namespace.items())


def changed_keys(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
    """Return the keys that were added, were removed, or have another object."""
    return [key for key in before | now if before.get(key, MISSING) is not now.get(key, MISSING)]


def assign(namespace: Namespace, key: object, value: object) -> None:
    """Set an entry, or delete it if the value is MISSING."""
    if value is MISSING:
        del namespace[key]
    else:
        namespace[key] = value


def restore(
    namespace: Namespace, contents: dict[Any, Any], kept: Container[object] = (), now: dict[Any, Any] | None = None
) -> None:
    """Give a namespace its earlier `contents` again, except for the keys in `kept`.

    If the caller has a copy of the present contents, `now`, then only the changes which that shows are undone.
    """
    if now is None:
        now = contents_of(namespace)
    for key in changed_keys(contents, now):
        if key not in kept:
            assign(namespace, key, contents.get(key, MISSING))

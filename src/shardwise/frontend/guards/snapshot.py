"""Telling whether a walk of the same objects would find the same again, in a small part of the time that it takes.

This runs at every call, over every attribute of every module. So the work is arranged as a few calls of C functions on
long lists, and objects are compared by their addresses.
"""

import gc
import operator
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

import torch

from shardwise._torch.tracing import autograd_settings, tensor_hooks
from shardwise.frontend.effects.mutations import holds_only_numbers
from shardwise.frontend.guards.kinds import digest
from shardwise.frontend.guards.namespaces import BareTensors, Namespace, TensorAttributes
from shardwise.frontend.guards.observed import IdentityTuple
from shardwise.frontend.guards.walker import Walk
from shardwise.ir.roles import Role

tensor_metadata = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class Snapshot:
    """Remembers what `walk` found, what the `watched` namespaces hold, and the autograd settings of `leaves`."""

    def __init__(self, walk: Walk, watched: list[Namespace], leaves: list[torch.Tensor]) -> None:
        self._walk = walk
        self._leaves = leaves
        self._settings = list(map(autograd_settings, leaves))
        self._tensors = [*walk.tensors.values(), *walk.composites]
        self._metadata = list(map(tensor_metadata, self._tensors))

        # The tensors with no attributes of their own are checked together, and not as namespaces.
        tensors = [
            t for name, t in walk.tensors.items() if torch.is_tensor(t) and walk.roles[name] is not Role.COMPANION
        ]
        self._bare = BareTensors([namespace for namespace in map(TensorAttributes, tensors) if not namespace])
        namespaces = [each for _, each in walk.namespaces if each or not isinstance(each, TensorAttributes)]
        namespaces += watched
        namespaces += [hooks for leaf in leaves for hooks in tensor_hooks(leaf) if hooks is not None]

        # Each namespace goes into one of these three, from the quickest to check to the slowest.
        self._empty_dicts: list[Namespace] = []
        self._filled_dicts: list[Namespace] = []
        self._readers: list[Callable[[], Iterable[object]]] = []
        changing = _keys_by_namespace((id(namespace), key) for _, namespace, key in walk.changing)
        unread = _keys_by_namespace(span.place for span in walk.spans if span.name in walk.unread)
        for namespace in namespaces:
            identity = id(namespace)
            if identity in changing or identity in unread:
                number_keys, unread_keys = changing.get(identity, set()), unread.get(identity, set())
                self._readers.append(partial(_values_except, namespace, number_keys, unread_keys))
            elif not _gc_lists_values_of(namespace):
                self._readers.append(namespace.values)
            elif namespace:
                self._filled_dicts.append(namespace)
            else:
                self._empty_dicts.append(namespace)
        self._readers += [entries.keys for entries in walk.dicts if entries]
        self._contents = IdentityTuple(self._read_contents())

        # A set can be compared with its earlier members directly, with no new digest.
        sets = [(value, before.contents) for value, before in walk.volatile if type(before.contents) is frozenset]
        self._sets = [value for value, _ in sets]
        self._members = [members for _, members in sets]
        self._digests = [(value, before) for value, before in walk.volatile if type(before.contents) is not frozenset]

    def is_current(self) -> bool:
        """Whether nothing has changed since the snapshot was made."""
        return (
            not any(self._empty_dicts)
            and self._contents.matches(self._read_contents())
            and list(map(tensor_metadata, self._tensors)) == self._metadata
            and list(map(autograd_settings, self._leaves)) == self._settings
            and self._bare.are_bare()
            and self._sets == self._members
            and all(digest(value) == before for value, before in self._digests)
        )

    def _read_contents(self) -> tuple[object, ...]:
        """Return every object that the namespaces and the optimizers' groups hold now."""
        contents = gc.get_referents(*self._filled_dicts)  # All their values, several times faster than a loop.
        for read in self._readers:
            contents += read()
        for optimizer in self._walk.optimizers.values():
            contents += chain(*(group["params"] for group in optimizer.param_groups))
        return tuple(contents)


def _keys_by_namespace(places: Iterable[tuple[int, object]]) -> dict[int, set[object]]:
    keys: dict[int, set[object]] = {}
    for namespace_id, key in places:
        keys.setdefault(namespace_id, set()).add(key)
    return keys


def _values_except(namespace: Namespace, number_keys: set[object], unread_keys: set[object]) -> list[object]:
    """Return a namespace's values, with the key in place of each value that is free to change.

    An entry in `number_keys` may hold any numbers, and one in `unread_keys` may hold anything.
    """
    return [
        key if key in unread_keys or (key in number_keys and holds_only_numbers(value)) else value
        for key, value in list(namespace.items())
    ]


def _gc_lists_values_of(namespace: Namespace) -> bool:
    """Whether `gc.get_referents` gives all its values. Python 3.13.5 gives none for an object's own attributes."""
    return isinstance(namespace, dict) and len(gc.get_referents(namespace)) >= len(namespace)

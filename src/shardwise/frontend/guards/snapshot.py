"""Telling whether walking the same objects again would find the same, in a small part of the time."""

import gc
import operator
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

import torch

from shardwise._torch.tracing import autograd_settings, tensor_hooks
from shardwise.frontend.effects.mutations import holds_only_numbers
from shardwise.frontend.guards.namespaces import BareTensors, Namespace, TensorAttributes
from shardwise.frontend.guards.observed import Objects
from shardwise.frontend.guards.walk import Walk, digest
from shardwise.ir.roles import Role

tensor_form = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class Snapshot:
    """Of what `walk` found, of the `watched` namespaces, and of the autograd settings of `leaves`."""

    def __init__(self, walk: Walk, watched: list[Namespace], leaves: list[torch.Tensor]) -> None:
        self._walk, self._leaves = walk, leaves
        tensors = [
            t for name, t in walk.tensors.items() if torch.is_tensor(t) and walk.roles[name] is not Role.COMPANION
        ]
        self._bare = BareTensors([namespace for namespace in map(TensorAttributes, tensors) if not namespace])
        namespaces = [
            namespace for _, namespace in walk.namespaces if namespace or not isinstance(namespace, TensorAttributes)
        ] + watched
        namespaces += [hooks for leaf in leaves for hooks in tensor_hooks(leaf) if hooks is not None]
        left_out: dict[int, set[object]] = {}
        for _, namespace, key in walk.changing:
            left_out.setdefault(id(namespace), set()).add(key)
        unread: dict[int, set[object]] = {}
        for holder, key in (span.place for span in walk.spans if span.name in walk.unread):
            unread.setdefault(holder, set()).add(key)
            left_out.setdefault(holder, set())
        partly = [
            partial(_values_but, own, left_out[id(own)], unread.get(id(own), set()))
            for own in namespaces
            if id(own) in left_out
        ]
        namespaces = [namespace for namespace in namespaces if id(namespace) not in left_out]
        dicts = [namespace for namespace in namespaces if isinstance(namespace, dict)]
        self._empty, self._filled = [d for d in dicts if not d], [d for d in dicts if d and _is_collected(d)]
        self._readers: list[Callable[[], Iterable[object]]] = [h.values for h in namespaces if not _is_collected(h)]
        self._readers += [*partly, *(entries.keys for entries in walk.dicts if entries)]
        sets = [(value, before.contents) for value, before in walk.volatile if type(before.contents) is frozenset]
        self._sets, self._members = [value for value, _ in sets], [members for _, members in sets]
        self._digests = [(value, before) for value, before in walk.volatile if type(before.contents) is not frozenset]
        self._contents = Objects(self._read_contents())
        self._tensors = [*walk.tensors.values(), *walk.composites]
        self._forms = list(map(tensor_form, self._tensors))
        self._settings = list(map(autograd_settings, leaves))

    def is_current(self) -> bool:
        return (
            not any(self._empty)
            and self._contents.are(self._read_contents())
            and list(map(tensor_form, self._tensors)) == self._forms
            and list(map(autograd_settings, self._leaves)) == self._settings
            and self._bare.are_bare()
            and self._sets == self._members
            and all(digest(value) == before for value, before in self._digests)
        )

    def _read_contents(self) -> tuple[object, ...]:
        contents = gc.get_referents(*self._filled)  # All their values, several times faster than a loop gives them.
        for read in self._readers:
            contents += read()
        for optimizer in self._walk.optimizers.values():
            contents += chain(*(group["params"] for group in optimizer.param_groups))
        return tuple(contents)


def _values_but(namespace: Namespace, numbers: set[object], unread: set[object]) -> list[object]:
    """The keys in `numbers` may hold any numbers, and those in `unread` anything. They stand for their values."""
    return [
        key if key in unread or (key in numbers and holds_only_numbers(value)) else value
        for key, value in list(namespace.items())
    ]


def _is_collected(namespace: Namespace) -> bool:
    """Whether the collector lists all its values. Python 3.13.5 lists none for an object's own attributes."""
    return isinstance(namespace, dict) and len(gc.get_referents(namespace)) >= len(namespace)

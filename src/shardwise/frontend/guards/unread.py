"""Letting a trace serve calls that differ from its own only in attributes that the step never read.

A signature takes in every attribute of every module and object, since it is read before the step runs. The trace then
shows which of them the step used. The rest, such as a list of past losses on the model, may change freely.
"""

import copy
import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from shardwise.frontend.guards.attribute_hooks import ACCESSORS, can_hook, listening
from shardwise.frontend.guards.bytecode import names_in
from shardwise.frontend.guards.namespaces import MISSING, Namespace, places_of
from shardwise.frontend.guards.signature import Signature, Standing, takes_grad
from shardwise.frontend.guards.spans import AttributeSpan, innermost, outside
from shardwise.frontend.guards.walk import Walk, join

T = TypeVar("T")

_READS_ALL = frozenset(("__dict__", "__reduce__", "__reduce_ex__", "__getstate__"))
# These take `__dict__` only to find the parameters, buffers and submodules, which are always guarded.
_MODULE_ACCESSORS = {id(vars(torch.nn.Module)[name].__code__) for name in ("__getattr__", "__setattr__", "__delattr__")}


class _Write(NamedTuple):
    name: str
    replaced: object


class AttributeUse:
    """Records which attributes of a signature's objects one run of the step uses.

    A span counts as used if its attribute is read, if what it holds is reached in another way, or if a used span
    lies inside it or refers to something in it.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature, self._walk = signature, signature.standing.walk
        self.on_use: Callable[[list[tuple[str, object]]], None] | None = None  # Gets a span's unopened objects.
        self._thread, self._waiting = threading.get_ident(), list[tuple[str, object]]()
        walk = self._walk
        self._kinds = kinds = set(filter(can_hook, {type(owner) for owner, _ in walk.owners.values()}))
        self._owners = {identity: name for identity, (owner, name) in walk.owners.items() if type(owner) in kinds}
        self._read: set[str] = set()  # With the names that were looked for and not found.
        self._written: dict[tuple[int, object], _Write] = {}  # By the id of the `__dict__`, and the key.
        self._used_whole = {name for identity, (_, name) in walk.owners.items() if identity not in self._owners}
        self._index_spans()
        self._use(self._needs[None])
        for span in walk.spans:
            if span.owner in self._used_whole or span.end.state > span.start.state:
                self._use([span])
        for name, tensor in walk.tensors.items():
            if takes_grad(tensor, walk.roles[name]):
                self.reach(tensor)
        for identity in signature.call.visited:
            self._use(self._holding.get(identity, ()))

    def take_unopened(self) -> list[tuple[str, object]]:
        """The unopened objects that the step may use so far, less those that were handed out before."""
        taken, self._waiting = self._waiting, []
        return taken

    def observing(self) -> AbstractContextManager[None]:
        return listening(self._kinds, self._note_access)

    def reach(self, value: object) -> None:
        """The step has got hold of `value`, perhaps without reading the attribute that holds it."""
        self._use(self._holding.get(id(value), ()))

    def reach_inside(self, holder: object, depth: int) -> None:
        """As `reach`, for all that `holder` holds: for what a trace does not follow, such as a cache of results."""
        level = [holder]
        for _ in range(depth):
            level = [
                item for item in gc.get_referents(*level) if not isinstance(item, (type, FunctionType, ModuleType))
            ]
            for item in level:
                self.reach(item)

    def reach_entries(self, places: Iterable[tuple[int, object]]) -> None:
        """As `reach`, for entries of namespaces, each given by the id of what holds it and its key."""
        for place in places:
            self._use(self._holding.get(place, ()))

    def reach_namespace(self, namespace: Namespace) -> None:
        self._use(self._holding.get(("namespace", id(namespace)), ()))

    def finish(self, codes: Iterable[CodeType], assigned: set[tuple[int, object]]) -> None:
        """After the run of these `codes`. `assigned` are the entries that the trace assigns again at each call."""
        # An assignment that changed nothing this time is not repeated, so the trace relies on the present value.
        names = {write.name for place, write in self._written.items() if place not in assigned}
        for code in codes:
            if code.co_name not in ACCESSORS and not set(ACCESSORS).isdisjoint(code.co_names):  # It may pass the hooks.
                names |= {join(owner, key) for owner in self._owners.values() for key in names_in(code)}
                if "__getattribute__" in code.co_names:
                    self._use_whole(self._owners.values())
        self._read |= names
        self._use([span for name in names for span in self._named.get(name, ())])

    def outline(self, ignores_grads: bool) -> "Outline":
        watched = set(self._owners.values()) - self._used_whole
        return Outline(self._signature, watched, self._read | {span.name for span in self._used}, ignores_grads)

    def _index_spans(self) -> None:
        walk, spans = self._walk, self._walk.spans
        self._used: set[AttributeSpan] = set()
        self._named: dict[str, list[AttributeSpan]] = defaultdict(list)
        self._holding: dict[object, list[AttributeSpan]] = defaultdict(list)  # By an object's id, or an entry's place.
        self._needs: dict[AttributeSpan | None, list[AttributeSpan]] = defaultdict(list)  # None is outside all spans.
        self._unopened: dict[AttributeSpan | None, list[tuple[str, object]]] = defaultdict(list)
        around_guards = innermost(spans, "guards", len(walk.guards) + 1)
        for span in spans:
            self._named[span.name].append(span)
            self._holding[span.place].append(span)
        for items, field in ((walk.objects, "objects"), (list(walk.tensors.values()), "tensors")):
            for item, around in zip(items, innermost(spans, field, len(items)), strict=True):
                if around is not None:
                    self._holding[id(item)].append(around)
        around_namespaces = innermost(spans, "namespaces", len(walk.namespaces))
        for (_, namespace), around in zip(walk.namespaces, around_namespaces, strict=True):
            if around is not None:
                for place in [("namespace", id(namespace)), *places_of(namespace)]:
                    self._holding[place].append(around)
        for identity, position in walk.revisits:
            self._needs[around_guards[position]] += self._holding.get(identity, ())
        for item, around in zip(walk.unopened, innermost(spans, "unopened", len(walk.unopened)), strict=True):
            self._unopened[around].append(item)
        self._waiting += self._unopened[None]

    def _note_access(self, owner: object, key: str, accessor: str, caller: CodeType) -> None:
        if (owner_name := self._owners.get(id(owner))) is None:
            return
        name, attributes = join(owner_name, key), object.__getattribute__(owner, "__dict__")
        place = id(attributes), key
        if accessor != "__getattribute__":
            self._written.setdefault(place, _Write(name, attributes.get(key, MISSING)))
        elif key in _READS_ALL:
            if id(caller) not in _MODULE_ACCESSORS:
                self._use_whole([owner_name])
        elif place not in self._written or attributes.get(key, MISSING) is self._written[place].replaced:
            self._read.add(name)  # Otherwise it reads what the step has just assigned.
            self._use(self._named.get(name, ()))

    def _use_whole(self, owners: Iterable[str]) -> None:
        if new := set(owners) - self._used_whole:
            self._used_whole |= new
            self._use([span for span in self._walk.spans if span.owner in new])

    def _use(self, spans: Iterable[AttributeSpan]) -> None:
        waiting = list(spans)
        for span in waiting:
            if span not in self._used:
                self._used.add(span)
                self._waiting += self._unopened.get(span, ())
                waiting += self._needs.get(span, ())
                waiting += self._named[span.name]  # Later signatures tell spans apart only by their names.
                if span.parent is not None:
                    waiting.append(span.parent)
        if self._waiting and self.on_use is not None and threading.get_ident() == self._thread:
            self.on_use(self.take_unopened())


class Outline:
    """The part of a signature that one trace depends on."""

    def __init__(self, signature: Signature, watched: set[str], used: set[str], ignores_grads: bool) -> None:
        """`watched` names the objects whose accesses were all seen, and `used` the attributes that the step used."""
        self._watched, self._used, self._ignores_grads, self._key = watched, used, ignores_grads, signature.key
        self._call_guards = self._needed_of_call(signature)
        walk = signature.standing.walk
        unread = self.unread_spans(walk)
        self._guards = outside(walk.guards, unread, "guards")
        self._unread_guards = {span.name: _guards_in(walk, span) for span in unread}
        self._namespaces = len(walk.namespaces), outside(range(len(walk.namespaces)), unread, "namespaces")
        self._objects = len(walk.objects), outside(range(len(walk.objects)), unread, "objects")
        self.unread_tensors = set(walk.tensors) - set(outside(list(walk.tensors), unread, "tensors"))
        self._aligned: WeakKeyDictionary[Standing, Standing | None] = WeakKeyDictionary()

    def unread_spans(self, walk: Walk) -> list[AttributeSpan]:
        """The outermost ones, in order."""
        found: list[AttributeSpan] = []
        for span in walk.spans:
            is_inside_the_last = bool(found) and span.start.guards < found[-1].end.guards
            if not is_inside_the_last and span.owner in self._watched and span.name not in self._used:
                found.append(span)
        return found

    def unread_guards(self) -> set[str]:
        return {name for guards in self._unread_guards.values() for name, _ in guards}

    def worth_leaving_out(self, walk: Walk) -> set[str]:
        """The unread attributes that have changed since the trace, and so are likely to change at every call.

        Flags are not among them: `training` seldom changes, and leaving an attribute out costs each call a little.
        """
        changed = {span.name: _guards_in(walk, span) for span in self.unread_spans(walk)}
        return {
            name
            for name, guards in changed.items()
            if guards != self._unread_guards.get(name) and guards[0][1] not in ((bool, True), (bool, False))
        }

    def aligned(self, signature: Signature) -> Signature | None:
        """The signature as the trace needs it, or None if it differs in something that the step used.

        A trace knows namespaces and objects by their index, so each is put at the index that it had then.
        """
        if self._needed_of_call(signature) != self._call_guards:
            return None
        standing = signature.standing
        if standing not in self._aligned:
            self._aligned[standing] = self._aligned_standing(standing)
        if (aligned := self._aligned[standing]) is None:
            return None
        return replace(signature, standing=aligned, key=self._key)

    def _needed_of_call(self, signature: Signature) -> Sequence[tuple[str, Hashable]]:
        guards = signature.key[1]
        if not (self._ignores_grads and signature.owners):
            return guards
        of_state = {grad for grad, owner in signature.owners.items() if owner not in signature.call.tensors}
        return tuple(guard for guard in guards if guard[0] not in of_state)

    def _aligned_standing(self, standing: Standing) -> Standing | None:
        walk, unread = standing.walk, self.unread_spans(standing.walk)
        namespaces, objects = outside(walk.namespaces, unread, "namespaces"), outside(walk.objects, unread, "objects")
        if (len(namespaces), len(objects)) != (len(self._namespaces[1]), len(self._objects[1])):
            return None
        if outside(walk.guards, unread, "guards") != self._guards:
            return None
        aligned = copy.copy(standing)
        aligned.walk = replace(
            walk,
            namespaces=_spread(namespaces, *self._namespaces, gap=("", {})),
            objects=_spread(objects, *self._objects, gap=None),
        )
        return aligned


def _guards_in(walk: Walk, span: AttributeSpan) -> list[tuple[str, Hashable]]:
    return walk.guards[span.start.guards : span.end.guards]


def _spread(items: list[T], length: int, indices: list[int], gap: T) -> list[T]:
    by_index = dict(zip(indices, items, strict=True))
    return [by_index.get(index, gap) for index in range(length)]

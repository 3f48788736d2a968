"""Letting a trace serve calls that differ from its own only in attributes that the step never read.

A signature takes in every attribute of every module and object, since it is read before the step runs. The trace then
shows which of them the step used. The rest, such as a list of past losses on the model, may change freely.

`AttributeUse` records the uses during the trace, in terms of spans (`spans.py`). It gives an `SignatureOutline`, which
later signatures are compared with.
"""

from __future__ import annotations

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
from shardwise.frontend.guards.kinds import join
from shardwise.frontend.guards.namespaces import MISSING, Namespace, places_of
from shardwise.frontend.guards.signature import PersistentPart, Signature, takes_grad
from shardwise.frontend.guards.spans import AttributeSpan, innermost, outside
from shardwise.frontend.guards.walker import Walk

T = TypeVar("T")

# Reading one of these attributes gives access to all the others.
_READS_ALL = frozenset(("__dict__", "__reduce__", "__reduce_ex__", "__getstate__"))
# These take `__dict__` only to find the parameters, buffers and submodules, which are always guarded.
_MODULE_ACCESSORS = {id(vars(torch.nn.Module)[name].__code__) for name in ("__getattr__", "__setattr__", "__delattr__")}
_FLAG_GUARDS = (bool, True), (bool, False)


class _AttributeWrite(NamedTuple):
    """The step's first assignment to an attribute."""

    name: str
    replaced: object


class AttributeUse:
    """Records which attributes of a signature's objects one run of the step uses.

    A span counts as used if its attribute is read, if what it holds is reached in another way, or if a used span
    lies inside it or refers to something in it.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._walk = walk = signature.persistent.walk
        # When spans are first used, this gets the objects in them that the walk did not look into.
        self.on_use: Callable[[list[tuple[str, object]]], None] | None = None
        self._waiting: list[tuple[str, object]] = []  # Such objects, until they are handed out.
        self._thread = threading.get_ident()
        self._used: set[AttributeSpan] = set()
        self._read: set[str] = set()  # The names that were read, including those that were looked for and not found.
        self._written: dict[tuple[int, object], _AttributeWrite] = {}  # By the id of the `__dict__`, and the key.

        # Accesses can be seen only on objects whose class can be hooked. Any other object counts as used whole.
        self._kinds = set(filter(can_hook, {type(owner) for owner, _ in walk.owners.values()}))
        self._owners = {key: name for key, (owner, name) in walk.owners.items() if type(owner) in self._kinds}
        self._used_whole = {name for key, (_, name) in walk.owners.items() if key not in self._owners}

        self._by_name: dict[str, list[AttributeSpan]] = defaultdict(list)
        self._holding: dict[object, list[AttributeSpan]] = defaultdict(list)  # By an object's id, or an entry's place.
        # In these two, the key None stands for all that lies outside any span.
        self._refers_to: dict[AttributeSpan | None, list[AttributeSpan]] = defaultdict(list)
        self._unopened: dict[AttributeSpan | None, list[tuple[str, object]]] = defaultdict(list)
        self._index_spans()

        # Whatever the step does, a trace depends on modules, optimizers, trainable tensors and its arguments.
        self._use(self._refers_to[None])
        for span in walk.spans:
            if span.owner in self._used_whole or span.end.state > span.start.state:
                self._use([span])
        for name, tensor in walk.tensors.items():
            if takes_grad(tensor, walk.roles[name]):
                self.reach(tensor)
        for identity in signature.call.visited:
            self._use(self._holding.get(identity, ()))

    def take_unopened(self) -> list[tuple[str, object]]:
        """Return the objects in used spans that the walk did not look into, except those handed out before."""
        taken, self._waiting = self._waiting, []
        return taken

    def observing(self) -> AbstractContextManager[None]:
        """Return the context in which attribute accesses are recorded."""
        return listening(self._kinds, self._note_access)

    def reach(self, value: object) -> None:
        """Record that the step has got hold of `value`, perhaps without reading the attribute that holds it."""
        self._use(self._holding.get(id(value), ()))

    def reach_inside(self, holder: object, depth: int) -> None:
        """Like `reach`, for all that `holder` holds. It is for what a trace does not follow, such as a cache."""
        level = [holder]
        for _ in range(depth):
            held = gc.get_referents(*level)
            level = [item for item in held if not isinstance(item, (type, FunctionType, ModuleType))]
            for item in level:
                self.reach(item)

    def reach_entries(self, places: Iterable[tuple[int, object]]) -> None:
        """Like `reach`, for entries of namespaces, each given by the id of what holds it and its key."""
        for place in places:
            self._use(self._holding.get(place, ()))

    def reach_namespace(self, namespace: Namespace) -> None:
        """Like `reach`, for one of the signature's namespaces."""
        self._use(self._holding.get(("namespace", id(namespace)), ()))

    def finish(self, codes: Iterable[CodeType], assigned: set[tuple[int, object]]) -> None:
        """Add the uses that no hook could see, once `codes` have run.

        `assigned` are the entries that the trace assigns again at each call.
        """
        # An assignment that changed nothing this time is not repeated, so the trace relies on the present value.
        names = {write.name for place, write in self._written.items() if place not in assigned}
        for code in codes:
            # Code that calls `object.__setattr__` or the like gets past the hooks, so every name in it counts as used.
            if code.co_name not in ACCESSORS and not set(ACCESSORS).isdisjoint(code.co_names):
                names |= {join(owner, key) for owner in self._owners.values() for key in names_in(code)}
                if "__getattribute__" in code.co_names:
                    self._use_whole(self._owners.values())
        self._read |= names
        self._use([span for name in names for span in self._by_name.get(name, ())])

    def outline(self, ignores_grads: bool) -> SignatureOutline:
        """Return the part of the signature that the run has used."""
        watched = set(self._owners.values()) - self._used_whole
        return SignatureOutline(
            self._signature, watched, self._read | {span.name for span in self._used}, ignores_grads
        )

    def _index_spans(self) -> None:
        """Fill the tables that lead from a name, an object or an entry to its spans."""
        walk, spans = self._walk, self._walk.spans
        for span in spans:
            self._by_name[span.name].append(span)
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
        around_guards = innermost(spans, "guards", len(walk.guards) + 1)
        for identity, position in walk.revisits:
            self._refers_to[around_guards[position]] += self._holding.get(identity, ())
        for item, around in zip(walk.unopened, innermost(spans, "unopened", len(walk.unopened)), strict=True):
            self._unopened[around].append(item)
        self._waiting += self._unopened[None]

    def _note_access(self, owner: object, key: str, accessor: str, caller: CodeType) -> None:
        owner_name = self._owners.get(id(owner))
        if owner_name is None:
            return
        name = join(owner_name, key)
        attributes = object.__getattribute__(owner, "__dict__")
        place = id(attributes), key
        if accessor != "__getattribute__":
            self._written.setdefault(place, _AttributeWrite(name, attributes.get(key, MISSING)))
        elif key in _READS_ALL:
            if id(caller) not in _MODULE_ACCESSORS:
                self._use_whole([owner_name])
        # Reading back what the step itself has just assigned is no use of the old value.
        elif place not in self._written or attributes.get(key, MISSING) is self._written[place].replaced:
            self._read.add(name)
            self._use(self._by_name.get(name, ()))

    def _use_whole(self, owners: Iterable[str]) -> None:
        """Mark every attribute of the objects with these names as used."""
        if new := set(owners) - self._used_whole:
            self._used_whole |= new
            self._use([span for span in self._walk.spans if span.owner in new])

    def _use(self, spans: Iterable[AttributeSpan]) -> None:
        """Mark spans as used, with those around them and those that they refer to."""
        waiting = list(spans)
        for span in waiting:
            if span not in self._used:
                self._used.add(span)
                self._waiting += self._unopened.get(span, ())
                waiting += self._refers_to.get(span, ())
                waiting += self._by_name[span.name]  # Later signatures tell spans apart only by their names.
                if span.parent is not None:
                    waiting.append(span.parent)
        if self._waiting and self.on_use is not None and threading.get_ident() == self._thread:
            self.on_use(self.take_unopened())


class _KeptIndices(NamedTuple):
    """Where the items outside all unread spans were, in one of the lists of the traced signature's walk."""

    length: int
    indices: list[int]

    def spread(self, items: list[T], gap: T) -> list[T]:
        """Return a list of the same length, with `items` at those indices and `gap` everywhere else."""
        by_index = dict(zip(self.indices, items, strict=True))
        return [by_index.get(index, gap) for index in range(self.length)]


class SignatureOutline:
    """The part of a signature that one trace depends on.

    Args:
        watched: The names of the objects whose accesses were all seen.
        used: The names of the attributes that the step used.
        ignores_grads: Whether the trace holds whichever `.grad`s the state has.
    """

    def __init__(self, signature: Signature, watched: set[str], used: set[str], ignores_grads: bool) -> None:
        self._watched = watched
        self._used = used
        self._ignores_grads = ignores_grads
        self._key = signature.key
        self._call_guards = self._relevant_call_guards(signature)
        walk = signature.persistent.walk
        unread = self._unread_spans(walk)
        self._guards = outside(walk.guards, unread, "guards")
        self._unread_guards = {span.name: _guards_in(walk, span) for span in unread}
        namespaces, objects = len(walk.namespaces), len(walk.objects)
        self._namespaces = _KeptIndices(namespaces, outside(range(namespaces), unread, "namespaces"))
        self._objects = _KeptIndices(objects, outside(range(objects), unread, "objects"))
        self.unread_tensors = set(walk.tensors) - set(outside(list(walk.tensors), unread, "tensors"))
        self._aligned: WeakKeyDictionary[PersistentPart, PersistentPart | None] = WeakKeyDictionary()

    def unread_guards(self) -> set[str]:
        """Return the names of the traced signature's guards that the trace does not depend on."""
        return {name for guards in self._unread_guards.values() for name, _ in guards}

    def worth_leaving_out(self, walk: Walk) -> set[str]:
        """Return the unread attributes that have changed since the trace, and so are likely to change at every call.

        Flags are not among them: `training` seldom changes, and leaving an attribute out costs each call a little.
        """
        now = {span.name: _guards_in(walk, span) for span in self._unread_spans(walk)}
        return {
            name
            for name, guards in now.items()
            if guards != self._unread_guards.get(name) and guards[0][1] not in _FLAG_GUARDS
        }

    def align(self, signature: Signature) -> Signature | None:
        """Return the signature as the trace needs it, or None if it differs in something that the step used.

        A trace knows namespaces and objects by their index, so each is put at the index that it had when traced.
        """
        if self._relevant_call_guards(signature) != self._call_guards:
            return None
        part = signature.persistent
        if part not in self._aligned:
            self._aligned[part] = self._align_part(part)
        aligned = self._aligned[part]
        if aligned is None:
            return None
        return replace(signature, persistent=aligned, key=self._key)

    def _unread_spans(self, walk: Walk) -> list[AttributeSpan]:
        """Return a walk's outermost spans that the step did not use, in order."""
        found: list[AttributeSpan] = []
        for span in walk.spans:
            is_inside_the_last = bool(found) and span.start.guards < found[-1].end.guards
            if not is_inside_the_last and span.owner in self._watched and span.name not in self._used:
                found.append(span)
        return found

    def _relevant_call_guards(self, signature: Signature) -> Sequence[tuple[str, Hashable]]:
        """Return the guards on a call's arguments, less those on the state's gradients if the trace ignores them."""
        guards = signature.key[1]
        if not (self._ignores_grads and signature.owners):
            return guards
        of_state = {grad for grad, owner in signature.owners.items() if owner not in signature.call.tensors}
        return tuple(guard for guard in guards if guard[0] not in of_state)

    def _align_part(self, part: PersistentPart) -> PersistentPart | None:
        walk = part.walk
        unread = self._unread_spans(walk)
        namespaces = outside(walk.namespaces, unread, "namespaces")
        objects = outside(walk.objects, unread, "objects")
        if len(namespaces) != len(self._namespaces.indices) or len(objects) != len(self._objects.indices):
            return None
        if outside(walk.guards, unread, "guards") != self._guards:
            return None
        aligned = copy.copy(part)
        aligned.walk = replace(
            walk,
            namespaces=self._namespaces.spread(namespaces, gap=("", {})),
            objects=self._objects.spread(objects, gap=None),
        )
        return aligned


def _guards_in(walk: Walk, span: AttributeSpan) -> list[tuple[str, Hashable]]:
    return walk.guards[span.start.guards : span.end.guards]

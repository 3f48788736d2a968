"""Telling what a step assigned while it was traced from what other threads assigned meanwhile.

A change is the step's unless no code that ran in its thread could have made it. Any other change is left alone, and the
trace then serves only that call. So a write that is wrongly disowned still happens at every call.
"""

import sys
from types import CellType, FrameType

import torch

from shardwise._torch.tracing import MODULE_HOOKS
from shardwise.frontend.guards.bytecode import names_in, uses_of
from shardwise.frontend.guards.namespaces import MISSING, Attributes, Items, Namespace, contents_of
from shardwise.frontend.guards.observer import Watch
from shardwise.frontend.guards.reads import Reads
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.trace.results import holds_traced
from shardwise.source import is_user_file

_BY_COMPUTED_NAME = {"__dict__", "vars", "globals", "exec", "__setattr__", "__delattr__"}
_BY_SETATTR = {"setattr", "delattr"}
_CHANGES_ITEMS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "fill", "insert", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update", "heappush"),
}


class Writes:
    def __init__(self, signature: Signature, reads: Reads) -> None:
        self.disowned_any = False
        self._signature, self._reads = signature, reads
        self._had_other_threads = len(sys._current_frames()) > 1
        self._set_on_modules: set[str] = set()
        walks = signature.call, signature.standing.walk
        self._dicts = {id(entries) for walk in walks for entries in walk.dicts}
        self._of_modules = {id(vars(module)) for module in signature.standing.walk.modules.values()}
        for method in (torch.nn.Module.__setattr__, torch.nn.Module.__delattr__):
            reads.observer.watch(method.__code__, Watch(self._note_name))

    def has_other_threads(self) -> bool:
        return self._had_other_threads or len(sys._current_frames()) > 1

    def by_step(self, namespace: Namespace, key: object, is_container: bool = False) -> bool:
        """Whether the step made the change that this entry shows."""
        if not self.has_other_threads() or holds_traced(contents_of(namespace).get(key, MISSING)):
            return True
        if isinstance(namespace, Items):
            return self.changed_items_of(namespace.owner)
        if is_container or id(namespace) in self._dicts or not isinstance(key, str):
            return key in self._set_on_modules or self.changed_items_of(namespace)
        return self._verdict(self._could_assign(namespace, key))

    def changed_items_of(self, container: object) -> bool:
        """Whether the step made the change that a list, dict, set or array shows."""
        if not self.has_other_threads():
            return True
        keys = self._attributes_holding(container)
        if not keys:
            return True
        if keys.isdisjoint(self._reads.names) and not self._computes_names({"getattr", *_BY_COMPUTED_NAME}):
            return self._verdict(False)
        codes = [
            code for code in self._reads.codes.values() if is_user_file(code.co_filename) or keys & {*code.co_names}
        ]
        changes = any(uses.assigns_items or keys & uses.assigned for uses in map(uses_of, codes))
        return self._verdict(changes or any(_CHANGES_ITEMS.intersection(code.co_names) for code in codes))

    def _could_assign(self, namespace: Namespace, key: str) -> bool:
        codes = self._reads.codes.values()
        if isinstance(namespace, Attributes) and isinstance(namespace.owner, CellType):
            own = (code for code in codes if is_user_file(code.co_filename))
            return any(uses_of(code).assigned.intersection(code.co_freevars) for code in own)
        # A module's `setattr` is seen exactly.
        ways = _BY_COMPUTED_NAME if id(namespace) in self._of_modules else _BY_COMPUTED_NAME | _BY_SETATTR
        if key in self._set_on_modules or self._computes_names(ways):
            return True
        naming = [code for code in codes if key in names_in(code)]
        return any(key in uses_of(code).assigned or key not in code.co_names for code in naming)

    def _computes_names(self, ways: set[str]) -> bool:
        return any(not ways.isdisjoint(code.co_names) for code in self._reads.nearby_codes)

    def _attributes_holding(self, container: object) -> set[str]:
        """The names that lead to it, through any containers around it. Empty if code could get it by another."""
        names, waiting = set(), [container]
        for inner in waiting:
            for index, (name, namespace) in enumerate(self._signature.namespaces):
                for key in (key for key, value in contents_of(namespace).items() if value is inner):
                    if not index or key in MODULE_HOOKS:  # An argument goes by any name, and a handle removes a hook.
                        return set()
                    if isinstance(namespace, Items) or id(namespace) in self._dicts:
                        outer = namespace.owner if isinstance(namespace, Items) else namespace
                        waiting += [] if any(outer is other for other in waiting) else [outer]
                    else:
                        names.add(name if key == "cell_contents" else key)
        return names

    def _verdict(self, by_step: bool) -> bool:
        self.disowned_any |= not by_step
        return by_step

    def _note_name(self, frame: FrameType) -> None:
        self._set_on_modules.add(frame.f_locals[frame.f_code.co_varnames[1]])

"""Telling what a step assigned while it was traced from what other threads assigned meanwhile.

A change counts as the step's unless no code that ran in its thread could have made it, judging by the bytecode. Any
other change is left alone, and the trace then serves only that call. So if one of the step's own writes is wrongly put
down to another thread, it still happens at every call.
"""

import sys
from types import CellType, FrameType

import torch

from shardwise._torch.tracing import MODULE_HOOKS
from shardwise.frontend.guards.bytecode import names_in, uses_of
from shardwise.frontend.guards.namespaces import MISSING, Attributes, Items, Namespace, contents_of
from shardwise.frontend.guards.observer import Watch
from shardwise.frontend.guards.reads import ReadTracker
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.trace.results import holds_traced
from shardwise.source import is_user_file

# Code that has one of these names can assign an attribute whose name it computes.
_BY_COMPUTED_NAME = {"__dict__", "vars", "globals", "exec", "__setattr__", "__delattr__"}
_BY_SETATTR = {"setattr", "delattr"}
# Methods and functions that change a container.
_CHANGES_ITEMS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "fill", "insert", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update", "heappush"),
}


class WriteTracker:
    """Decides for each change that a traced run leaves behind whether the step made it. Create it before the run."""

    def __init__(self, signature: Signature, reads: ReadTracker) -> None:
        self.disowned_any = False  # Whether any change was put down to another thread.
        self._signature = signature
        self._reads = reads
        self._had_other_threads = len(sys._current_frames()) > 1
        self._set_on_modules: set[str] = set()  # The attributes that the step has set or deleted on any module.
        walks = signature.call, signature.persistent.walk
        self._dict_ids = {id(entries) for walk in walks for entries in walk.dicts}
        self._module_dict_ids = {id(vars(module)) for module in signature.persistent.walk.modules.values()}
        for method in (torch.nn.Module.__setattr__, torch.nn.Module.__delattr__):
            reads.observer.watch(method.__code__, Watch(self._note_module_attribute))

    def has_other_threads(self) -> bool:
        """Whether the process had another thread before the run, or has one now."""
        return self._had_other_threads or len(sys._current_frames()) > 1

    def by_step(self, namespace: Namespace, key: object, is_container: bool = False) -> bool:
        """Whether the step made the change that this entry shows."""
        if not self.has_other_threads() or holds_traced(contents_of(namespace).get(key, MISSING)):
            return True
        if isinstance(namespace, Items):
            return self.changed_items_of(namespace.owner)
        if is_container or id(namespace) in self._dict_ids or not isinstance(key, str):
            return key in self._set_on_modules or self.changed_items_of(namespace)
        if self._could_assign(namespace, key):
            return True
        self.disowned_any = True
        return False

    def changed_items_of(self, container: object) -> bool:
        """Whether the step made the change that a list, dict, set or array shows."""
        if not self.has_other_threads() or self._could_change_items(container):
            return True
        self.disowned_any = True
        return False

    def _could_change_items(self, container: object) -> bool:
        """Whether the code that ran could both get hold of the container, and change one."""
        names = self._names_leading_to(container)
        if not names:
            return True
        if names.isdisjoint(self._reads.names) and not self._nearby_code_names_any({"getattr", *_BY_COMPUTED_NAME}):
            return False
        for code in list(self._reads.codes.values()):
            if is_user_file(code.co_filename) or names.intersection(code.co_names):
                uses = uses_of(code)
                if uses.assigns_items or names & uses.assigned or _CHANGES_ITEMS.intersection(code.co_names):
                    return True
        return False

    def _could_assign(self, namespace: Namespace, key: str) -> bool:
        """Whether the code that ran could assign this attribute, global or closure variable."""
        codes = self._reads.codes.values()
        if isinstance(namespace, Attributes) and isinstance(namespace.owner, CellType):
            user_codes = (code for code in codes if is_user_file(code.co_filename))
            return any(uses_of(code).assigned.intersection(code.co_freevars) for code in user_codes)
        # `setattr` on a module is seen exactly, so there it is no reason for doubt.
        ways = _BY_COMPUTED_NAME if id(namespace) in self._module_dict_ids else _BY_COMPUTED_NAME | _BY_SETATTR
        if key in self._set_on_modules or self._nearby_code_names_any(ways):
            return True
        # Code that has the key as a string, and not as an attribute, may pass it to something that assigns.
        naming = [code for code in codes if key in names_in(code)]
        return any(key in uses_of(code).assigned or key not in code.co_names for code in naming)

    def _nearby_code_names_any(self, names: set[str]) -> bool:
        return any(not names.isdisjoint(code.co_names) for code in self._reads.nearby_codes)

    def _names_leading_to(self, container: object) -> set[str]:
        """Return the attributes and variables that hold a container, directly or inside other containers.

        The set is empty if code could also get it without using one of those names.
        """
        names = set()
        waiting = [container]
        for inner in waiting:
            for index, (name, namespace) in enumerate(self._signature.namespaces):
                for key, value in contents_of(namespace).items():
                    if value is not inner:
                        continue
                    # The first namespace has the arguments, which go by any name. A hook is removed by its handle.
                    if index == 0 or key in MODULE_HOOKS:
                        return set()
                    if isinstance(namespace, Items) or id(namespace) in self._dict_ids:
                        outer = namespace.owner if isinstance(namespace, Items) else namespace
                        if not any(outer is other for other in waiting):
                            waiting.append(outer)
                    else:
                        names.add(name if key == "cell_contents" else key)
        return names

    def _note_module_attribute(self, frame: FrameType) -> None:
        self._set_on_modules.add(frame.f_locals[frame.f_code.co_varnames[1]])

"""Following what a step reads while it is traced, beyond its call's signature.

A signature is read before the run, so it cannot know which code will run. Here each function that does run leads, by
the names in its bytecode, to the entries of modules, classes and objects that it uses. They become the trace's guards
(`reached.py`).

A value is followed in one of two ways. While the bytecode shows exactly which attributes are taken, as in
`config.model.depth`, only those are followed. Once the value goes anywhere else, as into a call, it has *escaped*: then
each of its attributes is followed whose name occurs in any code that runs. *User code* is all code outside torch,
shardwise and Python's own library.
"""

import contextvars
import gc
import importlib.util
import os
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwise._torch.tracing import is_traced
from shardwise.frontend.guards.bytecode import AttributePath, Import, names_in, uses_of
from shardwise.frontend.guards.inspection import (
    cached_keys,
    is_machinery,
    is_ordinary_key,
    is_relevant_entry,
    is_standard_class,
    items_now,
    module_file,
    parts_of,
)
from shardwise.frontend.guards.kinds import (
    DIGESTED,
    MAX_ITEMS,
    PLAIN,
    TRANSPARENT_CLASSES,
    is_nearby,
    is_users_class,
    join,
)
from shardwise.frontend.guards.namespaces import (
    MISSING,
    Attributes,
    Items,
    Namespace,
    NamespaceEntry,
    places_of,
    slots_of,
)
from shardwise.frontend.guards.observed import Guard, ObservedGuards, ValueGuard, is_same
from shardwise.frontend.guards.observer import Observer, Watch
from shardwise.frontend.guards.opaque import is_opaque_id
from shardwise.frontend.guards.process_state import ProcessStateReads
from shardwise.frontend.guards.reached import AccessPath, Changes, GuardBuilder, ReachedNamespace, raw_contents
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.guards.snapshot import tensor_metadata
from shardwise.frontend.guards.unread import AttributeUse
from shardwise.frontend.scalars.conversions import ReplacedGlobal
from shardwise.frontend.trace.results import holds_traced
from shardwise.frontend.trace.swap import CACHED_FUNCTION, Backup, is_stateful_iterator
from shardwise.ir.recorder import Untraceable
from shardwise.source import SYMPY_FOLDERS, is_user_file

# The globals of this code are followed too, since users patch what it calls.
_FOLLOWED_IN_TORCH = tuple(package.__path__[0] + os.sep for package in (torch.nn, torch.optim))
_GLOBAL_GENERATORS = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
# Objects of these types escape as soon as they are reached, whichever attribute the code takes.
_ALWAYS_ESCAPE = (
    type,
    FunctionType,
    dict,
    list,
    tuple,
    torch.Tensor,
    torch.nn.Module,
    torch.optim.Optimizer,
    *DIGESTED,
)
_MAX_DEPTH = 64
_LEAST_ADDRESS = 1 << 32  # A smaller int is taken not to be a result of `id`.
_HEAP_TYPE = 1 << 9  # A flag in `type.__flags__`. Only such a class can be assigned to.


class _PolledValue(NamedTuple):
    """A guard on something that has no entries to look up, such as an array or an environment variable."""

    guard: ValueGuard
    entry: NamespaceEntry | None  # What the signature must take in, if the value changes during the trace.
    holder: object = None
    undo: Callable[[], object] | None = None  # Puts it back, if the step has changed it.


class ReadTracker:
    """Records what one run of a step reads. Create it once the signature's fake tensors are in place."""

    def __init__(self, signature: Signature) -> None:
        self.observer = Observer(self._on_new_code)
        self.observer.watch(importlib.import_module.__code__, Watch(on_return=self._use_module))
        self.process_state = ProcessStateReads(self.observer, self._poll_setting)

        self.codes: dict[int, CodeType] = {}  # By id, the code that has run.
        self.nearby_codes: list[CodeType] = []  # That of it which is in a script, or in the step's own package.
        self.names = {"__call__", "__getattr__"}  # All names in that code. These two are used without being named.
        self.needed: list[NamespaceEntry] = []  # What the signature must take in before a trace can be right.
        self.undone: list[str] = []  # The names of what the step changed, and no trace could change again.
        self.tensors: list[tuple[torch.Tensor, NamespaceEntry]] = []  # Those within reach that the signature lacks.
        self.opaque = [item for item in signature.objects if is_opaque_id(id(item))]  # Those within reach.

        self._home_package = signature.call.home_package
        self._has_ended = False
        self._namespaces: dict[tuple[int, bool], ReachedNamespace] = {}
        self._escaped: list[ReachedNamespace] = []
        self._polled: list[_PolledValue] = []
        self._caches: list[tuple[str, Any]] = []  # Functions under `functools.cache`, with their names.
        self._method_owners: set[int] = set()  # The ids of the objects whose built-in methods were within reach.
        self._waiting: dict[int, list[Callable[[], None]]] = {}  # What to follow if some code runs, by that code's id.
        self._imports: list[tuple[str | None, Import, bool]] = []  # The arguments of each `_follow_import`.
        self._seen: dict[tuple[int, object], object] = {}  # For `_is_new`. It keeps alive what it has the ids of.

        walks = signature.call, signature.persistent.walk
        self._covered = {place for _, namespace in signature.namespaces for place in places_of(namespace)}
        self._in_signature = {identity for walk in walks for identity in walk.visited}
        self._walked = self._in_signature.copy()  # The ids of the objects that the signature has looked into.
        self._containers: list[object] = []  # The signature's dicts, sets and the like.
        for walk in walks:
            self._walked -= {id(value) for _, value in walk.unopened if type(value) is not FunctionType}
            self._containers += walk.dicts
            self._containers += [value for value, _ in walk.volatile]
        # A later call may have other arguments and tensors in the places of these, while a global still leads to them.
        self._replaceable = (signature.call.visited.keys() & self._walked) | set(map(id, signature.tensors.values()))

        self.attributes = AttributeUse(signature)
        self.attributes.on_use = self._follow_unopened
        self._follow_unopened([("Tensor", torch.Tensor), *signature.call.unopened, *self.attributes.take_unopened()])

    def reached(self, value: object) -> bool:
        """Whether the code that ran could call this value, or a built-in method of it."""
        return id(value) in self._method_owners or (id(value), True) in self._seen or (id(value), False) in self._seen

    def reaches_addresses(self) -> bool:
        """Whether a lasting dict or set within the step's reach has a key that may have come from `id`."""
        containers = list(self._containers)
        containers += [reached.namespace for reached in self._namespaces.values() if reached.is_container]
        containers += [polled.holder for polled in self._polled]
        keys = (key for each in containers if isinstance(each, (dict, set, frozenset)) for key in list(each))
        return any(type(key) is int and key >= _LEAST_ADDRESS for key in keys)

    def follow_imports(self) -> None:
        """Follow the step's `import` statements again. A module may not have existed yet when its code began to run."""
        had_ended = self._has_ended
        self._has_ended = True
        for arguments in self._imports:
            self._follow_import(*arguments)
        self._has_ended = had_ended

    def uncovered(self, entries: list[NamespaceEntry]) -> list[NamespaceEntry]:
        """Return those of the entries that the signature lacks, without duplicates."""
        by_place = {place: entry for entry in entries for place in places_of(entry.namespace)}
        return [entry for place, entry in by_place.items() if place not in self._covered]

    def finish(self, changes: Changes) -> list[Guard]:
        """Undo what the step wrote to the user's objects, and add those to `needed`. Return guards for all the rest."""
        self._has_ended = True
        self.follow_imports()
        used = [(id(reached.owner), key) for reached in self._namespaces.values() for key in reached.keys]
        self.attributes.reach_entries(used)
        self._follow_unopened(self.attributes.take_unopened())  # What only other threads have read.

        guards: list[Guard] = []
        for guard, entry, holder, undo in self._polled:
            if is_same(guard.read(), guard.value):
                guards.append(guard)
                continue
            if entry is not None:
                self.needed.append(entry)
            if undo is not None and changes.changed_items_of(holder):
                undo()
                self.undone.append(guard.name)
        for name, function in self._caches:
            if self._has_cached_a_traced_value(function):
                function.cache_clear()  # Otherwise eager code, and the next trace, would get a fake tensor from it.
            keys = cached_keys(function)
            guards.append(ValueGuard(f"the cache of {name}", partial(_still_holds, function, keys), True))
        builder = GuardBuilder(changes, self._covered, self.names, self.codes)
        guards += builder.guards_for(list(self._namespaces.values()))
        self.needed += builder.assigned
        return guards

    # Where following starts: the code that runs, and the objects that the signature did not look into.

    def _on_new_code(self, frame: FrameType) -> None:
        """Follow what a piece of code can read, just before its first run."""
        code, scope = frame.f_code, frame.f_globals
        is_user_code = is_user_file(code.co_filename)
        if str(scope.get("__name__")).startswith("shardwise.") and not is_user_code:
            return
        if code.co_filename.startswith(SYMPY_FOLDERS):
            return
        self.codes[id(code)] = code
        if is_user_code and is_nearby(scope, self._home_package):
            self.nearby_codes.append(code)
        if new_names := names_in(code) - self.names:
            self.names |= new_names
            for reached in list(self._escaped):
                self._use_keys(reached, new_names.intersection(reached.before))
        if is_user_code or code.co_filename.startswith(_FOLLOWED_IN_TORCH):
            self._follow_globals_and_imports(code, scope, is_user_code)
        for follow in self._waiting.pop(id(code), []):
            follow()

    def _follow_globals_and_imports(self, code: CodeType, scope: dict[str, Any], is_user_code: bool) -> None:
        uses = uses_of(code)
        reached = self._reach(scope, scope, AccessPath(scope.get("__name__", ""), is_user_code), is_user_code)
        for name, paths in uses.globals.items():
            if name in scope or is_user_code or name in uses.assigned:
                self._follow_entry(reached, name, paths, is_user_code)
        for statement in uses.imports:
            arguments = scope.get("__package__"), statement, is_user_code
            self._imports.append(arguments)
            self._follow_import(*arguments)
        if not is_user_code:
            return
        if "globals" in uses.globals:
            self._escape(reached, is_whole=True)
        if "__import__" in uses.globals or ("modules",) in uses.globals.get("sys", ()):
            for text in names_in(code).difference(code.co_names):  # Any string in the code may name a module.
                self._use_module(sys.modules.get(text))

    def _follow_import(self, package: str | None, statement: Import, by_user_code: bool) -> None:
        if statement.level and not package:
            return
        name = importlib.util.resolve_name("." * statement.level + statement.module, package)
        if not statement.is_from:
            name = name.partition(".")[0]
        if name in sys.modules:
            for path in statement.paths:
                self._follow(sys.modules[name], path, AccessPath(name, by_user_code))

    def _follow_unopened(self, unopened: list[tuple[str, object]]) -> None:
        """Follow objects that the signature holds but did not look into. One in an attribute waits for its use."""
        with self.observer.paused:
            for name, value in unopened:
                self._use(value, AccessPath(name, True))

    # Following the exact attributes that the bytecode takes.

    def _follow_entry(
        self, reached: ReachedNamespace, key: str, paths: list[AttributePath], by_user_code: bool
    ) -> None:
        """Note that code looks up `key`, and follow each of the `paths` from the value that it finds."""
        reached.keys[key] = None
        value = reached.namespace.get(key, MISSING)
        if value is not MISSING:
            route = AccessPath(join(reached.route.name, key), by_user_code, reached.entry(key))
            for path in dict.fromkeys(paths):
                self._follow(value, path, route)

    def _follow(self, value: object, path: AttributePath, route: AccessPath) -> None:
        """Follow the attributes in `path` from `value`. What comes at the end of the path escapes."""
        kind = type(value)
        if is_opaque_id(id(value)):
            self.opaque.append(value)
            return
        if kind is ReplacedGlobal or is_stateful_iterator(value):
            self._use(value, route)
            return
        is_module = issubclass(kind, ModuleType)
        escapes = issubclass(kind, _ALWAYS_ESCAPE) or (id(value) in self._walked and not is_module)
        reached = None
        if path and path[0] != "__dict__" and not escapes:
            reached = self._reach_attributes(value, route)
        if reached is None:
            self._use(value, route)
            return

        attribute = path[0]
        self._follow_entry(reached, attribute, [path[1:]], route.by_user_code)
        if is_module:
            if attribute not in reached.namespace and "__getattr__" in reached.namespace:
                self._use(value, route)
            return
        # The attribute may come from the class. A method or a property is followed through its own uses of `self`.
        member = self._look_up_in_class(kind, attribute, route)
        method = member.fget if isinstance(member, property) else member
        if type(method) is FunctionType and method.__code__.co_argcount:
            self._use(method, route._replace(entry=None))
            if self._is_new(value, id(method)):
                self._when_run(method.__code__, partial(self._follow_self, method.__code__, value, route))
        elif hasattr(kind, "__getattr__") or (member is not MISSING and type(member) not in (*PLAIN, float)):
            self._use(value, route)

    def _look_up_in_class(self, kind: type, name: str, route: AccessPath) -> object:
        """Return a class's member or MISSING, and note the lookup in each base that it passes through."""
        for base in kind.__mro__:
            if base.__flags__ & _HEAP_TYPE:
                self._reach_class(base, route).keys[name] = None
            if name in vars(base):
                return vars(base)[name]
        return MISSING

    def _follow_self(self, code: CodeType, value: object, route: AccessPath) -> None:
        """Follow what a method takes of its first argument, which is `value`."""
        for path in dict.fromkeys(uses_of(code).variables.get(code.co_varnames[0], ())):
            self._follow(value, path, route)

    # Following values that have escaped.

    def _use(self, value: Any, route: AccessPath) -> None:
        """Follow a value that the step's code may do anything with."""
        kind = type(value)
        self.attributes.reach(value)
        if is_opaque_id(id(value)):
            self.opaque.append(value)
            return
        if route.entry is not None and id(value) in self._replaceable:
            self.needed.append(route.entry)
        if kind in PLAIN or kind in (float, ReplacedGlobal) or not self._is_new(value, route.by_user_code):
            return
        if route.by_user_code and is_stateful_iterator(value):
            self._stop_before_iterator(value, route)
            return
        if route.depth > _MAX_DEPTH:
            root = route.name.partition(".")[0]
            self._give_up(f"it reaches objects that are nested over {_MAX_DEPTH} deep, in {root}")
            return
        route = route._replace(depth=route.depth + 1)
        if kind is FunctionType:
            self._when_run(value.__code__, partial(self._use_function, value, route))
            if vars(value) or route.by_user_code:
                self._use_function_attributes(value, route)
        elif issubclass(kind, type):
            for base in value.__mro__:
                if base.__flags__ & _HEAP_TYPE and not is_machinery(base) and not is_standard_class(base):
                    self._escape(self._reach_class(base, route), is_whole=is_users_class(base))
        elif id(value) in self._walked and not issubclass(kind, ModuleType):
            return
        elif issubclass(kind, torch.Tensor):
            if route.entry is not None and not is_traced(value):
                self.tensors.append((value, route.entry))
        elif issubclass(kind, ModuleType):
            if is_user_file(module_file(value)):
                reached = self._reach(vars(value), vars(value), route, route.by_user_code)
                self._escape(reached, is_whole=route.by_user_code and route.depth == 1)
        elif (parts := parts_of(value)) is not None:
            self._use_items(parts, route)
        elif (callable(value) and hasattr(kind, "__self__")) or kind.__name__ == "cython_function_or_method":
            owner = getattr(value, "__self__", None)
            self._method_owners.add(id(owner))
            if not isinstance(owner, ModuleType):
                self._use(owner, route)
        else:
            self._use_object(value, route)

    def _use_module(self, module: object) -> None:
        """Follow a Python module that the step gets by a computed name."""
        if isinstance(module, ModuleType):
            self._use(module, AccessPath(module.__name__, True))

    def _use_object(self, value: Any, route: AccessPath) -> None:
        """Follow an instance: what it holds as a container, then its class, and then its attributes."""
        if value is sys.modules:
            return
        kind: Any = type(value)
        self._use_contents(value, route)
        if is_machinery(kind) or issubclass(kind, (threading.local, torch.optim.Optimizer)):
            if kind.__dictoffset__:
                self._use(vars(value).get("__wrapped__"), route)
            return
        self._use(kind, route)
        is_transparent = is_users_class(kind) or issubclass(kind, (*TRANSPARENT_CLASSES, torch.nn.Module))
        attributes = self._reach_attributes(value, route)
        if attributes is not None:
            self._escape(attributes, is_whole=route.by_user_code and is_transparent)
        if route.by_user_code and (slots := slots_of(kind)):
            self._escape(self._reach(value, Attributes(value, slots), route, True), is_whole=True)

    def _use_contents(self, value: Any, route: AccessPath) -> None:
        """Follow what an object holds other than in its attributes, if it is of a kind that we know."""
        kind: Any = type(value)
        if route.entry is not None and route.by_user_code and issubclass(kind, torch.optim.Optimizer):
            self.needed.append(route.entry)
        elif issubclass(kind, DIGESTED) or (issubclass(kind, (list, dict)) and len(value) > MAX_ITEMS):
            self._poll(route, partial(items_now, value), value, Backup(value).restore)
            if issubclass(kind, (list, dict, deque)):
                self._use_items(dict.values(value) if isinstance(value, dict) else value, route)
        elif issubclass(kind, (list, dict)):
            reached = self._reach(value, Items(value) if isinstance(value, list) else value, route, route.by_user_code)
            reached.is_container = True
            self._escape(reached, is_whole=True)
        elif kind is contextvars.ContextVar:
            route = route._replace(entry=None)
            held = _held_by(value)
            self._poll(route, partial(_held_by, value), value, partial(_put_back, value, held))
            self._use(held, route)
        elif issubclass(kind, threading.local):
            route = route._replace(entry=None)
            self._poll(route, lambda: items_now(vars(value)), value, Backup(vars(value)).restore)
            self._use(tuple(vars(value).values()), route)
        elif kind is CACHED_FUNCTION:
            self._caches.append((route.name, value))
            self.attributes.reach_inside(value, 3)  # Its dict, the results in that, and the items of those.

    def _use_items(self, items: Iterable[object], route: AccessPath) -> None:
        changeable = [item for item in items if type(item) not in PLAIN and type(item) is not float]
        if len(changeable) > MAX_ITEMS and route.by_user_code:
            self._give_up(f"it reaches over {MAX_ITEMS:,} objects in {route.name}")
        for item in changeable[:MAX_ITEMS]:
            self._use(item, route)

    def _use_function(self, function: FunctionType, route: AccessPath) -> None:
        """Follow the attributes, the defaults and the closure of a function whose code has run."""
        code = function.__code__
        is_user_code = is_user_file(code.co_filename)
        self._use_function_attributes(function, route)
        if is_user_code and id(function) not in self._walked:
            self._poll(route._replace(entry=None), lambda: (function.__code__, function.__defaults__), function)
            self._use((function.__defaults__, function.__kwdefaults__), route._replace(entry=None))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            namespace = Attributes(cell, ["cell_contents"])
            if is_user_code:
                reached = self._reach(cell, namespace, AccessPath(variable, True), True)
                self._follow_entry(reached, "cell_contents", uses_of(code).variables.get(variable, []), True)
            else:  # A library's decorator matters only for what it wraps.
                self.attributes.reach_inside(cell, 1)
                self._use(tuple(item for item in namespace.values() if type(item) is FunctionType), route)

    def _use_function_attributes(self, function: FunctionType, route: AccessPath) -> None:
        if is_user_file(function.__code__.co_filename):
            self._escape(self._reach(vars(function), vars(function), route, True), is_whole=False)

    def _escape(self, reached: ReachedNamespace, is_whole: bool) -> None:
        """Follow each entry whose name the step's code holds, now or later. With `is_whole`, follow the others too."""
        if not reached.has_escaped:
            self._escaped.append(reached)
            reached.has_escaped = True
        if is_whole:
            reached.is_whole = True
        if is_whole and reached.is_container:
            keys = list(reached.before)
        else:
            keys = [key for key in reached.before if key in self.names or (is_whole and is_ordinary_key(key))]
        self._use_keys(reached, keys)

    def _use_keys(self, reached: ReachedNamespace, keys: Iterable[Any]) -> None:
        route = reached.route
        for key in keys:
            if key in reached.escaped_keys:
                continue
            if reached.is_container or is_relevant_entry(key, reached.before[key]):
                reached.escaped_keys.add(key)
                reached.keys[key] = None
                by_user_code = route.by_user_code and (reached.is_users or not isinstance(reached.owner, type))
                name = join(route.name, key if isinstance(key, (str, int)) else "item")
                self._use(reached.before[key], AccessPath(name, by_user_code, reached.entry(key), route.depth + 1))

    # Bookkeeping.

    def _reach(self, owner: object, namespace: Namespace, route: AccessPath, is_users: bool) -> ReachedNamespace:
        """Return the record of a namespace. The first call makes it, with a copy of the present contents."""
        key = id(owner), isinstance(namespace, Attributes)
        if key not in self._namespaces:
            self._namespaces[key] = ReachedNamespace(route, owner, namespace, raw_contents(namespace), is_users)
        return self._namespaces[key]

    def _reach_attributes(self, value: object, route: AccessPath) -> ReachedNamespace | None:
        """Return the record of an object's `__dict__`, or None if it has none that is followed."""
        kind = type(value)
        if not kind.__dictoffset__ or is_machinery(kind) or issubclass(kind, threading.local):
            return None
        attributes = object.__getattribute__(value, "__dict__")
        if issubclass(kind, ModuleType):
            is_users = is_user_file(module_file(value))
            route = route._replace(name=attributes.get("__name__", route.name))
        else:
            is_users = route.by_user_code
        reached = self._reach(attributes, attributes, route, is_users)
        if issubclass(kind, torch.nn.Module):  # A signature takes a module whole, or not at all.
            reached.is_container = True
        return reached

    def _reach_class(self, kind: type, route: AccessPath) -> ReachedNamespace:
        (entries,) = gc.get_referents(vars(kind))  # The dict behind the proxy, only to be read.
        return self._reach(kind, entries, route._replace(name=kind.__name__), is_users_class(kind))

    def _poll(
        self,
        route: AccessPath,
        read: Callable[[], object],
        holder: object = None,
        undo: Callable[[], object] | None = None,
    ) -> None:
        """Guard that `read` keeps giving what it gives now. `holder` is the object that it reads."""
        can_check_by_gc = type(holder) in (FunctionType, list, set, deque)
        guard = ValueGuard(route.name, read, read(), holder if can_check_by_gc else None)
        if route.by_user_code:
            self._polled.append(_PolledValue(guard, route.entry, holder, undo))
        else:
            self._polled.append(_PolledValue(guard, None, holder))

    def _has_cached_a_traced_value(self, function: object) -> bool:
        """Whether a function under `functools.cache` has a fake tensor or a traced scalar in a key or a result."""
        attributes = vars(function)
        held = [x for x in gc.get_referents(function) if x is not attributes and x is not attributes.get("__wrapped__")]
        return any(holds_traced(item, self._in_signature.__contains__, depth=2) for item in held)

    def _poll_setting(self, name: str, read: Callable[[], object]) -> None:
        self._poll(AccessPath(name, True), read)

    def _stop_before_iterator(self, value: object, route: AccessPath) -> None:
        """End the run before it can advance an iterator or a generator of random numbers.

        The next attempt has it in its signature, and so gets a substitute that raises only if the step draws from it.
        """
        if id(value) in self._in_signature or any(value is generator for generator in _GLOBAL_GENERATORS):
            return
        if route.entry is not None:
            self.needed.append(route.entry)
        self._give_up(f"it may draw from {route.name}")

    def _give_up(self, reason: str) -> None:
        """End the trace, if the step is still running."""
        if not self._has_ended:
            raise Untraceable(f"{reason}, which no guard can follow. If it does not use that, mark it with sw.opaque.")

    def _when_run(self, code: CodeType, follow: Callable[[], None]) -> None:
        """Call `follow` now if the code has run already, and otherwise when it first does."""
        if id(code) in self.codes:
            follow()
        else:
            self._waiting.setdefault(id(code), []).append(follow)

    def _is_new(self, value: object, how: object) -> bool:
        """Whether this is the first time that `value` is followed in this way."""
        is_new = (id(value), how) not in self._seen
        self._seen[id(value), how] = value
        return is_new


def guards_for(guards: list[Guard], adopted: dict[str, torch.Tensor]) -> ObservedGuards:
    """Collect a trace's guards, and add one for the metadata of each tensor that it uses but the signature lacks."""
    of_tensors = [ValueGuard(name, partial(tensor_metadata, t), tensor_metadata(t)) for name, t in adopted.items()]
    return ObservedGuards([*guards, *of_tensors])


def _held_by(variable: contextvars.ContextVar[Any]) -> object:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _put_back(variable: contextvars.ContextVar[Any], value: object) -> None:
    if value is not MISSING:  # Only the token of the step's own `set` could make it empty again.
        variable.set(value)


def _still_holds(function: object, keys: list[object]) -> bool:
    """Whether a function's cache has those very keys, and so has not been cleared."""
    return set(map(id, cached_keys(function))).issuperset(map(id, keys))

"""Following what a step reads as it runs, beyond its call's signature.

A signature is read before the run, so it can only guess which code will run. Here each function that does run leads, by
the names in its bytecode, to the entries of modules, classes and objects that it uses. They become the trace's guards.
"""

import contextvars
import gc
import importlib.util
import logging
import os
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from shardwise._torch.tracing import FLAG_READERS, MODULE_BOOKKEEPING, is_traced
from shardwise.frontend.guards.attribute_hooks import ACCESSORS, is_hook
from shardwise.frontend.guards.bytecode import Path, names_in, uses_of
from shardwise.frontend.guards.inspection import (
    cached_results,
    is_data,
    is_machinery,
    is_standard,
    is_used,
    items_now,
    module_file,
    parts_of,
)
from shardwise.frontend.guards.namespaces import (
    MISSING,
    Attributes,
    Entries,
    Entry,
    Items,
    Namespace,
    assign,
    contents_of,
    places_of,
    slots_of,
)
from shardwise.frontend.guards.observed import EntryGuard, Guard, Guards, SizeGuard, ValueGuard, is_same
from shardwise.frontend.guards.observer import Observer, Watch
from shardwise.frontend.guards.opaque import is_opaque_id
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.guards.snapshot import tensor_form
from shardwise.frontend.guards.unread import AttributeUse
from shardwise.frontend.guards.walk import MAX_ITEMS, OPEN_CLASSES, PLAIN, VOLATILE, is_nearby, is_users_class, join
from shardwise.frontend.scalars.conversions import Version, WhenCalled
from shardwise.frontend.trace.results import holds_traced
from shardwise.frontend.trace.swap import CACHED_FUNCTION, Backup, is_advancing
from shardwise.ir.recorder import Untraceable
from shardwise.source import ALGEBRA, is_user_file

_FOLLOWED_IN_TORCH = tuple(package.__path__[0] + os.sep for package in (torch.nn, torch.optim))
_GLOBAL_GENERATORS = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
_TAKEN_WHOLE = (type, FunctionType, dict, list, tuple, torch.Tensor, torch.nn.Module, torch.optim.Optimizer, *VOLATILE)
_DEEPEST = 64
_LEAST_ADDRESS = 1 << 32
_HEAP_TYPE = 1 << 9  # Only such a class can be assigned to.


class Changes(Protocol):
    """Tells the step's changes from those of other threads."""

    def by_step(self, namespace: Namespace, key: object, is_container: bool = False) -> bool: ...
    def changed_items_of(self, container: object) -> bool: ...


class _Probe(NamedTuple):
    """A guard on something that has no entries. If the step changes it, `undo` puts it back."""

    guard: ValueGuard
    entry: Entry | None
    holder: object = None
    undo: Callable[[], object] | None = None


class _Way(NamedTuple):
    """How a value was reached."""

    name: str
    by_own_code: bool
    entry: Entry | None = None  # The nearest of the user's own entries on the way. None within a library's object.
    depth: int = 0


@dataclass(eq=False)
class _Reach:
    """How far the step's code reaches into one namespace."""

    way: _Way
    owner: Any  # What holds the entries: a dict or list itself, a class, a cell, or an object with slots.
    namespace: Namespace
    before: dict[Any, Any]
    is_own: bool
    is_container: bool = False  # Whether its keys are data, not names.
    keys: dict[Any, None] = field(default_factory=dict)  # Those that were used.
    opened: set[Any] = field(default_factory=set)  # Those whose values may have been used in any way.
    is_open: bool = False  # Whether it went where any name that the step's code holds could be taken of it.
    is_whole: bool = False  # Whether a computed name could be too.

    def entry(self, key: Any) -> Entry | None:
        if self.is_container or not self.is_own:
            return self.way.entry if self.is_own else None
        return Entry(self.way.name, (Entries if self.owner is self.namespace else Attributes)(self.owner, [key]))


class Reads:
    """Make it once the signature's stand-ins are in place."""

    def __init__(self, signature: Signature) -> None:
        self.observer = Observer(self._ran)
        self.observer.watch(type(os.environ).__getitem__.__code__, Watch(self._read_environment))
        self.observer.watch(type(os.environ).__iter__.__code__, Watch(self._list_environment))
        self.observer.watch(importlib.import_module.__code__, Watch(on_return=self._use_module))
        self.observer.watch(logging.Logger.isEnabledFor.__code__, Watch(self._read_log_level))
        for reader in FLAG_READERS:
            self.observer.watch(reader.__code__, Watch(self._read_flag))
        self.codes: dict[int, CodeType] = {}
        self.nearby_codes: list[CodeType] = []
        self.undone: list[str] = []  # What the step changed, and no trace could change again.
        self._home = signature.call.home
        self.names = {"__call__", "__getattr__"}  # Their code goes by other names.
        self._bound: set[int] = set()  # The ids of the objects whose built-in methods were within reach.
        self.needed: list[Entry] = []  # What the signature must take in before a trace can be right.
        self.tensors: list[tuple[torch.Tensor, Entry]] = []  # Those within reach that the signature lacks.
        self.opaque = [item for item in signature.objects if is_opaque_id(id(item))]
        self._caches: list[tuple[str, Any]] = []  # Functions under `functools.cache`.
        self._reaches: dict[tuple[int, bool], _Reach] = {}
        self._open: list[_Reach] = []
        self._probes: list[_Probe] = []
        self._empty: list[Namespace] = []
        self._waiting: dict[int, list[Callable[[], None]]] = {}  # By the id of code that has not run yet.
        self._imports: list[Callable[[], None]] = []
        self._done: dict[Any, Any] = {}  # Keeps what it has the ids of alive.
        walks = signature.call, signature.standing.walk
        self._containers: list[object] = [x for walk in walks for x in [*walk.dicts, *(x for x, _ in walk.volatile)]]
        self._covered = {place for _, namespace in signature.namespaces for place in places_of(namespace)}
        self._in_signature = {identity for walk in walks for identity in walk.visited}
        self._walked = self._in_signature.copy()
        self._walked -= {id(value) for walk in walks for _, value in walk.unopened if type(value) is not FunctionType}
        # A later call may have others in their places, while another way still leads to these.
        self._replaceable = (signature.call.visited.keys() & self._walked) | set(map(id, signature.tensors.values()))
        self._has_ended = False
        self.attributes = AttributeUse(signature)
        self.attributes.on_use = self._follow_unopened
        self._follow_unopened([("Tensor", torch.Tensor), *signature.call.unopened, *self.attributes.take_unopened()])

    def reached(self, value: object) -> bool:
        """Whether code that ran could call this, or a built-in method of it."""
        return id(value) in self._bound or (id(value), True) in self._done or (id(value), False) in self._done

    def reaches_addresses(self) -> bool:
        """Whether a lasting dict or set within the step's reach has a key that may have come from `id`."""
        containers = [*self._containers, *(reach.namespace for reach in self._reaches.values() if reach.is_container)]
        containers += [probe.holder for probe in self._probes]
        keys = (key for each in containers if isinstance(each, (dict, set, frozenset)) for key in list(each))
        return any(type(key) is int and key >= _LEAST_ADDRESS for key in keys)

    def guard_setting(self, name: str, read: Callable[[], object]) -> None:
        """The step has called this getter of torch's. Those that take arguments follow from the signature."""
        if self._is_new(read, len):
            with suppress(TypeError):
                self._probe(_Way(name, True), read)

    def follow_imports(self) -> None:
        """Again, after the run: a module may not have existed before it."""
        had_ended, self._has_ended = self._has_ended, True
        for follow in self._imports:
            follow()
        self._has_ended = had_ended

    def uncovered(self, entries: list[Entry]) -> list[Entry]:
        by_place = {place: entry for entry in entries for place in places_of(entry.namespace)}
        return [entry for place, entry in by_place.items() if place not in self._covered]

    def finish(self, changes: Changes) -> list[Guard]:
        """Undo what the step wrote to the user's objects, and add those to `needed`. Gives guards for all the rest."""
        self._has_ended = True
        self.follow_imports()
        self.attributes.reach_entries(
            [(id(reach.owner), key) for reach in self._reaches.values() for key in reach.keys]
        )
        self._follow_unopened(self.attributes.take_unopened())  # What only other threads have read.
        guards: list[Guard] = []
        for guard, entry, holder, undo in self._probes:
            if is_same(guard.read(), guard.value):
                guards.append(guard)
                continue
            if entry is not None:
                self.needed.append(entry)
            if undo is not None and changes.changed_items_of(holder):
                undo()
                self.undone.append(guard.name)
        for name, function in self._caches:
            keys = cached_results(function)
            guards.append(ValueGuard(f"the cache of {name}", partial(_still_holds, function, keys), True))
        for reach in self._reaches.values():
            guards += self._guards_of(reach, changes)
        if self._empty:  # Most functions have no attributes, so one guard serves them all.
            guards.append(ValueGuard("the attributes of a function", partial(any, self._empty), False))
        return guards

    def _guards_of(self, reach: _Reach, changes: Changes) -> Iterator[Guard]:
        namespace, before, name = reach.namespace, reach.before, reach.way.name
        now = _raw_contents(namespace)
        new = [key for key in now if key not in before and (reach.is_whole or key in self.names)]
        used = [*reach.keys, *(new if reach.is_open else ())]
        values = {key: before.get(key, MISSING) for key in used if (id(reach.owner), key) not in self._covered}
        count = len(values)
        for key, old in list(values.items()):
            value, entry = now.get(key, MISSING), reach.entry(key)
            if value is old or isinstance(value, ModuleType):  # An import has added it.
                values[key] = value
            elif entry is None or changes.by_step(namespace, key, reach.is_container):
                # A library's own bookkeeping stays as it is, unless it would keep a tensor of this trace.
                if entry is not None or holds_traced(value):
                    assign(_writable(reach, key), key, old)
                self.needed += [] if entry is None else [entry]
                del values[key]
        is_settled = len(values) == count
        if not isinstance(namespace, dict):
            if is_settled and (values or reach.is_container):
                entry = reach.entry(next(iter(before), None))
                holder = reach.owner if type(reach.owner) in (list, CellType) else None
                yield ValueGuard(name, lambda: tuple(namespace.values()), tuple(before.values()), holder, entry)
            return
        for key, value in values.items():
            if key not in MODULE_BOOKKEEPING and (reach.is_own or reach.is_container or self._may_matter(key, value)):
                yield EntryGuard(join(name, key), namespace, key, value, reach.entry(key))
        if reach.is_container and is_settled:
            yield SizeGuard(name, namespace, len(namespace))
            if reach.is_own and len(before) > 1:  # Their order.
                yield ValueGuard(name, partial(tuple, namespace), tuple(namespace))
        elif reach.is_open and not reach.is_container and not now:
            self._empty.append(namespace)
        elif reach.is_open and not reach.is_container:
            known, names, is_whole = frozenset(now), self.names, reach.is_whole

            def gained_nothing_of_use() -> bool:
                gained = {key: value for key, value in namespace.copy().items() if key not in known}
                return not any(k in names or (is_whole if is_data(k) else callable(v)) for k, v in gained.items())

            yield SizeGuard(f"the attributes of {name}", namespace, len(namespace), gained_nothing_of_use)

    def _may_matter(self, key: object, value: object) -> bool:
        """Of a library's entries, most are named only in passing, and each guard costs every call."""
        function = value.fget if isinstance(value, property) else value
        if type(function) is FunctionType:
            return id(function.__code__) in self.codes
        if isinstance(value, ModuleType):
            return is_user_file(module_file(value))
        return is_used(key, value)

    def _follow_unopened(self, unopened: list[tuple[str, object]]) -> None:
        """What the signature holds but did not look into. An attribute's share is followed when that is first read."""
        with self.observer.paused:
            for name, value in unopened:
                self._use(value, _Way(name, True))

    def _ran(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if str(scope.get("__name__")).startswith("shardwise.") and not is_user_file(code.co_filename):
            return
        if code.co_filename.startswith(ALGEBRA):
            return
        self.codes[id(code)] = code
        if is_user_file(code.co_filename) and is_nearby(scope, self._home):
            self.nearby_codes.append(code)
        if new := names_in(code) - self.names:
            self.names |= new
            for reach in list(self._open):
                self._use_keys(reach, new.intersection(reach.before))
        if is_user_file(code.co_filename) or code.co_filename.startswith(_FOLLOWED_IN_TORCH):
            uses, is_own = uses_of(code), is_user_file(code.co_filename)
            reach = self._reach(scope, scope, _Way(scope.get("__name__", ""), is_own), is_own)
            for name, paths in uses.globals.items():
                if name in scope or is_own or name in uses.assigned:
                    self._follow_entry(reach, name, paths, is_own)
            for imported in uses.imports:
                self._imports.append(partial(self._follow_import, scope.get("__package__"), *imported, is_own))
                self._imports[-1]()
            if is_own and "globals" in uses.globals:
                self._open_up(reach, True)
            if is_own and ("__import__" in uses.globals or ("modules",) in uses.globals.get("sys", ())):
                for name in names_in(code).difference(code.co_names):
                    self._use_module(sys.modules.get(name))
        for follow in self._waiting.pop(id(code), []):
            follow()

    def _read_environment(self, frame: FrameType) -> None:
        environment, key = frame.f_locals["self"], frame.f_locals["key"]
        if isinstance(key, (str, bytes)) and self._is_new(environment, key):
            entries = vars(environment).get("_data")  # Many times quicker than the public way.
            read = partial(entries.get, environment.encodekey(key)) if entries else partial(environment.get, key)
            self._probe(_Way(f"os.environ[{key!r}]", True), read)

    def _read_flag(self, frame: FrameType) -> None:
        """One of those in `torch.backends`."""
        if frame.f_back is not None and is_user_file(frame.f_back.f_code.co_filename):
            code = frame.f_code
            given = [frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]]
            reader = next(reader for reader in FLAG_READERS if reader.__code__ is code)
            self._probe(_Way("a flag of torch.backends", True), partial(reader, *given))

    def _read_log_level(self, frame: FrameType) -> None:
        logger, level, caller = frame.f_locals["self"], frame.f_locals["level"], frame.f_back
        while caller is not None and caller.f_code.co_filename == logging.__file__:
            caller = caller.f_back
        if caller is not None and is_user_file(caller.f_code.co_filename) and self._is_new(logger, level):
            self._probe(_Way(f"the level of the logger {logger.name}", True), partial(logger.isEnabledFor, level))

    def _list_environment(self, frame: FrameType) -> None:
        if self._is_new(environment := frame.f_locals["self"], len):
            self._probe(_Way("os.environ", True), environment.__len__)

    def _use_module(self, module: object) -> None:
        if isinstance(module, ModuleType):
            self._use(module, _Way(module.__name__, True))

    def _follow_import(
        self, package: str | None, name: str, level: int, paths: list[Path], is_from: bool, by_own_code: bool
    ) -> None:
        if package or not level:
            name = importlib.util.resolve_name("." * level + name, package)
            name = name if is_from else name.partition(".")[0]
            for path in paths if name in sys.modules else ():
                self._follow(sys.modules[name], path, _Way(name, by_own_code))

    def _follow_entry(self, reach: _Reach, key: str, paths: list[Path], by_own_code: bool) -> None:
        reach.keys[key] = None
        if (value := reach.namespace.get(key, MISSING)) is not MISSING:
            way = _Way(join(reach.way.name, key), by_own_code, reach.entry(key))
            for path in dict.fromkeys(paths):
                self._follow(value, path, way)

    def _follow(self, value: object, path: Path, way: _Way) -> None:
        """Code takes the attributes in `path` of `value`."""
        kind = type(value)
        if is_opaque_id(id(value)):
            self.opaque.append(value)
            return
        if kind is Version or is_advancing(value):
            self._use(value, way)
            return
        is_module = issubclass(kind, ModuleType)
        is_taken_whole = issubclass(kind, _TAKEN_WHOLE) or (id(value) in self._walked and not is_module)
        if not path or path[0] == "__dict__" or is_taken_whole or (reach := self._attributes(value, way)) is None:
            self._use(value, way)
            return
        self._follow_entry(reach, path[0], [path[1:]], way.by_own_code)
        if is_module:
            if path[0] not in reach.namespace and "__getattr__" in reach.namespace:
                self._use(value, way)
            return
        member = self._class_member(kind, path[0], way)
        method = member.fget if isinstance(member, property) else member
        if type(method) is FunctionType and method.__code__.co_argcount:
            self._use(method, way._replace(entry=None))
            if self._is_new(value, id(method)):
                self._when_run(method.__code__, partial(self._follow_self, method.__code__, value, way))
        elif hasattr(kind, "__getattr__") or (member is not MISSING and type(member) not in (*PLAIN, float)):
            self._use(value, way)

    def _class_member(self, kind: type, name: str, way: _Way) -> object:
        for base in kind.__mro__:
            if base.__flags__ & _HEAP_TYPE:
                self._class_reach(base, way).keys[name] = None
            if name in vars(base):
                return vars(base)[name]
        return MISSING

    def _follow_self(self, code: CodeType, value: object, way: _Way) -> None:
        for path in dict.fromkeys(uses_of(code).variables.get(code.co_varnames[0], ())):
            self._follow(value, path, way)

    def _use(self, value: Any, way: _Way) -> None:
        """Code may do anything with `value`."""
        kind = type(value)
        self.attributes.reach(value)
        if is_opaque_id(id(value)):
            self.opaque.append(value)
            return
        if way.entry is not None and id(value) in self._replaceable:
            self.needed.append(way.entry)
        if kind in PLAIN or kind in (float, Version) or not self._is_new(value, way.by_own_code):
            return
        if way.by_own_code and is_advancing(value):
            self._withhold(value, way)
            return
        if way.depth > _DEEPEST:
            self._give_up(f"it reaches objects that are nested over {_DEEPEST} deep, in {way.name.partition('.')[0]}")
            return
        way = way._replace(depth=way.depth + 1)
        if kind is FunctionType:
            self._when_run(value.__code__, partial(self._use_function, value, way))
            if vars(value) or way.by_own_code:
                self._use_function_attributes(value, way)
        elif issubclass(kind, type):
            for base in value.__mro__:
                if base.__flags__ & _HEAP_TYPE and not is_machinery(base) and not is_standard(base):
                    self._open_up(self._class_reach(base, way), is_users_class(base))
        elif id(value) in self._walked and not issubclass(kind, ModuleType):
            return
        elif issubclass(kind, torch.Tensor):
            if way.entry is not None and not is_traced(value):
                self.tensors.append((value, way.entry))
        elif issubclass(kind, ModuleType):
            if is_user_file(filename := module_file(value)):
                is_own = is_user_file(filename) and way.by_own_code
                self._open_up(self._reach(vars(value), vars(value), way, is_own), is_own and way.depth == 1)
        elif (parts := parts_of(value)) is not None:
            self._use_items(parts, way)
        elif (callable(value) and hasattr(kind, "__self__")) or kind.__name__ == "cython_function_or_method":
            self._bound.add(id(owner := getattr(value, "__self__", None)))
            if not isinstance(owner, ModuleType):
                self._use(owner, way)
        else:
            self._use_object(value, way)

    def _use_object(self, value: Any, way: _Way) -> None:
        kind: Any = type(value)
        if way.entry is not None and way.by_own_code and issubclass(kind, torch.optim.Optimizer):
            self.needed.append(way.entry)
        elif value is sys.modules:
            return
        elif issubclass(kind, VOLATILE) or (issubclass(kind, (list, dict)) and len(value) > MAX_ITEMS):
            self._probe(way, partial(items_now, value), value, Backup(value).restore)
            if issubclass(kind, (list, dict, deque)):
                self._use_items(dict.values(value) if isinstance(value, dict) else value, way)
        elif issubclass(kind, (list, dict)):
            reach = self._reach(value, Items(value) if isinstance(value, list) else value, way, way.by_own_code)
            reach.is_container = True
            self._open_up(reach, True)
        elif kind is contextvars.ContextVar:
            held = _held_by(value)
            undo = bool if held is MISSING else partial(value.set, held)
            self._probe(way._replace(entry=None), partial(_held_by, value), value, undo)
            self._use(held, way._replace(entry=None))
        elif issubclass(kind, threading.local):
            self._probe(way._replace(entry=None), lambda: items_now(vars(value)), value, Backup(vars(value)).restore)
            self._use(tuple(vars(value).values()), way._replace(entry=None))
        elif kind is CACHED_FUNCTION:
            self._caches.append((way.name, value))
            self.attributes.reach_inside(value, 3)  # Its dict, the results in that, and the items of those.
        if is_machinery(kind) or issubclass(kind, (threading.local, torch.optim.Optimizer)):
            self._use(vars(value).get("__wrapped__") if kind.__dictoffset__ else None, way)
            return
        self._use(kind, way)
        is_whole = way.by_own_code and (is_users_class(kind) or issubclass(kind, (*OPEN_CLASSES, torch.nn.Module)))
        if (attributes := self._attributes(value, way)) is not None:
            self._open_up(attributes, is_whole)
        if way.by_own_code and (slots := slots_of(kind)):
            self._open_up(self._reach(value, Attributes(value, slots), way, True), True)

    def _use_items(self, items: Iterable[object], way: _Way) -> None:
        changeable = [item for item in items if type(item) not in PLAIN and type(item) is not float]
        if len(changeable) > MAX_ITEMS and way.by_own_code:
            self._give_up(f"it reaches over {MAX_ITEMS:,} objects in {way.name}")
        for item in changeable[:MAX_ITEMS]:
            self._use(item, way)

    def _use_function(self, function: FunctionType, way: _Way) -> None:
        code = function.__code__
        is_own = is_user_file(code.co_filename)
        self._use_function_attributes(function, way)
        if is_own and id(function) not in self._walked:
            self._probe(way._replace(entry=None), lambda: (function.__code__, function.__defaults__), function)
            self._use((function.__defaults__, function.__kwdefaults__), way._replace(entry=None))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            namespace = Attributes(cell, ["cell_contents"])
            if is_own:
                reach = self._reach(cell, namespace, _Way(variable, True), True)
                self._follow_entry(reach, "cell_contents", uses_of(code).variables.get(variable, []), True)
            else:  # A library's decorator matters only for what it wraps.
                self.attributes.reach_inside(cell, 1)
                self._use(tuple(item for item in namespace.values() if type(item) is FunctionType), way)

    def _use_function_attributes(self, function: FunctionType, way: _Way) -> None:
        if is_user_file(function.__code__.co_filename):
            self._open_up(self._reach(vars(function), vars(function), way, True), False)

    def _attributes(self, value: object, way: _Way) -> _Reach | None:
        kind = type(value)
        if not kind.__dictoffset__ or is_machinery(kind) or issubclass(kind, threading.local):
            return None
        attributes = object.__getattribute__(value, "__dict__")
        if issubclass(kind, ModuleType):
            is_own = is_user_file(module_file(value))
            way = way._replace(name=attributes.get("__name__", way.name))
        else:
            is_own = way.by_own_code
        reach = self._reach(attributes, attributes, way, is_own)
        reach.is_container |= issubclass(kind, torch.nn.Module)  # A signature takes a module whole, or not at all.
        return reach

    def _class_reach(self, kind: type, way: _Way) -> _Reach:
        (entries,) = gc.get_referents(vars(kind))  # The dict behind the proxy, only to be read.
        return self._reach(kind, entries, way._replace(name=kind.__name__), is_users_class(kind))

    def _reach(self, owner: object, namespace: Namespace, way: _Way, is_own: bool) -> _Reach:
        key = id(owner), isinstance(namespace, Attributes)
        if key not in self._reaches:
            self._reaches[key] = _Reach(way, owner, namespace, _raw_contents(namespace), is_own)
        return self._reaches[key]

    def _open_up(self, reach: _Reach, is_whole: bool) -> None:
        if not reach.is_open:
            self._open.append(reach)
        reach.is_open, reach.is_whole = True, reach.is_whole or is_whole
        takes_all = is_whole and reach.is_container
        keys = [key for key in reach.before if takes_all or key in self.names or (is_whole and is_data(key))]
        self._use_keys(reach, keys)

    def _use_keys(self, reach: _Reach, keys: Iterable[Any]) -> None:
        way = reach.way
        for key in keys:
            if key not in reach.opened and (reach.is_container or is_used(key, reach.before[key])):
                reach.opened.add(key)
                reach.keys[key] = None
                by_own_code = way.by_own_code and (reach.is_own or not isinstance(reach.owner, type))
                name = join(way.name, key if isinstance(key, (str, int)) else "item")
                self._use(reach.before[key], _Way(name, by_own_code, reach.entry(key), way.depth + 1))

    def _probe(self, way: _Way, read: Callable[[], object], holder: object = None, undo: Any = None) -> None:
        entry, undo = (way.entry, undo) if way.by_own_code else (None, None)
        is_collected = type(holder) in (FunctionType, list, set, deque)
        guard = ValueGuard(way.name, read, read(), holder if is_collected else None)
        self._probes.append(_Probe(guard, entry, holder, undo))

    def _withhold(self, value: object, way: _Way) -> None:
        """The run ends before it can advance an iterator. In the next, the signature has put a stand-in there."""
        if id(value) not in self._in_signature and not any(value is own for own in _GLOBAL_GENERATORS):
            self.needed += [] if way.entry is None else [way.entry]
            self._give_up(f"it may draw from {way.name}")

    def _give_up(self, reason: str) -> None:
        if not self._has_ended:
            raise Untraceable(f"{reason}, which no guard can follow. If it does not use that, mark it with sw.opaque.")

    def _when_run(self, code: CodeType, follow: Callable[[], None]) -> None:
        if id(code) in self.codes:
            follow()
        else:
            self._waiting.setdefault(id(code), []).append(follow)

    def _is_new(self, value: object, how: object) -> bool:
        is_new = (id(value), how) not in self._done
        self._done[id(value), how] = value
        return is_new


def guards_for(guards: list[Guard], adopted: dict[str, torch.Tensor]) -> Guards:
    """With guards for the tensors that a trace follows by identity."""
    return Guards(
        [*guards, *(ValueGuard(name, partial(tensor_form, t), tensor_form(t)) for name, t in adopted.items())]
    )


def _held_by(variable: contextvars.ContextVar[Any]) -> object:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _still_holds(function: Any, keys: list[object]) -> bool:
    """Whether a cache has those very keys, and so has not been cleared."""
    return set(map(id, cached_results(function))).issuperset(map(id, keys))


def _raw_contents(namespace: Namespace) -> dict[Any, Any]:
    """Of a dict, what it really holds: a subclass may compute its items, or import them. Ours are left out."""
    contents = dict(dict.items(namespace)) if isinstance(namespace, dict) else contents_of(namespace)
    for key, value in list(contents.items()):
        if type(key) is WhenCalled or (key in ACCESSORS and is_hook(value)):
            del contents[key]
        elif type(value) is Version:
            contents[key] = value.original
    return contents


def _writable(reach: _Reach, key: Any) -> Namespace:
    return Attributes(reach.owner, [key]) if isinstance(reach.owner, type) else reach.namespace

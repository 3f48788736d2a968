"""Walking the objects that a step can reach, to find its tensors and everything else a trace of it depends on."""

import abc
import argparse
import array
import collections
import ctypes
import enum
import functools
import hashlib
import itertools
import mmap
import sys
import types
import weakref
from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwise._torch import tracing
from shardwise._torch.autograd import has_users_hooks
from shardwise.errors import CaptureError
from shardwise.frontend.effects.mutations import Mutation, Mutations, holds_only_numbers
from shardwise.frontend.guards.bytecode import attributes_read, globals_in, keys_read
from shardwise.frontend.guards.namespaces import Attributes, Entries, Items, Namespace, TensorAttributes, slots_of
from shardwise.frontend.guards.opaque import is_opaque_id
from shardwise.frontend.guards.spans import AttributeSpan, Extent
from shardwise.ir.roles import Role
from shardwise.quantised.parts import is_composite, payload_of, prepare_layer
from shardwise.source import is_user_file

MAX_ITEMS = (
    20_000  # Longer lists and dicts are data sets and vocabularies: only a trace that reads one guards its items.
)
PLAIN = {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, range, type(...)}
OPEN_CLASSES: tuple[type, ...] = (types.SimpleNamespace, argparse.Namespace, collections.UserDict)
OPEN_CLASSES += (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_C_DATA: Any = ctypes.c_int.__base__  # The base of all of ctypes' numbers.
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview, mmap.mmap, ctypes.Array, _C_DATA)
VOLATILE: tuple[Any, ...] = (set, frozenset, collections.deque, *_BUFFERS)  # Known by their digests.

Reader = tuple[types.CodeType, str]  # Code, and the variable through which it refers to a value.


class Identity:
    """Equal only for the same object, which it keeps alive so that the address is not reused."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.held is self.held

    def __repr__(self) -> str:
        return f"{type(self.held).__name__} at {id(self.held):#x}"


class TensorLike(abc.ABC):  # noqa: B024
    """Base of the objects that stand for a tensor among a step's arguments."""


class EagerOnly:
    """Base of the modules that no trace may reach. `refusal` follows the module's name."""

    refusal: str


@dataclass
class Walk:
    """What was found so far. Each of `guards` pairs a name with what a trace may assume about it."""

    guards: list[tuple[str, Hashable]] = field(default_factory=list)
    tensors: dict[str, Any] = field(default_factory=dict)
    roles: dict[str, Role] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # A tied tensor's later names, to its first.
    composites: list[torch.Tensor] = field(default_factory=list)  # Their parts are among `tensors`.
    numbers: dict[str, float] = field(default_factory=dict)
    integers: dict[str, int] = field(default_factory=dict)  # The arguments that could be live numbers too.
    namespaces: list[tuple[str, Namespace]] = field(default_factory=list)
    dicts: list[dict[Any, Any]] = field(default_factory=list)  # The namespaces whose keys are data, not variables.
    modules: dict[str, torch.nn.Module] = field(default_factory=dict)
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    volatile: list[tuple[object, "Digest"]] = field(default_factory=list)  # Objects that change in place.
    # Classes, functions, Python modules and libraries' objects. Only a trace shows what it reads of them.
    unopened: list[tuple[str, object]] = field(default_factory=list)
    visited: dict[int, str] = field(default_factory=dict)
    partly_visited: set[tuple[int, tuple[str, ...]]] = field(default_factory=set)
    # If not None, modules, optimizers and functions are noted here instead of walked, and floats are live.
    deferred: list[tuple[str, object]] | None = None
    mutations: Mutations = field(default_factory=Mutations)
    changing: list[tuple[str, Namespace, Any]] = field(default_factory=list)  # Entries left for `visit_changing`.
    growing: dict[int, str] = field(default_factory=dict)  # By id, the names of lists whose items are left out.
    objects: list[object] = field(default_factory=list)  # Walks with equal guards have corresponding ones.
    spans: list[AttributeSpan] = field(default_factory=list)  # Each comes before those inside it.
    owners: dict[int, tuple[object, str]] = field(default_factory=dict)  # By id: each object with spans, and its name.
    revisits: list[tuple[int, int]] = field(default_factory=list)  # An object's id, and the guard that found it again.
    unread: Container[str] = ()  # Attributes that keep changing and that no trace needs. They are not walked.
    home: str = ""  # The package of the compiled function.
    unsupported: list[str] = field(default_factory=list)  # Why some of the tensors cannot be traced.
    _span: AttributeSpan | None = None
    _skipped_items: dict[int, list[tuple[str, object]]] = field(default_factory=dict)  # By the id of their dict.

    def visit(self, name: str, value: Any, role: Role = Role.DATA, reader: Reader | None = None) -> None:
        kind: Any = type(value)
        if kind is types.ModuleType and (reader is None or self.deferred is not None):
            self.unopened.append((name, value))
        if kind in PLAIN:
            self.guards.append((name, (kind, value)))
            if kind is int and self.deferred is not None and role is Role.DATA:
                self.integers[name] = value
        elif kind is float and self.deferred is not None and role is Role.DATA:
            self.numbers[name] = value
            self.guards.append((name, float))
        elif kind in weakref.ProxyTypes:
            self.guards.append((name, Identity(value)))
            self.visit(name, referent_of(value), role)
        elif isinstance(value, (float, complex, slice, enum.Enum, np.generic)):
            self.guards.append((name, repr(value)))
        elif isinstance(value, (torch.Tensor, TensorLike)):
            self.add_tensor(name, value, role)
        elif isinstance(value, tuple):
            self.guards.append((name, (kind, len(value))))
            self.unopened += [] if kind is tuple else [(name, kind)]
            for index, item in enumerate(value):
                self.visit(join(name, index), item, role)
        elif is_opaque_id(id(value)):
            self.guards.append((name, Identity(value)))
            self.objects.append(value)
        elif self.deferred is not None and isinstance(value, _STANDING):
            self.deferred.append((name, value))
        elif id(value) in self.visited:
            self._revisit(name, value, self.visited[id(value)])
            for item_name, item in self._skipped_items.pop(id(value), ()):  # Code may read them by this other way.
                self.visit(item_name, item, role)
        elif kind is weakref.ref and isinstance(value(), torch.Tensor):
            self.guards.append((name, kind))
            self.add_tensor(f"{name}()", value(), role)
        elif reader is None or not self._visit_partly(name, value, role, reader):
            self.visited[id(value)] = name
            self.objects.append(value)
            self._visit_object(name, value, role)

    def visit_argument(self, name: str, value: Any, reader: Reader) -> None:
        """As `visit`, but without the data that the function's code cannot read, such as a batch's file names."""
        keys = keys_read(*reader)
        if keys == () and _is_only_data(value):
            return
        if keys is None or type(value) is not dict or id(value) in self.visited or is_opaque_id(id(value)):
            self.visit(name, value, reader=reader)
            return
        self.visited[id(value)] = name
        self.objects.append(value)
        self.guards.append((name, dict))
        self.namespaces.append((name, value))
        self.dicts.append(value)
        for key, item in list(value.items()):
            if key not in keys and _is_only_data(item):
                self._skipped_items.setdefault(id(value), []).append((join(name, key), item))
            elif not (self.mutations and self._is_changing(name, value, key, item)):
                self.visit(join(name, key), item)

    def visit_changing(self, name: str, value: object) -> None:
        """Its numbers are live, the ints too."""
        integers, first, self.integers = self.integers, len(self.guards), {}
        mutations, self.mutations = (
            self.mutations,
            Mutations({name: mutation for name, mutation in self.mutations.items() if mutation is Mutation.GROWS}),
        )
        self.visit(name, value)
        self.guards[first:] = [(own, int if own in self.integers else guard) for own, guard in self.guards[first:]]
        self.numbers |= self.integers
        self.integers, self.mutations = integers, mutations

    def add_tensor(self, name: str, tensor: Any, role: Role) -> None:
        first_name = self.visited.get(id(tensor))
        if first_name is not None:
            self.aliases[name] = first_name
            self._revisit(name, tensor, first_name)
            if role is Role.PARAMETER:
                self.roles[first_name] = role
            return
        if is_composite(tensor):
            self._add_composite(name, tensor, role)
            return
        if reason := why_untraceable(tensor):
            self.unsupported.append(f"{name} {reason}")
            self.guards.append((name, reason))
            return
        while name in self.tensors:
            name += "'"
        self.visited[id(tensor)] = name
        self.tensors[name], self.roles[name] = tensor, role
        strides = tensor.stride() if isinstance(tensor, torch.Tensor) and not tensor.is_contiguous() else None
        is_leaf = getattr(tensor, "is_leaf", False) or not tensor.requires_grad
        self.guards.append((name, (tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, is_leaf, strides)))
        if (tensor.requires_grad or role is Role.PARAMETER) and isinstance(tensor, torch.Tensor):
            if (dtype := grad_dtype_of(tensor)) != tensor.dtype:
                self.guards.append((join(name, "grad_dtype"), dtype))
            for hooks in tracing.tensor_hooks(tensor) if has_users_hooks(tensor) else ():
                if hooks is not None:
                    self.visit(join(name, "hooks"), hooks, Role.BUFFER)
        if role is Role.PARAMETER or (isinstance(tensor, torch.Tensor) and vars(tensor) and TensorAttributes(tensor)):
            self.add_namespace(name, TensorAttributes(tensor), Role.BUFFER)

    def _add_composite(self, name: str, composite: torch.Tensor, role: Role) -> None:
        """Walk it like any object that holds tensors. So in a trace it is itself, around stand-ins of its parts."""
        self.visited[id(composite)] = name
        self.objects.append(composite)
        self.composites.append(composite)
        form = f"{type(composite).__name__} of {composite.dtype}{list(composite.shape)}"
        self.guards.append((name, f"a {form} that requires grad" if composite.requires_grad else f"a frozen {form}"))
        self.add_tensor(name, payload_of(composite), role)
        known = len(self.aliases)
        self.add_namespace(name, vars(composite), role)
        for alias in list(itertools.islice(reversed(self.aliases), len(self.aliases) - known)):
            if self.aliases[alias] == name:  # The payload needs no second name, which plans would list too.
                del self.aliases[alias]
        self.visit(join(name, "__class__"), type(composite))

    def add_namespace(self, name: str, namespace: Namespace, role: Role, code: types.CodeType | None = None) -> None:
        """`code` has the namespace's keys as its variables."""
        self.namespaces.append((name, namespace))
        for index, (key, item) in enumerate(list(namespace.items())):
            if isinstance(key, torch.Tensor):
                self.visit(join(name, f"key {index}"), key, role)
                key = index
            elif type(key) is not str and isinstance(item, torch.Tensor) and (label := self._label(key, index)):
                self.guards.append((join(name, f"key {index}"), key))
                key = label
            if not (self.mutations and self._is_changing(name, namespace, key, item)):
                self.visit(join(name, key), item, role, code and (code, key))

    def _label(self, key: object, index: int) -> str | None:
        """A name for a key that prints differently in each process. Ranks compare the names of their tensors."""
        if type(key) is int and key in self.visited:
            return f"id({self.visited[key]})"
        if isinstance(key, frozenset):
            return str(sorted(map(repr, key)))
        if f" at {id(key):#x}" in str(key):
            return f"item {index}"
        return None

    def _revisit(self, name: str, value: object, guard: str) -> None:
        self.revisits.append((id(value), len(self.guards)))
        self.guards.append((name, guard))

    def _add_attributes(self, name: str, owner: object, role: Role, skipped: Container[str] = ()) -> None:
        """As `add_namespace` for the owner's `__dict__`, with a span for each attribute."""
        attributes, parent = vars(owner), self._span
        self.namespaces.append((name, attributes))
        self.owners[id(owner)] = owner, name
        for key, item in list(attributes.items()):
            if key in skipped or (self.mutations and self._is_changing(name, attributes, key, item)):
                continue
            start = self._extent()
            self._span = span = AttributeSpan(name, join(name, key), (id(attributes), key), parent, start, start)
            self.spans.append(span)
            if span.name in self.unread:
                self.guards.append((span.name, "not looked at"))
            else:
                self.visit(span.name, item, role)
            self._span, span.end = parent, self._extent()

    def _extent(self) -> Extent:
        state = len(self.modules) + len(self.optimizers)
        return Extent(
            len(self.guards), len(self.namespaces), len(self.objects), len(self.tensors), len(self.unopened), state
        )

    def _is_changing(self, name: str, namespace: Namespace, key: object, item: object) -> bool:
        if is_changing := self.mutations.get(join(name, key)) is Mutation.CHANGES and holds_only_numbers(item):
            self.changing.append((join(name, key), namespace, key))
        return is_changing

    def _only_grows(self, name: str, value: Any) -> bool:
        """What a trace could not put back is taken to, until the step reads it."""
        is_lasting = type(value) is collections.deque or (type(value) is list and len(value) > MAX_ITEMS)
        return type(value) in (list, collections.deque) and self.mutations.get(name, is_lasting) in (
            Mutation.GROWS,
            True,
        )

    def _visit_object(self, name: str, value: Any, role: Role) -> None:
        kind: Any = type(value)
        self.guards.append((name, kind))
        if isinstance(value, torch.nn.Module):
            self._visit_module(name, value)
        elif isinstance(value, torch.optim.Optimizer):
            self.optimizers[name] = value  # Walked last, so that parameters get their names from modules.
        elif self._only_grows(name, value):
            self.growing[id(value)] = name
        elif isinstance(value, VOLATILE) or (isinstance(value, (list, dict)) and len(value) > MAX_ITEMS):
            self.volatile.append((value, digest(value)))
            self.guards.append((name, self.volatile[-1][1]))
            if type(self.volatile[-1][1].contents) is Identity:
                self.unopened.append((name, value))
        elif isinstance(value, (list, dict)):
            self.add_namespace(name, Items(value) if isinstance(value, list) else value, role)
            self.unopened += [] if kind in (list, dict, collections.OrderedDict) else [(name, kind)]
            self.dicts += [value] if isinstance(value, dict) else []
            if getattr(value, "__dict__", None):
                self.add_namespace(name, vars(value), role)
        elif isinstance(value, types.FunctionType):
            self._visit_function(name, value)
        elif isinstance(value, types.MethodType):
            self.visit(name, value.__func__)
            code = getattr(value.__func__, "__code__", None)
            self.visit(name, value.__self__, role, (code, code.co_varnames[0]) if code and code.co_argcount else None)
        elif kind is types.BuiltinMethodType and type(value.__self__) in (list, collections.deque):
            self.visit(name, (value.__name__, value.__self__), role)
        elif isinstance(value, functools.partial):
            self.visit(name, (value.func, value.args, value.keywords), role)
        elif isinstance(value, type):
            self._visit_class(name, value)
        elif isinstance(value, OPEN_CLASSES) or is_user_file(file_of(kind)):
            self._visit_attributes(name, value, role)
        else:
            self.guards.append((name, Identity(value)))
            self.unopened += [] if kind is types.ModuleType else [(name, value)]
            if hasattr(value, "__dict__") and "__wrapped__" in vars(value):
                self.visit(name, value.__wrapped__, role)

    def _visit_module(self, name: str, module: torch.nn.Module) -> None:
        if isinstance(module, EagerOnly):
            raise CaptureError(f"{name or 'the module'} {module.refusal}")
        attributes = vars(module)
        if "__wrapped__" in attributes:  # A compiled module stands for the original.
            self.visit(name, attributes["__wrapped__"])
            return
        if not self.modules:
            self.visit("the hooks of all modules", tracing.GLOBAL_MODULE_HOOKS, Role.BUFFER)
        self.modules[name] = module
        prepare_layer(module)
        roles = {tracing.MODULE_PARAMETERS: Role.PARAMETER, tracing.MODULE_BUFFERS: Role.BUFFER}
        for key in (*roles, tracing.MODULE_CHILDREN):
            self.add_namespace(name, attributes[key], roles.get(key, Role.BUFFER))
        self._add_attributes(
            name, module, Role.BUFFER, skipped={*roles, tracing.MODULE_CHILDREN, *tracing.MODULE_BOOKKEEPING}
        )
        self.visit(join(name, "__class__"), type(module))

    def _visit_attributes(self, name: str, value: object, role: Role) -> None:
        # Numbers inside objects are settings, not live values; tensors inside them are still the caller's.
        numbers, integers = len(self.numbers), self.integers.copy()
        slots = slots_of(type(value))
        if hasattr(value, "__dict__"):
            self._add_attributes(name, value, role)
        elif not slots:
            self.guards.append((name, Identity(value)))
            self.unopened.append((name, value))
        if slots:
            self.add_namespace(name, Attributes(value, slots), role)
        while len(self.numbers) > numbers:
            self.guards.append(self.numbers.popitem())
        self.integers = integers
        self.visit(join(name, "__class__"), type(value))

    def _visit_partly(self, name: str, value: object, role: Role, reader: Reader) -> bool:
        """Of a trainer object or a Python module, follow only what `reader` uses: the rest changes between steps."""
        kind: Any = type(value)
        is_module = kind is types.ModuleType
        is_near = is_nearby(vars(value), self.home) if is_module else self._is_nearby_class(kind)
        if not is_near or isinstance(value, (*_STANDING, dict, list)) or not hasattr(value, "__dict__"):
            return False
        names = attributes_read(*reader, kind)
        if names is None and is_module:
            names = tuple(key for key in vars(value) if not key.startswith("__"))
        if names is None:
            return False
        if (id(value), names) in self.partly_visited:
            self._revisit(name, value, "an object that was seen before")
        else:
            self.partly_visited.add((id(value), names))
            self.objects.append(value)
            self.guards.append((name, kind))
            known = len(self.unopened)
            self.add_namespace(name, Entries(vars(value), names), role)
            if is_module:  # The code that runs will name what it takes of a package's modules.
                own = {id(item) for item in vars(value).values() if type(item) is types.ModuleType}
                self.unopened[known:] = [found for found in self.unopened[known:] if id(found[1]) not in own]
            for base in kind.__mro__[:-1]:
                self.add_namespace(name, Attributes(base, names), role)
        return True

    def _visit_function(self, name: str, function: types.FunctionType) -> None:
        code = function.__code__
        self.guards.append((name, Identity(code)))
        self.unopened.append((name, function))
        own = is_user_file(code.co_filename) and is_nearby(function.__globals__, self.home)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            namespace = Attributes(cell, ["cell_contents"])
            for item in namespace.values():
                if own or isinstance(item, _STANDING):  # A library's decorator matters only for what it wraps.
                    self.namespaces.append((variable, namespace))
                    self.objects.append(cell)
                    if not self._is_changing(variable, namespace, "cell_contents", item):
                        self.visit(variable, item, Role.DATA, (code, variable))
                elif type(item) in PLAIN or type(item) is float:
                    self.visit(variable, item)
        if own:
            self.add_namespace("", Entries(function.__globals__, globals_in(code)), Role.DATA, code)
            self.visit(join(name, "defaults"), (function.__defaults__, function.__kwdefaults__))

    def _visit_class(self, name: str, kind: type) -> None:
        self.guards.append((name, Identity(kind)))
        self.unopened.append((name, kind))
        for base in kind.__mro__:
            if self._is_nearby_class(base):
                names = [key for key in vars(base) if key == "__call__" or not key.startswith(("__", "_abc_"))]
                self.add_namespace(base.__name__, Attributes(base, names), Role.DATA)
                for item in vars(base).values():
                    if isinstance(item, (property, staticmethod, classmethod)):
                        self.visit(base.__name__, item.fget if isinstance(item, property) else item.__func__)

    def _is_nearby_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return is_users_class(kind) and (module is None or is_nearby(vars(module), self.home))


_STANDING = (torch.nn.Module, torch.optim.Optimizer, types.FunctionType, types.MethodType, functools.partial, type)


def _is_only_data(value: object) -> bool:
    """Whether it leads to no tensor, module or function."""
    if isinstance(value, (torch.Tensor, TensorLike, *_STANDING)):
        return False
    walk = Walk(deferred=[])
    walk.visit("", value)
    return not walk.tensors and all(isinstance(found, type) for _, found in walk.deferred or ())


def join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


class Digest(NamedTuple):
    """What a trace may assume about an object that can change without being replaced."""

    form: object
    contents: Any


def digest(value: Any) -> Digest:
    if isinstance(value, _BUFFERS):
        data = np.asarray(value)
        return Digest((data.shape, data.dtype.str), hashlib.blake2b(data.tobytes()).digest())
    if isinstance(value, (set, frozenset)) and len(value) <= MAX_ITEMS:
        return Digest(len(value), frozenset(value))
    if isinstance(value, collections.deque) and len(value) <= MAX_ITEMS:
        return Digest(len(value), tuple(map(Identity, value.copy())))
    return Digest(len(value), Identity(value))


def grad_dtype_of(tensor: torch.Tensor) -> torch.dtype | None:
    """Only leaves have one of their own, and only in recent versions of torch."""
    return getattr(tensor, "grad_dtype", tensor.dtype) if tensor.is_leaf else tensor.dtype


def why_untraceable(tensor: Any) -> str | None:
    """What a fake tensor could not show of this one. The text follows its name."""
    kind = type(tensor)
    if not issubclass(kind, torch.Tensor):
        return None
    if torch.nn.parameter.is_lazy(tensor):
        return "belongs to a lazy module and has no shape yet. Call the model once first."
    if reason := vars(kind).get("why_untraceable"):
        return str(reason)
    if not _is_traceable_class(kind):
        return f"is a {kind.__name__}, a subclass of tensor that may change what operators do. Pass a plain one."
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is a sparse, nested or quantised tensor. Pass a dense one."
    return None


@functools.cache
def _is_traceable_class(kind: Any) -> bool:
    if kind is torch.Tensor or kind.__module__.startswith(("shardwise.", "torch.distributed.")):
        return True
    hooks = "__torch_function__", "__torch_dispatch__"
    return all(getattr(kind, hook) == getattr(torch.nn.Parameter, hook) for hook in hooks)


def referent_of(proxy: Any) -> object:
    """What a `weakref.proxy` stands for, or None if that is gone."""
    try:
        return proxy.__getattribute__.__self__
    except (ReferenceError, AttributeError):
        return None


def is_nearby(scope: dict[str, Any], home: str) -> bool:
    """Whether these are the globals of a script, or of a module in the package `home`.

    A signature looks into such code beforehand. That only saves traces: they find what any other code reads.
    """
    is_built_in = "__file__" not in scope and scope.get("__name__") in sys.builtin_module_names
    is_users = not is_built_in and is_user_file(scope.get("__file__") or "")
    return is_users and (scope.get("__package__") or home).partition(".")[0] == home


def is_users_class(kind: type) -> bool:
    """Whether it is defined outside torch, shardwise and Python's own library."""
    return is_user_file(file_of(kind))


@functools.cache
def file_of(kind: object) -> str:
    """Where a class was defined. Notebooks have no file, and count as the user's; built-in modules do not."""
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__module__ == "__main__":
        return "<notebook>"
    return getattr(module, "__file__", None) or "<frozen >"

"""Walking the objects that a step can reach, to find its tensors and the values that a trace of it may depend on.

The walk goes through containers, modules and the user's objects, and gives each value a dotted name, such as
`model.0.weight`. It also follows the globals and closures of *nearby* code: that of a script, or of the compiled
function's own package. Only the bytecode can tell it which of those are used, since the step has not run yet.

Looking into code is not needed to guard it, since `reads.py` observes whatever code really runs. It is there to find
state before the first trace, and under the name that the user wrote: a global `model` gives `model.weight`, which pins
and saved plans refer to. It also keeps the rest of a trainer object, such as a second model, out of the step's state.
"""

import collections
import enum
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardwise._torch import tracing
from shardwise._torch.autograd import has_users_hooks
from shardwise.errors import CaptureError
from shardwise.frontend.effects.mutations import Mutation, Mutations, holds_only_numbers
from shardwise.frontend.guards.bytecode import attributes_read, globals_in, keys_read
from shardwise.frontend.guards.kinds import (
    DIGESTED,
    MAX_ITEMS,
    PLAIN,
    TRANSPARENT_CLASSES,
    Digest,
    EagerOnly,
    Identity,
    TensorLike,
    digest,
    grad_dtype_of,
    is_nearby,
    is_users_class,
    join,
    referent_of,
    why_untraceable,
)
from shardwise.frontend.guards.namespaces import Attributes, Entries, Items, Namespace, TensorAttributes, slots_of
from shardwise.frontend.guards.opaque import is_opaque_id
from shardwise.frontend.guards.spans import AttributeSpan, WalkPosition
from shardwise.ir.roles import Role
from shardwise.quantised.parts import is_composite, payload_of, prepare_layer
from shardwise.source import is_user_file

Referrer = tuple[types.CodeType, str]  # Code, and the variable through which it refers to a value.

# Objects that usually outlast a call. The walk of the arguments leaves them to that of the persistent part.
_PERSISTENT = (torch.nn.Module, torch.optim.Optimizer, types.FunctionType, types.MethodType, functools.partial, type)


@dataclass
class Walk:
    """One walk, and all that it has found. A signature has one of the arguments, and one of its persistent part."""

    # Set for a walk of the arguments. Then modules, optimizers, functions and classes are listed here instead of being
    # walked, and the floats in the data become traced scalars.
    deferred: list[tuple[str, object]] | None = None
    mutations: Mutations = field(default_factory=Mutations)  # What earlier traces have seen the step change.
    unread: Container[str] = ()  # Attributes that keep changing and that no trace needs. They are not walked.
    home_package: str = ""  # That of the compiled function.

    # Each pairs a name with what a trace may assume about it.
    guards: list[tuple[str, Hashable]] = field(default_factory=list)
    tensors: dict[str, Any] = field(default_factory=dict)  # Each is a tensor or a `TensorLike`.
    roles: dict[str, Role] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # Maps a tied tensor's later names to its first.
    composites: list[torch.Tensor] = field(default_factory=list)  # Quantised tensors, whose parts are in `tensors`.
    unsupported: list[str] = field(default_factory=list)  # Why some of the tensors cannot be traced.
    modules: dict[str, torch.nn.Module] = field(default_factory=dict)
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)  # The values of the traced scalars.
    integers: dict[str, int] = field(default_factory=dict)  # The int arguments, which may become traced scalars too.

    # Traces refer to these two by index: walks with equal guards have corresponding items at the same places.
    namespaces: list[tuple[str, Namespace]] = field(default_factory=list)
    objects: list[object] = field(default_factory=list)
    dicts: list[dict[Any, Any]] = field(default_factory=list)  # The namespaces whose keys are data, not variables.
    volatile: list[tuple[object, Digest]] = field(default_factory=list)  # Containers that are guarded by a digest.
    # Classes, functions, Python modules and libraries' objects. Only a trace shows what it reads of them.
    unopened: list[tuple[str, object]] = field(default_factory=list)
    changing: list[tuple[str, Namespace, Any]] = field(default_factory=list)  # Entries left for `visit_changing`.
    growing: dict[int, str] = field(default_factory=dict)  # By id, the names of lists whose items are left out.
    visited: dict[int, str] = field(default_factory=dict)  # By id, the first name of each object and tensor.

    # For `unread.py`, which needs to know what came from which attribute.
    spans: list[AttributeSpan] = field(default_factory=list)  # Each comes before those inside it.
    owners: dict[int, tuple[object, str]] = field(default_factory=dict)  # By id: each object with spans, and its name.
    revisits: list[tuple[int, int]] = field(default_factory=list)  # An object's id, and the guard that found it again.

    _current_span: AttributeSpan | None = None
    _partly_visited: set[tuple[int, tuple[str, ...]]] = field(default_factory=set)  # An id, and the attributes taken.
    _skipped_items: dict[int, list[tuple[str, object]]] = field(default_factory=dict)  # By the id of their dict.

    def visit(self, name: str, value: Any, role: Role = Role.DATA, referrer: Referrer | None = None) -> None:
        """Add a value and all that it leads to. Tensors get `role`, unless a module on the way gives them another.

        With a `referrer`, only those attributes of an object that the code uses are followed, where that can be told.
        """
        kind: Any = type(value)
        if kind is types.ModuleType and (referrer is None or self.deferred is not None):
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
            if kind is not tuple:
                self.unopened.append((name, kind))
            for index, item in enumerate(value):
                self.visit(join(name, index), item, role)
        elif is_opaque_id(id(value)):
            self.guards.append((name, Identity(value)))
            self.objects.append(value)
        elif self.deferred is not None and isinstance(value, _PERSISTENT):
            self.deferred.append((name, value))
        elif id(value) in self.visited:
            self._revisit(name, value, self.visited[id(value)])
            for item_name, item in self._skipped_items.pop(id(value), ()):  # Code may read them by this other way.
                self.visit(item_name, item, role)
        elif kind is weakref.ref and isinstance(value(), torch.Tensor):
            self.guards.append((name, kind))
            self.add_tensor(f"{name}()", value(), role)
        elif referrer is None or not self._visit_used_attributes(name, value, role, referrer):
            self.visited[id(value)] = name
            self.objects.append(value)
            self._visit_object(name, value, role)

    def visit_argument(self, name: str, value: object, referrer: Referrer) -> None:
        """Like `visit`, but skip the data that the function's code cannot read, such as a batch's file names."""
        keys = keys_read(*referrer)
        if keys == () and _is_only_data(value):
            return
        if keys is None or type(value) is not dict or id(value) in self.visited or is_opaque_id(id(value)):
            self.visit(name, value, referrer=referrer)
            return
        self.visited[id(value)] = name
        self.objects.append(value)
        self.guards.append((name, dict))
        self.namespaces.append((name, value))
        self.dicts.append(value)
        for key, item in list(value.items()):
            if key not in keys and _is_only_data(item):
                self._skipped_items.setdefault(id(value), []).append((join(name, key), item))
            elif not (self.mutations and self._postpone_if_changing(name, value, key, item)):
                self.visit(join(name, key), item)

    def visit_changing(self, name: str, value: object) -> None:
        """Add an entry whose numbers change at every call. All of them become traced scalars, the ints too."""
        outer_integers, outer_mutations = self.integers, self.mutations
        first = len(self.guards)
        self.integers = {}
        # Nothing inside the entry may be postponed once more.
        self.mutations = Mutations({key: kind for key, kind in outer_mutations.items() if kind is Mutation.GROWS})
        self.visit(name, value)
        self.guards[first:] = [(own, int if own in self.integers else guard) for own, guard in self.guards[first:]]
        self.numbers |= self.integers
        self.integers, self.mutations = outer_integers, outer_mutations

    def add_tensor(self, name: str, tensor: Any, role: Role) -> None:
        """Add a tensor or a `TensorLike`, with guards on its metadata, its hooks and the attributes set on it."""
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
        self.tensors[name] = tensor
        self.roles[name] = role
        is_tensor = isinstance(tensor, torch.Tensor)
        strides = tensor.stride() if is_tensor and not tensor.is_contiguous() else None
        is_leaf = getattr(tensor, "is_leaf", False) or not tensor.requires_grad
        self.guards.append((name, (tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, is_leaf, strides)))
        if is_tensor and (tensor.requires_grad or role is Role.PARAMETER):
            self._add_autograd_settings(name, tensor)
        if role is Role.PARAMETER or (is_tensor and vars(tensor) and TensorAttributes(tensor)):
            self.add_namespace(name, TensorAttributes(tensor), Role.BUFFER)

    def add_namespace(self, name: str, namespace: Namespace, role: Role, code: types.CodeType | None = None) -> None:
        """Add a namespace and visit its entries. If its keys are the variables of some `code`, pass that."""
        self.namespaces.append((name, namespace))
        for index, (key, item) in enumerate(list(namespace.items())):
            if isinstance(key, torch.Tensor):
                self.visit(join(name, f"key {index}"), key, role)
                key = index
            elif type(key) is not str and isinstance(item, torch.Tensor) and (label := self._stable_label(key, index)):
                self.guards.append((join(name, f"key {index}"), key))
                key = label
            if not (self.mutations and self._postpone_if_changing(name, namespace, key, item)):
                self.visit(join(name, key), item, role, None if code is None else (code, key))

    def _add_autograd_settings(self, name: str, tensor: torch.Tensor) -> None:
        grad_dtype = grad_dtype_of(tensor)
        if grad_dtype != tensor.dtype:
            self.guards.append((join(name, "grad_dtype"), grad_dtype))
        if has_users_hooks(tensor):
            for hooks in tracing.tensor_hooks(tensor):
                if hooks is not None:
                    self.visit(join(name, "hooks"), hooks, Role.BUFFER)

    def _add_composite(self, name: str, composite: torch.Tensor, role: Role) -> None:
        """Walk a quantised tensor like any object that holds tensors. In a trace it is itself, around fake parts."""
        self.visited[id(composite)] = name
        self.objects.append(composite)
        self.composites.append(composite)
        form = f"{type(composite).__name__} of {composite.dtype}{list(composite.shape)}"
        self.guards.append((name, f"a {form} that requires grad" if composite.requires_grad else f"a frozen {form}"))
        self.add_tensor(name, payload_of(composite), role)
        earlier_aliases = len(self.aliases)
        self.add_namespace(name, vars(composite), role)
        new_aliases = list(itertools.islice(reversed(self.aliases), len(self.aliases) - earlier_aliases))
        for alias in new_aliases:
            if self.aliases[alias] == name:  # The payload needs no second name, which plans would list too.
                del self.aliases[alias]
        self.visit(join(name, "__class__"), type(composite))

    def _stable_label(self, key: object, index: int) -> str | None:
        """Return a name for a dict's key if that prints differently in each process. Ranks compare tensors' names."""
        if type(key) is int and key in self.visited:
            return f"id({self.visited[key]})"
        if isinstance(key, frozenset):
            return str(sorted(map(repr, key)))
        if f" at {id(key):#x}" in str(key):
            return f"item {index}"
        return None

    def _revisit(self, name: str, value: object, guard: str) -> None:
        """Guard that `name` leads to an object that the walk has already seen."""
        self.revisits.append((id(value), len(self.guards)))
        self.guards.append((name, guard))

    def _add_attributes(self, name: str, owner: object, role: Role, skipped: Container[str] = ()) -> None:
        """Like `add_namespace` for the owner's `__dict__`, but also record a span for each attribute."""
        attributes = vars(owner)
        parent = self._current_span
        self.namespaces.append((name, attributes))
        self.owners[id(owner)] = owner, name
        for key, item in list(attributes.items()):
            if key in skipped or (self.mutations and self._postpone_if_changing(name, attributes, key, item)):
                continue
            start = self._position()
            span = AttributeSpan(name, join(name, key), (id(attributes), key), parent, start, start)
            self.spans.append(span)
            self._current_span = span
            if span.name in self.unread:
                self.guards.append((span.name, "not looked at"))
            else:
                self.visit(span.name, item, role)
            self._current_span = parent
            span.end = self._position()

    def _position(self) -> WalkPosition:
        state = len(self.modules) + len(self.optimizers)
        return WalkPosition(
            len(self.guards), len(self.namespaces), len(self.objects), len(self.tensors), len(self.unopened), state
        )

    def _postpone_if_changing(self, name: str, namespace: Namespace, key: object, item: object) -> bool:
        """Leave an entry for `visit_changing` if the step keeps changing its numbers. Return whether that is so."""
        if self.mutations.get(join(name, key)) is Mutation.CHANGES and holds_only_numbers(item):
            self.changing.append((join(name, key), namespace, key))
            return True
        return False

    def _only_grows(self, name: str, value: object) -> bool:
        """Whether the step is assumed only to append to this list or deque."""
        if type(value) is not list and type(value) is not collections.deque:
            return False
        if name in self.mutations:
            return self.mutations[name] is Mutation.GROWS
        # A trace could not repeat a change to these. So that is assumed from the start, until the step reads one.
        return type(value) is collections.deque or len(value) > MAX_ITEMS

    def _visit_object(self, name: str, value: Any, role: Role) -> None:
        """Look into an object that the walk meets for the first time."""
        kind: Any = type(value)
        self.guards.append((name, kind))
        if isinstance(value, torch.nn.Module):
            self._visit_module(name, value)
        elif isinstance(value, torch.optim.Optimizer):
            self.optimizers[name] = value  # Walked last, so that parameters get their names from modules.
        elif self._only_grows(name, value):
            self.growing[id(value)] = name
        elif isinstance(value, DIGESTED) or (isinstance(value, (list, dict)) and len(value) > MAX_ITEMS):
            summary = digest(value)
            self.volatile.append((value, summary))
            self.guards.append((name, summary))
            if type(summary.contents) is Identity:  # It was too long to look into.
                self.unopened.append((name, value))
        elif isinstance(value, (list, dict)):
            self._visit_list_or_dict(name, value, role)
        elif isinstance(value, types.FunctionType):
            self._visit_function(name, value)
        elif isinstance(value, types.MethodType):
            self.visit(name, value.__func__)
            code = getattr(value.__func__, "__code__", None)
            referrer = (code, code.co_varnames[0]) if code and code.co_argcount else None
            self.visit(name, value.__self__, role, referrer)
        elif kind is types.BuiltinMethodType and type(value.__self__) in (list, collections.deque):
            self.visit(name, (value.__name__, value.__self__), role)
        elif isinstance(value, functools.partial):
            self.visit(name, (value.func, value.args, value.keywords), role)
        elif isinstance(value, type):
            self._visit_class(name, value)
        elif isinstance(value, TRANSPARENT_CLASSES) or is_users_class(kind):
            self._visit_all_attributes(name, value, role)
        else:
            self.guards.append((name, Identity(value)))
            if kind is not types.ModuleType:
                self.unopened.append((name, value))
            if hasattr(value, "__dict__") and "__wrapped__" in vars(value):
                self.visit(name, value.__wrapped__, role)

    def _visit_list_or_dict(self, name: str, value: list[Any] | dict[Any, Any], role: Role) -> None:
        self.add_namespace(name, Items(value) if isinstance(value, list) else value, role)
        if type(value) not in (list, dict, collections.OrderedDict):
            self.unopened.append((name, type(value)))
        if isinstance(value, dict):
            self.dicts.append(value)
        if getattr(value, "__dict__", None):
            self.add_namespace(name, vars(value), role)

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
        roles = {
            tracing.MODULE_PARAMETERS: Role.PARAMETER,
            tracing.MODULE_BUFFERS: Role.BUFFER,
            tracing.MODULE_CHILDREN: Role.BUFFER,
        }
        for key, role in roles.items():
            self.add_namespace(name, attributes[key], role)
        self._add_attributes(name, module, Role.BUFFER, skipped={*roles, *tracing.MODULE_BOOKKEEPING})
        self.visit(join(name, "__class__"), type(module))

    def _visit_all_attributes(self, name: str, value: object, role: Role) -> None:
        """Walk an ordinary object. Numbers inside it are settings, and so constants; its tensors keep `role`."""
        earlier_numbers = len(self.numbers)
        earlier_integers = self.integers.copy()
        slots = slots_of(type(value))
        if hasattr(value, "__dict__"):
            self._add_attributes(name, value, role)
        elif not slots:
            self.guards.append((name, Identity(value)))
            self.unopened.append((name, value))
        if slots:
            self.add_namespace(name, Attributes(value, slots), role)
        while len(self.numbers) > earlier_numbers:  # Guard each float's value, instead of tracing it.
            self.guards.append(self.numbers.popitem())
        self.integers = earlier_integers
        self.visit(join(name, "__class__"), type(value))

    def _visit_used_attributes(self, name: str, value: object, role: Role, referrer: Referrer) -> bool:
        """Follow only what `referrer` uses of a nearby object or Python module. Return False if that cannot be done.

        The rest of a trainer object, for instance, changes between steps and may be large.
        """
        kind: Any = type(value)
        is_module = kind is types.ModuleType
        is_near = is_nearby(vars(value), self.home_package) if is_module else self._is_nearby_class(kind)
        if not is_near or isinstance(value, (*_PERSISTENT, dict, list)) or not hasattr(value, "__dict__"):
            return False
        names = attributes_read(*referrer, kind)
        if names is None:
            if not is_module:
                return False
            names = tuple(key for key in vars(value) if not key.startswith("__"))
        if (id(value), names) in self._partly_visited:
            self._revisit(name, value, "an object that was seen before")
            return True
        self._partly_visited.add((id(value), names))
        self.objects.append(value)
        self.guards.append((name, kind))
        first = len(self.unopened)
        self.add_namespace(name, Entries(vars(value), names), role)
        if is_module:  # The code that runs will name what it takes of a package's modules.
            submodules = {id(item) for item in vars(value).values() if type(item) is types.ModuleType}
            self.unopened[first:] = [found for found in self.unopened[first:] if id(found[1]) not in submodules]
        for base in kind.__mro__[:-1]:
            self.add_namespace(name, Attributes(base, names), role)
        return True

    def _visit_function(self, name: str, function: types.FunctionType) -> None:
        """Guard a function's code. Of a nearby one, also walk the closure, the defaults and the globals it names."""
        code = function.__code__
        self.guards.append((name, Identity(code)))
        self.unopened.append((name, function))
        is_near = is_user_file(code.co_filename) and is_nearby(function.__globals__, self.home_package)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            namespace = Attributes(cell, ["cell_contents"])
            for item in namespace.values():  # An empty cell has none.
                if is_near or isinstance(item, _PERSISTENT):  # A library's decorator matters only for what it wraps.
                    self.namespaces.append((variable, namespace))
                    self.objects.append(cell)
                    if not self._postpone_if_changing(variable, namespace, "cell_contents", item):
                        self.visit(variable, item, Role.DATA, (code, variable))
                elif type(item) in PLAIN or type(item) is float:
                    self.visit(variable, item)
        if is_near:
            self.add_namespace("", Entries(function.__globals__, globals_in(code)), Role.DATA, code)
            self.visit(join(name, "defaults"), (function.__defaults__, function.__kwdefaults__))

    def _visit_class(self, name: str, kind: type) -> None:
        """Guard a class's identity, and walk the methods and class attributes that nearby code has given it."""
        self.guards.append((name, Identity(kind)))
        self.unopened.append((name, kind))
        for base in kind.__mro__:
            if not self._is_nearby_class(base):
                continue
            names = [key for key in vars(base) if key == "__call__" or not key.startswith(("__", "_abc_"))]
            self.add_namespace(base.__name__, Attributes(base, names), Role.DATA)
            for item in vars(base).values():
                if isinstance(item, property):
                    self.visit(base.__name__, item.fget)
                elif isinstance(item, (staticmethod, classmethod)):
                    self.visit(base.__name__, item.__func__)

    def _is_nearby_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return is_users_class(kind) and (module is None or is_nearby(vars(module), self.home_package))


def _is_only_data(value: object) -> bool:
    """Whether a value leads to no tensor, module, optimizer or function."""
    if isinstance(value, (torch.Tensor, TensorLike, *_PERSISTENT)):
        return False
    deferred: list[tuple[str, object]] = []
    walk = Walk(deferred=deferred)
    walk.visit("", value)
    return not walk.tensors and all(isinstance(found, type) for _, found in deferred)

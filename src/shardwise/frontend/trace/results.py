"""Tree specs: how to rebuild, after every run, the nested objects that a traced function returned or stored.

A graph gives a flat list of tensors. A tree spec says where each of them goes, as a pytree's spec does, and it also
covers traced scalars and instances of any class. `Rebuilder` makes one from an object. Calling it, as
`build(tensors, numbers)`, makes a new object of the same structure. Packages store these trees as JSON.
"""

import gc
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator, MappingView, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, Protocol

import torch

from shardwise._torch.symbols import SYMBOLIC
from shardwise._torch.tracing import is_traced
from shardwise.frontend.effects.mutations import AppendOnlyProxy
from shardwise.frontend.guards.namespaces import attributes_of
from shardwise.frontend.scalars.traced import TracedScalar, plain_key
from shardwise.ir.recorder import Untraceable
from shardwise.quantised.parts import is_composite, parts_of
from shardwise.trees import maker_of

# These are made afresh even if they hold no tensor, since the caller may change them.
_MUTABLE = (list, dict, set, OrderedDict, defaultdict)
# What these hold is not in their attributes, so they cannot be rebuilt around other tensors.
_OPAQUE = (slice, FunctionType, MethodType, BuiltinMethodType, partial, MappingView, MappingProxyType, deque)
_LONGEST_LIST_SEARCHED = 4096  # Of a longer list, `holds_traced` looks only at the first and the last item.


class Build(Protocol):
    """A node of a tree spec: one of the classes below, or a plain function for the parts of a deferred callback.

    `tensors` are the graph's outputs, followed by the optimizer state that was made for this run, in reverse order so
    that negative indices reach it. `numbers` are the results of the scalar program.

    A node calls its children as `child.__call__(...)`, because Python is faster at calling a method than an instance.
    """

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any], /) -> Any: ...


@dataclass(eq=False, slots=True)
class Constant:
    """An object that is the same after every run."""

    value: Any

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        return self.value


@dataclass(eq=False, slots=True)
class TensorLeaf:
    """One of the run's tensors."""

    index: int

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        return tensors[self.index]


@dataclass(eq=False, slots=True)
class ScalarLeaf:
    """One of the run's Python numbers. `register` is its index among the results of the scalar program."""

    register: int

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        return numbers[self.register]


@dataclass(eq=False, slots=True)
class NewCounter:
    """A new `step` tensor for an optimizer, which holds one of the run's numbers."""

    register: int
    dtype: torch.dtype
    device: torch.device

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(numbers[self.register], dtype=self.dtype, device=self.device)


@dataclass(eq=False, slots=True)
class Collection:
    """A list, tuple, set or frozenset, or a subclass of one, such as a named tuple."""

    kind: type
    items: list[Build]
    _make: Callable[[list[Any]], Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._make = maker_of(self.kind)

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        made = []
        for item in self.items:  # Before Python 3.12, a comprehension would cost a further call.
            made.append(item.__call__(tensors, numbers))
        return self._make(made)


@dataclass(eq=False, slots=True)
class Instance:
    """Any other object: its attributes, and its entries if it is a dict.

    Classes such as ModelOutput override `__init__` and `__setitem__`, so the parts are put in place without those.
    """

    kind: Any
    entries: list[tuple[Any, Build]]
    attributes: list[tuple[str, Build]]
    default_factory: Callable[[], Any] | None = None  # For a defaultdict.
    _set_item: Any = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._set_item = OrderedDict.__setitem__ if issubclass(self.kind, OrderedDict) else dict.__setitem__

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        made = self.kind.__new__(self.kind)
        if self.default_factory is not None:
            made.default_factory = self.default_factory
        set_item = self._set_item
        for key, item in self.entries:
            set_item(made, key, item.__call__(tensors, numbers))
        for name, item in self.attributes:
            object.__setattr__(made, name, item.__call__(tensors, numbers))
        return made


@dataclass(eq=False, slots=True)
class WeakReference:
    """A weak reference to a tensor."""

    target: Build

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        return weakref.ref(self.target.__call__(tensors, numbers))


@dataclass(eq=False, slots=True)
class TensorSubclass:
    """A tensor that wraps others, such as a quantised weight. The fields are `__tensor_unflatten__`'s arguments."""

    kind: Any
    inner_tensors: Build
    context: Build
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        inner_tensors = self.inner_tensors.__call__(tensors, numbers)
        context = self.context.__call__(tensors, numbers)
        return self.kind.__tensor_unflatten__(inner_tensors, context, self.shape, self.strides)


class Rebuilder:
    """Makes the tree spec of a nested object.

    Args:
        output_index: Makes a tensor an output of the graph, and returns its index.
        lasting: The ids of objects that outlive the call, such as modules. They are never copied.
        as_traced_scalar: Turns a symbolic size into a traced scalar.
    """

    def __init__(
        self,
        output_index: Callable[[torch.Tensor], int],
        lasting: Container[int],
        as_traced_scalar: Callable[[Any], Any] = lambda number: number,
    ) -> None:
        self._output_index = output_index
        self._lasting = lasting
        self._as_traced_scalar = as_traced_scalar
        self._open: set[int] = set()  # The ids of the containers that are being walked, so that a cycle ends.
        self._traced_leaves = 0  # How many leaves that differ between runs have been found so far.

    def build_for(self, value: Any) -> Build:
        """Return the tree spec of `value`. A part that holds nothing traced is shared between runs, if it can be."""
        if type(value) is AppendOnlyProxy:
            value = value.copy()  # This counts as a read of the list, so the next trace gets the real one.
        if type(value) in SYMBOLIC:
            self._traced_leaves += 1
            value = self._as_traced_scalar(value)
        if type(value) is TracedScalar:
            self._traced_leaves += 1
            return ScalarLeaf(value.index)
        if is_composite(value):
            return self._build_subclass(value)
        if isinstance(value, torch.Tensor):
            self._traced_leaves += 1
            return TensorLeaf(self._output_index(value))
        if id(value) not in self._lasting and id(value) not in self._open:
            self._open.add(id(value))
            before = self._traced_leaves
            build = self._build_container(value)
            self._open.remove(id(value))
            if build is not None and (self._traced_leaves > before or type(value) in _MUTABLE):
                return build
        return Constant(value)

    def _build_subclass(self, tensor: Any) -> Build:
        if id(tensor) in self._lasting:
            return Constant(tensor)
        if tensor.requires_grad or not hasattr(tensor, "__tensor_flatten__"):
            raise Untraceable(f"it returns or stores a {type(tensor).__name__} that a graph cannot rebuild.")
        names, context = tensor.__tensor_flatten__()
        inner_tensors = self.build_for({name: getattr(tensor, name) for name in names})
        shape, strides = tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))
        return TensorSubclass(type(tensor), inner_tensors, self.build_for(context), shape, strides)

    def _build_container(self, value: object) -> Build | None:
        """Return the node that copies `value`, or None for an object that cannot be copied."""
        kind = type(value)
        if isinstance(value, (list, tuple, set, frozenset)):
            return Collection(kind, [self.build_for(item) for item in value])
        if isinstance(value, _OPAQUE) or (isinstance(value, Iterator) and not hasattr(value, "__dict__")):
            if holds_traced(value, lambda held: held in self._lasting or held in self._open):
                raise Untraceable(
                    f"it returns or stores a {kind.__name__} that holds a traced tensor. Return the tensor itself, or "
                    "a list, tuple or dict."
                )
            return None
        if isinstance(value, (type, ModuleType)):
            return None
        if type(value) is weakref.ref and isinstance(target := value(), torch.Tensor):
            return WeakReference(self.build_for(target))
        entries = []
        if isinstance(value, dict):
            entries = [(plain_key(key), self.build_for(item)) for key, item in value.items()]
        attributes = [(name, self.build_for(object.__getattribute__(value, name))) for name in attributes_of(value)]
        return Instance(kind, entries, attributes, value.default_factory if isinstance(value, defaultdict) else None)


def holds_traced(value: object, is_skipped: Callable[[int], bool] = lambda _: False, depth: int = 4) -> bool:
    """Whether an object is a fake tensor or a traced scalar, or reaches one through at most `depth` references.

    `is_skipped` takes an object's id, and says whether to leave that object out of the search.
    """
    if is_composite(value):
        return any(map(is_traced, parts_of(value).values()))
    if type(value) in (TracedScalar, *SYMBOLIC):
        return True
    if isinstance(value, torch.Tensor):
        return is_traced(value)
    if depth == 0 or isinstance(value, (type, ModuleType)):
        return False
    if type(value) in (list, deque) and len(value) > _LONGEST_LIST_SEARCHED:  # type: ignore[arg-type]
        value = [value[0], value[-1]]  # type: ignore[index]
    held = (value.__closure__ or ()) if isinstance(value, FunctionType) else gc.get_referents(value)
    return any(holds_traced(item, is_skipped, depth - 1) for item in held if not is_skipped(id(item)))


def flatten_tensors(
    value: object, lasting: Container[int]
) -> tuple[list[torch.Tensor], Callable[[Sequence[Any]], Any]]:
    """Return the tensors in a nested object, and a function that makes a copy of the object around other tensors.

    Objects whose ids are in `lasting` are neither searched nor copied.
    """
    tensors: list[torch.Tensor] = []

    def add_tensor(tensor: torch.Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    build = Rebuilder(add_tensor, lasting).build_for(value)
    return tensors, lambda others: build(others, ())

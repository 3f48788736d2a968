"""Rebuilding, at every call, the nested objects that a traced function returned or stored."""

import gc
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator, MappingView, Sequence
from functools import partial
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch

from shardwise._torch.symbols import SYMBOLIC
from shardwise._torch.tracing import is_traced
from shardwise.frontend.effects.mutations import Appending
from shardwise.frontend.guards.namespaces import attributes_of
from shardwise.frontend.scalars.traced import TracedScalar, plain_key
from shardwise.ir.recorder import Untraceable
from shardwise.quantised.parts import is_composite, parts_of
from shardwise.trees import maker_of

# Makes an object from a run's tensors and its live numbers. The tensors are the graph's outputs, followed by the
# optimizer state made for this run, last first.
Build = Callable[[Sequence[Any], Sequence[Any]], Any]

_MUTABLE = (list, dict, set, OrderedDict, defaultdict)  # Made afresh even with no tensor: the caller may change them.
# What these hold is not in their attributes, so they cannot be rebuilt around other tensors.
_OPAQUE = (slice, FunctionType, MethodType, BuiltinMethodType, partial, MappingView, MappingProxyType, deque)
_LONG = 4096  # Of a longer list, only the ends are looked at.


class Rebuilder:
    """`output_index` makes a traced tensor a graph output. Objects whose ids are in `lasting` are never copied.

    `live` gives a symbolic size as a live number.
    """

    def __init__(
        self,
        output_index: Callable[[torch.Tensor], int],
        lasting: Container[int],
        live: Callable[[Any], Any] = lambda number: number,
    ) -> None:
        self._output_index, self._live = output_index, live
        self._lasting = lasting
        self._open: set[int] = set()
        self._traced_leaves = 0

    def build_for(self, value: Any) -> Build:
        if type(value) is Appending:
            value = value.copy()  # That is a read, so the next trace has the list itself.
        if type(value) in SYMBOLIC:
            self._traced_leaves += 1
            value = self._live(value)
        if type(value) is TracedScalar:
            self._traced_leaves += 1
            register = value.index
            return lambda outputs, numbers: numbers[register]
        if is_composite(value):
            return self._build_composite(value)
        if isinstance(value, torch.Tensor):
            self._traced_leaves += 1
            index = self._output_index(value)
            return lambda outputs, numbers: outputs[index]
        if id(value) not in self._lasting and id(value) not in self._open:
            self._open.add(id(value))
            before = self._traced_leaves
            build = self._build_container(value)
            self._open.remove(id(value))
            if build is not None and (self._traced_leaves > before or type(value) in _MUTABLE):
                return build
        return lambda outputs, numbers: value

    def _build_composite(self, composite: Any) -> Build:
        if id(composite) in self._lasting:
            return lambda outputs, numbers: composite
        if composite.requires_grad or not hasattr(composite, "__tensor_flatten__"):
            raise Untraceable(f"it returns or stores a {type(composite).__name__} that a graph cannot rebuild.")
        names, settings = composite.__tensor_flatten__()
        parts = self.build_for({name: getattr(composite, name) for name in names})
        build_settings, kind = self.build_for(settings), type(composite)
        shape, strides = tuple(map(int, composite.shape)), tuple(map(int, composite.stride()))
        return lambda *results: kind.__tensor_unflatten__(parts(*results), build_settings(*results), shape, strides)

    def _build_container(self, value: object) -> Build | None:
        kind: Any = type(value)
        if isinstance(value, (list, tuple, set, frozenset)):
            items = [self.build_for(item) for item in value]
            make = maker_of(kind)
            return lambda *results: make([item(*results) for item in items])
        if isinstance(value, _OPAQUE) or (isinstance(value, Iterator) and not hasattr(value, "__dict__")):
            if holds_traced(value, lambda held: held in self._lasting or held in self._open):
                raise Untraceable(
                    f"it returns or stores a {kind.__name__} that holds a traced tensor. Return the tensor itself, or "
                    "a list, tuple or dict."
                )
            return None
        if isinstance(value, (type, ModuleType)):
            return None
        if kind is weakref.ref and isinstance(target := value(), torch.Tensor):  # type: ignore[operator]
            tensor = self.build_for(target)
            return lambda *results: weakref.ref(tensor(*results))
        entries = (
            [(plain_key(key), self.build_for(item)) for key, item in value.items()] if isinstance(value, dict) else []
        )
        attributes = [(name, self.build_for(object.__getattribute__(value, name))) for name in attributes_of(value)]
        # Subclasses such as ModelOutput override __init__ and __setitem__, so the parts are put in place directly.
        set_item: Any = OrderedDict.__setitem__ if isinstance(value, OrderedDict) else dict.__setitem__
        factory = value.default_factory if isinstance(value, defaultdict) else None

        def build(*results: Any) -> Any:
            made = kind.__new__(kind)
            if factory is not None:
                made.default_factory = factory
            for key, item in entries:
                set_item(made, key, item(*results))
            for name, item in attributes:
                object.__setattr__(made, name, item(*results))
            return made

        return build


def holds_traced(value: object, is_skipped: Callable[[int], bool] = lambda _: False, depth: int = 4) -> bool:
    """Whether an object is, or refers to, a traced tensor or a live number. `is_skipped` takes ids."""
    if is_composite(value):
        return any(map(is_traced, parts_of(value).values()))
    if type(value) in (TracedScalar, *SYMBOLIC) or isinstance(value, torch.Tensor):
        return not isinstance(value, torch.Tensor) or is_traced(value)
    if not depth or isinstance(value, (type, ModuleType)):
        return False
    if type(value) in (list, deque) and len(value) > _LONG:  # type: ignore[arg-type]
        value = [value[0], value[-1]]  # type: ignore[index]
    held = (value.__closure__ or ()) if isinstance(value, FunctionType) else gc.get_referents(value)
    return any(holds_traced(item, is_skipped, depth - 1) for item in held if not is_skipped(id(item)))


def take_apart(value: object, lasting: Container[int]) -> tuple[list[torch.Tensor], Callable[[Sequence[Any]], Any]]:
    """The tensors in a nested object, and a function that makes a copy of the object around other ones."""
    tensors: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    build = Rebuilder(note, lasting).build_for(value)
    return tensors, lambda others: build(others, ())

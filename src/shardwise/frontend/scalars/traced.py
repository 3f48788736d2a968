"""Traced scalars: the objects that take the place of Python floats and ints while a step is traced.

Arithmetic on one is recorded in the trace's scalar program (`program.py`), and gives another. Where Python needs a
plain value, as for a branch or an index, the scalar is *fixed*: the trace then holds only for calls that give the same.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from shardwise._torch.symbols import SYMBOLIC
from shardwise._torch.tracing import outside_tracing
from shardwise.frontend.guards.bytecode import container_searched
from shardwise.frontend.scalars.program import (
    COMPARISONS,
    MATH,
    NUMBER_ERRORS,
    OPERATORS,
    ROUNDINGS,
    UNARY,
    Register,
    ScalarProgram,
    ScalarStep,
    parsed_size,
    read,
    same,
    size,
    size_name,
)
from shardwise.ir.layout.sizes import Size
from shardwise.ir.recorder import Untraceable
from shardwise.source import calling_frame
from shardwise.trees import leaves, map_leaves

UNUSUAL_NUMBER = "its arithmetic gives a complex number, or an int of over 64 bits. Compute that outside."

_MOST_SEARCHED = 256  # The longest dict or set for which `in` is recorded as comparisons.
# The NumPy ufuncs that can be recorded, by name.
_UFUNCS = {
    **{function.__name__: function for function in MATH},
    "absolute": operator.abs,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
}


class ScalarTracer(Protocol):
    """What traced scalars need of the trace that is running."""

    torch_call: Callable[[Any, Any, dict[str, Any]], Any]  # Calls a torch function that has some among its arguments.

    def decide(self, number: TracedScalar) -> Any:
        """Return a plain value for a data-dependent scalar."""

    def check(self, number: TracedScalar) -> None:
        """Raise now if a new data-dependent result is known to fail."""

    def text_of(self, value: Any, show: Callable[[Any], str]) -> str:
        """Return what `show`, such as `repr`, makes of a scalar."""


class TracedScalarFactory:
    """Makes the traced scalars of one trace, and records each in its scalar program. Equal steps share one scalar."""

    def __init__(self) -> None:
        self.scalar_program = ScalarProgram()
        self.all: list[TracedScalar] = []  # By the index of their step.
        self._by_key: dict[object, TracedScalar] = {}
        # These two are set only while the step is traced. The second turns one of torch's symbolic numbers into ours.
        self.tracer: ScalarTracer | None = None
        self.untraced: Callable[[Any], Any] | None = None

    @property
    def running_tracer(self) -> ScalarTracer:
        assert self.tracer is not None, "a traced number was used after its trace had ended"
        return self.tracer

    def input(self, name: str, value: float) -> TracedScalar:
        """Return the scalar for one of the signature's numbers, which has `value` in the traced call."""
        return self._add(name, ScalarStep(None, (name,)), value)

    def read(self, place: int, key: str, kind: type) -> TracedScalar:
        """Return the scalar for a number of type `kind` that is read from a tensor. See `program.read`."""
        return self._add(place, ScalarStep(read, (place, key)), kind(1))

    def apply(self, function: Callable[..., Any], *operands: Any) -> TracedScalar:
        """Record a function of traced scalars, symbolic sizes and constants, and return its result."""
        operands = tuple(map(self.from_symbolic_size, operands))
        if function is operator.pow and all(isinstance(x, int) for x in operands) and operands[1] < 0:
            operands = self._as_float(operands[0]), operands[1]  # So that the result's type is the same at every call.
        step = ScalarStep(function, tuple(Register(x.index) if type(x) is TracedScalar else x for x in operands))
        key = step, tuple(map(type, step.operands))  # With the types, since 1, 1.0 and Register(1) are all equal.
        values = [x.traced if type(x) is TracedScalar else x for x in operands]
        if not any(type(x) is TracedScalar and x.is_data_dependent for x in operands):
            result = function(*values)
            if type(result) is complex:
                raise Untraceable(UNUSUAL_NUMBER)
            return self._add(key, step, result)
        result_type = _type_of_result(function, values)
        number = self._add(key, step, result_type(1))
        if self.tracer is not None:
            self.tracer.check(number)
        return number

    def from_symbolic_size(self, number: Any) -> Any:
        """Convert a symbolic size, torch's or ours, to a traced scalar. Any other value is returned as it is."""
        if type(number) in SYMBOLIC and self.untraced is not None:
            number = self.untraced(number)
        if type(number) is not Size:
            return number
        inputs = {symbol.name: self.input(size_name(symbol.name), symbol.seen) for symbol in number.symbols}
        text = str(number)
        return self.apply(size, text, *(inputs[symbol.name] for symbol in parsed_size(text).symbols))

    def fix(self, number: TracedScalar) -> Any:
        """Return a scalar's plain value, and make the trace depend on it, by a guard or a decision."""
        if number.is_data_dependent:
            # A step of its own keeps the decisions in the order of the steps.
            return self.running_tracer.decide(self.apply(same, number))
        self.scalar_program.guards[number.index] = number.traced
        return number.traced

    def _as_float(self, number: Any) -> Any:
        return self.apply(float, number) if type(number) is TracedScalar else float(number)

    def _add(self, key: object, step: ScalarStep, value: object) -> TracedScalar:
        if key not in self._by_key:
            self._by_key[key] = TracedScalar(self, self.scalar_program.add(step, value), value)
            self.all.append(self._by_key[key])
        return self._by_key[key]


def _type_of_result(function: Callable[..., Any], examples: list[Any]) -> type:
    """Return the type of a function's result, from examples of its operands. They may lie outside its domain."""
    try:
        kind = type(function(*examples))
    except NUMBER_ERRORS:
        are_ints = float not in map(type, examples)
        return int if are_ints and function in (operator.floordiv, operator.mod) else float
    return float if kind is complex else kind


class TracedScalar:
    """Takes the place of a float or an int. It is not a subclass of either, whose value C code could read unnoticed.

    Its operators, such as `__add__`, are added at the end of this file.
    """

    def __init__(self, numbers: TracedScalarFactory, index: int, traced: object) -> None:
        self.numbers = numbers
        self.index = index  # That of its step in the scalar program.
        self.traced = traced  # Its value in the traced call. For a data-dependent scalar, this only shows the type.
        self.as_key = traced  # Its plain value as a dict's key.
        self.is_from_a_counter = False  # Whether it follows from a `StepCounter`, so that eager code has a tensor here.

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that isinstance(x, float) takes the branch that it takes in eager code.
        return type(self.traced)

    @property
    def is_data_dependent(self) -> bool:
        """Whether it is data-dependent: read from a tensor, or computed from a scalar that was."""
        return self.index in self.numbers.scalar_program.data_dependent

    def fixed(self) -> Any:
        """Return the plain value, on which the trace then depends."""
        return self.numbers.fix(self)

    def applied(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Record a function in this scalar's trace. A bool is fixed at once, since `is True` could not be seen."""
        result = self.numbers.apply(function, *operands)
        return result.fixed() if type(result.traced) is bool else result

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: object = (), kwargs: Any = None) -> Any:
        number = next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is TracedScalar)
        return number.numbers.running_tracer.torch_call(function, args, kwargs or {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        function = _UFUNCS.get(ufunc.__name__)
        if function and method == "__call__" and not options and all(isinstance(x, (int, float)) for x in operands):
            # A NumPy scalar among the operands becomes a Python number.
            return self.applied(function, *(x.item() if hasattr(type(x), "dtype") else x for x in operands))
        return getattr(ufunc, method)(*map(_plain, operands), **options)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(self.fixed(), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Give an attribute of the plain value, or a tensor's attribute where eager code would have a tensor."""
        if name.startswith("__"):
            raise AttributeError(name)
        if hasattr(type(self.traced), name):
            return getattr(self.fixed(), name)
        if self.is_from_a_counter and hasattr(torch.Tensor, name):
            options = {"dtype": torch.float32, "device": "cpu"}
            return getattr(self.numbers.running_tracer.torch_call(torch.tensor, (self,), options), name)
        raise AttributeError(name)

    def __hash__(self) -> int:
        """Fix the value, unless the caller is testing `step in milestones` on a small dict or set.

        That test is recorded as a comparison with each key, so it does not take a trace for each step.
        """
        keys = container_searched(calling_frame())
        if keys is None or len(keys) > _MOST_SEARCHED:
            self.as_key = self.fixed()
            return hash(self.as_key)
        return next((hash(key) for key in keys if self == key), id(self))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.traced), (self.fixed(),)

    def __repr__(self) -> str:
        return self._text(repr)

    def __format__(self, spec: str) -> str:
        return self._text(f"{{:{spec}}}".format)

    def _text(self, show: Callable[[Any], str]) -> str:
        if self.numbers.tracer is not None:
            return self.numbers.tracer.text_of(self, show)
        return "<a traced number>" if self.is_data_dependent else show(self.traced)


def _plain(value: object) -> object:
    return value.fixed() if type(value) is TracedScalar else value


def plain_key(key: object) -> Any:
    """Return a dict's key with a plain value for each traced scalar in it. Hashing the key has already fixed those."""
    return map_leaves(key, TracedScalar, lambda number: number.as_key)


class StepCounter(torch.Tensor):
    """Takes the place of an optimizer's `step` tensor. Arithmetic on it is arithmetic on a traced scalar."""

    number: TracedScalar
    device = torch.device("cpu")
    is_cpu = True

    @staticmethod
    def __new__(cls: Any, number: TracedScalar, like: torch.Tensor) -> StepCounter:
        with outside_tracing():
            counter: StepCounter = torch.empty((), dtype=like.dtype, device="cpu").as_subclass(cls)
        counter.number = number
        number.is_from_a_counter = True
        return counter

    def item(self) -> Any:
        return self.number

    def add_(self, amount: object) -> StepCounter:  # type: ignore[override]
        self.number = self.number.numbers.apply(operator.add, self.number, amount)
        self.number.is_from_a_counter = True
        return self

    __iadd__ = add_


def _define_recorded(name: str, function: Callable[..., Any], reflected: bool = False, fixes: bool = False) -> None:
    """Give `TracedScalar` and `StepCounter` a special method that records `function`. It may also fix the result."""

    def method(self: TracedScalar, *others: object) -> Any:
        if any(not isinstance(other, (int, float, TracedScalar, *SYMBOLIC)) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        result = self.numbers.apply(function, *operands)
        if any(type(x) is TracedScalar and x.is_from_a_counter for x in operands):
            result.is_from_a_counter = True
        return result.fixed() if fixes else result

    def counter_method(self: StepCounter, *others: object) -> Any:
        result = method(self.number, *others)
        return getattr(torch.Tensor, name)(self, *others) if result is NotImplemented else result

    setattr(TracedScalar, name, method)
    setattr(StepCounter, name, counter_method)


def _define_unrecorded(name: str) -> None:
    """Give `TracedScalar` a special method that fixes its operands, and works on their plain values."""

    def method(self: TracedScalar, *others: object) -> Any:
        if not hasattr(type(self.traced), name) or any(map(torch.is_tensor, others)):
            return NotImplemented
        return getattr(self.fixed(), name)(*map(_plain, others))

    setattr(TracedScalar, name, method)


def _define_operators() -> None:
    for name in ("and", "or", "xor", "lshift", "rshift", "rand", "ror", "rxor", "rlshift", "rrshift", "invert"):
        _define_unrecorded(f"__{name}__")
    for name in OPERATORS:
        _define_recorded(f"__{name}__", getattr(operator, name))
        _define_recorded(f"__r{name}__", getattr(operator, name), reflected=True)
    for name in UNARY:
        _define_recorded(f"__{name}__", getattr(operator, name))
    for rounding in ROUNDINGS:
        _define_recorded(f"__{rounding.__name__}__", rounding)
    # The results of these must be plain.
    for name in (*COMPARISONS, "index"):
        _define_recorded(f"__{name}__", getattr(operator, name), fixes=True)
    for kind in (bool, int, float):
        _define_recorded(f"__{kind.__name__}__", kind, fixes=True)


_define_operators()

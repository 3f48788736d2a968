"""Python numbers that stay live: while a step is traced, its arithmetic on them is recorded."""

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
    Step,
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

_MOST_SEARCHED = 256
_UFUNCS = {function.__name__: function for function in MATH} | {"absolute": operator.abs}
_UFUNCS |= {name: getattr(operator, own) for name, own in {"multiply": "mul", "divide": "truediv"}.items()}
_UFUNCS |= {"add": operator.add, "subtract": operator.sub, "power": operator.pow}


class ScalarTracer(Protocol):
    """What live numbers need of the trace that is running."""

    torch_call: Callable[[Any, Any, dict[str, Any]], Any]

    def decide(self, number: "TracedScalar") -> Any: ...
    def check(self, number: "TracedScalar") -> None: ...
    def text_of(self, value: Any, show: Callable[[Any], str]) -> str: ...


class Numbers:
    """The live numbers of one trace."""

    def __init__(self) -> None:
        self.arithmetic = ScalarProgram()
        self.all: list[TracedScalar] = []  # By index.
        self._known: dict[Any, TracedScalar] = {}
        self.tracer: ScalarTracer | None = None
        self.untraced: Callable[[Any], Any] | None = None  # While tracing: gives torch's symbolic numbers as ours.

    def input(self, name: str, value: float) -> "TracedScalar":
        return self._add(name, Step(None, (name,)), value)

    def read(self, place: int, key: str, kind: type) -> "TracedScalar":
        return self._add(place, Step(read, (place, key)), kind(1))

    def apply(self, function: Callable[..., Any], *operands: Any) -> "TracedScalar":
        operands = tuple(map(self.of_size, operands))
        if function is operator.pow and all(isinstance(x, int) for x in operands) and operands[1] < 0:
            operands = self._as_float(operands[0]), operands[1]  # So that the result's type is the same at every call.
        step = Step(function, tuple(Register(x.index) if type(x) is TracedScalar else x for x in operands))
        key, values = (
            (step, tuple(map(type, step.operands))),
            [x.traced if type(x) is TracedScalar else x for x in operands],
        )
        if not any(type(x) is TracedScalar and x.is_late for x in operands):
            if type(result := function(*values)) is complex:
                raise Untraceable(UNUSUAL_NUMBER)
            return self._add(key, step, result)
        number = self._add(key, step, _type_of_result(function, values)(1))
        if self.tracer is not None:
            self.tracer.check(number)
        return number

    def of_size(self, number: Any) -> Any:
        """A symbolic number as a live one. Any other stays as it is."""
        if type(number) in SYMBOLIC and self.untraced is not None:
            number = self.untraced(number)
        if type(number) is not Size:
            return number
        inputs = {symbol.name: self.input(size_name(symbol.name), symbol.seen) for symbol in number.symbols}
        return self.apply(size, str(number), *(inputs[symbol.name] for symbol in parsed_size(str(number)).symbols))

    def fix(self, number: "TracedScalar") -> Any:
        """The number's value, on which the trace now depends."""
        if not number.is_late:
            self.arithmetic.guards[number.index] = number.traced
            return number.traced
        assert self.tracer is not None, "a number of a trace has outlived it"
        return self.tracer.decide(self.apply(same, number))

    def _as_float(self, number: Any) -> Any:
        return self.apply(float, number) if type(number) is TracedScalar else float(number)

    def _add(self, key: object, step: Step, value: object) -> "TracedScalar":
        if key not in self._known:
            self._known[key] = TracedScalar(self, self.arithmetic.add(step, value), value)
            self.all.append(self._known[key])
        return self._known[key]


def _type_of_result(function: Callable[..., Any], values: list[Any]) -> type:
    are_ints = float not in map(type, values)
    try:
        kind = type(function(*values))
        return float if kind is complex else kind
    except NUMBER_ERRORS:
        return int if are_ints and function in (operator.floordiv, operator.mod) else float


class TracedScalar:
    """Stands in for a float or an int. It is not a subclass of either, whose value C code could read unnoticed.

    `traced` is its value in the traced call. That of a late one only shows its type.
    """

    def __init__(self, numbers: Numbers, index: int, traced: object) -> None:
        self.numbers, self.index, self.traced = numbers, index, traced
        self.as_key = traced
        self.is_from_a_counter = False  # If so, eager code has a tensor here.

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that isinstance(x, float) takes the branch that it takes in eager code.
        return type(self.traced)

    @property
    def is_late(self) -> bool:
        return self.index in self.numbers.arithmetic.late

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: object = (), kwargs: Any = None) -> Any:
        number = next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is TracedScalar)
        assert number.numbers.tracer is not None, "a number of a trace has outlived it"
        return number.numbers.tracer.torch_call(function, args, kwargs or {})

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        function = _UFUNCS.get(ufunc.__name__)
        if function and method == "__call__" and not options and all(isinstance(x, (int, float)) for x in operands):
            return self.applied(function, *(x.item() if hasattr(type(x), "dtype") else x for x in operands))
        return getattr(ufunc, method)(*(x.fixed() if type(x) is TracedScalar else x for x in operands), **options)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(self.fixed(), *args, **kwargs)

    def fixed(self) -> Any:
        return self.numbers.fix(self)

    def applied(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A bool is decided at once, since `is True` could not be seen."""
        result = self.numbers.apply(function, *operands)
        return result.fixed() if type(result.traced) is bool else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not hasattr(type(self.traced), name):
            if not (self.is_from_a_counter and hasattr(torch.Tensor, name)):
                raise AttributeError(name)
            assert self.numbers.tracer is not None, "a number of a trace has outlived it"
            options = {"dtype": torch.float32, "device": "cpu"}
            return getattr(self.numbers.tracer.torch_call(torch.tensor, (self,), options), name)
        return getattr(self.fixed(), name)

    def __hash__(self) -> int:
        """`step in milestones` is a few comparisons, not a trace for each step."""
        keys = container_searched(calling_frame())
        if keys is None or len(keys) > _MOST_SEARCHED:
            self.as_key = self.fixed()
            return hash(self.as_key)
        return next((hash(key) for key in keys if self == key), id(self))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.traced), (self.fixed(),)

    def __repr__(self) -> str:
        return self._text(repr)

    def __format__(self, spec: str) -> str:
        return self._text(f"{{:{spec}}}".format)

    def _text(self, show: Callable[[Any], str]) -> str:
        tracer = self.numbers.tracer
        return tracer.text_of(self, show) if tracer else "<a traced number>" if self.is_late else show(self.traced)


def plain_key(key: object) -> Any:
    """Being hashed has fixed any live number in it."""
    return map_leaves(key, TracedScalar, lambda number: number.as_key)


class Counter(torch.Tensor):
    """Stands in for an optimizer's `step` tensor. Arithmetic on it is arithmetic on a live number."""

    number: TracedScalar
    device, is_cpu = torch.device("cpu"), True

    @staticmethod
    def __new__(cls: Any, number: TracedScalar, like: torch.Tensor) -> "Counter":
        with outside_tracing():
            counter: Counter = torch.empty((), dtype=like.dtype, device="cpu").as_subclass(cls)
        counter.number, number.is_from_a_counter = number, True
        return counter

    def item(self) -> Any:
        return self.number

    def add_(self, amount: object) -> "Counter":  # type: ignore[override]
        self.number = self.number.numbers.apply(operator.add, self.number, amount)
        self.number.is_from_a_counter = True
        return self

    __iadd__ = add_


def _record(name: str, function: Callable[..., Any], reflected: bool = False, fixed: bool = False) -> None:
    def method(self: TracedScalar, *others: object) -> Any:
        if any(not isinstance(other, (int, float, TracedScalar, *SYMBOLIC)) for other in others):
            return NotImplemented
        result = self.numbers.apply(function, *((*others, self) if reflected else (self, *others)))
        result.is_from_a_counter |= any(type(x) is TracedScalar and x.is_from_a_counter for x in (self, *others))
        return result.fixed() if fixed else result

    def counter_method(self: Counter, *others: object) -> Any:
        result = method(self.number, *others)
        return getattr(torch.Tensor, name)(self, *others) if result is NotImplemented else result

    setattr(TracedScalar, name, method)
    setattr(Counter, name, counter_method)


def _specialise(name: str) -> None:
    """For an operator that is not recorded: the trace then depends on the number's value."""

    def method(self: TracedScalar, *others: Any) -> Any:
        if not hasattr(type(self.traced), name) or any(map(torch.is_tensor, others)):
            return NotImplemented
        return getattr(self.fixed(), name)(*(x.fixed() if type(x) is TracedScalar else x for x in others))

    setattr(TracedScalar, name, method)


for _name in ("and", "or", "xor", "lshift", "rshift", "rand", "ror", "rxor", "rlshift", "rrshift", "invert"):
    _specialise(f"__{_name}__")
for _name in OPERATORS:
    _record(f"__{_name}__", getattr(operator, _name))
    _record(f"__r{_name}__", getattr(operator, _name), reflected=True)
for _function in (*(getattr(operator, name) for name in UNARY), *ROUNDINGS):
    _record(f"__{_function.__name__}__", _function)
for _function in (*(getattr(operator, name) for name in COMPARISONS), operator.index, bool, int, float):
    _record(f"__{_function.__name__}__", _function, fixed=True)

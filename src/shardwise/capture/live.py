"""Python numbers that stay live: arithmetic on them is recorded, and done again on each call's values."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from shardwise._torch.symbols import SYMBOLIC
from shardwise._torch.tracing import outside_tracing
from shardwise.layout.size_text import parse_size
from shardwise.layout.sizes import Size
from shardwise.trees import leaves


def size_name(symbol: str) -> str:
    """The name of the input that holds a symbol's value."""
    return f"<{symbol}>"


def size(text: str, *values: int) -> Any:
    """A symbolic size, from the values of its symbols in their order."""
    parsed = _parsed(text)
    return parsed.at({symbol.name: value for symbol, value in zip(parsed.symbols, values, strict=True)})


_parsed = lru_cache(maxsize=4096)(parse_size)
_FUNCTIONS: dict[str, Any] = {"min": min, "size": size}  # All that a step can apply. `_record` adds the rest.


class _Step(NamedTuple):
    function: Callable[..., Any] | None  # None for an input, whose name is its one operand.
    operands: tuple[Any, ...]


class _Register(int):
    """The index of an earlier step, as opposed to a constant operand."""


class Arithmetic:
    """The recorded steps. Where the trace branched on a result, or needed its value, the result is a guard."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._guards: dict[int, Any] = {}
        self._known: dict[Any, Live] = {}
        # Set while tracing: makes a torch call with live arguments.
        self.torch_call: Callable[..., Any] | None = None
        self.untraced: Callable[[Any], Any] | None = None  # Likewise: gives torch's symbolic numbers as ours.

    def input(self, name: str, value: float) -> "Live":
        return self._add(name, _Step(None, (name,)), value)

    def apply(self, function: Callable[..., Any], *operands: Any) -> "Live":
        assert function.__name__ in _FUNCTIONS, "a package could not repeat this step"
        operands = tuple(map(self.of_size, operands))
        value = function(*(x.traced if type(x) in LIVE else x for x in operands))
        step = _Step(function, tuple(_Register(x.index) if type(x) in LIVE else x for x in operands))
        return self._add((step, tuple(map(type, step.operands))), step, value)

    def of_size(self, number: Any) -> Any:
        """A symbolic number as a live one. Any other stays as it is."""
        if type(number) in SYMBOLIC and self.untraced is not None:
            number = self.untraced(number)
        if type(number) is not Size:
            return number
        inputs = {symbol.name: self.input(size_name(symbol.name), symbol.seen) for symbol in number.symbols}
        return self.apply(size, str(number), *(inputs[symbol.name] for symbol in _parsed(str(number)).symbols))

    def fix(self, number: "Live") -> Any:
        """The number's value, on which the trace now depends."""
        self._guards[number.index] = number.traced
        return number.traced

    def evaluate(self, inputs: Mapping[str, float]) -> list[Any] | None:
        """Every step's result, or None if the trace does not hold for these inputs."""
        results: list[Any] = []
        for index, (function, operands) in enumerate(self._steps):
            if function is None:
                result = inputs[operands[0]]
            else:
                result = function(*[results[x] if type(x) is _Register else x for x in operands])
            if index in self._guards and not _same(result, self._guards[index]):
                return None
            results.append(result)
        return results

    def guarded_inputs(self) -> list[str]:
        """The inputs whose values the trace depends on."""
        needed = set(self._guards)
        for index in reversed(range(len(self._steps))):
            if index in needed:
                needed.update(x for x in self._steps[index].operands if type(x) is _Register)
        return [step.operands[0] for i, step in enumerate(self._steps) if step.function is None and i in needed]

    def to_data(self) -> dict[str, Any]:
        """For JSON. A function is its name, and an earlier step's result is a list of its index."""
        steps = [
            [function and function.__name__, *([x] if type(x) is _Register else x for x in operands)]
            for function, operands in self._steps
        ]
        return {"steps": steps, "guards": list(self._guards.items())}

    @staticmethod
    def from_data(data: dict[str, Any]) -> "Arithmetic":
        arithmetic = Arithmetic()
        for name, *operands in data["steps"]:
            registers = tuple(_Register(*x) if isinstance(x, list) else x for x in operands)
            arithmetic._steps.append(_Step(name and _FUNCTIONS[name], registers))
        arithmetic._guards.update(data["guards"])
        return arithmetic

    def _add(self, key: object, step: _Step, value: object) -> "Live":
        if key not in self._known:
            self._known[key] = Live(self, len(self._steps), value)
            self._steps.append(step)
        return self._known[key]


def _same(first: object, second: object) -> bool:
    return bool(first == second or (first != first and second != second))


class Live:
    """Stands in for a float or an int. It is not a subclass of either, whose value C code could read unnoticed."""

    def __init__(self, arithmetic: Arithmetic, index: int, traced: object) -> None:
        self.arithmetic, self.index, self.traced = arithmetic, index, traced

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that isinstance(x, float) takes the branch that it takes in eager code.
        return type(self.traced)

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: object = (), kwargs: object = None) -> Any:
        number = next(leaf for leaf in leaves((args, kwargs)) if type(leaf) in LIVE)
        return number.arithmetic.torch_call(function, args, kwargs or {})

    def fixed(self) -> Any:
        return self.arithmetic.fix(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(type(self.traced), name):
            raise AttributeError(name)
        return getattr(self.fixed(), name)

    def __repr__(self) -> str:
        return repr(self._shown())

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def _shown(self) -> object:
        """A float's text is for a log, but an int's may be part of a name."""
        return self.fixed() if type(self.traced) is int and self.arithmetic.torch_call else self.traced


LIVE = (Live,)


class Counter(torch.Tensor):
    """Stands in for an optimizer's `step` tensor. Arithmetic on it is arithmetic on a live number."""

    number: Live
    device, is_cpu = torch.device("cpu"), True

    @staticmethod
    def __new__(cls: Any, number: Live, like: torch.Tensor) -> "Counter":
        with outside_tracing():
            counter: Counter = torch.empty((), dtype=like.dtype, device="cpu").as_subclass(cls)
        counter.number = number
        return counter

    def item(self) -> Any:
        return self.number

    def add_(self, amount: object) -> "Counter":  # type: ignore[override]
        self.number = self.number.arithmetic.apply(operator.add, self.number, amount)
        return self

    __iadd__ = add_


def _record(name: str, function: Callable[..., Any], reflected: bool = False, fixed: bool = False) -> None:
    def method(self: Live, *others: object) -> Any:
        if any(not isinstance(other, (int, float, Live, *SYMBOLIC)) for other in others):
            return NotImplemented
        result = self.arithmetic.apply(function, *((*others, self) if reflected else (self, *others)))
        return result.fixed() if fixed else result

    def counter_method(self: Counter, *others: object) -> Any:
        result = method(self.number, *others)
        return getattr(torch.Tensor, name)(self, *others) if result is NotImplemented else result

    _FUNCTIONS[function.__name__] = function
    setattr(Live, name, method)
    if name != "__hash__":
        setattr(Counter, name, counter_method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _record(f"__{_name}__", getattr(operator, _name))
    _record(f"__r{_name}__", getattr(operator, _name), reflected=True)
for _name in ("neg", "pos", "abs"):
    _record(f"__{_name}__", getattr(operator, _name))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "index"):
    _record(f"__{_name}__", getattr(operator, _name), fixed=True)
for _function in (bool, int, float, hash, round, math.floor, math.ceil, math.trunc):
    _record(f"__{_function.__name__}__", _function, fixed=True)

"""A step's arithmetic on Python numbers, as recorded steps that are done again on each call's values.

A step is *late* if it follows from a number that was read from a tensor. Those are done once the graph has run.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from shardwise.frontend.scalars.branch_hints import Decision, Known, Path, WrongGuess
from shardwise.ir.layout.size_text import parse_size

UNKNOWN: Any = None  # The result of a late step, until the values that it needs are there.
NUMBER_ERRORS = (ArithmeticError, ValueError)


def size_name(symbol: str) -> str:
    """The name of the input that holds a symbol's value."""
    return f"<{symbol}>"


def size(text: str, *values: int) -> Any:
    """A symbolic size, from the values of its symbols in their order."""
    parsed = parsed_size(text)
    return parsed.at({symbol.name: value for symbol, value in zip(parsed.symbols, values, strict=True)})


def read(place: int, key: str) -> Any:
    """Marks a step that is a number of the graph's: its place among those, and its key."""
    raise NotImplementedError


def same(number: Any) -> Any:
    return number


def fits_in_a_graph(number: object) -> bool:
    """Python's ints never overflow, and a power of a negative float is complex. A graph's numbers do neither."""
    if type(number) is int:
        return -(2**63) <= number < 2**63
    return type(number) is not complex


parsed_size = lru_cache(maxsize=4096)(parse_size)
OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
UNARY, COMPARISONS = ("neg", "pos", "abs"), ("lt", "le", "gt", "ge", "eq", "ne")
ROUNDINGS = round, math.floor, math.ceil, math.trunc
MATH = [
    getattr(math, name)
    for name in (
        *("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "pow", "fabs", "copysign", "fmod", "hypot", "erf"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        *("erfc", "gamma", "lgamma", "degrees", "radians", "isnan", "isinf", "isfinite", "isclose"),
    )
]
# All that a step can apply, by the names that packages store.
_FUNCTIONS: dict[str, Any] = {f"math.{function.__name__}": function for function in MATH}
_FUNCTIONS |= {name: getattr(operator, name) for name in (*OPERATORS, *UNARY, *COMPARISONS, "index")}
_FUNCTIONS |= {f.__name__: f for f in (size, read, same, min, max, bool, int, float, hash, *ROUNDINGS)}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}


class Step(NamedTuple):
    function: Callable[..., Any] | None  # None for an input, whose name is its one operand.
    operands: tuple[Any, ...]

    @property
    def registers(self) -> list[int]:
        return [x for x in self.operands if type(x) is Register]

    def on(self, results: Sequence[Any] | Mapping[int, Any]) -> Any:
        assert self.function is not None
        operands = [results[x] if type(x) is Register else x for x in self.operands]
        return UNKNOWN if UNKNOWN in operands else self.function(*operands)


class Register(int):
    """The index of an earlier step, as opposed to a constant operand."""


class ScalarProgram:
    """Where the trace branched on a result, or needed its value, that is a guard or, if it is late, a decision."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.guards: dict[int, Any] = {}
        self.decisions: dict[int, Decision] = {}  # In the order in which they were made, which is that of the steps.
        self.late: dict[int, Any] = {}  # With a number of the type of its result.
        self.indices: set[str] = set()  # The inputs that a tensor's index or slice is made from.

    @property
    def path(self) -> Path:
        return tuple(self.decisions.values())

    def add(self, step: Step, example: object = None) -> int:
        assert step.function is None or step.function in _NAMES, "a package could not repeat this step"
        if step.function is read or not self.late.keys().isdisjoint(step.registers):
            self.late[len(self.steps)] = example
        self.steps.append(step)
        return len(self.steps) - 1

    def evaluate(self, inputs: Mapping[str, float]) -> list[Any] | None:
        """Every step's result, or None if the trace does not hold for these inputs."""
        results: list[Any] = []
        for index, (function, operands) in enumerate(self.steps):
            if function is None:
                result = inputs[operands[0]]
            elif index in self.late:
                result = UNKNOWN
            else:
                try:
                    result = function(*[results[x] if type(x) is Register else x for x in operands])
                except NUMBER_ERRORS:  # A new trace shows what the step makes of that.
                    return None
            if type(result) is complex:
                return None
            if index in self.guards and not _is_same(result, self.guards[index]):
                return None
            results.append(result)
        return results

    def outcomes(self, results: list[Any], known: Known) -> list[Any] | None:
        """Each decision's, as far as the known values give it; or None if they show that the path is another."""
        results = results.copy()
        holds = self._first_wrong(results, lambda _, key: known.get(key, UNKNOWN)) is None
        return [results[index] for index in self.decisions] if holds else None

    def settle(self, results: list[Any], values: Sequence[Any], known: Known) -> None:
        """Fill in the late results from a run's `values`, some of which may be unknown; or raise `WrongGuess`.

        Two programs may round a value to different sides of a branch. Then the one that ran first decides.
        """
        if self._first_wrong(results, lambda place, _: values[place]) is None:
            return
        known = {key: values[place] for place, key in self._reads() if values[place] is not UNKNOWN} | dict(known)
        wrong = self._first_wrong(results, lambda _, key: known.get(key, UNKNOWN))
        if wrong is not None:
            lines = (line for index, (line, _) in self.decisions.items() if index >= wrong)
            raise WrongGuess(known, next(lines, ""))

    def note_index(self, register: int) -> None:
        steps = map(self.steps.__getitem__, self.needed_for([register]))
        self.indices.update(step.operands[0] for step in steps if step.function is None)

    def guarded_inputs(self) -> list[str]:
        """The inputs whose values the trace depends on."""
        steps = map(self.steps.__getitem__, self.needed_for(list(self.guards)))
        return [step.operands[0] for step in steps if step.function is None]

    @cached_property
    def deciding(self) -> list[int]:
        """The results that are there before a run, and take part in its decisions. Ranks must have the same."""
        late = (self.steps[index] for index in self.needed_for(list(self.decisions)) if index in self.late)
        return [index for step in late for index in step.registers if index not in self.late]

    def needed_for(self, indices: list[int]) -> list[int]:
        needed = set(indices)
        for index in (waiting := list(indices)):
            waiting += (new := set(self.steps[index].registers) - needed)
            needed |= new
        return sorted(needed)

    def to_data(self) -> dict[str, Any]:
        """For JSON. A function is its name, and an earlier step's result is a list of its index."""
        steps = [
            [function and _NAMES[function], *([x] if type(x) is Register else x for x in operands)]
            for function, operands in self.steps
        ]
        data = {"steps": steps, "guards": list(self.guards.items())}
        return data | ({"decisions": list(self.decisions.items())} if self.decisions else {})

    @staticmethod
    def from_data(data: dict[str, Any]) -> "ScalarProgram":
        arithmetic = ScalarProgram()
        for name, *operands in data["steps"]:
            registers = tuple(Register(*x) if isinstance(x, list) else x for x in operands)
            arithmetic.add(Step(name and _FUNCTIONS[name], registers))
        arithmetic.guards.update(data["guards"])
        arithmetic.decisions.update({index: Decision(*decision) for index, decision in data.get("decisions", ())})
        return arithmetic

    def _reads(self) -> Iterator[tuple[int, str]]:
        return (step.operands for step in map(self.steps.__getitem__, self.late) if step.function is read)

    def _first_wrong(self, results: list[Any], value_of: Callable[[int, str], Any]) -> int | None:
        """The index of a step that fails, or goes against its decision."""
        for index in self.late:
            step = self.steps[index]
            try:
                results[index] = result = value_of(*step.operands) if step.function is read else step.on(results)
            except NUMBER_ERRORS:
                return index
            if not fits_in_a_graph(result):
                return index
            if index in self.decisions and result is not UNKNOWN and result != self.decisions[index].outcome:
                return index
        return None


def _is_same(first: object, second: object) -> bool:
    return bool(first == second or (first != first and second != second))

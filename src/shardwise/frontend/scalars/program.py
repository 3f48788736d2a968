"""The scalar program: a trace's arithmetic on Python numbers, recorded so that it can be repeated for each call.

The program is a list of steps, and a step's index is the register that holds its result. Most steps are evaluated
before the graph runs. The data-dependent ones, which follow from a number that was read from a tensor, are evaluated
after it.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from shardwise.frontend.scalars.branch_hints import BranchDecision, KnownValues, Path, WrongGuess
from shardwise.ir.layout.size_text import parse_size

UNKNOWN: Any = None  # The result of a data-dependent step, until the values that it needs are there.
NUMBER_ERRORS = (ArithmeticError, ValueError)  # What Python's arithmetic and `math` raise for bad values.

parsed_size = lru_cache(maxsize=4096)(parse_size)


def size_name(symbol: str) -> str:
    """Return the name of the program's input that holds a symbol's value."""
    return f"<{symbol}>"


def fits_in_a_graph(number: object) -> bool:
    """Whether a tensor could hold this result. Python's ints never overflow, and its powers may be complex."""
    if type(number) is int:
        return -(2**63) <= number < 2**63
    return type(number) is not complex


# Three functions of our own that a step can apply. Packages store their names.


def size(text: str, *values: int) -> Any:
    """Evaluate the symbolic size that `text` spells, from the values of its symbols in their order."""
    parsed = parsed_size(text)
    return parsed.at({symbol.name: value for symbol, value in zip(parsed.symbols, values, strict=True)})


def read(place: int, key: str) -> Any:
    """Marks a step whose result is read from a tensor. It is never called.

    `place` is the number's index among those that a run of the graph gives, and `key` is its key in `KnownValues`.
    """
    raise NotImplementedError


def same(number: Any) -> Any:
    return number


OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
UNARY = ("neg", "pos", "abs")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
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
_FUNCTIONS: dict[str, Any] = {
    **{f"math.{function.__name__}": function for function in MATH},
    **{name: getattr(operator, name) for name in (*OPERATORS, *UNARY, *COMPARISONS, "index")},
    **{f.__name__: f for f in (size, read, same, min, max, bool, int, float, hash, *ROUNDINGS)},
}
_NAMES = {function: name for name, function in _FUNCTIONS.items()}


class Register(int):
    """An operand that is the index of an earlier step, and not a constant."""


class ScalarStep(NamedTuple):
    """One operation of a scalar program."""

    function: Callable[..., Any] | None  # None for an input, whose name is its one operand.
    operands: tuple[Any, ...]

    @property
    def registers(self) -> list[int]:
        """The indices of the steps whose results it uses."""
        return [x for x in self.operands if type(x) is Register]

    def compute(self, results: Sequence[Any] | Mapping[int, Any]) -> Any:
        """Apply the function, given the earlier steps' results. If an operand is UNKNOWN, so is the result."""
        assert self.function is not None
        operands = [results[x] if type(x) is Register else x for x in self.operands]
        return UNKNOWN if UNKNOWN in operands else self.function(*operands)


class ScalarProgram:
    """The steps of one trace, and the results that the trace depends on.

    Where the trace branched on a result, or needed its plain value, it holds only for that value. That is a *guard*,
    which is checked before the graph runs. For a data-dependent result it is a *decision*, which is checked after.
    """

    def __init__(self) -> None:
        self.steps: list[ScalarStep] = []
        # The next three are keyed by the index of a step.
        self.guards: dict[int, Any] = {}
        self.decisions: dict[int, BranchDecision] = {}  # In the order in which they were made, and that of the steps.
        self.data_dependent: dict[int, Any] = {}  # The data-dependent steps, each with a number of its result's type.
        self.indices: set[str] = set()  # The inputs that a tensor's index or slice is made from.

    @property
    def path(self) -> Path:
        return tuple(self.decisions.values())

    def add(self, step: ScalarStep, example: object = None) -> int:
        """Append a step and return its index. `example` is a number of the type of its result."""
        assert step.function is None or step.function in _NAMES, "a package could not repeat this step"
        index = len(self.steps)
        if step.function is read or not self.data_dependent.keys().isdisjoint(step.registers):
            self.data_dependent[index] = example
        self.steps.append(step)
        return index

    def evaluate(self, inputs: Mapping[str, float]) -> list[Any] | None:
        """Return every step's result before a run, or None if the trace does not hold for these inputs."""
        results: list[Any] = []
        for index, (function, operands) in enumerate(self.steps):
            if function is None:
                result = inputs[operands[0]]
            elif index in self.data_dependent:
                result = UNKNOWN
            else:
                try:
                    result = function(*[results[x] if type(x) is Register else x for x in operands])
                except NUMBER_ERRORS:  # A new trace shows what the step makes of that.
                    return None
            if type(result) is complex:
                return None
            if index in self.guards and not _equal_or_both_nan(result, self.guards[index]):
                return None
            results.append(result)
        return results

    def outcomes(self, results: list[Any], known: KnownValues) -> list[Any] | None:
        """Return each decision's real outcome or UNKNOWN. Return None if the known values lead to another path."""
        results = results.copy()
        if self._first_wrong(results, lambda _, key: known.get(key, UNKNOWN)) is not None:
            return None
        return [results[index] for index in self.decisions]

    def verify_path(self, results: list[Any], values: Sequence[Any], known: KnownValues) -> None:
        """Fill in the data-dependent results from a run's `values`, and raise `WrongGuess` if they go against the path.

        Some of the values may be UNKNOWN. Two programs may round a value to different sides of a branch. Then the one
        that ran first decides, through `known`, so that the call cannot go back and forth between them.
        """
        if self._first_wrong(results, lambda place, _: values[place]) is None:
            return
        of_this_run = {key: values[place] for place, key in self._reads() if values[place] is not UNKNOWN}
        known = of_this_run | dict(known)
        wrong = self._first_wrong(results, lambda _, key: known.get(key, UNKNOWN))
        if wrong is not None:
            lines = (decision.line for index, decision in self.decisions.items() if index >= wrong)
            raise WrongGuess(known, next(lines, ""))

    def note_index(self, register: int) -> None:
        """Record that a tensor was indexed or sliced with this step's result."""
        self.indices.update(self._inputs_of([register]))

    def guarded_inputs(self) -> list[str]:
        """Return the inputs whose values the trace depends on."""
        return self._inputs_of(list(self.guards))

    @cached_property
    def decision_inputs(self) -> list[int]:
        """The steps whose results are there before a run, and take part in its decisions. Ranks must agree on them."""
        needed = [self.steps[index] for index in self.needed_for(list(self.decisions)) if index in self.data_dependent]
        return [index for step in needed for index in step.registers if index not in self.data_dependent]

    def needed_for(self, indices: list[int]) -> list[int]:
        """Return these steps and all that they are computed from, in order."""
        needed = set(indices)
        waiting = list(indices)
        while waiting:
            new = set(self.steps[waiting.pop()].registers) - needed
            needed |= new
            waiting += new
        return sorted(needed)

    def to_data(self) -> dict[str, Any]:
        """Return the program as data for JSON. A function becomes its name, and a register a list of its index."""
        steps = []
        for function, operands in self.steps:
            name = None if function is None else _NAMES[function]
            steps.append([name, *([x] if type(x) is Register else x for x in operands)])
        data: dict[str, Any] = {"steps": steps, "guards": list(self.guards.items())}
        if self.decisions:
            data["decisions"] = list(self.decisions.items())
        return data

    @staticmethod
    def from_data(data: dict[str, Any]) -> "ScalarProgram":
        """The inverse of `to_data`."""
        program = ScalarProgram()
        for name, *stored in data["steps"]:
            function = None if name is None else _FUNCTIONS[name]
            operands = tuple(Register(*x) if isinstance(x, list) else x for x in stored)
            program.add(ScalarStep(function, operands))
        program.guards.update(data["guards"])
        for index, decision in data.get("decisions", ()):
            program.decisions[index] = BranchDecision(*decision)
        return program

    def _inputs_of(self, indices: list[int]) -> list[str]:
        """Return the names of the inputs that these steps are computed from."""
        steps = [self.steps[index] for index in self.needed_for(indices)]
        return [step.operands[0] for step in steps if step.function is None]

    def _reads(self) -> Iterator[tuple[int, str]]:
        """Yield the place and the key of each number that is read from a tensor."""
        for index in self.data_dependent:
            if self.steps[index].function is read:
                yield self.steps[index].operands

    def _first_wrong(self, results: list[Any], value_of: Callable[[int, str], Any]) -> int | None:
        """Compute the data-dependent `results`, and return the first step that fails or goes against its decision.

        `value_of` gives a number that is read from a tensor, from its place and its key.
        """
        for index in self.data_dependent:
            step = self.steps[index]
            try:
                result = value_of(*step.operands) if step.function is read else step.compute(results)
            except NUMBER_ERRORS:
                return index
            results[index] = result
            if not fits_in_a_graph(result):
                return index
            if index in self.decisions and result is not UNKNOWN and result != self.decisions[index].outcome:
                return index
        return None


def _equal_or_both_nan(first: object, second: object) -> bool:
    return bool(first == second or (first != first and second != second))

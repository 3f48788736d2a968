"""Data-dependent scalars: numbers that a step reads from its tensors, as with `.item()` or `if tensor:`.

They come out of the graph, may be used in Python's arithmetic and branches, and may go back into the graph. While the
step is traced they have no values, so the outcome of each branch is taken from the `BranchHints`, or guessed.
"""

import hashlib
import math
import operator
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import schema_of
from shardwise.frontend.guards.bytecode import is_in_while_loop
from shardwise.frontend.scalars.branch_hints import BranchDecision, BranchHints
from shardwise.frontend.scalars.program import NUMBER_ERRORS, UNKNOWN, Register, ScalarStep, fits_in_a_graph, read, same
from shardwise.frontend.scalars.traced import UNUSUAL_NUMBER, TracedScalar
from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.ir import ops
from shardwise.ir.default_path import guess_value
from shardwise.ir.graph import Value, freeze
from shardwise.ir.known import is_known
from shardwise.ir.recorder import Untraceable
from shardwise.source import calling_frame, is_user_file, user_line

MOST_READ = 2**14  # How many elements of one tensor a step may read.
MOST_DECISIONS = 2**10  # How often one call may branch on them.

_DTYPES: dict[type, torch.dtype] = {float: torch.float64, int: torch.int64, bool: torch.bool}
# If the result of one of these has the operand's shape and dtype, it has the same elements too.
_KEEP_ELEMENTS = ("alias", "detach", "clone", "view")
_IN_MATH_AND_TORCH = (
    *("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
# What does on tensors what a function does on numbers, by that function and its number of operands.
_ON_TENSORS: dict[tuple[Any, int], Any] = {
    **{(getattr(math, name), 1): getattr(torch, name) for name in _IN_MATH_AND_TORCH},
    **{(function, 1): getattr(torch, function.__name__) for function in (round, math.floor, math.ceil, math.trunc)},
    **{(function, 1): function for function in (operator.neg, operator.pos, operator.abs, same)},
    **{(getattr(operator, name), 2): getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")},
    (operator.floordiv, 2): torch.floor_divide,
    (operator.mod, 2): torch.remainder,
    (math.pow, 2): torch.pow,
    (math.atan2, 2): torch.atan2,
    (math.fabs, 1): torch.abs,
    (float, 1): same,
    (int, 1): same,
    (min, 2): lambda first, second: torch.where(second < first, second, first),
    (max, 2): lambda first, second: torch.where(second > first, second, first),
}


class DataDependentScalars:
    """The data-dependent scalars of one trace: it reads them from tensors, decides branches, and puts them back.

    Unless it `takes_random_paths`, a branch on random numbers alone ends the trace.
    """

    def __init__(self, fake_inputs: FakeInputs, hints: BranchHints, takes_random_paths: bool) -> None:
        self._fake_inputs = fake_inputs
        self._hints = hints
        self._takes_random_paths = takes_random_paths
        self._numbers = fake_inputs.numbers
        self._program = fake_inputs.numbers.scalar_program
        self._graph = fake_inputs.recorder.graph

        self._keys: dict[Value, str] = {}  # The results of `key_of` so far.
        self._keyed_nodes = 0  # How many of the graph's nodes that covers.
        self._by_key: dict[str, list[TracedScalar]] = {}  # The elements of each tensor that was read.
        self._sources: list[tuple[Tensor, int]] = []  # For each number: the vector that it is in, and its place there.
        # The next three are keyed by the index of a step in the scalar program.
        self._tensors: dict[tuple[int, torch.device], Tensor] = {}  # Results that have gone back into the graph.
        self._real_values: dict[int, Any] = {}  # Results that are known, and not guessed.
        self._failed: dict[int, ScalarStep] = {}  # Steps that raised, and so were replaced in the program.
        self._decisions_at = Counter[str]()  # By source line.
        self._guessed: list[int] = []  # The places in the path of the decisions that were guessed.
        self.default_guesses: set[int] = (
            set()
        )  # Those of them that were guessed from default values, for want of any hint.
        self.raised: Exception | None = None  # What a step of arithmetic has raised for the real values.

    @property
    def has_guessed(self) -> bool:
        """Whether the trace may have left the path that the call takes."""
        return bool(self._guessed)

    def read(self, tensor: Tensor) -> list[TracedScalar]:
        """Return a tensor's present elements as data-dependent scalars, and make the graph give them at each run."""
        if tensor.is_complex() or (count := int(tensor.numel())) > MOST_READ:
            raise Untraceable(
                f"it reads numbers from a tensor that are complex, or over {MOST_READ:,} at once. Return the tensor, "
                "or use sw.callback."
            )
        key = self.key_of(tensor)
        if count == 0:
            return []
        if key not in self._by_key:
            kind = _python_type_of(tensor)
            vector = tensor.detach().reshape(count).to(_DTYPES[kind], copy=True)
            ops.read(vector)
            numbers = []
            for place in range(count):
                number = self._numbers.read(len(self._sources), f"{key}.{place}", kind)
                self._sources.append((vector, place))
                numbers.append(number)
                value = self._hints.known.get(f"{key}.{place}", UNKNOWN)
                if value is not UNKNOWN:
                    self._real_values[number.index] = value
            self._by_key[key] = numbers
        return self._by_key[key]

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether a tensor follows from constants alone, so that Python can be given its plain numbers.

        A bool that follows from variable sizes does not count: a branch is not worth fixing those sizes.
        """
        value = self._fake_inputs.recorder.value_of(tensor)
        if tensor.requires_grad or not is_known(self._graph, [value]):
            return False
        shapes = (result.shape for node in self._graph.needed_for([value]) for result in node.values)
        return tensor.dtype != torch.bool or all(type(size) is int for shape in shapes for size in shape)

    def key_of(self, tensor: Tensor) -> str:
        """Return a hash that is equal for tensors made in the same way, in this trace or another for the same call."""
        value = self._fake_inputs.recorder.value_of(tensor)
        keys = self._keys

        def key(value: Value) -> str:
            if value not in keys:  # Then it is an input or a constant.
                data = self._graph.constants.get(value)
                keys[value] = _digest(value.type, self._fake_inputs.identity_of(value, data))
            return keys[value]

        for node in self._graph.nodes[self._keyed_nodes :]:
            if schema_of(node.op).name in _KEEP_ELEMENTS and node.values[0].type == node.operands[0].type:
                keys[node.values[0]] = key(node.operands[0])
            else:
                is_pure = node.op.namespace == "aten"  # A custom operator may give something else each time.
                call = node.op, freeze(node.arguments(key)), node.draw if is_pure else len(keys)
                for place, result in enumerate(node.values):
                    keys[result] = _digest(call, place, result.type)
        self._keyed_nodes = len(self._graph.nodes)
        return key(value)

    def check(self, number: TracedScalar) -> None:
        """Compute a new data-dependent result at once if its operands are known.

        So an error such as a division by zero is raised here, where the step can catch it.
        """
        step = self._failed.get(number.index, self._program.steps[number.index])
        operands = {index: self._known_result(index) for index in step.registers}
        try:
            result = step.compute(operands)
        except NUMBER_ERRORS as error:
            self.raised = error
            self._failed[number.index] = step
            self._program.steps[number.index] = ScalarStep(same, (0,))
            raise
        if result is not UNKNOWN:
            self._note_real_value(number, result)

    def decide(self, number: TracedScalar) -> Any:
        """Return a plain value for a data-dependent bool or int that Python needs, and add it to the trace's path."""
        decisions = self._program.decisions
        if number.index in decisions:
            return decisions[number.index].outcome
        if type(number.traced) is float:
            raise Untraceable(
                "it hands a float that it has read from a tensor to code that takes only plain ones, so each value "
                "would need a trace of its own. Return the number, or pass it to a function with sw.callback."
            )
        if len(decisions) == MOST_DECISIONS:
            raise Untraceable(
                f"it branches on tensors over {MOST_DECISIONS:,} times in one call. Loop outside the step."
            )
        if not self._takes_random_paths and self._depends_on_chance_alone(number):
            raise Untraceable("it branches on a random number, as LayerDrop does, and each path would need a program.")
        line = user_line()
        outcome = self._choose_outcome(number, line)
        self._decisions_at[line] += 1
        decisions[number.index] = BranchDecision(line, outcome)
        return outcome

    def tensor_for(self, number: TracedScalar, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return any traced scalar as a 0-d tensor of the graph."""
        if not number.is_data_dependent:
            return self._fake_inputs.scalar(number, dtype, device)
        for index in self._program.needed_for([number.index]):
            if index in self._program.data_dependent and (index, device) not in self._tensors:
                self._tensors[index, device] = self._compute_in_graph(self._numbers.all[index], device)
        return self._tensors[number.index, device].to(dtype)

    def _compute_in_graph(self, number: TracedScalar, device: torch.device) -> Tensor:
        """Repeat one data-dependent step with torch's operators. Its operands must be in the graph already."""
        function, operands = self._program.steps[number.index]
        dtype = _DTYPES[type(number.traced)]
        if function is read:
            vector, place = self._sources[operands[0]]
            return vector[place].to(device)
        on_tensors = _ON_TENSORS.get((function, len(operands)))
        if on_tensors is None or (function is operator.pow and dtype == torch.int64):  # Python's ints never overflow.
            return torch.full((), number.fixed(), dtype=dtype, device=device)
        arguments = [self._numbers.all[x] if type(x) is Register else x for x in operands]
        are_ints = dtype != torch.float64 and not any(isinstance(x, float) for x in arguments)
        wide = torch.int64 if are_ints else torch.float64

        def as_tensor(x: Any) -> Tensor:
            if type(x) is not TracedScalar:
                return torch.full((), x, dtype=wide, device=device)
            if x.is_data_dependent:
                return self._tensors[x.index, device].to(wide)
            return self._fake_inputs.scalar(x, wide, device)

        return on_tensors(*map(as_tensor, arguments)).to(dtype)

    def _choose_outcome(self, number: TracedScalar, line: str) -> Any:
        """Take the outcome of the next decision from the first source that has one, in the order of `BranchHints`."""
        if number.index in self._real_values:
            return self._real_values[number.index]
        place = len(self._program.decisions)
        expected = self._hints.expected(self._program.path, line)
        if expected is not None and type(expected.outcome) is type(number.traced):
            self._guessed.append(place)
            return expected.outcome
        if self._hints.concrete_eval is not None:
            outcome = self._evaluate(number, self._evaluate_element)
            if outcome is not UNKNOWN:
                self._note_real_value(number, outcome)
                return outcome
        self.default_guesses.add(place)
        outcome = self._default_outcome(number, line)
        self._guessed.append(place)
        return outcome

    def _default_outcome(self, number: TracedScalar, line: str) -> Any:
        """Guess an outcome from default values (`ir/default_path.py`)."""
        outcome = self._for_default_values(number)
        if outcome is UNKNOWN or not fits_in_a_graph(outcome):
            outcome = number.traced
        # Default values might never end a loop. So it is left after twice the rounds that are known to be needed.
        path = self._program.path
        guesses = sum(path[place].line == line for place in self._guessed)
        if type(outcome) is bool and 2 * guesses > self._decisions_at[line] and _is_looping(calling_frame()):
            last_here = next(decision for decision in reversed(path) if decision.line == line)
            return not last_here.outcome
        return outcome

    def _depends_on_chance_alone(self, number: TracedScalar) -> bool:
        """Whether a result follows from random numbers alone, and they can change it, as for LayerDrop above 0."""
        steps = [self._program.steps[index] for index in self._program.needed_for([number.index])]
        vectors = [self._sources[step.operands[0]][0] for step in steps if step.function is read]
        nodes = self._graph.needed_for(map(self._fake_inputs.recorder.value_of, vectors))
        operands = {operand for node in nodes for operand in node.operands}
        if all(node.draw is None for node in nodes) or not operands.isdisjoint(self._graph.inputs):
            return False
        if type(number.traced) is not bool:
            return True
        at_lowest = self._for_default_values(number, drawn=0.0)
        at_highest = self._for_default_values(number, drawn=1 - 2**-24)
        return bool(at_lowest != at_highest)

    def _for_default_values(self, number: TracedScalar, drawn: float = 0.5) -> Any:
        """Compute a result as if tensors held default values, and every random operator gave `drawn`."""

        def element(vector: Value, place: int) -> Any:
            return guess_value(self._graph, vector, self._fake_inputs.contents_of, drawn)

        return self._evaluate(number, element)

    def _evaluate_element(self, vector: Value, place: int) -> Any:
        """Return the real value of a vector's element by concrete evaluation, or UNKNOWN."""
        assert self._hints.concrete_eval is not None
        elements = self._hints.concrete_eval(self._graph, vector, self._fake_inputs.contents_of)
        return UNKNOWN if elements is None else elements[place]

    def _evaluate(self, number: TracedScalar, element: Callable[[Value, int], Any]) -> Any:
        """Compute a result, or give UNKNOWN. `element` supplies each number that is read and is not known yet."""
        results: dict[int, Any] = {}
        for index in self._program.needed_for([number.index]):
            step = self._program.steps[index]
            if index in self._real_values or index not in self._program.data_dependent:
                results[index] = self._known_result(index)
            elif step.function is read:
                vector, place = self._sources[step.operands[0]]
                results[index] = element(self._fake_inputs.recorder.value_of(vector), place)
            else:
                try:
                    results[index] = step.compute(results)
                except NUMBER_ERRORS:
                    return UNKNOWN
        return results[number.index]

    def _known_result(self, index: int) -> Any:
        """Return a step's real result in the traced call, or UNKNOWN."""
        if index in self._program.data_dependent:
            return self._real_values.get(index, UNKNOWN)
        return self._numbers.all[index].traced

    def _note_real_value(self, number: TracedScalar, value: object) -> None:
        if not fits_in_a_graph(value):
            raise Untraceable(UNUSUAL_NUMBER)
        self._real_values[number.index] = value


def _python_type_of(tensor: Tensor) -> type:
    if tensor.is_floating_point():
        return float
    return bool if tensor.dtype == torch.bool else int


def _is_looping(frame: FrameType | None) -> bool:
    """Whether any of the user's frames within the traced step is in a `while` loop. The step begins below `capture`."""
    while frame is not None and frame.f_globals.get("__name__") != "shardwise.frontend.trace.capture":
        if is_user_file(frame.f_code.co_filename) and is_in_while_loop(frame):
            return True
        frame = frame.f_back
    return False


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=10).hexdigest()

"""Numbers that a step reads from its tensors: live numbers that come out of the graph, and may go back into it."""

import hashlib
import math
import operator
from collections import Counter
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import schema_of
from shardwise.frontend.guards.bytecode import is_in_while_loop
from shardwise.frontend.scalars.branch_hints import BranchHints, Decision
from shardwise.frontend.scalars.program import NUMBER_ERRORS, UNKNOWN, Register, Step, fits_in_a_graph, read, same
from shardwise.frontend.scalars.traced import UNUSUAL_NUMBER, TracedScalar
from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.ir import ops
from shardwise.ir.default_path import ordinary_value
from shardwise.ir.graph import Value, freeze
from shardwise.ir.known import is_known
from shardwise.ir.recorder import Untraceable
from shardwise.source import calling_frame, is_user_file, user_line

MOST_READ, MOST_DECISIONS = 2**14, 2**10

_DTYPES: dict[type, torch.dtype] = {float: torch.float64, int: torch.int64, bool: torch.bool}
_ONLY_RESHAPE = ("alias", "detach", "clone", "view")
_NAMED_ALIKE: tuple[str, ...] = (
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "erf",
    "erfc",
    "lgamma",
    "sin",
    "cos",
    "tan",
)
_NAMED_ALIKE += ("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
# By the function and its number of operands.
_ON_TENSORS: dict[tuple[Any, int], Any] = {
    **{(getattr(math, name), 1): getattr(torch, name) for name in _NAMED_ALIKE},
    **{(function, 1): getattr(torch, function.__name__) for function in (round, math.floor, math.ceil, math.trunc)},
    **{(function, 1): function for function in (operator.neg, operator.pos, operator.abs, same)},
    **{(getattr(operator, name), 2): getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")},
    **{(operator.floordiv, 2): torch.floor_divide, (operator.mod, 2): torch.remainder, (math.pow, 2): torch.pow},
    **{(float, 1): same, (int, 1): same, (math.fabs, 1): torch.abs, (math.atan2, 2): torch.atan2},
    (min, 2): lambda first, second: torch.where(second < first, second, first),
    (max, 2): lambda first, second: torch.where(second > first, second, first),
}


class Values:
    def __init__(self, fake_inputs: FakeInputs, guide: BranchHints, takes_random_paths: bool) -> None:
        self._takes_random_paths = takes_random_paths
        self._fake_inputs, self._guide, self._numbers = fake_inputs, guide, fake_inputs.numbers
        self._arithmetic, self._graph = fake_inputs.numbers.arithmetic, fake_inputs.recorder.graph
        self._keys: dict[Value, str] = {}
        self._keyed_nodes = 0
        self._by_key: dict[str, list[TracedScalar]] = {}
        self._sources: list[tuple[Tensor, int]] = []  # For each number: the vector that it is in, and its place there.
        self._tensors: dict[tuple[int, torch.device], Tensor] = {}
        self._true: dict[int, Any] = {}  # The late results that are no guesses.
        self._failed: dict[int, Step] = {}
        self._times = Counter[str]()
        self._guessed: list[int] = []  # Places in the path.
        self.ordinary: set[int] = set()  # Those of them that nothing but ordinary values spoke for.
        self.raised: Exception | None = None  # What the true values made a step of arithmetic raise.

    @property
    def has_guessed(self) -> bool:
        """Whether the trace may have left the path that the call takes."""
        return bool(self._guessed)

    def read(self, tensor: Tensor) -> list[TracedScalar]:
        """Its elements, as they are now."""
        if tensor.is_complex() or (count := int(tensor.numel())) > MOST_READ:
            raise Untraceable(
                f"it reads complex numbers, or over {MOST_READ:,} at once. Return the tensor, or use sw.callback."
            )
        key = self.key_of(tensor)
        if key not in self._by_key and count:
            kind = float if tensor.is_floating_point() else bool if tensor.dtype == torch.bool else int
            ops.read(vector := tensor.detach().reshape(count).to(_DTYPES[kind], copy=True))
            first = len(self._sources)
            self._sources += [(vector, place) for place in range(count)]
            self._by_key[key] = [self._numbers.read(first + i, f"{key}.{i}", kind) for i in range(count)]
            known = {x.index: self._guide.known.get(f"{key}.{i}", UNKNOWN) for i, x in enumerate(self._by_key[key])}
            self._true |= {index: value for index, value in known.items() if value is not UNKNOWN}
        return self._by_key.get(key, [])

    def is_constant(self, tensor: Tensor) -> bool:
        """Then Python gets plain numbers. But a branch is not worth fixing the sizes that it follows from."""
        value = self._fake_inputs.recorder.value_of(tensor)
        if tensor.requires_grad or not is_known(self._graph, [value]):
            return False
        shapes = (result.shape for node in self._graph.needed_for([value]) for result in node.values)
        return tensor.dtype != torch.bool or all(type(size) is int for shape in shapes for size in shape)

    def key_of(self, tensor: Tensor) -> str:
        """Equal for tensors that are made in the same way, in this trace or in another for the same call."""
        value, keys = self._fake_inputs.recorder.value_of(tensor), self._keys

        def key(value: Value) -> str:
            if value not in keys:
                data = self._graph.constants.get(value)
                keys[value] = _digest(value.type, self._fake_inputs.identity_of(value, data))
            return keys[value]

        for node in self._graph.nodes[self._keyed_nodes :]:
            if schema_of(node.op).name in _ONLY_RESHAPE and node.values[0].type == node.operands[0].type:
                keys[node.values[0]] = key(node.operands[0])
            else:
                is_pure = node.op.namespace == "aten"  # A custom operator may give something else each time.
                call = node.op, freeze(node.arguments(key)), node.draw if is_pure else len(keys)
                keys |= {result: _digest(call, place, result.type) for place, result in enumerate(node.values)}
        self._keyed_nodes = len(self._graph.nodes)
        return key(value)

    def check(self, number: TracedScalar) -> None:
        """A late step. If its operands are known, it may raise here, where the step can catch that."""
        step = self._failed.get(number.index, self._arithmetic.steps[number.index])
        operands = {i: self._true.get(i) if i in self._arithmetic.late else self._early(i) for i in step.registers}
        try:
            if (result := step.on(operands)) is not UNKNOWN:
                self._note_true(number, result)
        except NUMBER_ERRORS as error:
            self.raised, self._failed[number.index] = error, step
            self._arithmetic.steps[number.index] = Step(same, (0,))
            raise

    def true_value(self, number: TracedScalar) -> Any:
        """Or UNKNOWN."""
        asks = number.is_late and number.index not in self._true and self._guide.oracle is not None
        if asks and (result := self._worked_out(number, self._asked)) is not UNKNOWN:
            self._note_true(number, result)
        return self._true.get(number.index, UNKNOWN) if number.is_late else number.traced

    def decide(self, number: TracedScalar) -> Any:
        decisions = self._arithmetic.decisions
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
        if not self._takes_random_paths and self._is_left_to_chance(number):
            raise Untraceable("it branches on a random number, as LayerDrop does, and each path would need a program.")
        line, outcome = user_line(), self._true.get(number.index, UNKNOWN)
        expected = self._guide.expected(self._arithmetic.path, line) if outcome is UNKNOWN else None
        if expected is not None and type(expected.outcome) is type(number.traced):
            outcome = self._guess(expected.outcome)
        elif (outcome := self.true_value(number)) is UNKNOWN:
            self.ordinary.add(len(decisions))
            outcome = self._guess(self._ordinary(number, line))
        self._times[line] += 1
        decisions[number.index] = Decision(line, outcome)
        return outcome

    def tensor_for(self, number: TracedScalar, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A live number as a 0-d tensor of the graph."""
        if not number.is_late:
            return self._fake_inputs.scalar(number, dtype, device)
        for index in self._arithmetic.needed_for([number.index]):
            if index in self._arithmetic.late and (index, device) not in self._tensors:
                self._tensors[index, device] = self._in_graph(self._numbers.all[index], device)
        return self._tensors[number.index, device].to(dtype)

    def _in_graph(self, number: TracedScalar, device: torch.device) -> Tensor:
        (function, operands), dtype = self._arithmetic.steps[number.index], _DTYPES[type(number.traced)]
        if function is read:
            vector, place = self._sources[operands[0]]
            return vector[place].to(device)
        on_tensors = _ON_TENSORS.get((function, len(operands)))
        if on_tensors is None or (function is operator.pow and dtype == torch.int64):  # Python's ints never overflow.
            return torch.full((), number.fixed(), dtype=dtype, device=device)
        given = [self._numbers.all[x] if type(x) is Register else x for x in operands]
        are_ints = dtype != torch.float64 and not any(isinstance(x, float) for x in given)
        wide = torch.int64 if are_ints else torch.float64

        def tensor(x: Any) -> Tensor:
            if type(x) is not TracedScalar:
                return torch.full((), x, dtype=wide, device=device)
            return self._tensors[x.index, device].to(wide) if x.is_late else self._fake_inputs.scalar(x, wide, device)

        return on_tensors(*map(tensor, given)).to(dtype)

    def _note_true(self, number: TracedScalar, value: Any) -> None:
        if not fits_in_a_graph(value):
            raise Untraceable(UNUSUAL_NUMBER)
        self._true[number.index] = value

    def _guess(self, outcome: Any) -> Any:
        self._guessed.append(len(self._arithmetic.decisions))
        return outcome

    def _is_left_to_chance(self, number: TracedScalar) -> bool:
        """Whether it follows from random numbers alone, and they can change it, as for LayerDrop above 0."""
        steps = map(self._arithmetic.steps.__getitem__, self._arithmetic.needed_for([number.index]))
        vectors = [self._sources[step.operands[0]][0] for step in steps if step.function is read]
        nodes = self._graph.needed_for(map(self._fake_inputs.recorder.value_of, vectors))
        operands = {operand for node in nodes for operand in node.operands}
        if all(node.draw is None for node in nodes) or not operands.isdisjoint(self._graph.inputs):
            return False
        if type(number.traced) is not bool:
            return True
        return bool(self._for_ordinary_values(number, drawn=0.0) != self._for_ordinary_values(number, drawn=1 - 2**-24))

    def _for_ordinary_values(self, number: TracedScalar, drawn: float = 0.5) -> Any:
        def of_read(vector: Value, _: int) -> Any:
            return ordinary_value(self._graph, vector, self._fake_inputs.contents_of, drawn)

        return self._worked_out(number, of_read)

    def _ordinary(self, number: TracedScalar, line: str) -> Any:
        outcome = self._for_ordinary_values(number)
        outcome = number.traced if outcome is UNKNOWN or not fits_in_a_graph(outcome) else outcome
        # Ordinary values might never end a loop. So it is left after twice the rounds that are known to be needed.
        path = self._arithmetic.path
        guesses = sum(path[place].line == line for place in self._guessed)
        if type(outcome) is bool and 2 * guesses > self._times[line] and _is_looping(calling_frame()):
            return not next(earlier for at, earlier in reversed(path) if at == line)
        return outcome

    def _asked(self, vector: Value, place: int) -> Any:
        assert self._guide.oracle is not None
        return (
            UNKNOWN
            if (x := self._guide.oracle(self._graph, vector, self._fake_inputs.contents_of)) is None
            else x[place]
        )

    def _worked_out(self, number: TracedScalar, of_read: Any) -> Any:
        results: dict[int, Any] = {}
        for index in self._arithmetic.needed_for([number.index]):
            step = self._arithmetic.steps[index]
            if index in self._true or index not in self._arithmetic.late:
                results[index] = self._true[index] if index in self._true else self._early(index)
            elif step.function is read:
                vector, place = self._sources[step.operands[0]]
                results[index] = of_read(self._fake_inputs.recorder.value_of(vector), place)
            else:
                try:
                    results[index] = step.on(results)
                except NUMBER_ERRORS:
                    return UNKNOWN
        return results[number.index]

    def _early(self, index: int) -> Any:
        return self._numbers.all[index].traced


def _is_looping(frame: FrameType | None) -> bool:
    """Within the step, which begins below the first frame of the tracer's own."""
    while frame is not None and frame.f_globals.get("__name__") != "shardwise.frontend.trace.capture":
        if is_user_file(frame.f_code.co_filename) and is_in_while_loop(frame):
            return True
        frame = frame.f_back
    return False


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=10).hexdigest()

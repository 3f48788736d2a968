"""Finding every trace that a loaded program will need, by making the calls' effects without running them.

A step can change what the next one sees: an optimizer makes its state, gradients come and go, a module sets a flag. So
each call is explored from every state that the calls can reach. A *phase* numbers the values of the Python attributes
that steps assign to; a loaded program keeps only that number. Afterwards every object is as it was.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm.job import job_size
from shardwise.compiler.io_spec import IOSpec
from shardwise.compiler.options import Options
from shardwise.errors import CaptureError
from shardwise.frontend.call import Call, CallState
from shardwise.frontend.effects.mutations import Mutation
from shardwise.frontend.guards.namespaces import Namespace, restore
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.guards.walk import join
from shardwise.frontend.stats import Stats
from shardwise.frontend.trace.captured import Effect, Target
from shardwise.frontend.trace.trace import Trace
from shardwise.io.package.arguments import Leaves, is_tensor
from shardwise.io.package.examples import Example
from shardwise.io.package.masks import Selections
from shardwise.io.package.state import held_tensors, settings_of, state_form
from shardwise.io.package.values import Number, encode
from shardwise.ir.layout.sizes import at
from shardwise.runtime.arguments.forms import spec_of
from shardwise.runtime.arguments.parts import Part, count_as_equal
from shardwise.runtime.effects import finish_call, refuse_shared_memory
from shardwise.runtime.traces import Traces

MOST_CALLS, MOST_VARIANTS, MOST_PHASES = 64, 256, 8
_REPEATS = 16  # An optimizer may branch on its step count, as RAdam does at step 6.
_SCHEDULER_FLAG = "_opt_called"  # A learning-rate scheduler sets it on the optimizer, only to check the order of calls.

Marks = frozenset[tuple[str, str]]  # The assigned attributes that differ from the start, each with its description.


class Explored(NamedTuple):
    """One call from one state. `python` is the part of a variant that does not depend on the plan."""

    example: Example
    signature: Signature
    trace: Trace
    spec: IOSpec
    names: list[str]  # Of the inputs, as the package has them.
    python: dict[str, Any]


class _NumbersChange(Exception):
    """Phases will not do for the numbers that the step assigns."""


def explore(function: Callable[..., Any], options: Options, examples: list[Example]) -> "Exploration":
    with suppress(_NumbersChange):
        return Exploration(function, options, examples, holds_numbers=False)
    return Exploration(function, options, examples, holds_numbers=True)


class Exploration:
    """If it `holds_numbers`, those that the step assigns are part of the package's state, and not of its phases."""

    def __init__(self, function: Callable[..., Any], options: Options, examples: list[Example], holds_numbers: bool):
        self._options, self._examples, self._holds_numbers = options, examples, holds_numbers
        self._traces = [
            Traces(function, Stats(), dynamic=options.variables or False, in_package=Selections) for _ in examples
        ]
        for traces in () if holds_numbers else self._traces:
            traces.keep_numbers_plain()
        self._phases: dict[Marks, int] = {frozenset(): 0}
        self._at_start: dict[str, str] = {}
        self._seen: set[Any] = set()
        self._adopted_names: dict[int, str] = {}
        self.name = self._traces[0].name
        self.found: list[Explored] = []
        self.adopted: dict[str, Tensor] = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sw.compile has traced")
            calls = [self._find(index, follows_values=True) for index in range(len(examples))]
            self.start = calls[0].signature
            self.held = held_tensors(self.start, examples[0].leaves)
            for call, example in zip(calls, examples, strict=True):
                self._refuse_other_state(call.signature, example)
            self._explore(frozenset())

    def _find(self, index: int, follows_values: bool = False) -> Call:
        """An example keeps the path that it takes with the state as it is now."""
        example, count_rows = self._examples[index], partial(count_as_equal, ranks=self._options.ranks(job_size()))
        traces, attempts = self._traces[index], CallState(follows_values=follows_values)
        call = traces.find(example.args, example.kwargs, count_rows, nullcontext, attempts=attempts)
        traces.paths.note_guess((arithmetic := call.trace.captured.arithmetic).path)
        return call._replace(numbers=[arithmetic.late.get(place, x) for place, x in enumerate(call.numbers)])

    def _refuse_other_state(self, signature: Signature, example: Example) -> None:
        def identities(signature: Signature, example: Example) -> Any:
            objects = held_tensors(signature, example.leaves) | signature.standing.walk.optimizers
            return {name: id(item) for name, item in objects.items()}, example.parameters.data

        if repr(identities(signature, example)) != repr(identities(self.start, self._examples[0])):
            raise ValueError("the calls of one package share their state, so pass the same modules and optimizers")
        for path, value in example.leaves.values.items():
            if is_tensor(value) and (name := signature.standing.walk.visited.get(id(value))):
                raise _refusal(f"the argument {path} is also {name}, which the package holds. Pass a clone.")
        for name, tensor in signature.tensors.items():
            if tensor.device.type == "meta":
                raise _refusal(f"{name} is on the meta device and holds no values. Load the weights first.")

    def _explore(self, start: Marks) -> None:
        for index, example in enumerate(self._examples):
            with ExitStack() as undo:
                call, marks = self._find(index), start
                for _ in range(_REPEATS):
                    key = call.trace, self._phases[marks]
                    step = _Step(call, example, self._phases[marks])
                    explored = None if key in self._seen else self._record(step)
                    self._seen.add(key)
                    if not (step.state_effects or call.trace.captured.counters):
                        break
                    marks = self._marks_after(step, marks)
                    undo.enter_context(_undone_afterwards(call.signature))
                    step.change_state()
                    call = self._find(index)
                    if explored is not None:
                        explored.python["effects"] += step.assignments(call.signature)
                        explored.python["next_phase"] = self._phases[marks]
                        self._explore(marks)

    def _record(self, step: "_Step") -> Explored:
        if len(self.found) == MOST_VARIANTS:
            raise _refusal(f"these calls need over {MOST_VARIANTS} variants. Put fewer in one package.")
        call = step.call.for_planning()
        names, tensors = [input.name for input in call.trace.inputs], call.inputs()
        refuse_shared_memory(call, tensors)
        for index, tensor in enumerate(tensors):  # Each trace numbers its adopted tensors from zero.
            if names[index] in call.trace.captured.adopted and names[index] not in step.arguments.values():
                names[index] = self._adopted_names.setdefault(id(tensor), f"<held {len(self._adopted_names)}>")
                self.adopted[names[index]] = tensor
        spec = spec_of(call, self._options, job_size())
        self.found.append(Explored(step.example, call.signature, call.trace, spec, names, step.as_data()))
        return self.found[-1]

    def _marks_after(self, step: "_Step", marks: Marks) -> Marks:
        now, namespaces = dict(marks), step.call.signature.namespaces
        for target, place, key, build in step.state_effects:
            if target is Target.HOLDER:
                slot, namespace = join(namespaces[place][0], key), namespaces[place][1]
                before = {slot: namespace[key]} if key in set(namespace) else {}
                after = Leaves({slot: build(step.tensors, step.markers)} if build else {})
                if is_held := step.holds(slot):
                    after = Leaves({slot: build(step.tensors, step.call.numbers)} if build else {})
                elif not self._holds_numbers and any(isinstance(x, (int, float)) for x in after.values.values()):
                    if len(self._phases) > 2 or Number in map(type, after.values.values()):
                        raise _NumbersChange
                elif Number in map(type, after.values.values()):
                    raise _refusal(f"it stores a Python number among other things in {slot}. Store it by itself.")
                self._at_start.setdefault(slot, _mark(Leaves(before), is_held))
                now[slot] = _mark(after, is_held)
        changed = frozenset((slot, text) for slot, text in now.items() if text != self._at_start[slot])
        if self._phases.setdefault(changed, len(self._phases)) == MOST_PHASES:
            slots = ", ".join(sorted({slot for slot, _ in changed ^ marks})[:4])
            raise _refusal(
                f"every call gives {slots} a new Python value or a new shape, so each would need new code. Keep it in "
                "a tensor of one shape, or change it outside the step."
            )
        return changed


class _Step:
    """One call, with empty tensors for what a run would give."""

    def __init__(self, call: Call, example: Example, phase: int) -> None:
        self.call, self.example, self._phase = call, example, phase
        captured, graph = call.trace.captured, call.trace.graph
        types = {input.name: value.type for input, value in zip(call.trace.inputs, graph.inputs, strict=True)}
        self._outputs = [_empty(*at(value.type, call.sizes)) for value in graph.outputs]
        self._made = {name: _empty(*types[name]) for name in captured.fills}
        self.tensors = [*self._outputs, *reversed(self._made.values())]
        self.markers = list(map(Number, range(len(call.numbers))))
        self._references = {id(tensor): index for index, tensor in enumerate(self._outputs)}
        self._references |= {id(tensor): ~index for index, tensor in enumerate(self._made.values())}
        names = dict(zip(map(id, call.inputs()), types, strict=True))
        leaves = example.leaves.values.items()
        self.arguments = {path: names[id(value)] for path, value in leaves if is_tensor(value) and id(value) in names}
        self._held = held_tensors(call.signature, example.leaves)
        for place, attribute, _ in captured.settings:
            if isinstance(place, str) and place not in self.arguments.values():
                raise _refusal(
                    f"it changes {place}.{attribute}, and a loaded program's tensors keep theirs. Set it before the "
                    "export, or put it back before the step ends."
                )
        self._argument_effects: list[Effect] = []
        self.state_effects: list[Effect] = []
        for effect in captured.effects:
            if effect.target is Target.CALL:
                if effect.key != "print":
                    raise _refusal(
                        f"a loaded program has no Python objects for the {effect.key} at {effect.place}. Return the "
                        "values, and use them after the call."
                    )
            elif effect.target is Target.HOLDER and (path := self._argument_path(effect)) is not None:
                self._argument_effects.append(effect._replace(place=path))
            elif effect.target in (Target.GRAD, Target.HISTORY) and effect.place in self.arguments.values():
                self._argument_effects.append(effect)
            elif effect.target is Target.HISTORY:
                raise _refusal(f"its gradients flow into the history of {effect.place}. Pass that as an argument.")
            elif effect.key != _SCHEDULER_FLAG:
                self.state_effects.append(effect)

    def holds(self, slot: str) -> bool:
        """Whether the package keeps the numbers of that entry."""
        return self.call.signature.call.mutations.get(slot) is Mutation.CHANGES

    def _stored_numbers(self) -> dict[str, Any]:
        namespaces, stored = self.call.signature.namespaces, dict[str, Any]()
        for target, place, key, build in self.state_effects:
            if target is Target.HOLDER and build and self.holds(slot := join(namespaces[place][0], key)):
                leaves = Leaves({slot: build(self.tensors, self.markers)}).values.items()
                stored |= {path: self._encoded(x, path) for path, x in leaves if type(x) in (int, float, Number)}
        return stored

    def _argument_path(self, effect: Effect) -> str | None:
        """The path of the passed container that an effect changes. It is the one in which a change shows."""
        namespace, probe = self.call.signature.namespaces[effect.place][1], object()
        with _restored([namespace]):
            namespace[effect.key] = probe
            own = self.example.leaves.namespaces.items()
            return next((path for path, other in own if any(item is probe for item in other.values())), None)

    def as_data(self) -> dict[str, Any]:
        signature, captured, leaves = self.call.signature, self.call.trace.captured, self.example.leaves.values
        numbers = signature.call.numbers
        by_id = {id(value): name for name, value in numbers.items() if id(value) in self.example.floats}
        floats = {path: value for path, value in leaves.items() if isinstance(value, float)}
        live = {path: by_id.get(id(x), path) for path, x in floats.items() if id(x) in by_id or path in numbers}
        effects = self._argument_effects + [e for e in self.state_effects if e.target is not Target.HOLDER]
        return {
            "tensors": self.arguments,
            "rows": {path: part.shape[part.dim] for path, part in leaves.items() if type(part) is Part},
            "floats": live,
            "fixed_floats": {path: value for path, value in floats.items() if path not in live},
            "state": state_form(signature),
            "settings": settings_of(signature),
            "phase": self._phase,
            "next_phase": self._phase,
            "numbers": dict(numbers),
            "arithmetic": captured.arithmetic.to_data(),
            "registers": captured.registers,
            "counters": captured.counters,
            "fills": {name: self._encoded(fill, name) for name, fill in captured.fills.items()},
            "effects": list(map(self._effect_data, effects)),
            "tensor_settings": [
                [place, attribute, self._encoded(build(self.tensors, self.markers), f"a tensor's {attribute}")]
                for place, attribute, build in captured.settings
            ],
            **({"stored": stored} if (stored := self._stored_numbers()) else {}),
            "orders": list(captured.orders.items()),
            "result": self._encoded(captured.result(self.tensors, self.markers), "its result"),
        }

    def _effect_data(self, effect: Effect) -> list[Any]:
        target, place, key, build = effect
        where = [target.name, place, self._encoded(key, "a key")]
        if build is None:
            return where
        value = build(self.tensors, self.markers)
        if target is Target.OPTIMIZER_STATE and isinstance(value, Tensor) and id(value) not in self._references:
            # A new step counter. It was made from a marker, so it holds the register of its number.
            return [*where, ["counter", int(value), self._encoded((value.dtype, value.device.type), key)]]
        return [*where, self._encoded(value, f"what it assigns to {key}")]

    def _encoded(self, value: object, what: str) -> Any:
        return encode(value, self._references, what)

    def change_state(self) -> None:
        trace = self.call.trace
        captured = replace(trace.captured, effects=self.state_effects, differentiable=[], settings=[])
        call = self.call._replace(trace=replace(trace, captured=captured))
        finish_call(call, list(self._outputs), self._made)

    def assignments(self, after: Signature) -> list[Any]:
        """The effects that turn the held tensors from before `change_state` into those after. They have no path."""
        now = held_tensors(after, self.example.leaves)
        effects: list[Any] = [[Target.HOLDER.name, None, name] for name in self._held if name not in now]
        for name, tensor in now.items():
            if tensor is not self._held.get(name):
                if id(tensor) not in self._references:
                    raise _refusal(f"it moves or unties {name}. Change tensors in place instead, with copy_.")
                effects.append([Target.HOLDER.name, None, name, self._encoded(tensor, name)])
        return effects


def _mark(leaves: Leaves, by_type: bool) -> str:
    if by_type:
        return repr({path: type(value) for path, value in leaves.values.items()})
    return repr([leaves.described(False), [value for value in leaves.values.values() if isinstance(value, float)]])


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


@contextmanager
def _restored(namespaces: list[Namespace]) -> Iterator[None]:
    contents = [dict(namespace.items()) for namespace in namespaces]
    try:
        yield
    finally:
        for namespace, before in zip(namespaces, contents, strict=True):
            restore(namespace, before)


@contextmanager
def _undone_afterwards(signature: Signature) -> Iterator[None]:
    states = [optimizer.state for optimizer in signature.standing.walk.optimizers.values()]
    namespaces = [
        *(namespace for _, namespace in signature.namespaces),
        *states,
        *(group for optimizer in signature.standing.walk.optimizers.values() for group in optimizer.param_groups),
        *(own for state in states for own in state.values()),
    ]
    grads = [(t, t.grad) for t in signature.tensors.values() if isinstance(t, Tensor) and t.is_leaf]
    counts = [(counter, counter.item()) for counter in signature.standing.counters.values() if torch.is_tensor(counter)]
    try:
        with _restored(namespaces):
            yield
    finally:
        for tensor, grad in grads:
            tensor.grad = grad
        for counter, count in counts:
            counter.fill_(count)


def _refusal(reason: str) -> CaptureError:
    return CaptureError(f"cannot export the step: {reason}")

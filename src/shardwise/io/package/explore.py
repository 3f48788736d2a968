"""Finding every trace that a loaded program will need, by making the calls' assignments without running them.

A step can change what the next one sees: an optimizer makes its state, gradients come and go, a module sets a flag. So
each example call is traced from every state that the calls can reach. Afterwards every object is as it was.

A *phase* is a number for one combination of values of the Python attributes that steps assign to. A loaded program has
no such attributes, and keeps only the number. If the step assigns ever new numbers, as a scheduler does, there would be
too many phases. Then the package holds those numbers in its state instead.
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
from shardwise.frontend.guards.kinds import join
from shardwise.frontend.guards.namespaces import Namespace, restore
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.stats import Stats
from shardwise.frontend.trace.captured import Effect, Target
from shardwise.frontend.trace.results import Build, Constant, ScalarLeaf, TensorLeaf
from shardwise.frontend.trace.trace import Trace
from shardwise.io.package.arguments import Leaves, is_tensor
from shardwise.io.package.examples import Example
from shardwise.io.package.masks import SelectionRewriter
from shardwise.io.package.state import held_tensors, optimizer_settings, state_form
from shardwise.io.package.values import tree_to_json, value_to_json
from shardwise.ir.layout.sizes import at
from shardwise.runtime.arguments.forms import spec_of
from shardwise.runtime.arguments.parts import Part, count_as_equal
from shardwise.runtime.effects import finish_call, refuse_shared_memory
from shardwise.runtime.traces import Traces

MOST_CALLS = 64
MOST_VARIANTS = 256
MOST_PHASES = 8
_STEPS_FOLLOWED = 16  # An optimizer may branch on its step count, as RAdam does at step 6.
_SCHEDULER_FLAG = "_opt_called"  # A learning-rate scheduler sets it on the optimizer, only to check the order of calls.

# What defines a phase: the name of each assigned attribute that differs from the start, with its value's description.
ChangedAttributes = frozenset[tuple[str, str]]


class Explored(NamedTuple):
    """One example call from one state, which becomes one variant of the package."""

    example: Example
    signature: Signature
    trace: Trace
    spec: IOSpec
    names: list[str]  # Of the inputs, as the package has them.
    data: dict[str, Any]  # The part of the variant's JSON that does not depend on the plan.


class _NeedsHeldNumbers(Exception):
    """The step assigns numbers that take too many values for each to be a phase."""


class _ScalarMarker(float):
    """Shows where a traced scalar is in an object that the step stores. As a float, it is the scalar's register."""


def explore(function: Callable[..., Any], options: Options, examples: list[Example]) -> "Exploration":
    """Find all the variants that a package for these calls needs."""
    with suppress(_NeedsHeldNumbers):
        return Exploration(function, options, examples, holds_numbers=False)
    return Exploration(function, options, examples, holds_numbers=True)


class Exploration:
    """Searches the states that the examples can reach. The constructor does the work, and `found` has the variants.

    With `holds_numbers`, the numbers that the step assigns are part of the package's state, and not of its phases.
    """

    def __init__(self, function: Callable[..., Any], options: Options, examples: list[Example], holds_numbers: bool):
        self._options = options
        self._examples = examples
        self._holds_numbers = holds_numbers
        dynamic = options.variables or False
        self._traces = [Traces(function, Stats(), dynamic=dynamic, in_package=SelectionRewriter) for _ in examples]
        if not holds_numbers:
            for traces in self._traces:
                traces.keep_assigned_numbers_constant()
        self._phases: dict[ChangedAttributes, int] = {frozenset(): 0}
        self._first_descriptions: dict[str, str] = {}  # Of each assigned attribute, before any step.
        self._seen: set[tuple[Trace, int]] = set()  # Each with its phase.
        self._adopted_names: dict[int, str] = {}
        self.name = self._traces[0].name
        self.found: list[Explored] = []
        self.adopted: dict[str, Tensor] = {}  # The tensors that the traces use, though no signature has them.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sw.compile has traced")
            calls = [self._trace(index, evaluates_branches=True) for index in range(len(examples))]
            self.start = calls[0].signature
            self.held = held_tensors(self.start, examples[0].leaves)
            for call, example in zip(calls, examples, strict=True):
                self._check_state(call.signature, example)
            self._explore(frozenset())

    def _trace(self, index: int, evaluates_branches: bool = False) -> Call:
        """Find or make an example's trace for the present state.

        With `evaluates_branches`, branches on tensors go the way that the real values say. Later traces of the example
        keep to that path, since by then the state holds empty tensors.
        """
        example, traces = self._examples[index], self._traces[index]
        count_rows = partial(count_as_equal, ranks=self._options.ranks(job_size()))
        call_state = CallState(evaluates_branches=evaluates_branches)
        call = traces.find(example.args, example.kwargs, count_rows, nullcontext, call_state=call_state)
        scalar_program = call.trace.captured.scalar_program
        traces.paths.note_guess(scalar_program.path)
        # Nothing runs, so each data-dependent scalar gets some number of the right type.
        numbers = [scalar_program.data_dependent.get(register, number) for register, number in enumerate(call.numbers)]
        return call._replace(numbers=numbers)

    def _check_state(self, signature: Signature, example: Example) -> None:
        """Raise unless this example has the same state as the first, and a package can hold that state."""

        def identities(signature: Signature, example: Example) -> str:
            objects = held_tensors(signature, example.leaves) | signature.persistent.walk.optimizers
            return repr(({name: id(item) for name, item in objects.items()}, example.parameters.data))

        if identities(signature, example) != identities(self.start, self._examples[0]):
            raise ValueError("the calls of one package share their state, so pass the same modules and optimizers")
        for path, value in example.leaves.values.items():
            if is_tensor(value) and (name := signature.persistent.walk.visited.get(id(value))):
                raise _refusal(f"the argument {path} is also {name}, which the package holds. Pass a clone.")
        for name, tensor in signature.tensors.items():
            if tensor.device.type == "meta":
                raise _refusal(f"{name} is on the meta device and holds no values. Load the weights first.")

    def _explore(self, start: ChangedAttributes) -> None:
        """Repeat each example from the present state. After each new variant, explore the state that it leaves."""
        for index, example in enumerate(self._examples):
            with ExitStack() as undo:
                call, changed = self._trace(index), start
                for _ in range(_STEPS_FOLLOWED):
                    phase = self._phases[changed]
                    run = _DryRun(call, example, phase)
                    explored = None if (call.trace, phase) in self._seen else self._add_variant(run)
                    self._seen.add((call.trace, phase))
                    if not (run.state_effects or call.trace.captured.counters):
                        break
                    changed = self._attributes_after(run, changed)
                    undo.enter_context(_restoring_state(call.signature))
                    run.change_state()
                    call = self._trace(index)
                    if explored is not None:
                        explored.data["effects"] += run.tensor_assignments(call.signature)
                        explored.data["next_phase"] = self._phases[changed]
                        self._explore(changed)

    def _add_variant(self, run: "_DryRun") -> Explored:
        if len(self.found) == MOST_VARIANTS:
            raise _refusal(f"these calls need over {MOST_VARIANTS} variants. Put fewer in one package.")
        call = run.call.for_planning()
        names, tensors = [input.name for input in call.trace.inputs], call.inputs()
        refuse_shared_memory(call, tensors)
        # Each trace numbers its adopted tensors from zero, so they need names that hold for the whole package.
        for index, tensor in enumerate(tensors):
            if names[index] in call.trace.captured.adopted and names[index] not in run.arguments.values():
                names[index] = self._adopted_names.setdefault(id(tensor), f"<held {len(self._adopted_names)}>")
                self.adopted[names[index]] = tensor
        spec = spec_of(call, self._options, job_size())
        self.found.append(Explored(run.example, call.signature, call.trace, spec, names, run.to_json()))
        return self.found[-1]

    def _attributes_after(self, run: "_DryRun", earlier: ChangedAttributes) -> ChangedAttributes:
        """Return the attributes that differ from the start once `run` has made its assignments. Adds their phase."""
        descriptions, namespaces = dict(earlier), run.call.signature.namespaces
        for target, place, key, build in run.state_effects:
            if target is not Target.HOLDER:
                continue
            owner, namespace = namespaces[place]
            name = join(owner, key)
            before = Leaves({name: namespace[key]} if key in set(namespace) else {})
            is_held = run.holds_numbers_of(name)
            numbers = run.call.numbers if is_held else run.markers
            after = Leaves({name: build(run.tensors, numbers)} if build else {})
            if not is_held:
                self._check_numbers_for_a_phase(name, list(after.values.values()))
            self._first_descriptions.setdefault(name, _describe_attribute(before, only_types=is_held))
            descriptions[name] = _describe_attribute(after, only_types=is_held)

        changed = frozenset(item for item in descriptions.items() if item[1] != self._first_descriptions[item[0]])
        phase = self._phases.setdefault(changed, len(self._phases))
        if phase == MOST_PHASES:
            names = ", ".join(sorted({name for name, _ in changed ^ earlier})[:4])
            raise _refusal(
                f"every call gives {names} a new Python value or a new shape, so each would need new code. Keep it in "
                "a tensor of one shape, or change it outside the step."
            )
        return changed

    def _check_numbers_for_a_phase(self, name: str, values: list[Any]) -> None:
        """Raise unless the numbers among these leaves of an assigned attribute can be part of a phase."""
        has_traced_scalar = _ScalarMarker in map(type, values)
        if self._holds_numbers:
            if has_traced_scalar:
                raise _refusal(f"it stores a Python number among other things in {name}. Store it by itself.")
        elif has_traced_scalar or (len(self._phases) > 2 and any(isinstance(x, (int, float)) for x in values)):
            raise _NeedsHeldNumbers


class _DryRun:
    """One call whose graph is not run. Empty tensors take the place of its outputs and of new optimizer state."""

    def __init__(self, call: Call, example: Example, phase: int) -> None:
        self.call = call
        self.example = example
        self._phase = phase
        captured, graph = call.trace.captured, call.trace.graph
        types = {input.name: value.type for input, value in zip(call.trace.inputs, graph.inputs, strict=True)}
        self._outputs = [_empty(*at(value.type, call.sizes)) for value in graph.outputs]
        self._new_state = {name: _empty(*types[name]) for name in captured.fills}
        # The two arguments for a tree spec, and the index in the first of each tensor, by its id.
        self.tensors = [*self._outputs, *reversed(self._new_state.values())]
        self.markers = list(map(_ScalarMarker, range(len(call.numbers))))
        self._indices = {id(tensor): index for index, tensor in enumerate(self._outputs)}
        self._indices.update({id(tensor): ~index for index, tensor in enumerate(self._new_state.values())})

        input_names = dict(zip(map(id, call.inputs()), types, strict=True))
        self.arguments = {  # By path, the name of the input that each tensor argument is.
            path: input_names[id(value)]
            for path, value in example.leaves.values.items()
            if is_tensor(value) and id(value) in input_names
        }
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
            self._add_effect(effect)

    def _add_effect(self, effect: Effect) -> None:
        """Note an effect as one on the arguments or on the state, or drop it, or raise if a package cannot make it."""
        if effect.target is Target.CALL:
            if effect.key != "print":  # A package prints nothing.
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

    def _argument_path(self, effect: Effect) -> str | None:
        """Return the path of the container among the arguments that an effect changes, or None if it changes another.

        Two namespaces may wrap one object, so this assigns a probe through one and looks for it in the others.
        """
        namespace, probe = self.call.signature.namespaces[effect.place][1], object()
        with _restoring_namespaces([namespace]):
            namespace[effect.key] = probe
            for path, container in self.example.leaves.namespaces.items():
                if any(item is probe for item in container.values()):
                    return path
        return None

    def holds_numbers_of(self, name: str) -> bool:
        """Whether the package keeps the numbers of this attribute in its state."""
        return self.call.signature.call.mutations.get(name) is Mutation.CHANGES

    def to_json(self) -> dict[str, Any]:
        """Return the part of the variant that does not depend on the plan. `Variant` reads it."""
        signature, captured, leaves = self.call.signature, self.call.trace.captured, self.example.leaves.values
        numbers = signature.call.numbers
        names_by_id = {id(value): name for name, value in numbers.items() if id(value) in self.example.floats}
        traced_floats, fixed_floats = {}, {}
        for path, value in leaves.items():
            if not isinstance(value, float):
                continue
            if id(value) in names_by_id or path in numbers:
                traced_floats[path] = names_by_id.get(id(value), path)
            else:
                fixed_floats[path] = value
        # Assignments to attributes of the state are stored as a phase, as held numbers, or by `tensor_assignments`.
        effects = self._argument_effects + [each for each in self.state_effects if each.target is not Target.HOLDER]
        data = {
            "tensors": self.arguments,
            "rows": {path: part.shape[part.dim] for path, part in leaves.items() if type(part) is Part},
            "floats": traced_floats,
            "fixed_floats": fixed_floats,
            "state": state_form(signature),
            "settings": optimizer_settings(signature),
            "phase": self._phase,
            "next_phase": self._phase,
            "numbers": dict(numbers),
            "arithmetic": captured.scalar_program.to_data(),
            "registers": captured.registers,
            "counters": captured.counters,
            "fills": {name: value_to_json(fill, name) for name, fill in captured.fills.items()},
            "effects": list(map(_effect_to_json, effects)),
            "tensor_settings": [
                [place, attribute, tree_to_json(build, f"a tensor's {attribute}")]
                for place, attribute, build in captured.settings
            ],
            "orders": list(captured.orders.items()),
            "result": tree_to_json(captured.result, "its result"),
        }
        if stored := self._stored_numbers():
            data["stored"] = stored
        return data

    def _stored_numbers(self) -> dict[str, Any]:
        """Return, as JSON, the new value of each number that the package holds and the step assigns."""
        namespaces = self.call.signature.namespaces
        stored = {}
        for target, place, key, build in self.state_effects:
            if target is not Target.HOLDER or build is None:
                continue
            name = join(namespaces[place][0], key)
            if not self.holds_numbers_of(name):
                continue
            for path, value in Leaves({name: build(self.tensors, self.markers)}).values.items():
                if type(value) in (int, float, _ScalarMarker):
                    leaf: Build = ScalarLeaf(int(value)) if type(value) is _ScalarMarker else Constant(value)
                    stored[path] = tree_to_json(leaf, path)
        return stored

    def change_state(self) -> None:
        """Make the step's assignments to the real state, with empty tensors as the values."""
        trace = self.call.trace
        captured = replace(trace.captured, effects=self.state_effects, differentiable=[], settings=[])
        call = self.call._replace(trace=replace(trace, captured=captured))
        finish_call(call, list(self._outputs), self._new_state)

    def tensor_assignments(self, after: Signature) -> list[Any]:
        """Return, as JSON, the effects that turn the held tensors from before `change_state` into those after it.

        Their place is None, which stands for the namespace of the held tensors.
        """
        now = held_tensors(after, self.example.leaves)
        effects: list[Any] = [[Target.HOLDER.name, None, name] for name in self._held if name not in now]
        for name, tensor in now.items():
            if tensor is not self._held.get(name):
                if id(tensor) not in self._indices:
                    raise _refusal(f"it moves or unties {name}. Change tensors in place instead, with copy_.")
                leaf = TensorLeaf(self._indices[id(tensor)])
                effects.append([Target.HOLDER.name, None, name, tree_to_json(leaf, name)])
        return effects


def _effect_to_json(effect: Effect) -> list[Any]:
    target, place, key, build = effect
    data = [target.name, place, value_to_json(key, "a key")]
    if build is not None:
        data.append(tree_to_json(build, f"what it assigns to {key}"))
    return data


def _describe_attribute(leaves: Leaves, only_types: bool) -> str:
    """Return a text that is equal for two values of an attribute if they belong to the same phase."""
    if only_types:
        return repr({path: type(value) for path, value in leaves.values.items()})
    floats = [value for value in leaves.values.values() if isinstance(value, float)]
    return repr([leaves.descriptions(follows_gradients=False), floats])


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


@contextmanager
def _restoring_namespaces(namespaces: list[Namespace]) -> Iterator[None]:
    """Put back the namespaces' contents at the end of the block."""
    contents = [dict(namespace.items()) for namespace in namespaces]
    try:
        yield
    finally:
        for namespace, before in zip(namespaces, contents, strict=True):
            restore(namespace, before)


@contextmanager
def _restoring_state(signature: Signature) -> Iterator[None]:
    """Put back all that `_DryRun.change_state` may change: attributes, optimizers, gradients and step counts."""
    namespaces: list[Namespace] = [namespace for _, namespace in signature.namespaces]
    for optimizer in signature.persistent.walk.optimizers.values():
        namespaces += [optimizer.state, *optimizer.param_groups, *optimizer.state.values()]
    grads = [(t, t.grad) for t in signature.tensors.values() if isinstance(t, Tensor) and t.is_leaf]
    counts = [
        (counter, counter.item()) for counter in signature.persistent.counters.values() if torch.is_tensor(counter)
    ]
    try:
        with _restoring_namespaces(namespaces):
            yield
    finally:
        for tensor, grad in grads:
            tensor.grad = grad
        for counter, count in counts:
            counter.fill_(count)


def _refusal(reason: str) -> CaptureError:
    return CaptureError(f"cannot export the step: {reason}")

"""Running a step once on stand-ins, and leaving everything as it was."""

import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from shardwise._torch import tracing
from shardwise._torch.plain_numbers import passing_for_numbers
from shardwise.frontend.decompositions.fast_paths import taking_fast_paths
from shardwise.frontend.decompositions.varlen import transformers_functions
from shardwise.frontend.effects.callbacks import deferring
from shardwise.frontend.effects.mutations import Mutation, holds_only_numbers
from shardwise.frontend.effects.settings import TensorSettings
from shardwise.frontend.effects.side_effects import SideEffects
from shardwise.frontend.guards.bytecode import is_in_try
from shardwise.frontend.guards.namespaces import Entry, Items, Namespace, changed_keys, contents_of
from shardwise.frontend.guards.reads import Reads, guards_for
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.guards.walk import digest, join
from shardwise.frontend.guards.writes import Writes
from shardwise.frontend.scalars.branch_hints import BranchHints
from shardwise.frontend.scalars.conversions import converting
from shardwise.frontend.scalars.traced import plain_key
from shardwise.frontend.scalars.values import Values
from shardwise.frontend.trace.backward import finish_joint_graph, trace_backward
from shardwise.frontend.trace.calls import CallRewriter, Wrapper
from shardwise.frontend.trace.captured import Captured, Effect, Target
from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.frontend.trace.lazy_outputs import make_outputs_lazy
from shardwise.frontend.trace.optimizers import LentOptimizer
from shardwise.frontend.trace.randomness import refusing_numpys_generator
from shardwise.frontend.trace.results import holds_traced
from shardwise.frontend.trace.swap import Contents
from shardwise.ir.graph import Graph, Value
from shardwise.ir.recorder import Untraceable, noting_failures
from shardwise.ir.roles import Input
from shardwise.ir.views import memory_order
from shardwise.source import is_user_file, user_line

# Untold, these would cut the batch into chunks by themselves, and call kernels that have no fake form.
_BETTER_TOLD = ("transformers.integrations.moe",)


class SignatureTooNarrow(Exception):
    """The step uses state that its signature lacks, or in a new way. Read it with these, and capture it again."""

    def __init__(self, entries: list[Entry], mutations: Mapping[str, Mutation] = {}) -> None:
        self.entries, self.mutations = entries, mutations


class TraceOptions(NamedTuple):
    """All that decides how a step is traced, besides its signature."""

    meta_device: torch.device  # Where the stand-ins of meta tensors are.
    with_backward: bool = False  # Whether to add the backward from the outputs.
    falls_back: bool = False  # Whether the call runs as Python if the trace fails.
    in_package: Wrapper | None = None  # For an export, what goes around each call of a torch function.
    # Whether `torch.compiler.is_compiling()` is true outside torch. Libraries then read no values, and lose fast paths.
    report_is_compiling: bool = False
    has_lazy_outputs: bool = False  # Whether it may leave out logits and the like, until they are read.
    has_own_draws: bool = False  # Whether each rank draws from torch's generators, as under DDP.
    variable_sizes: bool = False  # Whether sizes of the data may be symbols.
    variable_ints: bool = True  # Whether int arguments that change may be inputs of the graph.


class Tracer:
    """One run of a step on stand-ins."""

    _reads: Reads
    _writes: Writes

    def __init__(self, signature: Signature, options: TraceOptions, guide: BranchHints) -> None:
        self._signature, self._options, self._with_backward = signature, options, options.with_backward
        self.failures: list[BaseException] = []  # What spoils the trace, even if the step has caught it.
        self._handlers: dict[str, str] = {}
        # With backward traced apart, it is the caller's backward that runs the hooks.
        self._fake_inputs = fake_inputs = FakeInputs(
            signature, options.meta_device, runs_hooks=not options.with_backward
        )
        has_meta = any(tensor.device.type == "meta" for tensor in signature.tensors.values())
        self._for_meta = options.meta_device if has_meta else None
        self.values = Values(fake_inputs, guide, takes_random_paths=not options.falls_back)
        self.arithmetic = fake_inputs.numbers.arithmetic
        self.rewriter = CallRewriter(fake_inputs, self.values, self.failures, self._for_meta, options.in_package)
        self.rewriter.has_own_draws = options.has_own_draws
        fake_inputs.recorder.on_check = self._note_handler
        fake_inputs.recorder.read = self.rewriter.needed_by_an_operator
        fake_inputs.swap.on_append = lambda method, item: self._defer(method, (item,), {}, "append")
        self._calls: list[Effect] = []
        self._caches_to_undo: list[Any] = []
        self._mutations: dict[str, Mutation] = {}
        self._took_ids = self._is_in_backward = self._used_grads = self._has_undone = False
        self.hid_tracing = False  # Whether some code asked if it is being compiled, and was told no.
        self.has_python_effects = False  # After a failure: whether the step had printed or assigned by then.

    def run(self, call: Callable[[], object]) -> Captured | None:
        """None if backward was asked for, but the call runs its own."""
        signature, fake_inputs = self._signature, self._fake_inputs
        optimizers = [LentOptimizer(*named, fake_inputs) for named in signature.standing.walk.optimizers.items()]
        with fake_inputs.swap.in_place() as before, ExitStack() as lent:
            for optimizer in optimizers:
                lent.enter_context(optimizer.lent())
            self._reads = reads = Reads(signature)
            self._writes = writes = Writes(signature, reads)
            fake_inputs.swap.by_step, fake_inputs.swap.changed_items_of = writes.by_step, writes.changed_items_of
            fake_inputs.recorder.around_operators = self.rewriter.unobserved = reads.observer.paused
            fake_inputs.draws.follow(reads.observer)
            try:
                with noting_failures(self.failures):
                    captured = self._record(call, before, optimizers)
                self._refuse_read_lists()
                if self._took_ids and reads.reaches_addresses():
                    raise Untraceable(
                        "it looks a tensor up by its id(). Use the tensor itself, or its name, as the key."
                    )
            except BaseException as error:
                self._has_undone = self._has_assigned(before)
                self.has_python_effects = self._options.falls_back and (bool(self._calls) or self._has_undone)
                reads.finish(writes)
                self._refuse_read_lists()
                trainable = [entry for tensor, entry in reads.tensors if tensor.requires_grad]
                if isinstance(error, (Exception, Untraceable)) and (
                    wanted := reads.uncovered(reads.needed + trainable)
                ):
                    raise SignatureTooNarrow(wanted) from None
                raise
            self._has_undone = bool(self._caches_to_undo) and self._has_assigned(before)
            if captured is not None:
                self._note_what_is_needed(captured)
            guards = reads.finish(writes)
        if wanted := reads.uncovered(reads.needed):
            raise SignatureTooNarrow(wanted)
        if reads.undone:
            raise Untraceable(f"it changes {reads.undone[0]}. Do that in a function that you pass to sw.callback.")
        if any(holds_traced(item, lambda held: held in signature.standing.walk.visited, 5) for item in reads.opaque):
            raise Untraceable("it stores one of its values in an opaque object. Make that call with sw.callback.")
        if self._mutations:
            raise SignatureTooNarrow([], self._mutations)
        if captured is not None:
            captured.guards = guards_for(guards, fake_inputs.adopted) if self._holds_for_later_calls() else None
            captured.outline = reads.attributes.outline(ignores_grads=self._ignores_grads(captured))
        return captured

    def discard(self) -> None:
        """If the trace is not going to be used, so that nothing repeats the assignments that were undone."""
        if self._caches_to_undo and (self._reads.needed or self._has_undone):
            for function in self._caches_to_undo:
                function.cache_clear()

    def _ignores_grads(self, captured: Captured) -> bool:
        """Whether it is a module's forward that never looks at `.grad`, and so also serves calls that accumulate."""
        has_grad_inputs = any(input.name in self._signature.owners for input in captured.inputs)
        return self._with_backward and not (self._used_grads or has_grad_inputs)

    def _note_what_is_needed(self, captured: Captured) -> None:
        """Whatever the trace refers to must be in every signature that it serves, however the step came by it."""
        attributes, signature, graph = self._reads.attributes, self._signature, captured.graph
        used, tensors = _used_values(graph), signature.standing.walk.tensors
        names = {input.name for value, input in zip(graph.inputs, captured.inputs, strict=True) if value in used}
        names |= {setting.tensor for setting in captured.settings if isinstance(setting.tensor, str)}
        names |= {effect.place for effect in captured.effects if effect.target in (Target.GRAD, Target.HISTORY)}
        for name in names & tensors.keys():
            attributes.reach(tensors[name])
        assigned, namespaces = set(), signature.namespaces
        for effect in captured.effects:
            if effect.target is Target.HOLDER:
                attributes.reach_namespace(namespace := namespaces[effect.place][1])
                if effect.build is not None:
                    assigned.add((id(namespace), effect.key))
        attributes.finish(self._reads.codes.values(), assigned)

    def _record(self, call: Callable[[], object], before: Contents, optimizers: list[LentOptimizer]) -> Captured | None:
        fake_inputs, rewriter = self._fake_inputs, self.rewriter
        grads = {name: fake.grad for name, fake in fake_inputs.fakes.items()}
        settings = TensorSettings(fake_inputs)
        with self._tracing():
            returned = call()
            if self.failures:
                raise self.failures[0]
        self._used_grads = rewriter.used_grads  # What follows here looks at them too.
        if self._with_backward and rewriter.ran_backward:
            return None
        result = fake_inputs.build_for(returned, is_returned=True)
        differentiable = [index for index, fake in enumerate(fake_inputs.output_fakes) if fake.requires_grad]
        counters: dict[str, int] = {}
        effects = [effect for optimizer in optimizers for effect in optimizer.effects(counters)]
        counts = (name for optimizer in optimizers for name in optimizer.counts)
        self._mutations |= {name: Mutation.CHANGES for name in counts if name not in self._signature.call.mutations}
        effects += self._namespace_effects(before)
        effects += _grad_effects(self._signature, fake_inputs, grads)
        changed_settings = settings.changes(rewriter.retaining, rewriter.ran_backward)
        may_be_lazy = self._options.has_lazy_outputs and not changed_settings
        lazy = make_outputs_lazy(fake_inputs) if may_be_lazy else {}
        first_gradient = None
        if self._with_backward and any(fake.requires_grad for fake in fake_inputs.output_fakes):
            first_gradient = self._record_backward(lazy)
        graph, inputs = fake_inputs.finished_graph()
        if first_gradient is not None:
            inputs = finish_joint_graph(graph, inputs, first_gradient)
        captured = Captured(
            graph,
            inputs,
            fake_inputs.outputs,
            result,
            self.arithmetic,
            effects + self._calls,
            fake_inputs.registers,
            counters,
            fake_inputs.fills,
            fake_inputs.adopted,
            [] if rewriter.ran_backward else differentiable,
            first_gradient,
            {
                index: order
                for index, fake in enumerate(fake_inputs.output_fakes)
                if not fake.is_contiguous() and (order := memory_order(fake.shape, fake.stride()))
            },
            changed_settings,
            self._dropped(graph, inputs, before),
            frozenset(self.values.ordinary),
            replaced_data=fake_inputs.replaced_data(),
            handlers=self._handlers,
            draws=fake_inputs.recorder.draws,
            lazy=lazy,
        )
        if (symbols := fake_inputs.recorder.symbols) is not None:  # Last, since any look at a size may add one.
            graph.conditions, fake_inputs.numbers.untraced = symbols.conditions(), None
        return captured

    def _record_backward(self, lazy: Container[int]) -> int:
        """Gives the index of the first gradient among the outputs."""
        before = [contents_of(namespace) for _, namespace in self._signature.namespaces]
        self._is_in_backward = True
        with self._tracing():
            gradients = trace_backward(self._fake_inputs, lazy)
            if self.failures:
                raise self.failures[0]
        list(self._namespace_effects(before))  # What backward stores becomes outputs, to be checked.
        first_gradient = len(self._fake_inputs.outputs)
        for name, gradient in gradients.items():
            self._fake_inputs.build_for(gradient, name)
        return first_gradient

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        recorder, numbers = self._fake_inputs.recorder, self._fake_inputs.numbers
        numbers.tracer, observer = self.rewriter, self._reads.observer
        effects = SideEffects(self._reads, lambda: self.values.has_guessed, self._defer, self._caches_to_undo)
        torch.clear_autocast_cache()
        try:
            with (
                refusing_numpys_generator(self._reads, self._writes),
                deferring(self._defer),
                converting(observer, numbers, effects.deferred | transformers_functions() | {id: self._id}),
                effects.stopping(),
                tracing.compiling(self._is_told),
                tracing.enable_python_dispatcher(),
                torch.autograd.set_multithreading_enabled(False),  # Backward runs here, where it can be observed.
                self._for_meta if self._for_meta and torch.get_default_device().type == "meta" else nullcontext(),
                recorder.fake_mode,
                recorder,
                self.rewriter,
                tracing.showing_tolist(self.rewriter),
                taking_fast_paths(self.rewriter),
                recorder.symbols.current() if recorder.symbols else nullcontext(),
                passing_for_numbers() if recorder.symbols else nullcontext(),
                self._reads.attributes.observing(),
                observer.observing(),
            ):
                yield
        finally:
            torch.clear_autocast_cache()
            numbers.tracer = None

    def _id(self, value: object) -> int:
        """In place of `id`. A stand-in's is not that of its tensor."""
        self._took_ids |= isinstance(value, tracing.FakeTensor)
        return id(value)

    def _is_told(self) -> bool:
        """Whether the code that asks is told that it is traced."""
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename == tracing.__file__:  # The flag's own methods.
            frame = frame.f_back
        is_told = self._options.report_is_compiling or not is_user_file(frame.f_code.co_filename)
        is_told |= (frame.f_back or frame).f_globals.get("__name__") in _BETTER_TOLD
        self.hid_tracing |= not is_told
        return is_told

    def _note_handler(self, line: str) -> None:
        """For an operator that may raise. A program does so only at its end, where no `except` around that is."""
        frame = sys._getframe(1)
        while line not in self._handlers and frame.f_back is not None and frame.f_code is not Tracer.run.__code__:
            if is_user_file(frame.f_code.co_filename) and is_in_try(frame):
                self._handlers[line] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back

    def _has_assigned(self, before: Contents) -> bool:
        pairs = zip(self._signature.namespaces, before, strict=True)
        return any(changed_keys(contents, contents_of(namespace)) for (_, namespace), contents in pairs)

    def _defer(self, function: Callable[..., object], args: Any, kwargs: Any, kind: str = "callback") -> None:
        if not self._is_in_backward:
            build = self._fake_inputs.build_for_call((function, args, kwargs), kind != "append", self._reads.reached)
            self._calls.append(Effect(Target.CALL, user_line(), kind, build))
        elif all(effect.place != user_line() for effect in self._calls):  # Or else a checkpointed block runs again.
            raise Untraceable(f"its backward has a {kind}. Compile a whole step, with backward() inside it.")

    def _refuse_read_lists(self) -> None:
        if read := [own.name for own in self._fake_inputs.swap.appending.values() if own.was_read]:
            raise SignatureTooNarrow([], dict.fromkeys(read, Mutation.NONE)) from None

    def _note_mutation(
        self, name: str, namespace: Namespace, key: object, before: dict[Any, Any], value: object
    ) -> None:
        mutations, walks = self._signature.call.mutations, (self._signature.call, self._signature.standing.walk)
        if isinstance(namespace, Items) and key not in before:
            name = next(
                (walk.visited[id(namespace.owner)] for walk in walks if id(namespace.owner) in walk.visited), name
            )
            self._mutations.update(
                {name: Mutation.GROWS}
                if type(namespace.owner) is list and mutations.get(name) in (None, Mutation.CHANGES)
                else {}
            )
        elif mutations.learns_numbers and join(name, key) not in mutations and holds_only_numbers(value):
            self._mutations[join(name, key)] = Mutation.CHANGES

    def _namespace_effects(self, before: Contents) -> Iterator[Effect]:
        signature = self._signature
        for value, earlier in signature.call.volatile + signature.standing.walk.volatile:
            if digest(value) != earlier and self._writes.changed_items_of(value):
                raise Untraceable(
                    f"it changes a Python {type(value).__name__}. Do that in a function that you pass to sw.callback."
                )
        for index, ((name, namespace), contents) in enumerate(zip(signature.namespaces, before, strict=True)):
            now = contents_of(namespace)
            for key in (key for key in changed_keys(contents, now) if self._writes.by_step(namespace, key)):
                if index:  # The first has the arguments themselves.
                    self._note_mutation(name, namespace, key, contents, now.get(key))
                yield Effect(
                    Target.HOLDER, index, plain_key(key), self._fake_inputs.build_for(now[key]) if key in now else None
                )

    def _dropped(self, graph: Graph, inputs: list[Input], before: Contents) -> frozenset[str]:
        """As spectral_norm drops the alias of its weight that it starts with."""
        namespaces = [namespace for _, namespace in self._signature.namespaces]
        held = {id(value) for contents in before for value in contents.values()}
        held -= {id(value) for namespace in namespaces for value in contents_of(namespace).values()}
        used = _used_values(graph)
        unused = (input.name for value, input in zip(graph.inputs, inputs, strict=True) if value not in used)
        return frozenset(name for name in unused if id(self._fake_inputs.fakes[name]) in held)

    def _holds_for_later_calls(self) -> bool:
        """Not if another thread changed what the step saw, or if the step has caught an error of its arithmetic."""
        if self.values.raised is not None:
            return False
        return not self._writes.disowned_any and self._signature.standing.is_current()


def _used_values(graph: Graph) -> set[Value]:
    return {*graph.users(), *graph.outputs, *graph.writes, *graph.writes.values()}


def _grad_effects(
    signature: Signature, fake_inputs: FakeInputs, before: dict[str, torch.Tensor | None]
) -> Iterator[Effect]:
    for name, grad in before.items():
        now = fake_inputs.fakes[name].grad
        if now is not grad:
            target = Target.GRAD if getattr(signature.tensor(name), "is_leaf", False) else Target.HISTORY
            yield Effect(target, name, None, fake_inputs.build_for(now, name))

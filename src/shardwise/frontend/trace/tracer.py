"""Running a step once on fake tensors, and leaving the user's objects as they were.

A *signature* lists the tensors, numbers and other Python values that a call can reach. The tracer swaps its tensors for
fakes, runs the step, and records the operators as a graph. It also observes what the step reads and assigns in Python.
The reads become guards, and the assignments become effects that are repeated after every run.
"""

import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from shardwise._torch import tracing
from shardwise._torch.autograd import closing_checkpoints
from shardwise._torch.plain_numbers import passing_for_numbers
from shardwise.frontend.decompositions.fast_paths import taking_fast_paths
from shardwise.frontend.decompositions.varlen import transformers_functions
from shardwise.frontend.effects.callbacks import deferring_callbacks
from shardwise.frontend.effects.mutations import Mutation, holds_only_numbers
from shardwise.frontend.effects.settings import TensorSettings
from shardwise.frontend.effects.side_effects import SideEffects
from shardwise.frontend.guards.bytecode import is_in_try
from shardwise.frontend.guards.kinds import digest, join
from shardwise.frontend.guards.namespaces import Items, Namespace, NamespaceEntry, changed_keys, contents_of
from shardwise.frontend.guards.reads import ReadTracker, guards_for
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.guards.writes import WriteTracker
from shardwise.frontend.scalars.branch_hints import BranchHints
from shardwise.frontend.scalars.conversions import replacing_builtins
from shardwise.frontend.scalars.traced import plain_key
from shardwise.frontend.scalars.values import DataDependentScalars
from shardwise.frontend.trace.backward import finish_joint_graph, trace_backward, used_values
from shardwise.frontend.trace.calls import CallRewriter, Wrapper
from shardwise.frontend.trace.captured import Captured, Effect, Target
from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.frontend.trace.lazy_outputs import make_outputs_lazy
from shardwise.frontend.trace.optimizers import TracedOptimizer
from shardwise.frontend.trace.randomness import refusing_numpys_generator
from shardwise.frontend.trace.results import holds_traced
from shardwise.frontend.trace.swap import Contents
from shardwise.ir.graph import Graph
from shardwise.ir.recorder import Untraceable, noting_failures
from shardwise.ir.roles import Input
from shardwise.ir.views import memory_order
from shardwise.source import is_user_file, user_line

# `is_compiling()` is always true for these modules. Otherwise they would cut the batch into chunks by themselves, and
# call kernels that have no fake implementation.
_ALWAYS_SEE_COMPILING = ("transformers.integrations.moe",)


class SignatureTooNarrow(Exception):
    """The step uses state that its signature lacks, or changes state in a way that the signature does not expect.

    The caller reads the signature again, with these further `entries` and `mutations`, and then traces again.
    """

    def __init__(self, entries: list[NamespaceEntry], mutations: Mapping[str, Mutation] = {}) -> None:
        self.entries = entries
        self.mutations = mutations


class TraceOptions(NamedTuple):
    """All that decides how a step is traced, besides its signature."""

    meta_device: torch.device  # The device that the fakes of meta tensors claim to be on.
    with_backward: bool = False  # Whether to add the backward from the outputs.
    falls_back: bool = False  # Whether the call runs as Python if the trace fails.
    in_package: Wrapper | None = None  # For an export, what goes around each call of a torch function.
    # Whether `torch.compiler.is_compiling()` is true outside torch. Libraries then read no values, and lose fast paths.
    report_is_compiling: bool = False
    has_lazy_outputs: bool = False  # Whether it may leave out logits and the like, until they are read.
    draws_per_rank: bool = False  # Whether each rank draws from torch's generators, as under DDP.
    variable_sizes: bool = False  # Whether sizes of the data may be symbols.
    variable_ints: bool = True  # Whether int arguments that change may be inputs of the graph.


class Tracer:
    """One run of a step on fake tensors. `hints` say which way to go at a branch on a tensor's value."""

    _reads: ReadTracker
    _writes: WriteTracker

    def __init__(self, signature: Signature, options: TraceOptions, hints: BranchHints) -> None:
        self._signature = signature
        self._options = options
        self.failures: list[BaseException] = []  # The errors that spoil the trace, even if the step has caught them.
        self.hid_tracing = False  # Whether some code asked if it is being compiled, and was told no.
        self.has_python_effects = False  # After a failure: whether the step had printed or assigned by then.
        self._handlers: dict[str, str] = {}  # As in `Captured`.
        self._deferred_calls: list[Effect] = []
        self._caches_to_undo: list[Any] = []  # Functions under `functools.cache` that the step has called.
        self._mutations: dict[str, Mutation] = {}  # The changes to state that the signature did not expect.
        self._took_ids = False  # Whether the step has called `id` on a fake tensor.
        self._used_grads = False  # Whether the step has read or set a `.grad`.
        self._is_in_backward = False
        self._undid_assignments = False

        # If backward is added to the trace, it is the caller's backward that runs the hooks.
        fake_inputs = FakeInputs(signature, options.meta_device, runs_hooks=not options.with_backward)
        self._fake_inputs = fake_inputs
        has_meta = any(tensor.device.type == "meta" for tensor in signature.tensors.values())
        self._meta_device = options.meta_device if has_meta else None
        self.values = DataDependentScalars(fake_inputs, hints, takes_random_paths=not options.falls_back)
        self.scalar_program = fake_inputs.numbers.scalar_program
        self.rewriter = CallRewriter(fake_inputs, self.values, self.failures, self._meta_device, options.in_package)
        self.rewriter.draws_per_rank = options.draws_per_rank
        fake_inputs.recorder.on_check = self._note_try_block
        fake_inputs.recorder.read = self.rewriter.read_for_operator
        fake_inputs.swap.on_append = lambda method, item: self._defer(method, (item,), {}, "append")

    def run(self, call: Callable[[], object]) -> Captured | None:
        """Trace `call`. Returns None if backward was to be added, but the step runs its own.

        Raises:
            SignatureTooNarrow: The trace must be made again, with a wider signature.
            Untraceable: The step does something that a graph cannot repeat. Its own errors pass through too.
        """
        signature, fake_inputs = self._signature, self._fake_inputs
        optimizers = [
            TracedOptimizer(name, optimizer, fake_inputs)
            for name, optimizer in signature.persistent.walk.optimizers.items()
        ]
        with fake_inputs.swap.in_place() as before, ExitStack() as stack:
            for optimizer in optimizers:
                stack.enter_context(optimizer.swapped_in())
            self._reads = reads = ReadTracker(signature)
            self._writes = writes = WriteTracker(signature, reads)
            fake_inputs.swap.by_step = writes.by_step
            fake_inputs.swap.changed_items_of = writes.changed_items_of
            fake_inputs.recorder.around_operators = self.rewriter.unobserved = reads.observer.paused
            fake_inputs.draws.follow(reads.observer)
            try:
                with noting_failures(self.failures):
                    captured = self._record(call, before, optimizers)
                self._check_append_only_lists()
                if self._took_ids and reads.reaches_addresses():
                    raise Untraceable(
                        "it looks a tensor up by its id(). Use the tensor itself, or its name, as the key."
                    )
            except BaseException as error:
                self._undid_assignments = self._has_assigned(before)
                if self._options.falls_back:
                    self.has_python_effects = bool(self._deferred_calls) or self._undid_assignments
                reads.finish(writes)
                self._check_append_only_lists()
                # The failure may be due to state that the signature lacks, such as a tensor that requires grad.
                trainable = [entry for tensor, entry in reads.tensors if tensor.requires_grad]
                if isinstance(error, (Exception, Untraceable)):
                    missing = reads.uncovered(reads.needed + trainable)
                    if missing:
                        raise SignatureTooNarrow(missing) from None
                raise
            self._undid_assignments = bool(self._caches_to_undo) and self._has_assigned(before)
            if captured is not None:
                self._mark_as_read(captured)
            guards = reads.finish(writes)
        if missing := reads.uncovered(reads.needed):
            raise SignatureTooNarrow(missing)
        if reads.undone:
            raise Untraceable(f"it changes {reads.undone[0]}. Do that in a function that you pass to sw.callback.")
        if any(holds_traced(item, lambda held: held in signature.persistent.walk.visited, 5) for item in reads.opaque):
            raise Untraceable("it stores one of its values in an opaque object. Make that call with sw.callback.")
        if self._mutations:
            raise SignatureTooNarrow([], self._mutations)
        if captured is not None:
            captured.guards = guards_for(guards, fake_inputs.adopted) if self._holds_for_later_calls() else None
            captured.outline = reads.attributes.outline(ignores_grads=self._ignores_grads(captured))
        return captured

    def discard(self) -> None:
        """Call this if the trace will not be used. It clears the caches of the memoised functions that the step called.

        Their assignments have been undone, and with a result in the cache, nothing would make them again.
        """
        if self._caches_to_undo and (self._reads.needed or self._undid_assignments):
            for function in self._caches_to_undo:
                function.cache_clear()

    def _ignores_grads(self, captured: Captured) -> bool:
        """Whether it is a module's forward that never looks at `.grad`, and so also serves calls that accumulate."""
        has_grad_inputs = any(input.name in self._signature.owners for input in captured.inputs)
        return self._options.with_backward and not (self._used_grads or has_grad_inputs)

    def _mark_as_read(self, captured: Captured) -> None:
        """Count every tensor and namespace that the trace refers to as read, however the step came by it.

        Then every signature that the trace serves has them.
        """
        attributes, signature, graph = self._reads.attributes, self._signature, captured.graph
        used, tensors = used_values(graph), signature.persistent.walk.tensors
        names = {input.name for value, input in zip(graph.inputs, captured.inputs, strict=True) if value in used}
        names.update(setting.tensor for setting in captured.settings if isinstance(setting.tensor, str))
        names.update(effect.place for effect in captured.effects if effect.target in (Target.GRAD, Target.HISTORY))
        for name in names & tensors.keys():
            attributes.reach(tensors[name])
        namespaces = signature.namespaces
        assigned = set()
        for effect in captured.effects:
            if effect.target is Target.HOLDER:
                _, namespace = namespaces[effect.place]
                attributes.reach_namespace(namespace)
                if effect.build is not None:
                    assigned.add((id(namespace), effect.key))
        attributes.finish(self._reads.codes.values(), assigned)

    def _record(
        self, call: Callable[[], object], before: Contents, optimizers: list[TracedOptimizer]
    ) -> Captured | None:
        """Run the step, and collect its graph and its effects. `before` is what the namespaces held at its start."""
        fake_inputs, rewriter = self._fake_inputs, self.rewriter
        grads = {name: fake.grad for name, fake in fake_inputs.fakes.items()}
        settings = TensorSettings(fake_inputs)
        with self._tracing():
            returned = call()
            if self.failures:
                raise self.failures[0]
        self._used_grads = rewriter.used_grads  # Noted now, since our own code below looks at gradients too.
        if self._options.with_backward and rewriter.ran_backward:
            return None

        result = fake_inputs.build_for(returned, is_returned=True)
        differentiable = [index for index, fake in enumerate(fake_inputs.output_fakes) if fake.requires_grad]
        counters: dict[str, int] = {}
        effects: list[Effect] = []
        for optimizer in optimizers:
            effects += optimizer.effects(counters)
            for name in optimizer.changed_int_settings:
                if name not in self._signature.call.mutations:
                    self._mutations[name] = Mutation.CHANGES
        effects += self._namespace_effects(before)
        effects += _grad_effects(self._signature, fake_inputs, grads)
        changed_settings = settings.changes(rewriter.retaining, rewriter.ran_backward)

        may_be_lazy = self._options.has_lazy_outputs and not changed_settings
        lazy = make_outputs_lazy(fake_inputs) if may_be_lazy else {}
        first_gradient = None
        if self._options.with_backward and any(fake.requires_grad for fake in fake_inputs.output_fakes):
            first_gradient = self._record_backward(lazy)
        graph, inputs = fake_inputs.finished_graph()
        if first_gradient is not None:
            inputs = finish_joint_graph(graph, inputs, first_gradient)
        captured = Captured(
            graph,
            inputs,
            fake_inputs.outputs,
            result,
            self.scalar_program,
            effects=effects + self._deferred_calls,
            registers=fake_inputs.registers,
            counters=counters,
            fills=fake_inputs.fills,
            adopted=fake_inputs.adopted,
            differentiable=[] if rewriter.ran_backward else differentiable,
            first_gradient=first_gradient,
            orders=_memory_orders(fake_inputs.output_fakes),
            settings=changed_settings,
            dropped=self._dropped_inputs(graph, inputs, before),
            default_guesses=frozenset(self.values.default_guesses),
            replaced_data=fake_inputs.replaced_data(),
            handlers=self._handlers,
            draws=fake_inputs.recorder.draws,
            lazy=lazy,
        )
        if (symbols := fake_inputs.recorder.symbols) is not None:
            graph.conditions = symbols.conditions()  # This comes last, since any look at a size may add a condition.
            fake_inputs.numbers.untraced = None
        return captured

    def _record_backward(self, lazy: Container[int]) -> int:
        """Add backward to the graph, with the inputs' gradients as outputs. Returns the index of the first of those."""
        before = [contents_of(namespace) for _, namespace in self._signature.namespaces]
        self._is_in_backward = True
        with self._tracing():
            gradients = trace_backward(self._fake_inputs, lazy)
            if self.failures:
                raise self.failures[0]
        # This makes outputs of the tensors that backward has stored, so that `finish_joint_graph` can refuse them.
        list(self._namespace_effects(before))
        first_gradient = len(self._fake_inputs.outputs)
        for name, gradient in gradients.items():
            self._fake_inputs.build_for(gradient, name)
        return first_gradient

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """Turn on all the modes, patches and observers under which the step's own code runs."""
        recorder, numbers = self._fake_inputs.recorder, self._fake_inputs.numbers
        observer = self._reads.observer
        numbers.tracer = self.rewriter
        effects = SideEffects(self._reads, lambda: self.values.has_guessed, self._defer, self._caches_to_undo)
        default_device: AbstractContextManager[object] = nullcontext()
        if self._meta_device is not None and torch.get_default_device().type == "meta":
            default_device = self._meta_device  # New tensors go where the fakes of the meta tensors are.
        torch.clear_autocast_cache()
        try:
            with (
                refusing_numpys_generator(self._reads, self._writes),
                deferring_callbacks(self._defer),
                replacing_builtins(observer, numbers, effects.deferred | transformers_functions() | {id: self._id}),
                effects.stopping(),
                tracing.compiling(self._reports_compiling),
                tracing.enable_python_dispatcher(),
                torch.autograd.set_multithreading_enabled(False),  # Backward runs here, where it can be observed.
                default_device,
                recorder.fake_mode,
                recorder,
                self.rewriter,
                tracing.showing_tolist(self.rewriter),
                taking_fast_paths(self.rewriter),
                recorder.symbols.current() if recorder.symbols else nullcontext(),
                passing_for_numbers() if recorder.symbols else nullcontext(),
                self._reads.attributes.observing(),
                closing_checkpoints(self.failures),
                observer.observing(),
            ):
                yield
        finally:
            torch.clear_autocast_cache()
            numbers.tracer = None

    def _id(self, value: object) -> int:
        """Takes the place of `id` in the step, to note its use on a fake, whose id is not the real tensor's."""
        if isinstance(value, tracing.FakeTensor):
            self._took_ids = True
        return id(value)

    def _reports_compiling(self) -> bool:
        """Answer the code that has called `torch.compiler.is_compiling()`, or asks in another way if it is traced."""
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename == tracing.__file__:  # Skip our own wrappers.
            frame = frame.f_back
        if self._options.report_is_compiling or not is_user_file(frame.f_code.co_filename):
            return True
        caller = frame.f_back or frame
        if caller.f_globals.get("__name__") in _ALWAYS_SEE_COMPILING:
            return True
        self.hid_tracing = True
        return False

    def _note_try_block(self, line: str) -> None:
        """Note the user's innermost `try` block, if any, around an operator that may raise when it runs.

        A program raises such errors only at its end, so that block will not catch them.
        """
        frame = sys._getframe(1)
        while line not in self._handlers and frame.f_back is not None and frame.f_code is not Tracer.run.__code__:
            if is_user_file(frame.f_code.co_filename) and is_in_try(frame):
                self._handlers[line] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back

    def _has_assigned(self, before: Contents) -> bool:
        """Whether any namespace has changed since the step began."""
        pairs = zip(self._signature.namespaces, before, strict=True)
        return any(changed_keys(contents, contents_of(namespace)) for (_, namespace), contents in pairs)

    def _defer(self, function: Callable[..., object], args: Any, kwargs: Any, kind: str = "callback") -> None:
        """Record a call, such as a callback, a print or an append, to be made after every run instead of now."""
        if not self._is_in_backward:
            detaches = kind != "append"
            build = self._fake_inputs.build_for_call((function, args, kwargs), detaches, self._reads.reached)
            self._deferred_calls.append(Effect(Target.CALL, user_line(), kind, build))
            return
        # A line that forward has deferred already is in a checkpointed block, which is running again.
        if all(effect.place != user_line() for effect in self._deferred_calls):
            raise Untraceable(f"its backward has a {kind}. Compile a whole step, with backward() inside it.")

    def _check_append_only_lists(self) -> None:
        """Ask for another trace if the step has read a list that it was expected only to append to."""
        if read := [each.name for each in self._fake_inputs.swap.appending.values() if each.was_read]:
            raise SignatureTooNarrow([], dict.fromkeys(read, Mutation.NONE)) from None

    def _note_mutation(
        self, name: str, namespace: Namespace, key: object, before: dict[Any, Any], value: object
    ) -> None:
        """Note an assignment that would give every call a new signature: one that grows a list, or stores numbers."""
        known = self._signature.call.mutations
        if isinstance(namespace, Items) and key not in before:
            for walk in (self._signature.call, self._signature.persistent.walk):
                if id(namespace.owner) in walk.visited:
                    name = walk.visited[id(namespace.owner)]
                    break
            if type(namespace.owner) is list and known.get(name) in (None, Mutation.CHANGES):
                self._mutations[name] = Mutation.GROWS
        elif known.learns_numbers and join(name, key) not in known and holds_only_numbers(value):
            self._mutations[join(name, key)] = Mutation.CHANGES

    def _namespace_effects(self, before: Contents) -> Iterator[Effect]:
        """Yield an effect for each attribute or item that the step has assigned or deleted since `before`."""
        signature = self._signature
        for value, earlier in signature.call.volatile + signature.persistent.walk.volatile:
            if digest(value) != earlier and self._writes.changed_items_of(value):
                raise Untraceable(
                    f"it changes a Python {type(value).__name__}. Do that in a function that you pass to sw.callback."
                )
        for index, ((name, namespace), contents) in enumerate(zip(signature.namespaces, before, strict=True)):
            now = contents_of(namespace)
            for key in changed_keys(contents, now):
                if not self._writes.by_step(namespace, key):
                    continue
                if index > 0:  # The first namespace has the arguments themselves.
                    self._note_mutation(name, namespace, key, contents, now.get(key))
                build = self._fake_inputs.build_for(now[key]) if key in now else None
                yield Effect(Target.HOLDER, index, plain_key(key), build)

    def _dropped_inputs(self, graph: Graph, inputs: list[Input], before: Contents) -> frozenset[str]:
        """Return the names of the inputs that the step never uses, and has removed from every namespace.

        For example, spectral_norm drops the alias of its weight that it starts with.
        """
        namespaces = [namespace for _, namespace in self._signature.namespaces]
        held_before = {id(value) for contents in before for value in contents.values()}
        held_now = {id(value) for namespace in namespaces for value in contents_of(namespace).values()}
        removed = held_before - held_now
        used = used_values(graph)
        unused = (input.name for value, input in zip(graph.inputs, inputs, strict=True) if value not in used)
        return frozenset(name for name in unused if id(self._fake_inputs.fakes[name]) in removed)

    def _holds_for_later_calls(self) -> bool:
        """Whether the trace may be used again.

        It may not if the step has caught an error of its scalar arithmetic, or another thread changed what it saw.
        """
        if self.values.raised is not None:
            return False
        return not self._writes.disowned_any and self._signature.persistent.is_current()


def _memory_orders(outputs: list[torch.Tensor]) -> dict[int, list[int]]:
    """Compute `Captured.orders`."""
    orders = {}
    for index, fake in enumerate(outputs):
        if not fake.is_contiguous() and (order := memory_order(fake.shape, fake.stride())):
            orders[index] = order
    return orders


def _grad_effects(
    signature: Signature, fake_inputs: FakeInputs, before: dict[str, torch.Tensor | None]
) -> Iterator[Effect]:
    """Yield an effect for each input whose `.grad` the step has replaced."""
    for name, grad in before.items():
        now = fake_inputs.fakes[name].grad
        if now is not grad:
            # Every fake is a leaf. If the real tensor is not, its gradient has to flow on into its history.
            target = Target.GRAD if getattr(signature.tensor(name), "is_leaf", False) else Target.HISTORY
            yield Effect(target, name, None, fake_inputs.build_for(now, name))

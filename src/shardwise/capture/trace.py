"""Running a step once on stand-ins, and leaving everything as it was."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from shardwise._torch import tracing
from shardwise._torch.symbols import passing_for_numbers
from shardwise.capture.backward import finish_joint_graph, trace_backward
from shardwise.capture.calls import READS_A_VALUE, CallRewriter
from shardwise.capture.captured import Captured, Effect, Input, Target
from shardwise.capture.namespaces import Entry, Items, changed_keys, contents_of, is_own_file
from shardwise.capture.optimizers import LentOptimizer
from shardwise.capture.randomness import refusing_other_generators
from shardwise.capture.reads import Reads, guards_for
from shardwise.capture.settings import TensorSettings
from shardwise.capture.signature import Signature
from shardwise.capture.stand_ins import StandIns
from shardwise.capture.swap import Contents
from shardwise.capture.walk import digest
from shardwise.capture.writes import Writes
from shardwise.comm import interrupts
from shardwise.errors import CaptureError
from shardwise.graph.ir import Graph
from shardwise.graph.recorder import Untraceable
from shardwise.graph.views import memory_order
from shardwise.source import is_user_file, refusal


class SignatureTooNarrow(Exception):
    """The step uses state that its signature lacks. Read it again with `entries`, and capture it again."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries


def capture(
    call: Callable[[], object],
    signature: Signature,
    meta_device: torch.device,
    definition: str,
    with_backward: bool = False,
) -> Captured:
    """Trace `call`, which reads its arguments from the signature's objects. `definition` is the function's `file:line`.

    `with_backward` adds the backward from its outputs, unless it runs one itself.
    """
    try:
        grad_enabled = torch.is_grad_enabled()
        # torch aborts if an exception leaves some of its callbacks. A second Ctrl-C ends a loop that calls no torch.
        with interrupts.held(most=1), torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            captured = _Attempt(signature, meta_device, True).run(call) if with_backward and grad_enabled else None
            captured = captured or _Attempt(signature, meta_device, False).run(call)
    except SignatureTooNarrow:
        raise
    except Exception as error:
        raise CaptureError(_explain(error, signature, definition)) from error
    assert captured is not None
    return captured


class _Attempt:
    _reads: Reads
    _writes: Writes

    def __init__(self, signature: Signature, meta_device: torch.device, with_backward: bool) -> None:
        self._signature, self._with_backward = signature, with_backward
        # With backward traced apart, it is the caller's backward that runs the hooks.
        self._stand_ins = stand_ins = StandIns(signature, meta_device, runs_hooks=not with_backward)
        self._for_meta = meta_device if any(t.device.type == "meta" for t in signature.tensors.values()) else None
        self._rewriter = CallRewriter(stand_ins.scalar, stand_ins.adopt, stand_ins.recorder.redirect, self._for_meta)

    def run(self, call: Callable[[], object]) -> Captured | None:
        """None if backward was asked for, but the call runs its own."""
        signature, stand_ins = self._signature, self._stand_ins
        optimizers = [LentOptimizer(*named, stand_ins) for named in signature.standing.walk.optimizers.items()]
        with stand_ins.swap.in_place() as before, ExitStack() as lent:
            for optimizer in optimizers:
                lent.enter_context(optimizer.lent())
            self._reads = reads = Reads(signature)
            self._writes = writes = Writes(signature, reads)
            stand_ins.swap.by_step, stand_ins.recorder.around_operators = writes.by_step, reads.observer.paused
            stand_ins.draws.follow(reads.observer)
            try:
                captured = self._record(call, before, optimizers)
            except BaseException as error:
                reads.finish(writes.by_step)
                trainable = [entry for tensor, entry in reads.tensors if tensor.requires_grad]
                if isinstance(error, Exception) and (wanted := reads.uncovered(reads.needed + trainable)):
                    raise SignatureTooNarrow(wanted) from None
                raise
            guards = reads.finish(writes.by_step)
        if wanted := reads.uncovered(reads.needed):
            raise SignatureTooNarrow(wanted)
        if captured is not None:
            captured.guards = guards_for(guards, stand_ins.adopted) if self._holds_for_later_calls() else None
        return captured

    def _record(self, call: Callable[[], object], before: Contents, optimizers: list[LentOptimizer]) -> Captured | None:
        stand_ins, rewriter = self._stand_ins, self._rewriter
        grads = {name: fake.grad for name, fake in stand_ins.fakes.items()}
        settings = TensorSettings(stand_ins)
        with self._tracing():
            returned = call()
        if self._with_backward and rewriter.ran_backward:
            return None
        result = stand_ins.build_for(returned, is_returned=True)
        differentiable = [index for index, fake in enumerate(stand_ins.output_fakes) if fake.requires_grad]
        counters: dict[str, int] = {}
        effects = [effect for optimizer in optimizers for effect in optimizer.effects(counters)]
        effects += self._namespace_effects(before)
        effects += _grad_effects(self._signature, stand_ins, grads)
        changed_settings = settings.changes(rewriter.retaining, rewriter.ran_backward)
        first_gradient = None
        if self._with_backward and any(fake.requires_grad for fake in stand_ins.output_fakes):
            first_gradient = self._record_backward()
        graph, inputs = stand_ins.finished_graph()
        if first_gradient is not None:
            inputs = finish_joint_graph(graph, inputs, first_gradient)
        captured = Captured(
            graph,
            inputs,
            stand_ins.outputs,
            result,
            stand_ins.arithmetic,
            effects,
            stand_ins.registers,
            counters,
            stand_ins.fills,
            stand_ins.adopted,
            [] if rewriter.ran_backward else differentiable,
            first_gradient,
            {
                index: order
                for index, fake in enumerate(stand_ins.output_fakes)
                if not fake.is_contiguous() and (order := memory_order(fake.shape, fake.stride()))
            },
            changed_settings,
            self._dropped(graph, inputs, before),
        )
        if (symbols := stand_ins.recorder.symbols) is not None:  # Last, since any look at a size may add one.
            graph.conditions, stand_ins.arithmetic.untraced = symbols.conditions(), None
        return captured

    def _record_backward(self) -> int:
        """Gives the index of the first gradient among the outputs."""
        before = [contents_of(namespace) for _, namespace in self._signature.namespaces]
        with self._tracing():
            gradients = trace_backward(self._stand_ins)
        list(self._namespace_effects(before))  # What backward stores becomes outputs, to be checked.
        first_gradient = len(self._stand_ins.outputs)
        for name, gradient in gradients.items():
            self._stand_ins.build_for(gradient, name)
        return first_gradient

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        recorder, arithmetic = self._stand_ins.recorder, self._stand_ins.arithmetic
        arithmetic.torch_call = self._rewriter.call
        torch.clear_autocast_cache()
        try:
            with (
                refusing_other_generators(self._reads, self._writes),
                tracing.compiling(),
                tracing.enable_python_dispatcher(),
                torch.autograd.set_multithreading_enabled(False),  # Backward runs here, where it can be observed.
                self._for_meta if self._for_meta and torch.get_default_device().type == "meta" else nullcontext(),
                recorder.fake_mode,
                recorder,
                self._rewriter,
                recorder.symbols.current() if recorder.symbols else nullcontext(),
                passing_for_numbers(is_own_file) if recorder.symbols else nullcontext(),
                self._reads.observer.observing(),
            ):
                yield
        finally:
            torch.clear_autocast_cache()
            arithmetic.torch_call = None

    def _namespace_effects(self, before: Contents) -> Iterator[Effect]:
        signature = self._signature
        for value, earlier in signature.call.volatile + signature.standing.walk.volatile:
            if digest(value) != earlier and self._writes.changed_items_of(value):
                raise Untraceable(
                    f"it changes a Python {type(value).__name__}. Return the value, and store it outside."
                )
        for index, ((name, namespace), contents) in enumerate(zip(signature.namespaces, before, strict=True)):
            now = contents_of(namespace)
            for key in (key for key in changed_keys(contents, now) if self._writes.by_step(namespace, key)):
                if isinstance(namespace, Items) and len(now) != len(contents):
                    raise Untraceable(
                        f"it changes the length of the list {name}. Return the value, and append outside."
                    )
                yield Effect(Target.HOLDER, index, key, self._stand_ins.build_for(now[key]) if key in now else None)

    def _dropped(self, graph: Graph, inputs: list[Input], before: Contents) -> frozenset[str]:
        """As spectral_norm drops the alias of its weight that it starts with."""
        namespaces = [namespace for _, namespace in self._signature.namespaces]
        held = {id(value) for contents in before for value in contents.values()}
        held -= {id(value) for namespace in namespaces for value in contents_of(namespace).values()}
        used = {*graph.users(), *graph.outputs, *graph.writes, *graph.writes.values()}
        unused = (input.name for value, input in zip(graph.inputs, inputs, strict=True) if value not in used)
        return frozenset(name for name in unused if id(self._stand_ins.fakes[name]) in held)

    def _holds_for_later_calls(self) -> bool:
        """Not if another thread changed what the step saw, or may have worked for it on the real tensors."""
        in_threading = {code.co_name for code in self._reads.codes.values() if code.co_filename == threading.__file__}
        waited = not in_threading.isdisjoint(("wait", "join"))
        if self._stand_ins.read_by_other_threads and waited:
            if self._stand_ins.adopted:
                raise Untraceable("it has another thread compute with its tensors. Do that work in the step's own.")
            return False
        return not self._writes.disowned_any and self._signature.standing.is_current(self._signature.standing.roots)


def _grad_effects(
    signature: Signature, stand_ins: StandIns, before: dict[str, torch.Tensor | None]
) -> Iterator[Effect]:
    for name, grad in before.items():
        now = stand_ins.fakes[name].grad
        if now is not grad:
            target = Target.GRAD if getattr(signature.tensor(name), "is_leaf", False) else Target.HISTORY
            yield Effect(target, name, None, stand_ins.build_for(now, name))


def _explain(error: Exception, signature: Signature, definition: str) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    places = [f"{frame.filename}:{frame.lineno}" for frame in frames[:1] + frames[1:][-1:]] or [definition]
    by_gpu = {tensor.device: name for name, tensor in signature.tensors.items() if tensor.device.type == "cuda"}
    if isinstance(error, Untraceable):
        reason = str(error)
    elif len(by_gpu) > 1:
        reason = (
            f"{' and '.join(f'{name} is on {device}' for device, name in by_gpu.items())}. A rank has one GPU: move "
            "the model and the data with .to(sw.device()), before you make the optimizer."
        )
    elif isinstance(error, tracing.DataDependentOutputException):
        reason = READS_A_VALUE
    elif isinstance(error, tracing.DynamicOutputShapeException):
        reason = (
            f"the shape of the result of {error.func} depends on the data, as with nonzero, unique or indexing by a "
            "mask. Keep the shape fixed with torch.where or masked_fill, or do this part outside."
        )
    elif isinstance(error, tracing.UnsupportedOperatorException):
        reason = (
            f"{error.func} cannot run without data. Do this part outside, or, if the operator is your own, give it a "
            "fake kernel with torch.library.register_fake."
        )
    else:
        reason = (
            f"it raised {type(error).__name__}: {error}\n"
            "If the function runs without sw.compile, move this part out of it and pass the result in."
        )
    return refusal(reason, places)

"""Running a step once on stand-ins, and leaving everything as it was."""

import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from shardwise._torch import tracing
from shardwise.capture.backward import finish_joint_graph, trace_backward
from shardwise.capture.calls import READS_A_VALUE, CallRewriter
from shardwise.capture.captured import Captured, Effect, Target
from shardwise.capture.holders import Holder, Items
from shardwise.capture.optimizers import LentOptimizer
from shardwise.capture.stand_ins import StandIns
from shardwise.capture.survey import Survey
from shardwise.capture.swap import Contents
from shardwise.capture.walk import digest
from shardwise.errors import CaptureError
from shardwise.graph.recorder import Untraceable
from shardwise.graph.views import memory_order
from shardwise.source import is_user_file, refusal

TRACE_SEED = 0x5EED_0F_7ACE  # Fixed, so that random operators get the same numbers on every rank.


def capture(
    call: Callable[[], Any], survey: Survey, meta_device: torch.device, definition: str, with_backward: bool = False
) -> Captured:
    """Trace `call`, which reads its arguments from the surveyed objects. `definition` is the function's `file:line`.

    `with_backward` adds the backward from its outputs, unless it runs one itself.
    """
    try:
        grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            joint = with_backward and grad_enabled and _capture(call, survey, meta_device, True)
            return joint or _capture(call, survey, meta_device, False)
    except Exception as error:
        raise CaptureError(_explain(error, definition)) from error


def _capture(call: Callable[[], Any], survey: Survey, meta_device: torch.device, with_backward: bool) -> Any:
    """None if backward was asked for, but the call runs its own."""
    stand_ins = StandIns(survey, meta_device, runs_hooks=not with_backward)  # Or else the caller's backward does.
    recorder = stand_ins.recorder
    rewriter = CallRewriter(stand_ins.scalar, stand_ins.adopt, recorder.redirect)
    stand_ins.arithmetic.torch_call = rewriter.call
    optimizers = [LentOptimizer(*named, stand_ins) for named in survey.standing.walk.optimizers.items()]
    grads = {name: fake.grad for name, fake in stand_ins.fakes.items()}
    counters: dict[str, int] = {}
    first_gradient = None
    with stand_ins.swap.in_place() as before, ExitStack() as lent:
        for optimizer in optimizers:
            lent.enter_context(optimizer.lent())
        with _tracing_modes(), recorder.fake_mode, recorder, rewriter:
            returned = call()
        result = stand_ins.build_for(returned, is_returned=True)
        differentiable = [index for index, fake in enumerate(stand_ins.output_fakes) if fake.requires_grad]
        effects = [effect for optimizer in optimizers for effect in optimizer.effects(counters)]
        effects += _holder_effects(survey, stand_ins, before)
        effects += _grad_effects(survey, stand_ins, grads)
        if with_backward and rewriter.ran_backward:
            return None
        if with_backward and any(fake.requires_grad for fake in stand_ins.output_fakes):
            before = [dict(holder.items()) for _, holder in survey.holders]
            with _tracing_modes(), recorder.fake_mode, recorder, rewriter:
                gradients = trace_backward(stand_ins)
            list(_holder_effects(survey, stand_ins, before))  # What backward stores becomes outputs, to be checked.
            first_gradient = len(stand_ins.outputs)
            for name, gradient in gradients.items():
                stand_ins.build_for(gradient, name)
    graph, inputs = stand_ins.finished_graph()
    if first_gradient is not None:
        inputs = finish_joint_graph(graph, inputs, first_gradient)
    stand_ins.arithmetic.torch_call = None
    return Captured(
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
    )


@contextmanager
def _tracing_modes() -> Iterator[None]:
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    torch.default_generator.manual_seed(TRACE_SEED)
    torch.clear_autocast_cache()
    try:
        # Backward runs on this thread, where the source line can be found.
        with tracing.compiling(), tracing.enable_python_dispatcher(), torch.autograd.set_multithreading_enabled(False):
            yield
        if torch.initial_seed() != TRACE_SEED:
            raise Untraceable("it calls torch.manual_seed. Seed before the call instead.")
        if random.getstate() != python_state or str(np.random.get_state()) != str(numpy_state):
            raise Untraceable(
                "it draws from Python's or NumPy's random numbers, which would be drawn only once. Use torch.rand, "
                "or draw outside and pass the number in."
            )
    finally:
        torch.clear_autocast_cache()
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _holder_effects(survey: Survey, stand_ins: StandIns, before: Contents) -> Iterator[Effect]:
    for value, earlier in survey.call.volatile + survey.standing.walk.volatile:
        if digest(value) != earlier:
            raise Untraceable(f"it changes a Python {type(value).__name__}. Return the value, and store it outside.")
    for index, ((name, holder), contents) in enumerate(zip(survey.holders, before, strict=True)):
        for key in _changed_keys(holder, contents):
            if isinstance(holder, Items) and len(holder) != len(contents):
                raise Untraceable(f"it changes the length of the list {name}. Return the value, and append outside.")
            yield Effect(Target.HOLDER, index, key, stand_ins.build_for(holder[key]) if key in set(holder) else None)


def _changed_keys(holder: Holder, before: dict[Any, Any]) -> list[Any]:
    now = dict(holder.items())
    return [key for key in before | now if key not in before or key not in now or before[key] is not now[key]]


def _grad_effects(survey: Survey, stand_ins: StandIns, before: dict[str, torch.Tensor | None]) -> Iterator[Effect]:
    for name, grad in before.items():
        now = stand_ins.fakes[name].grad
        if now is not grad:
            target = Target.GRAD if getattr(survey.tensor(name), "is_leaf", False) else Target.HISTORY
            yield Effect(target, name, None, stand_ins.build_for(now, name))


def _explain(error: Exception, definition: str) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    places = [f"{frame.filename}:{frame.lineno}" for frame in frames[:1] + frames[1:][-1:]] or [definition]
    if isinstance(error, Untraceable):
        reason = str(error)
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

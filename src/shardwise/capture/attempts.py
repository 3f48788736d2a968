"""Capturing a step: as many attempts as it takes, and the error if none succeeds."""

import traceback
from collections.abc import Callable
from contextlib import nullcontext

import torch

from shardwise._torch import tracing
from shardwise.capture.bytecode import is_raising
from shardwise.capture.calls import READS_MEMORY
from shardwise.capture.captured import Captured
from shardwise.capture.decisions import Guide
from shardwise.capture.interception import intercepting
from shardwise.capture.namespaces import is_own_file
from shardwise.capture.signature import Signature
from shardwise.capture.trace import Attempt, Manner, SignatureTooNarrow
from shardwise.comm import interrupts
from shardwise.errors import CaptureError
from shardwise.graph.recorder import Untraceable
from shardwise.source import is_user_file, refusal

_MOST_FLIPS = 16


class StepRaised(Exception):
    """The step raises `error` by itself on the path that the call takes, as an `assert` on a tensor does."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Failed(Exception):
    def __init__(self, attempt: Attempt, error: Exception) -> None:
        self.attempt, self.error = attempt, error

    @property
    def is_certain(self) -> bool:
        return not self.attempt.values.guessed and not self.attempt.texts.lacks_values

    @property
    def is_the_steps_own(self) -> bool:
        if self.error is self.attempt.values.raised:
            return True
        last = self.error.__traceback__
        while last is not None and last.tb_next is not None:
            last = last.tb_next
        code = last.tb_frame.f_code if last and self.attempt.arithmetic.decisions else None
        return bool(last and code and is_user_file(code.co_filename) and is_raising(code, last.tb_lasti))


def capture(
    call: Callable[[], object],
    signature: Signature,
    meta_device: torch.device,
    definition: str,
    with_backward: bool = False,
    guide: Guide = Guide(),  # noqa: B008
    may_run: bool = False,
) -> Captured:
    """Trace `call`, which reads its arguments from the signature's objects. `definition` is the function's `file:line`.

    `with_backward` adds the backward from its outputs, unless it runs one itself. If the step fails on a guessed path,
    and the result `may_run`, that is an unfinished trace, whose run tells whether the guess was right.
    """
    grad_enabled = torch.is_grad_enabled()

    def attempt(guide: Guide, manner: Manner, with_backward: bool = with_backward and grad_enabled) -> Captured:
        while True:
            with intercepting() if manner.intercepts else nullcontext():
                own = Attempt(signature, meta_device, with_backward, guide, manner)
                try:
                    captured = own.run(call)
                except SignatureTooNarrow:
                    raise
                except Exception as error:
                    if not own.rewriter.noted_any:
                        raise _Failed(own, error) from error
            if not own.rewriter.noted_any:
                if captured is not None and own.misled_a_library and _library_needs_a_value(captured):
                    return attempt(guide, manner._replace(tells_libraries=True), with_backward)
                return captured or attempt(guide, manner, False)

    # torch aborts if an exception leaves some of its callbacks. A second Ctrl-C ends a loop that calls no torch.
    with interrupts.held(most=1), torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        try:
            return attempt(guide, Manner())
        except _Failed as failure:
            first = failure
        captured = None if first.is_certain and first.is_the_steps_own else _otherwise(attempt, guide, first)
        if captured is not None:
            return captured
        if may_run and not first.is_certain:
            return first.attempt.unfinished()
    if first.is_certain and first.is_the_steps_own:
        raise StepRaised(first.error)
    raise CaptureError(_explain(first.error, signature, definition)) from first.error


def _otherwise(attempt: Callable[[Guide, Manner], Captured], guide: Guide, failure: _Failed) -> Captured | None:
    """With the last guess reversed, as often as that leads further; then in a plainer manner."""
    manners = [Manner(True, True)] * failure.attempt.misled_a_library
    manners += [Manner(False, bool(manners))] * failure.attempt.was_intercepted
    manners, flipped = [] if failure.is_the_steps_own else manners, guide.flipped
    while len(flipped) < _MOST_FLIPS:
        path = failure.attempt.arithmetic.path
        places = [place for place in failure.attempt.values.guessed if type(path[place].outcome) is bool]
        if not places or places[-1] <= max(flipped, default=-1):
            break
        flipped |= {places[-1]}
        try:
            return attempt(guide._replace(flipped=flipped), Manner())
        except _Failed as later:
            failure = later
    for manner in manners:
        try:
            return attempt(guide, manner)
        except _Failed:
            pass
    return None


def _library_needs_a_value(captured: Captured) -> bool:
    """An int would take a trace for each value, where the library may have a way around that."""
    path = captured.arithmetic.path
    return any(type(outcome) is not bool and not is_own_file(line.rpartition(":")[0]) for line, outcome in path)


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
        reason = READS_MEMORY
    elif isinstance(error, tracing.DynamicOutputShapeException):
        reason = (
            f"the shape of the result of {error.func} depends on the data, as with unique. Keep the "
            "shape fixed with torch.where or masked_fill, or do this part outside."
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

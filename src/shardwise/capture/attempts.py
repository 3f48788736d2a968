"""Capturing a step: as many attempts as it takes, and the error if none succeeds."""

import traceback
from collections.abc import Callable

import torch

from shardwise._torch import tracing
from shardwise.capture.bytecode import is_raising
from shardwise.capture.calls import READS_MEMORY
from shardwise.capture.captured import Captured
from shardwise.capture.decisions import Guide
from shardwise.capture.signature import Signature
from shardwise.capture.trace import Attempt, SignatureTooNarrow, TraceOptions
from shardwise.comm import interrupts
from shardwise.errors import CaptureError, TraceError
from shardwise.graph.recorder import ForOneDevice, Untraceable
from shardwise.source import is_user_file, refusal


class StepRaised(Exception):
    """The step raises `error` by itself on the path that the call takes, as an `assert` on a tensor does."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def capture(
    call: Callable[[], object],
    signature: Signature,
    definition: str,
    options: TraceOptions,
    guide: Guide = Guide(),  # noqa: B008
) -> Captured:
    """Trace `call`, which reads its arguments from the signature's objects. `definition` is the function's `file:line`.

    If that fails after some code has asked whether it is being compiled, it is tried once more with the answer yes.
    """
    grad_enabled = torch.is_grad_enabled()
    options = options._replace(with_backward=options.with_backward and grad_enabled)
    # torch aborts if an exception leaves some of its callbacks. A second Ctrl-C ends a loop that calls no torch.
    with interrupts.held(most=1), torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        first, outcome = _attempt(call, signature, options, guide)
        if isinstance(outcome, BaseException) and _is_the_steps_own(outcome, first):
            raise StepRaised(outcome)
        if first.hid_tracing and (isinstance(outcome, BaseException) or _needs_an_int(outcome)):
            _, second = _attempt(call, signature, options._replace(reports_tracing=True), guide)
            outcome = second if isinstance(second, Captured) else outcome
    if isinstance(outcome, Captured):
        return outcome
    raise _refusal(outcome, signature, definition) from outcome


def _attempt(
    call: Callable[[], object], signature: Signature, options: TraceOptions, guide: Guide
) -> tuple[Attempt, Captured | BaseException]:
    attempt = Attempt(signature, options, guide)
    try:
        captured = attempt.run(call)
    except SignatureTooNarrow:
        attempt.discard()
        raise
    except (Exception, Untraceable, SystemExit) as error:
        attempt.discard()
        if any(frame.f_code is interrupts.deliver.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise  # A handler of a signal raised it.
        return attempt, attempt.failures[0] if attempt.failures else error
    if captured is None:  # It runs its own backward.
        attempt.discard()
        return _attempt(call, signature, options._replace(with_backward=False), guide)
    return attempt, captured


def _is_the_steps_own(error: BaseException, attempt: Attempt) -> bool:
    """Whether the step's values are known to lead to this error, and its Python has done nothing on the way."""
    if attempt.values.has_guessed or attempt.has_python_effects or not isinstance(error, Exception):
        return False
    if error is attempt.values.raised:
        return True
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not attempt.arithmetic.decisions:
        return False
    return is_user_file(last.tb_frame.f_code.co_filename) and is_raising(last.tb_frame.f_code, last.tb_lasti)


def _needs_an_int(captured: Captured) -> bool:
    """An int from a tensor takes a trace for each value. Code that knows of tracing may have a way around that."""
    return any(type(outcome) is not bool for _, outcome in captured.arithmetic.path)


def _refusal(error: BaseException, signature: Signature, definition: str) -> CaptureError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    places = [f"{frame.filename}:{frame.lineno}" for frame in frames[:1] + frames[1:][-1:]]
    places = places or [getattr(error, "place", None) or definition]
    by_gpu = {tensor.device: name for name, tensor in signature.tensors.items() if tensor.device.type == "cuda"}
    if isinstance(error, Untraceable):
        return (CaptureError if isinstance(error, ForOneDevice) else TraceError)(refusal(str(error), places))
    if len(by_gpu) > 1:
        reason = (
            f"{' and '.join(f'{name} is on {device}' for device, name in by_gpu.items())}. A rank has one GPU: move "
            "the model and the data with .to(sw.device()), before you make the optimizer."
        )
        return CaptureError(refusal(reason, places))
    if isinstance(error, tracing.DataDependentOutputException):
        reason = READS_MEMORY
    elif isinstance(error, tracing.DynamicOutputShapeException):
        reason = (
            f"the shape of the result of {error.func} depends on the data. To keep the shape fixed, use torch.where "
            "or masked_fill."
        )
    elif isinstance(error, tracing.UnsupportedOperatorException):
        reason = (
            f"{error.func} cannot run without data. If the operator is your own, give it a fake kernel with "
            "torch.library.register_fake."
        )
    else:
        reason = f"it raised {type(error).__name__}: {error}"
    return TraceError(refusal(reason, places))

"""One attempt to trace a step, and the error that explains a failure to the user."""

import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch

from shardwise._torch import tracing
from shardwise.comm import interrupts
from shardwise.errors import CaptureError, TraceError
from shardwise.frontend.guards.bytecode import is_raising
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.scalars.branch_hints import BranchHints
from shardwise.frontend.trace.calls import READS_MEMORY
from shardwise.frontend.trace.captured import Captured
from shardwise.frontend.trace.tracer import SignatureTooNarrow, TraceOptions, Tracer
from shardwise.ir.recorder import ForOneDevice, Untraceable
from shardwise.source import capture_error_message, is_user_file


class StepRaised(Exception):
    """The step raises `error` by itself on the path that the call takes, as an `assert` on a tensor does."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Attempt(NamedTuple):
    """How one run of a step on fake tensors ended."""

    options: TraceOptions
    captured: Captured | None = None
    error: CaptureError | None = None  # Why the step could not be captured.
    runs_own_backward: bool = False  # Backward was to be added to the trace, but the step calls it itself.
    hid_tracing_from_library: bool = False  # Some code asked whether it is being compiled, and was told no.

    def result(self) -> Captured:
        """Return the captured step, or raise the error."""
        if self.error is not None:
            raise self.error
        assert self.captured is not None
        return self.captured


def capture(
    call: Callable[[], object], signature: Signature, definition: str, options: TraceOptions, hints: BranchHints
) -> Attempt:
    """Trace `call` once. It reads its arguments from the signature's objects. `definition` is its `file:line`.

    Raises:
        SignatureTooNarrow: The step uses state that the signature lacks.
        StepRaised: The step raises an error by itself, as it would in eager PyTorch.
    """
    grad_enabled = torch.is_grad_enabled()
    # torch aborts if an exception leaves some of its callbacks, so signals wait for the next call of a torch function.
    # A second Ctrl-C is not held back, so that it can end a loop that makes no such call.
    with interrupts.held(most=1), torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        tracer = Tracer(signature, options._replace(with_backward=options.with_backward and grad_enabled), hints)
        try:
            captured = tracer.run(call)
        except SignatureTooNarrow:
            tracer.discard()
            raise
        except (Exception, Untraceable, SystemExit) as error:
            tracer.discard()
            if _comes_from_a_signal_handler(error):
                raise
            cause = tracer.failures[0] if tracer.failures else error
        else:
            if captured is None:
                tracer.discard()
                return Attempt(options, runs_own_backward=True)
            return Attempt(options, captured, hid_tracing_from_library=tracer.hid_tracing)
    # Code that is told of tracing may take a path that eager would not, so its errors prove nothing.
    if not options.report_is_compiling and _would_raise_in_eager(cause, tracer):
        raise StepRaised(cause)
    refused = _explain_failure(cause, signature, definition)
    refused.__cause__ = cause
    return Attempt(options, error=refused, hid_tracing_from_library=tracer.hid_tracing)


def _comes_from_a_signal_handler(error: BaseException) -> bool:
    return any(frame.f_code is interrupts.deliver.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def _would_raise_in_eager(error: BaseException, tracer: Tracer) -> bool:
    """Whether the step's values are known to lead to this error, and its Python has done nothing on the way.

    The error must come from arithmetic on those values, or from a `raise` in the user's code after a branch on them.
    """
    if tracer.values.has_guessed or tracer.has_python_effects or not isinstance(error, Exception):
        return False
    if error is tracer.values.raised:
        return True
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not tracer.scalar_program.decisions:
        return False
    return is_user_file(last.tb_frame.f_code.co_filename) and is_raising(last.tb_frame.f_code, last.tb_lasti)


def _explain_failure(error: BaseException, signature: Signature, definition: str) -> CaptureError:
    """Turn the cause of a failed trace into the user's error. After a `TraceError`, the call may run as Python."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    if len(frames) > 2:
        frames = [frames[0], frames[-1]]
    places = [f"{frame.filename}:{frame.lineno}" for frame in frames]
    if not places:
        places = [getattr(error, "place", None) or definition]
    if isinstance(error, ForOneDevice):
        return CaptureError(capture_error_message(str(error), places))
    if isinstance(error, Untraceable):
        return TraceError(capture_error_message(str(error), places))
    by_gpu = {tensor.device: name for name, tensor in signature.tensors.items() if tensor.device.type == "cuda"}
    if len(by_gpu) > 1:
        reason = (
            f"{' and '.join(f'{name} is on {device}' for device, name in by_gpu.items())}. A rank has one GPU: move "
            "the model and the data with .to(sw.device()), before you make the optimizer."
        )
        return CaptureError(capture_error_message(reason, places))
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
    return TraceError(capture_error_message(reason, places))

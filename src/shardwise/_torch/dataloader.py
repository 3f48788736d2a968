"""Private names behind a DataLoader's worker processes."""

import functools
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data._utils import signal_handling

from shardwise._torch.patching import patch_for_process


def is_worker_loop(function: object) -> bool:
    """Whether a process with this target is a worker of torch's DataLoader, or of torchdata's copy of that."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return package in ("torch", "torchdata") and getattr(function, "__name__", None) == "_worker_loop"


def after_worker_sets_handlers(then: Callable[[], None]) -> None:
    """Call `then` once the worker loop that is about to start in this process has set its signal handlers.

    The loop's first act is to install handlers in C, which would replace any that we had set before.
    """
    set_handlers = signal_handling._set_worker_signal_handlers

    def set_both() -> None:
        set_handlers()
        then()

    patch_for_process(signal_handling, "_set_worker_signal_handlers", set_both)


def around_worker_starts(start_worker: Callable[[Any, Callable[[Any], None]], None]) -> None:
    """From now on, start each DataLoader worker by calling `start_worker(process, start)`.

    Torch offers no hook there, so this wraps `multiprocessing`'s `Process.start`. Other processes start as usual.
    """
    start = BaseProcess.start

    @functools.wraps(start)
    def start_any(process: Any) -> None:
        if is_worker_loop(getattr(process, "_target", None)):
            start_worker(process, start)
        else:
            start(process)

    patch_for_process(BaseProcess, "start", start_any)

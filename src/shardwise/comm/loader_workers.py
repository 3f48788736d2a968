"""Keeps a DataLoader's workers alive when a preemption is announced by a signal (a *notice*; see `notices.py`).

Launchers signal a rank's whole process group. If a worker died of that signal, torch would raise in the rank before it
could save. So workers ignore the notice, and end when their parent says so or has ended.

Only a worker itself can change its signal handlers, and a training loop starts its workers before it first calls
`sw.should_stop`. So `multiprocessing`'s `Process.start` is wrapped when shardwise is imported. Other processes pass
through unchanged.
"""

import functools
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardwise._torch.dataloader import after_worker_sets_handlers, around_worker_starts
from shardwise.comm import notices

_PARENT_POLL_SECONDS = 0.5
_SECONDS_TO_DIE = 5.0


def protect_loader_workers() -> None:
    """Make the DataLoader workers that start from here on ignore notices."""
    around_worker_starts(_start_worker)


def _start_worker(process: Any, start: Callable[[Any], None]) -> None:
    """Start a DataLoader's worker with the original `start`, in such a way that no notice can end it."""
    if (process._start_method or multiprocessing.get_start_method()) not in ("fork", "spawn"):
        # A fork server is left alone. It would die of the notice, and it also starts processes that are not workers.
        start(process)
        return
    process._target = functools.partial(_run_worker, os.getpid(), process._target)
    # The worker inherits the mask, also through exec. So a notice waits until the worker is ready for it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, notices.SIGNALS)
    try:
        start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Both torch and multiprocessing's exit handler end workers by this method, which would send SIGTERM.
    process._popen.terminate = functools.partial(_kill, weakref.proxy(process._popen))


def _kill(worker: Any) -> None:
    """End a worker with SIGKILL, since it ignores SIGTERM."""
    with suppress(RuntimeError):  # Torch's handler of SIGCHLD raises it, if it finds the worker dead before we do.
        worker.kill()
        worker.wait(_SECONDS_TO_DIE)


def _run_worker(parent: int, loop: Callable[..., None], *args: object, **kwargs: object) -> None:
    after_worker_sets_handlers(_ignore_notices)
    threading.Thread(target=_exit_with_parent, args=(parent,), name="shardwise-parent", daemon=True).start()
    loop(*args, **kwargs)


def _ignore_notices() -> None:
    """Make this worker ignore notices, by means of a handler.

    `SIG_IGN` or a signal mask would be inherited by any programs that the dataset runs.
    """
    notices.listen()
    for number in notices.SIGNALS:
        signal.siginterrupt(number, False)  # A system call in a C library then restarts, and does not fail.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, notices.SIGNALS)


def _exit_with_parent(parent: int) -> None:
    """End this worker once its parent has gone.

    Torch checks on the parent only between batches, and then waits for a queue that nobody reads.
    """
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)

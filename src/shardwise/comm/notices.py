"""Counts *notices*: the signals, SIGTERM and SIGUSR1, by which a scheduler announces that it will preempt the job.

After `listen`, these signals no longer end the process, so it can save first. `sw.should_stop` reads the count.
"""

import os
import signal
import threading
from types import FrameType
from typing import Any

from shardwise.comm import interrupts

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_received: list[int] = []
_previous_handlers: dict[int, Any] = {}
_forking = threading.local()  # While a thread forks, `mask` is the signal mask to restore afterwards.


def listen() -> None:
    """Install the handlers that count notices, unless they are installed already."""
    for number in SIGNALS:
        if number not in _previous_handlers:
            _previous_handlers[number] = signal.signal(number, _record_notice)


def count() -> int:
    """Return how many notices this process has received."""
    return len(_received)


def _record_notice(number: int, frame: FrameType | None) -> None:
    _received.append(number)


# A forked child inherits our handlers, and `terminate()` would not end it. So it gets the earlier ones back. Until it
# has them the signals are blocked, or one that came at once would be lost.


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS) if _previous_handlers else None


def _restore_mask() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _stop_listening_in_child() -> None:
    interrupts.release_in_child()
    for number, handler in _previous_handlers.items():
        if signal.getsignal(number) is _record_notice:
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _previous_handlers.clear()
    _received.clear()
    _restore_mask()


os.register_at_fork(before=_before_fork, after_in_parent=_restore_mask, after_in_child=_stop_listening_in_child)

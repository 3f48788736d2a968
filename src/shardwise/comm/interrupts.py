"""Delays signals during a call, so that Ctrl-C, or a handler that saves a checkpoint, never finds half a step.

Inside `held`, our handler replaces the Python handlers of SIGINT, SIGTERM and SIGUSR1. It only records each signal.
`deliver` runs the user's handlers for the recorded ones.
"""

# The public `signal` module turns each result into an enum, which makes a call ten times as slow.
import _signal  # type: ignore[import-not-found]
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

# How long a signal is held while this rank waits for another, and how long it waits for a signal that others have had.
PATIENCE_SECONDS = 2.0

_SIGNALS: tuple[int, ...] = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGUSR1)

_user_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}  # Those that ours has replaced.
_held_signals: list[tuple[int, FrameType | None, float]] = []  # Each signal's number, frame and time of arrival.
_max_held = 0.0  # If more signals than this arrive, they are delivered at once.


@contextmanager
def held(most: float = math.inf) -> Iterator[None]:
    """Hold signals back until the block ends, or until more than `most` have arrived. Blocks may nest.

    Python runs handlers only in the main thread, so in any other thread this does nothing.
    """
    if not _is_main_thread():
        yield
        return
    global _max_held
    is_outermost = not _user_handlers
    outer_max_held = _max_held
    try:
        _max_held = most
        if is_outermost:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    _user_handlers[number] = handler
                    _signal.signal(number, _handle)
        yield
    finally:
        try:
            _max_held = outer_max_held
            if _held_signals and not outer_max_held:
                deliver()
        finally:
            if is_outermost:
                for number in list(_user_handlers):
                    replaced = _signal.signal(number, _user_handlers[number])
                    if replaced is not _handle:  # The block has installed a handler of its own, which must stay.
                        _signal.signal(number, replaced)
                    del _user_handlers[number]


@contextmanager
def allowed() -> Iterator[None]:
    """Let signals through, even inside `held`. This is for long work that changes no state, such as compiling."""
    with held(most=0) if _user_handlers else nullcontext():
        deliver()
        yield


def wait_for_signal() -> bool:
    """Return whether a signal is being held. If none is, first wait up to `PATIENCE_SECONDS` for one."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while _max_held and _is_main_thread() and not _held_signals and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(_held_signals) and _is_main_thread()


def deliver_if_overdue(waiting_since: float) -> None:
    """Deliver the held signals if there are several, or if one has been held too long during this wait.

    Call this while waiting for other ranks, since such a wait may never end.
    """
    if not _held_signals:
        return
    if len(_held_signals) > 1 or time.monotonic() - max(waiting_since, _held_signals[0][2]) > PATIENCE_SECONDS:
        deliver()


def is_pending() -> bool:
    """Return whether a signal is being held."""
    return bool(_held_signals)


def deliver() -> None:
    """Run the user's handler once for each kind of signal that is being held. Only the main thread does so."""
    if _held_signals and _is_main_thread():
        signals = {number: frame for number, frame, _ in _held_signals}
        _held_signals.clear()
        for number, frame in signals.items():
            _user_handlers[number](number, frame)


def release_in_child() -> None:
    """Restore the user's handlers in a forked child. If it was forked inside `held`, it may never leave that block."""
    for number, handler in _user_handlers.items():
        if _signal.getsignal(number) is _handle:
            _signal.signal(number, handler)
    _user_handlers.clear()
    _held_signals.clear()


def _handle(number: int, frame: FrameType | None) -> None:
    _held_signals.append((number, frame, time.monotonic()))
    if len(_held_signals) > _max_held:
        deliver()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

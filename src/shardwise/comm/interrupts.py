"""Holding signals back during a call, so that Ctrl-C, or a handler that saves, never finds half a step."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

PATIENCE_SECONDS = 2.0  # How long a held signal waits for another rank, and a rank for a signal that others have had.

_SIGNALS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}  # The user's, while ours stands in.
_held: list[tuple[int, FrameType | None, float]] = []
_most_held = 0.0  # Any further signal is handled at once.


@contextmanager
def held(most: float = math.inf) -> Iterator[None]:
    """Python's handlers run when the block ends. They only ever run in the main thread."""
    if not _is_main_thread():
        yield
        return
    is_outermost = not _handlers
    try:
        with _holding(most):
            for number in _SIGNALS if is_outermost else ():
                if callable(handler := signal.getsignal(number)):
                    _handlers[number] = handler
                    signal.signal(number, _handle)
            yield
    finally:
        for number in list(_handlers) if is_outermost else ():
            if (replaced := signal.signal(number, _handlers[number])) is not _handle:
                signal.signal(number, replaced)
            del _handlers[number]


@contextmanager
def allowed() -> Iterator[None]:
    """For long work that changes no state."""
    if not _is_main_thread():
        yield
        return
    with _holding(0):
        deliver()
        yield


def arrives() -> bool:
    """Whether a signal is being held, or soon is."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while _most_held and _is_main_thread() and not _held and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(_held) and _is_main_thread()


def deliver_if_overdue(waiting_since: float) -> None:
    """In a wait for other ranks, which may never end."""
    if len(_held) > 1 or (_held and time.monotonic() - max(waiting_since, _held[0][2]) > PATIENCE_SECONDS):
        deliver()


def deliver() -> None:
    if _held and _is_main_thread():
        signals = {number: frame for number, frame, _ in _held}
        _held.clear()
        for number, frame in signals.items():
            _handlers[number](number, frame)


@contextmanager
def _holding(most: float) -> Iterator[None]:
    global _most_held
    before, _most_held = _most_held, most
    try:
        yield
    finally:
        _most_held = before
        if not before:
            deliver()


def _handle(number: int, frame: FrameType | None) -> None:
    _held.append((number, frame, time.monotonic()))
    if len(_held) > _most_held:
        deliver()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

"""Holding signals back during a call, so that Ctrl-C, or a handler that saves, never finds half a step."""

import _signal  # type: ignore[import-not-found]  # `signal` turns each result into an enum, at ten times the cost.
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

PATIENCE_SECONDS = 2.0  # How long a held signal waits for another rank, and a rank for a signal that others have had.

_SIGNALS: tuple[int, ...] = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGUSR1)

_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}  # The user's, while ours stands in.
_held: list[tuple[int, FrameType | None, float]] = []
_most_held = 0.0  # Any further signal is handled at once.


@contextmanager
def held(most: float = math.inf) -> Iterator[None]:
    """Python's handlers run when the block ends. They only ever run in the main thread."""
    if not _is_main_thread():
        yield
        return
    global _most_held
    is_outermost, before = not _handlers, _most_held
    try:
        _most_held = most
        for number in _SIGNALS if is_outermost else ():
            if callable(handler := _signal.getsignal(number)):
                _handlers[number] = handler
                _signal.signal(number, _handle)
        yield
    finally:
        try:
            _most_held = before
            if _held and not before:
                deliver()
        finally:
            for number in list(_handlers) if is_outermost else ():
                if (replaced := _signal.signal(number, _handlers[number])) is not _handle:
                    _signal.signal(number, replaced)
                del _handlers[number]


@contextmanager
def allowed() -> Iterator[None]:
    """For long work that changes no state."""
    with held(most=0) if _handlers else nullcontext():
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


def is_pending() -> bool:
    return bool(_held)


def deliver() -> None:
    if _held and _is_main_thread():
        signals = {number: frame for number, frame, _ in _held}
        _held.clear()
        for number, frame in signals.items():
            _handlers[number](number, frame)


def release_in_child() -> None:
    """A process that was forked while signals were held may never leave that block."""
    for number, handler in _handlers.items():
        if _signal.getsignal(number) is _handle:
            _signal.signal(number, handler)
    _handlers.clear()
    _held.clear()


def _handle(number: int, frame: FrameType | None) -> None:
    _held.append((number, frame, time.monotonic()))
    if len(_held) > _most_held:
        deliver()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

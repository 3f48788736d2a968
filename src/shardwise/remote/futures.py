"""The futures in which the workers' answers reach the user."""

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from shardwise.errors import Error, RankError

log = logging.getLogger("shardwise.remote")


class _CallbackThread(threading.local):
    """Marks the channel's threads. They complete futures and run their callbacks, so they must never wait for one."""

    is_current = False


callback_thread = _CallbackThread()


class Future(concurrent.futures.Future[Any]):
    """A `concurrent.futures.Future` that can also be awaited, and cannot be cancelled.

    `what` names its result in error messages. With `must_be_seen`, an error that nobody has asked for is logged when
    the future is freed.
    """

    _unseen_error: "_UnseenError | None" = None
    on_error_seen: Callable[[], object] | None = None  # If `must_be_seen`: called when someone gets the error.
    _value: tuple[Any, ...] = ()  # Holds the result once there is one, so that it can be read without a lock.

    def __init__(self, what: str, must_be_seen: bool = False) -> None:
        super().__init__()
        self._what, self._must_be_seen = what, must_be_seen

    def cancel(self) -> bool:
        return False

    def result(self, timeout: float | None = None) -> Any:
        try:
            if timeout is not None or callback_thread.is_current:
                self.exception(timeout)
            return self._value[0] if self._value else super().result()
        finally:
            if self._unseen_error:
                self._note_error_seen(self._unseen_error)
            del self  # The error's traceback would hold this frame, and so keep the caller's Refs alive in a cycle.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout != 0 and callback_thread.is_current and not self.done():
            raise Error(f"a future's callback cannot wait for {self._what}. Add another callback to that future.")
        try:
            error = super().exception(timeout)
        except concurrent.futures.TimeoutError:
            raise concurrent.futures.TimeoutError(f"{self._what} is not ready after {timeout:g} s") from None
        if self._unseen_error:
            self._note_error_seen(self._unseen_error)
        return error

    def _note_error_seen(self, unseen: "_UnseenError") -> None:
        unseen.must_report = False
        if self.on_error_seen is not None:
            self.on_error_seen()

    def fail(self, error: BaseException) -> None:
        """Complete the future with an error, unless it is complete already."""
        if self._must_be_seen and not self.done():
            self._unseen_error = _UnseenError(self._what, error)
        with suppress(concurrent.futures.InvalidStateError):
            self.set_exception(error)

    def succeed(self, value: object) -> None:
        """Complete the future with a result, unless it is complete already."""
        try:
            self.set_result(value)
            self._value = (value,)
        except concurrent.futures.InvalidStateError:
            pass

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self).__await__()


class _UnseenError:
    """Logs a future's error when it is freed with that future, unless someone has seen the error."""

    def __init__(self, what: str, error: BaseException) -> None:
        self.what, self.error, self.must_report = what, error, True

    def __del__(self) -> None:
        if self.must_report:
            report_unseen(self.what, self.error)


def report_unseen(what: str, error: BaseException) -> None:
    log.error("%s failed, and nothing asked for its result", what, exc_info=error)


def join_futures(parts: Sequence[Future], whole: Future, combine: Callable[[list[Any]], Any] = list) -> Future:
    """Complete `whole` with `combine` of the parts' results, or with the first error among them. Returns `whole`.

    A `RankError` that a worker raised may only be a consequence of another worker's error. So it is used only once all
    parts are done, and none has failed in another way.
    """
    count = len(parts)  # The callback must not hold the parts themselves.
    outcomes: dict[int, Any] = {}
    rank_errors: dict[int, BaseException] = {}

    def on_done(index: int, part: "concurrent.futures.Future[Any]") -> None:
        error = part.exception()
        if isinstance(error, RankError) and error.__cause__ is not None:
            rank_errors[index] = error
        elif error is not None:
            whole.fail(error)
            return
        outcomes[index] = None if error else part.result()
        if len(outcomes) < count:
            return
        if rank_errors:
            whole.fail(rank_errors[min(rank_errors)])
        else:
            whole.succeed(combine([outcomes[index] for index in range(count)]))

    if not parts:
        whole.succeed(combine([]))
    for index, part in enumerate(parts):
        part.add_done_callback(partial(on_done, index))
    return whole

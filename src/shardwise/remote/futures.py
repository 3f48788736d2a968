"""The future that every answer from a worker arrives in."""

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
completing = threading.local()  # `here` is set in the threads that complete futures, and so run their callbacks.


class Future(concurrent.futures.Future[Any]):
    """Can be awaited, and cannot be cancelled. If `must_be_seen`, an error that nobody asked for is logged."""

    def __init__(self, what: str, must_be_seen: bool = False) -> None:
        super().__init__()
        self._what, self._must_be_seen = what, must_be_seen
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Any:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # The error's traceback would hold this frame, and so keep the caller's Refs alive in a cycle.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout != 0 and hasattr(completing, "here") and not self.done():
            raise Error(f"a future's callback cannot wait for {self._what}. Add another callback to that future.")
        try:
            error = super().exception(timeout)
        except concurrent.futures.TimeoutError:
            raise concurrent.futures.TimeoutError(f"{self._what} is not ready after {timeout:g} s") from None
        self._must_be_seen = False
        return error

    def fail(self, error: BaseException) -> None:
        """The first outcome stands."""
        with suppress(concurrent.futures.InvalidStateError):
            self.set_exception(error)

    def succeed(self, value: Any) -> None:
        with suppress(concurrent.futures.InvalidStateError):
            self.set_result(value)

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self).__await__()

    def __del__(self) -> None:
        if self._must_be_seen and self.done() and (error := self.exception(0)) is not None:
            report_unseen(self._what, error)


def report_unseen(what: str, error: BaseException) -> None:
    log.error("%s failed, and nothing asked for its result", what, exc_info=error)


def joined(parts: Sequence[Future], whole: Future, combine: Callable[[list[Any]], Any] = list) -> Future:
    """Completes `whole` from its parts. A worker's `RankError` may only echo another's error, so that one waits."""
    outcomes: dict[int, Any] = {}
    echoes: dict[int, BaseException] = {}

    def on_done(index: int, part: Any) -> None:
        error = part.exception()
        if isinstance(error, RankError) and error.__cause__ is not None:
            echoes[index] = error
        elif error is not None:
            whole.fail(error)
            return
        outcomes[index] = None if error else part.result()
        if len(outcomes) == count and echoes:
            whole.fail(echoes[min(echoes)])
        elif len(outcomes) == count:
            whole.succeed(combine([outcomes[index] for index in range(count)]))

    if not (count := len(parts)):
        whole.succeed(combine([]))
    for index, part in enumerate(parts):
        part.add_done_callback(partial(on_done, index))
    return whole

"""The driver's bookkeeping: what it has asked of each worker, which answers are due, and which workers are lost.

`wire.py` lists the messages that it sends and handles.
"""

import threading
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from shardwise.comm.remote_error import RemoteError
from shardwise.errors import Error, RankError
from shardwise.remote.channel import Channel
from shardwise.remote.futures import Future, callback_thread, report_unseen
from shardwise.remote.links import AutogradLinks
from shardwise.remote.payload import unpack_one
from shardwise.remote.wire import DRIVER, MAX_WAITING_BYTES

_CLOSED = "the cluster is closed, and its values are gone"
_HANG_UP_SECONDS = 2


class Driver:
    """The driver's record of its workers, and its handlers for their messages.

    It also limits how much work may wait at a worker. Each task has a *weight* in bytes, which `charge` adds when the
    task is sent, and which the worker gives back with a "room" message.
    """

    def __init__(self, channel: Channel, size: int, explain_loss: Callable[[int], str]) -> None:
        """`explain_loss` returns a description of what became of a worker whose connection has broken."""
        self.size = size
        self.send, self.send_all = channel.send, channel.send_all
        self.links = AutogradLinks(DRIVER, self.send)
        self.lost: dict[int, str] = {}  # Why each lost worker was given up.
        self.is_closed = False
        # Tasks get their numbers, and are sent, under this lock. So all workers see them in one order.
        self.lock = threading.RLock()
        self.numbers = count()
        self.on_failure: Callable[[], None] = lambda: None  # Called when a worker is lost or the cluster closes.
        self.handlers: dict[str, Callable[..., None]] = {
            "copy": self._on_copy,
            "room": self._on_room,
            "release": self.links.release,
            "unseen": lambda error: report_unseen(f"a call on worker {error.rank}", error.rebuild()),
            "cut": self._on_cut,
            "stopped": self._on_stopped,
        }
        self._channel, self._explain_loss = channel, explain_loss
        self._changed = threading.Condition(self.lock)
        self._awaited: dict[int, tuple[int, Future]] = {}  # The worker and the future of each unanswered `ask`.
        self._waiting_bytes = [0] * size
        self._stopped: set[int] = set()

    def start(self) -> None:
        self._channel.start(self.handlers, self._on_broken, self._on_fault)

    def wait_for_room(self, ranks: Iterable[int]) -> None:
        """Wait until these workers can take more tasks. The caller must hold `lock`.

        A future's callback does not wait, since it runs in the very thread that would receive the "room" message.
        """
        for rank in ranks:
            while self._waiting_bytes[rank] >= MAX_WAITING_BYTES and not self._must_not_wait(rank):
                self._changed.wait()
        if self.is_closed:
            raise Error(_CLOSED)

    def charge(self, rank: int, weight: int) -> None:
        """Count a task's weight as waiting at this worker."""
        self._waiting_bytes[rank] += weight

    def ask(self, rank: int, what: str, kind: str, *body: object) -> Future:
        """Send a worker a message of this `kind`, and return the future of its answer. `what` names that in errors."""
        future = Future(what)
        with self.lock:
            if (error := self.failure_of([rank])) is None:
                number = next(self.numbers)
                self._awaited[number] = rank, future
                self.send_all([(rank, (kind, number, *body))])
                return future
        future.fail(error)
        return future

    def failure_of(self, ranks: Iterable[int]) -> Exception | None:
        """Return the error for work that needs these workers, if one is lost or the cluster is closed."""
        if self.lost:
            for rank in ranks:
                if rank in self.lost:
                    return RankError(self.lost[rank])
        return Error(_CLOSED) if self.is_closed else None

    def close(self, timeout: float | None) -> None:
        """Give the workers `timeout` seconds to finish their tasks. Then hang up, and fail the remaining futures."""
        try:
            with self.lock:
                self.send_all([(rank, ("stop",)) for rank in range(self.size)])
                if not callback_thread.is_current:
                    self._changed.wait_for(lambda: len(self._stopped | set(self.lost)) == self.size, timeout)
        finally:
            self.is_closed = True
            self._channel.close(_HANG_UP_SECONDS)
            self._fail_waiters()
            self.links.gates.clear()

    def _must_not_wait(self, rank: int) -> bool:
        return self.is_closed or rank in self.lost or callback_thread.is_current

    def _on_copy(self, number: int, rank: int, copy: Any) -> None:
        """Complete the future of an `ask`. `copy` is an error, or (payload, gate keys, whether to acknowledge it)."""
        if not isinstance(copy, RemoteError) and copy[2]:
            self.send(rank, ("taken", number, DRIVER))
        awaited = self._awaited.pop(number, None)
        if awaited is None:
            return
        _, future = awaited
        if isinstance(copy, RemoteError):
            future.fail(copy.rebuild())
            return
        try:
            value = unpack_one(copy[0])
        except Exception as error:
            future.fail(error)
        else:
            future.succeed(value)

    def _on_room(self, rank: int, weight: int) -> None:
        with self.lock:
            self._waiting_bytes[rank] -= weight
            self._changed.notify_all()

    def _on_stopped(self, rank: int) -> None:
        with self.lock:
            self._stopped.add(rank)
            self._changed.notify_all()

    def _on_broken(self, rank: int) -> None:
        if rank not in self.lost and not self.is_closed:
            self._mark_lost(rank, f"worker {rank} {self._explain_loss(rank)}")

    def _on_fault(self, error: BaseException) -> None:
        for rank in range(self.size):
            self._mark_lost(rank, f"worker {rank} is out of reach, since the driver's messaging failed with {error!r}")

    def _on_cut(self, witness: int, rank: int) -> None:
        """Give up on `rank`, to which the worker `witness` has lost its connection, but only after a delay.

        Usually `rank` has died, which the driver is about to see for itself and can describe better.
        """

        def lose() -> None:
            if witness not in self.lost:
                self._mark_lost(rank, f"worker {rank} can no longer be reached from worker {witness}")

        timer = threading.Timer(_HANG_UP_SECONDS, lose)
        timer.daemon = True
        timer.start()

    def _mark_lost(self, rank: int, reason: str) -> None:
        """Give up on a worker, tell all workers so, and fail whatever needs it."""
        with self.lock:
            if rank in self.lost or self.is_closed:
                return
            self.lost[rank] = reason
            self.send_all([(other, ("lost", rank, reason)) for other in range(self.size)])
        self.links.forget(rank)
        self._fail_waiters()

    def _fail_waiters(self) -> None:
        """Wake the threads that wait, and fail each future that can no longer get its answer."""
        with self.lock:
            self._changed.notify_all()
            awaited = list(self._awaited.items())
        for number, (rank, future) in awaited:
            if (error := self.failure_of([rank])) is not None:
                self._awaited.pop(number, None)
                future.fail(error)
        self.on_failure()

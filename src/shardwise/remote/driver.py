"""The driver's books: what it has asked of each worker, what is still to come back, and who is lost."""

import threading
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from shardwise.comm.remote_error import RemoteError
from shardwise.errors import Error, RankError
from shardwise.remote.channel import Channel
from shardwise.remote.futures import Future, completing, report_unseen
from shardwise.remote.links import Links
from shardwise.remote.payload import unpack_one
from shardwise.remote.wire import DRIVER, MOST_WAITING_BYTES

_CLOSED = "the cluster is closed, and its values are gone"
_HANG_UP_SECONDS = 2


class Driver:
    def __init__(self, channel: Channel, size: int, explain_loss: Callable[[int], str]) -> None:
        """`explain_loss` says what became of a worker whose connection broke."""
        self.size, self.send, self.send_all = size, channel.send, channel.send_all
        self.links = Links(DRIVER, self.send)
        self.lost: dict[int, str] = {}
        self.is_closed = False
        # Tasks get their numbers, and are sent, under this lock. So all workers see them in one order.
        self.lock = threading.RLock()
        self.numbers = count()
        self.on_failure: Callable[[], None] = lambda: None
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
        self._awaited: dict[int, tuple[int, Future]] = {}
        self._waiting_bytes = [0] * size
        self._stopped: set[int] = set()

    def start(self) -> None:
        self._channel.start(self.handlers, self._on_broken, self._on_fault)

    def wait_for_room(self, ranks: Iterable[int]) -> None:
        """With the lock held. A callback goes on at once, since its thread is the one that hears of room."""
        for rank in ranks:
            while self._waiting_bytes[rank] >= MOST_WAITING_BYTES and not self._is_beyond_waiting(rank):
                self._changed.wait()
        if self.is_closed:
            raise Error(_CLOSED)

    def charge(self, rank: int, weight: int) -> None:
        self._waiting_bytes[rank] += weight

    def ask(self, rank: int, what: str, kind: str, *body: object) -> Future:
        """The future of a worker's answer to a message."""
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
        """The error for whatever needs these workers, if it cannot have them."""
        for rank in ranks if self.lost else ():
            if rank in self.lost:
                return RankError(self.lost[rank])
        return Error(_CLOSED) if self.is_closed else None

    def close(self, timeout: float | None) -> None:
        try:
            with self.lock:
                self.send_all([(rank, ("stop",)) for rank in range(self.size)])
                if not completing.here:
                    self._changed.wait_for(lambda: len(self._stopped | set(self.lost)) == self.size, timeout)
        finally:
            self.is_closed = True
            self._channel.close(_HANG_UP_SECONDS)
            self._fail_waiters()
            self.links.gates.clear()

    def _is_beyond_waiting(self, rank: int) -> bool:
        return self.is_closed or rank in self.lost or completing.here

    def _on_copy(self, number: int, rank: int, copy: Any) -> None:
        if not isinstance(copy, RemoteError) and copy[2]:
            self.send(rank, ("taken", number, DRIVER))
        if (awaited := self._awaited.pop(number, None)) is None:
            return
        if isinstance(copy, RemoteError):
            awaited[1].fail(copy.rebuild())
            return
        try:
            value = unpack_one(copy[0])
        except Exception as error:
            awaited[1].fail(error)
        else:
            awaited[1].succeed(value)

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
            self._lose(rank, f"worker {rank} {self._explain_loss(rank)}")

    def _on_fault(self, error: BaseException) -> None:
        for rank in range(self.size):
            self._lose(rank, f"worker {rank} is out of reach, since the driver's messaging failed with {error!r}")

    def _on_cut(self, witness: int, rank: int) -> None:
        """Usually `rank` has died, which the driver is about to see for itself."""

        def lose() -> None:
            if witness not in self.lost:
                self._lose(rank, f"worker {rank} can no longer be reached from worker {witness}")

        timer = threading.Timer(_HANG_UP_SECONDS, lose)
        timer.daemon = True
        timer.start()

    def _lose(self, rank: int, reason: str) -> None:
        with self.lock:
            if rank in self.lost or self.is_closed:
                return
            self.lost[rank] = reason
            self.send_all([(other, ("lost", rank, reason)) for other in range(self.size)])
        self.links.forget(rank)
        self._fail_waiters()

    def _fail_waiters(self) -> None:
        with self.lock:
            self._changed.notify_all()
            awaited = list(self._awaited.items())
        for number, (rank, future) in awaited:
            if (error := self.failure_of([rank])) is not None:
                self._awaited.pop(number, None)
                future.fail(error)
        self.on_failure()

"""A worker's mail: whichever thread has nothing else to do reads it, and hands each message to its handler."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import zmq

from shardwise.errors import RankError
from shardwise.remote import wire
from shardwise.remote.wire import DRIVER, Address, Message

_TICK_SECONDS = 0.02
_AWAKE_SECONDS = 4e-4  # The next message often comes this soon, and a core that sleeps is slow to wake.
_IDLE_MILLISECONDS = 200


class Mailbox:
    """The main thread reads while it waits, which saves waking another. A helper reads while that runs a call."""

    def __init__(self, rank: int, addresses: list[Address], inbox: zmq.Socket, outlet: zmq.Socket) -> None:
        self.rank, self.size = rank, len(addresses)
        self.lock = threading.RLock()  # Held by handlers, and for the sockets.
        self.handlers: dict[str, Callable[..., None]] = {}
        self.lost: dict[int, str] = {}  # What became of each worker that the driver has given up.
        self._addresses, self._inbox, self._outlet = addresses, inbox, outlet
        self._receiver = wire.Receiver(inbox)
        self._driver: bytes | None = None
        self._outbox: deque[tuple[int, Message]] = deque()
        self._has_mail_for_workers = False
        inbox.rcvtimeo = _IDLE_MILLISECONDS

    def send(self, process: int, message: Message) -> None:
        """Goes with the next `flush`. Safe in any thread, and in `__del__`."""
        self._outbox.append((process, message))
        if process != DRIVER:
            self._has_mail_for_workers = True

    def flush(self, answers_to_keep: int = 0) -> None:
        """That many messages may stay a little longer, if all are for the driver."""
        if len(self._outbox) <= answers_to_keep and not self._has_mail_for_workers:
            return
        with self.lock:
            self._has_mail_for_workers = False
            while outbox := self._outbox:
                for process, batch in wire.batches([outbox.popleft() for _ in range(len(outbox))]).items():
                    if process == self.rank:
                        self._handle(b"", batch)
                    elif process != DRIVER:
                        wire.send(self._outlet, wire.name_of(process), batch)
                    elif self._driver is not None:
                        wire.send(self._inbox, self._driver, batch)

    def until(self, condition: Callable[[], Any], needed: Iterable[int] = ()) -> None:
        """Serve messages until the condition holds. Raises if a worker that is `needed` for that is lost."""
        with self.lock:
            while not condition():
                if self._outbox:
                    self.flush()
                    continue
                for rank in needed if self.lost else ():
                    if rank in self.lost:
                        raise RankError(self.lost[rank])
                awake_until = time.perf_counter() + _AWAKE_SECONDS
                while not self._receiver.has_mail() and time.perf_counter() < awake_until:
                    os.sched_yield()
                try:
                    self._handle(*self._receiver.receive())
                except zmq.Again:
                    continue

    def help(self, stopping: threading.Event, chore: Callable[[], None]) -> None:
        while not stopping.wait(_TICK_SECONDS):
            chore()
            if self.lock.acquire(blocking=False):
                try:
                    while self._receiver.has_mail():
                        self._handle(*self._receiver.receive())
                    self.flush()
                finally:
                    self.lock.release()

    def _handle(self, sender: bytes, batch: list[Message]) -> None:
        for message in batch:
            if (handler := self.handlers.get(kind := message[0])) is not None:
                handler(*message[1:])
            elif self._driver is not None:
                wire.send(self._inbox, sender, [("taken",)])
            else:  # A driver first asks one worker for all addresses, and then attaches to each.
                wire.send(self._inbox, sender, [("workers", self._addresses)])
                self._driver = sender if kind == "attach" else None

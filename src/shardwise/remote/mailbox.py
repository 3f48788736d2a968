"""Sends and receives a worker's messages. Whichever of two threads is free reads them, and calls their handlers."""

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
# How long to poll before blocking. The next message often comes this soon, and a core that sleeps is slow to wake.
_AWAKE_SECONDS = 4e-4
_IDLE_MILLISECONDS = 200


class WorkerMailbox:
    """A worker's incoming and outgoing messages. `handlers` has the function for each kind of message.

    The main thread reads messages whenever it waits (`wait_until`), which saves waking another thread. While it runs a
    call, a helper thread reads them instead (`run_helper`).
    """

    def __init__(self, rank: int, addresses: list[Address], inbox: zmq.Socket, outlet: zmq.Socket) -> None:
        self.rank, self.size = rank, len(addresses)
        self.lock = threading.RLock()  # Held while a handler runs, and while a socket is in use.
        self.handlers: dict[str, Callable[..., None]] = {}
        self.lost: dict[int, str] = {}  # What became of each worker that the driver has given up.
        self._addresses, self._inbox, self._outlet = addresses, inbox, outlet
        self._receiver = wire.Receiver(inbox)
        self._driver: bytes | None = None  # The driver's routing id, once one has attached.
        self._outbox: deque[tuple[int, Message]] = deque()
        self._has_mail_for_workers = False
        inbox.rcvtimeo = _IDLE_MILLISECONDS

    def send(self, process: int, message: Message) -> None:
        """Queue a message, which leaves with the next `flush`. This is safe in any thread, and in `__del__`."""
        self._outbox.append((process, message))
        if process != DRIVER:
            self._has_mail_for_workers = True

    def flush(self, answers_to_keep: int = 0) -> None:
        """Send the queued messages. If all are for the driver, up to `answers_to_keep` may wait for a larger batch."""
        if len(self._outbox) <= answers_to_keep and not self._has_mail_for_workers:
            return
        with self.lock:
            self._has_mail_for_workers = False
            while outbox := self._outbox:
                for process, batch in wire.group_by_process([outbox.popleft() for _ in range(len(outbox))]).items():
                    if process == self.rank:
                        self._handle(b"", batch)
                    elif process != DRIVER:
                        wire.send(self._outlet, wire.routing_id(process), batch)
                    elif self._driver is not None:
                        wire.send(self._inbox, self._driver, batch)

    def wait_until(self, condition: Callable[[], Any], needed: Iterable[int] = ()) -> None:
        """Handle messages until the condition holds. Raise `RankError` if one of the `needed` workers is lost."""
        with self.lock:
            while not condition():
                if self._outbox:
                    self.flush()
                    continue
                if self.lost:
                    for rank in needed:
                        if rank in self.lost:
                            raise RankError(self.lost[rank])
                awake_until = time.perf_counter() + _AWAKE_SECONDS
                while not self._receiver.has_mail() and time.perf_counter() < awake_until:
                    os.sched_yield()
                try:
                    self._handle(*self._receiver.receive())
                except zmq.Again:
                    continue

    def run_helper(self, stopping: threading.Event, chore: Callable[[], None]) -> None:
        """Run the helper thread. At each tick it calls `chore`, and handles messages if the main thread is not."""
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
            kind = message[0]
            handler = self.handlers.get(kind)
            if handler is not None:
                handler(*message[1:])
            elif self._driver is not None:  # A second driver is turned away.
                wire.send(self._inbox, sender, [("taken",)])
            else:  # A driver first asks one worker for all addresses, and then attaches to each.
                wire.send(self._inbox, sender, [("workers", self._addresses)])
                self._driver = sender if kind == "attach" else None

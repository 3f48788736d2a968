"""The driver's ZeroMQ sockets, and the threads that use them.

Once the cluster has started, the user's threads only put messages on a queue and never touch a socket. So Ctrl-C cannot
cut a message in half.
"""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import chain

import zmq

from shardwise.errors import Error, RankError
from shardwise.remote import wire
from shardwise.remote.futures import callback_thread
from shardwise.remote.keys import Keys
from shardwise.remote.wire import Address, Message

Handler = Callable[..., None]

_TICK_SECONDS = 0.02
_MAX_SENDS_PER_BATCH = 4096
_BEATS_PER_TIMEOUT = 10


class Channel:
    """The driver's connections to all workers.

    It has three to each: the *outlet* sends messages, the *inlet* receives them, and the *pulse* carries only
    heartbeats. Call `ask_for_addresses`, then `attach`, and then `start`.
    """

    def __init__(self, keys: Keys, heartbeat_timeout: float) -> None:
        self._keys = keys
        self._context = wire.open_context()
        self._sockets = ExitStack()
        self._outlet = self._sockets.enter_context(wire.open_outlet(self._context))
        self._inlet = self._sockets.enter_context(wire.open_outlet(self._context))
        # Heartbeats have a connection of their own, or they would wait behind large tensors on a slow link.
        self._pulse = self._sockets.enter_context(wire.open_socket(self._context, zmq.SUB))
        self._pulse.heartbeat_timeout = min(int(heartbeat_timeout * 1000), 2**31 - 1)
        self._pulse.heartbeat_ivl = max(1, self._pulse.heartbeat_timeout // _BEATS_PER_TIMEOUT)
        self._pulse.subscribe(b"")
        self._monitors = [wire.Monitor(socket) for socket in (self._outlet, self._inlet, self._pulse)]
        for monitor in self._monitors:
            self._sockets.enter_context(monitor.socket)
        self._ranks: dict[str, int] = {}  # The worker at each endpoint.
        self._threads: list[threading.Thread] = []
        self._outbox: queue.SimpleQueue[Sequence[tuple[int, Message]] | None] = queue.SimpleQueue()
        self.send_all = self._outbox.put  # Queues (rank, message) pairs. It is atomic, and safe in `__del__`.

    def send(self, rank: int, message: Message) -> None:
        self.send_all([(rank, message)])

    def ask_for_addresses(self, endpoint: str, deadline: float, check: Callable[[], None]) -> list[Address]:
        """Get all workers' addresses from the first worker. That may not be listening yet, so try until the deadline.

        `check` is called meanwhile, and raises if the worker will never listen.
        """
        while time.monotonic() < deadline:
            with wire.open_outlet(self._context) as socket, (monitor := wire.Monitor(socket)).socket:
                wire.connect(socket, self._keys, 0, endpoint)
                wire.send(socket, wire.routing_id(0), [("hello",)])
                events: set[int] = set()
                while time.monotonic() < deadline and wire.UNREACHABLE not in events:
                    if socket.poll(int(_TICK_SECONDS * 1000)):
                        return self._read_answer(socket, endpoint)
                    check()
                    events.update(event for _, event in monitor.events())
                    if wire.DISCONNECTED in events:
                        raise RankError(f"{endpoint} hung up. Is it a shardwise worker, and is the secret the same?")
        raise RankError(f"no worker answered at {endpoint}. Start `shardwise worker` there, or raise the timeout.")

    def attach(self, endpoints: list[tuple[str, str]], deadline: float) -> None:
        """Connect to each worker's inbox and pulse, and become its driver."""
        for rank, (inbox, pulse) in enumerate(endpoints):
            self._ranks |= {inbox: rank, pulse: rank}
            self._keys.connect(self._pulse, pulse)
            for socket in (self._outlet, self._inlet):
                wire.connect(socket, self._keys, rank, inbox)
        inboxes = [inbox for inbox, _ in endpoints]
        pulses = [pulse for _, pulse in endpoints]
        missing = [list(inboxes), list(inboxes), pulses]  # What the outlet, the inlet and the pulse have yet to reach.
        for monitor, absent in zip(self._monitors, missing, strict=True):
            while absent:
                for endpoint, event in monitor.events(_TICK_SECONDS):
                    if event != wire.CONNECTED:
                        raise self._unreachable_error(endpoint)
                    absent.remove(endpoint)
                if absent and time.monotonic() > deadline:
                    raise self._unreachable_error(absent[0])
        for rank, (inbox, _) in enumerate(endpoints):
            wire.send(self._inlet, wire.routing_id(rank), [("attach",)])
            if not self._inlet.poll(int(min(max(deadline - time.monotonic(), 1), 1e6) * 1000)):
                raise self._unreachable_error(inbox)
            self._read_answer(self._inlet, inbox)

    def start(self, handlers: dict[str, Handler], on_broken: Handler, on_fault: Handler) -> None:
        """Start three threads, which send, receive, and watch the connections.

        `handlers` has the function for each kind of message. `on_broken` is called with the rank of a worker whose
        connection breaks, and `on_fault` with any exception that ends one of the threads.
        """
        receiver = wire.Receiver(self._inlet)

        def receive() -> None:
            for message in receiver.receive()[1]:
                handlers[message[0]](*message[1:])

        poller = zmq.Poller()
        for monitor in self._monitors:
            poller.register(monitor.socket, zmq.POLLIN)

        def watch() -> None:
            poller.poll()
            for monitor in self._monitors:
                for endpoint, _ in monitor.events():
                    on_broken(self._ranks[endpoint])

        self._sockets.pop_all()  # Each thread closes its own.
        watched = [self._pulse, *(monitor.socket for monitor in self._monitors)]
        for step, sockets in ((self._send_queued, [self._outlet]), (receive, [self._inlet]), (watch, watched)):
            thread = threading.Thread(target=_run_thread, args=(step, sockets, on_fault), name="shardwise", daemon=True)
            self._threads.append(thread)
            thread.start()

    def close(self, seconds: float) -> None:
        """Hang up, which ends the workers. A callback that is stuck in one of the threads is left behind."""
        self._sockets.close()
        self.send_all(None)
        closing = threading.Thread(target=self._context.term, daemon=True)
        with suppress(RuntimeError):  # Python is exiting, which hangs up too.
            closing.start()
            closing.join(0 if threading.current_thread() in self._threads else seconds)

    def _send_queued(self) -> None:
        """Wait for messages to send, and send all that are queued, in one batch for each worker."""
        gathered = [self._outbox.get()]
        while not self._outbox.empty() and len(gathered) < _MAX_SENDS_PER_BATCH:
            gathered.append(self._outbox.get())
        for rank, batch in wire.group_by_process(chain.from_iterable(filter(None, gathered))).items():
            wire.send(self._outlet, wire.routing_id(rank), batch)
        if None in gathered:  # `close` has been called.
            raise zmq.ContextTerminated

    def _read_answer(self, socket: zmq.Socket, endpoint: str) -> list[Address]:
        """Read a worker's answer to "hello" or "attach", which is the addresses of all workers."""
        _, ((kind, *body),) = wire.Receiver(socket).receive()
        if kind == "taken":
            raise Error(f"the workers at {endpoint} already have a driver. They serve one, and end with it.")
        addresses: list[Address] = body[0]
        return addresses

    def _unreachable_error(self, endpoint: str) -> RankError:
        return RankError(
            f"cannot connect to worker {self._ranks[endpoint]} at {endpoint}. The driver must be able to reach every "
            "worker, at ports that they choose."
        )


def _run_thread(step: Callable[[], None], sockets: list[zmq.Socket], on_fault: Handler) -> None:
    """Repeat `step` until the channel closes, and then close the sockets that this thread has used."""
    callback_thread.is_current = True
    try:
        while True:
            step()
    except zmq.ContextTerminated:
        pass
    except BaseException as error:  # Such as a MemoryError. A message is lost, so someone might wait for ever.
        on_fault(error)
    finally:
        for socket in sockets:
            socket.close()

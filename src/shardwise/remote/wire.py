"""Sends and receives messages over ZeroMQ. Those for one process are pickled together, as a batch.

A message is a tuple that starts with its kind. From the driver to a worker:

- "hello" and "attach": ask for all workers' addresses, and become the driver. The answer is "workers", or "taken" if
  there is a driver already.
- "call", "backward": run a call, or take part in a backward pass.
- "send": send copies of some values to a process.
- "free", "count": drop a value, or report how many there are.
- "lost", "stop": another worker has been given up, or this one should finish.

From a worker to the driver:

- "room": tasks have finished, so more may be sent.
- "unseen": a call has failed, and its error was freed before anything asked for it.
- "cut", "stopped": the connection to another worker broke, or this worker has finished.

Between any two processes:

- "copy" and "taken": the values for a call or a fetch, and the acknowledgement of a large one.
- "release": a copy is gone, so its original's autograd graph may be freed.
- "plan", "gradient", "abort", "done": the steps of a backward pass (see `passes.py`).
- "ready": a worker has reached a task that all run together (see `joint_job.py`).
"""

import pickle
import struct
from collections.abc import Iterable, Iterator
from socket import AF_INET, getaddrinfo
from typing import Any, NamedTuple

import zmq
from zmq.backend import Socket
from zmq.utils.monitor import recv_monitor_message

from shardwise.errors import Error
from shardwise.remote.buffers import new_buffer
from shardwise.remote.keys import Keys

Message = tuple[Any, ...]

DEFAULT_PORT = 29600
DRIVER = -1  # Workers are known by their ranks.
# The calls, or the copies, that wait for one worker may add up to this size.
MAX_WAITING_BYTES = 2**28
CALL_BYTES = MAX_WAITING_BYTES // 4096  # What a call counts for on top of its arguments, which limits their number.
# TCP gives up after this long on a machine that vanishes without closing its connections. That does not catch a
# stopped process, for which the kernel still answers.
_CUT_OFF_SECONDS = 30
_PIECE_BYTES = 2**20
# The header of a piece of a large buffer: a zero byte, which no pickle starts with; its offset; the buffer's size.
_PIECE = struct.Struct("!BQQ")
_MORE, _READABLE = int(zmq.SNDMORE), int(zmq.POLLIN)
CONNECTED, UNREACHABLE, DISCONNECTED = zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_CLOSED, zmq.EVENT_DISCONNECTED


class Address(NamedTuple):
    """Where a worker listens: its *inbox* for messages, and its *pulse* for heartbeats, by socket file or by TCP."""

    machine: str
    inbox_file: str
    pulse_file: str
    host: str = ""  # Workers that `Cluster(n)` starts have no ports.
    inbox_port: int = 0
    pulse_port: int = 0

    def inbox(self, by_file: bool) -> str:
        return f"ipc://{self.inbox_file}" if by_file else tcp(self.host, self.inbox_port)

    def pulse(self, by_file: bool) -> str:
        return f"ipc://{self.pulse_file}" if by_file else tcp(self.host, self.pulse_port)


def tcp(host: str, port: int) -> str:
    """Return the ZeroMQ endpoint for a host and a port."""
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def resolve_host(host: str) -> str:
    """Return a host's numeric address. IPv4 is preferred, so that both ends choose alike."""
    try:
        return str(min(getaddrinfo(host, None), key=lambda found: found[0] != AF_INET)[4][0])
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot find the host {host!r}: {error}") from None


def routing_id(process: int) -> bytes:
    """Return the name by which a ROUTER socket knows its connection to this process."""
    return b"%d" % process


def open_context() -> zmq.Context:
    return zmq.Context(io_threads=2)


def open_socket(context: zmq.Context, kind: int) -> zmq.Socket:
    """Open a socket that never drops a message, never blocks a sender, and never reconnects.

    So a lost connection means a lost process.
    """
    socket = context.socket(kind)
    # Heartbeats get an I/O thread of their own, so that they do not wait while a large tensor is encrypted.
    socket.affinity = 1 if kind == zmq.ROUTER else 2
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.reconnect_ivl = -1
    socket.sndbuf = 2**22
    socket.tcp_keepalive, socket.tcp_keepalive_cnt = 1, 2
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = _CUT_OFF_SECONDS // 3
    return socket


def open_outlet(context: zmq.Context) -> zmq.Socket:
    """Open a socket that makes connections to workers, with `connect`."""
    socket = open_socket(context, zmq.ROUTER)
    socket.tcp_maxrt = _CUT_OFF_SECONDS * 1000
    return socket


def connect(outlet: zmq.Socket, keys: Keys, rank: int, endpoint: str) -> None:
    """Connect to a worker's inbox. After that, `send` reaches it as `routing_id(rank)`."""
    outlet.connect_routing_id = routing_id(rank)
    keys.connect(outlet, endpoint)


def send(socket: zmq.Socket, name: bytes, batch: list[Message]) -> None:
    """Send a batch of messages to the process whose routing id is `name`.

    Large buffers go first, uncopied, in pieces. Sent whole, each would cost the receiver a page fault for every 4 KiB.
    """
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(batch, 5, buffer_callback=buffers.append)
    for buffer in map(pickle.PickleBuffer.raw, buffers):
        for start in range(0, len(buffer), _PIECE_BYTES):
            Socket.send(socket, name, _MORE)
            Socket.send(socket, _PIECE.pack(0, start, len(buffer)), _MORE)
            Socket.send(socket, buffer[start : start + _PIECE_BYTES], 0, False)
    Socket.send(socket, name, _MORE)
    Socket.send(socket, data)


class Receiver:
    """Reads what `send` has sent to a socket, and puts large buffers together again."""

    def __init__(self, socket: zmq.Socket) -> None:
        self.socket = socket
        self._buffers: dict[bytes, list[memoryview]] = {}  # For each sender's next batch.

    def has_mail(self) -> bool:
        events: Any = Socket.get(self.socket, zmq.EVENTS)
        return bool(events & _READABLE)

    def receive(self) -> tuple[bytes, list[Message]]:
        """Return the next sender's routing id and its batch. The batch is empty if only a piece of a buffer came."""
        name: Any = Socket.recv(self.socket)
        data: Any = Socket.recv(self.socket)
        if data[0]:
            return name, pickle.loads(data, buffers=self._buffers.pop(name, ()))
        _, start, size = _PIECE.unpack(data)
        if start == 0:
            self._buffers.setdefault(name, []).append(new_buffer(size))
        Socket.recv_into(self.socket, self._buffers[name][-1][start:])
        return name, []


def group_by_process(addressed: Iterable[tuple[int, Message]]) -> dict[int, list[Message]]:
    """Sort (process, message) pairs into a batch for each process, keeping their order."""
    by_process: dict[int, list[Message]] = {}
    for process, message in addressed:
        by_process.setdefault(process, []).append(message)
    return by_process


class Monitor:
    """Reports on the connections that a socket makes from now on."""

    def __init__(self, socket: zmq.Socket) -> None:
        self.socket = socket.get_monitor_socket(CONNECTED | UNREACHABLE | DISCONNECTED)
        self.socket.linger = 0

    def events(self, seconds: float = 0.0) -> Iterator[tuple[str, int]]:
        """Yield (endpoint, event) for all that has happened to the connections. Wait up to `seconds` for the first."""
        while self.socket.poll(int(seconds * 1000)):
            event = recv_monitor_message(self.socket)
            seconds = 0.0
            yield event["endpoint"].decode(), event["event"]

"""Messages over ZeroMQ. A message is a tuple that starts with its kind; those for one process travel in batches."""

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
# Calls or copies that wait for one worker may weigh this much. Each call weighs its bytes, and a share for itself.
MOST_WAITING_BYTES = 2**28
CALL_BYTES = MOST_WAITING_BYTES // 4096
# For a machine that vanishes without closing its connections. Its kernel answers even for a stopped process.
_CUT_OFF_SECONDS = 30
_PIECE_BYTES = 2**20
_PIECE = struct.Struct("!BQQ")  # A zero, which starts no pickle; where the piece starts; the size of its buffer.
_MORE, _READABLE = int(zmq.SNDMORE), int(zmq.POLLIN)
CONNECTED, UNREACHABLE, DISCONNECTED = zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_CLOSED, zmq.EVENT_DISCONNECTED


class Address(NamedTuple):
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
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def numeric(host: str) -> str:
    """The address of a name. IPv4 comes first, so that both ends choose alike."""
    try:
        return str(min(getaddrinfo(host, None), key=lambda found: found[0] != AF_INET)[4][0])
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot find the host {host!r}: {error}") from None


def name_of(process: int) -> bytes:
    return b"%d" % process


def open_context() -> zmq.Context:
    return zmq.Context(io_threads=2)


def open_socket(context: zmq.Context, kind: int) -> zmq.Socket:
    """It never drops a message, never blocks a sender, and never reconnects: a lost connection is a lost process."""
    socket = context.socket(kind)
    socket.affinity = 1 if kind == zmq.ROUTER else 2  # Heartbeats must not wait while a large tensor is encrypted.
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.reconnect_ivl = -1
    socket.sndbuf = 2**22
    socket.tcp_keepalive, socket.tcp_keepalive_cnt = 1, 2
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = _CUT_OFF_SECONDS // 3
    return socket


def open_outlet(context: zmq.Context) -> zmq.Socket:
    """A socket for `connect`."""
    socket = open_socket(context, zmq.ROUTER)
    socket.tcp_maxrt = _CUT_OFF_SECONDS * 1000
    return socket


def connect(outlet: zmq.Socket, keys: Keys, rank: int, endpoint: str) -> None:
    outlet.connect_routing_id = name_of(rank)
    keys.connect(outlet, endpoint)


def send(socket: zmq.Socket, name: bytes, batch: list[Message]) -> None:
    """Large buffers go first, uncopied, in pieces. Whole, each would cost the receiver a page fault for every 4 KiB."""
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
    def __init__(self, socket: zmq.Socket) -> None:
        self.socket = socket
        self._buffers: dict[bytes, list[memoryview]] = {}  # For each sender's next batch.

    def has_mail(self) -> bool:
        events: Any = Socket.get(self.socket, zmq.EVENTS)
        return bool(events & _READABLE)

    def receive(self) -> tuple[bytes, list[Message]]:
        """A sender's name, and its batch. That is empty if only a piece of a buffer came."""
        name: Any = Socket.recv(self.socket)
        data: Any = Socket.recv(self.socket)
        if data[0]:
            return name, pickle.loads(data, buffers=self._buffers.pop(name, ()))
        _, start, size = _PIECE.unpack(data)
        if start == 0:
            self._buffers.setdefault(name, []).append(new_buffer(size))
        Socket.recv_into(self.socket, self._buffers[name][-1][start:])
        return name, []


def batches(addressed: Iterable[tuple[int, Message]]) -> dict[int, list[Message]]:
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
        """Endpoints, each with what became of it. Waits that long for the first."""
        while self.socket.poll(int(seconds * 1000)):
            event, seconds = recv_monitor_message(self.socket), 0.0
            yield event["endpoint"].decode(), event["event"]

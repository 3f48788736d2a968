"""Messages over ZeroMQ. A message is a tuple that starts with its kind; those for one process travel in batches."""

import pickle
from collections.abc import Iterable, Iterator
from socket import AF_INET, getaddrinfo
from typing import Any, NamedTuple

import zmq
from zmq.backend import Socket
from zmq.utils.monitor import recv_monitor_message

from shardwise.errors import Error
from shardwise.remote.keys import Keys

Message = tuple[Any, ...]

DEFAULT_PORT = 29600
DRIVER = -1  # Workers are known by their ranks.
# Calls or copies that wait for one worker may weigh this much. Each call weighs its bytes, and a share for itself.
MOST_WAITING_BYTES = 2**28
CALL_BYTES = MOST_WAITING_BYTES // 4096
# For a machine that vanishes without closing its connections. Its kernel answers even for a stopped process.
_CUT_OFF_SECONDS = 30
_MORE = int(zmq.SNDMORE)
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
    """Large buffers go as frames of their own, and are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(batch, 5, buffer_callback=buffers.append)
    Socket.send(socket, name, _MORE)
    Socket.send(socket, data, _MORE if buffers else 0)
    for count, buffer in enumerate(buffers, 1):
        Socket.send(socket, buffer, _MORE if count < len(buffers) else 0, False)


def receive(socket: zmq.Socket) -> tuple[bytes, list[Message]]:
    """The sender's name, and its batch."""
    name: Any = Socket.recv(socket)
    first = frame = Socket.recv(socket, 0, False)
    buffers = []
    while frame.more:
        frame = Socket.recv(socket, 0, False)
        buffers.append(frame.buffer)
    return name, pickle.loads(first.buffer, buffers=buffers)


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

"""Sockets between the ranks of a job, on which each end proves which rank it is before anything else is read.

The job's store has no authentication, so nothing that admits a connection is put there:

1. Each rank draws a random token for each of its neighbours, and publishes only the tokens' SHA-256 hashes. Two
   neighbours connect by showing each other their tokens. A token is good at one rank, and only once.
2. Rank 0 then draws the job's key, which goes to all ranks over those connections. The tokens of later connections are
   HMACs, under that key, of the two ranks' numbers.
"""

import hashlib
import hmac
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from shardwise.comm.rendezvous import Rendezvous, name_ranks
from shardwise.comm.settings import stall_seconds
from shardwise.comm.topology import neighbours_of
from shardwise.errors import RankError

SECRET_BYTES = 32
_GREETING = struct.Struct(f"!{SECRET_BYTES}sI")  # The caller's token and rank.
_MAX_UNPROVEN_CONNECTIONS = 64  # The limit on silent connections is this, plus one for each rank yet to connect.


class Tokens(Protocol):
    """The secrets by which this rank and its peers prove to each other who they are."""

    def own_token(self, peer: int) -> bytes:
        """Return the token that this rank shows to `peer`."""

    def is_token_of(self, peer: int, token: bytes) -> bool:
        """Return whether this is the token that `peer` should show to this rank."""


class RandomTokens:
    """Tokens that are drawn at random, and recognised by their published hashes."""

    def __init__(self, peers: Iterable[int]) -> None:
        self._own = {peer: secrets.token_bytes(SECRET_BYTES) for peer in peers}
        self.own_hashes = {str(peer): _hash_of(token) for peer, token in self._own.items()}
        self.peer_hashes: dict[int, str] = {}  # Filled in from the store.

    def own_token(self, peer: int) -> bytes:
        return self._own[peer]

    def is_token_of(self, peer: int, token: bytes) -> bool:
        return hmac.compare_digest(_hash_of(token), self.peer_hashes[peer])


class KeyedTokens:
    """Tokens that are derived from the job's key, so that any two ranks have theirs with no exchange."""

    def __init__(self, key: bytes, rank: int) -> None:
        self._key, self._rank = key, rank

    def own_token(self, peer: int) -> bytes:
        return self._token(self._rank, peer)

    def is_token_of(self, peer: int, token: bytes) -> bool:
        return hmac.compare_digest(token, self._token(peer, self._rank))

    def _token(self, sender: int, receiver: int) -> bytes:
        return hmac.digest(self._key, b"token from %d to %d" % (sender, receiver), "sha256")


class Listener:
    """A listening socket that admits each of the ranks in `callers` once, and nobody else.

    `endpoint` is its host and port. `absent` has the callers that it has not admitted yet.
    """

    def __init__(self, address: str, callers: Iterable[int], tokens: Tokens) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.socket = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        self.socket.setblocking(False)
        self.endpoint = [address, self.socket.getsockname()[1]]
        self.absent = set(callers)
        self._tokens = tokens
        self._greetings: dict[socket.socket, bytes] = {}  # What each unproven connection has sent, oldest first.
        self._selector = selectors.EpollSelector()
        self._selector.register(self.socket, selectors.EVENT_READ)

    def admit(self, seconds: float) -> dict[int, socket.socket]:
        """Wait up to `seconds` for any activity, and return the sockets of the ranks that have just proved themselves.

        Often there are none. It never blocks on a single connection, so a silent one holds up nobody.
        """
        admitted = {}
        ready = [key.fileobj for key, _ in self._selector.select(seconds)]
        for link in [link for link in self._greetings if link in ready]:
            if (caller := self._read_greeting(link)) is not None:
                admitted[caller] = link
        if self.socket in ready:
            self._accept()
        return admitted

    def fileno(self) -> int:
        """Return a descriptor for selectors, which is readable when `admit` has something to do."""
        return self._selector.fileno()

    def close(self) -> None:
        self._selector.close()
        for each in (self.socket, *self._greetings):
            each.close()

    def _accept(self) -> None:
        """Accept a connection. If too many have not proved themselves yet, drop the oldest."""
        try:
            link, _ = self.socket.accept()
        except OSError:  # The caller has hung up, or this process is short of file descriptors.
            time.sleep(0.01)
            return
        if len(self._greetings) >= _MAX_UNPROVEN_CONNECTIONS + len(self.absent):
            oldest = next(iter(self._greetings))
            self._stop_reading(oldest)
            oldest.close()
        link.setblocking(False)
        self._greetings[link] = b""
        self._selector.register(link, selectors.EVENT_READ)

    def _read_greeting(self, link: socket.socket) -> int | None:
        """Read more of a greeting. Once it is whole and right, answer with our token and return the caller's rank.

        A connection with a wrong greeting is closed.
        """
        try:
            data = link.recv(_GREETING.size - len(self._greetings[link]))
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        greeting = self._greetings[link] = self._greetings[link] + data
        if data and len(greeting) < _GREETING.size:
            return None
        self._stop_reading(link)
        with suppress(OSError, struct.error):
            token, caller = _GREETING.unpack(greeting)
            if caller in self.absent and self._tokens.is_token_of(caller, token):
                link.settimeout(stall_seconds())
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.sendall(self._tokens.own_token(caller))
                self.absent.remove(caller)
                return int(caller)
        link.close()
        return None

    def _stop_reading(self, link: socket.socket) -> None:
        self._selector.unregister(link)
        del self._greetings[link]


def call(rank: int, peer: int, endpoint: Sequence[Any], tokens: Tokens) -> socket.socket:
    """Connect to the peer's `Listener` and send our token, without waiting for its answer. Call `check_answer` next."""
    host, port = endpoint
    try:
        link = socket.create_connection((host, port), stall_seconds())
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(_GREETING.pack(tokens.own_token(peer), rank))
    except OSError as error:
        raise RankError(
            f"rank {rank} cannot reach rank {peer} at {host}:{port} ({error}). "
            "Set GLOO_SOCKET_IFNAME to the interface that joins the machines."
        ) from None
    return link


def check_answer(rank: int, peer: int, link: socket.socket, tokens: Tokens) -> None:
    """Wait for the called end to prove that it is `peer`. If it does not, close the link and raise `RankError`."""
    if not tokens.is_token_of(peer, _receive_secret(link)):
        link.close()
        raise RankError(
            f"rank {rank} called rank {peer}, but got no proof that rank {peer} answered. It may have died, and "
            "another program may have its port. Restart the job."
        )


def connect_neighbours(rendezvous: Rendezvous, address: str) -> tuple[dict[int, socket.socket], bytes]:
    """Return a socket to each of this rank's neighbours, and the job's key. No socket is left listening.

    Every rank must call this. `topology.neighbours_of` says which ranks are neighbours.
    """
    rank, peers = rendezvous.rank, neighbours_of(rendezvous.rank, rendezvous.size)
    tokens = RandomTokens(peers)
    listener = Listener(address, [peer for peer in peers if peer > rank], tokens)  # The higher rank of a pair calls.
    with ExitStack() as always, ExitStack() as on_failure:
        always.callback(listener.close)
        published = rendezvous.exchange_with(peers, "listener", [listener.endpoint, tokens.own_hashes])
        tokens.peer_hashes = {peer: hashes[str(rank)] for peer, (_, hashes) in published.items()}
        called = [peer for peer in peers if peer < rank]
        links = {peer: on_failure.enter_context(call(rank, peer, published[peer][0], tokens)) for peer in called}
        deadline = time.monotonic() + stall_seconds()
        while listener.absent:
            if time.monotonic() > deadline:
                raise RankError(f"{name_ranks(sorted(listener.absent))} did not connect to rank {rank} at {address}")
            for peer, link in listener.admit(1).items():
                links[peer] = on_failure.enter_context(link)
        # Answers are checked after our own callers are admitted. Otherwise each rank would wait for the one before it.
        for peer in called:
            check_answer(rank, peer, links[peer], tokens)
        key = _share_key(rank, links)
        on_failure.pop_all()
    return links, key


def _share_key(rank: int, links: Mapping[int, socket.socket]) -> bytes:
    """Return the job's key, which rank 0 draws and passes down a binomial tree.

    The tree's edges join ranks that differ by a power of two, and such ranks are always neighbours.
    """

    def parent_of(child: int) -> int:
        return child & (child - 1)

    key = _receive_secret(links[parent_of(rank)]) if rank else secrets.token_bytes(SECRET_BYTES)
    if not key:
        raise RankError(f"rank {rank} lost its connection to rank {parent_of(rank)} while they joined the job")
    for peer, link in links.items():
        if parent_of(peer) == rank:
            with suppress(OSError):  # The watchdog reports a peer that has died.
                link.sendall(key)
    return key


def _receive_secret(link: socket.socket) -> bytes:
    """Read a token or a key. Return no bytes if the connection ends or times out first."""
    received = b""
    with suppress(OSError):
        while data := link.recv(SECRET_BYTES - len(received)):
            received += data
            if len(received) == SECRET_BYTES:
                return received
    return b""


def _hash_of(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()

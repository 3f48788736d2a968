"""Letting the job's other ranks read this rank's tensors, whatever its main thread is doing.

One thread answers, on sockets that only ranks with the job's key can open. A request is three integers and an answer is
raw bytes, so nothing that arrives is unpickled.
"""

import ctypes
import hmac
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torch import Tensor

from shardwise.comm import connections
from shardwise.comm.rendezvous import Rendezvous
from shardwise.comm.settings import stall_seconds
from shardwise.comm.watchdog import DIED, SLICE_SECONDS, Watchdog
from shardwise.errors import RankError
from shardwise.source import user_line

_REQUEST, _LENGTH = struct.Struct("<qqq"), struct.Struct("<q")
_NOT_YET, _UNKNOWN = -1, -2  # An answer starts with its length, or with one of these.
_RETRY_SECONDS = 0.001

Request = tuple[int, int, int]  # Only the `find` function of a `Server` gives these numbers a meaning.


class NotYet(Exception):
    """Raised by a server's `find` when this rank is behind the one that asks. That rank will ask again."""


class Server:
    """Answers the other ranks' requests for tensors from a thread, and sends this rank's requests to them.

    Every rank must make one. `find` returns a contiguous CPU tensor for a request, or raises `NotYet` or `KeyError`.
    """

    def __init__(
        self, rendezvous: Rendezvous, address: str, key: bytes, watchdog: Watchdog, find: Callable[[Request], Tensor]
    ) -> None:
        self._rank, self._watchdog, self._find = rendezvous.rank, watchdog, find
        self._tokens = connections.KeyedTokens(hmac.digest(key, b"reads", "sha256"), self._rank)
        self._listener = connections.Listener(address, set(range(rendezvous.size)) - {self._rank}, self._tokens)
        try:
            self._endpoints = rendezvous.exchange("reads", self._listener.endpoint)
        except BaseException:
            self._listener.close()
            raise
        self._incoming: dict[socket.socket, int] = {}
        self._outgoing: dict[int, socket.socket] = {}
        self._reading = threading.Lock()
        self._wake, self._woken = socket.socketpair()  # Closing the first one stops the thread.
        self._thread = threading.Thread(target=self._serve, name="shardwise-reads", daemon=True)
        self._thread.start()

    def read(self, peer: int, request: Request, into: Tensor) -> None:
        """Fill a contiguous CPU tensor with the peer's answer to a request. If the peer is behind, wait for it."""
        with self._reading:
            began = time.monotonic()
            try:
                while (length := self._ask(peer, request, began)) == _NOT_YET:
                    self._check_peer(peer, began)
                    time.sleep(_RETRY_SECONDS)
                if length != into.nbytes:
                    self._fail(peer, "holds no such tensor, so the ranks have not made their sharded state alike")
                self._receive(peer, _bytes_of(into), began)
            except BaseException as error:
                with suppress(KeyError):  # The rest of an answer may still be on its way.
                    self._outgoing.pop(peer).close()
                if isinstance(error, OSError):
                    self._fail(peer, self._watchdog.gone.get(peer, DIED))
                raise

    def close(self) -> None:
        self._wake.close()
        for link in list(self._incoming):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for link in (self._woken, *self._incoming, *self._outgoing.values()):
            link.close()

    def _ask(self, peer: int, request: Request, began: float) -> int:
        """Send a request, connecting first if need be. Return the answer's length, or `_NOT_YET` or `_UNKNOWN`."""
        self._check_peer(peer, began)
        if peer not in self._outgoing:
            link = self._outgoing[peer] = connections.call(self._rank, peer, self._endpoints[peer], self._tokens)
            link.settimeout(SLICE_SECONDS)
            proof = bytearray(connections.SECRET_BYTES)
            self._receive(peer, memoryview(proof), began)
            if not self._tokens.is_token_of(peer, bytes(proof)):
                self._fail(peer, "gave no proof that it is this job's, so another program may have its port")
        self._outgoing[peer].sendall(_REQUEST.pack(*request))
        answer = bytearray(_LENGTH.size)
        self._receive(peer, memoryview(answer), began)
        return int(_LENGTH.unpack(answer)[0])

    def _receive(self, peer: int, unfilled: memoryview, began: float) -> None:
        """Fill a buffer from the peer's socket. The time limit starts again whenever bytes arrive."""
        while unfilled:
            try:
                count = self._outgoing[peer].recv_into(unfilled)
            except TimeoutError:
                self._check_peer(peer, began)
                continue
            if not count:
                raise ConnectionError
            unfilled, began = unfilled[count:], time.monotonic()

    def _check_peer(self, peer: int, began: float) -> None:
        """Raise if the peer has gone or is silent for too long. One that has only finished its work goes on serving."""
        watchdog = self._watchdog
        if peer in watchdog.gone and peer not in watchdog.finished:
            self._fail(peer, watchdog.gone[peer])
        if time.monotonic() - max(began, watchdog.last_busy) > stall_seconds():
            self._fail(peer, f"has not answered for {stall_seconds():g} s (SHARDWISE_TIMEOUT)")

    def _fail(self, peer: int, fate: str) -> NoReturn:
        raise RankError(
            f"rank {peer} {fate}, while rank {self._rank} reads its part of a sharded tensor at {user_line()}"
        ) from None

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._woken, selectors.EVENT_READ)
            selector.register(self._listener, selectors.EVENT_READ)
            while True:
                ready = [key.fileobj for key, _ in selector.select()]
                if self._woken in ready:
                    return
                if self._listener in ready:
                    for caller, link in self._listener.admit(0).items():
                        self._incoming[link] = caller
                        selector.register(link, selectors.EVENT_READ)
                for link in [link for link in self._incoming if link in ready]:
                    try:
                        self._answer(link)
                    except (OSError, struct.error):  # The peer has hung up. Let it connect again.
                        selector.unregister(link)
                        self._listener.absent.add(self._incoming.pop(link))
                        link.close()

    def _answer(self, link: socket.socket) -> None:
        self._watchdog.last_read = time.monotonic()
        request = _REQUEST.unpack(link.recv(_REQUEST.size, socket.MSG_WAITALL))
        try:
            tensor = self._find(request)
        except (NotYet, KeyError) as error:
            link.sendall(_LENGTH.pack(_NOT_YET if isinstance(error, NotYet) else _UNKNOWN))
        else:
            link.sendall(_LENGTH.pack(tensor.nbytes))
            link.sendall(_bytes_of(tensor))


def _bytes_of(tensor: Tensor) -> memoryview:
    """Return a view of a tensor's memory. Going through NumPy would leave the tensor's storage fixed in size."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr() or 1)).cast("B")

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
from shardwise.comm.watchdog import SLICE_SECONDS, Watchdog
from shardwise.errors import RankError
from shardwise.source import user_line

_REQUEST, _LENGTH = struct.Struct("<qqq"), struct.Struct("<q")
_NOT_YET, _UNKNOWN = -1, -2  # In place of a length.
_RETRY_SECONDS = 0.001

Request = tuple[int, int, int]


class NotYet(Exception):
    """This rank is behind the one that asks."""


class Server:
    """Every rank makes one. `find` gives a contiguous CPU tensor for a request, or raises `NotYet` or `KeyError`."""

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
        self._callers: dict[socket.socket, int] = {}
        self._called: dict[int, socket.socket] = {}
        self._reading = threading.Lock()
        self._wake, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, name="shardwise-reads", daemon=True)
        self._thread.start()

    def read(self, peer: int, request: Request, into: Tensor) -> None:
        """Fill a contiguous CPU tensor with what the peer finds. This waits for a peer that is behind."""
        with self._reading:
            began = time.monotonic()
            try:
                while (length := self._ask(peer, request, began)) == _NOT_YET:
                    self._check_on(peer, began)
                    time.sleep(_RETRY_SECONDS)
                if length != into.nbytes:
                    self._fail(peer, "holds no such tensor, so the ranks have not made their sharded state alike")
                self._receive(peer, _bytes_of(into), began)
            except BaseException as error:
                with suppress(KeyError):  # The rest of an answer may still be on its way.
                    self._called.pop(peer).close()
                if isinstance(error, OSError):
                    self._fail(
                        peer, self._watchdog.gone.get(peer, "died (it was killed, crashed or lost its connection)")
                    )
                raise

    def close(self) -> None:
        self._wake.close()
        for link in list(self._callers):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for link in (self._woken, *self._callers, *self._called.values()):
            link.close()

    def _ask(self, peer: int, request: Request, began: float) -> int:
        self._check_on(peer, began)
        if peer not in self._called:
            link = self._called[peer] = connections.call(self._rank, peer, self._endpoints[peer], self._tokens)
            link.settimeout(SLICE_SECONDS)
            self._receive(peer, memoryview(proof := bytearray(connections.SECRET_BYTES)), began)
            if not self._tokens.is_token_of(peer, bytes(proof)):
                self._fail(peer, "gave no proof that it is this job's, so another program may have its port")
        self._called[peer].sendall(_REQUEST.pack(*request))
        self._receive(peer, memoryview(answer := bytearray(_LENGTH.size)), began)
        return int(_LENGTH.unpack(answer)[0])

    def _receive(self, peer: int, room: memoryview, began: float) -> None:
        while room:
            try:
                count = self._called[peer].recv_into(room)
            except TimeoutError:
                self._check_on(peer, began)
                continue
            if not count:
                raise ConnectionError
            room, began = room[count:], time.monotonic()

    def _check_on(self, peer: int, began: float) -> None:
        """A rank that has finished its work goes on serving."""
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
                for caller, link in self._listener.admit(0).items() if self._listener in ready else ():
                    self._callers[link] = caller
                    selector.register(link, selectors.EVENT_READ)
                for link in [link for link in self._callers if link in ready]:
                    try:
                        self._answer(link)
                    except (OSError, struct.error):  # It has hung up, and may call again.
                        selector.unregister(link)
                        self._listener.absent.add(self._callers.pop(link))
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
    """Not through NumPy, which would leave the tensor's storage fixed in size."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr() or 1)).cast("B")

"""Runs collectives on CPU tensors between machines, over a socket for each pair of ranks that exchanges data.

The C core sends at once and needs no Python thread, so a start costs little more than the kernel's copy. Two ranks
connect in the background at their first call together.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from shardwise.comm import connections
from shardwise.comm.call import CollectiveCall
from shardwise.comm.rendezvous import Rendezvous
from shardwise.comm.settings import allowed_cores, within_quota
from shardwise.comm.transports.engine import EngineTransport
from shardwise.comm.watchdog import Watchdog
from shardwise.errors import RankError

_RING_BYTES = 2**18
_GRACE_SECONDS = 1.0  # After a connection breaks, the watchdog gets this long to learn why.


class TcpTransport(EngineTransport):
    """The transport over TCP. Python makes and authenticates the connections, and hands them to the C core.

    `key` is the secret that the ranks' tokens are derived from. `ranks_here` is the number of ranks on this machine.
    """

    def __init__(self, rendezvous: Rendezvous, address: str, key: bytes, ranks_here: int, watchdog: Watchdog) -> None:
        spins = ranks_here <= within_quota(len(allowed_cores()))
        super().__init__(None, range(rendezvous.size), _RING_BYTES, spins, watchdog)
        self._tokens = connections.KeyedTokens(key, rendezvous.rank)
        self._listener = connections.Listener(address, range(rendezvous.rank + 1, rendezvous.size), self._tokens)
        try:
            self._endpoints = rendezvous.exchange("tcp", self._listener.endpoint)
        except BaseException:
            self._listener.close()
            raise
        self._lock = threading.Lock()
        self._links: dict[int, socket.socket] = {}
        # The ranks that this one need not connect to. The higher ranks start in here, since they connect to this one.
        self._contacted = set(range(rendezvous.rank, rendezvous.size))
        self._groups: set[tuple[int, ...]] = set()  # The groups that have had a call.
        self._faults: dict[int, tuple[str, float]] = {}  # What broke the link to each peer, and when that was seen.
        self._is_closed = False
        threading.Thread(target=self._admit, name="shardwise-tcp", daemon=True).start()

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> Any:
        if call.members not in self._groups:
            with self._lock:
                peers = [peer for peer in call.members if peer not in self._contacted]
                self._contacted.update(peers)
                self._groups.add(call.members)
            if peers:
                threading.Thread(target=self._connect_to, args=(peers,), name="shardwise-tcp", daemon=True).start()
        return super().start(call, buffers)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        super().close()
        with suppress(OSError):
            self._listener.socket.shutdown(socket.SHUT_RDWR)  # Wakes the thread that admits, which closes it.
        for link in self._links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # A forked child may hold a copy.
            link.close()

    def _connect_to(self, peers: list[int]) -> None:
        rank, links = self._watchdog.rank, {}
        for peer in peers:
            with self._noting_faults(peer):
                links[peer] = connections.call(rank, peer, self._endpoints[peer], self._tokens)
        for peer, link in links.items():
            with self._noting_faults(peer):
                connections.check_answer(rank, peer, link, self._tokens)
                self._add_link(peer, link)

    @contextmanager
    def _noting_faults(self, peer: int) -> Iterator[None]:
        """Record a failure to connect, for the thread that waits for this peer to report."""
        try:
            yield
        except RankError as error:
            self._faults[peer] = str(error), time.monotonic()

    def _admit(self) -> None:
        """Accept the connections of higher ranks until the transport closes. This runs in a thread."""
        while not self._is_closed:
            for peer, link in self._listener.admit(60).items():
                self._add_link(peer, link)
        self._listener.close()

    def _add_link(self, peer: int, link: socket.socket) -> None:
        with self._lock:
            if self._is_closed:
                link.close()
                return
            self._links[peer] = link
            self._engine.connect(peer, link.fileno())

    def _advance(self, handle: object) -> Sequence[int] | None:
        if (awaited := super()._advance(handle)) is None:
            return None
        watchdog, now = self._watchdog, time.monotonic()
        for peer in awaited:
            if peer not in self._faults and (number := self._engine.link_error(peer)):
                self._faults[peer] = os.strerror(number), now
            elif peer in self._faults and peer not in watchdog.gone:
                cause, when = self._faults[peer]
                if now - when > _GRACE_SECONDS:
                    watchdog.fail(f"rank {watchdog.rank} lost its connection to rank {peer}: {cause}")
        # The last bytes of a rank that finished and left may still be on the wire, until its socket ends.
        sending = watchdog.finished & (self._links.keys() - self._faults.keys())
        return [peer for peer in awaited if peer not in sending]

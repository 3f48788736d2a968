"""How the ranks of a process group find each other: facts through its store, then a socket between each pair."""

import json
import os
import secrets
import socket
import struct
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardwise.comm.settings import stall_seconds
from shardwise.errors import RankError
from shardwise.source import user_line

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_GREETING = struct.Struct("!32sI")
_SIOCGIFADDR = 0x8915


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


class Rendezvous(dist.Store):
    """Our own keys in the process group's store.

    `close` lets go of that store, even where gloo still holds this one: its port must be free for the next group.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        super().__init__()
        self.rank, self.size = rank, size
        joins = store.add(f"shardwise/joins/{rank}", 1)
        self._store: dist.Store = dist.PrefixStore(f"shardwise/{joins}", store)

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        self.set(keys[self.rank], json.dumps(value))
        if not self._arrive(keys):
            absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise RankError(
                f"{name_ranks(absent)} did not reach a first shardwise call within {stall_seconds():g} s "
                f"(SHARDWISE_TIMEOUT); rank {self.rank} waits at {user_line()}"
            )
        return [json.loads(self.get(key)) for key in keys]

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        if not self._arrive(keys):
            raise RankError(f"a rank stalled while the job was connecting, at {user_line()}")

    def close(self) -> None:
        self._store = dist.HashStore()

    def _arrive(self, keys: list[str]) -> bool:
        """Polls, because the store's own wait ignores Ctrl-C."""
        began = time.monotonic()
        while not self._store.check(keys):
            waited = time.monotonic() - began
            if waited > stall_seconds():
                return False
            time.sleep(min(0.05, 0.001 + waited / 10))
        return True


def fresh_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A part of `store` that no earlier start of the job has used.

    torchrun keeps its store when it restarts the ranks, so gloo would dial the dead ones' addresses. Its count of
    restarts differs between nodes. So rank 0 picks a name, and each other rank asks for it under a name of its own.
    """
    name, asking = secrets.token_hex(8), dist.PrefixStore("shardwise/start", store)
    waiting, deadline = list(range(1, size)) if rank == 0 else [0], time.monotonic() + timeout.total_seconds()
    if rank:
        asking.set(f"question/{rank}", name)
    while waiting:
        if time.monotonic() > deadline:
            raise RankError(f"{name_ranks(waiting)} did not join the job; rank {rank} waits at {user_line()}")
        time.sleep(0.01)
        if rank and asking.check([f"answer/{name}"]):
            name, waiting = asking.get(f"answer/{name}").decode(), []
            asking.set(f"heard/{name}/{rank}", "")
        elif rank == 0:
            waiting = [other for other in waiting if not asking.check([f"heard/{name}/{other}"])]
            for other in waiting:
                if asking.check([f"question/{other}"]):
                    asking.set(f"answer/{asking.get(f'question/{other}').decode()}", name)
    return dist.PrefixStore(name, store)


def machine_identity() -> str:
    """Equal for processes under one kernel and in one network namespace."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def reachable_address() -> str:
    """An address of this machine for other machines to connect to."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        import fcntl

        with suppress(OSError), socket.socket() as probe:
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))[20:24])
    with suppress(OSError, KeyError):
        family, kind, _, _, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(master)  # Sends nothing: it only picks the route.
            address: str = probe.getsockname()[0]
            if not address.startswith("127.") and address != "::1":
                return address
    return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])


def connect_pairs(rendezvous: Rendezvous, address: str) -> dict[int, socket.socket]:
    """A socket to every other rank. Nothing is left listening."""
    rank, size = rendezvous.rank, rendezvous.size
    secret = secrets.token_hex(16)
    links = {}
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family, backlog=size) as listener:
        listeners = rendezvous.exchange("listener", [address, listener.getsockname()[1], secret])
        for peer, (host, port, peer_secret) in enumerate(listeners[:rank]):
            try:
                links[peer] = socket.create_connection((host, port), stall_seconds())
                links[peer].sendall(_GREETING.pack(peer_secret.encode(), rank))
            except OSError as error:
                raise RankError(
                    f"rank {rank} cannot reach rank {peer} at {host}:{port} ({error}). "
                    "Set GLOO_SOCKET_IFNAME to the interface that joins the machines."
                ) from None
        listener.settimeout(stall_seconds())
        while len(links) < size - 1:
            try:
                link, _ = listener.accept()
            except TimeoutError:
                absent = [peer for peer in range(rank + 1, size) if peer not in links]
                raise RankError(f"{name_ranks(absent)} did not connect to rank {rank} at {address}") from None
            if (caller := _greeted_by(link, secret)) is None:
                link.close()
            else:
                links[caller] = link
    for link in links.values():
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return links


def _greeted_by(link: socket.socket, secret: str) -> int | None:
    """The rank at the other end, or None for a stranger."""
    link.settimeout(10)
    with suppress(OSError, struct.error):
        given, rank = _GREETING.unpack(link.recv(_GREETING.size))
        if secrets.compare_digest(given, secret.encode()):
            return int(rank)
    return None

"""Lets the ranks of a process group find each other through its store, before they have connections of their own.

Any process that reaches the store can read it. So only public facts go there, and as JSON, never as pickles.
"""

import json
import math
import os
import secrets
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardwise.comm.settings import stall_seconds
from shardwise.comm.topology import children_of, parent_of
from shardwise.errors import RankError
from shardwise.source import user_line

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_SIOCGIFADDR = 0x8915
_MAX_NAMED_RANKS = 16


def name_ranks(ranks: Sequence[int]) -> str:
    """Return "rank 3" or "ranks 0, 1, 2" for a message. A long list is cut short."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    text = f"ranks {', '.join(map(str, ranks[:_MAX_NAMED_RANKS]))}"
    if len(ranks) > _MAX_NAMED_RANKS:
        text += f" and {len(ranks) - _MAX_NAMED_RANKS} more"
    return text


class Rendezvous:
    """Exchanges values through the store, under a key prefix that no earlier rendezvous has used.

    Every rank must make one. `store` is a function that returns the store. Its result is never kept, since the store's
    port must be free for the next process group.
    """

    def __init__(self, store: Callable[[], dist.Store], rank: int, size: int, seconds: float | None = None) -> None:
        self.store = store
        self.rank, self.size = rank, size
        self._seconds = seconds or stall_seconds()
        self._parent, self._children = parent_of(rank, size), children_of(rank, size)
        self.prefix = f"shardwise/{self._agree_on_name()}"

    def exchange(self, topic: str, value: object) -> list[Any]:
        """Publish this rank's value, and return every rank's. Each `topic` may be used once.

        The values are joined on their way up the tree, so that a rank reads only a few keys.
        """
        values = [value]
        for child in self._children:
            values += self._read(f"{topic}/{child}")
        self.store().set(f"{self.prefix}/{topic}/{self.rank}", json.dumps(values))
        return self._read(f"{topic}/0")

    def exchange_with(self, peers: Sequence[int], topic: str, value: object) -> dict[int, Any]:
        """Publish this rank's value, and read those of a few peers."""
        self.store().set(f"{self.prefix}/{topic}/{self.rank}", json.dumps([value]))
        return {peer: self._read(f"{topic}/{peer}")[0] for peer in peers}

    def _read(self, key: str) -> list[Any]:
        store, key = self.store(), f"{self.prefix}/{key}"
        if not wait_until(lambda: store.check([key]), self._seconds):
            raise self._absence_error(self.prefix)
        values: list[Any] = json.loads(store.get(key))
        return values

    def _agree_on_name(self) -> str:
        """Return a random name that is the same on all ranks.

        It must be new, since torchrun keeps its store when it restarts the ranks, and its count of restarts differs
        between nodes. So rank 0 picks the name, and each other rank asks its parent for it. A rank asks under a random
        name of its own, so that it cannot read an answer from before a restart.
        """
        store = dist.PrefixStore("shardwise", self.store())
        name = secrets.token_hex(8)
        waiting = set(self._children)
        if self._parent is not None:
            store.set(f"question/{self.rank}", name)
            if not wait_until(lambda: store.check([f"answer/{name}"]), self._seconds):
                raise self._absence_error(None)
            name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/here/{self.rank}", "")

        def answer_children() -> bool:
            waiting.difference_update([child for child in waiting if store.check([f"{name}/here/{child}"])])
            for child in waiting:
                key = f"question/{child}"
                if store.check([key]):
                    store.set(f"answer/{store.get(key).decode()}", name)
            return not waiting

        if not wait_until(answer_children, self._seconds):
            raise self._absence_error(f"shardwise/{name}")
        return name

    def _absence_error(self, prefix: str | None) -> RankError:
        """Return the error that names the ranks that have not come. `prefix` is None if our parent never answered."""
        if prefix is None:
            who = f"rank {self._parent}"
            if self._parent != 0:
                who += ", or one that it waits for,"
        else:
            here = {rank for rank in range(self.size) if self.store().check([f"{prefix}/here/{rank}"])}
            # A rank whose parent is absent cannot say that it is here, so it is not blamed.
            absent = [rank for rank in range(self.size) if rank not in here and parent_of(rank, self.size) in here]
            who = name_ranks(absent) if absent else "a rank"
        return RankError(
            f"{who} did not join the job at a first shardwise call within {self._seconds:g} s (SHARDWISE_TIMEOUT); "
            f"rank {self.rank} waits at {user_line()}"
        )


class GroupStore(dist.Store):
    """The store through which gloo connects one group. It waits for members for as long as `is_wanted()` is true."""

    def __init__(self, rendezvous: Rendezvous, name: str, is_wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._store = rendezvous.store
        self._prefix = f"{rendezvous.prefix}/{name}/"
        self._is_wanted = is_wanted

    def set(self, key: str, value: Any) -> None:
        self._store().set(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store().get(self._prefix + key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        wait_until(lambda: not self._is_wanted() or self._store().check([self._prefix + key for key in keys]), math.inf)
        if not self._is_wanted():
            raise RankError("this rank has left the job")


def wait_until(is_done: Callable[[], bool], seconds: float) -> bool:
    """Poll `is_done` for up to `seconds`, and return whether it became true. A store's own wait would ignore Ctrl-C."""
    began = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(min(0.25, 0.001 + waited / 10))
    return True


def machine_identity() -> str:
    """Return a string that is equal for processes that share a kernel and a network namespace."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def reachable_address() -> str:
    """Return an address of this machine that other machines can connect to.

    It is that of `GLOO_SOCKET_IFNAME`, or else the one that leads to `MASTER_ADDR`, or else the host name's.
    """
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

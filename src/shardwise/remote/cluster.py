"""A set of workers, and the driver's handle on it."""

import atexit
import math
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

import torch

from shardwise.comm.pickling import pickle_task
from shardwise.comm.settings import stall_seconds
from shardwise.comm.spawn import LocalRanks
from shardwise.remote import wire
from shardwise.remote.channel import Channel
from shardwise.remote.driver import Driver
from shardwise.remote.futures import Future, joined
from shardwise.remote.keys import Keys
from shardwise.remote.ref import Ref
from shardwise.remote.serving import address_in, private_folder, serve_in_folder
from shardwise.remote.session import Session

_CLOSE_SECONDS = 3.0
_START_SECONDS = 120


class _Submits:
    def __init__(self, session: Session, ranks: range, joint: bool) -> None:
        self._session, self._ranks, self._joint = session, ranks, joint

    def submit(self, fn: Callable[..., Any], /, *args: object, **kwargs: object) -> Ref:
        """Queue `fn(*args, **kwargs)`, with the arguments as they are now and in the present grad mode.

        Returns at once, unless 4,096 calls or 256 MiB of arguments are already waiting for a worker.
        """
        return Ref(self._session.submit(self._ranks, self._joint, fn, args, kwargs), self._joint)

    def put(self, value: object) -> Ref:
        """Place a copy of `value`. Unlike an argument of `submit`, it sends no gradients back to the original."""
        with torch.no_grad():
            return self.submit(_itself, value)

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} belongs to the driver, and only the driver submits calls")


class Worker(_Submits):
    """`cluster[rank]`. It runs its calls one at a time, in the order in which they were submitted."""

    def __init__(self, session: Session, rank: int) -> None:
        super().__init__(session, range(rank, rank + 1), joint=False)
        self.rank = rank

    def __repr__(self) -> str:
        return f"Worker({self.rank})"


class Cluster(_Submits):
    """Starts that many worker processes on this machine. `Cluster.connect` reaches workers that are running.

    `cluster[rank].submit` runs a function on one worker, and `cluster.submit` runs it on all, as the ranks of one job.
    A worker that answers no heartbeat for `heartbeat_timeout` seconds is lost. One that is busy still answers.
    """

    def __init__(self, workers: int, *, heartbeat_timeout: float = 5.0) -> None:
        if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
            raise ValueError(f"a cluster needs a positive whole number of workers, not {workers!r}")
        _check_seconds("heartbeat_timeout", heartbeat_timeout)
        keys, folder = Keys(secrets.token_hex()), private_folder()
        try:
            with ExitStack() as undo:
                local = undo.enter_context(LocalRanks(workers))
                local.start(pickle_task(serve_in_folder, (keys, folder)), last=True)
                door = address_in(folder, 0).inbox(by_file=True)
                self._attach(keys, door, None, max(stall_seconds(), _START_SECONDS), heartbeat_timeout, local)
                undo.pop_all()
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # With its socket files gone, nothing more can connect.

    @classmethod
    def connect(
        cls, address: str, secret: str | bytes | None = None, *, timeout: float = 60.0, heartbeat_timeout: float = 5.0
    ) -> "Cluster":
        """Become the driver of the workers that `shardwise worker` runs, whose first is at `host` or `host:port`.

        The secret is by default that in SHARDWISE_SECRET. The workers end when this cluster closes.
        """
        _check_seconds("timeout", timeout)
        _check_seconds("heartbeat_timeout", heartbeat_timeout)
        keys, (host, port) = Keys(secret), _host_and_port(address)
        cluster = cls.__new__(cls)
        cluster._attach(keys, wire.tcp(host, port), host, timeout, heartbeat_timeout, None)
        return cluster

    def _attach(
        self, keys: Keys, door: str, host: str | None, timeout: float, heartbeat: float, local: LocalRanks | None
    ) -> None:
        channel, deadline = Channel(keys, heartbeat), time.monotonic() + timeout
        try:
            addresses = channel.ask_for_addresses(door, deadline, local.raise_failure if local else lambda: None)
            if host is not None:  # The first machine may not know the address under which the driver reaches it.
                first = addresses[0].machine
                addresses = [each._replace(host=host) if each.machine == first else each for each in addresses]
            channel.attach([(each.inbox(host is None), each.pulse(host is None)) for each in addresses], deadline)
        except BaseException:
            channel.close(_CLOSE_SECONDS)
            raise

        def explain_loss(rank: int) -> str:
            silence = f"answered no heartbeat for {heartbeat:g} s"
            if local is None:
                return f"is lost: it died, was cut off, or {silence}"
            return local.end(rank) or f"was frozen: it {silence}, and has been killed"

        self._driver, self._local = Driver(channel, len(addresses), explain_loss), local
        super().__init__(Session(self._driver), range(len(addresses)), joint=True)
        self._workers = [Worker(self._session, rank) for rank in self._ranks]
        self._driver.start()
        _open.add(self)

    def live_refs(self, timeout: float | None = None) -> int:
        """How many values the workers hold, once they have run the calls submitted so far. Lost workers hold none."""
        driver = self._driver
        ranks = [rank for rank in self._ranks if rank not in driver.lost and not driver.is_closed]
        counts = [driver.ask(rank, "a count", "count") for rank in ranks]
        total: int = joined(counts, Future("the count of values"), sum).result(timeout)
        return total

    def close(self, timeout: float | None = _CLOSE_SECONDS) -> None:
        """End the workers. Calls that are still queued get `timeout` seconds, and then their futures fail."""
        if self._driver.is_closed:
            return
        _open.discard(self)
        try:
            self._driver.close(timeout)
            if self._local is not None and timeout != 0:
                self._local.wait_for_exit(_CLOSE_SECONDS)
        finally:
            if self._local is not None:
                self._local.close()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self.close(0 if kind is KeyboardInterrupt else _CLOSE_SECONDS)

    def __len__(self) -> int:
        return len(self._workers)

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    def __getitem__(self, rank: int) -> Worker:
        try:
            return self._workers[rank]
        except IndexError:
            raise IndexError(f"there is no worker {rank}: this cluster has workers 0 to {len(self) - 1}") from None

    def __repr__(self) -> str:
        return f"Cluster({len(self)} workers{', closed' * self._driver.is_closed})"


_open: set[Cluster] = set()


@atexit.register
def _close_all() -> None:
    for cluster in list(_open):
        cluster.close()


def _disown_all() -> None:
    """A forked child has none of the driver's threads, and the workers are its parent's."""
    while _open:
        _open.pop()._driver.is_closed = True


os.register_at_fork(after_in_child=_disown_all)


def _itself(value: object) -> Any:
    return value


def _check_seconds(name: str, seconds: object) -> None:
    if not isinstance(seconds, (int, float)) or not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}")


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.removeprefix('tcp://')}")
        host, port = parts.hostname, parts.port or wire.DEFAULT_PORT
        if not host or parts.path or parts.username:
            raise ValueError
    except (ValueError, AttributeError):
        raise ValueError(f"write the address as 'host' or 'host:port', not {address!r}") from None
    return wire.numeric(host), port

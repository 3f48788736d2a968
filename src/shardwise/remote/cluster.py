"""`Cluster` and `Worker`, through which the driver starts workers, submits calls to them, and ends them."""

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
from shardwise.remote.futures import Future, join_futures
from shardwise.remote.keys import Keys
from shardwise.remote.ref import Ref
from shardwise.remote.serving import address_in, private_folder, serve_in_folder
from shardwise.remote.session import DriverSession

_CLOSE_SECONDS = 3.0
_START_SECONDS = 120


class _Submitter:
    """Submits calls to some workers. With `joint`, they run each call together, as the ranks of one job."""

    def __init__(self, session: DriverSession, ranks: range, joint: bool) -> None:
        self._session, self._ranks, self._joint = session, ranks, joint

    def submit(self, fn: Callable[..., Any], /, *args: object, **kwargs: object) -> Ref:
        """Queue `fn(*args, **kwargs)`, and return a `Ref` to its result.

        The arguments are copied now, and the call runs in the present grad mode. A `Ref` anywhere in the function or
        the arguments is replaced by its value.

        This returns at once, unless 4,096 calls or 256 MiB of arguments are already waiting for a worker.
        """
        return Ref(self._session.submit(self._ranks, self._joint, fn, args, kwargs), self._joint)

    def put(self, value: object) -> Ref:
        """Place a copy of `value`, and return a `Ref` to it.

        Unlike an argument of `submit`, the copy sends no gradients back to the original.
        """
        with torch.no_grad():
            return self.submit(_identity, value)

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} belongs to the driver, and only the driver submits calls")


class Worker(_Submitter):
    """One worker of a cluster, as `cluster[rank]` returns it. It runs its calls one at a time, in submission order."""

    def __init__(self, session: DriverSession, rank: int) -> None:
        super().__init__(session, range(rank, rank + 1), joint=False)
        self.rank = rank

    def __repr__(self) -> str:
        return f"Worker({self.rank})"


class Cluster(_Submitter):
    """A set of worker processes that this process drives.

    `Cluster(workers)` starts that many on this machine, and `Cluster.connect` reaches workers that are already running.
    They end with `close`, at the end of a `with` block, or when Python exits.

    `cluster[rank].submit` runs a function on one worker. `cluster.submit` runs it on all, as the ranks of one job, so
    it can use collectives and `sw.compile`.

    A worker that answers no heartbeat for `heartbeat_timeout` seconds is given up as lost, and all that needs it raises
    `RankError`. A worker that is only busy still answers.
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
                first_endpoint = address_in(folder, 0).inbox(by_file=True)
                self._attach(keys, first_endpoint, None, max(stall_seconds(), _START_SECONDS), heartbeat_timeout, local)
                undo.pop_all()
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # With its socket files gone, nothing more can connect.

    @classmethod
    def connect(
        cls, address: str, secret: str | bytes | None = None, *, timeout: float = 60.0, heartbeat_timeout: float = 5.0
    ) -> "Cluster":
        """Become the driver of workers that were started with the command `shardwise worker`.

        `address` is the first worker's, as `host` or `host:port`. `secret` must be the workers' secret, and is read
        from SHARDWISE_SECRET by default. `timeout` is how many seconds to wait for them. The workers end when this
        cluster closes.
        """
        _check_seconds("timeout", timeout)
        _check_seconds("heartbeat_timeout", heartbeat_timeout)
        keys, (host, port) = Keys(secret), _host_and_port(address)
        cluster = cls.__new__(cls)
        cluster._attach(keys, wire.tcp(host, port), host, timeout, heartbeat_timeout, None)
        return cluster

    def _attach(
        self,
        keys: Keys,
        first_endpoint: str,
        host: str | None,
        timeout: float,
        heartbeat: float,
        local: LocalRanks | None,
    ) -> None:
        """Connect to the workers, and finish making this cluster. If we started them, `local` has their processes."""
        channel = Channel(keys, heartbeat)
        deadline = time.monotonic() + timeout
        try:
            addresses = channel.ask_for_addresses(
                first_endpoint, deadline, local.raise_failure if local else lambda: None
            )
            if host is not None:  # The first machine may not know the address under which the driver reaches it.
                first = addresses[0].machine
                addresses = [each._replace(host=host) if each.machine == first else each for each in addresses]
            by_file = host is None
            channel.attach([(each.inbox(by_file), each.pulse(by_file)) for each in addresses], deadline)
        except BaseException:
            channel.close(_CLOSE_SECONDS)
            raise

        def explain_loss(rank: int) -> str:
            silence = f"answered no heartbeat for {heartbeat:g} s"
            if local is None:
                return f"is lost: it died, was cut off, or {silence}"
            return local.end(rank) or f"was frozen: it {silence}, and has been killed"

        self._driver = Driver(channel, len(addresses), explain_loss)
        self._local = local
        super().__init__(DriverSession(self._driver), range(len(addresses)), joint=True)
        self._workers = [Worker(self._session, rank) for rank in self._ranks]
        self._driver.start()
        _open_clusters.add(self)

    def live_refs(self, timeout: float | None = None) -> int:
        """Wait for the calls submitted so far, and return how many values the workers hold. Lost workers hold none."""
        driver = self._driver
        ranks = [rank for rank in self._ranks if rank not in driver.lost and not driver.is_closed]
        counts = [driver.ask(rank, "a count", "count") for rank in ranks]
        total: int = join_futures(counts, Future("the count of values"), sum).result(timeout)
        return total

    def close(self, timeout: float | None = _CLOSE_SECONDS) -> None:
        """End the workers. Calls that are still queued get `timeout` seconds, and then their futures fail."""
        if self._driver.is_closed:
            return
        _open_clusters.discard(self)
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
        if self._driver.is_closed:
            return f"Cluster({len(self)} workers, closed)"
        return f"Cluster({len(self)} workers)"


_open_clusters: set[Cluster] = set()


@atexit.register
def _close_all() -> None:
    for cluster in list(_open_clusters):
        cluster.close()


def _disown_all() -> None:
    """Mark all clusters as closed in a forked child. It has no driver threads, and the workers are its parent's."""
    while _open_clusters:
        _open_clusters.pop()._driver.is_closed = True


os.register_at_fork(after_in_child=_disown_all)


def _identity(value: object) -> Any:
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
    return wire.resolve_host(host), port

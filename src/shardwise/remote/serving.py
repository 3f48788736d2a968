"""The life of a worker process: it listens, connects to its peers, serves one driver, and ends with that driver."""

import ipaddress
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache

import torch.distributed as dist
import zmq

from shardwise._torch.distributed import default_store
from shardwise.backends.allocator import keep_freed_memory
from shardwise.comm.job import current_job
from shardwise.comm.rendezvous import Rendezvous, machine_identity, reachable_address
from shardwise.errors import Error, RankError
from shardwise.remote import wire
from shardwise.remote.keys import Keys
from shardwise.remote.mailbox import WorkerMailbox
from shardwise.remote.tasks import Tasks
from shardwise.remote.wire import DRIVER, Address

_CONNECT_SECONDS = 60
_KEPT_BYTES = 2**26
_MAX_FOLDER_LENGTH = 60  # The path of a socket file may have about 100 bytes.


def private_folder() -> str:
    """Make a folder for socket files that only this user can enter."""
    return tempfile.mkdtemp(
        prefix="shardwise-", dir=None if len(tempfile.gettempdir()) < _MAX_FOLDER_LENGTH else "/tmp"
    )


def address_in(folder: str, rank: int) -> Address:
    """Return the address of a worker whose socket files are in this folder."""
    return Address(machine_identity(), os.path.join(folder, f"inbox-{rank}"), os.path.join(folder, f"pulse-{rank}"))


def serve_in_folder(keys: Keys, folder: str) -> None:
    """Run one of the workers that `Cluster(n)` has started on this machine. Its ZeroMQ sockets are files, not ports."""
    with ExitStack() as stack:
        sockets = _WorkerSockets(keys, folder, stack)
        sockets.connect()
        sockets.serve()


def serve_at(keys: Keys, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Run this rank of the job as a worker, for a driver that connects to rank 0 at `port`.

    Once all workers are connected, rank 0 calls `announce` with its address.
    """
    with ExitStack() as stack:
        folder = private_folder()
        with ExitStack() as starting:
            starting.callback(shutil.rmtree, folder, ignore_errors=True)
            sockets = _WorkerSockets(keys, folder, stack)
            sockets.open_ports(host, port)
            sockets.connect()
        if sockets.rank == 0:
            announce(sockets.address.inbox(by_file=False).removeprefix("tcp://"))
        sockets.serve()


class _WorkerSockets:
    """A worker's sockets, which `stack` closes.

    Messages from all processes arrive at the *inbox*, and answers to the driver leave by it. Messages to other workers
    leave by the *outlet*. The *pulse* carries only the driver's heartbeats.
    """

    def __init__(self, keys: Keys, folder: str, stack: ExitStack) -> None:
        self._keys, self._job = keys, current_job()
        self.rank = self._job.rank
        context = wire.open_context()
        stack.callback(context.term)
        keys.guard(context)
        self._inbox = stack.enter_context(wire.open_socket(context, zmq.ROUTER))
        self._outlet = stack.enter_context(wire.open_outlet(context))
        # The driver subscribes here. ZeroMQ answers its heartbeats without Python, and reports when it has gone.
        self._pulse = stack.enter_context(wire.open_socket(context, zmq.XPUB))
        self._monitor = wire.Monitor(self._outlet)
        stack.enter_context(self._monitor.socket)
        self._addresses: list[Address] = []
        self._peers: dict[str, int] = {}
        self.address = address_in(folder, self.rank)
        keys.bind(self._inbox, self.address.inbox(by_file=True))
        keys.bind(self._pulse, self.address.pulse(by_file=True))

    def open_ports(self, host: str, port: int) -> None:
        """Listen on TCP as well as on the socket files. Only rank 0 uses `port`; the system chooses all other ports."""
        host = wire.resolve_host(host)
        try:
            inbox_port = self._bind_port(self._inbox, host, port if self.rank == 0 else 0)
            pulse_port = self._bind_port(self._pulse, host, 0)
        except zmq.ZMQError as error:
            raise Error(f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
        bound = ipaddress.ip_address(host)
        spans_machines = len(self._job.machine_ranks) < self._job.size
        if bound.is_loopback and spans_machines:
            raise Error("the workers are on several machines, but listen on loopback only. Pass --host 0.0.0.0.")
        if bound.is_unspecified and spans_machines:
            host = reachable_address()
        self.address = self.address._replace(host=host, inbox_port=inbox_port, pulse_port=pulse_port)

    def _bind_port(self, socket: zmq.Socket, host: str, port: int) -> int:
        """Listen on a port, and return its number. With 0, the system chooses it."""
        return int(self._keys.bind(socket, wire.tcp(host, port)).rpartition(":")[2])

    def connect(self) -> None:
        """Connect to every other worker, and return once they have all done the same."""
        job = self._job
        rendezvous = Rendezvous(default_store if job.size > 1 else cache(dist.HashStore), job.rank, job.size)
        self._addresses = [Address(*address) for address in rendezvous.exchange("worker", self.address)]
        for rank, address in enumerate(self._addresses):
            if rank != self.rank:
                by_file = address.machine == self.address.machine and os.path.exists(address.inbox_file)
                endpoint = address.inbox(by_file)
                self._peers[endpoint] = rank
                wire.connect(self._outlet, self._keys, rank, endpoint)
        absent, deadline = dict(self._peers), time.monotonic() + _CONNECT_SECONDS
        while absent and time.monotonic() < deadline:
            for endpoint, event in self._monitor.events(0.1):
                if event == wire.CONNECTED:
                    del absent[endpoint]
                else:  # This connection has failed. Stop waiting, and report it.
                    absent, deadline = {endpoint: self._peers[endpoint]}, 0
                    break
        if absent:
            endpoint, rank = next(iter(absent.items()))
            raise RankError(
                f"worker {self.rank} cannot connect to worker {rank} at {endpoint}. Give every machine the same "
                "secret, and a --host that the others can reach."
            )
        rendezvous.exchange("connected", None)

    def serve(self) -> None:
        """Run the driver's tasks until it says to stop, and return when it hangs up. If it does so earlier, exit."""
        keep_freed_memory(_KEPT_BYTES)
        mailbox = WorkerMailbox(self.rank, self._addresses, self._inbox, self._outlet)
        tasks = Tasks(mailbox)
        finished, driver_left = threading.Event(), threading.Event()

        def report_lost_connections() -> None:
            for endpoint, _ in self._monitor.events():
                mailbox.send(DRIVER, ("cut", self.rank, self._peers[endpoint]))

        def end_with_driver() -> None:
            while self._pulse.recv() != b"\0":  # ZeroMQ sends this when the subscriber has gone.
                pass
            if not finished.is_set():  # A call may be running, and nothing can interrupt that.
                _exit(0)
            driver_left.set()

        def run_tasks() -> None:
            tasks.run()
            finished.set()
            mailbox.flush()
            for thread in threads:
                thread.join()

        threads = [
            threading.Thread(target=_run_or_exit, args=[work], name="shardwise", daemon=True)
            for work in (end_with_driver, lambda: mailbox.run_helper(driver_left, report_lost_connections))
        ]
        for thread in threads:
            thread.start()
        _run_or_exit(run_tasks)


def _run_or_exit(work: Callable[[], None]) -> None:
    """Run `work`, and end the process if it raises. Others notice a dead worker, but would wait for a broken one."""
    try:
        work()
    except KeyboardInterrupt:
        _exit(130)
    except BaseException:
        traceback.print_exc()
        _exit(1)


def _exit(code: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)

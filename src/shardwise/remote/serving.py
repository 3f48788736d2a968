"""A worker's life: listening, connecting to its peers, serving one driver, and ending with it."""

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
from shardwise.remote.mailbox import Mailbox
from shardwise.remote.tasks import Tasks
from shardwise.remote.wire import DRIVER, Address

_CONNECT_SECONDS = 60
_KEPT_BYTES = 2**26
_LONGEST_FOLDER = 60  # The path of a socket file may have about 100 bytes.


def private_folder() -> str:
    return tempfile.mkdtemp(prefix="shardwise-", dir=None if len(tempfile.gettempdir()) < _LONGEST_FOLDER else "/tmp")


def address_in(folder: str, rank: int) -> Address:
    return Address(machine_identity(), os.path.join(folder, f"inbox-{rank}"), os.path.join(folder, f"pulse-{rank}"))


def serve_in_folder(keys: Keys, folder: str) -> None:
    """Be one of the workers of a driver on this machine, with no port."""
    with ExitStack() as stack:
        listener = _Listener(keys, folder, stack)
        listener.connect()
        listener.serve()


def serve_at(keys: Keys, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Be one of the workers of this job, for a driver that connects to the first of them at `port`."""
    with ExitStack() as stack:
        folder = private_folder()
        with ExitStack() as starting:
            starting.callback(shutil.rmtree, folder, ignore_errors=True)
            listener = _Listener(keys, folder, stack)
            listener.open_ports(host, port)
            listener.connect()
        if listener.rank == 0:
            announce(listener.address.inbox(by_file=False).removeprefix("tcp://"))
        listener.serve()


class _Listener:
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
        host = wire.numeric(host)
        try:
            ports = [
                int(self._keys.bind(listening, wire.tcp(host, wanted)).rpartition(":")[2])
                for listening, wanted in ((self._inbox, 0 if self.rank else port), (self._pulse, 0))
            ]
        except zmq.ZMQError as error:
            raise Error(f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
        bound, spans_machines = ipaddress.ip_address(host), len(self._job.machine_ranks) < self._job.size
        if bound.is_loopback and spans_machines:
            raise Error("the workers are on several machines, but listen on loopback only. Pass --host 0.0.0.0.")
        if bound.is_unspecified and spans_machines:
            host = reachable_address()
        self.address = self.address._replace(host=host, inbox_port=ports[0], pulse_port=ports[1])

    def connect(self) -> None:
        """Returns when every worker has reached every other."""
        job = self._job
        rendezvous = Rendezvous(default_store if job.size > 1 else cache(dist.HashStore), job.rank, job.size)
        self._addresses = [Address(*address) for address in rendezvous.exchange("worker", self.address)]
        for rank, address in enumerate(self._addresses):
            if rank != self.rank:
                endpoint = address.inbox(address.machine == self.address.machine and os.path.exists(address.inbox_file))
                self._peers[endpoint] = rank
                wire.connect(self._outlet, self._keys, rank, endpoint)
        absent, deadline = dict(self._peers), time.monotonic() + _CONNECT_SECONDS
        while absent and time.monotonic() < deadline:
            for endpoint, event in self._monitor.events(0.1):
                if event == wire.CONNECTED:
                    del absent[endpoint]
                else:
                    absent, deadline = {endpoint: self._peers[endpoint]}, 0
                    break
        for endpoint, rank in absent.items():
            raise RankError(
                f"worker {self.rank} cannot connect to worker {rank} at {endpoint}. Give every machine the same "
                "secret, and a --host that the others can reach."
            )
        rendezvous.exchange("connected", None)

    def serve(self) -> None:
        keep_freed_memory(_KEPT_BYTES)
        mailbox = Mailbox(self.rank, self._addresses, self._inbox, self._outlet)
        tasks, finished, dismissed = Tasks(mailbox), threading.Event(), threading.Event()

        def report_cuts() -> None:
            for endpoint, _ in self._monitor.events():
                mailbox.send(DRIVER, ("cut", self.rank, self._peers[endpoint]))

        def end_with_driver() -> None:
            while self._pulse.recv() != b"\0":
                pass
            if not finished.is_set():  # A call may be running, and nothing can interrupt that.
                _exit(0)
            dismissed.set()

        def lead() -> None:
            tasks.run()
            finished.set()
            mailbox.flush()
            for thread in threads:
                thread.join()

        threads = [
            threading.Thread(target=_or_exit, args=[work], name="shardwise", daemon=True)
            for work in (end_with_driver, lambda: mailbox.help(dismissed, report_cuts))
        ]
        for thread in threads:
            thread.start()
        _or_exit(lead)


def _or_exit(work: Callable[[], None]) -> None:
    """A worker with a broken thread would leave others waiting. Its death is something that they can see."""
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

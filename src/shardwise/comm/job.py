"""The job that this process belongs to: joining it, leaving it, and choosing a transport for each collective.

A *job* is the set of ranks in torch.distributed's default process group, together with the connections that shardwise
opens between them. A process with no process group and no launcher is a job of one rank.
"""

import atexit
import hmac
import itertools
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import torch
import torch.distributed as dist

from shardwise._torch.distributed import default_store, hang_up_gloo, outside_tracing
from shardwise.comm.call import CollectiveCall
from shardwise.comm.connections import connect_neighbours
from shardwise.comm.exchanges import Exchanges
from shardwise.comm.launch import launch, start_process_group
from shardwise.comm.meetings import Meetings
from shardwise.comm.progress import Progress
from shardwise.comm.rendezvous import Rendezvous, machine_identity, reachable_address
from shardwise.comm.serving import Request, Server
from shardwise.comm.settings import chosen_transport
from shardwise.comm.transports import HostTransport, Transport, engine
from shardwise.comm.transports.alone import AloneTransport
from shardwise.comm.transports.device import DeviceTransport, backend_name
from shardwise.comm.transports.gloo import GlooTransport
from shardwise.comm.transports.shm import SharedMemoryTransport, open_shared_memory
from shardwise.comm.transports.tcp import TcpTransport
from shardwise.comm.watchdog import Watchdog
from shardwise.errors import RankError

T = TypeVar("T")


class Job(Exchanges):
    """This rank's connections to the other ranks of its job. Get it from `current_job`.

    Making one blocks until every rank does so. With `alone`, it is a job of one rank even if a process group exists.
    """

    def __init__(self, alone: bool = False) -> None:
        if dist.is_initialized() and not alone:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        else:
            self.rank, self.size = 0, 1
        self.machine_ranks: tuple[int, ...] = (0,)  # The ranks that are on this machine.
        self.calls: dict[object, tuple[CollectiveCall, Transport]] = {}  # The cache of `ops.begin`.
        self.everyone = tuple(range(self.size))
        self.progress = Progress()
        self.serials = itertools.count()  # Numbers for objects that all ranks make in the same order.
        self.calls_by_hand = Counter[tuple[int, ...]]()  # How many collectives of `sw.comm` each group has started.
        self._key: bytes | None = None  # Known only to the job's ranks.
        self.shared_memory: SharedMemoryTransport | None = None
        self._network: TcpTransport | GlooTransport | None = None
        self._background_gloo: GlooTransport | None = None
        self._background: Future[None] | None = None
        self.device_transport: DeviceTransport | None = None
        self.server: Server | None = None  # `start_serving` makes this and `meetings`, once the job has sharded state.
        self.meetings: Meetings | None = None
        if self.size == 1:
            self.watchdog = Watchdog(0, 1, {})
        else:
            with outside_tracing():
                self._connect()
        transport = self._host_transport(self.everyone)
        signing_key = self._key if isinstance(transport, GlooTransport) else None
        super().__init__(self.rank, self.size, self.watchdog, transport, signing_key)

    def _connect(self) -> None:
        """Find the other ranks, start the watchdog, and open the transports that all ranks can use."""
        own_settings = chosen_transport(), engine.core is not None
        rendezvous = Rendezvous(default_store, self.rank, self.size)
        facts = rendezvous.exchange("machine", [machine_identity(), own_settings])
        machines = [machine for machine, _ in facts]
        self.machine_ranks = tuple(rank for rank in self.everyone if machines[rank] == machines[self.rank])
        address = "127.0.0.1" if len(self.machine_ranks) == self.size else reachable_address()
        self._address = address
        links, self._key = connect_neighbours(rendezvous, address)
        self.watchdog = Watchdog(self.rank, self.size, links)
        choices, have_core = zip(*(settings for _, settings in facts), strict=True)
        if set(choices) == {"auto"}:
            self.shared_memory = open_shared_memory(rendezvous, self.machine_ranks, self.watchdog)
        shared_memory_failed = self.shared_memory is None and "tcp" not in choices
        if "c10d" in choices or not all(have_core) or shared_memory_failed:
            self._network = GlooTransport(rendezvous, address, self.watchdog)
        elif self.shared_memory is None or len(self.machine_ranks) < self.size:
            self._network = TcpTransport(rendezvous, address, self._key, len(self.machine_ranks), self.watchdog)
        self._background_gloo = GlooTransport(rendezvous, address, self.watchdog, "background")
        self.device_transport = DeviceTransport(self.watchdog, self._host_transport)

    def start_serving(self, find: Callable[[Request], torch.Tensor]) -> None:
        """Let the other ranks read the tensors that `find` returns, and open the transport for meetings.

        Every rank must call this, once. See `serving.py` and `meetings.py`.
        """
        assert self._key is not None
        with outside_tracing():
            rendezvous = Rendezvous(default_store, self.rank, self.size)
            transport: HostTransport | None = None
            if self._network is None:
                transport = open_shared_memory(rendezvous, self.everyone, self.watchdog)
            elif isinstance(self._network, TcpTransport):
                key = hmac.digest(self._key, b"meetings", "sha256")
                transport = TcpTransport(rendezvous, self._address, key, len(self.machine_ranks), self.watchdog)
            if transport is None:
                transport = GlooTransport(rendezvous, self._address, self.watchdog, "meetings")
            self.meetings = Meetings(self.rank, self.size, self.watchdog, transport)
            self.server = Server(rendezvous, self._address, self._key, self.watchdog, find)

    @property
    def is_current(self) -> bool:
        """Whether this job can still run collectives. A script may go on after it has destroyed its process group."""
        group = dist.group.WORLD
        return self is joined_job() and group is not None and group is _job_group_ref() and not self.watchdog.failure

    @property
    def overlaps_on_the_host(self) -> bool:
        """Whether CPU tensors travel while the ranks compute. Through shared memory, the ranks themselves copy them."""
        return self._network is not None

    def transport_name(self, device: torch.device | str) -> str:
        """Return how tensors on this device travel among all the ranks: "shm", "tcp", "gloo", "nccl" or "none"."""
        device_type = torch.device(device).type
        if self.size == 1:
            return "none"
        if device_type == "cpu":
            if self._network is None:
                return "shm"
            return "tcp" if isinstance(self._network, TcpTransport) else "gloo"
        if (name := backend_name(device_type)) is None:
            raise ValueError(
                f"the process group has no backend for {device_type} tensors (it has {dist.get_backend_config()}); "
                "move the tensors, or name a backend for their device in init_process_group"
            )
        return name

    def transport_for(self, call: CollectiveCall) -> Transport:
        """Return the transport that can run this call, given its device and where its members are."""
        if max(map(max, call.spec.groups)) >= self.size:
            raise ValueError(f"{call.text} names ranks {call.spec.groups}, but the job has only {self.size}")
        if call.device.type == "cpu" or len(call.members) == 1:
            return self._host_transport(call.members)
        self.transport_name(call.device)  # Raises if the process group has no backend for this device.
        assert self.device_transport is not None
        return self.device_transport

    def _host_transport(self, members: tuple[int, ...]) -> Transport:
        """Return the fastest transport for CPU tensors that reaches all these ranks."""
        if len(members) == 1:
            return AloneTransport()
        if self.shared_memory is not None and set(members) <= set(self.machine_ranks):
            return self.shared_memory
        assert self._network is not None
        return self._network

    def prepare(self, groups: Sequence[Sequence[int]], device: torch.device) -> None:
        """Make the process groups that collectives on this device need for a partition of the ranks into `groups`.

        Every rank must call this. Collectives on the CPU need no process group.
        """
        if self.device_transport is not None and device.type != "cpu":
            self.device_transport.prepare([tuple(group) for group in groups], self.transport_name(device))

    def in_background(self, work: Callable[[Exchanges], None]) -> "Future[None]":
        """Run `work` in a thread, after any earlier such work has ended. Every rank must call this.

        `work` is given `Exchanges` on a separate transport, so they need not keep in order with the main thread's.
        """
        self.finish_background()
        exchanges = Exchanges(self.rank, self.size, self.watchdog, self._background_gloo or AloneTransport(), self._key)
        exchanges.collect(lambda: None)  # Connect at once, since the process group may soon be destroyed.
        pool = ThreadPoolExecutor(1, "shardwise-background")
        self._background = pool.submit(work, exchanges)
        pool.shutdown(wait=False)
        return self._background

    def finish_background(self) -> None:
        """Wait for the work that `in_background` has started, if any."""
        if self._background is not None:
            wait([self._background])

    def leave(self, error: BaseException | None = None, is_exiting: bool = False) -> None:
        """Tell the other ranks why this one is leaving, and close its connections.

        Unless it ends with an `error`, it first finishes the collectives that it has started, and serves its shards for
        as long as other ranks may read them.
        """
        transports = [each for each in (self.shared_memory, self._network, self._background_gloo) if each is not None]
        finished = False
        try:
            self.finish_background()
            if error is None and self.watchdog.failure is None:
                with suppress(RankError):
                    for transport in transports:
                        transport.drain()
                    finished = True
            if finished and self.server is not None:
                self._serve_until_all_have_gone(is_exiting)
        finally:
            reason = f"raised {type(error).__name__}: {str(error)[:500]}" if error else _FINISHED_REASON
            self.watchdog.close(reason, finished)
            self.watchdog.failure = self.watchdog.failure or "this rank has left the job"
            for each in (*transports, self.meetings, self.server):
                if each is not None:
                    each.close()
            self.meetings = self.server = None

    def _serve_until_all_have_gone(self, is_exiting: bool) -> None:
        """Wait for all the other ranks to leave. One may be saving or evaluating, and need this rank's shards."""
        if not self.watchdog.stay_until_all_have_gone(_FINISHED_REASON, _SECONDS_BEFORE_HANGING_UP):
            # A rank that waits for this one in a collective of torch's learns of its end only from gloo's sockets.
            if is_exiting and dist.is_initialized() and "gloo" in dist.get_backend_config():
                hang_up_gloo()
            self.watchdog.stay_until_all_have_gone(_FINISHED_REASON)


_SECONDS_BEFORE_HANGING_UP = 2
_FINISHED_REASON = "has finished and left the job (did it run out of batches?)"


def _no_group() -> None:
    """Take the place of the weak reference to the process group, for a job that has no group."""
    return None


_job: Job | None = None
_job_group_ref: Callable[[], object] = _no_group
_override: Job | None = None


def override_job(job: Job | None) -> None:
    """Make `job` the current job, until this is called with None. This is for work that a rank does by itself."""
    global _override
    _override = job


def current_job() -> Job:
    """Return the job of the default process group. If this rank has not joined it yet, wait for all ranks to join.

    If there is no process group, one is started from the launcher's environment variables. With no launcher either, the
    job has one rank.
    """
    if _override is not None:
        return _override
    group = dist.group.WORLD
    if _job is not None and group is _job_group_ref() and (group is not None or _job_group_ref is _no_group):
        return _job
    return _join()


def joined_job() -> Job | None:
    """Return the job that this rank has joined, or None. Unlike `current_job`, this never joins one."""
    return _override or _job


def job_size() -> int:
    """Return the number of ranks, without joining a job or communicating."""
    if _override is not None:
        return _override.size
    if dist.is_initialized():
        return dist.get_world_size()
    return found.size if (found := launch()) else 1


def leave_job(error: BaseException | None = None, is_exiting: bool = False) -> None:
    """Leave the current job, if any. If every rank does, the next `current_job()` joins afresh."""
    global _job
    job, _job = _job, None
    if job is not None:
        job.leave(error, is_exiting)


def destroy_at_exit() -> None:
    """Have the default process group destroyed when this process exits. Call this only for a group that we started."""
    atexit.register(_destroy_process_group, os.getpid())


def _destroy_process_group(owner: int) -> None:
    if os.getpid() == owner and dist.is_initialized():
        _leave_at_exit()
        if not hasattr(sys, "last_value"):  # After an uncaught error, NCCL could wait here for ever.
            dist.destroy_process_group()


def _join() -> Job:
    global _job, _job_group_ref
    leave_job()
    if not dist.is_initialized() and (found := launch()):
        start_process_group(found)
        destroy_at_exit()
    _job = Job()
    _job_group_ref = weakref.ref(dist.group.WORLD) if dist.is_initialized() else _no_group
    return _job


@atexit.register
def _leave_at_exit() -> None:
    leave_job(getattr(sys, "last_value", None), is_exiting=True)


_inherited_jobs: list[Job] = []  # In a forked child, this keeps the parent's job from being cleaned up.


def _forget_in_child() -> None:
    """Detach a forked child, such as a DataLoader's worker, from its parent's job.

    The child is not a rank, and it has none of the threads that the job's cleanup would join.
    """
    global _job
    if _job is not None:
        _job._background = None
    if _job is not None and _job.size > 1:
        _job.watchdog.drop_links()
        _inherited_jobs.append(_job)
        _job = None


os.register_at_fork(after_in_child=_forget_in_child)

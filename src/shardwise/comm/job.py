"""The job that this process belongs to: joining and leaving it, and choosing transports."""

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
from functools import partial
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
    """This rank's view of the job."""

    def __init__(self, alone: bool = False) -> None:
        is_joint = dist.is_initialized() and not alone
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_joint else (0, 1)
        self.machine_ranks: tuple[int, ...] = (0,)
        self.calls: dict[object, tuple[CollectiveCall, Transport]] = {}  # What `start` has worked out before.
        self.everyone = tuple(range(self.size))
        self.progress, self.serials = Progress(), itertools.count()
        self.calls_by_hand = Counter[tuple[int, ...]]()  # How many collectives of `sw.comm` each group has started.
        self._key: bytes | None = None  # Known only to the job's ranks.
        self.shared_memory: SharedMemoryTransport | None = None
        self._network: TcpTransport | GlooTransport | None = None
        self._background_gloo: GlooTransport | None = None
        self._background: Future[None] | None = None
        self.device_transport: DeviceTransport | None = None
        self.server: Server | None = None  # These two exist once the job has sharded state.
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
        wanted = chosen_transport(), engine.core is not None
        rendezvous = Rendezvous(default_store, self.rank, self.size)
        facts = rendezvous.exchange("machine", [machine_identity(), wanted])
        machines = [machine for machine, _ in facts]
        self.machine_ranks = tuple(rank for rank in self.everyone if machines[rank] == machines[self.rank])
        address = "127.0.0.1" if len(self.machine_ranks) == self.size else reachable_address()
        self._address = address
        links, self._key = connect_neighbours(rendezvous, address)
        self.watchdog = Watchdog(self.rank, self.size, links)
        choices, have_core = zip(*(wanted for _, wanted in facts), strict=True)
        if set(choices) == {"auto"}:
            self.shared_memory = open_shared_memory(rendezvous, self.machine_ranks, self.watchdog)
        if "c10d" in choices or not all(have_core) or not (self.shared_memory or "tcp" in choices):
            self._network = GlooTransport(rendezvous, address, self.watchdog)
        elif self.shared_memory is None or len(self.machine_ranks) < self.size:
            self._network = TcpTransport(rendezvous, address, self._key, len(self.machine_ranks), self.watchdog)
        self._background_gloo = GlooTransport(rendezvous, address, self.watchdog, "background")
        self.device_transport = DeviceTransport(self.watchdog, self._host_transport)

    def start_serving(self, find: Callable[[Request], torch.Tensor]) -> None:
        """Every rank calls this, once. From then on, any of them can read what `find` gives on the others."""
        assert self._key is not None
        with outside_tracing():
            rendezvous = Rendezvous(default_store, self.rank, self.size)
            transport: HostTransport | None = None
            if self._network is None:
                transport = open_shared_memory(rendezvous, self.everyone, self.watchdog)
            elif isinstance(self._network, TcpTransport):
                key = hmac.digest(self._key, b"meetings", "sha256")
                transport = TcpTransport(rendezvous, self._address, key, len(self.machine_ranks), self.watchdog)
            fallback = partial(GlooTransport, rendezvous, self._address, self.watchdog, "meetings")
            self.meetings = Meetings(self.rank, self.size, self.watchdog, transport or fallback())
            self.server = Server(rendezvous, self._address, self._key, self.watchdog, find)

    @property
    def is_current(self) -> bool:
        """Whether collectives can still be made in it. A script may go on after it has destroyed its process group."""
        return self is joined_job() and dist.group.WORLD is _group_of_job() is not None and not self.watchdog.failure

    @property
    def overlaps_on_the_host(self) -> bool:
        """Whether CPU tensors travel while the ranks compute. Through shared memory, the ranks themselves copy them."""
        return self._network is not None

    def transport_name(self, device: torch.device | str) -> str:
        """How tensors on this device travel among all the job's ranks: "shm", "tcp", "gloo", "nccl", or "none"."""
        device_type = torch.device(device).type
        if self.size == 1:
            return "none"
        if device_type == "cpu":
            return "shm" if self._network is None else "tcp" if isinstance(self._network, TcpTransport) else "gloo"
        if (name := backend_name(device_type)) is None:
            raise ValueError(
                f"the process group has no backend for {device_type} tensors (it has {dist.get_backend_config()}); "
                "move the tensors, or name a backend for their device in init_process_group"
            )
        return name

    def transport_for(self, call: CollectiveCall) -> Transport:
        if max(map(max, call.spec.groups)) >= self.size:
            raise ValueError(f"{call.text} names ranks {call.spec.groups}, but the job has only {self.size}")
        if call.device.type == "cpu" or len(call.members) == 1:
            return self._host_transport(call.members)
        self.transport_name(call.device)
        assert self.device_transport is not None
        return self.device_transport

    def _host_transport(self, members: tuple[int, ...]) -> Transport:
        if len(members) == 1:
            return AloneTransport()
        if self.shared_memory is not None and set(members) <= set(self.machine_ranks):
            return self.shared_memory
        assert self._network is not None
        return self._network

    def prepare(self, groups: Sequence[Sequence[int]], device: torch.device) -> None:
        """Make the process groups that this device's tensors need for a partition of the ranks. The CPU's need none."""
        if self.device_transport is not None and device.type != "cpu":
            self.device_transport.prepare([tuple(group) for group in groups], self.transport_name(device))

    def in_background(self, work: Callable[[Exchanges], None]) -> "Future[None]":
        """Run `work` in a thread, with exchanges that keep an order of their own. Every rank calls this."""
        self.finish_background()
        exchanges = Exchanges(self.rank, self.size, self.watchdog, self._background_gloo or AloneTransport(), self._key)
        exchanges.collect(bool)  # Connects now, since the process group may soon be destroyed.
        pool = ThreadPoolExecutor(1, "shardwise-background")
        self._background = pool.submit(work, exchanges)
        pool.shutdown(wait=False)
        return self._background

    def finish_background(self) -> None:
        if self._background is not None:
            wait([self._background])

    def leave(self, error: BaseException | None = None, is_exiting: bool = False) -> None:
        """Finish what other ranks may still wait for, unless this rank ends in an error, and tell them why it left."""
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
            reason = f"raised {type(error).__name__}: {str(error)[:500]}" if error else _FINISHED
            self.watchdog.close(reason, finished)
            self.watchdog.failure = self.watchdog.failure or "this rank has left the job"
            for each in (*transports, self.meetings, self.server):
                if each is not None:
                    each.close()
            self.meetings = self.server = None

    def _serve_until_all_have_gone(self, is_exiting: bool) -> None:
        """Another rank may be saving or evaluating, and need this one's shards."""
        if not self.watchdog.stay_until_all_have_gone(_FINISHED, _SECONDS_BEFORE_HANGING_UP):
            # A rank that waits for this one in a collective of torch's learns of its end only from gloo's sockets.
            if is_exiting and dist.is_initialized() and "gloo" in dist.get_backend_config():
                hang_up_gloo()
            self.watchdog.stay_until_all_have_gone(_FINISHED)


_SECONDS_BEFORE_HANGING_UP = 2
_FINISHED = "has finished and left the job (did it run out of batches?)"


def _no_group() -> None:
    return None


_job: Job | None = None
_group_of_job: Callable[[], object] = _no_group
_stand_in: Job | None = None


def stand_in(job: Job | None) -> None:
    """Make `job` the current one, until this is called with None. For work that a rank does by itself."""
    global _stand_in
    _stand_in = job


def current_job() -> Job:
    """The job of the default process group, made from a launcher's environment if need be; else a job of one rank."""
    if _stand_in is not None:
        return _stand_in
    group = dist.group.WORLD
    if _job is not None and group is _group_of_job() and (group is not None or _group_of_job is _no_group):
        return _job
    return _join()


def joined_job() -> Job | None:
    return _stand_in or _job


def job_size() -> int:
    """The number of ranks, without joining or communicating."""
    if _stand_in is not None:
        return _stand_in.size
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
    """For a process group that we started."""
    atexit.register(_destroy_process_group, os.getpid())


def _destroy_process_group(owner: int) -> None:
    if os.getpid() == owner and dist.is_initialized():
        _leave_at_exit()
        if not hasattr(sys, "last_value"):  # After an uncaught error, NCCL could wait here for ever.
            dist.destroy_process_group()


def _join() -> Job:
    global _job, _group_of_job
    leave_job()
    if not dist.is_initialized() and (found := launch()):
        start_process_group(found)
        destroy_at_exit()
    _job = Job()
    _group_of_job = weakref.ref(dist.group.WORLD) if dist.is_initialized() else _no_group
    return _job


@atexit.register
def _leave_at_exit() -> None:
    leave_job(getattr(sys, "last_value", None), is_exiting=True)


_inherited_jobs: list[Job] = []


def _forget_in_child() -> None:
    """A forked child, such as a DataLoader's worker, is no rank. It has none of the threads that cleanup would join."""
    global _job
    if _job is not None:
        _job._background = None
    if _job is not None and _job.size > 1:
        _job.watchdog.drop_links()
        _inherited_jobs.append(_job)
        _job = None


os.register_at_fork(after_in_child=_forget_in_child)

"""The job that this process belongs to: joining and leaving it, and the exchanges that keep its ranks in step."""

import atexit
import hashlib
import itertools
import os
import pickle
import socket
import struct
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import default_store, outside_tracing
from shardwise.comm import interrupts
from shardwise.comm.call import CollectiveCall
from shardwise.comm.pickling import dumps
from shardwise.comm.progress import Progress
from shardwise.comm.remote_error import RemoteError
from shardwise.comm.rendezvous import (
    LOOPBACK_INTERFACE,
    Rendezvous,
    connect_pairs,
    fresh_store,
    machine_identity,
    name_ranks,
    reachable_address,
)
from shardwise.comm.settings import stall_seconds, wants_shared_memory
from shardwise.comm.spec import parse_spec, transfer_spec
from shardwise.comm.transports import Transport
from shardwise.comm.transports.alone import AloneTransport
from shardwise.comm.transports.device import DeviceTransport, backend_name
from shardwise.comm.transports.gloo import GlooTransport
from shardwise.comm.transports.shm import SharedMemoryTransport, open_shared_memory
from shardwise.comm.watchdog import Watchdog
from shardwise.errors import RankError
from shardwise.source import user_line

T = TypeVar("T")
TOKEN_BYTES = 16
_ENTRY = struct.Struct(f"{TOKEN_BYTES}sq")  # What each rank gives in an agreement.


class Job:
    """This rank's view of the job. Every rank must make the same exchanges, in the same order."""

    def __init__(self, alone: bool = False) -> None:
        is_joint = dist.is_initialized() and not alone
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_joint else (0, 1)
        self.machine_ranks: tuple[int, ...] = (0,)
        self.calls: dict[Any, tuple[CollectiveCall, Transport]] = {}  # What `start` has worked out before.
        self.everyone = tuple(range(self.size))
        self.progress, self.serials = Progress(), itertools.count()
        self._agreements: dict[
            tuple[str, str], tuple[CollectiveCall, Transport, list[Tensor], memoryview, memoryview]
        ] = {}
        self.shared_memory: SharedMemoryTransport | None = None
        self._gloo: GlooTransport | None = None
        self.device_transport: DeviceTransport | None = None
        if self.size == 1:
            self.watchdog = Watchdog(0, {})
            self.peers_key = _key_of([socket.gethostname(), 0])
        else:
            with outside_tracing():
                self._connect()

    def _connect(self) -> None:
        wanted = wants_shared_memory()
        rendezvous = Rendezvous(default_store(), self.rank, self.size)
        facts = rendezvous.exchange("machine", [machine_identity(), socket.gethostname(), wanted])
        machines = [machine for machine, _, _ in facts]
        self.machine_ranks = tuple(rank for rank in self.everyone if machines[rank] == machines[self.rank])
        self.peers_key = _key_of([(host, machines.index(machine)) for machine, host, _ in facts])
        address = "127.0.0.1" if len(self.machine_ranks) == self.size else reachable_address()
        self.watchdog = Watchdog(self.rank, connect_pairs(rendezvous, address))
        if all(wants for _, _, wants in facts):
            self.shared_memory = open_shared_memory(rendezvous, self.machine_ranks, self.watchdog)
        if self.shared_memory is None or len(self.machine_ranks) < self.size:
            self._gloo = GlooTransport(rendezvous, address, self.watchdog)
        self.device_transport = DeviceTransport(self.watchdog, self._host_transport)
        rendezvous.close()

    def transport_name(self, device: torch.device | str) -> str:
        """How tensors on this device travel among all the job's ranks: "shm", "gloo", "nccl", or "none" for one."""
        device_type = torch.device(device).type
        if self.size == 1:
            return "none"
        if device_type == "cpu":
            return "gloo" if self._gloo else "shm"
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
        assert self._gloo is not None
        return self._gloo

    def prepare(self, groups: Sequence[Sequence[int]]) -> None:
        """Make the process groups that accelerator tensors need for this partition. CPU tensors need none."""
        if self.device_transport is not None and torch.accelerator.is_available():
            self.device_transport.prepare([tuple(group) for group in groups])

    def busy(self) -> AbstractContextManager[None]:
        """Marks this rank as working, so that ranks that wait for it do not count a stall."""
        return self.watchdog.busy()

    def agree(
        self, token: bytes, describe: Callable[[], dict[str, str]], what: str, number: int = 0, *, saves: bool = False
    ) -> list[int]:
        """Every rank's `number`. Unless all tokens match, `RankError`, with the entries of `describe()` that differ.

        Ctrl-C reaches one rank before a step and another just inside it. So a rank that `saves` waits for the others to
        be interrupted too.
        """
        if len(token) != TOKEN_BYTES:
            raise ValueError(f"a token has {TOKEN_BYTES} bytes, not {len(token)}")
        while self.size > 1:
            tokens, numbers = zip(*self._exchange(_ENTRY.pack(token, number), what), strict=True)
            if tokens.count(token) == self.size:
                return list(numbers)
            savers, descriptions = zip(*self.collect(lambda: (saves, describe())), strict=True)
            if len(set(savers)) == 1:
                raise RankError(_differences(what, descriptions))
            if not all(self.collect(lambda: saves or interrupts.arrives())):
                saving = name_ranks([rank for rank in self.everyone if savers[rank]])
                raise RankError(f"only {saving} called sw.save, as rank {self.rank} reached {what} at {user_line()}")
            if not saves:
                interrupts.deliver()
        return [number]

    def _exchange(self, entry: bytes, what: str) -> Iterator[tuple[bytes, int]]:
        key = what, user_line()
        call, transport, buffers, own, everyone = self._agreements.get(key) or self._new_agreement(*key)
        if self.watchdog.failure is not None:
            self.watchdog.refuse(call.text)
        own[:] = entry
        try:
            transport.wait(call, transport.start(call, buffers))
        except BaseException:
            del self._agreements[key]  # The unfinished transfer still owns these buffers.
            raise
        return _ENTRY.iter_unpack(everyone)

    def _new_agreement(
        self, what: str, line: str
    ) -> tuple[CollectiveCall, Transport, list[Tensor], memoryview, memoryview]:
        call = self._own_call("all_gather", "the check before a compiled step", (_ENTRY.size,))
        call.text = f"the check of {what} at {line}"
        own, everyone = bytearray(_ENTRY.size), bytearray(_ENTRY.size * self.size)
        buffers = [torch.frombuffer(own, dtype=torch.uint8), torch.frombuffer(everyone, dtype=torch.uint8)]
        entry = call, self.transport_for(call), buffers, memoryview(own), memoryview(everyone)
        self._agreements[what, line] = entry
        return entry

    def share(self, compute: Callable[[], T], src: int = 0) -> T:
        """What `compute()` returns, or raises, on rank `src`. It may take any time."""
        if not 0 <= src < self.size:
            raise ValueError(f"src is {src}, but the job's ranks are 0 to {self.size - 1}")
        name = f"the sharing of rank {src}'s result"
        value: T = self._outcomes(compute if self.rank == src else lambda: None, name)[src]
        return value

    def collect(self, compute: Callable[[], T]) -> list[T]:
        """What `compute()` returns on each rank. If it raises on any, it raises on all. It may take any time."""
        return self._outcomes(compute, "the collection of every rank's result")

    def _outcomes(self, compute: Callable[[], Any], name: str) -> list[Any]:
        if self.size == 1:
            return [compute()]
        value, raised = None, None
        with self.busy():
            try:
                value = compute()
                payload = dumps(value)
            except Exception as error:
                raised, payload = error, pickle.dumps(RemoteError(error, self.rank))
        with outside_tracing():
            payloads = self._gather_bytes(payload, name)
        if raised is not None:
            raise raised
        outcomes = [value if rank == self.rank else pickle.loads(data) for rank, data in enumerate(payloads)]
        for outcome in outcomes:
            if isinstance(outcome, RemoteError):
                raise outcome.rebuild()
        return outcomes

    def _gather_bytes(self, payload: bytes, name: str) -> list[bytes]:
        def run(kind: str, data: bytes, splits: Sequence[int] = ()) -> bytes:
            call = self._own_call(kind, name, (len(data),), splits)
            if self.watchdog.failure is not None:
                self.watchdog.refuse(call.text)
            result = torch.empty(call.result_shapes[0], dtype=torch.uint8, device="cpu")
            transport = self.transport_for(call)
            transport.wait(call, transport.start(call, [torch.frombuffer(bytearray(data), dtype=torch.uint8), result]))
            return result.numpy().tobytes()

        sizes = memoryview(run("all_gather", len(payload).to_bytes(8, sys.byteorder))).cast("q").tolist()
        joined = run("all_to_all", payload * self.size, [len(payload)] * self.size + sizes)
        return [joined[sum(sizes[:rank]) : sum(sizes[: rank + 1])] for rank in self.everyone]

    def _own_call(self, kind: str, name: str, shape: tuple[int, ...], splits: Sequence[int] = ()) -> CollectiveCall:
        spec = parse_spec(transfer_spec(kind, (self.everyone,), source=user_line(), name=name))
        return CollectiveCall(spec, self.rank, [shape], [torch.uint8], splits)

    def leave(self, error: BaseException | None = None) -> None:
        """Finish what other ranks may still wait for, unless this rank ends in an error, and tell them why it left."""
        transports = [transport for transport in (self.shared_memory, self._gloo) if transport is not None]
        finished = False
        try:
            if error is None and self.watchdog.failure is None:
                with suppress(RankError):
                    for transport in transports:
                        transport.drain()
                    finished = True
        finally:
            reason = f"raised {type(error).__name__}: {str(error)[:500]}" if error else _FINISHED
            self.watchdog.close(reason, finished)
            self.watchdog.failure = self.watchdog.failure or "this rank has left the job"
            for transport in transports:
                transport.close()


_FINISHED = "has finished and left the job (did it run out of batches?)"


def token_of(*parts: object) -> bytes:
    """For `Job.agree`. The parts must have the same `repr` in every process."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=TOKEN_BYTES).digest()


def _key_of(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _differences(what: str, descriptions: Sequence[dict[str, str]]) -> str:
    lines = []
    for name in dict.fromkeys(name for description in descriptions for name in description):
        ranks_by_value: dict[str, list[int]] = {}
        for rank, description in enumerate(descriptions):
            ranks_by_value.setdefault(description.get(name, "nothing"), []).append(rank)
        if len(ranks_by_value) > 1:
            lines.append(f"  {name}: " + "; ".join(f"{v} on {name_ranks(r)}" for v, r in ranks_by_value.items()))
    if len(lines) > 12:
        lines[12:] = [f"  and {len(lines) - 12} more"]
    return "\n".join([f"ranks disagree about {what} at {user_line()}" + (":" if lines else ""), *lines])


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
    """The job of the default process group, made from torchrun's environment if need be; else a job of one rank."""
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
    return int(os.environ["WORLD_SIZE"]) if _launched() else 1


def leave_job(error: BaseException | None = None) -> None:
    """Leave the current job, if any. If every rank does, the next `current_job()` joins afresh."""
    global _job
    job, _job = _job, None
    if job is not None:
        job.leave(error)


def init_process_group(local: bool, **options: Any) -> None:
    """Start torch.distributed, with NCCL beside gloo if every rank on this machine can have its own GPU."""
    if local:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        if dist.is_nccl_available() and torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
            backend = "cpu:gloo,cuda:nccl"
    timeout = timedelta(seconds=max(stall_seconds(), 600))
    if not options and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        options = {"store": fresh_store(store, rank, size, timeout), "rank": rank, "world_size": size}
    dist.init_process_group(backend, timeout=timeout, **options)
    atexit.register(_destroy_process_group, os.getpid())


def _destroy_process_group(owner: int) -> None:
    if os.getpid() == owner and dist.is_initialized():
        _leave_at_exit()
        if not hasattr(sys, "last_value"):  # After an uncaught error, NCCL could wait here for ever.
            dist.destroy_process_group()


def _launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _join() -> Job:
    global _job, _group_of_job
    leave_job()
    if not dist.is_initialized() and _launched():
        init_process_group(local=os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"])
    _job = Job()
    _group_of_job = weakref.ref(dist.group.WORLD) if dist.is_initialized() else _no_group
    return _job


@atexit.register
def _leave_at_exit() -> None:
    leave_job(getattr(sys, "last_value", None))


_inherited_jobs: list[Job] = []


def _forget_in_child() -> None:
    """A forked child, such as a DataLoader's worker, is no rank. It has none of the threads that cleanup would join."""
    global _job
    if _job is not None and _job.size > 1:
        _job.watchdog.drop_links()
        _inherited_jobs.append(_job)
        _job = None


os.register_at_fork(after_in_child=_forget_in_child)

"""Reads the environment that a launcher (torchrun, srun or MPI) has set, and starts torch.distributed from it."""

import os
import re
import socket
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwise.comm.rendezvous import LOOPBACK_INTERFACE, Rendezvous, machine_identity
from shardwise.comm.settings import stall_seconds
from shardwise.comm.topology import FAN
from shardwise.errors import Error

# Each launcher's variables for the job's size, the rank, the local rank, and the number of ranks on this machine.
# The first launcher whose size is set is used. Slurm is last, since srun often starts one of the others.
_LAUNCHERS = [
    ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_TASKS_PER_NODE"),
]
_LOOPBACK = "127.0.0.1"
_PORTS = range(15_000, 30_000)  # These lie below Linux's range of ephemeral ports.
_HOW_TO_RUN_ALONE = "To run each process alone, set WORLD_SIZE=1."


class LaunchInfo(NamedTuple):
    """What the launcher's environment variables say about this process."""

    size: int
    rank: int | None
    local_rank: int | None
    is_local: bool  # Whether all ranks are on this machine.


def launch() -> LaunchInfo | None:
    """Return what the launcher says about this process, or None if no launcher started it."""
    for names in _LAUNCHERS:
        # Slurm also sets this variable for an allocation's batch script or shell, which runs as a single process.
        if names[0] == "SLURM_NTASKS" and (os.environ.get("ENVIRONMENT") == "BATCH" or names[1] not in os.environ):
            continue
        size, rank, local_rank = map(_int_variable, names[:3])
        if size is not None:
            return LaunchInfo(size, rank, local_rank, os.environ.get(names[3]) == str(size))
    return None


def export_variables(found: LaunchInfo) -> None:
    """Set the variables that torchrun would have set, unless they are set already.

    Then `init_process_group` works under any launcher, also when the user calls it.
    """
    host = _LOOPBACK if found.is_local else _first_host(_slurm_variable("STEP_NODELIST", "JOB_NODELIST", "NODELIST"))
    job = _int_variable("SLURM_JOB_ID")
    step = _int_variable("SLURM_STEP_ID") or 0
    values = {
        "WORLD_SIZE": found.size,
        "RANK": found.rank,
        "LOCAL_RANK": found.local_rank,
        "LOCAL_WORLD_SIZE": found.size if found.is_local else None,
        "MASTER_PORT": None if job is None else _PORTS[(job * 31 + step) % len(_PORTS)],
        "MASTER_ADDR": host,
    }
    for name, value in values.items():
        if value is not None and found.size > 1 and not os.environ.get(name):
            os.environ[name] = str(value)


def start_process_group(found: LaunchInfo) -> None:
    """Start the default process group. Do nothing if a single process was launched, with no address to meet at."""
    export_variables(found)
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        if found.size == 1:
            return
        raise Error(
            f"this process was started as one of {found.size}, but cannot find the others without "
            f"{' and '.join(missing)}. Set that for every process, or start them with torchrun or srun. "
            f"{_HOW_TO_RUN_ALONE}"
        )
    if found.rank is None or not 0 <= found.rank < found.size:
        raise Error(
            f"this process was started as rank {found.rank} of {found.size}, which cannot be. {_HOW_TO_RUN_ALONE}"
        )
    host, port = os.environ["MASTER_ADDR"], _int_variable("MASTER_PORT")
    store: dist.Store
    if (found.rank, host) == (0, _LOOPBACK) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        store = loopback_store(port or 0)
    else:
        store, *_ = next(dist.rendezvous("env://", timeout=group_timeout()))
    init_process_group(store, found.rank, found.size, found.is_local)


def loopback_store(port: int = 0) -> dist.TCPStore:
    """Start a store that listens on the loopback interface only. With port 0, the system chooses the port."""
    listener = socket.create_server((_LOOPBACK, port))  # Left to itself, the store binds every interface.
    port = listener.getsockname()[1]
    return dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def init_process_group(store: dist.Store, rank: int, size: int, is_local: bool) -> None:
    """Start the default process group on this store. It has gloo, and also NCCL if every rank can have its own GPU."""
    if is_local:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    if size > FAN:  # Without this, gloo would connect every pair of ranks at once.
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    rendezvous = Rendezvous(lambda: store, rank, size, group_timeout().total_seconds())
    cards: dict[str, list[list[str]]] = {}  # For each machine, the GPUs that each of its ranks sees.
    for machine, own in rendezvous.exchange("cards", [machine_identity(), visible_cards()]):
        cards.setdefault(machine, []).append(own)
    have_own_gpus = all(all(by_rank) and len(set().union(*by_rank)) >= len(by_rank) for by_rank in cards.values())
    backend = "cpu:gloo,cuda:nccl" if have_own_gpus and dist.is_nccl_available() else "gloo"
    prefixed_store = dist.PrefixStore(rendezvous.prefix, store)
    dist.init_process_group(backend, timeout=group_timeout(), store=prefixed_store, rank=rank, world_size=size)


def visible_cards() -> list[str]:
    """Return an identifier for each GPU that this process sees, in the order of their indices.

    An index alone would not do, since a launcher may show each rank a different GPU under the same index.
    """
    indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return [str(getattr(torch.cuda.get_device_properties(index), "uuid", index))[:13] for index in indices]


def group_timeout() -> timedelta:
    """Return the timeout for the process groups that we make. It is at least ten minutes."""
    return timedelta(seconds=max(stall_seconds(), 600))


def _int_variable(name: str) -> int | None:
    if (text := os.environ.get(name, "").strip()) and not text.isdecimal():
        raise Error(f"{name} must be a whole number, not {text!r}. Mend it, or unset it.")
    return int(text) if text else None


def _slurm_variable(*names: str) -> str:
    """Return the first of these `SLURM_` variables that is set, or an empty string."""
    return next(filter(None, (os.environ.get(f"SLURM_{name}") for name in names)), "")


def _first_host(hosts: str) -> str | None:
    """Return the first host of a Slurm node list: `gpu03` for `gpu[03-05,09],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0] or None

"""The default memory budget: how many bytes a rank's tensors may take when the user gives no `memory=`."""

import os
import socket
from collections import Counter
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from shardwise.comm.job import Job
from shardwise.compiler.search.hardware import GPU_MEMORY_SHARE

# The share of a container's memory limit that tensors may take. The interpreter counts against the limit too, and a
# process that exceeds it is killed.
CONTAINER_MEMORY_SHARE = 0.85

_OWN_GROUPS, _GROUPS_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

# The size in bytes of each pool of memory that a rank draws on. Ranks that share a pool have the same key for it.
Pools = dict[object, int]

_set_aside: WeakKeyDictionary[object, tuple[str, int]] = WeakKeyDictionary()


def reserve_memory(holder: object, device: torch.device, nbytes: int) -> None:
    """Leave `nbytes` on that kind of device out of the default budget, for as long as `holder` lives."""
    _set_aside[holder] = device.type, nbytes


def default_budget(job: Job, device: torch.device, sharers: int) -> int | None:
    """Return the budget of the rank with the least room, or None for an unknown kind of device.

    Every rank must call this. `sharers` is the number of ranks that use this rank's GPU.
    """
    if device.type == "cuda":
        budget = min(job.collect(lambda: gpu_budget(device, sharers)))
    elif device.type == "cpu":
        budget = job.decide(_memory_pools, lambda pools: [_smallest_share(pools)] * len(pools))
    else:
        return None
    taken = job.share(lambda: sum(nbytes for kind, nbytes in list(_set_aside.values()) if kind == device.type))
    return max(budget - taken, 1)


def estimate_own_budget(ranks_on_the_machine: int) -> int:
    """Estimate this rank's budget without asking the others, for the device that it is likely to use."""
    if torch.cuda.is_available():
        return gpu_budget(torch.device("cuda", 0), 1)
    return min(_memory_pools().values()) // ranks_on_the_machine


def gpu_budget(device: torch.device, sharers: int) -> int:
    """Return the budget of one of the `sharers` ranks that use a GPU."""
    return int(GPU_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory / sharers)


def _smallest_share(pools_by_rank: list[Pools]) -> int:
    """Divide each pool among the ranks that draw on it, and return the smallest share.

    The ranks' pools may differ. Slurm, for one, may give each rank a limit of its own.
    """
    users = Counter(name for pools in pools_by_rank for name in pools)
    return min(nbytes // users[name] for pools in pools_by_rank for name, nbytes in pools.items())


def _memory_pools() -> Pools:
    """Return the machine's memory, and the limit of each control group around this process."""
    machine = _text_of(_BOOT_ID) or socket.gethostname()
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    pools: Pools = {machine: physical}
    for path in _limit_files():
        text = _text_of(path)
        if text.isdigit() and int(text) < physical:  # No limit is written as "max", or as a huge number.
            pools[machine, path.stat().st_ino] = int(CONTAINER_MEMORY_SHARE * int(text))
    return pools


def _limit_files() -> list[Path]:
    """List the files that may hold memory limits, under version 1 or 2 of Linux's control groups.

    A container often sees its own group as the root, while its path is still the host's. Then only the root exists.
    """
    files = []
    for line in _text_of(_OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            if not controllers:
                files += [_GROUPS_ROOT / each / "memory.max", _GROUPS_ROOT / each / "memory.high"]
            elif "memory" in controllers.split(","):
                files.append(_GROUPS_ROOT / "memory" / each / "memory.limit_in_bytes")
    return files


def _text_of(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

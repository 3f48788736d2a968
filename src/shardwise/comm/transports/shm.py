"""Runs collectives on CPU tensors between the ranks of one machine, through shared memory.

The ranks map one *segment* of memory, which has a ring buffer from each rank to each other. The C core moves the bytes.
"""

import ctypes
import mmap
import os
import secrets
import warnings

from torch import Tensor

from shardwise.comm.rendezvous import Rendezvous
from shardwise.comm.settings import allowed_cores, within_quota
from shardwise.comm.transports import engine
from shardwise.comm.transports.engine import EngineTransport
from shardwise.comm.watchdog import Watchdog

_SEGMENT_BYTES = 32 * 2**20
_MIN_RING_BYTES, _MAX_RING_BYTES = 16 * 2**10, 2**20
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class SharedMemoryTransport(EngineTransport):
    """The transport among the ranks that have mapped one segment. `open_shared_memory` makes it."""

    def __init__(self, segment: mmap.mmap, ranks: tuple[int, ...], spins: bool, watchdog: Watchdog) -> None:
        super().__init__(segment, ranks, _ring_bytes(len(ranks)), spins, watchdog)


def open_shared_memory(
    rendezvous: Rendezvous, ranks: tuple[int, ...], watchdog: Watchdog
) -> SharedMemoryTransport | None:
    """Open the transport among this machine's `ranks`. Every rank of the job must call this.

    If any rank of the job cannot use shared memory, rank 0 warns, and all return None.

    The machine's first rank makes the segment, and the others open it through /proc. It never has a name in any folder,
    so nothing is left behind, whenever a rank is killed.
    """
    descriptor, segment, offer, problem = None, None, None, None
    try:
        if engine.core is None:
            raise OSError("its C core is not built; that needs Linux, and a C compiler when shardwise is installed")
        size = engine.core.segment_bytes(len(ranks), _ring_bytes(len(ranks)))
        if rendezvous.rank == ranks[0]:
            name = f"shardwise-{secrets.token_hex(8)}"
            descriptor = _memfd_create(name)
            os.posix_fallocate(descriptor, 0, size)  # Too little memory is an error here, not SIGBUS later.
            offer = [f"/proc/{os.getpid()}/fd/{descriptor}", name]
    except OSError as error:
        problem = str(error)
    offers = rendezvous.exchange("segment", [offer, allowed_cores()])
    if problem is None and offers[ranks[0]][0] is not None:
        try:
            segment = _map_segment(size, *offers[ranks[0]][0])
        except OSError as error:
            problem = str(error)
    problems = rendezvous.exchange("mapped", problem)
    if descriptor is not None:
        os.close(descriptor)
    if segment is None or any(problems):
        if rendezvous.rank == 0:
            rank, problem = next((rank, problem) for rank, problem in enumerate(problems) if problem)
            warnings.warn(
                f"shardwise is using gloo, which is slower, because rank {rank} cannot use shared memory: {problem}",
                stacklevel=2,
            )
        return None
    cores = within_quota(len({core for rank in ranks for core in offers[rank][1]}))
    return SharedMemoryTransport(segment, ranks, len(ranks) <= cores, watchdog)


def prefer_huge_pages(result: Tensor) -> None:
    """Ask the kernel to back a new, large CPU tensor with huge pages.

    Such a tensor comes fresh from the kernel, and faulting in small pages costs more than the collective that fills it.
    """
    if engine.core is not None:
        engine.core.prefer_huge_pages(result.data_ptr(), result.nbytes)


def _memfd_create(name: str) -> int:
    """Do what `os.memfd_create` does. A Python that was built for an old C library, as conda-forge's is, lacks that."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError("its C library has no memfd_create; that needs glibc 2.27")
    if (descriptor := int(create(name.encode(), _CLOSE_ON_EXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map_segment(size: int, path: str, name: str) -> mmap.mmap:
    """Map another rank's segment from its path under /proc, after checking by its name that it is the right file."""
    if name not in os.readlink(path):
        raise OSError("the ranks of this machine do not see the same processes")
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)


def _ring_bytes(ranks: int) -> int:
    """Return the size of the ring from one rank to another, which is a power of two."""
    share = _SEGMENT_BYTES // max(1, ranks * (ranks - 1))
    return max(_MIN_RING_BYTES, min(_MAX_RING_BYTES, 1 << (share.bit_length() - 1)))

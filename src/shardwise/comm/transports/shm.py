"""CPU tensors between the ranks of one machine, through shared memory. The C core moves and reduces the bytes."""

import ctypes
import importlib
import mmap
import os
import secrets
import warnings
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.call import MAX_TEXT_BYTES, CollectiveCall
from shardwise.comm.rendezvous import Rendezvous
from shardwise.comm.settings import allowed_cores, within_quota
from shardwise.comm.watchdog import SLICE_SECONDS, Watchdog

try:
    _core: Any = importlib.import_module("shardwise.comm._core")
except ImportError:
    _core = None

_SEGMENT_BYTES = 32 * 2**20
_RING_BYTES = (16 * 2**10, 2**20)
_SPIN_SECONDS = 1e-3  # Ranks are not pinned to cores as well: that gains nothing that can be measured.
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

# In the order of the enums in core/reduce.h.
_OPS = (None, "sum", "max", "min")
_ELEMENTS = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


class SharedMemoryTransport:
    def __init__(self, segment: mmap.mmap, ranks: tuple[int, ...], spins: bool, watchdog: Watchdog) -> None:
        self._ranks, self._watchdog = ranks, watchdog
        own = ranks.index(watchdog.rank)
        self.spins = spins
        self._engine = _core.Engine(segment, len(ranks), own, _ring_bytes(len(ranks)), _SPIN_SECONDS * spins)

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> Any:
        if call.prepared is None:
            call.prepared = self._encode(call)
        return self._engine.start(call.prepared, buffers)

    def wait(self, call: CollectiveCall, transfer: object) -> None:
        if not self._engine.wait(transfer, SLICE_SECONDS):
            self._watchdog.watch(call.text, lambda: self._advance(transfer))

    def drain(self) -> None:
        self._watchdog.watch("a collective that was started but never waited for", lambda: self._advance(None))

    def close(self) -> None:
        self._engine.close()

    def _advance(self, transfer: object) -> Sequence[int] | None:
        if self._engine.wait(transfer, SLICE_SECONDS):
            return None
        if disagreement := self._engine.disagreement():
            own_call, seat, peer_call = disagreement
            self._watchdog.fail_disagreement(own_call, self._ranks[seat], peer_call)
        return [self._ranks[seat] for seat in self._engine.awaited(transfer)]

    def _encode(self, call: CollectiveCall) -> bytes:
        """The call as a `Program` of core/engine.h."""
        dtypes = call.wire_dtypes
        text = call.text.encode(errors="replace")[-MAX_TEXT_BYTES:]
        words = array("q", [len(text), len(call.rounds), len(call.members), call.own, len(dtypes)])
        words.extend(self._ranks.index(rank) for rank in call.members)
        words.extend(_ELEMENTS.index(dtype.to_real()) if call.direct_round.op else 0 for dtype in dtypes)
        for step in call.rounds:
            words.append(_OPS.index(step.op))
            for sent, received in zip(step.sends, step.receives, strict=True):
                for (buffer, start, length), dtype in zip(sent + received, dtypes * 2, strict=True):
                    words.extend((buffer, start * dtype.itemsize, length * dtype.itemsize))
        return call.digest + words.tobytes() + text


def open_shared_memory(
    rendezvous: Rendezvous, ranks: tuple[int, ...], watchdog: Watchdog
) -> SharedMemoryTransport | None:
    """The transport among this machine's `ranks`; None, after one warning, if any rank of the job cannot have it.

    The segment never has a name in any folder, so nothing can be left behind, whenever a rank is killed.
    """
    descriptor, segment, offer, problem = None, None, None, None
    try:
        if _core is None:
            raise OSError("its C core is not built; that needs Linux, and a C compiler when shardwise is installed")
        size = _core.segment_bytes(len(ranks), _ring_bytes(len(ranks)))
        if rendezvous.rank == ranks[0]:
            name = f"shardwise-{secrets.token_hex(8)}"
            descriptor = _nameless_file(name)
            os.posix_fallocate(descriptor, 0, size)  # Too little memory is an error here, not SIGBUS later.
            offer = [f"/proc/{os.getpid()}/fd/{descriptor}", name]
    except OSError as error:
        problem = str(error)
    offers = rendezvous.exchange("segment", [offer, allowed_cores()])
    if problem is None and offers[ranks[0]][0] is not None:
        try:
            segment = _map(size, *offers[ranks[0]][0])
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
    """Large results come fresh from the kernel, and faulting in small pages costs more than the transfer."""
    if _core is not None:
        _core.prefer_huge_pages(result.data_ptr(), result.nbytes)


def _nameless_file(name: str) -> int:
    """`os.memfd_create`, which a Python that was built for an old C library lacks, as conda-forge's is."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError("its C library has no memfd_create; that needs glibc 2.27")
    if (descriptor := int(create(name.encode(), _CLOSE_ON_EXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map(size: int, path: str, name: str) -> mmap.mmap:
    if name not in os.readlink(path):
        raise OSError("the ranks of this machine do not see the same processes")
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)


def _ring_bytes(ranks: int) -> int:
    """The size of the ring from one rank to another: a power of two."""
    share = _SEGMENT_BYTES // max(1, ranks * (ranks - 1))
    return max(_RING_BYTES[0], min(_RING_BYTES[1], 1 << (share.bit_length() - 1)))

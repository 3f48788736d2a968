"""The Python side of the C core (`comm/core`), which moves and reduces CPU tensors by shared memory or sockets.

`core` is None if the C core was not built. It knows a rank by its *seat*: its position among the transport's ranks.
"""

import importlib
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.call import MAX_TEXT_BYTES, CollectiveCall
from shardwise.comm.watchdog import SLICE_SECONDS, Watchdog

try:
    core: Any = importlib.import_module("shardwise.comm._core")
except ImportError:
    core = None

# How long a wait spins before it sleeps. Ranks are not pinned to cores, since that brings no measurable gain.
_SPIN_SECONDS = 1e-3

# In the order of the enums in core/reduce.h.
_OPS = (None, "sum", "max", "min")
_ELEMENTS = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


class EngineTransport:
    """Base of the transports that the C core runs. It joins `ranks` by a shared `segment`, or by sockets if that is
    None.

    `spins` says whether a wait spins before it sleeps, which pays only if every rank has a core.
    """

    def __init__(self, segment: object, ranks: Sequence[int], ring_bytes: int, spins: bool, watchdog: Watchdog) -> None:
        self._ranks, self._watchdog, self.spins = ranks, watchdog, spins
        spin_seconds = _SPIN_SECONDS if spins else 0.0
        self._engine = core.Engine(segment, len(ranks), ranks.index(watchdog.rank), ring_bytes, spin_seconds)

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> Any:
        if call.prepared is None:
            call.prepared = self._encode(call)
        return self._engine.start(call.prepared, buffers)

    def wait(self, call: CollectiveCall, handle: object) -> None:
        if not self._engine.wait(handle, SLICE_SECONDS):
            self._watchdog.watch(call.text, lambda: self._advance(handle))

    def ends_within(self, handle: object, seconds: float) -> bool:
        return bool(self._engine.wait(handle, seconds))

    def drain(self) -> None:
        """Wait for every collective that has been started."""
        self._watchdog.watch("a collective that was started but never waited for", lambda: self._advance(None))

    def close(self) -> None:
        self._engine.close()

    def _advance(self, handle: object) -> Sequence[int] | None:
        """Wait briefly for a call, or for all if `handle` is None. Return None when done, or else the awaited ranks."""
        if self._engine.wait(handle, SLICE_SECONDS):
            return None
        if disagreement := self._engine.disagreement():
            own_call, seat, peer_call = disagreement
            self._watchdog.fail_disagreement(own_call, self._ranks[seat], peer_call)
        return [self._ranks[seat] for seat in self._engine.awaited(handle)]

    def _encode(self, call: CollectiveCall) -> bytes:
        """Encode the call as the `Program` struct of core/engine.h."""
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

"""Finding out whether all ranks have come to the same work, with no risk of waiting for one that never comes.

A meeting is two small all-reduces, on a transport of their own. In the first, each rank says what it has come for. In
the second it says whether it is still there. A rank that runs out of patience starts the second at once, as absent, and
waits for neither. So all ranks learn the same outcome, and a meeting that took place can be followed by collectives.
"""

import math
import struct
import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm import interrupts
from shardwise.comm.call import CollectiveCall
from shardwise.comm.spec import Spec
from shardwise.comm.transports import HostTransport
from shardwise.comm.watchdog import SLICE_SECONDS, Watchdog

_LEAST_SECONDS = 0.005
_BUSY_SECONDS = 0.5  # A rank that said it was busy this recently still is.
_READING_SECONDS = 10.0  # Likewise for one that has read a shard.
_TOKEN = struct.Struct("<ii4xi")  # Three parts of a token, which are small enough to be negated.
_FLAGS = 4


class Outcome(NamedTuple):
    """Of a meeting that all ranks have attended."""

    is_unanimous: bool  # Whether they all brought the same token.
    flags: list[bool]  # For each flag, whether any rank has raised it.


class _Round(NamedTuple):
    call: CollectiveCall
    transfer: Any
    result: Tensor


class Meetings:
    def __init__(self, rank: int, size: int, watchdog: Watchdog, transport: HostTransport) -> None:
        self._watchdog, self._transport = watchdog, transport
        spec = Spec("all_reduce", (tuple(range(size)),), "max", "", 0, (), "a meeting of the ranks")
        self._first, self._second = (CollectiveCall(spec, rank, [(n,)], [torch.int64], ()) for n in (6 + _FLAGS, 1))
        self._abandoned: list[_Round] = []  # Of a meeting that some rank has yet to come to.
        self._patience: dict[Hashable, float] = {}
        self._in_use, self._insists = threading.Lock(), False

    def attend(
        self, token: bytes, flags: Sequence[bool], site: Hashable, seconds: float, insists: bool = False
    ) -> Outcome | None:
        """None if some rank has not come within `seconds`. Each time that happens at a `site`, it waits less there.

        While some rank has yet to come to an earlier meeting, it does not wait at all, unless it `insists`. Then it
        also waits for as long as another rank goes on reading shards, as one that saves a large model does.
        """
        if not self._in_use.acquire(blocking=seconds == math.inf):
            return None
        try:
            share, self._insists = self._patience.get(site, 1.0), insists
            deadline = time.monotonic() + max(seconds * share, _LEAST_SECONDS)
            if not self._has_caught_up(deadline if insists else 0):
                return None
            outcome = self._attend(token, flags, deadline)
            if seconds < math.inf:
                self._patience[site] = max(share / 4, 1e-4) if outcome is None else min(share * 2, 1.0)
            return outcome
        finally:
            self._in_use.release()

    def close(self) -> None:
        self._transport.close()

    def _attend(self, token: bytes, flags: Sequence[bool], deadline: float) -> Outcome | None:
        parts = _TOKEN.unpack(token)
        # The largest value and the largest negated value show whether all are equal.
        numbers = [*parts, *(-part for part in parts), *flags, *[0] * (_FLAGS - len(flags))]
        while True:
            first, has_stayed = self._start(self._first, numbers), False
            try:
                has_stayed = self._ends_by(first, deadline)
            finally:
                second = self._start(self._second, [not has_stayed])
                self._abandoned = [first, second]
            if not has_stayed:
                return None
            self._transport.wait(second.call, second.transfer)
            self._abandoned = []
            if not second.result.item():
                found = first.result.tolist()
                is_unanimous = all(most == -negated for most, negated in zip(found[:3], found[3:6], strict=True))
                return Outcome(is_unanimous, list(map(bool, found[6 : 6 + len(flags)])))

    def _has_caught_up(self, deadline: float) -> bool:
        if all(self._ends_by(each, deadline) for each in self._abandoned):
            self._abandoned = []
        return not self._abandoned

    def _start(self, call: CollectiveCall, numbers: list[Any]) -> _Round:
        with torch.inference_mode(False):
            given = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            result = torch.empty_like(given)
        return _Round(call, self._transport.start(call, [given, result]), result)

    def _ends_by(self, round: _Round, deadline: float) -> bool:
        if deadline == math.inf:
            self._transport.wait(round.call, round.transfer)
            return True
        watchdog, began = self._watchdog, time.monotonic()
        while not self._transport.ends_within(round.transfer, min(max(deadline - time.monotonic(), 0), SLICE_SECONDS)):
            interrupts.deliver_if_overdue(began)
            is_busy = deadline and time.monotonic() - watchdog.last_busy < _BUSY_SECONDS
            is_busy = is_busy or (self._insists and time.monotonic() - watchdog.last_read < _READING_SECONDS)
            if watchdog.gone or watchdog.failure or (time.monotonic() >= deadline and not is_busy):
                return False
            if is_busy:
                deadline = max(deadline, time.monotonic() + SLICE_SECONDS)
        return True

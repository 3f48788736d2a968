"""Finds out whether all ranks have reached the same work, with no risk of waiting for one that never will.

In a script written for DDP, a rank may do something alone, such as saving or evaluating. So before it uses collectives,
it *attends a meeting*: a barrier that it can give up on.

A meeting is two small all-reduces, on a transport of their own. In the first, each rank says what it has come for. In
the second, it says whether it is still there. A rank whose time runs out starts the second at once, marked as absent,
and waits for neither. So all ranks learn the same outcome, and a meeting that took place can be followed by
collectives.
"""

import math
import struct
import threading
import time
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm import interrupts
from shardwise.comm.call import CollectiveCall
from shardwise.comm.spec import Spec
from shardwise.comm.transports import HostTransport
from shardwise.comm.watchdog import SLICE_SECONDS, Watchdog

_MIN_WAIT_SECONDS = 0.005
_BUSY_SECONDS = 0.5  # A rank that said it was busy this recently counts as still busy.
_READING_SECONDS = 10.0  # A rank that read one of our shards this recently counts as still reading.
_TOKEN = struct.Struct("<ii4xi")  # Takes three 32-bit parts from a token, which can be negated without overflow.
_MAX_FLAGS = 5


class MeetingOutcome(NamedTuple):
    """The result of a meeting that all ranks have attended."""

    is_unanimous: bool  # Whether they all brought the same token.
    flags: list[bool]  # For each flag, whether any rank has raised it.


class _RunningReduction(NamedTuple):
    """One of a meeting's two all-reduces, after it has started."""

    call: CollectiveCall
    handle: Any
    result: Tensor


class Meetings:
    """This rank's side of the job's meetings."""

    def __init__(self, rank: int, size: int, watchdog: Watchdog, transport: HostTransport) -> None:
        self._watchdog, self._transport = watchdog, transport
        spec = Spec("all_reduce", (tuple(range(size)),), "max", "", 0, (), "a meeting of the ranks")
        self._announcement = CollectiveCall(spec, rank, [(6 + _MAX_FLAGS,)], [torch.int64], ())
        self._confirmation = CollectiveCall(spec, rank, [(1,)], [torch.int64], ())
        # The all-reduces of a meeting that this rank gave up on, and that some rank has yet to come to.
        self._abandoned: list[_RunningReduction] = []
        self._failed_sites: set[Hashable] = set()  # Where this rank has given up on that meeting.
        self._patience: dict[Hashable, float] = {}  # For each site, the fraction of `seconds` to wait there.
        self._in_use = threading.Lock()
        self._insists = False

    def attend(
        self, token: bytes, flags: Collection[int], site: Hashable, seconds: float, insists: bool = False
    ) -> MeetingOutcome | None:
        """Wait for all ranks to attend, and return the outcome. Return None if some rank has not come within `seconds`.

        `token` identifies the work that this rank has come for, and `flags` has the indices of those that it raises.
        `site` identifies the place in the user's code: each time that a meeting fails there, the next one waits less.

        While some rank has yet to come to an earlier meeting, this does not wait at all, unless it `insists`. Then it
        waits once at each site, and for as long as another rank goes on reading shards, as one that saves a model does.
        """
        if not self._in_use.acquire(blocking=seconds == math.inf):
            return None
        try:
            self._insists = insists
            share = self._patience.get(site, 1.0)
            deadline = time.monotonic() + max(seconds * share, _MIN_WAIT_SECONDS)
            waits_for_earlier = seconds == math.inf or (insists and site not in self._failed_sites)
            if not self._finish_abandoned(deadline if waits_for_earlier else 0):
                self._failed_sites.add(site)
                return None
            outcome = self._attend(token, flags, deadline)
            self._failed_sites = {site} if outcome is None else set()
            if seconds < math.inf:
                self._patience[site] = max(share / 4, 1e-4) if outcome is None else min(share * 2, 1.0)
            return outcome
        finally:
            self._in_use.release()

    def close(self) -> None:
        self._transport.close()

    def _attend(self, token: bytes, flags: Collection[int], deadline: float) -> MeetingOutcome | None:
        """Run the two all-reduces. If another rank had given up on that meeting, go on to the next."""
        parts = _TOKEN.unpack(token)
        # The all-reduce takes the maximum. All values are equal if their maximum is minus that of their negations.
        numbers = [*parts, *(-part for part in parts), *(flag in flags for flag in range(_MAX_FLAGS))]
        while True:
            first = self._start(self._announcement, numbers)
            has_stayed = False
            try:
                has_stayed = self._ends_by(first, deadline)
            finally:
                second = self._start(self._confirmation, [not has_stayed])
                self._abandoned = [first, second]
            if not has_stayed:
                return None
            self._transport.wait(second.call, second.handle)
            self._abandoned = []
            if not second.result.item():
                found = first.result.tolist()
                is_unanimous = all(most == -negated for most, negated in zip(found[:3], found[3:6], strict=True))
                return MeetingOutcome(is_unanimous, list(map(bool, found[6:])))

    def _finish_abandoned(self, deadline: float) -> bool:
        """Wait until the deadline for the last meeting that this rank gave up on. Return whether that is over."""
        if all(self._ends_by(each, deadline) for each in self._abandoned):
            self._abandoned = []
        return not self._abandoned

    def _start(self, call: CollectiveCall, numbers: list[int]) -> _RunningReduction:
        with torch.inference_mode(False):
            given = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            result = torch.empty_like(given)
        return _RunningReduction(call, self._transport.start(call, [given, result]), result)

    def _ends_by(self, reduction: _RunningReduction, deadline: float) -> bool:
        """Wait for an all-reduce, and return whether it ended in time. A busy rank extends the deadline."""
        if deadline == math.inf:
            self._transport.wait(reduction.call, reduction.handle)
            return True
        watchdog, began = self._watchdog, time.monotonic()
        while not self._transport.ends_within(
            reduction.handle, min(max(deadline - time.monotonic(), 0), SLICE_SECONDS)
        ):
            interrupts.deliver_if_overdue(began)
            is_busy = deadline != 0 and time.monotonic() - watchdog.last_busy < _BUSY_SECONDS
            is_busy = is_busy or (self._insists and time.monotonic() - watchdog.last_read < _READING_SECONDS)
            if watchdog.gone or watchdog.failure or (time.monotonic() >= deadline and not is_busy):
                return False
            if is_busy:
                deadline = max(deadline, time.monotonic() + SLICE_SECONDS)
        return True

"""Deliveries: the objects behind a `Pending`, which wait for one tensor and know how to send its gradient back.

There is one kind for the collectives of `sw.comm`, and one for those that torch.distributed has started. `sw.embedding`
has its own.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from shardwise._torch.autograd import version_of
from shardwise._torch.distributed import wait_for_async_tensor
from shardwise.comm.job import current_job, joined_job
from shardwise.comm.ops import begin, finish
from shardwise.comm.spec import transposed_spec
from shardwise.comm.transports.device import wait_for_torch
from shardwise.comm.watchdog import SLICE_SECONDS

_ADOPTED_TEXT = "a torch.distributed collective given to sw.comm.adopt"


class Delivery(Protocol):
    """A tensor that is in flight. The communication starts when the object is made."""

    fresh: bool  # Whether nobody else holds the tensor that `finish` returns.

    def finish(self) -> Tensor:
        """Wait for the tensor, and return it."""

    def reverser(self) -> Callable[[Tensor], "Delivery"]:
        """Return a function that starts sending the result's gradient back. It must keep no tensor alive."""


class CollectiveDelivery:
    """A running collective of `sw.comm`. It reads `x` while it runs, and fails if `x` is written to before the wait.

    Torch's version counter reveals such a write. Where the counter cannot tell, a copy of `x` is sent instead.
    `is_copy` says that nobody else holds `x`, so that neither is needed.
    """

    fresh = True

    def __init__(self, x: Tensor, spec: str, splits: Sequence[int], is_copy: bool = False) -> None:
        self._spec, self._splits = spec, splits
        self._input_and_version: tuple[Tensor, int] | None = None
        if not is_copy and x.is_contiguous():  # `begin` copies a tensor that is not contiguous.
            # An inference tensor has no version counter, and a slice shares one with the rest of its storage.
            if x.is_inference() or x.untyped_storage().nbytes() != x.nbytes:
                x = x.clone()
            else:
                self._input_and_version = x, version_of(x)
        self._in_flight = begin([x], spec, splits)
        self._job = current_job()
        members = self._in_flight[0].members
        self._number = self._job.calls_by_hand[members] + 1
        self._job.calls_by_hand[members] = self._number

    def finish(self) -> Tensor:
        (result,) = finish(self._in_flight)
        if self._input_and_version is not None:
            x, version = self._input_and_version
            if version_of(x) != version:
                self._fail_for_changed_input()
        return result

    def reverser(self) -> Callable[[Tensor], Delivery]:
        # The closure must not refer to `self`, which holds tensors.
        spec, splits, number = self._spec, self._splits, self._number
        members = self._in_flight[0].members

        def reverse(gradient: Tensor) -> Delivery:
            calls_since = current_job().calls_by_hand[members] - number
            half = len(splits) // 2  # The counts to send and to receive change places.
            return CollectiveDelivery(gradient, transposed_spec(spec, calls_since), [*splits[half:], *splits[:half]])

        return reverse

    def _fail_for_changed_input(self) -> None:
        """Fail the whole job if the input was sent, since other ranks may have received a mix of old and new values."""
        call = self._in_flight[0]
        is_read = any(span.length for spans in call.direct_round.sends for span in spans)
        if is_read and len(call.members) > 1:  # A rank that is alone has its result from the start.
            self._job.watchdog.fail(
                f"rank {self._job.rank} changed the input of {call.text} in place before the wait, so the result may "
                "be wrong on any rank. Call .wait() before you change it, or pass x.clone()."
            )


class Adopted:
    """A tensor that a collective of torch.distributed is filling. Its gradient is passed on unchanged, and is not sent.

    It is ready when `work` is done or, for an `AsyncCollectiveTensor`, when torch has waited for it.
    """

    fresh = False

    def __init__(self, tensor: Tensor, work: "dist.Work | None" = None) -> None:
        self._tensor, self._work = tensor, work

    def finish(self) -> Tensor:
        job = joined_job()  # Not `current_job`: joining needs every rank, and perhaps only this one is adopting.
        watchdog = job.watchdog if job else None
        if self._work is not None:
            if watchdog and self._tensor.is_cpu and not self._work.is_completed():
                done = _completion_event(self._work)
                if done is not None:
                    watchdog.watch(_ADOPTED_TEXT, lambda: None if done.wait(SLICE_SECONDS) else [])
            wait_for_torch(self._work.wait, _ADOPTED_TEXT, watchdog)
        tensor: Tensor = wait_for_torch(lambda: wait_for_async_tensor(self._tensor), _ADOPTED_TEXT, watchdog)
        return tensor.detach()

    def reverser(self) -> Callable[[Tensor], Delivery]:
        return Adopted


def _completion_event(work: "dist.Work") -> threading.Event | None:
    """Return an event that is set when the work ends. Unlike the work, it can be waited for a little at a time."""
    try:
        future = work.get_future()
    except RuntimeError:  # gloo's sends and receives have no future.
        return None
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    return done

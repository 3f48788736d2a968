"""One tensor on its way: by a collective of ours, or by one that torch.distributed started."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import wait_for_async_tensor
from shardwise.comm.job import joined_job
from shardwise.comm.ops import begin, finish
from shardwise.comm.spec import transposed_spec
from shardwise.comm.transports.device import wait_for_torch
from shardwise.comm.watchdog import SLICE_SECONDS

_ADOPTED = "a torch.distributed collective given to sw.comm.adopt"


class Delivery(Protocol):
    fresh: bool  # Whether nobody else holds the tensor that `finish` returns.

    def finish(self) -> Tensor: ...

    def reverser(self) -> Callable[[Tensor], "Delivery"]:
        """What starts the transfer of the result's gradient. It keeps no tensor alive."""


class Collective:
    fresh = True

    def __init__(self, x: Tensor, spec: str, splits: Sequence[int]) -> None:
        self._spec, self._splits = spec, splits
        self._in_flight = begin([x], spec, splits)

    def finish(self) -> Tensor:
        return finish(self._in_flight)[0]

    def reverser(self) -> Callable[[Tensor], Delivery]:
        spec, splits, half = self._spec, self._splits, len(self._splits) // 2
        return lambda gradient: Collective(gradient, transposed_spec(spec), [*splits[half:], *splits[:half]])


class Adopted:
    """A tensor that is ready once `work` is done, or once torch has waited for it. Its gradient stays where it is."""

    fresh = False

    def __init__(self, tensor: Tensor, work: "dist.Work | None" = None) -> None:
        self._tensor, self._work = tensor, work

    def finish(self) -> Tensor:
        job = joined_job()  # Joining needs every rank, and only this one may be adopting.
        watchdog = job.watchdog if job else None
        if self._work is not None:
            if watchdog and self._tensor.is_cpu and not self._work.is_completed() and (done := _event_of(self._work)):
                watchdog.watch(_ADOPTED, lambda: None if done.wait(SLICE_SECONDS) else [])
            wait_for_torch(self._work.wait, _ADOPTED, watchdog)
        tensor: Tensor = wait_for_torch(lambda: wait_for_async_tensor(self._tensor), _ADOPTED, watchdog)
        return tensor.detach()

    def reverser(self) -> Callable[[Tensor], Delivery]:
        return Adopted


def _event_of(work: "dist.Work") -> threading.Event | None:
    """An event that is set when the work ends. Unlike the work, it can be waited for a little at a time."""
    try:
        future = work.get_future()
    except RuntimeError:  # gloo's sends and receives have no future.
        return None
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    return done

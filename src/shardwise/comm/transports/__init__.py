"""Transports: the ways in which bytes move between ranks. `Job.transport_for` chooses one for each collective.

CPU tensors go through shared memory (`shm.py`) or TCP (`tcp.py`), both by way of the C core (`engine.py`), or else over
gloo (`gloo.py`). Accelerator tensors use torch.distributed's backend (`device.py`). A group of one rank only copies
(`alone.py`).
"""

from typing import Any, Protocol

from torch import Tensor

from shardwise.comm.call import CollectiveCall


class Transport(Protocol):
    """Starts a `CollectiveCall` without blocking, and waits for it later."""

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> Any:
        """Start filling the call's results from its inputs, and return a handle for `wait`.

        `buffers` has the inputs and then the results. All are contiguous.
        """

    def wait(self, call: CollectiveCall, handle: Any) -> None:
        """Return once the call's results can be used, or raise `RankError`."""


class HostTransport(Transport, Protocol):
    """A transport for CPU tensors. It can also wait for a limited time."""

    def ends_within(self, handle: Any, seconds: float) -> bool:
        """Wait at most that long, and return whether the call has ended. This may be repeated."""

    def close(self) -> None: ...

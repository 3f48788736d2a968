"""The ways that bytes move between ranks. Each starts a `CollectiveCall` without blocking, and waits for it later."""

from typing import Any, Protocol

from torch import Tensor

from shardwise.comm.call import CollectiveCall


class Transport(Protocol):
    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> Any:
        """Begin filling the call's results from its inputs. `buffers` holds both, contiguous, inputs first."""

    def wait(self, call: CollectiveCall, transfer: Any) -> None:
        """Return once the results of what `start` returned can be used, or raise `RankError`."""


class HostTransport(Transport, Protocol):
    """For CPU tensors."""

    def ends_within(self, transfer: Any, seconds: float) -> bool:
        """Wait at most that long. It may be asked again."""

    def close(self) -> None: ...

"""The ways that bytes move between ranks. Each starts a `Call` without blocking, and waits for it later."""

from typing import Any, Protocol

from torch import Tensor

from shardwise.comm.call import Call


class Transport(Protocol):
    def start(self, call: Call, buffers: list[Tensor]) -> Any:
        """Begin filling the call's results from its inputs. `buffers` holds both, contiguous, inputs first."""

    def wait(self, call: Call, transfer: Any) -> None:
        """Return once the results of what `start` returned can be used, or raise `RankError`."""

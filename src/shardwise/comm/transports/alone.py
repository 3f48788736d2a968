"""Collectives in a group of one rank."""

from torch import Tensor

from shardwise.comm.call import CollectiveCall
from shardwise.comm.transports.packing import deliver, flatten


class AloneTransport:
    """Runs a collective in a group of one rank, where it is only a local copy."""

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> None:
        deliver(flatten(buffers), call.direct_round, call.own, {})

    def wait(self, call: CollectiveCall, handle: None) -> None:
        """Return at once, since `start` has done all the work."""

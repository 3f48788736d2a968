"""Collectives in a group of one rank."""

from torch import Tensor

from shardwise.comm.call import CollectiveCall
from shardwise.comm.transports.packing import deliver, flatten


class AloneTransport:
    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> None:
        deliver(flatten(buffers), call.direct_round, call.own, {})

    def wait(self, call: CollectiveCall, transfer: None) -> None:
        """`start` has done it all."""

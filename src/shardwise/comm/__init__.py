"""Collectives by hand. Each returns a `Pending` at once, is differentiable, and works under `torch.compile`."""

from shardwise.comm.collectives import all_gather, all_reduce, all_to_all, broadcast, permute, reduce_scatter
from shardwise.comm.pending import Pending, adopt

__all__ = ["Pending", "adopt", "all_gather", "all_reduce", "all_to_all", "broadcast", "permute", "reduce_scatter"]

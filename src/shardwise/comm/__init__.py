"""Collectives that you call by hand: `all_reduce`, `all_gather`, `all_to_all` and others.

Each starts the collective and returns a `Pending` at once. Call its `.wait()` where you need the tensor, and the work
in between overlaps the communication. All are differentiable, and work under `torch.compile`.

Each takes `group=`: a process group, a one-axis `DeviceMesh` or a list of ranks. The default is the whole job. Every
member of the group, and nobody else, must make the same calls in the same order. Ranks are always named by their number
in the job. Writing to the input before the wait is an error.
"""

from shardwise.comm.collectives import all_gather, all_reduce, all_to_all, broadcast, permute, reduce_scatter
from shardwise.comm.pending import Pending, adopt

__all__ = ["Pending", "adopt", "all_gather", "all_reduce", "all_to_all", "broadcast", "permute", "reduce_scatter"]

"""Runs calls on worker processes from one script, the *driver*. Results stay on the workers, and backward crosses them.

Start workers with `Cluster(n)`, or reach running ones with `Cluster.connect`. Submitting a call returns a `Ref` at
once, which later calls can take as an argument. `Optimizer` steps parameters that are on several workers.
"""

from shardwise.remote.cluster import Cluster, Worker
from shardwise.remote.optimizer import Optimizer
from shardwise.remote.ref import Ref

__all__ = ["Cluster", "Optimizer", "Ref", "Worker"]

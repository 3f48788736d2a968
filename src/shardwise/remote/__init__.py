"""Values that live on other workers: futures, calls and backward across them."""

from shardwise.remote.cluster import Cluster, Worker
from shardwise.remote.optimizer import Optimizer
from shardwise.remote.ref import Ref

__all__ = ["Cluster", "Optimizer", "Ref", "Worker"]

"""Embedding tables that are larger than a device. A lookup returns a `Pending`, so dense work can hide its transfer."""

from shardwise.embedding.batch import Prefetched
from shardwise.embedding.jagged import Jagged
from shardwise.embedding.modules import EmbeddingBags, EmbeddingSequences
from shardwise.embedding.optimizers import RowwiseAdagrad
from shardwise.embedding.plan import TablePlan
from shardwise.embedding.planner import plan_tables
from shardwise.embedding.table import Table

__all__ = [
    "EmbeddingBags",
    "EmbeddingSequences",
    "Jagged",
    "Prefetched",
    "RowwiseAdagrad",
    "Table",
    "TablePlan",
    "plan_tables",
]

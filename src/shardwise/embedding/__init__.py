"""Embedding tables that are larger than one device, spread over the ranks of a job.

Describe each table with a `Table`, and build an `EmbeddingBags` or `EmbeddingSequences` from them on every rank. Call
that with a dict of `Jagged` ids. It returns a `Pending`, so dense work can run while the vectors travel.
"""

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

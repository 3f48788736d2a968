"""The facts about a module's lookups that hold for every batch, such as which rank answers for which feature."""

from collections import Counter
from typing import NamedTuple

import torch

from shardwise.embedding.exchange import Mailbox
from shardwise.embedding.plan import Shard, TablePlacement, TablePlan
from shardwise.embedding.table import Table


class Feature(NamedTuple):
    """One key of a batch, with one table that it looks up. A key that looks up two tables is two features."""

    key: str
    table_name: str
    table: Table
    placed: TablePlacement
    table_index: int
    first_column: int  # Where its vectors start in the result.

    @property
    def is_replicated(self) -> bool:
        return self.placed.sharding == "replicate"

    def __str__(self) -> str:
        return f"table {self.table_name!r}" + (f" (feature {self.key!r})" if self.key != self.table_name else "")


class Wiring:
    """A module's features, the layout of its result, and the shards that each rank holds for each feature.

    If `pooled`, the result has a row for each sample. Otherwise it has a row for each id, and if `length` is given,
    each sample's ids are padded to that many rows.
    """

    def __init__(self, tables: dict[str, Table], plan: TablePlan, rank: int, pooled: bool, length: int | None) -> None:
        self.rank, self.ranks = rank, len(plan.bytes)
        self.pooled, self.length = pooled, length
        self.features: list[Feature] = []
        column = 0
        for index, (name, table) in enumerate(tables.items()):
            for key in table.features or (name,):
                self.features.append(Feature(key, name, table, plan[name], index, column))
                if pooled:
                    column += table.dim
        self.width = column if pooled else table.dim  # Tables that are not pooled all have one dim.
        # For each rank, the shard that it holds for each feature, by the feature's index and in that order.
        self.served: list[dict[int, Shard]] = [{} for _ in range(self.ranks)]
        for index, feature in enumerate(self.features):
            for shard in feature.placed.shards:
                self.served[shard.rank][index] = shard
        self.has_long_ids = any(table.rows > torch.iinfo(torch.int32).max for table in tables.values())
        self.subject = "the tables " + ", ".join(list(tables)[:3])  # Names the module in messages.
        if len(tables) > 3:
            self.subject += ", ..."
        self.lookups = 0  # How many have been made.
        self.mailbox = Mailbox(f"the ids for {self.subject}", rank, self.ranks)

    def columns(self) -> dict[str, slice]:
        """Return each feature's columns in a pooled result."""
        uses = Counter(feature.key for feature in self.features)
        return {
            key if uses[key] == 1 else f"{key}@{name}": slice(start, start + table.dim)
            for key, name, table, _, _, start in self.features
        }

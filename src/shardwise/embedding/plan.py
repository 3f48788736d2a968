"""The planner's result: which ranks hold each table, and why."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from shardwise.comm.rendezvous import name_ranks
from shardwise.embedding.table import Table
from shardwise.units import format_bytes


class Shard(NamedTuple):
    """The block of a table that one rank holds."""

    rank: int
    rows: range
    columns: range


def shards_of(table: Table, sharding: str, ranks: tuple[int, ...]) -> tuple[Shard, ...]:
    """Return the shard of each of these ranks. A split is as even as it can be."""

    def parts(size: int, is_split: bool) -> list[range]:
        if not is_split:
            return [range(size)] * len(ranks)
        cuts = [size * index // len(ranks) for index in range(len(ranks) + 1)]
        return [range(start, stop) for start, stop in pairwise(cuts)]

    return tuple(map(Shard, ranks, parts(table.rows, sharding == "row"), parts(table.dim, sharding == "column")))


@dataclass(frozen=True)
class TablePlacement:
    """How one table is sharded, which ranks hold it, and why the planner chose that."""

    sharding: str
    shards: tuple[Shard, ...]  # In the order of their ranks. No shard is empty.
    reason: str

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(shard.rank for shard in self.shards)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the whole table."""
        return self.shards[-1].rows.stop, self.shards[-1].columns.stop


@dataclass(frozen=True)
class TablePlan:
    """Where each table is, and why. `plan[name]` has a table's `.sharding`, `.ranks` and `.reason`.

    Print the plan to see them all.

    Attributes:
        bytes: For each rank, the bytes of weights that it holds.
        seconds: For each rank, the predicted time of its work on the tables in one step.
        memory: The bytes of weights that a rank was allowed, or None if there was no limit.
    """

    placements: dict[str, TablePlacement]
    bytes: tuple[int, ...]
    seconds: tuple[float, ...]
    memory: int | None

    def __getitem__(self, table: str) -> TablePlacement:
        return self.placements[table]

    def __str__(self) -> str:
        rows = [("table", "size", "sharding", "on", "why")]
        for name, placed in self.placements.items():
            size = "{:,} x {}".format(*placed.shape)
            rows.append((name, size, placed.sharding, _describe_ranks(placed.ranks), placed.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        budget = f" of {format_bytes(self.memory)}" if self.memory else ""
        all_ranks = _describe_ranks(tuple(range(len(self.bytes))))
        head = (
            f"Tables on {all_ranks}: at most {format_bytes(max(self.bytes))}{budget} for weights, "
            f"and about {format_seconds(max(self.seconds))} a step, on a rank"
        )
        return "\n".join([head, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def _describe_ranks(ranks: tuple[int, ...]) -> str:
    is_a_run = len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1
    return f"ranks {ranks[0]} to {ranks[-1]}" if is_a_run else name_ranks(ranks)

"""Decides how each table is sharded, and on which ranks.

The search is greedy. It takes the largest tables first, and puts each where a cost model predicts that the slowest rank
will finish its step soonest. A table's *holders* are the ranks that have a part of it.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from shardwise.compiler.search.hardware import Hardware
from shardwise.embedding.plan import TablePlacement, TablePlan, format_seconds, shards_of
from shardwise.embedding.table import SHARDINGS, Table, checked_tables
from shardwise.errors import PlanError
from shardwise.runtime.measure import local_hardware
from shardwise.units import format_bytes, parse_bytes

DEFAULT_BATCH = 1024
_ID_BYTES = 4
_ROW_PASSES = 3  # A step reads a row, and then reads and writes it.
_MISS_BYTES = 256  # Reaching a row at random takes as long as streaming this much.
_KERNEL_LAUNCHES = 8  # For each feature and shard.
_SPLITTING_BYTES = 512  # Sorting an id out to its shard takes as long as streaming this much.
# With no budget, try a quarter of the memory, then half, then all, to leave room for optimizer state and dense layers.
_MEMORY_DIVISORS = (4, 2, 1)


def plan_tables(
    tables: Mapping[str, Table],
    ranks: int,
    *,
    batch: int = DEFAULT_BATCH,
    memory: int | str | None = None,
    hardware: Hardware | str | None = None,
    dtype: torch.dtype = torch.float32,
    pooled: bool = True,
) -> TablePlan:
    """Return the plan that `EmbeddingBags` would make on that many ranks. This needs no job, and builds no table.

    Raises `PlanError` if the tables do not fit.

    Args:
        batch: The number of samples that each rank has in a step.
        memory: The bytes of weights that a rank may hold, as a number or as text such as "8GiB". By default a quarter
            of the hardware's memory, or more if need be.
        hardware: A `sw.Hardware` or a preset's name. By default, this machine's.
        pooled: Pass False to plan for `EmbeddingSequences`.
    """
    tables = checked_tables(tables)
    for name, number in (("ranks", ranks), ("batch", batch)):
        if not isinstance(number, int) or number < 1:
            raise ValueError(f"{name} must be a whole number above zero, not {number!r}")
    for name, table in tables.items():
        if table.ranks and max(table.ranks) >= ranks:
            raise PlanError(f"table {name!r} asks for rank {max(table.ranks)}, but there are only {ranks} ranks")
    if isinstance(hardware, str):
        hardware = Hardware.preset(hardware)
    if not (hardware is None or isinstance(hardware, Hardware)):
        raise TypeError(f"hardware must be a sw.Hardware or a preset's name, not {hardware!r}")
    costs = _TableCosts(hardware or local_hardware(torch.device("cpu")), ranks, batch, dtype.itemsize, pooled)
    budgets = [parse_bytes(memory)]
    if memory is None and (held := parse_bytes(costs.hardware.memory)):
        budgets = [held // share for share in _MEMORY_DIVISORS]
    for budget in budgets:
        for leaves_room in (False, True):
            outcome = _place(tables, costs, budget, leaves_room)
            if isinstance(outcome, TablePlan):
                return outcome
    total = sum(costs.bytes_of(table) for table in tables.values())
    raise PlanError(
        f"the tables do not fit in {format_bytes(budget or 0)} on each of {ranks} ranks: there is no room for "
        f"{outcome!r}. They hold {format_bytes(total)} in all. Use more ranks, more memory= or a shorter dtype, or "
        "leave sharding=None on large tables."
    )


@dataclass(frozen=True)
class _TableCosts:
    """The cost model, which predicts a table's memory and its time in a training step."""

    hardware: Hardware
    ranks: int
    batch: int
    itemsize: int
    pooled: bool

    def bytes_of(self, table: Table) -> int:
        return table.rows * table.dim * self.itemsize

    def seconds(self, table: Table, sharding: str, holders: int) -> tuple[float, float]:
        """Return a table's time in a step, for work and sending: that on each holder, and that on every rank."""
        hardware, ranks = self.hardware, self.ranks
        features = len(table.features) if table.features else 1
        spans_machines = hardware.ranks_per_node is not None and ranks > hardware.ranks_per_node
        link = hardware.link_bandwidth
        if spans_machines and hardware.network_bandwidth:
            link = hardware.network_bandwidth
        per_byte = 1 / hardware.memory_bandwidth
        per_sent_byte = (ranks - 1) / ranks / link
        row = table.dim * self.itemsize / (holders if sharding == "column" else 1)
        per_id = _ROW_PASSES * (row + _MISS_BYTES) * per_byte
        launches = _KERNEL_LAUNCHES * hardware.launch_latency

        # What one rank asks of one holder, for one feature.
        ids = self.batch * table.ids_per_bag / (holders if sharding == "row" else 1)
        vectors = self.batch if self.pooled else ids
        if sharding == "replicate":
            touched = table.rows * -math.expm1(-ids / table.rows)  # The expected number of distinct rows.
            exchange = ranks * touched * (per_id + (row + _ID_BYTES) * per_sent_byte)
            return features * (ids * per_id + exchange + 2 * launches), 0.0
        splitting = 0.0
        if sharding == "row":
            splitting = ids * _SPLITTING_BYTES * per_byte
            vectors = min(ids, vectors * (1 - (1 - 1 / holders) ** table.ids_per_bag))  # Empty bags are not sent.
        moving = vectors * row * (per_sent_byte + 2 * per_byte)
        answering = ranks * (ids * per_id + moving) + launches
        asking = holders * (ids * _ID_BYTES * per_sent_byte + splitting + moving + launches)
        return features * answering, features * asking


class _Choice(NamedTuple):
    """One way to place a table, and the ranks' load if it is taken."""

    finish: float  # A lower bound on the step time of any plan with this choice.
    work: float  # The table's seconds, summed over all ranks.
    placed: TablePlacement
    seconds: np.ndarray  # Each rank's time, for the tables placed so far and this one.
    held: np.ndarray  # Each rank's bytes, likewise.


def _candidate_shardings(table: Table, ranks: int) -> Iterator[tuple[str, int]]:
    """Yield each (sharding, number of holders) that the table may have."""
    shardings: tuple[str, ...] = SHARDINGS
    if table.sharding:
        shardings = (table.sharding,)
    elif ranks == 1:
        shardings = ("table",)
    for sharding in shardings:
        most = min(len(table.ranks or range(ranks)), table.rows if sharding == "row" else table.dim)
        if sharding == "table":
            yield sharding, 1
        elif sharding == "replicate":
            yield sharding, ranks
        elif table.sharding:  # A split that the user asked for uses all the ranks that it can.
            yield sharding, most
        else:
            for count in range(2, most + 1):
                if count == most or count.bit_count() == 1:  # Only powers of two, and the largest split.
                    yield sharding, count


def _place(tables: dict[str, Table], costs: _TableCosts, budget: int | None, leaves_room: bool) -> TablePlan | str:
    """Return a plan within the budget, or else the name of a table that does not fit.

    With `leaves_room`, each choice keeps an equal share of the remaining tables' bytes free on every rank.
    """
    ranks, room = costs.ranks, budget or math.inf
    times = {}  # For each table, the two times of `costs.seconds` for each (sharding, holders).
    for name, table in tables.items():
        times[name] = {way: costs.seconds(table, *way) for way in _candidate_shardings(table, ranks)}
    least_work = {
        name: min(holders * own + ranks * shared for (_, holders), (own, shared) in ways.items())
        for name, ways in times.items()
    }
    work_left = sum(least_work.values())
    bytes_left = sum(map(costs.bytes_of, tables.values()))
    seconds, held = np.zeros(ranks), np.zeros(ranks, dtype=np.int64)

    def choice(table: Table, sharding: str, holders: int, own: float, shared: float) -> _Choice | None:
        """Put the table on the least loaded ranks that have room. Return None if it does not fit."""
        need = costs.bytes_of(table) / (holders if sharding in ("row", "column") else 1)
        free = room - bytes_left / ranks if leaves_room else room
        by_preference = sorted(table.ranks or range(ranks), key=lambda r: (held[r] + need > free, seconds[r], held[r]))
        shards = shards_of(table, sharding, tuple(sorted(by_preference[:holders])))
        new_seconds, new_held = seconds + shared, held.copy()
        for rank, rows, columns in shards:
            new_seconds[rank] += own
            new_held[rank] += len(rows) * len(columns) * costs.itemsize
        if new_held.max() > free:
            return None
        finish = max(new_seconds.max(), (new_seconds.sum() + work_left) / ranks)
        placed = TablePlacement(sharding, shards, "")
        return _Choice(finish, holders * own + ranks * shared, placed, new_seconds, new_held)

    def urgency(name: str) -> tuple[bool, bool, float]:
        """The sort key: first the tables with given ranks, then those with a given sharding, then the largest."""
        share_of_room = costs.bytes_of(tables[name]) / room / ranks
        return not tables[name].ranks, not tables[name].sharding, -max(share_of_room, least_work[name] / work_left)

    placements = {}
    for name in sorted(tables, key=urgency):
        table = tables[name]
        work_left -= least_work[name]
        bytes_left -= costs.bytes_of(table)
        choices = [choice(table, *way, *time) for way, time in times[name].items()]
        fitting = sorted(filter(None, choices), key=lambda each: (each.finish, each.work))
        if not fitting:
            return name
        if table.sharding:
            reason = "as asked"
        elif ranks == 1:
            reason = "there is one rank"
        else:
            reason = _explain_choice(fitting, times[name])
        best = fitting[0]
        placements[name] = replace(best.placed, reason=reason)
        seconds, held = best.seconds, best.held
    return TablePlan({name: placements[name] for name in tables}, tuple(held.tolist()), tuple(seconds.tolist()), budget)


def _explain_choice(fitting: list[_Choice], ways: Mapping[tuple[str, int], object]) -> str:
    """Say why the first of the fitting choices won, and what the best of each other sharding would have cost."""
    best = fitting[0]
    works = {each.placed.sharding: each.work for each in reversed(fitting)}
    others = [
        f"{sharding} {format_seconds(works[sharding])}" if sharding in works else f"{sharding} does not fit"
        for sharding in dict.fromkeys(sharding for sharding, _ in ways)
        if sharding != best.placed.sharding
    ]
    why = "least work" if best.work <= min(each.work for each in fitting) else "evens out the ranks"
    return f"{why}: {format_seconds(best.work)}; {', '.join(others)}"

"""Where the planner puts tables, and what it says."""

import random
from dataclasses import replace

import pytest
from embedding_cases import HARDWARE, SHARDINGS

import shardwise as sw
from shardwise.embedding import EmbeddingBags, EmbeddingSequences, Table, plan_tables


def plan(tables, ranks=2, **options):
    return plan_tables(tables, ranks, **{"hardware": HARDWARE} | options)


def test_like_tables_stay_whole_and_are_dealt_evenly():
    tables = {f"t{index}": Table(100_000, 64, ids_per_bag=5) for index in range(26)}
    for memory in (None, 13 * 100_000 * 64 * 4):
        placed = plan(tables, memory=memory)
        assert {placed[name].sharding for name in tables} == {"table"} and placed.bytes == (13 * 25_600_000,) * 2


def test_a_table_larger_than_the_budget_is_split_and_a_tiny_one_is_replicated():
    placed = plan({"huge": Table(10**9, 128), "tiny": Table(7, 128)}, 64, memory="10GiB", hardware="h100", batch=8192)
    assert (placed["huge"].sharding, len(placed["huge"].ranks), placed["tiny"].sharding) == ("row", 64, "replicate")
    assert "table does not fit" in placed["huge"].reason and max(placed.bytes) <= 10 * 2**30
    assert "1,000,000,000 x 128  row        ranks 0 to 63  least work" in str(placed)


def test_long_bags_go_by_columns_since_every_row_shard_would_answer_each():
    assert (
        plan({"t": Table(10**6, 512, ids_per_bag=8)}, 4, hardware=replace(HARDWARE, link_bandwidth=1e8))["t"].sharding
        == "column"
    )


def test_the_link_decides_whether_replicas_are_worth_it():
    tables = {name: Table(500, 64, ids_per_bag=2) for name in "ab"}
    speeds = [replace(HARDWARE, link_bandwidth=speed) for speed in (1e7, 1e13)]
    assert [plan(tables, hardware=hardware)["a"].sharding for hardware in speeds] == ["replicate", "table"]


def test_random_plans_cover_each_table_keep_what_was_asked_and_fit():
    for seed in range(60):
        choose = random.Random(seed)
        ranks, asks = choose.choice([2, 3, 8]), seed % 2
        tables = {
            f"t{index}": Table(
                int(10 ** choose.uniform(0, 7)),
                choose.choice([1, 16, 100]),
                sharding=choose.choice([None, *SHARDINGS]) if asks else None,
                ids_per_bag=choose.choice([0.2, 1, 50]),
            )
            for index in range(choose.randint(1, 12))
        }
        total = sum(4 * table.rows * table.dim for table in tables.values())
        budget = total if asks else total // ranks + 400 * len(tables)  # An even share, and a row of each table.
        placed, held = plan(tables, ranks, memory=budget), [0] * ranks
        for name, table in tables.items():
            sizes = {rank: 4 * len(rows) * len(columns) for rank, rows, columns in placed[name].shards}
            copies = ranks if placed[name].sharding == "replicate" else 1
            assert all(sizes.values()) and sum(sizes.values()) == copies * 4 * table.rows * table.dim
            assert table.sharding in (None, placed[name].sharding)
            held = [before + sizes.get(rank, 0) for rank, before in enumerate(held)]
        assert placed.bytes == tuple(held) and max(held) <= budget


def test_tables_that_cannot_fit_are_refused_with_the_figures():
    with pytest.raises(sw.PlanError, match=r"do not fit in 1\.0 MiB on each of 2 ranks.*'big'.*3\.8 MiB in all"):
        plan({"big": Table(10**5, 10)}, memory="1MiB")
    with pytest.raises(sw.PlanError, match="asks for rank 2, but there are only 2"):
        plan({"t": Table(5, 5, sharding="table", ranks=[2])})


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Table(0, 4), "rows must be a whole number above zero"),
        (lambda: Table(4, 2.5), "dim must be a whole number"),
        (lambda: Table(4, 4, pooling=None), "EmbeddingSequences"),
        (lambda: Table(4, 4, sharding="rows"), "sharding must be 'table', 'row'"),
        (lambda: Table(4, 4, features=["a", "a"]), "different names"),
        (lambda: Table(4, 4, ids_per_bag=0), "above zero"),
        (lambda: Table(4, 4, ranks=[0]), "needs sharding="),
        (lambda: Table(4, 4, sharding="table", ranks=[0, 1]), "whole on one rank"),
        (lambda: EmbeddingBags({"a.b": Table(4, 4)}), "no dot"),
        (lambda: EmbeddingSequences({"a": Table(4, 4), "b": Table(4, 2)}), "one dim"),
    ],
)
def test_bad_settings_are_named(make, text):
    with pytest.raises(ValueError, match=text):
        make()

import gc
import itertools

import pytest
import torch

import shardwise as sw
from shardwise.embedding import EmbeddingBags, Table, kernels


def requests_of(rows):
    lengths = torch.randint(6, (600,), dtype=torch.int32)
    ids = (rows * torch.rand(int(lengths.sum())) ** 3).int()  # Some rows come often.
    return [kernels.Bags(ids, lengths), kernels.Bags(ids[:50].flip(0)), kernels.Bags(ids[:0], lengths[:0])]


@pytest.mark.parametrize(("threads", "width"), [*itertools.product([1, 3], [1, 8, 21, 32, 64, 128])])
def test_ranks_with_and_without_a_compiler_get_the_same_bits(threads, width, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    weight, requests = torch.randn(300, width), requests_of(300)
    grads, found = [torch.randn(bags.size, width + 3)[:, 2:-1] for bags in requests], []
    for has_compiler in (True, False):
        monkeypatch.setattr(kernels, "_has_compiler", lambda has=has_compiler: has)
        assert kernels._can_use_own_kernel(weight, requests, grads) == has_compiler
        results, updated = [torch.ones(bags.size, width + 3) for bags in requests], weight.clone()
        kernels.pool_into([result[:, 1:-2] for result in results], weight, requests)
        kernels.add_to_rows(updated, requests, grads, -0.3)
        assert updated._version
        found.append((results, updated))
    torch.testing.assert_close(found[0][0], found[1][0])
    assert torch.equal(found[0][1], found[1][1]) and not torch.equal(found[0][1], weight)


def test_a_step_is_planned_for_the_memory_that_tables_leave(ranks):
    def run():
        def budget():
            step, model = sw.compile(lambda model, x: model(x).sum(), backend="eager"), torch.nn.Linear(2, 2)
            step(model, torch.ones(2, 2))
            return step.plan(model, torch.ones(2, 2)).memory

        gc.collect()  # Earlier tests' tables.
        before, bags = budget(), EmbeddingBags({"item": Table(1000, 16, sharding="row")})
        return before - budget(), max(bags.plan.bytes)

    assert ranks(2, run) == [(32_000, 32_000)] * 2

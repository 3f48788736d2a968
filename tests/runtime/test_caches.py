"""Buffers and arguments that a step writes in part: sharded, and written in their own memory."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from plans import FREE_LINKS, program_of, random_plans
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

import shardwise as sw
from shardwise.runtime import dispatch

ROWS = torch.arange(4)


def _set(index):
    def write(cache, new, at):
        where = index(at)
        cache[where] = new[where]

    return write


WRITES = {
    "slice": _set(lambda at: (..., slice(1, 3), slice(None))),
    "strided": _set(lambda at: (1, slice(1, 4, 2), slice(None), slice(0, 5, 2))),
    "select": _set(lambda at: (slice(None), slice(None), slice(None), -2)),
    "tensor": _set(lambda at: (1, slice(None), slice(None), at[:2])),
    "negative": _set(lambda at: (slice(None), slice(None), slice(None), slice(1, 4), at[:1] - 6)),
    "each row its own": _set(lambda at: (slice(None), ROWS, slice(None), at)),
    "side by side": _set(lambda at: (0, slice(None), ROWS[:2, None], at[None, :2])),
    "one position": _set(lambda at: (slice(None), slice(None), slice(None), at[0].reshape(1, 1))),
    "number": lambda cache, new, at: cache[0, :, :, 1:3].fill_(2),
    "added": lambda cache, new, at: cache[1, :, :, 2].add_(new[0, :, :, 0]),
    "index_copy": lambda cache, new, at: cache[0, :, :, 1:].index_copy_(2, at[:2], new[0, :, :, :2]),
    "index_add": lambda cache, new, at: cache.index_add_(3, at, new[:, :, :, :4]),
    "accumulate": lambda cache, new, at: cache[0, 0, 0].index_put_((at,), new[0, 0, 0, :1], accumulate=True),
    "scatter": lambda cache, new, at: cache.scatter_(3, at[:1].expand(2, 4, 2, 1, 6), new),
}


def tensors():
    torch.manual_seed(0)
    return torch.randn(2, 4, 2, 5, 6), torch.randn(2, 4, 2, 5, 6), torch.tensor([3, 0, 3, 2])


def writing(name):
    def step(cache, new, at, picked):
        WRITES[name](cache, new, at)
        first = cache[0].sum(2)
        WRITES[name](cache, 2 * new + first[:, :, None], at)
        return cache.sum(3).index_select(0, picked)

    return step


@pytest.mark.parametrize("name", WRITES)
def test_a_patch_is_made_in_place_and_taken_back_if_the_step_fails(name):
    split = 0
    for seed in range(4):
        (cache, new, at), (expected, *_) = tensors(), tensors()
        with random_plans(seed):
            step = sw.compile(writing(name), 2 + seed % 2, backend="simulator")
            assert_close(step(cache, new, at, at[1:2]), writing(name)(expected, new, at, at[1:2]))
            program = program_of(step, cache, new, at, at[1:2])
            split += step.plan(cache, new, at, at[1:2]).layouts["cache"].strip("R,") != ""
        assert_close(cache, expected)
        assert len(program.patched) == 1 and not program.updates
    assert split
    step = sw.compile(writing(name), backend="eager")
    with pytest.raises(IndexError, match="No state was changed"):
        step(cache, 3 * new, at, at[:1])
    assert_close(cache, expected)


def test_what_reads_an_earlier_version_gets_it():
    def step(cache, new):
        before = cache.clone()
        cache[0] = new[0]
        cache[1] = cache[0]
        return before @ cache.mT, before

    (cache, new, _), (expected, *_) = tensors(), tensors()
    assert_close(sw.compile(step, backend="eager")(cache, new), step(expected, new))
    assert_close(cache, expected)


class Attention(nn.Module):
    def __init__(self, reserved):
        super().__init__()
        torch.manual_seed(0)
        self.into, self.out = nn.Linear(16, 48, bias=False), nn.Linear(16, 16, bias=False)
        self.register_buffer("kept", torch.zeros(2, 2, 4, reserved, 4))

    def forward(self, x, position, cache=None):
        cache = self.kept if cache is None else cache
        q, k, v = self.into(x).view(2, 1, 3, 4, 4).permute(2, 0, 3, 1, 4)
        if torch.is_tensor(position):
            cache[0, :, :, position], cache[1, :, :, position] = k, v
            seen = F.scaled_dot_product_attention(q, *cache, torch.arange(cache.shape[3])[None] <= position)
        else:
            cache[0, :, :, position : position + 1], cache[1, :, :, position] = k, v[:, :, 0]
            seen = F.scaled_dot_product_attention(q, *cache[:, :, :, : position + 1])
        return self.out(seen.transpose(1, 2).reshape(2, 16))


@pytest.mark.full(but=["eager-buffer-tensor"])
@pytest.mark.parametrize(
    ("backend", "kind", "position"),
    [
        ("eager", "buffer", "tensor"),
        ("eager", "argument", "int"),
        ("inductor", "argument", "tensor"),
        ("inductor", "buffer", "int"),
    ],
)
def test_a_decoding_loop_keeps_its_cache_split_and_never_copies_it(ranks, backend, kind, position):
    @torch.no_grad()
    def loop(wrap):
        model, x = Attention(4096), torch.ones(2, 16)
        step, cache = wrap(model), torch.zeros_like(model.kept) if kind == "argument" else None
        for at in range(8):
            with profile(profile_memory=True, record_shapes=True) if at == 7 else nullcontext() as seen:
                x = step(x + at, at if position == "int" else torch.tensor([at]), cache)
        return step, x, model.kept if cache is None else cache, seen.events()

    def on_ranks():
        step, x, cache, events = loop(lambda model: sw.compile(model, backend=backend, hardware=FREE_LINKS))
        assert cache.local.numel() == cache.numel() // 2
        assert max(event.cpu_memory_usage for event in events) < cache.local.nbytes / 8
        attended = [event.input_shapes[1][2] for event in events if "flash_attention" in event.name]
        assert max(attended, default=8) == 8
        assert sw.stats(step).programs <= (3 if position == "int" else 1)
        return x, sw.gather(cache)

    expected = loop(lambda model: model)[1:3]
    for found in ranks(2, on_ranks, timeout=200):
        assert_close(found, expected)


def test_a_cache_that_shares_its_memory_stays_whole_and_views_of_a_split_one_write_through(ranks):
    @torch.no_grad()
    def run(wrap):
        model, stack, own = Attention(8), torch.zeros(2, 2, 2, 4, 8, 4), torch.zeros(2, 2, 4, 8, 4)
        step, x, at = wrap(model), torch.ones(2, 16), torch.tensor([0])
        shared = stack[1]
        # `own` comes first, since a program that keeps its cache whole may serve later caches too.
        results = [step(x, at, own), step(x, at, shared), step(2 * x, at + 1, own[:, :, :, :4])]
        assert type(stack) is type(shared) is torch.Tensor and hasattr(own, "local") == dist.is_initialized()
        return results, stack, sw.gather(own)

    for found in ranks(2, lambda: run(lambda model: sw.compile(model, backend="eager", hardware=FREE_LINKS))):
        assert_close(found, run(lambda model: model))


def test_caches_that_differ_between_ranks_are_refused(ranks):
    @torch.no_grad()
    def run():
        step = sw.compile(Attention(8), backend="eager", hardware=FREE_LINKS)
        step(torch.ones(2, 16), torch.tensor([0]), torch.zeros(2, 2, 4, 8, 4))
        with pytest.raises(sw.RankError, match="cache holds different data on rank 1"):
            step(torch.ones(2, 16), torch.tensor([0]), torch.full((2, 2, 4, 8, 4), float(dist.get_rank())))

    ranks(2, run)


def test_a_step_that_fails_between_its_writes_to_a_cache_is_not_saved(tmp_path):
    failures = []

    @torch.library.custom_op("test_caches::may_fail", mutates_args=())
    def may_fail(x: torch.Tensor) -> torch.Tensor:
        if failures:
            raise failures.pop()
        return x.clone()

    may_fail.register_fake(torch.empty_like)

    @sw.compile(backend="eager")
    def step(model, at):
        model.totals.index_add_(0, at, torch.ones(1, 4))
        return may_fail(model.totals.sum())

    model, at = nn.Module(), torch.tensor([1])
    model.register_buffer("totals", torch.zeros(3, 4))
    step(model, at)
    failures.append(MemoryError())
    with pytest.raises(MemoryError):
        step(model, at)
    try:
        assert model.totals.sum() == 8  # As in eager code.
        with pytest.raises(sw.RankError, match="not from one whole step"):
            sw.save(tmp_path / "saved", model=model)
    finally:
        step(model, at)
    sw.save(tmp_path / "saved", model=model)


def test_a_whole_cache_is_compared_again_after_eager_code_writes_to_it(ranks):
    @torch.no_grad()
    def run():
        step = sw.compile(Attention(8), backend="eager", hardware=FREE_LINKS, pins={"cache": "R"})
        x, at, cache = torch.ones(2, 16), torch.tensor([1]), torch.zeros(2, 2, 4, 8, 4)
        first = step(x, at, cache)
        cache.fill_(dist.get_rank())
        with pytest.raises(sw.RankError, match="cache holds different data on rank 1"):
            step(x, at, cache)
        cache.zero_()
        assert_close(step(x, at, cache), first)
        with mock.patch.object(dispatch, "refuse_unequal", side_effect=AssertionError("compared for nothing")):
            assert_close(step(x, at, cache), first)

    ranks(2, run)


def test_a_batch_that_a_step_masks_in_place_stays_a_plain_tensor(ranks):
    def step(model, x):
        x[:, :2] = 0
        model(x).sum().backward()

    def run():
        x = torch.ones(8, 16)
        sw.compile(step, backend="eager", hardware=FREE_LINKS)(nn.Linear(16, 16), x)
        return x.numpy().sum()

    assert ranks(2, run) == [8 * 14] * 2

"""The start and wait that the compiler emits, against the same collective computed in one process."""

import gc
import random
import time
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode

from shardwise.comm.job import current_job
from shardwise.comm.ops import collective_spec, start, wait

DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]
SUM_ONLY_DTYPES = [torch.complex64, torch.complex128, torch.uint64]
CONVERTED_DTYPES = [torch.float8_e4m3fn, torch.uint16, torch.uint32]
KINDS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "permute"]


def value(seed, rank, shape, dtype):
    """Small whole numbers, so every sum is exact; transposed where the shape allows."""
    generator = torch.Generator().manual_seed(seed * 100 + rank)
    low = -3 if dtype.is_signed else 0
    x = torch.randint(low, 2 if dtype == torch.bool else 4, shape[::-1], generator=generator).to(dtype)
    return x.permute(list(reversed(range(len(shape)))))


def expected(kind, parts, own, op, src, pairs):
    dtype = parts[0].dtype
    stacked = torch.stack([part.to(torch.complex128 if dtype.is_complex else torch.float64) for part in parts])
    if kind in ("all_reduce", "reduce_scatter", "reduce"):
        total = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[op](stacked, 0)
        result = total[own] if kind == "reduce_scatter" else total * (kind == "all_reduce" or own == src)
    elif kind == "permute":
        result = sum((stacked[sender] for sender, receiver in pairs if receiver == own), torch.zeros_like(stacked[0]))
    elif kind == "all_to_all":
        result = stacked[:, own]
    else:
        result = stacked if kind == "all_gather" else stacked[src]
    return result.to(dtype)


def launch(seed, kind, groups, tensors, op="sum", src=0, pairs=()):
    """Starts a bucket, and returns the function that waits for it and checks it."""
    rank = current_job().rank
    members = next(group for group in groups if rank in group)
    lead = (len(members),) if kind in ("reduce_scatter", "all_to_all") else ()
    parts = [[value(seed + i, r, lead + shape, dtype) for r in members] for i, (shape, dtype) in enumerate(tensors)]
    own = members.index(rank)
    inputs = [each[own] for each in parts]
    spec = collective_spec(kind, groups, op=op, src=src, pairs=pairs)
    ticket = start(inputs, spec)

    def check():
        for result, each in zip(wait(ticket, inputs, spec), parts, strict=True):
            want = expected(kind, each, own, op, src, pairs)
            assert result.is_contiguous() and (result.shape, result.dtype) == (want.shape, want.dtype)
            assert torch.equal(result.to(torch.complex128), want.to(torch.complex128)), (kind, op, want.dtype)

    return check


def every_kind_and_dtype():
    n = current_job().size
    groups = (tuple(range(n)),)
    for kind in KINDS:
        for op in ("sum", "max", "min") if "reduce" in kind else ("sum",):
            dtypes = DTYPES + CONVERTED_DTYPES + (SUM_ONLY_DTYPES if op == "sum" else [])
            bucket = [(shape, dtype) for dtype in dtypes for shape in [(), (0, 3), (1,), (5, 7)]]
            launch(1, kind, groups, bucket, op, n - 1, [(0, n - 1)])()
        for tensors in ([], [((0,), torch.float32)], [((), torch.float32)], [((3, 2), torch.float32)] * 2):
            launch(2, kind, groups, tensors, pairs=[(0, 0)])()
    # Among three ranks this takes two rounds, in which some ranks' parts of the small tensors are empty.
    launch(3, "all_reduce", groups, [(shape, torch.float32) for shape in [(0,), (1,), (20_000,), (2,), (0,)]])()
    return current_job().transport_name("cpu")


@pytest.mark.parametrize("n", [2, 3])
def test_every_kind_takes_a_bucket_of_every_dtype(ranks, transport, n):
    assert ranks(n, every_kind_and_dtype) == [{"auto": "shm", "c10d": "gloo"}.get(transport, transport)] * n


def test_one_rank_needs_no_job():
    assert every_kind_and_dtype() == "none"


def stress(seed):
    job = current_job()
    shared, private = random.Random(seed), random.Random(seed * 10 + job.rank)
    partitions = [(tuple(range(job.size)),), tuple((rank,) for rank in range(job.size))]
    partitions += [((0, 1), (2, 3)), ((0, 2), (1, 3))] * 2 if job.size == 4 else partitions[:1] * 3
    checks, checked = [], 0
    for step in range(60):
        groups, kind = shared.choice(partitions), shared.choice(KINDS)
        n = len(groups[0])
        sizes = shared.choices([(), (0,), (3, 5), (1001,), (40_003,), (700_001,)], [4, 2, 8, 6, 3, 1], k=3)
        tensors = [(shape, shared.choice(DTYPES)) for shape in sizes[: shared.randint(1, 3)]]
        pairs = list(enumerate(shared.sample(range(n), n)))[: shared.randint(0, n)]
        op = shared.choice(["sum", "max", "min"]) if "reduce" in kind else "sum"
        time.sleep(private.choice([0, 0, 0, 0.001, 0.01]))
        checks.append(launch(step, kind, groups, tensors, op, shared.randrange(n), pairs))
        private.shuffle(checks)
        while checks and (step == 59 or private.random() < 0.45):
            check = checks.pop()
            if private.random() < 0.9:  # The rest are dropped, on this rank only.
                check()
                checked += 1
    return checked


@pytest.mark.full(but=["shm-3", "tcp-2", "gloo-2"])
@pytest.mark.parametrize("n", [2, 3, 4])
def test_random_sequences_with_random_delays_and_orders_of_waiting(ranks, transport, n):
    assert min(ranks(n, stress, n)) > 40


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [1000, 100_000])
def test_every_rank_rounds_alike_and_only_once(ranks, transport, dtype, length):
    def part(rank):
        generator = torch.Generator().manual_seed(rank)
        x = torch.randn(length, generator=generator) * 10.0 ** torch.randint(-8, 6, (length,), generator=generator)
        x[rank], x[3 + rank] = torch.nan, torch.inf
        return x.to(dtype)

    def reduce():
        x, specs = [part(current_job().rank)], [collective_spec("all_reduce", ((0, 1, 2),), op=op) for op in ops]
        return [wait(start(x, spec), x, spec)[0] for spec in specs]

    ops = ("sum", "max", "min")
    parts = torch.stack([part(rank) for rank in range(3)]).float()
    want = [(parts[0] + parts[1] + parts[2]).to(dtype), parts.amax(0).to(dtype), parts.amin(0).to(dtype)]
    for results in ranks(3, reduce):
        torch.testing.assert_close(results, want, rtol=0, atol=0, equal_nan=True)


def test_messages_larger_than_the_segment_move_while_a_rank_is_elsewhere(ranks, transport):
    def run():
        rank = current_job().rank
        x, spec = [torch.arange(10_000_000, dtype=torch.int32) * (rank + 1)], collective_spec("all_reduce", ((0, 1),))
        ticket = start(x, spec)
        if rank == 0:
            torch.distributed.barrier()
        (total,) = wait(ticket, x, spec)
        if rank == 1:
            torch.distributed.barrier()
        return torch.equal(total, torch.arange(10_000_000, dtype=torch.int32) * 3)

    assert ranks(2, run, timeout=60) == [True, True]


def test_a_dropped_ticket_frees_its_tensors(ranks, transport):
    def run():
        spec, x = collective_spec("all_reduce", ((0, 1),)), torch.ones(100)
        storage = weakref.ref(x.untyped_storage())
        start([x], spec)
        del x
        y = [torch.ones(3)]
        total = wait(start(y, spec), y, spec)[0]
        gc.collect()
        return storage() is None, total.tolist()

    assert ranks(2, run) == [(True, [2, 2, 2])] * 2


def test_the_operators_run_the_same_kernels(ranks):
    def run():
        x, spec = [torch.tensor([1 + 2j]).conj()], collective_spec("all_gather", ((0, 1),))
        ticket = torch.ops.shardwise.start(x, spec)
        (result,) = torch.ops.shardwise.wait(ticket.detach(), x, spec)
        with pytest.raises(RuntimeError, match="waited for already"):
            wait(ticket, x, spec)
        return result.tolist()

    assert ranks(2, run) == [[[1 - 2j], [1 - 2j]]] * 2


@pytest.mark.parametrize(
    ("kind", "shape"), [("all_reduce", (4, 3)), ("all_gather", (4, 4, 3)), ("reduce_scatter", (3,))]
)
def test_fake_kernels_need_no_job(kind, shape):
    spec = collective_spec(kind, ((0, 1, 2, 3), (4, 5, 6, 7)))
    with FakeTensorMode():
        x = [torch.empty(3, 4).t()]
        (result,) = torch.ops.shardwise.wait(torch.ops.shardwise.start(x, spec), x, spec)
    assert result.shape == shape and result.is_contiguous()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "scan"}, "unknown collective"),
        ({"op": "xor"}, "unknown reduction"),
        ({"groups": ((0, 1), (1, 2))}, "share no rank"),
        ({"groups": ((0, 1), (2,))}, "equal in size"),
        ({"src": 2}, "ranks are 0 to 1"),
        ({"pairs": [(0, 1), (1, 1)]}, "at most once"),
    ],
)
def test_a_bad_spec_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        collective_spec(**{"kind": "all_reduce", "groups": ((0, 1),), **arguments})


def test_a_spec_for_a_larger_job_is_refused():
    with pytest.raises(ValueError, match="the job has only 1"):
        start([torch.ones(2)], collective_spec("all_reduce", ((0, 1),)))

"""sw.comm in eager code: values and gradients against the same computation in one process."""

import copy
import gc
import random
import time

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from shardwise import comm
from shardwise.comm.job import current_job

ROWS = [[3, 0, 1], [1, 2, 1], [0, 0, 4]]  # ROWS[i][j] rows go from rank i to rank j.
RING = [(0, 1), (1, 2)]

# For each name: the call on one rank, and that rank's result from the list of every rank's input.
CASES = {
    "sum": (lambda x, r: comm.all_reduce(x), lambda xs, r: sum(xs)),
    "mean": (lambda x, r: comm.all_reduce(x, "mean"), lambda xs, r: sum(xs) / 3),
    "max": (lambda x, r: comm.all_reduce(x, "max"), lambda xs, r: torch.stack(xs).amax(0)),
    "min": (lambda x, r: comm.all_reduce(x, "min"), lambda xs, r: torch.stack(xs).amin(0)),
    "prod": (lambda x, r: comm.all_reduce(x, "prod"), lambda xs, r: torch.stack(xs).prod(0)),
    "gather": (lambda x, r: comm.all_gather(x), lambda xs, r: torch.cat(xs)),
    "gather columns": (lambda x, r: comm.all_gather(x, -1), lambda xs, r: torch.cat(xs, 1)),
    "gather scalars": (lambda x, r: comm.all_gather(x[0, 1]), lambda xs, r: torch.stack(xs)[:, 0, 1]),
    "gather nothing": (lambda x, r: comm.all_gather(x[:0], 1), lambda xs, r: torch.cat(xs, 1)[:0]),
    "scatter": (lambda x, r: comm.reduce_scatter(x.t()), lambda xs, r: sum(xs).t().chunk(3)[r]),
    "scatter columns": (lambda x, r: comm.reduce_scatter(x, 1), lambda xs, r: sum(xs).chunk(3, 1)[r]),
    "scatter max": (
        lambda x, r: comm.reduce_scatter(x, 1, "max"),
        lambda xs, r: torch.stack(xs).amax(0).chunk(3, 1)[r],
    ),
    "even": (lambda x, r: comm.all_to_all(x.t()), lambda xs, r: torch.cat([x.t().chunk(3)[r] for x in xs])),
    "uneven": (
        lambda x, r: comm.all_to_all(x, ROWS[r], [row[r] for row in ROWS]),
        lambda xs, r: torch.cat([x.split(row)[r] for x, row in zip(xs, ROWS, strict=True)]),
    ),
    "counts exchanged": (
        lambda x, r: comm.all_to_all(x, torch.tensor(ROWS[r])),
        lambda xs, r: torch.cat([x.split(row)[r] for x, row in zip(xs, ROWS, strict=True)]),
    ),
    "broadcast": (lambda x, r: comm.broadcast(x, 1), lambda xs, r: xs[1]),
    "permute": (lambda x, r: comm.permute(x, RING), lambda xs, r: xs[r - 1] * (r > 0)),
    "chained": (lambda x, r: comm.all_gather(comm.reduce_scatter(x, 1), 1), lambda xs, r: sum(xs)),
}


def loss_of(result, rank):
    """Differs between ranks, and sends back a transposed gradient."""
    flipped = result.t()
    weights = torch.arange(flipped.numel(), dtype=result.dtype).view(flipped.shape) + rank
    return (flipped.square() * weights).sum()


def check_cases(names, wrap=lambda fn: fn):
    """Compares values and gradients on one of three ranks. Inputs are column views, with ties between ranks."""
    rank = current_job().rank
    for name in names:
        call, reference = CASES[name]
        wholes = [torch.randint(1, 4, (4, 12), generator=torch.Generator().manual_seed(r)).double() for r in range(3)]
        own = wholes[rank].clone().requires_grad_()
        pending = wrap(call)(own[:, ::2], rank)
        described = pending.shape, pending.dtype, pending.device, pending.requires_grad
        result = pending.wait()
        assert described == (result.shape, result.dtype, result.device, True) and pending.wait() is result, name
        loss_of(result, rank).backward()
        xs = [whole.requires_grad_()[:, ::2] for whole in wholes]
        sum(loss_of(reference(xs, r), r) + 0 * xs[r].sum() for r in range(3)).backward()
        torch.testing.assert_close(result, reference(xs, rank), msg=lambda text, name=name: f"{name}: {text}")
        torch.testing.assert_close(own.grad, wholes[rank].grad, msg=lambda text, name=name: f"{name}: {text}")
        assert torch.equal(own, wholes[rank]), name
        torch.testing.assert_close(call(own.detach()[:, ::2], rank).wait(), result.detach())
    return len(names)


def test_values_and_gradients_of_every_collective(ranks, transport):
    assert ranks(3, check_cases, list(CASES)) == [len(CASES)] * 3


def check_tiny_tensors(seed):
    """Every call on tensors with no or one element for each of three ranks, in several dtypes and strides."""
    rank, choose, checked = current_job().rank, random.Random(seed), 0
    for name, (call, reference) in CASES.items():
        for shape in [(0, 0), (0, 3), (3, 0), (1, 1), (1, 3), (3, 1)]:
            dtype = choose.choice([torch.float64, torch.float32, torch.bfloat16])
            wholes = [torch.full((shape[0], 2 * shape[1]), r + 1.0, dtype=dtype, requires_grad=True) for r in range(3)]
            xs, own = [whole[:, ::2] for whole in wholes], wholes[rank].detach().requires_grad_()
            is_divided = name.startswith("scatter") or name in ("even", "chained")
            if name in ("uneven", "counts exchanged", "gather scalars") or (is_divided and shape[1] % 3):
                continue
            result = call(choose.choice([torch.clone, torch.Tensor.contiguous, lambda x: x])(own[:, ::2]), rank).wait()
            torch.testing.assert_close(result, reference(xs, rank), msg=f"{name} of {shape}")
            torch.testing.assert_close(call(own.detach()[:, ::2], rank).wait(), result.detach())
            result.sum().backward()
            sum(reference(xs, r).sum() + 0 * xs[r].sum() for r in range(3)).backward()
            torch.testing.assert_close(own.grad, wholes[rank].grad, msg=f"the gradient of {name} of {shape}")
            checked += 1
    for width in (0, 1):
        for rows in ([[0] * 3] * 3, *([choose.choices([0, 0, 1], k=3) for _ in range(3)] for _ in range(4))):
            x = torch.full((sum(rows[rank]), width), float(rank), requires_grad=True)
            result = comm.all_to_all(x, rows[rank]).wait()
            assert result.tolist() == [[sender] * width for sender in range(3) if rows[sender][rank]]
            result.sum().backward()
            assert torch.equal(x.grad, torch.ones_like(x))
    return checked


@pytest.mark.full(but=["shm"])
def test_empty_and_one_element_tensors_in_every_collective(ranks, transport):
    assert min(ranks(3, check_tiny_tensors, 0)) > 70


def test_the_accelerator_transport_on_host_tensors(ranks):
    """There may be no GPU, but the transport that serves one runs on any backend of the process group."""

    def run():
        from shardwise.comm.ops import collective_spec, start, wait

        job = current_job()
        job.calls.clear()
        job.transport_for = lambda call: job.device_transport
        try:
            bucket = [torch.full((3, 2), job.rank + 1.0), torch.ones(3), torch.ones(3, 0)]
            sums = []
            for kind in ("all_reduce", "all_gather", "reduce_scatter"):
                for inputs in (bucket, [*bucket[:2], bucket[2].short()]):
                    spec = collective_spec(kind, (job.everyone,))
                    sums.append([result.sum().item() for result in wait(start(inputs, spec), inputs, spec)])
            check_tiny_tensors(1)
            return check_cases(list(CASES)), sums
        finally:
            del job.transport_for
            job.calls.clear()

    assert ranks(3, run) == [(len(CASES), [[36, 9, 0]] * 4 + [[12, 3, 0]] * 2)] * 3


def test_second_derivatives(ranks):
    def run():
        x = torch.tensor([current_job().rank + 1.0], requires_grad=True)
        (slope,) = torch.autograd.grad(comm.all_reduce(x).wait().pow(3).sum(), x, create_graph=True)
        return slope.item(), torch.autograd.grad(slope.sum(), x)[0].item()

    assert ranks(2, run) == [(2 * 3 * 9, 2 * 2 * 6 * 3)] * 2


def test_a_gradient_of_zeros_without_memory(ranks):
    def run():
        x = torch.ones(2, requires_grad=True)
        comm.all_reduce(x).wait().sgn().sum().backward()
        return x.grad.tolist()

    assert ranks(2, run) == [[0, 0]] * 2


def test_groups_name_ranks_by_their_number_in_the_job(ranks, transport):
    def run():
        rank, group = current_job().rank, dist.new_group([0, 2])
        mesh = dist.device_mesh.init_device_mesh("cpu", (3,))
        x = torch.tensor([rank + 1])
        total = comm.all_reduce(x, group=mesh).wait().item()
        if rank == 1:
            with pytest.raises(ValueError, match="rank 1 is not in this group"):
                comm.all_reduce(x, group=group)
            return total
        calls = comm.broadcast(x, 2, group=group), comm.all_gather(x, group=[2, 0])
        return total, [call.wait().tolist() for call in calls]

    assert ranks(3, run) == [(6, [[3], [3, 1]]), 6, (6, [[3], [3, 1]])]


def test_a_first_wait_under_no_grad_keeps_the_gradient():
    x = torch.ones(2, requires_grad=True)
    pending = comm.all_gather(x)
    with torch.no_grad():
        pending.wait()
        assert not comm.all_reduce(x).wait().requires_grad
    pending.wait().sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_independent_work_runs_before_a_late_rank_has_started_in_both_directions(ranks, transport):
    """Rank 1 starts each transfer only after rank 0 has done the work that lies between its start and its wait."""

    class Meet(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            dist.barrier()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            dist.barrier()
            return gradient

    def run():
        rank = current_job().rank
        x, other = torch.ones(3, 2, requires_grad=True), torch.ones(1, requires_grad=True)
        send, recv = [[3, 0], [1, 2]][rank], [[3, 1], [0, 2]][rank]
        if rank == 0:
            pending = comm.all_to_all(x, send, recv)
            loss = Meet.apply(other).sum() + pending.wait().sum()
        else:
            dist.barrier()
            loss = Meet.apply(comm.all_to_all(x, send, recv).wait()).sum() * 2
        if rank == 0:
            dist.barrier()  # Meets the forward of rank 1's Meet.
        loss.backward()
        return x.grad[:, 0].tolist()

    assert ranks(2, run, timeout=60) == [[1, 1, 1], [1, 2, 2]]


def test_adopting_torchs_own_collectives_from_a_late_rank(ranks):
    def run():
        rank = current_job().rank
        time.sleep(0.2 * rank)
        filled = torch.full((3,), rank + 1.0)
        by_work = comm.adopt(filled, dist.all_reduce(filled, async_op=True))
        x = torch.full((3,), rank + 1.0, requires_grad=True)
        by_tensor = comm.adopt(funcol.all_to_all_single_autograd(x[:2], None, None, dist.group.WORLD))
        (by_tensor.wait() * (rank + 1)).sum().backward()
        assert type(by_tensor.wait()) is torch.Tensor
        return by_work.wait().tolist(), by_tensor.wait().tolist(), x.grad.tolist()

    assert ranks(2, run) == [([3, 3, 3], [1, 2], [1, 2, 0])] * 2


@pytest.mark.full
def test_a_thousand_dropped_collectives_leave_memory_flat(ranks, transport):
    def run():
        def resident_after(count):
            for step in range(count):
                comm.all_gather(torch.ones(65536, requires_grad=step % 2 == 0))
                # A rank that runs ahead has to keep what its peer has yet to take. `dist.barrier` will not do: each
                # call keeps a little memory, which fragments the heap.
                if step % 10 == 9:
                    comm.all_reduce(torch.ones(1)).wait()
            return psutil.Process().memory_info().rss

        gc.disable()
        try:
            before = resident_after(200)
            return resident_after(1000) - before
        finally:
            gc.enable()

    assert max(ranks(2, run)) < 50 * 2**20  # Keeping them would take 750 MiB.


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: comm.all_reduce([1.0]), TypeError, "needs a tensor, not list"),
        (lambda x: comm.all_reduce(x, "total"), ValueError, "op must be"),
        (lambda x: comm.all_reduce(x.long(), "mean"), TypeError, "floating-point"),
        (lambda x: comm.all_reduce(x.cfloat(), "max"), TypeError, "not defined for torch.complex64"),
        (lambda x: comm.all_reduce(x.to_sparse()), TypeError, "dense tensor"),
        (lambda x: comm.all_reduce(x, group="world"), TypeError, "group must be"),
        (lambda x: comm.all_gather(x, 2), ValueError, "along dimension 2"),
        (lambda x: comm.reduce_scatter(x.sum()), ValueError, "0 dimensions"),
        (lambda x: comm.reduce_scatter(x, group=[0, 1]), ValueError, "does not divide among 2 ranks"),
        (lambda x: comm.all_to_all(x, [1, 2]), ValueError, "send must be 1 integers"),
        (lambda x: comm.all_to_all(x, [3.0]), ValueError, "send must be 1 integers"),
        (lambda x: comm.all_to_all(x, [2]), ValueError, "must add up"),
        (lambda x: comm.all_to_all(x, [3], [-1]), ValueError, "none negative"),
        (lambda x: comm.all_to_all(x, [3], [4]), ValueError, "sends itself 3 rows"),
        (lambda x: comm.broadcast(x, 1), ValueError, "names rank 1"),
        (lambda x: comm.permute(x, [(0, 0), (0, 0)]), ValueError, "at most once"),
        (lambda x: comm.adopt(x, 3), TypeError, "async_op=True"),
        (lambda x: copy.copy(comm.all_reduce(x)), TypeError, "cannot be copied"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, 2))

"""Each collective of sw.comm, start to wait, beside torch.distributed over gloo. Prints a Markdown table.

python benchmarks/collectives.py [--ranks 2] [--largest-mib 64]
SHARDWISE_TRANSPORT=c10d measures ours over gloo instead of shared memory.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.comm.job import current_job

SIZES = [2**10, 2**13, 2**16, 2**20, 2**24, 2**26]
ROUNDS = 5


def pairs_of_calls(x):
    """For each collective, ours and gloo's. gloo writes into buffers that it reuses; ours allocates its result."""
    rank, n = dist.get_rank(), dist.get_world_size()
    same, whole, part = torch.zeros_like(x), x.new_zeros(n * len(x)), x.new_zeros(len(x) // n)
    ring = [(sender, (sender + 1) % n) for sender in range(n)]

    def gloo_permute():
        for work in (dist.irecv(same, (rank - 1) % n), dist.isend(x, (rank + 1) % n)):
            work.wait()

    return {
        "all_reduce": (lambda: sw.comm.all_reduce(x).wait(), lambda: dist.all_reduce(same)),
        "all_gather": (lambda: sw.comm.all_gather(x).wait(), lambda: dist.all_gather(list(whole.chunk(n)), x)),
        "reduce_scatter": (
            lambda: sw.comm.reduce_scatter(x).wait(),
            lambda: dist.reduce_scatter(part, list(x.chunk(n))),
        ),
        "all_to_all": (lambda: sw.comm.all_to_all(x).wait(), lambda: dist.all_to_all_single(same, x)),
        "broadcast": (lambda: sw.comm.broadcast(x, 0).wait(), lambda: dist.broadcast(same, 0)),
        "permute": (lambda: sw.comm.permute(x, ring).wait(), gloo_permute),
    }


def seconds_per_call(call, repeats):
    """On the slowest rank."""
    sw.comm.all_reduce(torch.zeros(())).wait()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    return sw.comm.all_reduce(torch.tensor((time.perf_counter() - began) / repeats), "max").wait().item()


def measure(sizes):
    n, rows = dist.get_world_size(), {}
    for size in sizes:
        repeats = max(2, min(100, 2**26 // size))
        for name, calls in pairs_of_calls(torch.ones(size // 4 // n * n)).items():
            # The two take turns, so that drift affects both alike. The first two rounds warm up the allocator.
            rounds = [[seconds_per_call(call, repeats) for call in calls] for _ in range(ROUNDS + 2)][2:]
            rows.setdefault(name, []).append([statistics.median(times) for times in zip(*rounds, strict=True)])
    return current_job().transport_name("cpu"), rows


def show_seconds(seconds):
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--largest-mib", type=float, default=64)
    options = parser.parse_args()
    sizes = [size for size in SIZES if size <= options.largest_mib * 2**20]
    transport, rows = sw.spawn(measure, options.ranks, sizes)[0]
    print(f"Ours ({transport}) / gloo (speed-up), by the size of each rank's float32 input, {options.ranks} ranks.\n")
    headings = [f"{size >> 10} KiB" if size < 2**20 else f"{size >> 20} MiB" for size in sizes]
    print("| Collective | " + " | ".join(headings) + " |\n" + "|---" * (len(sizes) + 1) + "|")
    for name, times in rows.items():
        cells = [f"{show_seconds(ours)} / {show_seconds(gloo)} ({gloo / ours:.1f}x)" for ours, gloo in times]
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()

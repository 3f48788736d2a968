"""Time an exported package beside the just-in-time path, on two ranks of one thread, and watch its memory.

The package is loaded first, in fresh processes, with its file in the page cache. Then the two take turns in those
processes, round by round, so that a drift in the machine's speed falls on both alike.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from workloads import WORKLOADS, Decoder, tokens_for, train_step

import shardwise as sw

RANKS = 2
CHECKED_STEPS = 4
TOLERANCE = 1e-4


def compiled(workload):
    """The compiled object, the state that it takes, and its batch."""
    torch.manual_seed(0)
    model, tokens = Decoder(workload), tokens_for(workload)
    if workload.train:
        return sw.compile(train_step, RANKS), (model, torch.optim.AdamW(model.parameters())), tokens
    return sw.compile(model.requires_grad_(False), RANKS), (), tokens[:, :-1]


def seconds_of(step):
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def measure(workload, path, tokens, rounds, calls):
    dist.barrier()
    began = time.perf_counter()
    packaged = partial(sw.load_program(path), tokens)
    results = [packaged()]
    figures = {"first": time.perf_counter() - began}
    results += [packaged() for _ in range(CHECKED_STEPS - 1)]
    if calls:
        sizes = []
        for count in (50, calls):
            for _ in range(count):
                packaged()
            sizes.append(psutil.Process().memory_info().rss)
        figures["memory"] = sizes
    if rounds:
        function, state, _ = compiled(workload)
        steps = {"package": packaged, "jit": partial(function, *state, tokens)}
        expected = [steps["jit"]() for _ in range(CHECKED_STEPS)]
        torch.testing.assert_close(results, expected, rtol=TOLERANCE, atol=TOLERANCE)
        for _ in range(rounds):
            for name, step in steps.items():
                step()  # Brings the weights back into the caches.
                figures.setdefault(name, []).extend(seconds_of(step) for _ in range(3 if workload.train else 30))
    return figures


def report(name, path, export_seconds, by_rank, calls):
    print(f"\n{name}: {path.stat().st_size / 2**20:.0f} MiB, exported in {export_seconds:.0f} s")
    print(f"  first answer {max(figures['first'] for figures in by_rank):.2f} s after load_program")
    for key, label in [("package", "package"), ("jit", "just in time")] if "jit" in by_rank[0] else ():
        times = [1e3 * statistics.mean(both) for both in zip(*(figures[key] for figures in by_rank), strict=True)]
        low, median, high = statistics.quantiles(times)
        print(f"  {label}: median {median:.2f} ms a step, middle half {low:.2f} to {high:.2f}")
    for rank, figures in enumerate(by_rank) if calls else ():
        before, after = (size / 2**20 for size in figures["memory"])
        print(f"  rank {rank}: {before:.1f} MiB resident before {calls:,} calls, {after:.1f} MiB after")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["token", "wide"], help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=20, help="of timing; 0 for none")
    parser.add_argument("--calls", type=int, default=2000, help="over which memory is watched; 0 for none")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    for name in arguments.workloads:
        function, state, tokens = compiled(WORKLOADS[name])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{name}.swpkg")
            export_seconds = seconds_of(partial(function.export, path, *state, tokens))
            by_rank = sw.spawn(measure, RANKS, WORKLOADS[name], path, tokens, arguments.rounds, arguments.calls)
            report(name, path, export_seconds, by_rank, arguments.calls)


if __name__ == "__main__":
    main()

"""Time a step under shardwise and under PyTorch's own ways to parallelise it, and check that they agree.

Every system lives in its own processes, with one thread a rank. They take turns, round by round, so that a drift in
the machine's speed falls on all alike. Needs Linux and a C compiler.
"""

import argparse
import ctypes
import os
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Client, Listener
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from systems import SYSTEMS
from workloads import WORKLOADS

import shardwise as sw

CHECKED_STEPS = 4
TOLERANCE = 1e-4


def serve(system, workload, address):
    """One rank of one system: warm up, report, then time as many steps as it is asked to."""
    with Client(address) as driver:
        step = system.build(workload)
        began = time.perf_counter()
        results = [step().detach().flatten()[:64].tolist()]
        first_seconds = time.perf_counter() - began
        results += [step().detach().flatten()[:64].tolist() for _ in range(CHECKED_STEPS - 1)]
        driver.send((results, first_seconds))
        held, peak = (ctypes.c_long.in_dll(ctypes.CDLL(None), name) for name in ("tensor_bytes", "peak_tensor_bytes"))
        while count := driver.recv():
            dist.barrier()
            step()  # Brings the weights back into the caches, which the other systems have used.
            peak.value, times = held.value, []
            for _ in range(count):
                began = time.perf_counter()
                step()
                times.append(time.perf_counter() - began)
            driver.send((times, peak.value))


class Contender:
    def __init__(self, system, workload, folder, stack):
        self.system, self.times, self.peak = system, [], 0
        address = tempfile.mktemp(dir=folder)
        listener = stack.enter_context(Listener(address))
        environment = {"OMP_NUM_THREADS": "1", "LD_PRELOAD": str(folder / "tensor_memory.so"), **system.environment}
        with mock.patch.dict(os.environ, environment):
            pool = stack.enter_context(ThreadPoolExecutor(1))
            self._job = pool.submit(sw.spawn, serve, system.ranks, system, workload, address)
            self._ranks = [stack.enter_context(listener.accept()) for _ in range(system.ranks)]
        stack.callback(self._send, 0)
        results, seconds = zip(*self._replies(), strict=True)
        self.results, self.first_seconds = torch.tensor(results).mean(0), max(seconds)

    def run(self, count):
        self._send(count)
        times, peaks = zip(*self._replies(), strict=True)
        self.times += map(statistics.mean, zip(*times, strict=True))
        self.peak = max(self.peak, *peaks)

    @property
    def seconds(self):
        return statistics.median(self.times)

    def _send(self, count):
        for rank in self._ranks if not self._job.done() else ():
            rank.send(count)

    def _replies(self):
        try:
            return [rank.recv() for rank in self._ranks]
        except EOFError:
            self._job.result()
            raise


def measure(name, pattern, rounds, folder):
    workload = WORKLOADS[name]
    systems = [s for s in SYSTEMS if re.search(pattern, s.name) and (workload.train or not s.splits_batch)]
    with ExitStack() as stack:
        contenders = [Contender(system, workload, folder, stack) for system in systems]
        for contender in contenders:
            torch.testing.assert_close(
                contender.results,
                contenders[0].results,
                rtol=TOLERANCE,
                atol=TOLERANCE,
                msg=lambda text, name=contender.system.name: f"{name} disagrees with {systems[0].name}: {text}",
            )
        for _ in range(rounds):
            for contender in contenders:
                contender.run(2 if workload.train else 30)
    best = min([c for c in contenders if c.system.is_peer] or contenders, key=lambda contender: contender.seconds)
    print(f"\n{name}: speed is against the fastest peer, {best.system.name}. All results agree within {TOLERANCE}.\n")
    print("| System | Median ms | Middle half, ms | Speed | Peak tensors a rank, MiB | First step, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for each in contenders:
        low, _, high = (1e3 * seconds for seconds in statistics.quantiles(each.times))
        figures = f"{each.seconds * 1e3:.1f} | {low:.1f} to {high:.1f} | {best.seconds / each.seconds:.2f}x"
        print(f"| {each.system.name} | {figures} | {each.peak / 2**20:.0f} | {each.first_seconds:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--systems", default="", help="a regular expression on their names")
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("tensor_memory.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", Path(folder, "tensor_memory.so")], check=True)
        for name in arguments.workloads:
            measure(name, arguments.systems, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()

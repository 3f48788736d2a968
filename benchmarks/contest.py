"""Systems that take turns at one workload, round by round, so that a drift in the machine's speed falls on all alike.

Every system lives in its own processes, with one thread a rank. Needs Linux and a C compiler.
"""

import ctypes
import itertools
import os
import pickle
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from shaped_link import run_in, shaped_link
from systems import batches_of, varies

import shardwise as sw

CHECKED_STEPS = 4
TOLERANCE, BFLOAT16_TOLERANCE = 1e-4, 2**-7


class OutOfMemory(Exception):
    pass


def serve(address, system, workload, cap, checked_steps):
    """One rank of one system: warm up, report, then time as many steps as it is asked to."""
    with Client(address) as driver:
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        step = system.build(workload)
        results = [step().detach().flatten()[:64].tolist() for _ in range(checked_steps)]
        driver.send((results, step.plan() if hasattr(step, "plan") else None))
        held, peak = (ctypes.c_long.in_dll(ctypes.CDLL(None), name) for name in ("tensor_bytes", "peak_tensor_bytes"))
        while count := driver.recv():
            dist.barrier()
            step()  # Brings the weights back into the caches, which the other systems have used.
            peak.value, times = held.value, []
            for _ in range(count):
                began = time.perf_counter()
                step()
                times.append(time.perf_counter() - began)
            driver.send((times, peak.value, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))


def _knock(address, count):
    """Ranks that died before they called would leave the listener waiting."""
    for _ in range(count):
        with suppress(OSError):
            Client(address).close()


class Contender:
    def __init__(self, system, launch, listener, stack):
        self.system, self.times, self.peak, self.resident = system, [], 0, 0
        self._job = stack.enter_context(ThreadPoolExecutor(1)).submit(launch)
        self._job.add_done_callback(lambda _, address=listener.address: _knock(address, system.ranks))
        self._ranks = [stack.enter_context(listener.accept()) for _ in range(system.ranks)]
        stack.callback(self.stop)
        results, plans = zip(*self._replies(), strict=True)
        self.results, self.plan = torch.tensor(results).mean(0), plans[0]

    def run(self, count, as_mean=False):
        for rank in self._ranks:
            rank.send(count)
        times, peaks, residents = zip(*self._replies(), strict=True)
        times = list(map(statistics.mean, zip(*times, strict=True)))
        self.times += [statistics.mean(times)] if as_mean else times
        self.peak, self.resident = max(self.peak, *peaks), max(residents)

    @property
    def seconds(self):
        return statistics.median(self.times)

    def stop(self):
        for rank in self._ranks if not self._job.done() else ():
            rank.send(0)
        self._ranks = []

    def _replies(self):
        try:
            return [rank.recv() for rank in self._ranks]
        except EOFError:
            error = self._job.exception() or RuntimeError(f"{self.system.name} failed")
        raise (OutOfMemory(self.system.name) if "allocate memory" in str(error) else error)


class Contest:
    def __init__(self, workload, stack, link, cap, checked_steps):
        self._checked_steps = checked_steps
        self.contenders, self._workload, self._stack, self._cap = [], workload, stack, cap
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._namespaces = link and stack.enter_context(shaped_link(link))
        self._numbers = itertools.count()
        source = Path(__file__).with_name("tensor_memory.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", self._folder / "tensor_memory.so"], check=True)

    def enter(self, system):
        """Starts the system, and checks that its first results are those of the first system."""
        number = next(self._numbers)
        listener = self._stack.enter_context(Listener(str(self._folder / f"socket-{number}"), backlog=8))
        task = listener.address, system, self._workload, self._cap, self._checked_steps

        def launch():
            if not self._namespaces or system.ranks == 1:
                return sw.spawn(serve, system.ranks, *task)
            (self._folder / f"task-{number}").write_bytes(pickle.dumps(task))
            return run_in(self._namespaces, [__file__, self._folder / f"task-{number}"], port=29500 + number)

        preload = str(self._folder / "tensor_memory.so")
        with mock.patch.dict(os.environ, {"OMP_NUM_THREADS": "1", "LD_PRELOAD": preload, **system.environment}):
            contender = Contender(system, launch, listener, self._stack)
        self.contenders.append(contender)
        first = self.contenders[0] if system.agrees else contender
        contender.tolerance = BFLOAT16_TOLERANCE if getattr(self._workload, "in_bfloat16", False) else TOLERANCE
        torch.testing.assert_close(
            contender.results,
            first.results,
            rtol=contender.tolerance,
            atol=contender.tolerance,
            msg=lambda text: f"{system.name} disagrees with {first.system.name}: {text}",
        )
        return contender

    def run(self, rounds):
        """If lengths vary, a round has one step of each, and gives their mean."""
        lengths = len(batches_of(self._workload)) if varies(self._workload) else 1
        for _ in range(rounds):
            for contender in self.contenders:
                contender.run(lengths if lengths > 1 else 2 if self._workload.train else 30, as_mean=lengths > 1)


@contextmanager
def contest(workload, link=None, cap=None, checked_steps=CHECKED_STEPS):
    """`link` is the rate of a link to put between the ranks. `cap` limits the bytes of each process's data."""
    with ExitStack() as stack:
        yield Contest(workload, stack, link, cap, checked_steps)


def print_table(title, headings, rows):
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)


def print_times(name, contenders, limit=None):
    """`limit` is the least time that the machine allows."""
    peers = [each for each in contenders if each.system.is_peer]
    best = min(peers or contenders, key=lambda each: each.seconds)
    rows = []
    for each in contenders:
        low, middle, high = (f"{1e3 * seconds:.1f}" for seconds in statistics.quantiles(each.times))
        speed, peak = f"{best.seconds / each.seconds:.2f}x", f"{each.peak / 2**20:.0f}"
        rows.append([each.system.name, middle, f"{low} to {high}", speed, peak])
        rows[-1] += [f"{limit / each.seconds:.0%}"] if limit else []
    print_table(
        f"{name}: speed is against the fastest peer, {best.system.name}. All results agree within {best.tolerance}.",
        ["System", "Median ms", "Middle half, ms", "Speed", "Peak tensors a rank, MiB"]
        + (["Of the limit"] if limit else []),
        rows,
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    serve(*pickle.loads(Path(sys.argv[1]).read_bytes()))

"""sw.remote beside torch.distributed.rpc: a driver and two workers each, on this machine, with one thread a worker.

python benchmarks/remote_calls.py [--rounds 5]

The systems take turns, round by round. All but one are stopped meanwhile, since RPC's idle threads poll.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from contextlib import ExitStack, suppress

import psutil
import torch
from contest import print_table
from torch import nn
from torch.distributed import autograd, rpc

import shardwise as sw

PIPELINED_CALLS, MICRO_BATCHES = 1000, 4
SMALL = torch.ones(4)
MODELS = {"small": (64, 16), "large": (1024, 128)}  # The width, and the rows of a micro-batch.
RPC_SETTINGS = {
    "RPC, defaults": {},
    "RPC, uv + cma": {"_transports": ["uv"], "_channels": ["cma", "basic"]},
    "RPC, uv": {"_transports": ["uv"], "_channels": ["basic"]},
}


def echo(x):
    return x


def size(x):
    return len(x)


def make_stage(width, seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))


def loss_of(stage, hidden):
    return (stage(hidden) - 1).square().mean() / MICRO_BATCHES


class Ours:
    def __init__(self, stack):
        self.cluster = stack.enter_context(sw.remote.Cluster(2, heartbeat_timeout=3600))

    def start(self, fn, x):
        return self.cluster[0].submit(fn, x).fetch().result

    def trainer(self, width):
        first, second = (worker.submit(make_stage, width, worker.rank) for worker in self.cluster)
        optimizer = sw.remote.Optimizer(torch.optim.SGD, [first, second], lr=0.05)

        def step(batch):
            losses = [self.cluster[1].submit(loss_of, second, first(x)) for x in batch]
            values = [loss.fetch() for loss in losses]
            futures = [*(loss.backward() for loss in losses), optimizer.step(), optimizer.zero_grad()]
            for future in futures:
                future.result()
            return sum(value.result() for value in values).item()

        return step


def rpc_first(stage, x):
    return stage.local_value()(x)


def rpc_second(stage, hidden):
    return loss_of(stage.local_value(), hidden.to_here())


def rpc_parameters(stage):
    return [rpc.RRef(parameter) for parameter in stage.local_value().parameters()]


def join_rpc(rank, settings, file):
    warnings.showwarning = lambda *_: None
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{file}", rpc_timeout=0, **settings)
    rpc.init_rpc(str(rank), rank=rank, world_size=3, rpc_backend_options=options)
    if rank < 2:
        time.sleep(1e6)


class Theirs:
    def __init__(self, settings, file):
        for rank in range(2):
            multiprocessing.Process(target=join_rpc, args=(rank, settings, file)).start()
        join_rpc(2, settings, file)

    def start(self, fn, x):
        return rpc.rpc_async("0", fn, (x,)).wait

    def trainer(self, width):
        from torch.distributed.optim import DistributedOptimizer

        first, second = stages = [rpc.remote(str(rank), make_stage, (width, rank)) for rank in range(2)]
        parameters = [each for stage in stages for each in rpc.rpc_sync(stage.owner(), rpc_parameters, (stage,))]
        optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.05)

        def step(batch):
            with autograd.context() as context:
                losses = [
                    rpc.rpc_async("1", rpc_second, (second, rpc.remote("0", rpc_first, (first, x)))) for x in batch
                ]
                loss = sum(torch.futures.wait_all(losses))
                autograd.backward(context, [loss])
                optimizer.step(context)
            return loss.item()

        return step


def workloads(system):
    """Each with how often it runs in a round, and the factor from its seconds to the table's unit."""
    torch.manual_seed(0)
    large = torch.randn(2**24)

    def pipelined():
        return [wait() for wait in [system.start(echo, SMALL) for _ in range(PIPELINED_CALLS)]][-1].sum().item()

    found = {
        "Round trip of a small tensor, µs": (lambda: system.start(echo, SMALL)(), 200, 1e6),
        "The same, 1,000 in flight, µs a call": (pipelined, 2, 1e6 / PIPELINED_CALLS),
        "64 MiB to a worker, ms": (lambda: system.start(size, large)(), 5, 1e3),
        "64 MiB there and back, ms": (lambda: system.start(echo, large)()[-1].item(), 3, 1e3),
    }
    for name, (width, rows) in MODELS.items():
        step, batch = system.trainer(width), [torch.randn(rows, width) for _ in range(MICRO_BATCHES)]
        found[f"Two-stage training step, {name}, ms"] = (lambda step=step, batch=batch: step(batch), 4, 1e3)
    return found


def drive(name, pipe, file):
    multiprocessing.set_start_method("spawn", force=True)
    with ExitStack() as stack:
        system = Theirs(RPC_SETTINGS[name], file) if name in RPC_SETTINGS else Ours(stack)
        timed = workloads(system)
        pipe.send({title: [run() for _ in range(3)][-1] for title, (run, _, _) in timed.items()})
        while True:
            run, count, unit = timed[pipe.recv()]
            times = []
            for _ in range(count + 1):
                began = time.perf_counter()
                run()
                times.append((time.perf_counter() - began) * unit)
            pipe.send(times[1:])


class Contender:
    def __init__(self, name, stack):
        print(f"Starting {name}", flush=True)
        self._pipe, theirs = multiprocessing.Pipe()
        file = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        process = multiprocessing.get_context("spawn").Process(target=drive, args=(name, theirs, file))
        process.start()
        theirs.close()
        self._driver = psutil.Process(process.pid)
        stack.callback(self._each, psutil.Process.kill)
        self.results = self._pipe.recv()
        self.times = {title: [] for title in self.results}
        self._each(psutil.Process.suspend)

    def run(self, title):
        self._each(psutil.Process.resume)
        self._pipe.send(title)
        self.times[title] += self._pipe.recv()
        self._each(psutil.Process.suspend)

    def _each(self, act):
        with suppress(psutil.NoSuchProcess):
            for process in [*self._driver.children(recursive=True), self._driver]:
                act(process)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    with ExitStack() as stack:
        contenders = {name: Contender(name, stack) for name in [*RPC_SETTINGS, "shardwise"]}
        titles = contenders["shardwise"].results
        for contender in contenders.values():
            torch.testing.assert_close(contender.results, titles, rtol=1e-4, atol=1e-4)
        for _ in range(rounds):
            for title in titles:
                for contender in contenders.values():
                    contender.run(title)
    rows = []
    for title in titles:
        *theirs, ours = medians = [statistics.median(contender.times[title]) for contender in contenders.values()]
        rows.append([title, *(f"{median:,.1f}" for median in medians), f"{min(theirs) / ours:.2f}x"])
    print_table(f"Medians of {rounds} rounds", ["Workload", *contenders, "Gain over the best RPC"], rows)


if __name__ == "__main__":
    main()

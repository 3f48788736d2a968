"""`make test-gpu`: the cases of gpu_cases.py on real GPUs, and speed and memory beside eager and torch.compile.

It uses the Python that starts it, and needs no network and no pytest. Groups of ranks check their answers side by side,
since compiling takes most of the time. The timing comes after, alone.
"""

import os
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import kernel_cases  # noqa: F401
import torch
import torch.distributed as dist
from gpu_cases import CASES, compiled, data, twins
from torch.testing import assert_close
from workloads import Decoder, Workload, tokens_for

import shardwise as sw
from shardwise.comm.pickling import pickle_task
from shardwise.comm.spawn import LocalRanks

CHECKING_SECONDS, TIMING_SECONDS = 270, 170
TIMED = Workload(dim=2048, layers=2, batch=8, seq=1024, vocab=32_000, head_dim=128)


def run_cases(names, backend):
    """A failure may leave the ranks out of step, so it ends the group."""
    torch.backends.cudnn.allow_tf32 = False
    for name in names:
        try:
            (CASES | {"package": package})[name](backend)
        except Exception:
            raise RuntimeError(f"{name} failed:\n{traceback.format_exc()}") from None
    return f"{len(names)} cases pass over {dist.get_backend_config()}"


def package(backend):
    (model, plain), x = twins(lambda: torch.nn.Linear(16, 16)), data(4, 16)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        compiled(lambda model, x: model(x), backend, pins={"model.weight": "S0"}).export(f"{folder}/p", model, x)
        assert_close(sw.load_program(f"{folder}/p")(x), plain(x))


def autocast_step(model, optimizer, tokens):
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def timed(workload, rounds=5):
    """For each system on one GPU: its second loss, median milliseconds, and peak MiB of its own."""
    systems, tokens, found = {}, tokens_for(workload).to(sw.device()), {}
    for name in ("eager", "torch.compile", "shardwise"):
        held = torch.cuda.memory_allocated()
        torch.manual_seed(0)
        model = Decoder(workload).to(sw.device())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        step = sw.compile(autocast_step) if name == "shardwise" else autocast_step
        systems[name] = step, (torch.compile(model) if name == "torch.compile" else model, optimizer, tokens)
        losses = [float(step(*systems[name][1])) for _ in range(2)]
        torch.cuda.reset_peak_memory_stats()
        step(*systems[name][1])
        found[name] = losses[1], [], (torch.cuda.max_memory_allocated() - held) / 2**20
    for _ in range(rounds):
        for name, (step, arguments) in systems.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(4):
                step(*arguments)
            torch.cuda.synchronize()
            found[name][1].append((time.perf_counter() - began) * 250)
    assert_close(found["shardwise"][0], found["eager"][0], rtol=0.02, atol=0)
    return [f"{name:14} {statistics.median(ms):8.1f} ms {peak:8.0f} MiB" for name, (_, ms, peak) in found.items()]


def groups():
    """A title, a number of ranks, the cards that they see, the cases and the back end."""
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(",")
    shapes = [("one rank", 1, cards[:1]), ("two ranks on one card", 2, cards[:1])]
    shapes += [(f"{len(cards)} cards", len(cards), cards)] * (len(cards) > 1)
    for title, size, visible in shapes:
        yield title, size, visible, list(CASES), "eager"
        yield title, size, visible, list(CASES)[::2], "inductor"
        yield title, size, visible, [*list(CASES)[1::2], *["package"] * (size == 1)], "inductor"


def main():
    if not torch.cuda.is_available():
        sys.exit("make test-gpu needs a GPU, and torch finds none. Nothing was tested.")
    print(f"torch {torch.__version__} on {torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}", flush=True)
    failed = False
    with ExitStack() as stack, ThreadPoolExecutor(9) as pool:
        runs = []
        for title, size, visible, names, backend in groups():
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=",".join(visible), OMP_NUM_THREADS="1"):
                ranks = stack.enter_context(LocalRanks(size))
            task = pickle_task(run_cases, (names, backend))
            runs.append((f"{title}, {backend}", pool.submit(ranks.run, task, timeout=CHECKING_SECONDS)))
        for title, run in runs:
            failed |= run.exception() is not None
            print(f"{title}: {f'FAILED. {run.exception()}' if run.exception() else run.result()[0]}", flush=True)
    with LocalRanks(1) as rank:
        print(f"A step of {TIMED}:", *rank.run(pickle_task(timed, (TIMED,)), timeout=TIMING_SECONDS)[0], sep="\n  ")
    sys.exit("Some cases failed." if failed else 0)


if __name__ == "__main__":
    main()

"""The share of an all-to-all's time that is hidden behind independent work, on a 1 Gbit/s link. Needs root.

python benchmarks/overlap.py

Hidden share = (work alone + transfer alone - both together) / transfer alone. Prints a Markdown table.
Where the work keeps every core busy, the CPU time that TCP takes cannot be hidden.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from shaped_link import run_across_link

import shardwise as sw
from shardwise.comm.job import current_job

TRANSFER_BYTES = 16 * 2**20  # Half of it crosses the link.
WIDTH, LAYERS = 1024, 5
ROUNDS = 7


def work(hidden, weight):
    for _ in range(LAYERS):
        hidden = hidden @ weight
    return (hidden,)


def ours(x, beside):
    pending = sw.comm.all_to_all(x)
    other = beside()
    return pending.wait(), *other


def stock(x, beside):
    in_flight = funcol.all_to_all_single_autograd(x, None, None, dist.group.WORLD)
    other = beside()
    return funcol.wait_tensor(in_flight), *other


def timed(call):
    """What it returns, and its elapsed and processor seconds."""
    dist.barrier()
    began, used = time.perf_counter(), time.process_time()
    return call(), [time.perf_counter() - began, time.process_time() - used]


def time_both_directions(step, leaves):
    """The times of forward and of backward, on the slower rank."""
    outputs, forward = timed(step)
    gradients = [torch.ones(output.shape) for output in outputs]
    _, backward = timed(lambda: torch.autograd.grad(outputs, leaves, gradients, allow_unused=True))
    return sw.comm.all_reduce(torch.tensor([forward, backward]), "max").wait().tolist()


def table_rows(label, exchange, wrap):
    x = torch.ones(TRANSFER_BYTES // 4 // WIDTH, WIDTH, requires_grad=True)
    hidden, weight = torch.ones(WIDTH, WIDTH, requires_grad=True), torch.eye(WIDTH)
    steps = [
        wrap(lambda: exchange(x, lambda: ())),
        wrap(lambda: work(hidden, weight)),
        wrap(lambda: exchange(x, lambda: work(hidden, weight))),
    ]
    # The three take turns, so that drift affects them alike. The first round compiles.
    rounds = [[time_both_directions(step, [x, hidden]) for step in steps] for _ in range(ROUNDS + 1)][1:]
    transfer, alone, both = torch.tensor(rounds).unbind(1)  # Each is indexed by round, direction and clock.
    hidden_share = ((transfer + alone - both) / transfer).median(0).values[:, 0]
    for index, direction in enumerate(["forward", "backward"]):
        columns = transfer[:, index, 0], transfer[:, index, 1], alone[:, index, 0], both[:, index, 0]
        cells = [f"{seconds.median() * 1e3:.0f}" for seconds in columns]
        yield f"| {label} | {direction} | {' | '.join(cells)} | {hidden_share[index]:.0%} |"


def main():
    rank = current_job().rank
    lines = [
        "| All-to-all | Pass | Transfer, ms | Its CPU, ms | Work, ms | Both, ms | Hidden |",
        "|---" * 7 + "|",
    ]
    for mode, wrap in [("eager", lambda fn: fn), ("compiled", lambda fn: torch.compile(fn, fullgraph=True))]:
        for name, exchange in [("sw.comm", ours), ("stock PyTorch", stock)]:
            lines += table_rows(f"{name}, {mode}", exchange, wrap)
    if rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    else:
        sys.exit(run_across_link([__file__]))

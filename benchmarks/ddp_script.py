"""One DDP script, with its eager optimizer: under `shardwise run`, and beside DDP and FSDP2, eager and compiled."""

import argparse
import statistics
import tempfile
import time
from dataclasses import asdict
from functools import partial

import torch
import torch.distributed as dist
from contest import contest, print_times
from systems import SYSTEMS, System, own_rows, script, wrapped
from workloads import WORKLOADS, OwnLengths

import shardwise as sw

CASES = {"wide": WORKLOADS["wide"], "long": WORKLOADS["long"], "own-lengths": OwnLengths(**asdict(WORKLOADS["varied"]))}


def measure(name, options):
    with contest(CASES[name], options.link) as turns:
        peers = [turns.enter(system) for system in SYSTEMS if system.name.startswith(tuple(options.peers))]
        turns.enter(System("shardwise run", script, is_peer=False))
        turns.run(1)
        if peaks := [peer.peak for peer in peers if peer.system.name.startswith("FSDP2")]:
            turns.enter(System("shardwise run, in FSDP2's memory", partial(script, memory=min(peaks)), is_peer=False))
        turns.run(options.rounds)
    print_times(name + f", across {options.link}" * bool(options.link), turns.contenders)


def seconds_to_save(folder):
    """Of a model and its optimizer on rank 0, while the other rank waits; and of plain copies of them."""
    model = wrapped(workload := CASES["wide"], pins={"*.weight": "S0"}, backend="eager")
    optimizer, times = torch.optim.AdamW(model.parameters()), {"alone": [], "plain": []}
    model(**own_rows(workload)[0]).backward()
    optimizer.step()
    plain = sw.gather([model, optimizer])
    for _ in range(9):
        for name, state in {"alone": [model.state_dict(), optimizer.state_dict()], "plain": plain}.items():
            began = time.perf_counter()
            if dist.get_rank() == 0:
                torch.save(state, f"{folder}/{name}.pt")
            times[name].append(time.perf_counter() - began)
            dist.barrier()
    return {name: statistics.median(seconds) for name, seconds in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "save"], help=f"of {', '.join(CASES)} and save")
    parser.add_argument("--peers", nargs="*", default=["DDP", "FSDP2"], help="the starts of their names")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--link", help="put the ranks across a link of this rate, such as 1gbit; needs root")
    arguments = parser.parse_args()
    for case in arguments.cases:
        if case == "save":
            with tempfile.TemporaryDirectory() as temporary:
                found = sw.spawn(seconds_to_save, 2, temporary)[0]
            print("\nMilliseconds to save:", {name: round(1e3 * seconds) for name, seconds in found.items()})
        else:
            measure(case, arguments)

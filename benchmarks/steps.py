"""Time a step under shardwise and under PyTorch's own ways to parallelise it, and check that they agree."""

import argparse
import re
import statistics

from contest import TOLERANCE, contest, print_table
from systems import SYSTEMS
from workloads import WORKLOADS


def measure(name, options):
    workload = WORKLOADS[name]
    with contest(workload, options.link) as turns:
        for system in SYSTEMS:
            if re.search(options.systems, system.name) and (workload.train or not system.only_trains):
                turns.enter(system)
        turns.run(options.rounds)
    peers = [each for each in turns.contenders if each.system.is_peer]
    best = min(peers or turns.contenders, key=lambda each: each.seconds)
    rows = []
    for each in turns.contenders:
        low, middle, high = (f"{1e3 * seconds:.1f}" for seconds in statistics.quantiles(each.times))
        speed, peak = f"{best.seconds / each.seconds:.2f}x", f"{each.peak / 2**20:.0f}"
        rows.append([each.system.name, middle, f"{low} to {high}", speed, peak, f"{each.first_seconds:.1f}"])
    print_table(
        f"{name}: speed is against the fastest peer, {best.system.name}. All results agree within {TOLERANCE}.",
        ["System", "Median ms", "Middle half, ms", "Speed", "Peak tensors a rank, MiB", "First step, s"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--systems", default="", help="a regular expression on their names")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--link", help="put the ranks across a link of this rate, such as 1gbit; needs root")
    arguments = parser.parse_args()
    for workload_name in arguments.workloads:
        measure(workload_name, arguments)

"""Time a step under shardwise and under PyTorch's own ways to parallelise it, and check that they agree."""

import argparse
import re

from contest import contest, print_times
from systems import SYSTEMS
from workloads import WORKLOADS


def measure(name, options):
    workload = WORKLOADS[name]
    with contest(workload, options.link) as turns:
        for system in SYSTEMS:
            if re.search(options.systems, system.name) and (workload.train or not system.only_trains):
                turns.enter(system)
        turns.run(options.rounds)
    print_times(name, turns.contenders)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--systems", default="", help="a regular expression on their names")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--link", help="put the ranks across a link of this rate, such as 1gbit; needs root")
    arguments = parser.parse_args()
    for workload_name in arguments.workloads:
        measure(workload_name, arguments)

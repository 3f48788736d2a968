"""Time a step under shardwise and under PyTorch's own ways to parallelise it, and check that they agree."""

import argparse
import re

from contest import contest, print_times
from library_models import LIBRARY_WORKLOADS
from limit import least_seconds, machine_speeds
from systems import SYSTEMS
from workloads import WORKLOADS as DECODERS

WORKLOADS = DECODERS | LIBRARY_WORKLOADS


def measure(name, options):
    workload = WORKLOADS[name]
    with contest(workload, options.link) as turns:
        for system in SYSTEMS:
            if re.search(options.systems, system.name) and system.takes(workload):
                turns.enter(system)
        turns.run(options.rounds)
    if getattr(workload, "in_bfloat16", False):  # The limit is for float32.
        return print_times(name, turns.contenders)
    flops, bandwidth = machine_speeds()
    limit = least_seconds(workload, flops, bandwidth)
    print_times(name, turns.contenders, limit)
    print(f"\nThe limit is {1e3 * limit:.1f} ms, at {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s in all.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=[name for name in WORKLOADS if name != "smollm2"],
        help=f"of {', '.join(WORKLOADS)}",
    )
    parser.add_argument("--systems", default="", help="a regular expression on their names")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument(
        "--link",
        help="put the ranks across a link of this rate, such as 1gbit, or 1gbit/16kb with a short burst; needs root",
    )
    arguments = parser.parse_args()
    for workload_name in arguments.workloads:
        measure(workload_name, arguments)

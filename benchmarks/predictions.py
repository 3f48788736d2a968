"""Compare the planner's predictions with measurements, and its choice with layouts that are pinned by hand."""

import argparse

import torch
from contest import contest, print_table
from pinned import pins_for
from systems import ours
from workloads import WORKLOADS, Decoder


def alternatives(workload):
    with torch.device("meta"):
        names = [name for name, _ in Decoder(workload).named_parameters("model")]
    pins = {"tensor parallel": pins_for([*names, "tokens"], None, tensor_parallel=True)}
    pins["fully sharded"] = pins_for([*names, "tokens"], "S0")
    pins["replicated weights"] = pins_for([*names, "tokens"], "R")
    return [ours(f"pinned: {name}", pins=chosen) for name, chosen in pins.items()]


def measure(name, options):
    workload = WORKLOADS[name]
    with contest(workload, options.link) as turns:
        chosen = turns.enter(ours("the planner's choice"))
        for system in [] if options.shares else alternatives(workload):
            turns.enter(system)
        for share in options.shares:
            turns.enter(ours(f"memory: {share:.0%} of that", memory=int(chosen.plan.peak_bytes * share)))
        turns.run(options.rounds)

    def compared(predicted, measured, unit):
        return [f"{predicted / unit:.1f}", f"{measured / unit:.1f}", f"{predicted / measured - 1:+.0%}"]

    print_table(
        name,
        ["Plan", "Predicted ms", "Measured ms", "Error", "Predicted MiB", "Measured MiB", "Error"],
        [
            [c.system.name, *compared(c.plan.seconds, c.seconds, 1e-3), *compared(c.plan.peak_bytes, c.peak, 2**20)]
            for c in turns.contenders
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--shares", type=float, nargs="+", default=[], help="try these memory budgets instead of pins")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--link", help="put the ranks across a link of this rate, such as 1gbit; needs root")
    arguments = parser.parse_args()
    for workload_name in arguments.workloads:
        measure(workload_name, arguments)

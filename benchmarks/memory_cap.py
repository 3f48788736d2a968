"""Train a model under a limit on each process's memory that DDP cannot keep to, beside FSDP2."""

from functools import partial

from contest import OutOfMemory, contest, print_table
from systems import System, ddp, fsdp2, ours
from workloads import Workload

LARGE = Workload(dim=1024, layers=10, batch=4, seq=128)
CAP = int(2.25 * 2**30)
PEERS = [
    System("DDP, eager", partial(ddp, compiled=False)),
    System("FSDP2, eager", partial(fsdp2, compiled=False, gathers_again=True)),
    System("FSDP2, compiled", partial(fsdp2, compiled=True, gathers_again=True)),
]


def main():
    failed = []
    with contest(LARGE, cap=CAP) as turns:
        for system in PEERS:
            try:
                turns.enter(system).run(1)
            except OutOfMemory:
                failed.append([system.name, "out of memory", "", ""])
        turns.enter(ours("shardwise, given FSDP2's peak as memory=", memory=min(c.peak for c in turns.contenders)))
        turns.run(3)
    print_table(
        f"{LARGE}, with {CAP / 2**30} GiB for each process",
        ["System", "Median ms", "Peak tensors a rank, MiB", "Peak resident, MiB"],
        failed
        + [
            [each.system.name, f"{each.seconds * 1e3:.0f}", f"{each.peak >> 20}", f"{each.resident >> 20}"]
            for each in turns.contenders
        ],
    )


if __name__ == "__main__":
    main()

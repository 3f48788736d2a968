"""What a line that cannot be traced costs: in the model's outer forward, and in every block."""

import argparse
import random
import warnings
from dataclasses import asdict, dataclass, replace
from functools import partial

from contest import contest, print_times
from systems import SYSTEMS, System, shardwise
from workloads import WORKLOADS, Block, Decoder, Workload

import shardwise as sw


def untraceable(x):
    """As LayerDrop does, with a probability of zero."""
    return None if random.random() < 0 else x


class PythonDecoder(Decoder):
    def forward(self, tokens):
        return super().forward(untraceable(tokens))


class PythonBlock(Block):
    def forward(self, x):
        return super().forward(untraceable(x))


@dataclass(frozen=True)
class WithPython(Workload):
    where: str = "outer"

    def new_model(self):
        model = PythonDecoder(self) if self.where == "outer" else Decoder(self)
        for block in model.blocks if self.where == "blocks" else ():
            block.__class__ = PythonBlock
        return model


def one_graph(workload):
    return shardwise(replace(workload, where="nowhere"))


def by_descent(workload, **options):
    warnings.simplefilter("ignore")
    step = shardwise(workload, fullgraph=False, **options)
    del step.plan  # Only one graph has a plan.
    return step


def measure(name, where, rounds):
    with contest(WithPython(**asdict(WORKLOADS[name]), where=where)) as turns:
        peers = [turns.enter(system) for system in SYSTEMS if system.name.startswith("FSDP2")]
        turns.run(1)
        memory = min(peer.peak for peer in peers)
        turns.enter(System("shardwise, one graph without that line", one_graph, is_peer=False))
        turns.enter(System("shardwise", by_descent, is_peer=False))
        try:
            turns.enter(System("shardwise, in FSDP2's memory", partial(by_descent, memory=memory), is_peer=False))
        except sw.PlanError as error:
            print(f"\nIn FSDP2's memory: {error}")
        turns.run(rounds)
    print_times(
        f"{name}, with Python in {'every block' if where == 'blocks' else 'the outer forward'}", turns.contenders
    )


def count_programs():
    warnings.simplefilter("ignore")
    workload = WithPython(**asdict(replace(WORKLOADS["long"], layers=12)))
    model = workload.new_model()
    step = sw.compile(workload.result)
    step(model, **workload.new_batch())
    return sw.stats(step).programs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["wide", "long"])
    parser.add_argument("--where", nargs="*", default=["outer", "blocks"], choices=["outer", "blocks"])
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    for place in arguments.where:
        for workload_name in arguments.workloads:
            measure(workload_name, place, arguments.rounds)
    print(f"\nPrograms for an embedding, twelve blocks, a norm and a head: {sw.spawn(count_programs, 2)[0]}")

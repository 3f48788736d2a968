"""A scheduled program's time, arithmetic and memory on one rank."""

from typing import NamedTuple

import numpy as np

from shardwise.compiler.schedule.timeline import Timeline
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.liveness import Life, lifetimes, memory_profile
from shardwise.compiler.spmd.program import Program
from shardwise.ir.graph import Value
from shardwise.ir.layout.sizes import elements

_ALLOWANCE = 1.04  # For Inductor's own order of work, and for kernels' workspaces.


class Estimate(NamedTuple):
    seconds: float
    flops: float
    timeline: Timeline
    clock: list[float]  # When each node begins, and when the updates do.
    memory: np.ndarray  # The bytes held at each of those times.
    lives: dict[Value, Life]

    @property
    def peak_bytes(self) -> int:
        return int(self.memory.max())


def estimate(program: Program, work: Work, fuses: bool) -> Estimate:
    graph, costs = program.graph, work.costs
    timeline = Timeline(program.transfers, work, costs.hardware.overlaps)
    clock = [0.0]
    for node in graph.nodes:
        timeline.run(node)
        clock.append(timeline.now)
    border = graph.inputs + graph.outputs
    updated = sum(
        border[place].nbytes * (2 if value in kernel.writes else 1)
        for kernel, operands in program.updates
        for value, place in zip(kernel.inputs, operands, strict=True)
    )
    lives = lifetimes(graph, fuses)
    memory = np.ceil(memory_profile(lives, len(graph.nodes)) * (_ALLOWANCE if fuses else 1)) + input_bytes(program)
    memory[-1] += program.workspace
    if program.updates and not fuses:
        size, kernel = max(
            ((elements(border[ops[0]].shape), kernel) for kernel, ops in program.updates), key=lambda x: x[0]
        )
        scale = size / kernel.inputs[0].numel()
        memory[-1] += memory_profile(lifetimes(kernel, fuses), len(kernel.nodes)).max() * scale
    seconds = timeline.now + costs.memory_pass(updated) + costs.call(len(graph.inputs), len(program.updates))
    return Estimate(seconds, sum(map(work.flops, graph.nodes)), timeline, clock, memory, lives)


def input_bytes(program: Program) -> int:
    return program.reserved + sum(value.nbytes for value in [*program.graph.inputs, *program.graph.constants])

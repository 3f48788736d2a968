"""Predicting a scheduled program's time, FLOPs and memory on one rank."""

from typing import NamedTuple

import numpy as np

from shardwise.compiler.schedule.timeline import Timeline
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.liveness import Life, held_bytes, lifetimes, memory_profile
from shardwise.compiler.spmd.program import Program, Update
from shardwise.ir.graph import Value
from shardwise.ir.layout.sizes import elements

_ALLOWANCE = 1.04  # A factor on memory, for Inductor's own order of work and for kernels' workspaces.


class Estimate(NamedTuple):
    """The prediction for one run of a program."""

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
    """Predict a run of a scheduled program. `fuses` says whether the back end fuses element-wise operators."""
    graph, costs = program.graph, work.costs
    timeline = Timeline(program.transfers, work, costs.hardware.overlaps)
    clock = [0.0]
    for node in graph.nodes:
        timeline.run(node)
        clock.append(timeline.now)
    inputs_and_outputs = graph.inputs + graph.outputs
    update_traffic = sum(
        inputs_and_outputs[index].nbytes * (2 if value in kernel.writes else 1)
        for kernel, operands in program.updates
        for value, index in zip(kernel.inputs, operands, strict=True)
    )
    seconds = timeline.now + costs.memory_pass(update_traffic) + costs.call(len(graph.inputs), len(program.updates))

    lives = lifetimes(graph, fuses)
    memory = np.ceil(memory_profile(lives, len(graph.nodes)) * (_ALLOWANCE if fuses else 1)) + input_bytes(program)
    memory[-1] += program.workspace
    if program.updates and not fuses:  # The temporaries of the largest update are then stored too.

        def length(update: Update) -> int:
            return elements(inputs_and_outputs[update.operands[0]].shape)

        largest = max(program.updates, key=length)
        scale = length(largest) / largest.kernel.inputs[0].numel()  # The kernel's shapes may be placeholders.
        memory[-1] += held_bytes(largest.kernel, fuses) * scale
    return Estimate(seconds, sum(map(work.flops, graph.nodes)), timeline, clock, memory, lives)


def input_bytes(program: Program) -> int:
    """The memory that is held throughout a run: the inputs, the constants, and the state of an optimizer outside."""
    return program.reserved + sum(value.nbytes for value in [*program.graph.inputs, *program.graph.constants])

"""A scheduled program's time, arithmetic and memory on one rank."""

from typing import NamedTuple

import torch

from shardwise._torch.tracing import OpOverload
from shardwise.graph.execute import memory_owner
from shardwise.graph.ir import Graph, Node, Value
from shardwise.lowering.program import Program
from shardwise.lowering.schedule import Timeline
from shardwise.lowering.work import Work
from shardwise.planner.costs import Costs


class Estimate(NamedTuple):
    seconds: float
    waiting_seconds: float
    flops: float
    peak_bytes: int
    input_bytes: int


def estimate(program: Program, costs: Costs) -> Estimate:
    graph, work = program.graph, Work(costs)
    timeline = Timeline(program.transfers, work, costs, costs.hardware.overlaps)
    for node in graph.nodes:
        timeline.run(node)
    border = graph.inputs + graph.outputs
    updated = sum(
        border[place].nbytes * (2 if value in kernel.writes else 1)
        for kernel, operands in program.updates
        for value, place in zip(kernel.inputs, operands, strict=True)
    )
    input_bytes = sum(value.nbytes for value in [*graph.inputs, *graph.constants])
    return Estimate(
        timeline.now + costs.memory_pass(updated),
        timeline.waiting,
        sum(map(work.flops, graph.nodes)),
        input_bytes + _peak_of_temporaries(graph),
        input_bytes,
    )


def _peak_of_temporaries(graph: Graph) -> int:
    """A pointwise result that only one light operator reads is taken to be fused into it, and to need no memory."""
    users, outputs = graph.users(), set(graph.outputs)
    last_use: dict[Value, int] = {memory_owner(value): len(graph.nodes) for value in graph.outputs}
    change = [0] * (len(graph.nodes) + 2)
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        reads_at = index
        for value in node.values:
            readers = set(users.get(value, ()))
            if _is_pointwise(node) and value not in outputs and len(readers) == 1 and _can_absorb(*readers):
                reads_at = last_use[value]
            elif memory_owner(value) is value:
                change[index] += value.nbytes
                change[last_use.get(value, index) + 1] -= value.nbytes
        for owner in map(memory_owner, node.operands):
            last_use[owner] = max(last_use.get(owner, 0), reads_at)
    peak = live = 0
    for step in change:
        live += step
        peak = max(peak, live)
    return peak


def _is_pointwise(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and torch.Tag.pointwise in node.op.tags


def _can_absorb(node: Node) -> bool:
    return _is_pointwise(node) or node.op.overloadpacket in (torch.ops.aten.sum, torch.ops.aten.amax)

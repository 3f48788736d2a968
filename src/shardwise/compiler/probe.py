"""A probe: the part of a step that gives the numbers which are cheap to find, such as whether a mask is full."""

from dataclasses import replace
from typing import Any, NamedTuple

from shardwise.compiler.pipeline import ScheduleContext, lower, schedule
from shardwise.compiler.planning import Planned
from shardwise.compiler.rules.factors import factor_finder
from shardwise.compiler.spmd.program import Program
from shardwise.frontend.scalars.program import UNKNOWN
from shardwise.ir import ops
from shardwise.ir.graph import Node

_CHEAP = 0.05  # Of the step's time.


class Probe(NamedTuple):
    program: Program  # It takes the step's inputs, in their layouts.
    places: list[int]  # Of its numbers, among the step's.
    total: int

    def spread(self, numbers: list[Any]) -> list[Any]:
        found = dict(zip(self.places, numbers, strict=True))
        return [found.get(place, UNKNOWN) for place in range(self.total)]


def probe_of(planned: Planned) -> Probe | None:
    task, sharding, work = planned.spec.task, planned.sharding, planned.work
    reads = [node for node in task.graph.nodes if node.op is ops.read]
    if not reads or planned.spec.in_flight:  # Each argument in flight is waited for once.
        return None
    allowed = _CHEAP * sum(map(work.seconds, task.graph.nodes))
    # For each node: an upper bound on the time of all that leads to it.
    seconds: dict[Node | None, float] = {None: 0}
    for node in task.graph.nodes:
        seconds[node] = work.seconds(node) + sum(seconds[source] for source in {x.node for x in node.operands})
    cheap, places, count = [], list[int](), 0
    for node in reads:
        if seconds[node] <= allowed:
            cheap.append(node)
            places += range(count, count + node.operands[0].numel())
        count += node.operands[0].numel()
    if not cheap:
        return None
    kept = {*cheap, *task.graph.needed_for(node.operands[0] for node in cheap)}
    nodes, strategies = zip(
        *(pair for pair in zip(task.graph.nodes, sharding.strategies, strict=True) if pair[0] in kept), strict=True
    )
    task = replace(task, graph=replace(task.graph, nodes=list(nodes), outputs=[], writes={}), outputs=[], wanted={})
    program = lower(task, sharding._replace(strategies=list(strategies), outputs=[]), factor_finder())
    program = program.with_graph(program.graph.pruned(), {})
    return Probe(schedule(program, ScheduleContext(work, planned.program.reach)), places, count)

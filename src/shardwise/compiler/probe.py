"""Making a probe: the part of a step that computes those of its data-dependent scalars which are cheap to find.

A step may branch on a number that it reads from a tensor, such as whether a mask is full. Running the probe first shows
which way such a branch goes, so that the whole step is not run on the wrong path and then again.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from shardwise.compiler.pipeline import ScheduleContext, lower, schedule
from shardwise.compiler.planning import Planned
from shardwise.compiler.rules.factors import factor_finder
from shardwise.compiler.spmd.program import Program
from shardwise.frontend.scalars.program import UNKNOWN
from shardwise.ir import ops
from shardwise.ir.graph import Node

_CHEAP = 0.05  # A number is cheap if computing it takes at most this share of the step's time.


class ProbeProgram(NamedTuple):
    """A program that reads some of the numbers that a step reads."""

    program: Program  # It takes the step's inputs, in their layouts.
    places: list[int]  # Where each of its numbers is among the step's.
    total: int  # How many numbers the step reads.

    def spread(self, numbers: list[Any]) -> list[Any]:
        """Put the probe's numbers at their places among the step's, with `UNKNOWN` for the others."""
        found = dict(zip(self.places, numbers, strict=True))
        return [found.get(place, UNKNOWN) for place in range(self.total)]


def make_probe(planned: Planned) -> ProbeProgram | None:
    """Make the probe of a planned step, or return None if it reads no number that is cheap to find."""
    task, sharding, work = planned.spec.task, planned.sharding, planned.work
    reads = [node for node in task.graph.nodes if node.op is ops.read]
    if not reads or planned.spec.in_flight:  # An argument in flight can be waited for only once.
        return None
    allowed = _CHEAP * sum(map(work.seconds, task.graph.nodes))
    # For each node: an upper bound on the time of all that leads to it.
    seconds: dict[Node | None, float] = {None: 0}
    for node in task.graph.nodes:
        seconds[node] = work.seconds(node) + sum(seconds[source] for source in {x.node for x in node.operands})
    cheap: list[Node] = []
    places: list[int] = []
    count = 0
    for node in reads:
        if seconds[node] <= allowed:
            cheap.append(node)
            places += range(count, count + node.operands[0].numel())
        count += node.operands[0].numel()
    if not cheap:
        return None
    kept = {*cheap, *task.graph.needed_for(node.operands[0] for node in cheap)}
    nodes = [node for node in task.graph.nodes if node in kept]
    strategies = [each for node, each in zip(task.graph.nodes, sharding.strategies, strict=True) if node in kept]
    task = replace(task, graph=replace(task.graph, nodes=nodes, outputs=[], writes={}), outputs=[], wanted={})
    program = lower(task, sharding._replace(strategies=strategies, outputs=[]), factor_finder())
    program = program.with_graph(program.graph.pruned(), {})
    return ProbeProgram(schedule(program, ScheduleContext(work, planned.program.reach)), places, count)

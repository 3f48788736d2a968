"""Simulating the time that a scheduled graph takes, by the cost model."""

import math

from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.program import STARTS, WAITS, CollectiveOp
from shardwise.ir.graph import Node


class Timeline:
    """A rank's clock, which `run` advances node by node, and the times at which its collectives end.

    There are two links, one within a machine and one between machines. Collectives on the same link take turns. Unless
    the hardware `overlaps` them with work, the rank waits for each as soon as it has started it.
    """

    def __init__(self, collectives: dict[Node, CollectiveOp], work: Work, overlaps: bool) -> None:
        self._collectives = collectives
        self._work = work
        self._overlaps = overlaps
        self._link_free = [0.0, 0.0]  # When each link is next idle.
        self.now = 0.0
        self.ends: dict[Node | None, float] = {}  # When each collective ends, by its start node.
        self.stalls: dict[Node | None, tuple[float, float]] = {}  # When the rank began to wait for one, and how long.

    def would_block(self, node: Node) -> bool:
        """Whether the node would wait if it ran now. An input in flight may always be late."""
        return node.op is arrive or (node.op in WAITS and self.ends.get(node.operands[0].node, math.inf) > self.now)

    def run(self, node: Node) -> None:
        if node.op in STARTS:
            collective = self._collectives[node]
            link = self._work.costs.spans_nodes(collective.axes)
            seconds = self._work.collective_seconds(collective, node)
            self.ends[node] = self._link_free[link] = max(self.now, self._link_free[link]) + seconds
            if not self._overlaps:
                self._stall_for(node)
        elif node.op in WAITS:
            self._stall_for(node.operands[0].node)
        self.now += self._work.seconds(node)

    def _stall_for(self, start: Node | None) -> None:
        if self.ends[start] > self.now:
            self.stalls[start] = self.now, self.ends[start] - self.now
            self.now = self.ends[start]

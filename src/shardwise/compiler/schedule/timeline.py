"""Playing a scheduled graph against the cost model."""

import math

from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.program import STARTS, WAITS, CollectiveOp
from shardwise.ir.graph import Node


class Timeline:
    """When a rank reaches each node, and when each transfer ends. Transfers on one link take turns."""

    def __init__(self, transfers: dict[Node, CollectiveOp], work: Work, overlaps: bool) -> None:
        self._transfers, self._work, self._overlaps = transfers, work, overlaps
        self.now, self._link_free = 0.0, [0.0, 0.0]
        self.ends: dict[Node | None, float] = {}  # By start node.
        self.stalls: dict[Node | None, tuple[float, float]] = {}  # When the rank stood still for it, and how long.

    def would_block(self, node: Node) -> bool:
        return node.op is arrive or (node.op in WAITS and self.ends.get(node.operands[0].node, math.inf) > self.now)

    def run(self, node: Node) -> None:
        if node.op in STARTS:
            transfer = self._transfers[node]
            link, seconds = self._work.costs.spans_nodes(transfer.axes), self._work.transfer_seconds(transfer, node)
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

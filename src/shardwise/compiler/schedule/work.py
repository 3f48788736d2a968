"""Predicting the FLOPs and the time of each node of a rank's graph.

The scheduler calls an operator heavy if its rule counts FLOPs for it, as for a matrix product, and otherwise light.
"""

from collections.abc import Hashable

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.compiler.rules.factors import call_key, rule_of
from shardwise.compiler.search.costs import Costs
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.cutting import local_factor_finder
from shardwise.compiler.spmd.program import STARTS, WAITS, CollectiveOp, Loop, sent_by
from shardwise.ir import ops
from shardwise.ir.graph import Node


class Work:
    """Applies the cost model `costs` to nodes, and remembers the answers. Equal calls are priced once."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.factors_of = local_factor_finder()
        self._by_node: dict[Node, tuple[float, float]] = {}  # FLOPs and seconds.
        self._by_call: dict[Hashable, tuple[float, float]] = {}

    def flops(self, node: Node) -> float:
        """The node's FLOPs, which are zero for a light operator."""
        return (self._by_node.get(node) or self._predict(node))[0]

    def seconds(self, node: Node) -> float:
        """The node's time. A start or a wait takes none, and an unscheduled collective takes its full time."""
        return (self._by_node.get(node) or self._predict(node))[1]

    def collective_seconds(self, transfer: CollectiveOp, node: Node) -> float:
        """The time of a collective that sends the operands of `node`, which is its own node or its start."""
        return self.costs.transfer(transfer.kind, transfer.axes, sum(value.nbytes for value in sent_by(node)))

    def _predict(self, node: Node) -> tuple[float, float]:
        if isinstance(node.op, CollectiveOp):
            return 0, self.collective_seconds(node.op, node)
        if isinstance(node.op, Loop):
            return node.op.flops, node.op.seconds
        if node.op is ops.fold:
            return 0, self.costs.memory_pass(2 * node.operands[0].nbytes)
        if not isinstance(node.op, OpOverload) or schema_of(node.op).is_view or is_start_or_wait(node):
            return 0, 0
        if node.op is ops.patch:
            return 0, self.costs.compute(0, [node.args[2].nbytes])
        key = call_key(node)
        if key not in self._by_call:
            rule = rule_of(node)
            flops = rule.flops if rule else 0
            # A lookup reads only as much of its table as it returns.
            touched = node.values if rule and rule.lookup and not flops else node.operands + node.values
            sizes, types = [value.nbytes for value in touched], [value.type for value in touched]
            self._by_call[key] = flops, self.costs.compute(flops, sizes, types)
        self._by_node[node] = self._by_call[key]
        return self._by_node[node]


def is_start_or_wait(node: Node) -> bool:
    """Whether the node is a start or a wait, which no work may be moved across."""
    return node.op in STARTS or node.op in WAITS or node.op is arrive

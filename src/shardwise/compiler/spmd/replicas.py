"""Keeping replicated results identical on GPUs, where two ranks that do the same work may round differently.

Atomic sums have no fixed order, and each rank tunes its own kernels. So a replicated value that leaves the program, and
that did not come from a collective, is broadcast from the first of its ranks. If exact operators lead to it from
smaller values, those are broadcast instead.
"""

from collections import defaultdict
from collections.abc import Collection

import torch

from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.liveness import is_element_wise, is_view
from shardwise.compiler.spmd.program import CollectiveOp
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten

_ONLY_MOVE = {aten.cat, aten.stack, aten.index, aten.gather, aten.embedding, aten.select_scatter, aten.flip}

AxisSet = frozenset[int]


def broadcast_replicas(
    graph: Graph, replicated: dict[Value, AxisSet], inexact_inputs: Collection[Value], axes: AxisSet
) -> tuple[Graph, dict[Value, Value]]:
    """Add the broadcasts that make each value in `replicated` identical along the mesh axes that it has there.

    `inexact_inputs` may already differ along any of `axes`. Also returns the old value for each new one.
    """
    may_differ = dict.fromkeys(inexact_inputs, axes)  # The axes along which ranks may have rounded a value differently.
    cheapest = {value: value.nbytes for value in inexact_inputs}  # The fewest bytes to broadcast to make it identical.
    for node in graph.nodes:
        sources = {operand for operand in node.operands if may_differ.get(operand)}
        inherited = frozenset[int]().union(*(may_differ[source] for source in sources)) - _collective_axes(node)
        for value in node.values:
            if _is_exact(node):
                may_differ[value] = inherited
                cheapest[value] = min(sum(cheapest[source] for source in sources), value.nbytes)
            else:
                may_differ[value] = axes
                cheapest[value] = value.nbytes

    # Pass each need back to the operands, where that is cheaper or the value is a cache that is patched in place.
    needed = defaultdict[Value, AxisSet](frozenset, replicated)
    for node in reversed(graph.nodes):
        for value in node.values:
            if value in needed and (cheapest[value] < value.nbytes or (node.op is ops.patch and _is_exact(node))):
                wanted = needed.pop(value) - _collective_axes(node)
                for operand in node.operands:
                    needed[operand] |= wanted

    rewriter = Rewriter(graph)

    def broadcast(values: list[Value]) -> None:
        for value in values:
            if value not in needed or not value.numel():
                continue
            along = needed[value] & may_differ.get(value, frozenset())
            if along:
                collective = CollectiveOp("broadcast", tuple(sorted(along)))
                rewriter.copies[value] = rewriter.emit(collective, value.type, rewriter.latest(value))

    broadcast(graph.inputs)
    return rewriter.rewrite(after=lambda node: broadcast(node.values)), rewriter.copied_from


def _is_exact(node: Node) -> bool:
    """Whether equal operands give results with equal bits on every rank."""
    if isinstance(node.op, CollectiveOp) or node.op is arrive or not node.operands:
        return True
    if node.op is ops.patch:
        return not node.args[3]  # Unless it adds.
    return is_view(node) or is_element_wise(node) or node.op.overloadpacket in _ONLY_MOVE


def _collective_axes(node: Node) -> AxisSet:
    return frozenset(node.op.axes if isinstance(node.op, CollectiveOp) else ())

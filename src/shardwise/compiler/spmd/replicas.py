"""Keeping replicas identical on GPUs, where two ranks that do the same work may round differently.

Atomic sums have no order, and each rank tunes its own kernels. So whatever leaves the program as a replica, and did not
come from a collective, is taken from the first of its ranks: at the place on its way where that moves least.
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


def with_identical_replicas(
    graph: Graph, replicated: dict[Value, AxisSet], inexact_inputs: Collection[Value], axes: AxisSet
) -> tuple[Graph, dict[Value, Value]]:
    """`replicated` has the mesh axes along which some outputs must be the same. Also gives each copy's original."""
    unsure = dict.fromkeys(inexact_inputs, axes)  # The axes along which rounding may have parted a value's copies.
    cheapest = {value: value.nbytes for value in inexact_inputs}  # The fewest bytes whose broadcast would mend it.
    for node in graph.nodes:
        sources = {operand for operand in node.operands if unsure.get(operand)}
        inherited = frozenset[int]().union(*map(unsure.__getitem__, sources)) - _joined_axes(node)
        for value in node.values:
            earlier = sum(map(cheapest.__getitem__, sources)) if _is_exact(node) else value.nbytes
            unsure[value], cheapest[value] = inherited if _is_exact(node) else axes, min(earlier, value.nbytes)

    needed = defaultdict[Value, AxisSet](frozenset, replicated)
    for node in reversed(graph.nodes):
        for value in node.values:
            if value in needed and (cheapest[value] < value.nbytes or (node.op is ops.patch and _is_exact(node))):
                wanted = needed.pop(value) - _joined_axes(node)
                needed.update({operand: needed[operand] | wanted for operand in node.operands})

    rewriter = Rewriter(graph)

    def broadcast(values: list[Value]) -> None:
        for value in values:
            if value in needed and value.numel() and (along := needed[value] & unsure.get(value, frozenset())):
                transfer = CollectiveOp("broadcast", tuple(sorted(along)))
                rewriter.copies[value] = rewriter.emit(transfer, value.type, rewriter.latest(value))

    broadcast(graph.inputs)
    return rewriter.rewrite(after=lambda node: broadcast(node.values)), rewriter.copied_from


def _is_exact(node: Node) -> bool:
    """Whether equal operands give equal bits."""
    if isinstance(node.op, CollectiveOp) or node.op is arrive or not node.operands:
        return True
    if node.op is ops.patch:
        return not node.args[3]
    return is_view(node) or is_element_wise(node) or node.op.overloadpacket in _ONLY_MOVE


def _joined_axes(node: Node) -> AxisSet:
    return frozenset(node.op.axes if isinstance(node.op, CollectiveOp) else ())

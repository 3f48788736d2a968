"""What cutting a graph must know of the caches that it patches in place (see `compiler/spmd/in_place.py`)."""

import torch

from shardwise.ir import ops
from shardwise.ir.execute import ATTENTION_KERNELS, shares_memory
from shardwise.ir.graph import Graph, Node, Value

aten = torch.ops.aten


class CacheUse:
    """How a graph uses the inputs that it patches.

    Attributes:
        results: The values that are computed from such an input. They cannot be computed again in a later part, since
            the input may have changed by then.
        in_the_middle: The nodes after a patch, up to the last attention that reads it. No part may begin there, since
            attention's kernel is chosen by whether it reads a patch.
        slots: For a node that says which slot of a cache to read or write, the index of that argument. Where all layers
            share one cache, only these numbers set them apart.
    """

    def __init__(self, graph: Graph) -> None:
        self.results: set[Value] = set()
        self.in_the_middle: set[Node] = set()
        self.slots: dict[Node, int] = {}
        # For each version of a patched input, and each view of one, the index of the patch that made it.
        patched_at: dict[Value, int | None] = {node.operands[0]: None for node in graph.nodes if node.op is ops.patch}
        last_reads: dict[int, int] = {}
        for index, node in enumerate(graph.nodes):
            if node.op is ops.patch:
                patched_at[node.values[0]] = index
                self.slots |= {place.node: 1 for place in node.args[1] if _adds_a_number(place.node)}
            elif shares_memory(node) and node.operands[0] in patched_at:
                patched_at[node.values[0]] = patched_at[node.operands[0]]
                if node.op is aten.select.int and _is_slot(node.args[2]):
                    self.slots[node] = 2
            else:
                for operand in filter(patched_at.__contains__, node.operands):
                    self.results.update(node.values)
                    if (patch := patched_at[operand]) is not None and node.op in ATTENTION_KERNELS:
                        last_reads[patch] = index
        for patch, last_read in last_reads.items():
            self.in_the_middle.update(graph.nodes[patch + 1 : last_read + 1])


def _adds_a_number(node: Node | None) -> bool:
    return node is not None and node.op is aten.add.Tensor and not node.kwargs and _is_slot(node.args[1])


def _is_slot(number: object) -> bool:
    """Whether the argument can become a symbol. Code that was made for an offset of 0 would serve no other."""
    return type(number) is int and number > 0

"""Adding an embedding's gradient straight into the tensor that it is summed with, as happens for a tied weight."""

from dataclasses import replace

import torch

from shardwise.ir.graph import Graph, Node

aten = torch.ops.aten


def scatter_into_sums(graph: Graph) -> Graph:
    """Turn `x + embedding_dense_backward(...)` into an accumulating `index_put` on x.

    A table that is mostly zeros is then neither made nor read. The graph's values keep their identity.
    """
    return replace(graph, nodes=[_as_scatter(node) or node for node in graph.nodes]).pruned()


def _as_scatter(add: Node) -> Node | None:
    """If the node is such a sum, return a scatter that takes over its result."""
    if add.op is not aten.add.Tensor or add.kwargs:
        return None
    (result,) = add.values
    if [operand.type for operand in add.operands] != [result.type, result.type]:
        return None
    if result.dtype not in (torch.float32, torch.float64):  # Torch's kernel adds narrower types in float32.
        return None
    for base, table in (add.operands, add.operands[::-1]):
        if table.node is not None and table.node.op is aten.embedding_dense_backward.default:
            rows, ids = table.node.operands  # Normalising has taken out `padding_idx` and `scale_grad_by_freq`.
            scatter = Node(aten.index_put.default, (base, [ids], rows, True), {}, [], add.source)
            scatter.results = add.results
            result.node = scatter
            return scatter
    return None

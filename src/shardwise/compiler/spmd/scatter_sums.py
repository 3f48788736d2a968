"""Adding an embedding's gradient straight into the tensor that it is summed with, as that of a tied weight is."""

from dataclasses import replace

import torch

from shardwise.ir.graph import Graph, Node

aten = torch.ops.aten


def scatter_into_sums(graph: Graph) -> Graph:
    """A table of zeros is then neither made nor read. Values keep their identity."""
    nodes = []
    for node in graph.nodes:
        if node.op is aten.add.Tensor and not node.kwargs and [x.type for x in node.operands] == node.result_types * 2:
            node = _scattering(node) or node
        nodes.append(node)
    return replace(graph, nodes=nodes).pruned()


def _scattering(add: Node) -> Node | None:
    if add.values[0].dtype not in (torch.float32, torch.float64):  # The stock kernel adds narrower types in float32.
        return None
    for base, table in (add.operands, add.operands[::-1]):
        if table.node is not None and table.node.op is aten.embedding_dense_backward.default:
            rows, ids = table.node.operands  # Padding ids and frequencies were rewritten away.
            node = Node(aten.index_put.default, (base, [ids], rows, True), {}, [], add.source)
            node.results, add.values[0].node = add.results, node
            return node
    return None

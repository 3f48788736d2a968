"""Finding the inputs that a graph changes only in part, as a step does a cache. Such a write is a patch."""

from typing import NamedTuple

import torch

from shardwise.ir.graph import Graph, Node, Value

aten = torch.ops.aten

VIEW_OF = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_BY_INDEX = (
    *(aten.index_put.default, aten.index_copy.default, aten.index_add.default),
    *(aten.scatter.src, aten.scatter_add.default),
)


class Patch(NamedTuple):
    """Its first node gives the input's next version. Each of the others writes in a view of the one before."""

    nodes: list[Node]

    @property
    def dims(self) -> set[int]:
        """The input's dimensions of which it writes only a part."""
        found, own = set[int](), list(range(self.nodes[0].values[0].ndim))
        for node in self.nodes:
            if node.op is aten.index_put.default:
                found.update(dim for dim, index in zip(own, node.args[1], strict=False) if index is not None)
            elif node.op is aten.select_scatter.default:
                found.add(own.pop(node.args[2]))
            else:
                found.add(own[node.args[2 if node.op in VIEW_OF else 1]])
        return found


def patches_of(graph: Graph) -> dict[Value, list[Patch]]:
    """For each input that nothing else changes, in running order."""
    found = {}
    for target, value in graph.writes.items():
        patches = []
        while value.node is not None and _writes_a_part(value.node):
            patches.append(Patch(_nested(value.node)))
            value = value.node.args[0]
        if patches and value is target and target.numel() != 0:
            found[target] = patches[::-1]
    return found


def _writes_a_part(node: Node) -> bool:
    if node.op is aten.index_put.default:
        are_places = all(index is None or index.dtype in (torch.int32, torch.int64) for index in node.args[1])
        if not are_places or node.args[2].device != node.args[0].device:
            return False
    return (node.op in VIEW_OF or node.op in _BY_INDEX) and bool(node.args[0].ndim) and node.kwargs.get("alpha", 1) == 1


def _nested(node: Node) -> list[Node]:
    inner = node.args[1].node if node.op in VIEW_OF else None
    view = inner.args[0].node if inner is not None and _writes_a_part(inner) else None
    if inner and view and view.op is VIEW_OF[node.op] and view.args == (node.args[0], *node.args[2:]):
        return [node, *_nested(inner)]
    return [node]

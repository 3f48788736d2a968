"""Finding the inputs that a graph changes only in part, as a decoding step changes one position of its cache.

Such a write is called a patch. In the graph it is a pure operator that returns a changed copy of the whole input.
`compiler/spmd/in_place.py` later turns it into a write in place.
"""

from typing import NamedTuple

import torch

from shardwise.ir.graph import Graph, Node, Value

aten = torch.ops.aten

# For each operator that writes back a view, the operator that takes this view.
VIEW_OF = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_BY_INDEX = (
    *(aten.index_put.default, aten.index_copy.default, aten.index_add.default),
    *(aten.scatter.src, aten.scatter_add.default),
)


class Patch(NamedTuple):
    """One write to part of an input, as the nodes that make it.

    The first node gives the input's next version. Each further one writes within the view that the one before it writes
    back, as `cache[0][:, ids] = new` does.
    """

    nodes: list[Node]

    @property
    def dims(self) -> set[int]:
        """The input's dimensions of which it writes only a part."""
        found: set[int] = set()
        remaining = list(range(self.nodes[0].values[0].ndim))  # The input's dimensions that the view still has.
        for node in self.nodes:
            if node.op is aten.index_put.default:
                found.update(dim for dim, index in zip(remaining, node.args[1], strict=False) if index is not None)
            elif node.op is aten.select_scatter.default:
                found.add(remaining.pop(node.args[2]))
            else:
                found.add(remaining[node.args[2 if node.op in VIEW_OF else 1]])
        return found


def patches_of(graph: Graph) -> dict[Value, list[Patch]]:
    """For each input that only patches change, those patches in the order in which they run."""
    found = {}
    for target, value in graph.writes.items():
        patches = []
        while value.node is not None and _writes_a_part(value.node):
            patches.append(Patch(_nested_writes(value.node)))
            value = value.node.args[0]
        if patches and value is target and target.numel() != 0:
            found[target] = patches[::-1]
    return found


def _writes_a_part(node: Node) -> bool:
    if node.op is aten.index_put.default:
        has_no_masks = all(index is None or index.dtype in (torch.int32, torch.int64) for index in node.args[1])
        if not has_no_masks or node.args[2].device != node.args[0].device:
            return False
    return (node.op in VIEW_OF or node.op in _BY_INDEX) and bool(node.args[0].ndim) and node.kwargs.get("alpha", 1) == 1


def _nested_writes(node: Node) -> list[Node]:
    """The node and, if it writes back a view of which only a part has changed, the nodes that changed that part."""
    if node.op not in VIEW_OF:
        return [node]
    inner = node.args[1].node
    if inner is None or not _writes_a_part(inner):
        return [node]
    view = inner.args[0].node
    if view is not None and view.op is VIEW_OF[node.op] and view.args == (node.args[0], *node.args[2:]):
        return [node, *_nested_writes(inner)]
    return [node]

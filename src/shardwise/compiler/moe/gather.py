"""Rewriting layers of experts that gather a weight for each row, as `einsum("ti,tkoi->tko", x, weights[ids])` does.

They become routed products, so the gathered copies of the weights are never made. The einsum reaches us as views around
a batched product. To see through those, each dimension of `weights[ids]` gets a label: its index in
`(*ids.shape, rows, columns)`. We follow the labels through the views, to and from the batched product.

The original nodes are all copied too, and pruned if nothing needs them. So a pattern that is not recognised stays.
"""

import math
from typing import NamedTuple

import torch

from shardwise.compiler.moe.ops import routed_mm, routed_outer
from shardwise.compiler.moe.sort import is_adding, row_index
from shardwise.ir.builder import before_reshapes
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.layout import Shape
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten

_MOST_EXPERTS = 4096  # With more, the weights are a lookup table, of which a call uses only a few.
_GATHERS = aten.index.Tensor, aten.index_select.default
_VIEWS_AND_CASTS = aten.reshape.default, aten.permute.default, aten._to_copy.default

# For each dimension of a view, the labels that it is made of, from the outermost in. Those of size 1 are left out.
Labels = list[list[int]]


class _Gathered(NamedTuple):
    """Describes a value that is `weights[ids]`, or a view or cast of that."""

    weights: Value
    ids: Value
    labels: Labels

    @property
    def sizes(self) -> Shape:
        """The size of each label."""
        return (*self.ids.shape, *self.weights.shape[1:])


def rewrite_gathered_experts(graph: Graph) -> Graph:
    """Replace batched products with gathered weights, and the gradients of those weights, with routed products."""
    if not any(node.op is aten.bmm.default and any(map(_is_gathered, node.operands)) for node in graph.nodes):
        return graph
    rewriter = _GatherRewriter(graph)
    return rewriter.rewrite(after=rewriter.visit).pruned()


def _is_gathered(value: Value) -> bool:
    while value.node is not None and value.node.op in _VIEWS_AND_CASTS:
        value = value.node.operands[0]
    return value.node is not None and value.node.op in _GATHERS and _gathered_by(value.node) is not None


def _gathered_by(node: Node) -> _Gathered | None:
    """If an indexed read or write picks whole matrices from a stack of experts' weights, describe those matrices."""
    weights, ids = node.args[0], row_index(node)
    if ids is None or ids.dtype != torch.int64 or not ids.ndim or not ids.numel():
        return None
    if weights.ndim != 3 or not weights.dtype.is_floating_point:
        return None
    if not all(type(size) is int and size > 1 for size in weights.shape) or weights.shape[0] > _MOST_EXPERTS:
        return None
    sizes = (*ids.shape, *weights.shape[1:])
    return _Gathered(weights, ids, [[] if size == 1 else [label] for label, size in enumerate(sizes)])


def _reshaped_labels(gathered: _Gathered, shape: Shape) -> Labels | None:
    """The labels after a reshape, or None if it cuts through one."""
    remaining = [label for dim in gathered.labels for label in dim]
    labels = []
    for size in shape:
        for count in range(len(remaining) + 1):
            if math.prod(gathered.sizes[label] for label in remaining[:count]) == size:
                break
        else:
            return None
        labels.append(remaining[:count])
        remaining = remaining[count:]
    return labels


class _GatherRewriter(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, merge_views=True)
        self._gathered: dict[Value, _Gathered] = {}

    def visit(self, node: Node) -> None:
        """After a node is copied: follow the labels through it, or put a routed product in place of its result."""
        if node.op in _GATHERS:
            self._note(node, _gathered_by(node))
        elif node.op in _VIEWS_AND_CASTS and node.operands[0] in self._gathered:
            gathered = self._gathered[node.operands[0]]
            labels: Labels | None
            if node.op is aten.permute.default:
                labels = [gathered.labels[dim] for dim in node.args[1]]
            else:
                labels = _reshaped_labels(gathered, node.values[0].shape)
            if labels:
                self._note(node, gathered._replace(labels=labels))
        elif node.op is aten.bmm.default:
            self._visit_product(node)
        elif node.op in (aten.index_put.default, aten.index_add.default) and is_adding(node):
            self._visit_gradient(node)

    def _note(self, node: Node, gathered: _Gathered | None) -> None:
        if gathered is not None and gathered.weights.device == node.values[0].device:
            self._gathered[node.values[0]] = gathered

    def _visit_product(self, node: Node) -> None:
        """Replace a batched product of gathered weights with one vector each."""
        (result,) = node.values
        left, right = node.operands
        if right in self._gathered and result.shape[1] == 1:
            gathered, vectors = self._gathered[right], left
            batch, inner, free = gathered.labels
        elif left in self._gathered and right not in self._gathered and result.shape[2] == 1:
            gathered, vectors = self._gathered[left], right
            batch, free, inner = gathered.labels
        else:
            return

        # Of the two labels of a weight's own dimensions, the product must sum over one and keep the other.
        id_dims = gathered.ids.ndim
        summed, kept = (id_dims, id_dims + 1) if id_dims in inner else (id_dims + 1, id_dims)
        if summed not in inner or kept not in free:
            return
        weights = self.cast(self.latest(gathered.weights), result.dtype)
        weights = self.permute(weights, [0, 1, 2] if summed == id_dims else [0, 2, 1])
        rows = self._row_for_each_id(gathered, self.latest(vectors), batch + inner, summed)
        product_type = result.type.reshaped([rows.shape[0], weights.shape[2]])
        product = self.emit(routed_mm, product_type, rows, weights, self._flat_ids(gathered), [])

        # The batched product may sum over dimensions of the ids too.
        labels = [label for label in [*range(id_dims), kept] if gathered.sizes[label] != 1]
        product = self.reshape(product, [gathered.sizes[label] for label in labels])
        product = self.summed(product, [labels.index(label) for label in inner if label != summed])
        labels = [label for label in labels if label not in inner]
        product = self.permute(product, [labels.index(label) for label in batch + free])
        self.substitute(result, self.reshape(product, result.shape))

    def _visit_gradient(self, node: Node) -> None:
        """Replace a sum of one outer product for each id into the weights' gradient."""
        (result,) = node.values
        value = node.operands[-1]
        gathered = _gathered_by(node)
        if gathered is None or value.shape != gathered.sizes:
            return

        # Follow the labels backwards to the batched product.
        while (view := value.node) is not None and view.op in _VIEWS_AND_CASTS:
            value = view.operands[0]
            labels: Labels | None
            if view.op is aten.permute.default:
                labels = [gathered.labels[list(view.args[1]).index(dim)] for dim in range(value.ndim)]
            else:
                labels = _reshaped_labels(gathered, value.shape)
            if labels is None:
                return
            gathered = gathered._replace(labels=labels)
        product = value.node
        if product is None or product.op is not aten.bmm.default:
            return
        if product.operands[0].shape[2] != 1 or value.device != result.device:
            return

        # Each of its operands must have just one of a weight's own dimensions.
        batch, *operand_labels = gathered.labels
        sides: dict[int, tuple[Value, list[int]]] = {}
        for operand, own in zip(product.operands, operand_labels, strict=True):
            of_the_weight = [label for label in own if label >= gathered.ids.ndim]
            if len(of_the_weight) == 1:
                sides[of_the_weight[0]] = self.latest(operand), batch + own
        if len(sides) != 2:
            return
        a, b = (self._row_for_each_id(gathered, *sides[label], label) for label in sorted(sides))
        total_type = result.type._replace(dtype=a.dtype)
        total = self.emit(routed_outer, total_type, a, b, self._flat_ids(gathered), result.shape[0], [])
        self.substitute(result, self.added(self.latest(node.args[0]), self.cast(total, result.dtype)))

    def _row_for_each_id(self, gathered: _Gathered, value: Value, labels: list[int], column: int) -> Value:
        """Turn a value whose elements are in the order of `labels` into a matrix with a row for each id.

        Its columns are along the label `column`. Rows are repeated along those dimensions of the ids that it lacks.
        """
        sizes = gathered.sizes
        wanted = [*range(gathered.ids.ndim), column]
        value = self.reshape(before_reshapes(value), [sizes[label] for label in labels])
        value = self.permute(value, [labels.index(label) for label in sorted(labels)])
        value = self.reshape(value, [sizes[label] if label in labels else 1 for label in wanted])
        value = self.expand(value, [sizes[label] for label in wanted])
        return self.reshape(value, (gathered.ids.numel(), sizes[column]))

    def _flat_ids(self, gathered: _Gathered) -> Value:
        """The ids as a vector. A negative one counts from the end, as it does in indexing."""
        flat = self.reshape(self.latest(gathered.ids), [gathered.ids.numel()])
        return self.emit(aten.remainder.Scalar, flat.type, flat, gathered.weights.shape[0])

"""Layers of experts that pick a weight for each row, as in `torch.einsum("ti,tkoi->tko", x, weights[ids])`.

They become routed products too, so the picked copies are never made. Each dimension of those copies has a label: its
place in `(*ids.shape, rows, columns)`. The labels are followed through views, to and from the batched product.
"""

import math
from typing import NamedTuple

import torch

from shardwise.compiler.moe.ops import routed_mm, routed_outer
from shardwise.compiler.moe.sort import is_adding, row_index
from shardwise.ir.builder import unshaped
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.layout import Shape
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten

_MOST_EXPERTS = 4096  # More are a table, of which a call meets few.
_KEEPING = aten.reshape.default, aten.permute.default, aten._to_copy.default

Labels = list[list[int]]  # For each dimension, from the outermost in. Those of size 1 are left out.


class _Picked(NamedTuple):
    weights: Value
    ids: Value
    labels: Labels

    @property
    def sizes(self) -> Shape:
        return (*self.ids.shape, *self.weights.shape[1:])


def without_picking(graph: Graph) -> Graph:
    def is_picked(value: Value) -> bool:
        while value.node is not None and value.node.op in _KEEPING:
            value = value.node.operands[0]
        return (
            value.node is not None
            and value.node.op in (aten.index.Tensor, aten.index_select.default)
            and bool(_picked(value.node))
        )

    if not any(node.op is aten.bmm.default and any(map(is_picked, node.operands)) for node in graph.nodes):
        return graph
    rewriter = Rewriter(graph, merge_views=True)
    return rewriter.rewrite(after=_Picking(rewriter).add).pruned()


def _picked(node: Node) -> _Picked | None:
    weights, ids = node.args[0], row_index(node)
    if ids is None or weights.ndim != 3 or not weights.dtype.is_floating_point or ids.dtype != torch.int64:
        return None
    if (
        not all(type(size) is int and size > 1 for size in weights.shape)
        or weights.shape[0] > _MOST_EXPERTS
        or not ids.numel()
    ):
        return None
    sizes = (*ids.shape, *weights.shape[1:])
    return _Picked(weights, ids, [[label] * (size != 1) for label, size in enumerate(sizes)]) if ids.ndim else None


def _regrouped(picked: _Picked, shape: Shape) -> Labels | None:
    flat, labels = [label for dim in picked.labels for label in dim], []
    for size in shape:
        count = next((n for n in range(len(flat) + 1) if math.prod(picked.sizes[x] for x in flat[:n]) == size), None)
        if count is None:
            return None
        labels.append(flat[:count])
        flat = flat[count:]
    return labels


class _Picking:
    def __init__(self, builder: Rewriter) -> None:
        self._builder = builder
        self._picked: dict[Value, _Picked] = {}

    def add(self, node: Node) -> None:
        if node.op in (aten.index.Tensor, aten.index_select.default):
            self._note(node, _picked(node))
        elif node.op in _KEEPING and (picked := self._picked.get(node.operands[0])):
            labels = [picked.labels[dim] for dim in node.args[1]] if node.op is aten.permute.default else None
            labels = labels or _regrouped(picked, node.values[0].shape)
            self._note(node, picked._replace(labels=labels) if labels else None)
        elif node.op is aten.bmm.default:
            self._product(node)
        elif node.op in (aten.index_put.default, aten.index_add.default) and is_adding(node):
            self._gradient(node)

    def _note(self, node: Node, picked: _Picked | None) -> None:
        if picked is not None and picked.weights.device == node.values[0].device:
            self._picked[node.values[0]] = picked

    def _product(self, node: Node) -> None:
        builder, (result,), side = self._builder, node.values, int(node.operands[1] in self._picked)
        picked, other = self._picked.get(node.operands[side]), node.operands[1 - side]
        if picked is None or result.shape[2 - side] != 1:
            return
        batch, inner, free = picked.labels[0], picked.labels[2 - side], picked.labels[1 + side]
        count = picked.ids.ndim
        read, given = (count, count + 1) if count in inner else (count + 1, count)
        if read not in inner or given not in free:
            return
        weights = builder.cast(self._builder.latest(picked.weights), result.dtype)
        weights = builder.permute(weights, [0, 1, 2] if read == count else [0, 2, 1])
        rows = self._rows(picked, self._builder.latest(other), batch + inner, read)
        made = builder.emit(
            routed_mm, result.type.reshaped([rows.shape[0], weights.shape[2]]), rows, weights, self._ids(picked), []
        )
        labels = [label for label in [*range(count), given] if picked.sizes[label] != 1]
        made = builder.summed(
            builder.reshape(made, [picked.sizes[x] for x in labels]), [labels.index(x) for x in inner if x != read]
        )
        labels = [label for label in labels if label not in inner]
        self._builder.copies[result] = builder.reshape(
            builder.permute(made, [labels.index(x) for x in batch + free]), result.shape
        )

    def _gradient(self, node: Node) -> None:
        builder, (result,), value, picked = self._builder, node.values, node.operands[-1], _picked(node)
        if picked is None or value.shape != picked.sizes:
            return
        while (step := value.node) is not None and step.op in _KEEPING:
            value = step.operands[0]
            order = list(step.args[1]) if step.op is aten.permute.default else None
            labels = (
                [picked.labels[order.index(dim)] for dim in range(value.ndim)]
                if order
                else _regrouped(picked, value.shape)
            )
            if labels is None:
                return
            picked = picked._replace(labels=labels)
        if (
            step is None
            or step.op is not aten.bmm.default
            or step.operands[0].shape[2] != 1
            or value.device != result.device
        ):
            return
        sides = {
            label: (self._builder.latest(operand), picked.labels[0] + own)
            for operand, own in zip(step.operands, picked.labels[1:], strict=True)
            for label in own
            if label >= picked.ids.ndim and sum(x >= picked.ids.ndim for x in own) == 1
        }
        if len(sides) == 2:
            a, b = (self._rows(picked, *sides[label], label) for label in sorted(sides))
            total = builder.emit(
                routed_outer, result.type._replace(dtype=a.dtype), a, b, self._ids(picked), result.shape[0], []
            )
            self._builder.copies[result] = builder.added(
                self._builder.latest(node.args[0]), builder.cast(total, result.dtype)
            )

    def _rows(self, picked: _Picked, value: Value, labels: list[int], column: int) -> Value:
        """One for each id."""
        builder, sizes, wanted = self._builder, picked.sizes, [*range(picked.ids.ndim), column]
        value = builder.permute(
            builder.reshape(unshaped(value), [sizes[x] for x in labels]), [labels.index(x) for x in sorted(labels)]
        )
        value = builder.reshape(value, [sizes[x] if x in labels else 1 for x in wanted])
        return builder.reshape(builder.expand(value, [sizes[x] for x in wanted]), (picked.ids.numel(), sizes[column]))

    def _ids(self, picked: _Picked) -> Value:
        """A negative one counts from the end."""
        flat = self._builder.reshape(self._builder.latest(picked.ids), [picked.ids.numel()])
        return self._builder.emit(aten.remainder.Scalar, flat.type, flat, picked.weights.shape[0])

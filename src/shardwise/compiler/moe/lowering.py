"""Taking rows to their experts and back: sorted, and by all-to-all if the experts are on other ranks.

How many rows come to a rank is a late symbol. So none is dropped, and nothing is held for the worst case.
"""

import itertools
from collections.abc import Iterator
from functools import cache

import torch

from shardwise.compiler.moe import ops as grouped
from shardwise.compiler.moe.ops import ROUTED
from shardwise.compiler.moe.rules import Routing, Routings
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.program import CollectiveOp, Program
from shardwise.ir.builder import Builder, only_reshapes, unshaped
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.layout.conditions import distinct
from shardwise.ir.layout.mesh import Axes, ranks_along
from shardwise.ir.layout.sizes import Size, Symbol, planned
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten

_WORTH_HALVING = 8  # A transfer's time, in multiples of its latency.


def with_shared_ids(graph: Graph) -> Graph:
    """Products whose ids are equal take one value for them, so that they still do in a loop's body."""
    products = [node for node in graph.nodes if node.op in ROUTED]
    if not products:
        return graph
    routings = Routings(graph, lambda _: None)
    for node in products:
        node.operands[2] = routings.of(node).ids
        node.args = (*node.args[:2], node.operands[2], *node.args[3:])
    return graph.pruned()


def with_experts_reached(program: Program, work: Work) -> Program:
    """With grouped products in place of the routed ones."""
    graph = program.graph
    if all(node.op not in ROUTED for node in graph.nodes):
        return program
    builder, routings, numbers = Rewriter(graph), Routings(graph, work.factors_of), itertools.count()
    ways: dict[Routing, list[_Way]] = {}
    there: dict[tuple[Value, Routing], list[Value]] = {}

    def at_experts(value: Value, routing: Routing) -> list[Value]:
        if (value, routing) not in there:
            rows = builder.reshape(unshaped(builder.latest(value)), _as_rows(value, routing, routing.rows))
            there[value, routing] = [way.out(rows) for way in ways[routing]]
        return there[value, routing]

    def replace(node: Node) -> list[Value] | None:
        if node.op in ROUTED:
            if (routing := routings.of(node)) not in ways:
                ways[routing] = _ways(
                    builder, routing, builder.latest(routing.ids), node.operands[0].nbytes, work, numbers
                )
            (result,), rows = node.values, at_experts(node.operands[0], routing)
            if node.op is grouped.routed_mm:
                weights = builder.latest(node.operands[1])
                made = [way.product(x, weights) for way, x in zip(ways[routing], rows, strict=True)]
                there[result, routing], parts = made, [way.back(x) for way, x in zip(ways[routing], made, strict=True)]
                new = builder.emit(aten.cat.default, result.type, parts) if parts[1:] else parts[0]
            else:
                calls = zip(
                    rows, at_experts(node.operands[1], routing), (way.ends for way in ways[routing]), strict=True
                )
                terms = [builder.emit(grouped.grouped_outer, result.type, *call) for call in calls]
                new = builder.emit(aten.add.Tensor, result.type, *terms) if terms[1:] else terms[0]
            return [new]
        return None

    def after(node: Node) -> None:
        if node.op in ROUTED:
            return
        if node.values and node.values[0] in routings.staying:
            routing = routings.staying[node.values[0]]
            flags = zip(node.operands, routings.has_rows(node), strict=True)
            operands = [
                at_experts(x, routing) if flag else [builder.latest(x)] * len(ways[routing]) for x, flag in flags
            ]
            copies = [way.copy(node, routing, iter(own)) for way, *own in zip(ways[routing], *operands, strict=True)]
            there.update({(value, routing): own for value, *own in zip(node.values, *copies, strict=True)})

    graph = builder.rewrite(replace, after).pruned()
    return program.with_graph(graph, builder.copied_from, conditions=distinct([*program.conditions, *graph.conditions]))


def _as_rows(value: Value, routing: Routing, length: int) -> list[int]:
    """Its shape with all rows in the first dimension. The others keep their numbers."""
    count = routing.row_dims(value.shape)
    return [length, *[1] * (count - 1), *value.shape[count:]]


def _ways(
    builder: Builder, routing: Routing, ids: Value, nbytes: int, work: Work, numbers: Iterator[int]
) -> list["_Way"]:
    """Where transfers overlap with work the rows go in two halves, so that one travels while the other is worked on."""
    (_, experts, axes), costs, length = routing, work.costs, routing.rows
    bounds = [0, length]
    if axes and costs.hardware.overlaps and (length > 1 if type(length) is int else length % 2 == 0):
        whole, latency = (costs.transfer("all_to_all", axes, n) for n in (nbytes, 0))
        bounds[1:1] = [length // 2] * (whole > _WORTH_HALVING * latency)
    ranks = ranks_along(costs.mesh, axes)
    return [_Way(builder, ids, part, experts, axes, ranks, f"r{next(numbers)}") for part in itertools.pairwise(bounds)]


class _Way:
    """For the rows in `part`. Nodes on those that have come are written out, since each layer has another symbol."""

    def __init__(
        self, builder: Builder, ids: Value, part: tuple[int, int], experts: int, axes: Axes, ranks: int, name: str
    ) -> None:
        self._builder, self._part, self._axes = builder, part, axes
        ids = self._own(ids)
        self._order, self._inverse, self._has_one, counts = builder.inline(
            grouped.sorted_by_expert, ids, ranks * experts
        )
        self._length, self.out = ids.shape[0], cache(self._out)
        if not axes:
            self.ends = builder.inline(grouped.ends_of, counts)
            return
        counts = builder.reshape(counts, (ranks, experts))
        coming = builder.emit(CollectiveOp("all_to_all", axes), counts.type, counts)
        even_share = max(planned(self._length), 2)
        self._length = Size.of(Symbol(name, even_share, even_share))  # type: ignore[assignment]
        order, ends = counts.type.reshaped([self._length]), TensorType((experts,), torch.int32, ids.device)
        types = [order, order, ends, TensorType((2, ranks), torch.int64, torch.device("cpu"))]
        builder.graph.nodes.append(arranging := Node(grouped.arrange, (counts, coming), {}, types, builder.source))
        self._order_there, self._inverse_there, self.ends, self._table = arranging.values

    def _out(self, rows: Value) -> Value:
        rows = self._picked(self._own(rows), self._order)
        if self._axes:
            rows = self._picked(self._sent(rows, "out", self._length), self._order_there)
        return rows

    def product(self, rows: Value, weights: Value) -> Value:
        result = rows.type.reshaped([self._length, weights.shape[2]])
        return self._builder.emit(grouped.grouped_mm, result, rows, weights, self.ends)

    def back(self, rows: Value) -> Value:
        if self._axes:
            rows = self._sent(self._picked(rows, self._inverse_there), "back", self._order.shape[0])
        unsorted: Value = self._builder.inline(grouped.unsorted, rows, self._inverse, self._has_one)
        return unsorted

    def copy(self, node: Node, routing: Routing, operands: Iterator[Value]) -> list[Value]:
        """A node that works on each row, for the rows at the experts."""
        args, kwargs = node.arguments(lambda _: next(operands))
        types = [x.type.reshaped(_as_rows(x, routing, self._length)) if x else None for x in node.results]
        if only_reshapes(node) and types[0]:
            return [self._builder.reshape(args[0], types[0].shape)]
        if node.op is aten.expand.default and types[0]:
            args = args[0], list(types[0].shape)
        return list(filter(None, self._builder.add(node.op, args, kwargs, types)))

    def _own(self, rows: Value) -> Value:
        start, stop = self._part
        if stop - start == rows.shape[0]:
            return rows
        return self._builder.emit(
            aten.slice.Tensor, rows.type.reshaped([stop - start, *rows.shape[1:]]), rows, 0, start, stop, 1
        )

    def _picked(self, rows: Value, order: Value) -> Value:
        return self._builder.emit(aten.index_select.default, rows.type, rows, 0, order)

    def _sent(self, rows: Value, way: str, length: int) -> Value:
        transfer = CollectiveOp("all_to_all", self._axes, counted=way)  # type: ignore[arg-type]
        return self._builder.emit(transfer, rows.type.reshaped([length, *rows.shape[1:]]), rows, self._table)

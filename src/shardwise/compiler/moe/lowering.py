"""Lowering routed products to grouped ones: sorting rows by expert, and sending them to their experts' ranks and back.

The number of rows that come to a rank is an unbacked size, which is found only as the program runs. So no row is
dropped, and no memory is held for the worst case.
"""

import itertools
from collections.abc import Iterator
from typing import Literal

import torch

from shardwise.compiler.moe import ops as grouped
from shardwise.compiler.moe.ops import ROUTED
from shardwise.compiler.moe.rules import Routing, Routings
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.program import CollectiveOp, Program
from shardwise.ir.builder import Builder, before_reshapes, only_reshapes
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.layout.conditions import distinct
from shardwise.ir.layout.mesh import ranks_along
from shardwise.ir.layout.sizes import Size, Symbol, planned
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten

_WORTH_HALVING = 8  # An all-to-all is cut in two if it takes more than this many times its latency.


def share_expert_ids(graph: Graph) -> Graph:
    """Give routed products whose ids are computed alike one value for them. This changes the nodes in place.

    Inside a loop's body, where the ids are inputs, it could otherwise not be seen that they are equal.
    """
    products = [node for node in graph.nodes if node.op in ROUTED]
    if not products:
        return graph
    routings = Routings(graph, lambda _: None)
    for node in products:
        node.operands[2] = routings.of(node).ids
        node.args = (*node.args[:2], node.operands[2], *node.args[3:])
    return graph.pruned()


def dispatch_to_experts(program: Program, work: Work) -> Program:
    """Replace each routed product with a grouped one, and add the nodes that take its rows to the experts and back."""
    if all(node.op not in ROUTED for node in program.graph.nodes):
        return program
    dispatcher = _ExpertDispatcher(program.graph, work)
    graph = dispatcher.rewrite(dispatcher.replace_product, after=dispatcher.repeat_at_experts).pruned()
    conditions = distinct([*program.conditions, *graph.conditions])
    return program.with_graph(graph, dispatcher.copied_from, conditions=conditions)


class _ExpertDispatcher(Rewriter):
    """Makes each value that can stay with the experts twice: there, and in the rows' own order on their own rank.

    Every reader takes the form that it needs, and pruning then drops the other, with any exchange that only it needed.
    """

    def __init__(self, graph: Graph, work: Work) -> None:
        super().__init__(graph)
        self._work = work
        self._routings = Routings(graph, work.factors_of)
        self._numbers = itertools.count()  # For the names of unbacked sizes.
        self._exchanges: dict[Routing, list[_Exchange]] = {}
        self._at_experts: dict[tuple[Value, Routing], list[Value]] = {}  # An old value's rows, for each exchange.

    def replace_product(self, node: Node) -> list[Value] | None:
        if node.op not in ROUTED:
            return None
        routing = self._routings.of(node)
        if routing not in self._exchanges:
            self._exchanges[routing] = self._new_exchanges(routing, node.operands[0].nbytes)
        exchanges = self._exchanges[routing]
        (result,) = node.values
        rows = self._rows_at_experts(node.operands[0], routing)

        if node.op is grouped.routed_mm:
            weights = self.latest(node.operands[1])
            products = [exchange.product(part, weights) for exchange, part in zip(exchanges, rows, strict=True)]
            self._at_experts[result, routing] = products
            parts = [exchange.combine(part) for exchange, part in zip(exchanges, products, strict=True)]
            return parts if len(parts) == 1 else [self.emit(aten.cat.default, result.type, parts)]

        other_rows = self._rows_at_experts(node.operands[1], routing)
        terms = [
            self.emit(grouped.grouped_outer, result.type, a, b, exchange.ends)
            for a, b, exchange in zip(rows, other_rows, exchanges, strict=True)
        ]
        return terms if len(terms) == 1 else [self.emit(aten.add.Tensor, result.type, *terms)]

    def repeat_at_experts(self, node: Node) -> None:
        """If the node is light work on rows that stay with their experts, add a second copy that runs there."""
        if node.op in ROUTED or not node.values or node.values[0] not in self._routings.staying:
            return
        routing = self._routings.staying[node.values[0]]
        exchanges = self._exchanges[routing]
        operands = [
            self._rows_at_experts(operand, routing) if has_rows else [self.latest(operand)] * len(exchanges)
            for operand, has_rows in zip(node.operands, self._routings.has_rows(node), strict=True)
        ]
        copies = [exchange.copy(node, routing, iter(own)) for exchange, *own in zip(exchanges, *operands, strict=True)]
        for value, *parts in zip(node.values, *copies, strict=True):
            self._at_experts[value, routing] = parts

    def _rows_at_experts(self, value: Value, routing: Routing) -> list[Value]:
        """Return the rows of an old value that each exchange brings to this rank's experts. Send them if need be."""
        if (value, routing) not in self._at_experts:
            rows = self.reshape(before_reshapes(self.latest(value)), _as_rows(value, routing, routing.rows))
            self._at_experts[value, routing] = [exchange.dispatch(rows) for exchange in self._exchanges[routing]]
        return self._at_experts[value, routing]

    def _new_exchanges(self, routing: Routing, nbytes: int) -> list["_Exchange"]:
        """Make one exchange for all rows, or one for each half, so that one travels while the other is worked on."""
        costs, length = self._work.costs, routing.rows
        bounds = [0, length]
        can_be_halved = length > 1 if type(length) is int else length % 2 == 0
        if routing.axes and costs.hardware.overlaps and can_be_halved:
            latency = costs.transfer("all_to_all", routing.axes, 0)
            if costs.transfer("all_to_all", routing.axes, nbytes) > _WORTH_HALVING * latency:
                bounds = [0, length // 2, length]
        routing = routing._replace(ids=self.latest(routing.ids))
        ranks = ranks_along(costs.mesh, routing.axes)
        return [_Exchange(self, routing, part, ranks, f"r{next(self._numbers)}") for part in itertools.pairwise(bounds)]


def _as_rows(value: Value, routing: Routing, length: int) -> list[int]:
    """The value's shape with `length` rows, all in the first dimension. The other dimensions keep their indices."""
    count = routing.row_dims(value.shape)
    return [length, *[1] * (count - 1), *value.shape[count:]]


class _Exchange:
    """Adds the nodes that take the rows in the range `part` to their experts, sorted, and their results back.

    If no other rank has experts, that is only a local sort. Otherwise the number of rows that come is an unbacked size
    called `name`. Nodes on those rows are emitted and not inlined, since a trace could not be reused: each layer has
    another such size.
    """

    def __init__(self, builder: Builder, routing: Routing, part: tuple[int, int], ranks: int, name: str) -> None:
        self._builder = builder
        self._part = part
        self._axes = routing.axes
        self._dispatched: dict[Value, Value] = {}
        ids = self._slice(routing.ids)
        self._order, self._inverse, self._has_expert, counts = builder.inline(
            grouped.sorted_by_expert, ids, ranks * routing.experts
        )
        self._length = ids.shape[0]  # The number of rows at this rank's experts.
        if not self._axes:
            self.ends = builder.inline(grouped.ends_of, counts)
            return

        counts = builder.reshape(counts, (ranks, routing.experts))
        coming = builder.emit(CollectiveOp("all_to_all", self._axes), counts.type, counts)
        even_share = max(planned(self._length), 2)  # The plan assumes that as many rows come as go.
        self._length = Size.of(Symbol(name, even_share, even_share))  # type: ignore[assignment]
        order = counts.type.reshaped([self._length])
        ends = TensorType((routing.experts,), torch.int32, ids.device)
        table = TensorType((2, ranks), torch.int64, torch.device("cpu"))
        arrange = Node(grouped.arrange, (counts, coming), {}, [order, order, ends, table], builder.source)
        builder.graph.nodes.append(arrange)
        self._order_there, self._inverse_there, self.ends, self._table = arrange.values

    def dispatch(self, rows: Value) -> Value:
        """Take rows to their experts. They arrive rank by rank, and so are sorted once more there."""
        if rows not in self._dispatched:
            moved = self._reorder(self._slice(rows), self._order)
            if self._axes:
                moved = self._reorder(self._all_to_all(moved, "out", self._length), self._order_there)
            self._dispatched[rows] = moved
        return self._dispatched[rows]

    def product(self, rows: Value, weights: Value) -> Value:
        """Multiply dispatched rows by their experts' weights."""
        result = rows.type.reshaped([self._length, weights.shape[2]])
        return self._builder.emit(grouped.grouped_mm, result, rows, weights, self.ends)

    def combine(self, rows: Value) -> Value:
        """Reverse `dispatch`. A row that has no expert becomes zeros."""
        if self._axes:
            rows = self._all_to_all(self._reorder(rows, self._inverse_there), "back", self._order.shape[0])
        unsorted: Value = self._builder.inline(grouped.unsorted, rows, self._inverse, self._has_expert)
        return unsorted

    def copy(self, node: Node, routing: Routing, operands: Iterator[Value]) -> list[Value]:
        """Copy a node that works on each row by itself, for `operands` that are dispatched rows."""
        args, kwargs = node.arguments(lambda _: next(operands))
        types = [x.type.reshaped(_as_rows(x, routing, self._length)) if x else None for x in node.results]
        if only_reshapes(node) and types[0]:
            return [self._builder.reshape(args[0], types[0].shape)]
        if node.op is aten.expand.default and types[0]:
            args = args[0], list(types[0].shape)
        return list(filter(None, self._builder.add(node.op, args, kwargs, types)))

    def _slice(self, rows: Value) -> Value:
        start, stop = self._part
        if stop - start == rows.shape[0]:
            return rows
        result = rows.type.reshaped([stop - start, *rows.shape[1:]])
        return self._builder.emit(aten.slice.Tensor, result, rows, 0, start, stop, 1)

    def _reorder(self, rows: Value, order: Value) -> Value:
        return self._builder.emit(aten.index_select.default, rows.type, rows, 0, order)

    def _all_to_all(self, rows: Value, direction: Literal["out", "back"], length: int) -> Value:
        collective = CollectiveOp("all_to_all", self._axes, counted=direction)
        return self._builder.emit(collective, rows.type.reshaped([length, *rows.shape[1:]]), rows, self._table)

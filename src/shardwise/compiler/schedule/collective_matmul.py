"""Cutting a product and its own sum or gather into pieces, so that one piece travels while another is worked on.

The cut is in the last dimension of what travels. Then each piece takes its own part of the weight, which is read once.
"""

from typing import NamedTuple

import torch

from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.program import CollectiveOp, Program
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten

_COUNTS = (2, 4)
_WIDTH_UNIT = 8  # So that pieces stay aligned.


class _Cut(NamedTuple):
    count: int  # type: ignore[assignment]
    is_gather: bool


def pipelined(program: Program, waited_for: set[CollectiveOp], work: Work, least_gain: float) -> Program | None:
    """Of an unscheduled program, for the transfers that it waits for. None unless it may gain that many seconds."""
    graph, users = program.graph, program.graph.users()
    cuts: dict[Node, _Cut] = {}
    gained = 0.0
    for node in graph.nodes:
        if isinstance(node.op, CollectiveOp) and node.op in waited_for and (products := _products_of(node, users)):
            gain, count = max((_gain(node, products, count, work), count) for count in _COUNTS)
            if gain > 0 and cuts.keys().isdisjoint(products):
                cuts |= dict.fromkeys([node, *products], _Cut(count, node.op.kind == "all_gather"))
                gained += gain
    if gained <= least_gain:
        return None
    cutter = _Cutter(graph)
    graph = cutter.rewrite(lambda node: [cutter.in_pieces(node, cuts[node])] if node in cuts else None)
    return program.with_graph(graph.pruned(), cutter.copied_from)


def _keeps_columns(node: Node) -> bool:
    if node.op is aten.permute.default:
        return list(node.args[1][-1:]) == [node.values[0].ndim - 1]
    return node.op is aten.reshape.default and node.values[0].shape[-1:] == node.operands[0].shape[-1:]


def _products_of(transfer: Node, users: dict[Value, list[Node]]) -> list[Node]:
    """The one whose result it alone takes and sums, or those that multiply what it gathers."""
    value = transfer.operands[0]
    if not value.ndim or type(value.shape[-1]) is not int or value.shape[-1:] != transfer.values[0].shape[-1:]:
        return []
    if transfer.op.kind in ("all_reduce", "reduce_scatter"):
        while len(users[value]) == 1 and value.node is not None and _keeps_columns(value.node):
            value = value.node.operands[0]
        return [value.node] if len(users[value]) == 1 and value.node and value.node.op is aten.mm.default else []
    found, views = [], [*transfer.values] if transfer.op.kind == "all_gather" else []
    for view in views:
        views += [user.values[0] for user in users.get(view, ()) if _keeps_columns(user)]
        found += [user for user in users.get(view, ()) if user.op is aten.mm.default and user.args[0] is view]
    return list(dict.fromkeys(found))


def _gain(transfer: Node, products: list[Node], count: int, work: Work) -> float:
    if transfer.operands[0].shape[-1] % (count * _WIDTH_UNIT):
        return 0
    costs, (kind, axes, *_) = work.costs, transfer.op
    hidden = min(work.seconds(transfer), sum(map(work.seconds, products))) * (1 - 1 / count)
    again = [product.values[0] if kind == "all_gather" else product.operands[0] for product in products]
    each = costs.transfer(kind, axes, 0) + sum(costs.compute(1, [value.nbytes]) for value in again)
    return hidden - (count - 1) * each - costs.memory_pass(transfer.values[0].nbytes)


class _Cutter(Rewriter):
    """Each whole value is made too, from its pieces. What nothing reads is pruned afterwards."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._pieces: dict[Value, list[Value]] = {}

    def in_pieces(self, node: Node, cut: _Cut) -> Value:
        (result,), given, count = node.values, node.operands[0], cut.count
        narrow = _narrowed(result, count)
        if isinstance(node.op, CollectiveOp):
            pieces = self._slices(given, given.ndim - 1, count) if cut.is_gather else self._pieces_of(given, count)
            whole = self._joined(result, [self.emit(node.op._replace(is_piece=True), narrow, x) for x in pieces])
        elif cut.is_gather:
            pairs = zip(self._pieces_of(given, count), self._slices(node.operands[1], 0, count), strict=True)
            whole, *terms = [self.emit(node.op, result.type, *pair) for pair in pairs]
            for term in terms:
                whole = self.emit(aten.add.Tensor, result.type, whole, term)
        else:
            weights = self._slices(node.operands[1], 1, count)
            whole = self._joined(result, [self.emit(node.op, narrow, self.latest(given), x) for x in weights])
        return whole

    def _joined(self, result: Value, pieces: list[Value]) -> Value:
        self._pieces[result] = pieces
        return self.emit(aten.cat.default, result.type, pieces, result.ndim - 1)

    def _pieces_of(self, value: Value, count: int) -> list[Value]:
        """Of a view of something that was made in pieces."""
        if value in self._pieces:
            return self._pieces[value]
        view, type = value.node, _narrowed(value, count)
        assert view is not None
        argument = view.args[1] if view.op is aten.permute.default else list(type.shape)
        return [self.emit(view.op, type, x, argument) for x in self._pieces_of(view.operands[0], count)]

    def _slices(self, value: Value, dim: int, count: int) -> list[Value]:
        type, whole = _narrowed(value, count, dim), self.latest(value)
        ends = [(place * type.shape[dim], (place + 1) * type.shape[dim]) for place in range(count)]
        return [self.emit(aten.slice.Tensor, type, whole, dim, *each, 1) for each in ends]


def _narrowed(value: Value, count: int, dim: int = -1) -> TensorType:
    return value.type.reshaped(n // count if at == dim % value.ndim else n for at, n in enumerate(value.shape))

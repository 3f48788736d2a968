"""Overlapping a matrix product with the collective that it depends on or feeds, by cutting both into pieces.

In tensor parallelism, a product's result is summed over ranks or its operand is gathered, and often no other work can
hide that. In pieces, one piece travels while the next is multiplied. The cut is in the last dimension of the tensor
that travels. Then each piece needs its own part of the weight, so the weight is still read only once.
"""

from typing import NamedTuple

import torch

from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.program import CollectiveOp, Program
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten

_COUNTS = (2, 4)  # The numbers of pieces to try.
_WIDTH_UNIT = 8  # A piece's width is a multiple of this, so that it stays aligned.


class _CutProduct(NamedTuple):
    """How a collective and its products are cut."""

    count: int  # type: ignore[assignment]
    is_gather: bool


def cut_collective_matmuls(
    program: Program, waited_for: set[CollectiveOp], work: Work, least_gain: float
) -> Program | None:
    """Cut those of the collectives in `waited_for` that gain by it, with their products. `program` is unscheduled.

    Returns None unless the predicted gain is more than `least_gain` seconds in all.
    """
    graph = program.graph
    users = graph.users()
    cuts: dict[Node, _CutProduct] = {}
    gained = 0.0
    for node in graph.nodes:
        if not isinstance(node.op, CollectiveOp) or node.op not in waited_for:
            continue
        products = _products_around(node, users)
        if not products:
            continue
        gain, count = max((_gain(node, products, count, work), count) for count in _COUNTS)
        if gain > 0 and cuts.keys().isdisjoint(products):
            cuts |= dict.fromkeys([node, *products], _CutProduct(count, is_gather=node.op.kind == "all_gather"))
            gained += gain
    if gained <= least_gain:
        return None
    cutter = _Cutter(graph)
    graph = cutter.rewrite(lambda node: [cutter.in_pieces(node, cuts[node])] if node in cuts else None)
    return program.with_graph(graph.pruned(), cutter.copied_from)


def _keeps_columns(node: Node) -> bool:
    """Whether the node is a permute or a reshape that leaves the last dimension alone."""
    if node.op is aten.permute.default:
        return list(node.args[1][-1:]) == [node.values[0].ndim - 1]
    return node.op is aten.reshape.default and node.values[0].shape[-1:] == node.operands[0].shape[-1:]


def _products_around(collective: Node, users: dict[Value, list[Node]]) -> list[Node]:
    """For a reduction, the product whose result only it reads. For a gather, the products that read its result."""
    value = collective.operands[0]
    if not value.ndim or type(value.shape[-1]) is not int or value.shape[-1:] != collective.values[0].shape[-1:]:
        return []
    if collective.op.kind in ("all_reduce", "reduce_scatter"):
        while len(users[value]) == 1 and value.node is not None and _keeps_columns(value.node):
            value = value.node.operands[0]
        return [value.node] if len(users[value]) == 1 and value.node and value.node.op is aten.mm.default else []
    if collective.op.kind != "all_gather":
        return []
    products = []
    views = collective.values
    for view in views:  # The list grows as views of views are found.
        for user in users.get(view, ()):
            if _keeps_columns(user):
                views.append(user.values[0])
            elif user.op is aten.mm.default and user.args[0] is view:
                products.append(user)
    return list(dict.fromkeys(products))


def _gain(collective: Node, products: list[Node], count: int, work: Work) -> float:
    """The seconds that cutting into `count` pieces would save: what it hides, less what the pieces cost."""
    if collective.operands[0].shape[-1] % (count * _WIDTH_UNIT):
        return 0
    costs = work.costs
    kind, axes = collective.op.kind, collective.op.axes
    hidden = min(work.seconds(collective), sum(map(work.seconds, products))) * (1 - 1 / count)
    # Each further piece pays the collective's latency, and one more pass over the matrix that is not cut.
    uncut = [product.values[0] if kind == "all_gather" else product.operands[0] for product in products]
    per_piece = costs.transfer(kind, axes, 0) + sum(costs.compute(1, [value.nbytes]) for value in uncut)
    return hidden - (count - 1) * per_piece - costs.memory_pass(collective.values[0].nbytes)


class _Cutter(Rewriter):
    """Replaces nodes with their pieces. It joins each result again, and pruning drops the joins that nothing reads."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._pieces: dict[Value, list[Value]] = {}

    def in_pieces(self, node: Node, cut: _CutProduct) -> Value:
        """Add a collective or a product in pieces, and return its whole result."""
        (result,) = node.values
        given, count = node.operands[0], cut.count
        narrow = _piece_type(result, count)
        if isinstance(node.op, CollectiveOp):
            pieces = self._slices(given, given.ndim - 1, count) if cut.is_gather else self._pieces_of(given, count)
            whole = self._join(result, [self.emit(node.op._replace(is_piece=True), narrow, x) for x in pieces])
        elif cut.is_gather:  # The inner dimension is cut, so the pieces' products add up.
            pairs = zip(self._pieces_of(given, count), self._slices(node.operands[1], 0, count), strict=True)
            whole, *terms = [self.emit(node.op, result.type, *pair) for pair in pairs]
            for term in terms:
                whole = self.emit(aten.add.Tensor, result.type, whole, term)
        else:
            weights = self._slices(node.operands[1], 1, count)
            whole = self._join(result, [self.emit(node.op, narrow, self.latest(given), x) for x in weights])
        return whole

    def _join(self, result: Value, pieces: list[Value]) -> Value:
        self._pieces[result] = pieces
        return self.emit(aten.cat.default, result.type, pieces, result.ndim - 1)

    def _pieces_of(self, value: Value, count: int) -> list[Value]:
        """The pieces of a value that was made in pieces, or of a view of one."""
        if value in self._pieces:
            return self._pieces[value]
        view, type = value.node, _piece_type(value, count)
        assert view is not None
        argument = view.args[1] if view.op is aten.permute.default else list(type.shape)
        return [self.emit(view.op, type, x, argument) for x in self._pieces_of(view.operands[0], count)]

    def _slices(self, value: Value, dim: int, count: int) -> list[Value]:
        """Cut a whole value into equal slices along `dim`."""
        type, whole = _piece_type(value, count, dim), self.latest(value)
        width = type.shape[dim]
        return [self.emit(aten.slice.Tensor, type, whole, dim, n * width, (n + 1) * width, 1) for n in range(count)]


def _piece_type(value: Value, count: int, dim: int = -1) -> TensorType:
    shape = list(value.shape)
    shape[dim] //= count
    return value.type.reshaped(shape)

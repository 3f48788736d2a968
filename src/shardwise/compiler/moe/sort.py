"""Taking the sort out of a layer of experts.

Such a layer sorts its rows by expert, multiplies each run by that expert's weight, and sorts them back. No rank could
do its part of that sort alone. But work on each row does not care for their order. So each sorted value gets a twin
in the first order, the products take each row's expert in place of the runs, and nothing needs the sort any more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.compiler.moe.ops import routed_mm, routed_outer
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.pointwise import require
from shardwise.compiler.rules.rule import named_arguments
from shardwise.ir.builder import is_zeros, unshaped
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.sizes import quotient
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten

_FALLBACK, _FALLBACKS_BACKWARD = (f"transformers.grouped_mm_fallback{end}.default" for end in ("", "_backward"))
_PRODUCTS = ("aten._grouped_mm.default", _FALLBACK, _FALLBACKS_BACKWARD)
_SORTS = aten.sort.default, aten.sort.stable
_READS = aten.index.Tensor, aten.index_select.default, aten.gather.default
_ADDS = aten.index_add.default, aten.scatter_add.default
_WRITES = *_ADDS, aten.index_put.default, aten.index_copy.default, aten.scatter.src
_COUNTS = aten.histc, aten.sum, aten.scatter_add, aten.index_add, aten.index_put, aten.bincount
_MOST_COUNTING = 50  # Values on the way from the ids to their runs' ends.
_DIVISIONS = aten.floor_divide, aten.div


class _Order(NamedTuple):
    sort: Node
    is_inverse: bool = False

    @property
    def inverse(self) -> "_Order":
        return _Order(self.sort, not self.is_inverse)


class _Twin(NamedTuple):
    """The sorted value is `value`, taken along `dim` in this order."""

    order: _Order
    dim: int
    value: Value


def without_sorting(graph: Graph, factors_of: Callable[[Node], Factors]) -> Graph:
    if all(str(node.op) not in _PRODUCTS for node in graph.nodes):
        return graph
    rewriter = Rewriter(graph, merge_views=True)
    return rewriter.rewrite(after=_Unsorting(rewriter, factors_of).add).pruned()


def row_index(node: Node) -> Value | None:
    """The one index of a read or a write along the first dimension."""
    if isinstance(node.args[1], (list, tuple)):
        return node.args[1][0] if len(node.args[1]) == 1 else None
    return node.args[2] if node.args[1] in (0, -node.args[0].ndim) and node.kwargs.get("alpha", 1) == 1 else None


def is_adding(write: Node) -> bool:
    return write.op in _ADDS or bool(named_arguments(write).get("accumulate"))


class _Unsorting:
    def __init__(self, builder: Rewriter, factors_of: Callable[[Node], Factors]) -> None:
        self._builder, self._factors_of = builder, factors_of
        self._twins: dict[Value, _Twin] = {}
        self._verified: set[Value] = set()

    def add(self, node: Node) -> None:
        if node.op in _SORTS:
            self._sort(node)
        elif (
            node.op is aten.permute.default
            and (outer := self._builder.latest(node.args[0]).node)
            and outer.op is routed_outer
        ):
            if list(node.args[1]) == [0, 2, 1]:  # The gradient of a transposed weight would be a copy.
                a, b, *rest = outer.args
                self._builder.copies[node.values[0]] = self._builder.emit(
                    routed_outer, node.values[0].type, b, a, *rest
                )
        elif not any(operand in self._twins for operand in node.operands):
            return
        elif str(node.op) in _PRODUCTS:
            self._product(node)
        elif not ((node.op in _READS and self._read(node)) or (node.op in _WRITES and self._write(node))):
            self._row_by_row(node)

    def _sort(self, node: Node) -> None:
        (ids,), (values, order) = node.operands, node.values
        if ids.ndim != 1 or ids.dtype.is_floating_point or named_arguments(node)["descending"]:
            return
        places = self._builder.emit(aten.arange.default, order.type, ids.shape[0], dtype=order.dtype, device=ids.device)
        if (twin := self._twins.get(ids)) is not None and _repeats(twin.value) == 1:
            self._twins[order] = _Twin(twin.order.inverse, 0, places)
        else:
            self._twins |= {
                values: _Twin(_Order(node), 0, self._builder.latest(ids)),
                order: _Twin(_Order(node), 0, places),
            }

    def _spread(self, node: Node, rows: Value) -> tuple[_Order, int] | None:
        """If its index names each row of its first operand so many times in turn, in some order, as `rows` has them."""
        index, tensor = row_index(node), node.args[0]
        twin = self._twins.get(index) if index else None
        if not index or twin is None or twin.dim or (count := _repeats(twin.value)) is None:
            return None
        fits = tensor.shape[0] * count == index.shape[0] and rows.shape == (index.shape[0], *tensor.shape[1:])
        return (twin.order, count) if fits and rows.dtype == tensor.dtype else None

    def _read(self, node: Node) -> bool:
        (result,), tensor, builder = node.values, node.args[0], self._builder
        if (found := self._spread(node, result)) is None:
            return False
        (order, count), twin = found, self._twins.get(tensor)
        if twin is not None and count == 1 and twin[:2] == (order.inverse, 0):
            self._builder.copies[result] = twin.value
        else:
            length, *rest = tensor.shape
            spread = builder.expand(
                builder.reshape(self._builder.latest(tensor), (length, 1, *rest)), (length, count, *rest)
            )
            self._twins[result] = _Twin(order, 0, builder.reshape(spread, result.shape))
        return True

    def _write(self, node: Node) -> bool:
        (result,), base, rows, builder = node.values, node.args[0], node.operands[-1], self._builder
        if (found := self._spread(node, rows)) is None or (found[1] > 1 and not is_adding(node)):
            return False
        (order, count), twin = found, self._twins.get(rows)
        if twin is not None and twin[:2] == (order, 0):
            total = twin.value
            if count > 1:
                total = builder.summed(builder.reshape(total, (base.shape[0], count, *base.shape[1:])), [1])
            self._builder.copies[result] = (
                builder.added(self._builder.latest(base), total) if is_adding(node) else total
            )
        elif count == 1 and (not is_adding(node) or is_zeros(base)):
            self._twins[result] = _Twin(order.inverse, 0, self._builder.latest(rows))
        return True

    def _row_by_row(self, node: Node) -> None:
        factors = self._factors_of(node)
        place, first = next((place, self._twins[x]) for place, x in enumerate(node.operands) if x in self._twins)
        factor = factors.operands[place][first.dim][0]
        looked_up = [factors.letters.get(letter) for letter in factors.rule.lookup]
        if factor not in factors.splittable or factor in looked_up:
            return
        if any(outside != 1 or inside != 1 for *_, outside, inside in factors.occurrences[factor]):
            return
        dims, operands = {place: dim for place, dim, *_ in factors.occurrences[factor]}, []
        for place, operand in enumerate(node.operands):
            twin = self._twins.get(operand)
            if place in dims and twin is not None and twin[:2] == (first.order, dims[place]):
                operands.append(twin.value)
            elif place not in dims or (operand.node and operand.node.op is aten.full.default):
                operands.append(self._builder.latest(operand))
            else:
                return
        given = iter(operands)
        results = filter(None, self._builder.copy(node, *node.arguments(lambda _: next(given))))
        for place, (old, new) in enumerate(zip(node.values, results, strict=True), len(operands)):
            if place in dims:
                self._twins[old] = _Twin(first.order, dims[place], new)
            else:
                self._builder.copies[old] = new

    def _product(self, node: Node) -> None:
        builder, operands = self._builder, node.operands
        if len(operands) != 3 + (str(node.op) == _FALLBACKS_BACKWARD) or node.values[0].dtype != operands[0].dtype:
            return
        a, b, ends, *grad = operands
        rows = {a: 0, **dict.fromkeys(grad, 0)} if b.ndim == 3 else {a: 1, b: 0}
        order = self._twins[a].order if a in self._twins and a.ndim == 2 else None
        if not order or any(self._twins.get(x, ())[:2] != (order, dim) for x, dim in rows.items()):
            return
        if order.is_inverse or not self._are_the_ends(ends, order.sort):
            return
        ids, twins = self._builder.latest(order.sort.operands[0]), [self._twins[x].value for x in rows]
        if b.ndim == 2 or grad:
            first = twins[0] if grad else builder.permute(twins[0], [1, 0])
            self._builder.copies[node.values[-1]] = builder.emit(
                routed_outer, node.values[-1].type, first, twins[1], ids, ends.shape[0], []
            )
        if b.ndim == 3:
            weights = builder.permute(self._builder.latest(b), [0, 2, 1]) if grad else self._builder.latest(b)
            self._twins[node.values[0]] = _Twin(
                order, 0, builder.emit(routed_mm, node.values[0].type, twins[-1], weights, ids, [])
            )

    def _are_the_ends(self, ends: Value, sort: Node) -> bool:
        """Of the runs of equal ids. What only looks so is checked at each call."""
        last, experts = _uncast(ends).node, ends.shape[0]
        counting = _uncast(last.operands[0]).node if last and last.op is aten.cumsum.default else None
        if counting and counting.op is aten.histc.default and experts > 1:
            is_of_ids = _uncast(counting.operands[0]) in (_uncast(sort.operands[0]), sort.values[0])
            if is_of_ids and tuple(named_arguments(counting).values())[1:] == (experts, 0, experts - 1):
                return True
        if not (
            counting.op.overloadpacket in _COUNTS if counting else last and last.op.overloadpacket is aten.searchsorted
        ):
            return False
        if not _depends_only_on(ends, {*sort.values, unshaped(sort.operands[0])}):
            return False
        if ends not in self._verified:
            self._verified.add(ends)
            self._builder.inline(_require_ends, self._builder.latest(ends), self._builder.latest(sort.operands[0]))
        return True


def _require_ends(ends: Tensor, ids: Tensor) -> None:
    experts = torch.arange(ends.shape[0], device=ids.device)
    message = "the offsets of a grouped product are not where the runs of its sorted ids end"
    require((ids[:, None] <= experts).sum(0) == ends, RuntimeError, message)


def _depends_only_on(value: Value, sources: set[Value]) -> bool:
    found = [value]
    for each in found:
        if each not in sources:
            if each.node is None or len(found) > _MOST_COUNTING:
                return False
            found += [operand for operand in each.node.operands if operand not in found]
    return True


def _uncast(value: Value) -> Value:
    while value.node is not None and value.node.op is aten._to_copy.default and value.dtype.itemsize >= 4:
        value = value.node.operands[0]
    return value


def _repeats(index: Value) -> int | None:
    """The k for which each of its rows holds that row's number over k, rounded down."""
    node = index.node
    if node is None or not index.ndim or index.dtype not in (torch.int32, torch.int64):
        return None
    given: dict[str, Any] = named_arguments(node)
    if node.op.overloadpacket is aten.arange:
        return 1 if (given.get("start", 0), given.get("step", 1)) == (0, 1) else None
    if len(node.operands) != 1 or (count := _repeats(source := node.operands[0])) is None:
        return None
    if node.op is aten.clamp.default:
        return (
            count if (given["min"] or 0) <= 0 and (given["max"] or 0) + 1 == quotient(index.shape[0], count) else None
        )
    if node.op.overloadpacket in _DIVISIONS and node.args[0] is source:
        factor = node.args[1]
    elif node.op in (aten.reshape.default, aten._to_copy.default):
        factor = quotient(index.shape[0], source.shape[0])
    else:
        factor = node.op is aten.expand.default and (index.ndim, index.shape[0]) == (source.ndim, source.shape[0]) and 1
    return count * factor if type(factor) is int and factor > 0 else None

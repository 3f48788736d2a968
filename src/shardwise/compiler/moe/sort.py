"""Rewriting layers of experts that sort their rows, so that they use routed products and can be sharded.

Such a layer sorts its rows by expert, multiplies each run of rows by that expert's weight, and sorts them back. No rank
could do its part of that sort alone. But work on each row by itself does not depend on the order of the rows. So each
sorted value gets a twin: the same rows in their original order. The grouped products become routed products of twins,
and where the layer undoes its sort, the twin is used instead. Then nothing needs the sort, and pruning drops it.

The original nodes are all copied too. So wherever a pattern is not recognised, the graph is still right.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.compiler.moe.ops import routed_mm, routed_outer
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.pointwise import require
from shardwise.compiler.rules.rule import named_arguments
from shardwise.ir.builder import before_reshapes, is_zeros
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.sizes import quotient
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten

# By name, since the last two exist only once transformers is imported.
_FALLBACK_BACKWARD = "transformers.grouped_mm_fallback_backward.default"
_GROUPED_PRODUCTS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default", _FALLBACK_BACKWARD)
_SORTS = aten.sort.default, aten.sort.stable
_READS = aten.index.Tensor, aten.index_select.default, aten.gather.default
_ADDS = aten.index_add.default, aten.scatter_add.default
_WRITES = *_ADDS, aten.index_put.default, aten.index_copy.default, aten.scatter.src
_COUNTS = aten.histc, aten.sum, aten.scatter_add, aten.index_add, aten.index_put, aten.bincount
_MOST_COUNTING = 50  # How many values we follow on the way from the ids to the ends of their runs.
_DIVISIONS = aten.floor_divide, aten.div


class _Permutation(NamedTuple):
    """The order that a sort gives, or its inverse."""

    sort: Node
    is_inverse: bool = False

    @property
    def inverse(self) -> "_Permutation":
        return _Permutation(self.sort, not self.is_inverse)


class _Twin(NamedTuple):
    """Says that an old value equals the new graph's `value`, taken along `dim` in this order."""

    order: _Permutation
    dim: int
    value: Value


def rewrite_sorted_experts(graph: Graph, factors_of: Callable[[Node], Factors]) -> Graph:
    """Replace grouped products of sorted rows with routed products of the unsorted rows."""
    if all(str(node.op) not in _GROUPED_PRODUCTS for node in graph.nodes):
        return graph
    rewriter = _SortRewriter(graph, factors_of)
    return rewriter.rewrite(after=rewriter.visit).pruned()


def row_index(node: Node) -> Value | None:
    """If an indexed read or write has just one index, and that is along the first dimension, return it."""
    if isinstance(node.args[1], (list, tuple)):
        return node.args[1][0] if len(node.args[1]) == 1 else None
    return node.args[2] if node.args[1] in (0, -node.args[0].ndim) and node.kwargs.get("alpha", 1) == 1 else None


def is_adding(write: Node) -> bool:
    """Whether an indexed write adds to the elements that are there."""
    return write.op in _ADDS or bool(named_arguments(write).get("accumulate"))


class _SortRewriter(Rewriter):
    def __init__(self, graph: Graph, factors_of: Callable[[Node], Factors]) -> None:
        super().__init__(graph, merge_views=True)
        self._factors_of = factors_of
        self._twins: dict[Value, _Twin] = {}
        self._checked_ends: set[Value] = set()

    def visit(self, node: Node) -> None:
        """After a node is copied: make twins of its results, or substitutes for them that need no sort."""
        if node.op in _SORTS:
            self._visit_sort(node)
            return
        if node.op is aten.permute.default:
            outer = self.latest(node.args[0]).node
            if outer is not None and outer.op is routed_outer:
                self._transpose_gradient(node, outer)
                return
        if not any(operand in self._twins for operand in node.operands):
            return
        if str(node.op) in _GROUPED_PRODUCTS:
            self._visit_product(node)
            return
        if node.op in _READS and self._visit_read(node):
            return
        if node.op in _WRITES and self._visit_write(node):
            return
        self._visit_row_by_row(node)

    def _twin_in(self, value: Value, order: _Permutation, dim: int) -> Value | None:
        """The value's twin, if it has one for this order along this dimension."""
        twin = self._twins.get(value)
        return twin.value if twin is not None and (twin.order, twin.dim) == (order, dim) else None

    def _transpose_gradient(self, permute: Node, outer: Node) -> None:
        """Compute the gradient of a transposed weight directly, since transposing it would take a copy."""
        if list(permute.args[1]) == [0, 2, 1]:
            (result,) = permute.values
            a, b, *rest = outer.args
            self.substitute(result, self.emit(routed_outer, result.type, b, a, *rest))

    def _visit_sort(self, node: Node) -> None:
        (ids,) = node.operands
        sorted_ids, order = node.values
        if ids.ndim != 1 or ids.dtype.is_floating_point or named_arguments(node)["descending"]:
            return
        positions = self.emit(aten.arange.default, order.type, ids.shape[0], dtype=order.dtype, device=ids.device)
        twin = self._twins.get(ids)
        if twin is not None and _repeats(twin.value) == 1:  # Sorting a permutation gives its inverse.
            self._twins[order] = _Twin(twin.order.inverse, 0, positions)
        else:
            self._twins[sorted_ids] = _Twin(_Permutation(node), 0, self.latest(ids))
            self._twins[order] = _Twin(_Permutation(node), 0, positions)

    def _permuted_repeats(self, node: Node, rows: Value) -> tuple[_Permutation, int] | None:
        """Recognise a read or write of `rows` whose index is `order // k`, as with top-k routing. Return both.

        Such an index names each row of the indexed tensor k times.
        """
        tensor, index = node.args[0], row_index(node)
        if index is None or index not in self._twins or self._twins[index].dim != 0:
            return None
        twin = self._twins[index]
        count = _repeats(twin.value)
        if count is None:
            return None
        fits = tensor.shape[0] * count == index.shape[0] and rows.shape == (index.shape[0], *tensor.shape[1:])
        return (twin.order, count) if fits and rows.dtype == tensor.dtype else None

    def _visit_read(self, node: Node) -> bool:
        """Handle a read that sorts rows or sorts them back. Return False if it is no such read."""
        (result,) = node.values
        tensor = node.args[0]
        found = self._permuted_repeats(node, result)
        if found is None:
            return False
        order, count = found
        unsorted = self._twin_in(tensor, order.inverse, 0)
        if unsorted is not None and count == 1:  # The two permutations cancel.
            self.substitute(result, unsorted)
        else:
            length, *rest = tensor.shape
            repeated = self.expand(self.reshape(self.latest(tensor), (length, 1, *rest)), (length, count, *rest))
            self._twins[result] = _Twin(order, 0, self.reshape(repeated, result.shape))
        return True

    def _visit_write(self, node: Node) -> bool:
        """Handle a write that scatters rows by a sort's order. Return False if it is no such write."""
        (result,) = node.values
        base, rows = node.args[0], node.operands[-1]
        found = self._permuted_repeats(node, rows)
        if found is None:
            return False
        order, count = found
        if count > 1 and not is_adding(node):
            return False
        total = self._twin_in(rows, order, 0)
        if total is not None:  # Each row goes back to where it came from.
            if count > 1:
                total = self.summed(self.reshape(total, (base.shape[0], count, *base.shape[1:])), [1])
            self.substitute(result, self.added(self.latest(base), total) if is_adding(node) else total)
        elif count == 1 and (not is_adding(node) or is_zeros(base)):
            self._twins[result] = _Twin(order.inverse, 0, self.latest(rows))
        return True

    def _visit_row_by_row(self, node: Node) -> None:
        """Repeat a node on its operands' twins, if its sharding rule shows that it treats the sorted rows alike."""
        factors = self._factors_of(node)
        index, first = next((index, self._twins[x]) for index, x in enumerate(node.operands) if x in self._twins)
        factor = factors.operands[index][first.dim][0]
        looked_up = [factors.letters.get(letter) for letter in factors.rule.lookup]
        if factor not in factors.splittable or factor in looked_up:
            return
        if any(outside != 1 or inside != 1 for *_, outside, inside in factors.occurrences[factor]):
            return
        # The dimension that holds the rows, for those of the operands and then the results that have one.
        row_dims = {index: dim for index, dim, *_ in factors.occurrences[factor]}

        operands = []
        for index, operand in enumerate(node.operands):
            twin = self._twin_in(operand, first.order, row_dims[index]) if index in row_dims else None
            if twin is not None:
                operands.append(twin)
            elif index not in row_dims or (operand.node and operand.node.op is aten.full.default):
                operands.append(self.latest(operand))  # It is the same in any order.
            else:
                return
        remaining = iter(operands)
        results = filter(None, self.copy(node, *node.arguments(lambda _: next(remaining))))
        for index, (old, new) in enumerate(zip(node.values, results, strict=True), len(operands)):
            if index in row_dims:
                self._twins[old] = _Twin(first.order, row_dims[index], new)
            else:  # It is reduced over the rows.
                self.substitute(old, new)

    def _visit_product(self, node: Node) -> None:
        """Make a routed product from a grouped one, which has one of three forms.

        It multiplies rows `a` by 3-D weights `b`. Or it gives the weights' gradient from the matrices `a` (transposed)
        and `b`. Or it is transformers' backward, which also takes the result's gradient and gives both operands'.
        """
        is_backward = str(node.op) == _FALLBACK_BACKWARD
        if len(node.operands) != (4 if is_backward else 3) or node.values[0].dtype != node.operands[0].dtype:
            return
        a, b, ends, *gradient = node.operands
        if a not in self._twins or a.ndim != 2:
            return
        order = self._twins[a].order
        row_dims = {a: 0, **dict.fromkeys(gradient, 0)} if b.ndim == 3 else {a: 1, b: 0}
        if any(self._twin_in(value, order, dim) is None for value, dim in row_dims.items()):
            return
        if order.is_inverse or not self._are_ends_of_runs(ends, order.sort):
            return

        ids = self.latest(order.sort.operands[0])
        twins = [self._twins[value].value for value in row_dims]
        if b.ndim == 2 or is_backward:
            rows = twins[0] if is_backward else self.permute(twins[0], [1, 0])
            result = node.values[-1]
            self.substitute(result, self.emit(routed_outer, result.type, rows, twins[1], ids, ends.shape[0], []))
        if b.ndim == 3:
            weights = self.permute(self.latest(b), [0, 2, 1]) if is_backward else self.latest(b)
            result = node.values[0]
            self._twins[result] = _Twin(order, 0, self.emit(routed_mm, result.type, twins[-1], weights, ids, []))

    def _are_ends_of_runs(self, ends: Value, sort: Node) -> bool:
        """Whether a product's offsets are where the runs of equal sorted ids end.

        That is certain for `histc(ids).cumsum()`. Other offsets that are counted from the ids alone are accepted with a
        run-time check.
        """
        ids, experts = sort.operands[0], ends.shape[0]
        last = _before_casts(ends).node
        if last is None:
            return False
        counting = _before_casts(last.operands[0]).node if last.op is aten.cumsum.default else None
        if counting is not None and counting.op is aten.histc.default and experts > 1:
            is_of_ids = _before_casts(counting.operands[0]) in (_before_casts(ids), sort.values[0])
            if is_of_ids and tuple(named_arguments(counting).values())[1:] == (experts, 0, experts - 1):
                return True

        if counting is not None:
            looks_right = counting.op.overloadpacket in _COUNTS
        else:
            looks_right = last.op.overloadpacket is aten.searchsorted
        if not looks_right or not _depends_only_on(ends, {*sort.values, before_reshapes(ids)}):
            return False
        if ends not in self._checked_ends:
            self._checked_ends.add(ends)
            self.inline(_require_ends, self.latest(ends), self.latest(ids))
        return True


def _require_ends(ends: Tensor, ids: Tensor) -> None:
    experts = torch.arange(ends.shape[0], device=ids.device)
    message = "the offsets of a grouped product are not where the runs of its sorted ids end"
    require((ids[:, None] <= experts).sum(0) == ends, RuntimeError, message)


def _depends_only_on(value: Value, sources: set[Value]) -> bool:
    """Whether a few nodes compute the value from `sources`, with no other input or constant of the graph."""
    found = [value]
    for each in found:
        if each not in sources:
            if each.node is None or len(found) > _MOST_COUNTING:
                return False
            found += [operand for operand in each.node.operands if operand not in found]
    return True


def _before_casts(value: Value) -> Value:
    """Follow casts backwards, as long as they are to types of at least 32 bits."""
    while value.node is not None and value.node.op is aten._to_copy.default and value.dtype.itemsize >= 4:
        value = value.node.operands[0]
    return value


def _repeats(index: Value) -> int | None:
    """If row i of an integer tensor is known to hold `i // k` throughout, return k."""
    node = index.node
    if node is None or not index.ndim or index.dtype not in (torch.int32, torch.int64):
        return None
    given: dict[str, Any] = named_arguments(node)
    if node.op.overloadpacket is aten.arange:
        return 1 if (given.get("start", 0), given.get("step", 1)) == (0, 1) else None
    if len(node.operands) != 1:
        return None
    (source,) = node.operands
    count = _repeats(source)
    if count is None:
        return None

    if node.op is aten.clamp.default:
        changes_nothing = (given["min"] or 0) <= 0 and (given["max"] or 0) + 1 == quotient(index.shape[0], count)
        return count if changes_nothing else None
    if node.op is aten.expand.default:
        return count if (index.ndim, index.shape[0]) == (source.ndim, source.shape[0]) else None
    if node.op.overloadpacket in _DIVISIONS and node.args[0] is source:
        factor = node.args[1]
    elif node.op in (aten.reshape.default, aten._to_copy.default):
        factor = quotient(index.shape[0], source.shape[0])
    else:
        return None
    return count * factor if type(factor) is int and factor > 0 else None

"""Sharding rules for the routed products of a mixture of experts, and an analysis of which rows must travel.

The experts can be split like any other factor. Each rank then sees all rows, serves those that belong to its own
experts, and the ranks' results add up. But the experts can also be split along mesh axes that split the rows too, which
is expert parallelism. Then each row is sent to its expert's rank by an all-to-all, and its result is sent back.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch.tracing import OpOverload
from shardwise.compiler.moe.ops import ROUTED, grouped_mm, grouped_outer, routed_mm, routed_outer
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.rule import WHOLE, Rule, rule
from shardwise.compiler.rules.shard import Shard
from shardwise.ir.builder import only_reshapes
from shardwise.ir.graph import Graph, Node, Value, freeze
from shardwise.ir.layout.layout import Layout, Shape, Split, even_split
from shardwise.ir.layout.mesh import Axes, Mesh

ROWS, EXPERTS = "N", "E"  # The factors' letters in the rules' equations.
_LOOKED_UP = ROWS + EXPERTS


@rule(routed_mm)
def _routed_mm(rows: Value, weights: Value, ids: Value, axes: list[int]) -> Rule:
    def local(shard: Shard, rows: Tensor, weights: Tensor, ids: Tensor, axes: list[int]) -> Any:
        return routed_mm(rows, weights, *_local_ids(shard, ids, axes))

    terms = f"Nk,{WHOLE if axes else EXPERTS}km,N->Nm"
    return Rule(terms, flops=2 * rows.numel() * weights.shape[2], local=local, fill=None, lookup=_LOOKED_UP)


@rule(routed_outer)
def _routed_outer(a: Value, b: Value, ids: Value, experts: int, axes: list[int]) -> Rule:
    def local(shard: Shard, a: Tensor, b: Tensor, ids: Tensor, experts: int, axes: list[int]) -> Any:
        ids, axes = _local_ids(shard, ids, axes)
        return routed_outer(a, b, ids, shard.shape[0], axes)

    terms = f"Nk,Nm,N->{WHOLE if axes else EXPERTS}km"
    return Rule(terms, flops=2 * a.numel() * b.shape[1], local=local, fill=None, lookup=_LOOKED_UP)


@rule(grouped_mm, grouped_outer)
def _grouped(a: Value, b: Value, ends: Value) -> Rule:
    """These appear only after lowering. The rule splits nothing, and is there for its FLOPs."""
    return Rule(f"__,{WHOLE * b.ndim},_->{WHOLE * (5 - b.ndim)}", flops=2 * a.numel() * b.shape[-1])


def _local_ids(shard: Shard, ids: Tensor, axes: list[int]) -> tuple[Tensor, list[int]]:
    """Return `ids` and `axes` for a rank's routed product. Padding and other ranks' rows get the id -1."""
    is_served = shard.is_real(ROWS) if shard.is_split(ROWS) else None
    if shard.is_split(EXPERTS):
        is_known = (ids >= 0) & (ids < shard.whole_size(EXPERTS))
        is_served = is_known if is_served is None else is_served & is_known
        if set(shard.axes(EXPERTS)) <= set(shard.axes(ROWS)):
            axes = list(shard.axes(EXPERTS))
        else:
            ids, is_own = shard.locate(EXPERTS, ids)
            is_served = is_served & is_own
    if is_served is not None:
        ids = torch.where(is_served, ids, -1)
    return ids, axes


def expert_parallel_strategies(factors: Factors, strategy: Layout, mesh: Mesh) -> Iterator[Layout]:
    """Yield the expert-parallel forms of a strategy: it, with the experts split along some axes that split the rows."""
    rows, experts = factors.letters.get(ROWS), factors.letters.get(EXPERTS)
    if factors.rule.lookup != _LOOKED_UP or experts is None or any(split.dim == experts for split in strategy.splits):
        return
    row_axes = sorted(axis for split in strategy.splits if split.dim == rows for axis in split.axes)
    for count in range(1, len(row_axes) + 1):
        for axes in itertools.combinations(row_axes, count):
            yield strategy.with_split(even_split(experts, factors.sizes[experts], axes, mesh))


def expert_parallel_split(factors: Factors, strategy: Layout) -> Split | None:
    """If the strategy is expert-parallel, return its split of the experts."""
    if factors.rule.lookup != _LOOKED_UP:
        return None
    split = next((split for split in strategy.splits if split.dim == factors.letters.get(EXPERTS)), None)
    return split if split and set(split.axes) & set(strategy.without(split).used_axes) else None


class Routing(NamedTuple):
    """Where a routed product's rows go. Products with the same routing can share one exchange of their rows."""

    ids: Value
    experts: int  # How many this rank has.
    axes: Axes  # The mesh axes along which the rows are sent.

    @property
    def rows(self) -> int:
        return self.ids.shape[0]

    def row_dims(self, shape: Shape) -> int:
        """How many of a shape's first dimensions together make up the rows, or 0 if none do."""
        return next((count for count in range(1, len(shape) + 1) if math.prod(shape[:count]) == self.rows), 0)


class Routings:
    """Finds the values whose rows can stay on their experts' ranks, and lists them in `staying`.

    Those are the results of routed products, and what light work on each row makes of them, such as an activation. So
    the rows of an expert's MLP go out once and come back once.
    """

    def __init__(self, graph: Graph, factors_of: Callable[[Node], Factors | None]) -> None:
        self.staying: dict[Value, Routing] = {}
        self._factors_of = factors_of
        self._canonical: dict[Value, Value] = {}  # For a value that may be ids, the first that is computed alike.
        by_call: dict[object, Node] = {}
        for node in graph.nodes:
            if node.values and not any(value.dtype.is_floating_point for value in node.values):
                key = node.op, freeze((node.args, node.kwargs)), tuple(self._canonical.get(x, x) for x in node.operands)
                self._canonical.update(zip(node.values, by_call.setdefault(key, node).values, strict=True))
            if node.op is routed_mm:
                self.staying[node.values[0]] = self.of(node)
            elif (routing := self._routing_kept_by(node)) is not None:
                self.staying.update(dict.fromkeys(node.values, routing))

    def of(self, product: Node) -> Routing:
        """The routing of a routed product."""
        ids = product.operands[2]
        experts = product.args[3] if product.op is routed_outer else product.operands[1].shape[0]
        return Routing(self._canonical.get(ids, ids), experts, tuple(product.args[-1]))

    def _routing_kept_by(self, node: Node) -> Routing | None:
        """If the node is light work on each row of values that stay, so that its results can too: their routing."""
        routings = {self.staying[operand] for operand in node.operands if operand in self.staying}
        if len(routings) != 1 or not isinstance(node.op, OpOverload) or node.op in ROUTED or not node.values:
            return None
        (routing,) = routings
        shape = node.values[0].shape
        row_dims = routing.row_dims(shape)
        if not row_dims:
            return None
        if only_reshapes(node):
            return routing
        factors = self._factors_of(node)
        if factors is None or factors.rule.flops:
            return None

        # Each operand that has rows must be at the experts too, or be just one number for each row, to send along.
        with_rows = self.has_rows(node)
        for value, has_rows in zip(node.operands, with_rows, strict=True):
            is_cheap = has_rows and value.numel() == routing.rows
            if has_rows != (value in self.staying) and not is_cheap:
                return None

        # The rows must be the same whole dimensions of those operands and of all results.
        tensors = [index for index, has_rows in enumerate([*with_rows, *[True] * len(node.values)]) if has_rows]
        for dim in range(row_dims):
            if shape[dim] == 1:
                continue
            factor = factors.results[0][dim][0]
            if factor not in factors.splittable or factors.occurrences[factor] != [(at, dim, 1, 1) for at in tensors]:
                return None
        return routing

    def has_rows(self, node: Node) -> list[bool]:
        """For each operand of a node whose results may stay, whether it has a dimension of rows."""
        if only_reshapes(node) or (factors := self._factors_of(node)) is None:
            return [True]
        routing = next(self.staying[operand] for operand in node.operands if operand in self.staying)
        shape = node.values[0].shape
        rows = {factor for dim in factors.results[0][: routing.row_dims(shape)] for factor in dim}
        return [any(rows.intersection(dim) for dim in term) for term in factors.operands]


class ExpertTraffic(NamedTuple):
    """What the search needs in order to price the all-to-alls of expert parallelism."""

    # For each `routed_mm`, which of its tensors would travel: 0 for its rows, and 3 for its result.
    sent: dict[Node, tuple[int, ...]]
    # For each routed product, the first with the same routing. `sent` holds only if both send along the same axes.
    firsts: dict[Node, Node]


def find_expert_traffic(graph: Graph, factors_of: Callable[[Node], Factors]) -> ExpertTraffic:
    """Find which tensors of the graph's routed products would travel under expert parallelism."""
    products = [node for node in graph.nodes if node.op in ROUTED]
    if not products:
        return ExpertTraffic({}, {})
    routings = Routings(graph, factors_of)
    staying = routings.staying
    used_at_experts = {operand for node in products for operand in node.operands if operand in staying}
    for node in reversed(graph.nodes):
        if node.op is not routed_mm and not used_at_experts.isdisjoint(node.values):
            used_at_experts.update(operand for operand in node.operands if operand in staying)

    journeys = ExpertTraffic({}, {})
    first_with: dict[Routing, Node] = {}
    for node in products:
        journeys.firsts[node] = first_with.setdefault(routings.of(node), node)
        if node.op is routed_mm:
            sent = []
            if node.operands[0] not in staying:
                sent.append(0)
            if node.values[0] not in used_at_experts:
                sent.append(3)
            journeys.sent[node] = tuple(sent)
    return journeys

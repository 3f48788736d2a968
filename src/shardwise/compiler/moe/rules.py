"""Products of rows with their own experts' weights.

The experts can be split like any factor: each rank then serves those rows that are its experts', and the results add
up. But they can also be split along axes that split the rows too. Then the rows are sent to their experts and back.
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

ROWS, EXPERTS = "N", "E"
_LOOKED_UP = ROWS + EXPERTS


@rule(routed_mm)
def _routed_mm(rows: Value, weights: Value, ids: Value, axes: list[int]) -> Rule:
    def local(shard: Shard, rows: Tensor, weights: Tensor, ids: Tensor, axes: list[int]) -> Any:
        return routed_mm(rows, weights, *_own_ids(shard, ids, axes))

    terms = f"Nk,{WHOLE if axes else EXPERTS}km,N->Nm"
    return Rule(terms, flops=2 * rows.numel() * weights.shape[2], local=local, fill=None, lookup=_LOOKED_UP)


@rule(routed_outer)
def _routed_outer(a: Value, b: Value, ids: Value, experts: int, axes: list[int]) -> Rule:
    def local(shard: Shard, a: Tensor, b: Tensor, ids: Tensor, experts: int, axes: list[int]) -> Any:
        ids, axes = _own_ids(shard, ids, axes)
        return routed_outer(a, b, ids, shard.shape[0], axes)

    terms = f"Nk,Nm,N->{WHOLE if axes else EXPERTS}km"
    return Rule(terms, flops=2 * a.numel() * b.shape[1], local=local, fill=None, lookup=_LOOKED_UP)


@rule(grouped_mm, grouped_outer)
def _grouped(a: Value, b: Value, ends: Value) -> Rule:
    return Rule(f"__,{WHOLE * b.ndim},_->{WHOLE * (5 - b.ndim)}", flops=2 * a.numel() * b.shape[-1])


def _own_ids(shard: Shard, ids: Tensor, axes: list[int]) -> tuple[Tensor, list[int]]:
    """Padding goes to no expert."""
    here = shard.is_real(ROWS) if shard.is_split(ROWS) else None
    if shard.is_split(EXPERTS):
        is_known = (ids >= 0) & (ids < shard.whole_size(EXPERTS))
        here = is_known if here is None else here & is_known
        if set(shard.axes(EXPERTS)) <= set(shard.axes(ROWS)):
            axes = list(shard.axes(EXPERTS))
        else:
            ids, is_own = shard.locate(EXPERTS, ids)
            here = here & is_own
    return ids if here is None else torch.where(here, ids, -1), axes


def sending(factors: Factors, strategy: Layout, mesh: Mesh) -> Iterator[Layout]:
    """The strategies that add to this one a split of the experts, along some of the axes that split the rows."""
    rows, experts = factors.letters.get(ROWS), factors.letters.get(EXPERTS)
    if factors.rule.lookup == _LOOKED_UP and experts is not None and all(x.dim != experts for x in strategy.splits):
        axes = sorted(axis for split in strategy.splits if split.dim == rows for axis in split.axes)
        for some in (some for count in range(len(axes)) for some in itertools.combinations(axes, count + 1)):
            yield strategy.with_split(even_split(experts, factors.sizes[experts], some, mesh))


def sent_along(factors: Factors, strategy: Layout) -> Split | None:
    """The split of the experts, if `sending` has added it."""
    if factors.rule.lookup != _LOOKED_UP:
        return None
    split = next((split for split in strategy.splits if split.dim == factors.letters.get(EXPERTS)), None)
    return split if split and set(split.axes) & set(strategy.without(split).used_axes) else None


class Routing(NamedTuple):
    ids: Value
    experts: int  # On this rank.
    axes: Axes

    @property
    def rows(self) -> int:
        return self.ids.shape[0]

    def row_dims(self, shape: Shape) -> int:
        """How many of the first dimensions make up the rows, or else 0."""
        return next((count for count in range(1, len(shape) + 1) if math.prod(shape[:count]) == self.rows), 0)


class Routings:
    """Which rows can stay with their experts: products' results, and what light work on each row makes of them."""

    def __init__(self, graph: Graph, factors_of: Callable[[Node], Factors | None]) -> None:
        self.staying: dict[Value, Routing] = {}
        self._factors_of = factors_of
        self._firsts: dict[Value, Value] = {}
        by_call: dict[object, Node] = {}
        for node in graph.nodes:
            if node.values and not any(value.dtype.is_floating_point for value in node.values):  # Equal ids are one.
                key = node.op, freeze((node.args, node.kwargs)), tuple(self._firsts.get(x, x) for x in node.operands)
                self._firsts.update(zip(node.values, by_call.setdefault(key, node).values, strict=True))
            if node.op is routed_mm:
                self.staying[node.values[0]] = self.of(node)
            elif (routing := self._shared_by_rows(node)) is not None:
                self.staying.update(dict.fromkeys(node.values, routing))

    def of(self, product: Node) -> Routing:
        ids = product.operands[2]
        experts = product.args[3] if product.op is routed_outer else product.operands[1].shape[0]
        return Routing(self._firsts.get(ids, ids), experts, tuple(product.args[-1]))

    def _shared_by_rows(self, node: Node) -> Routing | None:
        routings = {self.staying[x] for x in node.operands if x in self.staying}
        if len(routings) != 1 or not isinstance(node.op, OpOverload) or node.op in ROUTED or not node.values:
            return None
        (routing,), shape = routings, node.values[0].shape
        if not (count := routing.row_dims(shape)) or only_reshapes(node):
            return routing if count else None
        if (factors := self._factors_of(node)) is None or factors.rule.flops:
            return None
        with_rows = self.has_rows(node)
        for value, has in zip(node.operands, with_rows, strict=True):
            is_cheap = has and value.numel() == routing.rows  # One number for each row can be sent along.
            if has != (value in self.staying) and not is_cheap:
                return None
        places = [place for place, has in enumerate([*with_rows, *[True] * len(node.values)]) if has]
        for dim in (dim for dim in range(count) if shape[dim] != 1):
            factor = factors.results[0][dim][0]
            if factor not in factors.splittable or factors.occurrences[factor] != [(at, dim, 1, 1) for at in places]:
                return None
        return routing

    def has_rows(self, node: Node) -> list[bool]:
        """For each operand of a node whose results may stay."""
        if only_reshapes(node) or (factors := self._factors_of(node)) is None:
            return [True]
        routing, shape = next(self.staying[x] for x in node.operands if x in self.staying), node.values[0].shape
        rows = {factor for dim in factors.results[0][: routing.row_dims(shape)] for factor in dim}
        return [any(rows.intersection(dim) for dim in term) for term in factors.operands]


class Journeys(NamedTuple):
    """What the search needs to price the rows' travels."""

    sent: dict[Node, tuple[int, ...]]  # For a product, which of its operands and results travel, counting each once.
    firsts: dict[Node, Node]  # The first product with its routing. That count holds if both send along the same axes.


def journeys_in(graph: Graph, factors_of: Callable[[Node], Factors]) -> Journeys:
    products = [node for node in graph.nodes if node.op in ROUTED]
    if not products:
        return Journeys({}, {})
    routings = Routings(graph, factors_of)
    staying, firsts = routings.staying, dict[Routing, Node]()
    used_there = {x for node in products for x in node.operands if x in staying}
    for node in reversed(graph.nodes):
        if node.op is not routed_mm and not used_there.isdisjoint(node.values):
            used_there.update(x for x in node.operands if x in staying)
    sent = {
        node: (0,) * (node.operands[0] not in staying) + (3,) * (node.values[0] not in used_there)
        for node in products
        if node.op is routed_mm
    }
    return Journeys(sent, {node: firsts.setdefault(routings.of(node), node) for node in products})

"""One way to cut a rank's work into pieces: a dimension of one tensor, followed through the graph by the rules."""

import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from shardwise._torch.tracing import OpOverload
from shardwise.compiler.rules.factors import Factors, SizesMustAgree, call_key, rule_of
from shardwise.compiler.rules.rule import WHOLE, Rule, letters
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.program import CollectiveOp
from shardwise.errors import PlanError
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.layout import Layout, Split
from shardwise.ir.layout.sizes import elements, piece

FactorsOf = Callable[[Node], Factors | None]


class Cut(NamedTuple):
    """A dimension or a factor, seen as (outer, units, unit). All cuts of one `Cutting` have the same units."""

    dim: int
    outer: int
    unit: int


def local_factor_finder() -> FactorsOf:
    """As `factor_finder`, for a lowered graph. None stands for a node that no loop may hold."""
    by_node: dict[Node, Factors | None] = {}
    by_call: dict[object, Factors | None] = {}

    def find(node: Node) -> Factors | None:
        if node not in by_node:
            key = (str(node.op), node.operands[0].type) if isinstance(node.op, CollectiveOp) else call_key(node)
            key = key, tuple(node.result_types)
            if key not in by_call:
                by_call[key] = _factors(node)
            by_node[node] = by_call[key]
        return by_node[node]

    return find


def _factors(node: Node) -> Factors | None:
    if isinstance(node.op, CollectiveOp):
        return None if node.op.counted else Factors(node, _transfer_rule(node.op.kind, node.operands[0].ndim))
    if not isinstance(node.op, OpOverload) or node.op in (ops.patch, ops.fold, arrive) or not node.values:
        return None
    try:
        return Factors(node, rule) if (rule := rule_of(node)) else None
    except (PlanError, SizesMustAgree):  # Rules' own local code is not normalised.
        return None


def _transfer_rule(kind: str, ndim: int) -> Rule:
    term = letters(ndim)
    by_rank = WHOLE + term[1:]
    sides = {"all_gather": (term, WHOLE + term), "reduce_scatter": (by_rank, term[1:]), "all_to_all": (by_rank,) * 2}
    return Rule("->".join(sides.get(kind, (term, term))), fill=None)


class Cutting:
    """`seeds` are values of one shape. Where two ways meet, the one through larger tensors wins."""

    def __init__(self, graph: Graph, factors_of: FactorsOf, seeds: Iterable[Value], dim: int) -> None:
        self.factors_of = factors_of
        self.of_node: dict[Node, Cut] = {}
        self.same: set[Value] = set()  # Results that every pass gives alike, such as an attention kernel's seeds.
        self._cuts: dict[Node, list[Cut | None]] = {}
        users, order = graph.users(), itertools.count()
        waiting = [(0, next(order), value, Cut(dim, 1, 1)) for value in seeds]
        self.units, reached = waiting[0][2].shape[dim], set[Value]()
        while waiting:
            *_, value, cut = heapq.heappop(waiting)
            if value in reached:
                continue
            reached.add(value)
            for node in [*filter(None, [value.node]), *users.get(value, ())]:
                if node not in self.of_node and self._assign(node, value, cut):
                    for other, its in zip(node.operands + node.values, self._cuts[node], strict=True):
                        if its is not None and other not in reached:
                            heapq.heappush(waiting, (-elements(other.shape), next(order), other, its))

    def made(self, value: Value) -> Cut | None:
        """How its node gives it. None if that is not cut, or gives a term of it in each pass."""
        node = value.node
        return self._cuts[node][len(node.operands) + node.values.index(value)] if node in self._cuts else None

    def needs(self, node: Node) -> list[tuple[Value, Cut | None]]:
        return list(zip(node.operands, self._cuts.get(node) or itertools.repeat(None), strict=False))

    def is_passed(self, value: Value, cut: Cut | None) -> bool:
        """Whether a reader that needs this cut can take each piece as it is made."""
        return value in self.same if cut is None else self.made(value) == cut

    def split(self, cut: Cut, count: int) -> Split:
        return Split(cut.dim, cut.outer, cut.unit * piece(self.units, count), (0,))

    def layout(self, cut: Cut | None, count: int) -> Layout:
        return Layout(() if cut is None else (self.split(cut, count),))

    def _assign(self, node: Node, value: Value, cut: Cut) -> bool:
        if (factors := self.factors_of(node)) is None:
            return False
        term = factors.terms[(node.operands + node.values).index(value)]
        if (found := factors.factor_of(term[cut.dim], cut.outer, cut.unit)) is None:
            return False
        factor, blocks, unit = found
        cuts: list[Cut | None] = [None] * len(factors.terms)
        for place, dim, outside, inside in factors.occurrences[factor]:
            cuts[place] = Cut(dim, outside * blocks, unit * inside)
        totals = [value for value, reduced in zip(node.values, factors.reduced, strict=True) if factor in reduced]
        if factors.sizes[factor] != blocks * self.units * unit or not all(map(_can_be_folded, totals)):
            return False
        self.of_node[node], self._cuts[node] = Cut(*found), cuts
        self.same.update(value for value in node.values if self.made(value) is None and value not in totals)
        return True


def _can_be_folded(value: Value) -> bool:
    return value.dtype not in (torch.uint16, torch.uint32, torch.uint64, torch.complex32)

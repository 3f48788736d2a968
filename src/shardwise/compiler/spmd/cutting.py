"""Cutting a rank's work into pieces, so that a loop can do it one piece at a time.

A `Cutting` starts from one dimension of a tensor in a lowered graph, and follows it through the sharding rules to every
node that can work on pieces of it. `memory/regions.py` then decides which of those nodes go into loops.
"""

import heapq
import itertools
from collections.abc import Callable, Sequence

import torch

from shardwise._torch.tracing import OpOverload
from shardwise.compiler.rules.factors import Factors, SizesMustAgree, call_key, rule_of
from shardwise.compiler.rules.propagation import DimCut, to_factor, to_tensors
from shardwise.compiler.rules.rule import WHOLE, Rule, letters
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.program import CollectiveOp
from shardwise.errors import PlanError
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.layout import Layout, Split
from shardwise.ir.layout.sizes import elements, piece

FactorsOf = Callable[[Node], Factors | None]


def local_factor_finder() -> FactorsOf:
    """Return a cached function that gives the `Factors` of a lowered graph's node, or None if no loop may hold it."""
    by_node: dict[Node, Factors | None] = {}
    by_call: dict[object, Factors | None] = {}

    def find(node: Node) -> Factors | None:
        if node not in by_node:
            call = (str(node.op), node.operands[0].type) if isinstance(node.op, CollectiveOp) else call_key(node)
            key = call, tuple(node.result_types)
            if key not in by_call:
                by_call[key] = _factors(node)
            by_node[node] = by_call[key]
        return by_node[node]

    return find


def _factors(node: Node) -> Factors | None:
    if isinstance(node.op, CollectiveOp):
        return None if node.op.counted else Factors(node, _collective_rule(node.op.kind, node.operands[0].ndim))
    if not isinstance(node.op, OpOverload) or node.op in (ops.patch, ops.fold, arrive) or not node.values:
        return None
    try:
        rule = rule_of(node)
        return None if rule is None else Factors(node, rule)
    except (PlanError, SizesMustAgree):  # Nodes from a rule's `local` function are not normalised, so may not fit.
        return None


def _collective_rule(kind: str, ndim: int) -> Rule:
    """Return a collective's rule. Any dimension can be cut, except a first one that has an entry for each rank."""
    term = letters(ndim)
    by_rank = WHOLE + term[1:]
    equations = {
        "all_gather": f"{term}->{WHOLE}{term}",
        "reduce_scatter": f"{by_rank}->{term[1:]}",
        "all_to_all": f"{by_rank}->{by_rank}",
    }
    return Rule(equations.get(kind, f"{term}->{term}"), fill=None)


class Cutting:
    """One consistent way to cut a graph's nodes, found by propagating a cut of dimension `dim` of the `seeds`.

    The seeds are values of one shape. Every cut that is found has the same number of `units`. Where two cuts reach one
    node, the one that came through larger tensors wins.
    """

    def __init__(self, graph: Graph, factors_of: FactorsOf, seeds: Sequence[Value], dim: int) -> None:
        self.factors_of = factors_of
        self.units = seeds[0].shape[dim]
        self.of_node: dict[Node, DimCut] = {}  # For each node that can work on pieces, the cut of its factor.
        self.invariant: set[Value] = set()  # Results that are the same in every pass, such as attention's seeds.
        self._cuts: dict[Node, list[DimCut | None]] = {}  # The cuts of such a node's operands, then of its results.

        users = graph.users()
        order = itertools.count()  # Breaks ties in the heap, which gives the largest tensor first.
        waiting = [(0, next(order), value, DimCut(dim)) for value in seeds]
        reached: set[Value] = set()
        while waiting:
            _, _, value, cut = heapq.heappop(waiting)
            if value in reached:
                continue
            reached.add(value)
            for node in [value.node, *users.get(value, ())]:
                if node is None or node in self.of_node or not self._try_to_cut(node, value, cut):
                    continue
                for other, other_cut in zip(node.operands + node.values, self._cuts[node], strict=True):
                    if other_cut is not None and other not in reached:
                        heapq.heappush(waiting, (-elements(other.shape), next(order), other, other_cut))

    def result_cut(self, value: Value) -> DimCut | None:
        """Return the cut in which a value is made, or None if each pass makes all of it or a term of it."""
        node = value.node
        if node not in self._cuts:
            return None
        return self._cuts[node][len(node.operands) + node.values.index(value)]

    def operand_cuts(self, node: Node) -> list[tuple[Value, DimCut | None]]:
        """Pair each operand with the cut in which the node reads it, or with None if the node reads it whole."""
        return list(zip(node.operands, self._cuts.get(node) or itertools.repeat(None), strict=False))

    def is_made_as(self, value: Value, cut: DimCut | None) -> bool:
        """Whether a node that reads the value in this cut can take it from its producer within the same pass."""
        return value in self.invariant if cut is None else self.result_cut(value) == cut

    def split(self, cut: DimCut, count: int) -> Split:
        """Express a cut as a split over `count` passes, which play the part of the ranks of a mesh with one axis."""
        return Split(cut.dim, cut.outer, cut.unit * piece(self.units, count), (0,))

    def layout(self, cut: DimCut | None, count: int) -> Layout:
        """Express a cut, or the lack of one, as a layout over `count` passes."""
        return Layout(() if cut is None else (self.split(cut, count),))

    def _try_to_cut(self, node: Node, value: Value, cut: DimCut) -> bool:
        """Cut the node to match the cut of one of its tensors. Return whether that is possible."""
        factors = self.factors_of(node)
        if factors is None:
            return False
        factor_cut = to_factor(factors, (node.operands + node.values).index(value), cut)
        if factor_cut is None:
            return False
        factor, outer, unit = factor_cut
        totals = [result for result, reduced in zip(node.values, factors.reduced, strict=True) if factor in reduced]
        if factors.sizes[factor] != outer * self.units * unit or not all(map(_can_be_accumulated, totals)):
            return False
        cuts = dict(to_tensors(factors, factor_cut))
        self.of_node[node] = factor_cut
        self._cuts[node] = [cuts.get(place) for place in range(len(factors.terms))]
        self.invariant.update(x for x in node.values if self.result_cut(x) is None and x not in totals)
        return True


def _can_be_accumulated(value: Value) -> bool:
    """Whether a loop can add up terms of this dtype, or take their maximum or minimum."""
    return value.dtype not in (torch.uint16, torch.uint32, torch.uint64, torch.complex32)

"""Which nodes go into which loop, for one way of cutting.

A node that needs all of another's result must wait for that loop to end, so loops come in phases. Large tensors are
not kept from one phase to a later one, but made again there, piece by piece.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import torch

from shardwise.compiler.spmd.cutting import Cutting
from shardwise.compiler.spmd.liveness import is_element_wise, is_view
from shardwise.compiler.spmd.program import CollectiveOp
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.sizes import elements

_BACKWARD = 2**20  # A module's backward is a program of its own, so its phases come after all others.
_MOST_STEPS = 8  # Between a weight and its gathered form, or a gradient and its sum.


class Region(NamedTuple):
    cut: set[Node]  # They work on pieces.
    results: list[Value]
    before: Collection[Node] = ()  # Each pass runs them as they are, on what is the same in all.
    after: Collection[Node] = ()  # Likewise, on its terms of sums.

    def nodes(self, position: dict[Node, int]) -> list[Node]:
        return sorted({*self.cut, *self.before, *self.after}, key=position.__getitem__)


class Regions:
    """With `least`, loops hold the cut tensors of that many elements; without, all that follows from heavy work."""

    def __init__(self, graph: Graph, cutting: Cutting, least: int | None, brought: Collection[Value]) -> None:
        self._graph, self._cutting, self._least = graph, cutting, least
        self._phases: dict[Node, int] = {}
        self._find_phases(brought)
        self._keep_members()
        self.regions = self._closed()

    def _is_large(self, value: Value) -> bool:
        return self._least is None or elements(value.shape) >= self._least

    def _is_core(self, node: Node) -> bool:
        cutting = self._cutting
        if self._least is None:
            follows = any(
                x.node in self._phases and cutting.is_made_as(x, cut) for x, cut in cutting.operand_cuts(node)
            )
            return follows or bool(cutting.factors_of(node).rule.flops)  # type: ignore[union-attr]
        tensors = [*cutting.operand_cuts(node), *((value, cutting.result_cut(value)) for value in node.values)]
        return any(cut is not None and self._is_large(value) for value, cut in tensors)

    def _find_phases(self, brought: Collection[Value]) -> None:
        """Each as early as can be."""
        cutting, whole_at = self._cutting, defaultdict[Value, int](int, dict.fromkeys(brought, _BACKWARD))
        self._core = set[Node]()
        for node in self._graph.nodes:
            phase = outside = max((whole_at[x] for x in node.operands), default=0)
            if node in cutting.of_node:
                early = (
                    whole_at[x] - (x.node in self._phases and cutting.is_made_as(x, c))
                    for x, c in cutting.operand_cuts(node)
                )
                phase = max(early, default=0)
                if self._is_core(node):
                    self._core.add(node)
            if node in self._core or phase < outside:
                self._phases[node], phase = phase, phase + 1
            whole_at.update(dict.fromkeys(node.values, phase))

    def _keep_members(self) -> None:
        """Of the others, only those that lie between core nodes of their own phase."""
        members = set(self._core)
        for node in reversed(self._graph.nodes):
            if node in members:
                members.update(
                    x.node for x in node.operands if x.node and self._phases.get(x.node) == self._phases[node]
                )
        self._phases = {node: phase for node, phase in self._phases.items() if node in members}

    def _closed(self) -> list[Region]:
        graph, cutting, phases = self._graph, self._cutting, self._phases
        wanted = {*graph.outputs, *graph.writes.values()}
        for node in graph.nodes:
            wanted.update(
                x for x, cut in cutting.operand_cuts(node) if node not in phases or not cutting.is_made_as(x, cut)
            )
        by_phase = defaultdict[int, list[Node]](list)
        for node, phase in phases.items():
            by_phase[phase].append(node)
        regions = []
        for phase in sorted(by_phase, reverse=True):
            results = [value for node in by_phase[phase] for value in node.values if value in wanted]
            cut, waiting = set[Node](), [value.node for value in results if value.node]
            while waiting:
                if (node := waiting.pop()) not in cut:
                    cut.add(node)
                    for operand, its in cutting.operand_cuts(node):
                        if operand.node and cutting.is_made_as(operand, its) and self._is_made(operand, phase, wanted):
                            waiting.append(operand.node)
                        else:
                            wanted.add(operand)
            if results:
                regions.append(Region(cut, results))
        return regions[::-1]

    def _is_made(self, value: Value, phase: int, wanted: set[Value]) -> bool:
        """Whether a loop of this phase makes its pieces, and does not cut them from the whole."""
        node = value.node
        assert node is not None
        if self._phases.get(node) == phase or is_view(node):
            return True
        return self._is_large(value) and not (node in self._phases and value in wanted)


def with_plain_nodes(region: Region, cutting: Cutting, users: dict[Value, list[Node]], thrifty: bool) -> Region:
    """Views of its other operands. A `thrifty` loop also gathers weights and scatters gradients in each pass."""
    before, after = set[Node](), set[Node]()
    for operand in {x for node in region.cut for x, cut in cutting.operand_cuts(node) if cut is None}:
        before.update(_making(operand, thrifty))
    results = []
    for value in region.results:
        factors = cutting.factors_of(value.node) if value.node else None
        is_sum = (
            factors and factors.rule.reduce == "sum" and not (cutting.result_cut(value) or value in cutting.invariant)
        )
        chain = _scattering(value, users, cutting) if thrifty and is_sum else []
        after.update(chain)
        results.append(chain[-1].values[0] if chain else value)
    return Region(region.cut, results, before - region.cut, after)


def _making(value: Value, thrifty: bool) -> list[Node]:
    """The nodes that lead to it from something smaller, or else only the views."""
    chain: list[Node] = []
    views, best = 0, value.nbytes
    while (node := value.node) is not None and len(node.operands) == len(node.values) == 1 and len(chain) < _MOST_STEPS:
        is_gather = isinstance(node.op, CollectiveOp) and node.op.kind == "all_gather"
        if not (is_view(node) or (thrifty and (is_gather or is_element_wise(node)))):
            break
        chain.append(node)
        value = node.operands[0]
        if value.nbytes < best or (is_view(node) and views == len(chain) - 1):
            views, best = len(chain), min(best, value.nbytes)
    return chain[:views]


def _scattering(value: Value, users: dict[Value, list[Node]], cutting: Cutting) -> list[Node]:
    """The linear nodes that take a sum to its reduce-scatter, with that, if nothing else reads it on the way."""
    chain: list[Node] = []
    while len(readers := users.get(value, [])) == 1 and len(readers[0].operands) == 1 and len(chain) < _MOST_STEPS:
        chain.append(node := readers[0])
        if isinstance(node.op, CollectiveOp):
            return chain if (node.op.kind, node.op.op) == ("reduce_scatter", "sum") else []
        factors, value = cutting.factors_of(node), node.values[0]
        is_cast = node.op is torch.ops.aten._to_copy.default and value.dtype.is_floating_point
        if not (is_cast or (factors and factors.rule.linear)):
            break
    return []

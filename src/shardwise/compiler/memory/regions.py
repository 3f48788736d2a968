"""Deciding which nodes go into which loop, for one way of cutting a graph.

A `Cutting` says which nodes could work on pieces. They cannot always share one loop: a node that needs all of another's
result, such as a sum over the pieces, must wait for that loop to end. So the nodes are sorted into numbered phases, and
each phase becomes one loop, whose nodes are a `LoopRegion`. Large tensors are not kept from one phase to a later one.
The later loop makes them again, piece by piece.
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

_FIRST_BACKWARD_PHASE = 2**20  # A module's backward is a program of its own, so its phases come after all others.
_LONGEST_CHAIN = 8  # The most nodes between a weight and its gathered form, or a gradient and its reduce-scatter.


class LoopRegion(NamedTuple):
    """The nodes of one loop's body, and the values that the loop must give to the rest of the graph."""

    cut: set[Node]  # The nodes that work on pieces.
    results: list[Value]
    before: Collection[Node] = ()  # Uncut nodes that each pass runs on operands that are the same in all passes.
    after: Collection[Node] = ()  # Uncut nodes that each pass runs on its own term of a sum.

    def nodes(self, position: dict[Node, int]) -> list[Node]:
        """Return all of the body's nodes, sorted by their positions in the graph."""
        return sorted({*self.cut, *self.before, *self.after}, key=position.__getitem__)


def find_regions(
    graph: Graph, cutting: Cutting, min_elements: int | None, output_gradients: Collection[Value]
) -> list[LoopRegion]:
    """Group the nodes that `cutting` can cut into loops, and return those in running order.

    With `min_elements`, the loops hold the nodes that read or make a cut tensor of at least that many elements. With
    None, they hold the heavy operators and all that follows from them, which amounts to micro-batching.
    `output_gradients` are the inputs with which a module's backward begins.
    """
    finder = _RegionFinder(graph, cutting, min_elements)
    finder.assign_phases(output_gradients)
    finder.drop_unneeded_nodes()
    return finder.regions()


class _RegionFinder:
    """The steps of `find_regions`. A core node is one that must be in a loop; others are there only to feed it."""

    def __init__(self, graph: Graph, cutting: Cutting, min_elements: int | None) -> None:
        self._graph = graph
        self._cutting = cutting
        self._min_elements = min_elements
        self._phases: dict[Node, int] = {}
        self._core: set[Node] = set()

    def assign_phases(self, output_gradients: Collection[Value]) -> None:
        """Give the earliest possible phase to each core node, and to each that could run sooner inside a loop."""
        cutting = self._cutting
        whole_from: dict[Value, int] = defaultdict(int)  # The first phase that can read all of a value.
        whole_from.update(dict.fromkeys(output_gradients, _FIRST_BACKWARD_PHASE))
        for node in self._graph.nodes:
            phase_if_whole = max((whole_from[operand] for operand in node.operands), default=0)
            phase = phase_if_whole
            if node in cutting.of_node:
                phase = 0
                for operand, cut in cutting.operand_cuts(node):
                    # The pieces of a value can be read in the phase that makes them, one before it is whole.
                    reads_pieces = operand.node in self._phases and cutting.is_made_as(operand, cut)
                    phase = max(phase, whole_from[operand] - 1 if reads_pieces else whole_from[operand])
                if self._is_core(node):
                    self._core.add(node)
            if node in self._core or phase < phase_if_whole:
                self._phases[node] = phase
                whole_from.update(dict.fromkeys(node.values, phase + 1))
            else:
                whole_from.update(dict.fromkeys(node.values, phase))

    def drop_unneeded_nodes(self) -> None:
        """Keep only the core nodes, and those that lead to a core node of their own phase."""
        members = set(self._core)
        for node in reversed(self._graph.nodes):
            if node in members:
                for operand in node.operands:
                    if operand.node is not None and self._phases.get(operand.node) == self._phases[node]:
                        members.add(operand.node)
        self._phases = {node: phase for node, phase in self._phases.items() if node in members}

    def regions(self) -> list[LoopRegion]:
        """Make a region of each phase. The last comes first, since what it needs whole decides the others' results."""
        graph, cutting = self._graph, self._cutting
        needed_whole = {*graph.outputs, *graph.writes.values()}
        for node in graph.nodes:
            for operand, cut in cutting.operand_cuts(node):
                if node not in self._phases or not cutting.is_made_as(operand, cut):
                    needed_whole.add(operand)
        by_phase: dict[int, list[Node]] = defaultdict(list)
        for node, phase in self._phases.items():
            by_phase[phase].append(node)
        regions = []
        for phase in sorted(by_phase, reverse=True):
            results = [value for node in by_phase[phase] for value in node.values if value in needed_whole]
            if results:
                regions.append(LoopRegion(self._body_for(results, phase, needed_whole), results))
        return regions[::-1]

    def _body_for(self, results: list[Value], phase: int, needed_whole: set[Value]) -> set[Node]:
        """Collect the nodes that make the pieces of `results`. What they read from outside joins `needed_whole`."""
        body: set[Node] = set()
        waiting = [value.node for value in results if value.node]
        while waiting:
            node = waiting.pop()
            if node in body:
                continue
            body.add(node)
            for operand, cut in self._cutting.operand_cuts(node):
                can_be_inside = self._cutting.is_made_as(operand, cut)
                if operand.node and can_be_inside and self._is_made_inside(operand, phase, needed_whole):
                    waiting.append(operand.node)
                else:
                    needed_whole.add(operand)
        return body

    def _is_made_inside(self, value: Value, phase: int, needed_whole: set[Value]) -> bool:
        """Whether this phase's loop should compute the value's pieces, instead of slicing them from the whole."""
        node = value.node
        assert node is not None
        if self._phases.get(node) == phase or is_view(node):
            return True
        return self._is_large(value) and not (node in self._phases and value in needed_whole)

    def _is_large(self, value: Value) -> bool:
        return self._min_elements is None or elements(value.shape) >= self._min_elements

    def _is_core(self, node: Node) -> bool:
        cutting = self._cutting
        operands = cutting.operand_cuts(node)
        if self._min_elements is None:
            factors = cutting.factors_of(node)
            assert factors is not None
            reads_pieces = any(x.node in self._phases and cutting.is_made_as(x, cut) for x, cut in operands)
            return reads_pieces or bool(factors.rule.flops)
        results = [(value, cutting.result_cut(value)) for value in node.values]
        return any(cut is not None and self._is_large(value) for value, cut in operands + results)


def add_uncut_nodes(
    region: LoopRegion, cutting: Cutting, users: dict[Value, list[Node]], communicates: bool
) -> LoopRegion:
    """Move into a region the views that lead to the operands which it reads whole.

    If the loop `communicates`, each pass also gathers its own weights and reduce-scatters its own gradients. That
    takes more time, but neither has to stay whole for the length of the loop.
    """
    whole_operands = {x for node in region.cut for x, cut in cutting.operand_cuts(node) if cut is None}
    before = {node for operand in whole_operands for node in _chain_before(operand, communicates)}
    after: set[Node] = set()
    results = []
    for value in region.results:
        chain = _chain_to_reduce_scatter(value, users, cutting) if communicates and _is_sum(value, cutting) else []
        after.update(chain)
        results.append(chain[-1].values[0] if chain else value)
    return LoopRegion(region.cut, results, before - region.cut, after)


def _is_sum(value: Value, cutting: Cutting) -> bool:
    """Whether the value is a sum to which each pass adds a term."""
    factors = cutting.factors_of(value.node) if value.node else None
    if factors is None or factors.rule.reduce != "sum":
        return False
    return cutting.result_cut(value) is None and value not in cutting.invariant


def _chain_before(value: Value, communicates: bool) -> list[Node]:
    """Return the nodes that make the value from something smaller, or else only the views that lead to it."""
    chain: list[Node] = []
    worth_taking = 0  # How many nodes of the chain.
    smallest = value.nbytes
    while len(chain) < _LONGEST_CHAIN:
        node = value.node
        if node is None or len(node.operands) != 1 or len(node.values) != 1:
            break
        is_gather = isinstance(node.op, CollectiveOp) and node.op.kind == "all_gather"
        if not (is_view(node) or (communicates and (is_gather or is_element_wise(node)))):
            break
        chain.append(node)
        value = node.operands[0]
        if value.nbytes < smallest or (is_view(node) and worth_taking == len(chain) - 1):
            worth_taking = len(chain)
            smallest = min(smallest, value.nbytes)
    return chain[:worth_taking]


def _chain_to_reduce_scatter(value: Value, users: dict[Value, list[Node]], cutting: Cutting) -> list[Node]:
    """Return the linear nodes that take a sum to its reduce-scatter, followed by that collective.

    The list is empty if there is no such chain, or if anything else reads a value along it.
    """
    chain: list[Node] = []
    while len(chain) < _LONGEST_CHAIN:
        readers = users.get(value, [])
        if len(readers) != 1 or len(readers[0].operands) != 1:
            break
        node = readers[0]
        chain.append(node)
        if isinstance(node.op, CollectiveOp):
            return chain if (node.op.kind, node.op.op) == ("reduce_scatter", "sum") else []
        factors = cutting.factors_of(node)
        value = node.values[0]
        is_cast = node.op is torch.ops.aten._to_copy.default and value.dtype.is_floating_point
        if not (is_cast or (factors and factors.rule.linear)):
            break
    return []

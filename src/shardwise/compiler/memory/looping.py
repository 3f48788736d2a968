"""Replacing regions of a lowered graph by loops.

A pass of a loop is to the loop what a rank is to its mesh. So a body is built by the same code that makes one rank's
part of an operator, on a mesh with one rank for each pass. That code also pads and masks the pieces.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable

import torch

from shardwise.compiler.memory.regions import LoopRegion
from shardwise.compiler.rules.propagation import DimCut
from shardwise.compiler.spmd.cutting import Cutting
from shardwise.compiler.spmd.local import local_results, local_type
from shardwise.compiler.spmd.program import Loop, Program
from shardwise.ir import ops
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.layout.conditions import distinct
from shardwise.ir.layout.layout import Split
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.rewrite import Rewriter


def insert_loops(
    program: Program, cutting: Cutting, regions: list[LoopRegion], count: int, fit_body: Callable[[Loop], Loop]
) -> Program:
    """Replace each region by a loop of `count` passes. `fit_body` schedules a loop's body and estimates its costs."""
    graph = program.graph
    position = {node: index for index, node in enumerate(graph.nodes)}
    rewriter = Rewriter(graph)
    conditions = list(program.conditions)
    loops: dict[Node, list[Value]] = {}  # Each loop, with the values that its results stand for.
    for region in regions:
        body = _BodyBuilder(cutting, region, region.nodes(position), count)
        rewriter.graph.constants |= body.constants
        conditions += body.conditions
        node = Node(fit_body(body.loop(program.mesh)), body.operands, {}, body.result_types, body.source)
        loops[node] = region.results
    for node in order_with_loops(graph, loops, position):
        rewriter.copy_node(node)
        if node in loops:
            rewriter.source = node.source
            for old, result in zip(loops[node], node.values, strict=True):
                # A sum of 16-bit terms was accumulated in float32.
                rewriter.substitute(old, rewriter.cast(rewriter.latest(result), old.dtype))
    return program.with_graph(rewriter.finish().pruned(), rewriter.copied_from, conditions=distinct(conditions))


def order_with_loops(graph: Graph, loops: dict[Node, list[Value]], position: dict[Node, int]) -> list[Node]:
    """Sort the loops and the nodes that are still needed, keeping as near to the old order as dependencies allow.

    `loops` maps each loop's node to the values of `graph` that its results replace.
    """
    loop_of = {value: node for node, values in loops.items() for value in values}

    def producers(values: list[Value]) -> set[Node]:
        return {node for value in values if (node := loop_of.get(value) or value.node)}

    def priority(node: Node) -> tuple[int, int]:
        """A loop belongs just after the last node whose result it replaces."""
        if node in loops:
            return max(position[value.node] for value in loops[node] if value.node), 1
        return position[node], 0

    missing: dict[Node, int] = {}  # For each node that is needed, how many of its producers have yet to run.
    readers: dict[Node, list[Node]] = defaultdict(list)
    waiting = [*producers(graph.outputs), *(node for node in graph.nodes if not node.results)]
    while waiting:
        node = waiting.pop()
        if node not in missing:
            sources = producers(node.operands)
            missing[node] = len(sources)
            waiting += sources
            for source in sources:
                readers[source].append(node)

    priorities = {node: priority(node) for node in missing}
    by_priority = {key: node for node, key in priorities.items()}
    ready = sorted(priorities[node] for node, count in missing.items() if not count)
    ordered = []
    while ready:
        node = by_priority[heapq.heappop(ready)]
        ordered.append(node)
        for reader in readers[node]:
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, priorities[reader])
    assert len(ordered) == len(missing), "loops need each other's results"
    return ordered


class _BodyBuilder:
    """Builds the graph of one pass from a region's nodes. `Loop` describes what that graph takes and gives.

    The keys of its tables are values of the outer graph, and what they map to are values of the body.
    """

    def __init__(self, cutting: Cutting, region: LoopRegion, nodes: list[Node], count: int) -> None:
        self._cutting = cutting
        self._count = count
        self._results = region.results
        self._builder = builder = Builder()
        self._inputs: dict[tuple[Value, DimCut | None], Value] = {}  # What the body takes, whole or in pieces.
        self._available: dict[tuple[Value, DimCut | None], Value] = {}  # Those, and what it has made so far.
        self._terms: dict[Value, tuple[Value, str]] = {}  # One pass's term of a total, and how terms combine.
        self._totals: dict[Value, Value] = {}  # The inputs in which terms are accumulated.
        self._pass_numbers: dict[torch.device, Value] = {}
        self._outputs: dict[Value, tuple[Value, Split | str]] = {}  # Each with its entry of `Loop.gives`.

        results = set(region.results)
        for node in nodes:
            builder.source = node.source
            if node in region.cut:
                self._add_cut_node(node)
            elif node in region.after:
                self._terms[node.values[0]] = self._copy(node, lambda operand: self._terms[operand][0]), "sum"
            else:
                self._available[node.values[0], None] = self._copy(node, self._operand)
            for value in node.values:
                if value in results:
                    self._add_output(value)

        # The plan describes a loop by the largest tensor that it keeps from ever being whole.
        made = [value for node in nodes if node in region.cut for value in node.values]
        never_whole = [value for value in made if cutting.result_cut(value) and value not in results]
        self._subject = max(never_whole, key=lambda value: value.nbytes, default=region.results[0])
        self.source = self._subject.node.source if self._subject.node else ""
        self.constants = builder.graph.constants  # They move to the outer graph, and are passed in as operands.
        self.conditions = builder.graph.conditions
        self._inputs |= {(value, None): value for value in self.constants}
        self.operands = [value for value, _ in self._inputs]
        self.result_types = [self._totals.get(value, value).type for value in region.results]

    def loop(self, mesh: Mesh) -> Loop:
        """Return the loop, whose body is not yet scheduled."""
        outputs, gives = zip(*(self._outputs[value] for value in self._results), strict=True)
        totals = [self._totals[value] for value in self._results if value in self._totals]
        inputs = [*self._inputs.values(), *totals, *self._pass_numbers.values()]
        graph = Graph(inputs, {}, self._builder.graph.nodes, list(outputs)).pruned()
        body = Program(mesh, graph, list(self._pass_numbers), [], None, {}, frozenset(), {})
        takes = tuple(None if cut is None else self._cutting.split(cut, self._count) for _, cut in self._inputs)
        return Loop(self._count, body, takes, gives, self._subject.type)

    def _copy(self, node: Node, convert: Callable[[Value], Value]) -> Value:
        """Add an uncut node that has one result, with its operands converted to values of the body."""
        (result,) = self._builder.copy(node, *node.arguments(convert))
        assert result is not None
        return result

    def _add_cut_node(self, node: Node) -> None:
        cutting = self._cutting
        operands = iter(cutting.operand_cuts(node))
        arguments = node.arguments(lambda _: self._operand(*next(operands)))
        factors = cutting.factors_of(node)
        assert factors is not None
        strategy = cutting.layout(cutting.of_node[node], self._count)
        pieces = local_results(self._builder, node, factors, strategy, Mesh(self._count), self._pass_number, arguments)
        for value, piece in zip(node.values, pieces, strict=True):
            if (cut := cutting.result_cut(value)) is not None:
                self._available[value, cut] = piece
            elif value in cutting.invariant:
                self._available[value, None] = piece
                self._terms[value] = piece, "same"
            else:
                self._terms[value] = piece, factors.rule.reduce

    def _operand(self, value: Value, cut: DimCut | None = None) -> Value:
        """Return the body's piece of a value, or all of it. One that the body has not made becomes an input."""
        if (value, cut) not in self._available:
            new_input = Value(local_type(value, self._cutting.layout(cut, self._count)))
            self._available[value, cut] = self._inputs[value, cut] = new_input
        return self._available[value, cut]

    def _pass_number(self, device: torch.device) -> Value:
        return self._pass_numbers.setdefault(device, Value(TensorType((), torch.int64, device)))

    def _add_output(self, value: Value) -> None:
        """Let the body give its piece of one of the loop's results, or fold its term into that result."""
        if value not in self._terms:
            cut = self._cutting.result_cut(value)
            assert cut is not None
            self._outputs[value] = self._available[value, cut], self._cutting.split(cut, self._count)
            return
        term, how = self._terms[value]
        is_narrow = how == "sum" and value.dtype.is_floating_point and value.dtype.itemsize < 4
        total = self._totals[value] = Value(value.type._replace(dtype=torch.float32) if is_narrow else value.type)
        self._outputs[value] = self._builder.emit(ops.fold, total.type.reshaped([0]), total, term, how), how


def copied_pieces(loop: Loop) -> list[TensorType]:
    """Return the types of the operands' pieces that each pass copies. A piece of the outermost dimension is a view."""
    taken = zip(loop.takes, loop.body.graph.inputs, strict=False)
    return [x.type for split, x in taken if split and split.outer * math.prod(x.shape[: split.dim]) != 1]

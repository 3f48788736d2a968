"""Replacing regions of a lowered graph by loops. A pass is to its loop what a rank is to its mesh."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from shardwise.compiler.memory.regions import Region
from shardwise.compiler.rules.propagation import DimCut
from shardwise.compiler.spmd.copying import Copier
from shardwise.compiler.spmd.cutting import Cutting
from shardwise.compiler.spmd.local import local_results, local_type
from shardwise.compiler.spmd.program import Loop, Program
from shardwise.ir import ops
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.layout.conditions import distinct
from shardwise.ir.layout.layout import Split
from shardwise.ir.layout.mesh import Mesh

aten = torch.ops.aten


def looped(
    program: Program,
    cutting: Cutting,
    regions: list[Region],
    count: int,
    finish: Callable[[Loop], Loop],
) -> Program:
    """`finish` orders a loop's body, and gives its figures."""
    graph = program.graph
    position = {node: index for index, node in enumerate(graph.nodes)}
    constants, conditions = dict(graph.constants), list(program.conditions)
    tasks: dict[Node, list[Value]] = {}  # Each loop, with the values that its results stand for.
    for region in regions:
        body = _Body(cutting, region, region.nodes(position), count)
        constants |= body.constants
        conditions += body.conditions
        node = Node(finish(body.loop(program.mesh)), body.operands, {}, body.result_types, body.source)
        tasks[node] = region.results
    copier = Copier()
    for node in in_order(graph, tasks, position):
        made = copier.copy(node)
        for old, new in zip(tasks.get(node, ()), made.values, strict=False):
            if new.dtype != old.dtype:
                copier.nodes.append(Node(aten._to_copy.default, [new], {"dtype": old.dtype}, [old.type], made.source))
                new = copier.nodes[-1].values[0]
            copier.copies[old], copier.copied_from[new] = new, old
    graph = replace(copier.graph_like(graph), constants=constants).pruned()
    return program.with_graph(graph, copier.copied_from, conditions=distinct(conditions))


def in_order(graph: Graph, tasks: dict[Node, list[Value]], position: dict[Node, int]) -> list[Node]:
    """The nodes that are still needed, as near to their old order as the loops allow."""
    makers = {value: node for node, values in tasks.items() for value in values}

    def sources(values: list[Value]) -> set[Node]:
        return {node for value in values if (node := makers.get(value) or value.node)}

    missing, readers = dict[Node, int](), defaultdict[Node, list[Node]](list)
    waiting = [*sources(graph.outputs), *(node for node in graph.nodes if not node.results)]
    while waiting:
        if (node := waiting.pop()) not in missing:
            missing[node] = len(own := sources(node.operands))
            waiting += own
            for source in own:
                readers[source].append(node)
    keys = {
        node: (max(position[v.node] for v in tasks[node] if v.node), 1) if node in tasks else (position[node], 0)
        for node in missing
    }
    nodes = {key: node for node, key in keys.items()}
    ready, ordered = sorted(keys[node] for node, count in missing.items() if not count), []
    while ready:
        ordered.append(node := nodes[heapq.heappop(ready)])
        for reader in readers[node]:
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, keys[reader])
    assert len(ordered) == len(missing), "loops need each other's results"
    return ordered


class _Body:
    def __init__(self, cutting: Cutting, region: Region, nodes: list[Node], count: int) -> None:
        self._cutting, self._count, self._builder = cutting, count, Builder()
        self._taken: dict[tuple[Value, DimCut | None], Value] = {}
        self._made: dict[tuple[Value, DimCut | None], Value] = {}
        self._terms: dict[Value, tuple[Value, str]] = {}
        self._indices: dict[torch.device, Value] = {}
        self._totals: dict[Value, Value] = {}
        self._given: dict[Value, tuple[Value, Split | str]] = {}
        self._results, results, builder = region.results, set(region.results), self._builder
        for node in nodes:
            builder.source = node.source
            if node in region.cut:
                self._add_cut(node)
            elif node in region.after:
                (term,) = builder.copy(node, *node.arguments(lambda operand: self._terms[operand][0]))
                self._terms[node.values[0]] = term, "sum"  # type: ignore[assignment]
            else:
                (self._made[node.values[0], None],) = builder.copy(node, *node.arguments(self._operand))  # type: ignore[assignment]
            for value in filter(results.__contains__, node.values):
                self._give(value)
        never_whole = (
            v for node in nodes if node in region.cut for v in node.values if cutting.result_cut(v) and v not in results
        )
        self._subject = max(never_whole, key=lambda value: value.nbytes, default=region.results[0])
        self.source = self._subject.node.source if self._subject.node else ""
        self.constants, self.conditions = builder.graph.constants, builder.graph.conditions
        self._taken |= {(value, None): value for value in self.constants}
        self.operands = [value for value, _ in self._taken]
        self.result_types = [self._totals.get(value, value).type for value in region.results]

    def loop(self, mesh: Mesh) -> Loop:
        outputs, gives = zip(*map(self._given.__getitem__, self._results), strict=True)
        totals = [self._totals[value] for value in self._results if value in self._totals]
        inputs = [*self._taken.values(), *totals, *self._indices.values()]
        graph = Graph(inputs, {}, self._builder.graph.nodes, list(outputs)).pruned()
        body = Program(mesh, graph, list(self._indices), [], None, {}, frozenset(), {})
        takes = tuple(cut and self._cutting.split(cut, self._count) for _, cut in self._taken)
        return Loop(self._count, body, takes, gives, self._subject.type)

    def _add_cut(self, node: Node) -> None:
        cutting, needs = self._cutting, iter(self._cutting.operand_cuts(node))
        arguments = node.arguments(lambda _: self._operand(*next(needs)))
        factors, strategy = cutting.factors_of(node), cutting.layout(cutting.of_node[node], self._count)
        assert factors is not None
        pieces = local_results(self._builder, node, factors, strategy, Mesh(self._count), self._index_on, arguments)
        for value, piece in zip(node.values, pieces, strict=True):
            if (cut := cutting.result_cut(value)) is not None or value in cutting.invariant:
                self._made[value, cut] = piece
            if cut is None:
                self._terms[value] = piece, "same" if value in cutting.invariant else factors.rule.reduce

    def _operand(self, value: Value, cut: DimCut | None = None) -> Value:
        if (value, cut) not in self._made:
            self._made[value, cut] = self._taken[value, cut] = Value(
                local_type(value, self._cutting.layout(cut, self._count))
            )
        return self._made[value, cut]

    def _index_on(self, device: torch.device) -> Value:
        return self._indices.setdefault(device, Value(TensorType((), torch.int64, device)))

    def _give(self, value: Value) -> None:
        if value not in self._terms:
            cut = self._cutting.result_cut(value)
            assert cut is not None
            self._given[value] = self._made[value, cut], self._cutting.split(cut, self._count)
            return
        term, how = self._terms[value]
        is_narrow = how == "sum" and value.dtype.is_floating_point and value.dtype.itemsize < 4
        total = self._totals[value] = Value(value.type._replace(dtype=torch.float32) if is_narrow else value.type)
        self._given[value] = self._builder.emit(ops.fold, total.type.reshaped([0]), total, term, how), how


def copied_pieces(loop: Loop) -> list[TensorType]:
    """Of its operands. A piece of the outermost dimension is a view."""
    taken = zip(loop.takes, loop.body.graph.inputs, strict=False)
    return [x.type for split, x in taken if split and split.outer * math.prod(x.shape[: split.dim]) != 1]

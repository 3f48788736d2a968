"""A graph as parts that a back end compiles, and what Python does between them: loops, and counting experts' rows."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from shardwise.backends.aliasing import Runner
from shardwise.backends.loop_runner import Passes
from shardwise.backends.repeats import cuts_of, with_early_values
from shardwise.compiler.moe import ops as grouped
from shardwise.compiler.spmd.liveness import lifetimes
from shardwise.compiler.spmd.program import Loop
from shardwise.ir import ops
from shardwise.ir.execute import memory_owner
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.conditions import renamed
from shardwise.ir.layout.sizes import FIXED, Size, Sizes
from shardwise.ir.rewrite import Rewriter


class Step(NamedTuple):
    """With neither `code` nor `body`, it arranges experts' rows. Tensors are kept in numbered slots."""

    operands: Sequence[int]
    results: Sequence[int]
    code: Graph | None = None
    names: Mapping[str, str] = {}  # For each of the code's late symbols, the script's. Layers can then share code.
    passes: Passes | None = None
    body: "Script | None" = None


class Script(NamedTuple):
    """The first slots hold the graph's inputs and constants."""

    steps: list[Step]
    outputs: list[int]
    lengths: dict[int, str]  # The slots whose length is a late symbol.
    inputs: int

    def graphs(self) -> Iterator[Graph]:
        for step in self.steps:
            yield from step.body.graphs() if step.body else filter(None, [step.code])

    @property
    def is_one_graph(self) -> bool:
        return not self.inputs and not self.outputs and len(self.steps) == 1

    def runner(self, runner_of: Callable[[Graph], Runner]) -> Runner:
        if self.is_one_graph:
            return runner_of(next(self.graphs()))
        last_use = {slot: index for index, step in enumerate(self.steps) for slot in (*step.operands, *step.results)}
        dying: list[list[int]] = [[] for _ in self.steps]
        for slot in last_use.keys() - set(self.outputs):
            dying[last_use[slot]].append(slot)
        actions = [_action(step, runner_of) for step in self.steps]
        is_shared = [slot < self.inputs or self.outputs.index(slot) < at for at, slot in enumerate(self.outputs)]

        def run(inputs: list[Tensor], sizes: Sizes = FIXED) -> list[Tensor]:
            slots = dict(enumerate(inputs))
            inputs.clear()
            late = {name: len(slots[slot]) for slot, name in self.lengths.items() if slot in slots}
            for step, action, dead in zip(self.steps, actions, dying, strict=True):
                operands = [slots[slot] for slot in step.operands]
                for slot in dead:
                    slots.pop(slot, None)
                own = {**sizes, **{own: late[name] for own, name in step.names.items()}} if step.names else sizes
                slots.update(zip(step.results, action(operands, own), strict=True))
                late |= {self.lengths[slot]: len(slots[slot]) for slot in step.results if slot in self.lengths}
                for slot in dead:
                    slots.pop(slot, None)
            return [
                slots[slot].clone() if copy else slots[slot] for slot, copy in zip(self.outputs, is_shared, strict=True)
            ]

        return run


def _action(step: Step, runner_of: Callable[[Graph], Runner]) -> Runner:
    if step.code is not None:
        return runner_of(step.code)
    if step.passes is not None and step.body is not None:
        return partial(step.passes.run, step.body.runner(runner_of))
    return lambda operands, sizes=FIXED: grouped.arranged(*operands)


def is_for_python(node: Node) -> bool:
    return isinstance(node.op, Loop) or node.op is grouped.arrange


def script_of(graph: Graph, shares_layers: bool = False) -> Script:
    """With `shares_layers` it is also cut where that gives equal parts."""
    is_plain = not any(map(is_for_python, graph.nodes)) and not any(map(late_length, graph.inputs))
    if is_plain and not shares_layers:
        return Script([Step((), (), graph)], [], {}, 0)
    lives, given = lifetimes(graph, fuses=True), [*graph.inputs, *graph.constants]
    # Views and fused results are made again in each part that reads them, as the plan's memory assumes.
    ordered, early = with_early_values(graph) if shares_layers else (graph, [])
    stored = {*given, *lives, *early}
    cuts = cuts_of(ordered, stored) if shares_layers else set()
    if is_plain and not cuts:
        return script_of(graph)
    parts: list[_Part | Node] = [part := _Part(stored)]
    for node in ordered.nodes:
        if node in cuts:
            parts.append(part := _Part(stored))
        if is_for_python(node):
            part.export(node.operands)
            parts += [node, part := _Part(stored)]
        elif node.op is ops.patch or not stored.isdisjoint(node.values):
            part.add(node)
    part.export(graph.outputs)
    read = {*graph.outputs, *(value for part in parts for value in part.operands)}
    slots, steps = {value: slot for slot, value in enumerate(given)}, []
    for each in parts:
        results = each.values if isinstance(each, Node) else [v for v in each.made if v in read and v in stored]
        operands = [slots[value] for value in each.operands]
        slots |= {value: slot for slot, value in enumerate(results, len(slots))}
        step = Step(operands, [slots[value] for value in results])
        if isinstance(each, Node):
            if isinstance(each.op, Loop):
                step = step._replace(passes=Passes.of(each), body=script_of(each.op.body.graph, shares_layers))
            steps.append(step)
        elif each.nodes:
            code, names = each.code(results)
            steps.append(step._replace(code=code, names=names))
    lengths = {slot: name for value, slot in slots.items() if (name := late_length(value))}
    return Script(steps, [slots[value] for value in graph.outputs], lengths, len(given))


def late_length(value: Value) -> str | None:
    size = value.shape[0] if value.ndim else 0
    return (
        next((s.name for s in size.symbols if s.is_late and Size.of(s) is size), None) if type(size) is Size else None
    )


class _Part:
    def __init__(self, stored: set[Value]) -> None:
        self._stored = stored
        self._rewriter = Rewriter(Graph())
        self.nodes = self._rewriter.graph.nodes
        self.made = self._rewriter.copies
        self._taken: dict[Value, Value] = {}

    @property
    def operands(self) -> list[Value]:
        return list(self._taken)

    def add(self, node: Node) -> None:
        self._rewriter.copy_node(node, self._own)

    def export(self, values: list[Value]) -> None:
        for value in itertools.filterfalse(self._stored.__contains__, values):
            self._own(value)
            self._stored.add(value)

    def code(self, results: list[Value]) -> tuple[Graph, dict[str, str]]:
        graph = Graph(list(self._taken.values()), {}, self.nodes, [self.made[value] for value in results])
        symbols = graph.symbols()
        late = [symbol for symbol in symbols.values() if symbol.is_late]
        symbols |= {symbol.name: symbol._replace(name=f"r{number}") for number, symbol in enumerate(late)}
        names = {symbols[symbol.name].name: symbol.name for symbol in late}
        return graph.resized(lambda size: renamed(size, symbols)) if late else graph, names

    def _own(self, value: Value) -> Value:
        if value not in self.made and value not in self._stored and value.node is not None:
            if value.node.op is ops.patch:  # An earlier part has made it, in the input's own memory.
                self.made[value] = self._own(memory_owner(value))
            else:
                self.add(value.node)
        return self.made.get(value) or self._taken.setdefault(value, Value(value.type))

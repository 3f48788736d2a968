"""Cutting a graph into a script: parts that a back end compiles, and the steps that Python runs between them.

Python runs loops, and counts the rows that come to a rank's experts. That count is an unbacked size: a symbolic size
that is known only once the run has come that far. A graph is also cut where that gives equal parts, which share their
code (see `repeats.py`). The steps pass tensors to each other in numbered slots.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from shardwise.backends.aliasing import Runner
from shardwise.backends.caches import CacheUse
from shardwise.backends.loop_runner import LoopSpec
from shardwise.backends.repeats import CompileCosts, find_cuts, hoist_seeds_and_output_views
from shardwise.compiler.moe import ops as grouped
from shardwise.compiler.spmd import arrival
from shardwise.compiler.spmd.liveness import lifetimes
from shardwise.compiler.spmd.program import Loop
from shardwise.ir import ops
from shardwise.ir.execute import memory_owner
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.conditions import renamed
from shardwise.ir.layout.sizes import FIXED, SLOT_PREFIX, Size, Sizes, Symbol
from shardwise.ir.rewrite import Rewriter


class ScriptStep(NamedTuple):
    """One step of a script, which reads the slots `operands` and fills the slots `results`.

    It runs the compiled part `code`, or the loop `passes` around `body`. With neither, it arranges experts' rows.
    """

    operands: Sequence[int]
    results: Sequence[int]
    code: Graph | None = None
    names: Mapping[str, str] = {}  # The script's name for each unbacked size in `code`, which layers may share.
    numbers: Sizes = FIXED  # The value of each symbol in `code` that stands for a slot of a cache.
    passes: LoopSpec | None = None
    body: "Script | None" = None
    handed_over: Sequence[int] = ()  # The operands that `code` takes as tickets. See `io/package/handover.py`.


class Script(NamedTuple):
    """The steps that run a graph. The first `inputs` slots hold the graph's inputs and constants."""

    steps: list[ScriptStep]
    outputs: list[int]  # The slots to return.
    lengths: dict[int, str]  # For each slot whose length is an unbacked size, that size's name.
    inputs: int

    def parts(self) -> Iterator[tuple[Graph, Sizes]]:
        """Yield the `code` and `numbers` of each step that has code, including those in loops."""
        for step in self.steps:
            if step.body is not None:
                yield from step.body.parts()
            elif step.code is not None:
                yield step.code, step.numbers

    def graphs(self) -> Iterator[Graph]:
        """Yield the parts to compile."""
        return (graph for graph, _ in self.parts())

    @property
    def is_one_graph(self) -> bool:
        """Whether the graph was left whole, so that the script uses no slots."""
        return not self.inputs and not self.outputs and len(self.steps) == 1

    def runner(self, runner_of: Callable[[Graph], Runner]) -> Runner:
        """Make a runner for the whole script, from a runner for each part."""
        if self.is_one_graph:
            return runner_of(next(self.graphs()))
        last_use = {slot: index for index, step in enumerate(self.steps) for slot in (*step.operands, *step.results)}
        dying: list[list[int]] = [[] for _ in self.steps]
        for slot in last_use.keys() - set(self.outputs):
            dying[last_use[slot]].append(slot)
        actions = [_step_runner(step, runner_of) for step in self.steps]
        # An output is copied if it is an input, or is returned twice.
        is_shared = [slot < self.inputs or self.outputs.index(slot) < at for at, slot in enumerate(self.outputs)]

        def run(inputs: list[Tensor], sizes: Sizes = FIXED) -> list[Tensor]:
            slots = dict(enumerate(inputs))
            inputs.clear()
            unbacked = {name: len(slots[slot]) for slot, name in self.lengths.items() if slot in slots}
            for step, action, dead in zip(self.steps, actions, dying, strict=True):
                operands = [slots[slot] for slot in step.operands]
                for slot in dead:  # Let go first, so that the step can free each operand when it is done with it.
                    slots.pop(slot, None)
                step_sizes = {**sizes, **step.numbers} if step.numbers else sizes
                if step.names:
                    step_sizes = {**step_sizes, **{in_code: unbacked[name] for in_code, name in step.names.items()}}
                slots.update(zip(step.results, action(operands, step_sizes), strict=True))
                for slot in step.results:
                    if slot in self.lengths:
                        unbacked[self.lengths[slot]] = len(slots[slot])
                for slot in dead:  # Results that nothing reads.
                    slots.pop(slot, None)
            return [
                slots[slot].clone() if copy else slots[slot] for slot, copy in zip(self.outputs, is_shared, strict=True)
            ]

        return run


def _step_runner(step: ScriptStep, runner_of: Callable[[Graph], Runner]) -> Runner:
    if step.code is not None and step.handed_over:
        return partial(_run_with_tickets, runner_of(step.code), step.handed_over)
    if step.code is not None:
        return runner_of(step.code)
    if step.passes is not None and step.body is not None:
        return partial(step.passes.run, step.body.runner(runner_of))
    return lambda operands, sizes=FIXED: grouped.arranged(*operands)


def _run_with_tickets(
    run: Runner, handed_over: Sequence[int], operands: list[Tensor], sizes: Sizes = FIXED
) -> Sequence[Tensor]:
    for index in handed_over:
        # The ticket lets go of the tensor as the code takes it.
        operands[index] = arrival.ticket_for([operands[index]].pop, is_only_read=True)
    return run(operands, sizes)


def _runs_in_python(node: Node) -> bool:
    return isinstance(node.op, Loop) or node.op is grouped.arrange


def script_of(graph: Graph, costs: CompileCosts | None = None) -> Script:
    """Cut a graph at the nodes that Python must run. Given `costs`, also cut it where that makes compiling quicker."""
    needs_python = any(map(_runs_in_python, graph.nodes)) or any(map(unbacked_length, graph.inputs))
    whole = Script([ScriptStep((), (), graph)], [], {}, 0)
    if not needs_python and costs is None:
        return whole

    # Only values with memory of their own pass between parts. Views and fused results are made again in each part that
    # reads them, as the plan's estimate of memory assumes.
    given = [*graph.inputs, *graph.constants]
    caches = CacheUse(graph)
    stored = {*given, *lifetimes(graph, fuses=True), *caches.results}
    ordered = graph
    cuts: set[Node] = set()
    if costs is not None:
        ordered, hoisted = hoist_seeds_and_output_views(graph)
        stored.update(hoisted)
        cuts = find_cuts(ordered, stored, caches, costs)
    if not needs_python and not cuts:
        return whole

    parts = _cut_into_parts(ordered, cuts, stored, caches.slots if cuts else {})
    read = {*graph.outputs, *(value for part in parts for value in part.operands)}
    slots = {value: slot for slot, value in enumerate(given)}
    steps = []
    for part in parts:
        if isinstance(part, Node):
            results = part.values
        else:
            results = [value for value in part.copies if value in read and value in stored]
        operands = [slots[value] for value in part.operands]
        slots |= {value: slot for slot, value in enumerate(results, len(slots))}
        step = ScriptStep(operands, [slots[value] for value in results])
        if isinstance(part, Node):
            if isinstance(part.op, Loop):
                step = step._replace(passes=LoopSpec.of(part), body=script_of(part.op.body.graph, costs))
            steps.append(step)
        elif part.nodes:
            code, names = part.finish(results)
            steps.append(step._replace(code=code, names=names, numbers=part.numbers))
    lengths = {slot: name for value, slot in slots.items() if (name := unbacked_length(value))}
    return Script(steps, [slots[value] for value in graph.outputs], lengths, len(given))


def _cut_into_parts(
    graph: Graph, cuts: set[Node], stored: set[Value], slots: Mapping[Node, int]
) -> list["_CompiledPart | Node"]:
    """List the compiled parts, with the nodes that Python runs between them. This may add values to `stored`."""
    part = _CompiledPart(stored, slots)
    parts: list[_CompiledPart | Node] = [part]
    for node in graph.nodes:
        if node in cuts:
            part = _CompiledPart(stored, slots)
            parts.append(part)
        if _runs_in_python(node):
            part.export(node.operands)
            part = _CompiledPart(stored, slots)
            parts += [node, part]
        elif node.op is ops.patch or not stored.isdisjoint(node.values):
            part.add(node)
    part.export(graph.outputs)
    return parts


def unbacked_length(value: Value) -> str | None:
    """If the value's first dimension is just an unbacked size, return that size's name."""
    size = value.shape[0] if value.ndim else 0
    if type(size) is not Size:
        return None
    return next((symbol.name for symbol in size.symbols if symbol.is_late and Size.of(symbol) is size), None)


class _CompiledPart:
    """Collects the nodes of one part as a graph of its own. All parts of a script share the set `stored`.

    The arguments in `slots`, which is as in `CacheUse`, become symbols. `numbers` collects their values.
    """

    def __init__(self, stored: set[Value], slots: Mapping[Node, int]) -> None:
        self._stored = stored
        self._slots = slots
        self._slot_symbols: dict[int, Symbol] = {}
        self._rewriter = Rewriter(Graph())
        self._inputs: dict[Value, Value] = {}
        self.nodes = self._rewriter.graph.nodes
        self.copies = self._rewriter.copies

    @property
    def operands(self) -> list[Value]:
        """The whole graph's values that this part takes as inputs."""
        return list(self._inputs)

    @property
    def numbers(self) -> Sizes:
        return {symbol.name: symbol.seen for symbol in self._slot_symbols.values()}

    def add(self, node: Node) -> None:
        self._rewriter.copy_node(node, self._operand)
        if (index := self._slots.get(node)) is not None:
            slot = node.args[index]
            name, value = f"{SLOT_PREFIX}{len(self._slot_symbols)}", slot + 1  # Torch takes a symbol to be at least 2.
            symbol = self._slot_symbols.setdefault(slot, Symbol(name, value, value))
            copy = self.nodes[-1]
            copy.args = (*copy.args[:index], Size.of(symbol) - 1, *copy.args[index + 1 :])

    def export(self, values: list[Value]) -> None:
        """Compute and store those of the values that have no memory of their own."""
        for value in values:
            if value not in self._stored:
                self._operand(value)
                self._stored.add(value)

    def finish(self, results: list[Value]) -> tuple[Graph, dict[str, str]]:
        """Return the part's `ScriptStep.code` and `ScriptStep.names`.

        Unbacked sizes are renumbered, so that layers are equal.
        """
        graph = Graph(list(self._inputs.values()), {}, self.nodes, [self.copies[value] for value in results])
        symbols = graph.symbols()
        unbacked = [symbol for symbol in symbols.values() if symbol.is_late]
        if not unbacked:
            return graph, {}
        symbols |= {symbol.name: symbol._replace(name=f"r{number}") for number, symbol in enumerate(unbacked)}
        names = {symbols[symbol.name].name: symbol.name for symbol in unbacked}
        return graph.resized(lambda size: renamed(size, symbols)), names

    def _operand(self, value: Value) -> Value:
        """Return this part's copy of a value. A stored one becomes an input, and any other is computed again."""
        # Depth first, without recursion: a chain of fused operators can be as long as the model is deep.
        waiting = [value]
        while waiting:
            wanted, node = waiting[-1], waiting[-1].node
            if wanted in self.copies or wanted in self._inputs:
                waiting.pop()
            elif wanted in self._stored or node is None:
                self._inputs[wanted] = Value(wanted.type)
            elif node.op is ops.patch:  # An earlier part has made it, in the input's own memory.
                self.copies[wanted] = self._operand(memory_owner(wanted))
            elif missing := [x for x in node.operands if x not in self.copies and x not in self._inputs]:
                waiting.append(missing[0])
            else:
                self.add(node)
        return self.copies.get(value) or self._inputs[value]

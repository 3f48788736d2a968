"""Describing a fitted program as a `Plan`: its layouts, its collectives and their reasons, and what fills its peak."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from shardwise.compiler.memory.fit import Fitted
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.schedule.estimate import Estimate
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.search.pins import pinned_layouts
from shardwise.compiler.search.plan import Plan
from shardwise.compiler.search.prediction import Collective, Pieces, Repetition
from shardwise.compiler.search.task import Sharding, Task
from shardwise.compiler.spmd.program import WAITS, CollectiveOp, Loop, Program, sent_by
from shardwise.ir.execute import memory_owner
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.layout import REPLICATED, Layout
from shardwise.ir.layout.mesh import ranks_along
from shardwise.ir.layout.text import format_layout
from shardwise.ir.roles import Role

_CURVE_POINTS = 400  # The memory curve keeps the highest value in each of so many slices of the step's time.
_NAMED_LINES = 3  # How many source lines are named for the activations that they hold at the peak.
_NOTABLE = 0.01  # Work that ranks repeat is listed if it is over this share of the arithmetic.
_GRADIENT = "The gradient of "


class Report:
    """Makes the `Plan` of any program for one task."""

    def __init__(self, task: Task, factors_of: Callable[[Node], Factors]) -> None:
        self._task = task
        self._factors_of = factors_of
        self._value_names = _value_names(task)

    def plan(
        self,
        sharding: Sharding,
        fitted: Fitted,
        work: Work,
        *,
        memory: int | None,
        gap: float,
        timed_out: bool,
        recomputed_flops: float,
    ) -> Plan:
        """Describe a program. The keyword arguments are the Plan's fields that only the planner knows."""
        program, figures = fitted.program, fitted.estimate
        graph = self._task.graph
        collectives = self._collectives(program, figures, sharding, work)
        layouts, types = {}, {}
        for input, value, layout in zip(self._task.inputs, graph.inputs, self._shown_layouts(sharding), strict=True):
            if input.is_named:
                for name in (input.name, *input.aliases):
                    layouts[name] = format_layout(layout, value.shape, sharding.mesh)
                    types[name] = str(value.type)
        return Plan(
            mesh=sharding.mesh,
            layouts=layouts,
            collectives=collectives,
            seconds=figures.seconds,
            waiting_seconds=sum(collective.stall[1] for collective in collectives),
            peak_bytes=figures.peak_bytes,
            flops=figures.flops,
            fallbacks=sorted({str(n.op) for n in graph.nodes if n.operands and not self._factors_of(n).has_rule}),
            hardware=work.costs.hardware,
            fingerprint=graph.fingerprint,
            peak_parts=self._peak_parts(fitted),
            _memory_curve=_memory_curve(fitted),
            loops=tuple(_loops(program, figures)),
            repeated=self._repeated(sharding, figures.flops),
            _types=types,
            _sharding=sharding,
            memory=memory,
            gap=gap,
            timed_out=timed_out,
            recomputed_flops=recomputed_flops,
        )

    def _collectives(self, program: Program, figures: Estimate, sharding: Sharding, work: Work) -> list[Collective]:
        """List a program's collectives in the order of their starts. Those of a loop appear once for each pass."""
        collectives = []
        for node, begins in zip(program.graph.nodes, figures.clock, strict=False):
            if isinstance(loop := node.op, Loop):
                in_one_pass = self._collectives(loop.body, loop.figures, sharding, work)
                for index in range(loop.count):
                    collectives += [_delayed(each, begins + index * loop.seconds / loop.count) for each in in_one_pass]
            elif (op := program.transfers.get(node)) is not None:
                nbytes = sum(value.nbytes for value in sent_by(node))
                if op.kind == "all_gather":
                    nbytes *= ranks_along(sharding.mesh, op.axes)
                collective = Collective(
                    kind=op.kind,
                    axes=op.axes,
                    bytes=nbytes,
                    source=node.source,
                    seconds=work.collective_seconds(op, node),
                    tensors=len(sent_by(node)),
                    reason=self._reason(op, sharding),
                    ends_at=figures.timeline.ends[node],
                    stall=figures.timeline.stalls.get(node, (0.0, 0.0)),
                )
                collectives.append(collective)
        return collectives

    def _repeated(self, sharding: Sharding, total: float) -> tuple[Repetition, ...]:
        """List the heavy work that several ranks all do, by source line. `total` is one rank's arithmetic."""
        mesh = sharding.mesh
        spared: Counter[tuple[str, str, int]] = Counter()
        for node, strategy in zip(self._task.graph.nodes, sharding.strategies, strict=True):
            if flops := self._factors_of(node).rule.flops:
                sharing = ranks_along(mesh, set(strategy.used_axes))
                spared[_operator(node), node.source, mesh.size // sharing] += round(flops / sharing - flops / mesh.size)
        return tuple(Repetition(*what, flops) for what, flops in spared.most_common() if flops > _NOTABLE * total)

    def _shown_layouts(self, sharding: Sharding) -> list[Layout]:
        """Return the layout to show for each input. For data that arrives whole, that is the first split it
        is read in.
        """
        task = self._task
        pinned = pinned_layouts(task, sharding.mesh)
        shown = dict(zip(task.graph.inputs, sharding.held, strict=True))
        whole_data = {
            value
            for index, (input, value) in enumerate(zip(task.inputs, task.graph.inputs, strict=True))
            if input.role is Role.DATA and shown[value] == REPLICATED and index not in pinned
        }
        for node, strategy in zip(task.graph.nodes, sharding.strategies, strict=True):
            if node.op is not torch.ops.aten.permute.default and not whole_data.isdisjoint(node.operands):
                layouts = self._factors_of(node).operand_layouts(strategy)
                for operand, layout in zip(node.operands, layouts, strict=True):
                    if layout.splits and operand in whole_data:
                        shown[operand] = layout
                        whole_data.remove(operand)
        return list(shown.values())

    def _reason(self, collective: CollectiveOp, sharding: Sharding) -> str:
        """Say in a sentence why the program has this collective."""
        if collective.kind == "broadcast":
            return "Replicas take the first one's value, since GPUs may round the same work differently."
        if collective.kind == "permute":
            return "Ranks swap half of their positions, so that each has the same share of causal attention."
        if collective.counted == "out":
            return "Rows go to their experts' ranks."
        if collective.counted:
            return "Rows come back from their experts."
        if collective.cause is None and collective.kind == "all_to_all":
            return "Ranks tell each other how many rows they have for each expert."
        if collective.cause is None:
            return "Ranks compare their checks of the batch before any state changes."
        value, before, after, reader = collective.cause
        what = self._value_names.get(value) or f"The result of {_operator(value.node)}"
        if collective.op != "sum":
            return f"{what}, {value.type}, is a {collective.op} over a split dimension."
        now, then = (format_layout(layout, value.shape, sharding.mesh) for layout in (before, after))
        state = f"a sum with a term on each rank ({now})" if "reduce" in collective.kind else f"split ({now})"
        who = "the step must leave it" if reader is None else f"{_operator(reader)} needs it"
        again = " Done a second time, to save the memory of keeping it." if collective.is_repeat else ""
        return f"{what}, {value.type}, is {state}, and {who} as {then}.{again}"

    def _peak_parts(self, fitted: Fitted) -> dict[str, int]:
        """Divide the peak's bytes among parameters, gradients, activations and so on, largest first."""
        program, figures = fitted.program, fitted.estimate
        task = self._task
        parts = Counter({"optimizer state": program.reserved})
        for input, value in zip(task.inputs, program.graph.inputs, strict=False):
            companion = "gradients" if input.name.endswith(".grad") else "optimizer state"
            kinds = {Role.PARAMETER: "parameters", Role.BUFFER: "buffers", Role.COMPANION: companion}
            parts[kinds.get(input.role, "the batch")] += value.nbytes
        # Whatever an update kernel reads, or an output gives to an input, counts as a gradient.
        border = program.graph.inputs + program.graph.outputs
        gradients = {memory_owner(border[place]) for update in program.updates for place in update.operands}
        leaving = zip(task.outputs, program.graph.outputs, strict=False)
        gradients.update(memory_owner(value) for output, value in leaving if output.owner)
        at = int(figures.memory.argmax())
        lines: Counter[str] = Counter()
        for value, life in figures.lives.items():
            if life.born <= at <= life.reads[-1] and value.node is not None:
                names = [self._value_names.get(original, "") for original, _ in program.origins.get(value, ())]
                if value in gradients or any(name.startswith(_GRADIENT) for name in names):
                    parts["gradients"] += value.nbytes
                elif value.node.op in WAITS:
                    parts["what collectives bring"] += value.nbytes
                else:
                    lines[os.path.basename(value.node.source)] += value.nbytes
        named = [(line, size) for line, size in lines.most_common(_NAMED_LINES) if line]
        parts.update({f"activations from {line}": size for line, size in named})
        parts["other activations" if named else "activations"] = figures.peak_bytes - parts.total()
        return {name: size for name, size in parts.most_common() if size > 0}


def _delayed(collective: Collective, seconds: float) -> Collective:
    stalls_at, stall_seconds = collective.stall
    return replace(collective, ends_at=collective.ends_at + seconds, stall=(stalls_at + seconds, stall_seconds))


def _loops(program: Program, figures: Estimate, depth: int = 0, offset: float = 0) -> Iterator[Pieces]:
    """Describe a program's loops at every depth. The program itself begins `offset` seconds into the step."""
    for node, begins in zip(program.graph.nodes, figures.clock, strict=False):
        if isinstance(loop := node.op, Loop):
            yield Pieces(loop.count, str(loop.subject), node.source, loop.flops, offset + begins, loop.seconds, depth)
            yield from _loops(loop.body, loop.figures, depth + 1, offset + begins)


def _value_names(task: Task) -> dict[Value, str]:
    """Name the values that a user would recognise: inputs, their casts and views, and the gradients of inputs."""
    graph = task.graph
    names = {value: input.name for input, value in zip(task.inputs, graph.inputs, strict=True)}
    parameters = {value for input, value in zip(task.inputs, graph.inputs, strict=True) if input.role is Role.PARAMETER}
    flows = {value: names[target] for target, value in graph.writes.items() if target in parameters}
    flows |= {value: output.owner for output, value in zip(task.outputs, graph.outputs, strict=True) if output.owner}
    for node in graph.nodes:
        if len(node.operands) == len(node.values) == 1 and node.operands[0] in names and _keeps_elements(node):
            names[node.values[0]] = names[node.operands[0]]
    for node in reversed(graph.nodes):
        if node.values and node.values[0] in flows and (_keeps_elements(node) or torch.Tag.pointwise in node.op.tags):
            flows |= {v: flows[node.values[0]] for v in node.operands if v.numel() == node.values[0].numel()}
    return {value: _GRADIENT + name for value, name in flows.items()} | names


def _keeps_elements(node: Node) -> bool:
    return _operator(node) in ("reshape", "permute", "_to_copy")


def _operator(node: Node | None) -> str:
    """Return the short name of a node's operator, such as `mm`."""
    return "a constant" if node is None else str(node.op).split(".")[1]


def _memory_curve(fitted: Fitted) -> list[tuple[float, int]]:
    """Reduce the memory held at each node to a few hundred points in time, keeping every peak."""
    clock, memory = np.array(fitted.estimate.clock), fitted.estimate.memory
    slots = np.floor(clock * _CURVE_POINTS / max(clock[-1], math.ulp(1)))
    firsts = np.unique(slots, return_index=True)[1]
    return [(float(t), int(size)) for t, size in zip(clock[firsts], np.maximum.reduceat(memory, firsts), strict=True)]

"""Describing a fitted program as a Plan."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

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

_CURVE_POINTS = 400
_NAMED_LINES = 3
_NOTABLE = 0.01
_GRADIENT = "The gradient of "


class Report:
    def __init__(self, task: Task, factors_of: Callable[[Node], Factors]) -> None:
        self._task, self._factors_of = task, factors_of
        self._names = _names(task)

    def plan(self, sharding: Sharding, fitted: Fitted, work: Work, **known: Any) -> Plan:
        """`known` holds the fields that only the search knows."""
        (program, figures, _), graph = fitted, self._task.graph
        collectives = self._collectives(program, figures, sharding, work)
        layouts, types = {}, {}
        for input, value, layout in zip(self._task.inputs, graph.inputs, self._shown_layouts(sharding), strict=True):
            for name in (input.name, *input.aliases) if input.is_named else ():
                layouts[name], types[name] = format_layout(layout, value.shape, sharding.mesh), str(value.type)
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
            **known,
        )

    def _collectives(self, program: Program, figures: Estimate, sharding: Sharding, work: Work) -> list[Collective]:
        """Those of a loop are there once for each pass."""
        timeline, collectives = figures.timeline, []
        for node, begins in zip(program.graph.nodes, figures.clock, strict=False):
            if isinstance(loop := node.op, Loop):
                in_a_pass = self._collectives(loop.body, loop.figures, sharding, work)
                for later in (begins + index * loop.seconds / loop.count for index in range(loop.count)):
                    collectives += [
                        replace(c, ends_at=c.ends_at + later, stall=(c.stall[0] + later, c.stall[1])) for c in in_a_pass
                    ]
            elif (transfer := program.transfers.get(node)) is not None:
                given = sum(value.nbytes for value in sent_by(node))
                collectives.append(
                    Collective(
                        transfer.kind,
                        transfer.axes,
                        given * ranks_along(sharding.mesh, transfer.axes) if transfer.kind == "all_gather" else given,
                        node.source,
                        work.transfer_seconds(transfer, node),
                        len(sent_by(node)),
                        self._reason(transfer, sharding),
                        timeline.ends[node],
                        timeline.stalls.get(node, (0.0, 0.0)),
                    )
                )
        return collectives

    def _repeated(self, sharding: Sharding, total: float) -> tuple[Repetition, ...]:
        mesh, spared = sharding.mesh, Counter[tuple[str, str, int]]()
        for node, strategy in zip(self._task.graph.nodes, sharding.strategies, strict=True):
            if flops := self._factors_of(node).rule.flops:
                sharing = ranks_along(mesh, set(strategy.used_axes))
                spared[_operator(node), node.source, mesh.size // sharing] += round(flops / sharing - flops / mesh.size)
        return tuple(Repetition(*what, flops) for what, flops in spared.most_common() if flops > _NOTABLE * total)

    def _shown_layouts(self, sharding: Sharding) -> list[Layout]:
        """Whole data is cut where it is first used, so that is the layout worth knowing."""
        task, pinned = self._task, pinned_layouts(self._task, sharding.mesh)
        shown = dict(zip(task.graph.inputs, sharding.held, strict=True))
        whole_data = {
            value
            for index, (input, value) in enumerate(zip(task.inputs, task.graph.inputs, strict=True))
            if input.role is Role.DATA and shown[value] == REPLICATED and index not in pinned
        }
        for node, strategy in zip(task.graph.nodes, sharding.strategies, strict=True):
            if node.op is not torch.ops.aten.permute.default and not whole_data.isdisjoint(node.operands):
                for operand, layout in zip(
                    node.operands, self._factors_of(node).operand_layouts(strategy), strict=True
                ):
                    if layout.splits and operand in whole_data:
                        shown[operand] = layout
                        whole_data.remove(operand)
        return list(shown.values())

    def _reason(self, transfer: CollectiveOp, sharding: Sharding) -> str:
        if transfer.kind == "broadcast":
            return "Replicas take the first one's value, since GPUs may round the same work differently."
        if transfer.kind == "permute":
            return "Ranks swap half of their positions, so that each has the same share of causal attention."
        if transfer.counted:
            return (
                "Rows go to their experts' ranks."
                if transfer.counted == "out"
                else "Rows come back from their experts."
            )
        if transfer.cause is None and transfer.kind == "all_to_all":
            return "Ranks tell each other how many rows they have for each expert."
        if transfer.cause is None:
            return "Ranks compare their checks of the batch before any state changes."
        value, before, after, reader = transfer.cause
        what = self._names.get(value) or f"The result of {_operator(value.node)}"
        if transfer.op != "sum":
            return f"{what}, {value.type}, is a {transfer.op} over a split dimension."
        now, then = (format_layout(layout, value.shape, sharding.mesh) for layout in (before, after))
        state = f"a sum with a term on each rank ({now})" if "reduce" in transfer.kind else f"split ({now})"
        who = "the step must leave it" if reader is None else f"{_operator(reader)} needs it"
        again = " Done a second time, to save the memory of keeping it." if transfer.is_repeat else ""
        return f"{what}, {value.type}, is {state}, and {who} as {then}.{again}"

    def _peak_parts(self, fitted: Fitted) -> dict[str, int]:
        (program, figures, _), task = fitted, self._task
        parts = Counter({"optimizer state": program.reserved})
        for input, value in zip(task.inputs, program.graph.inputs, strict=False):
            companion = "gradients" if input.name.endswith(".grad") else "optimizer state"
            kinds = {Role.PARAMETER: "parameters", Role.BUFFER: "buffers", Role.COMPANION: companion}
            parts[kinds.get(input.role, "the batch")] += value.nbytes
        border = program.graph.inputs + program.graph.outputs
        gradients = {memory_owner(border[place]) for update in program.updates for place in update.operands}
        leaving = zip(task.outputs, program.graph.outputs, strict=False)
        gradients.update(memory_owner(value) for output, value in leaving if output.owner)
        at = int(figures.memory.argmax())
        lines: Counter[str] = Counter()
        for value, life in figures.lives.items():
            if life.born <= at <= life.reads[-1] and value.node is not None:
                names = [self._names.get(original, "") for original, _ in program.origins.get(value, ())]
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


def _loops(program: Program, figures: Estimate, depth: int = 0, later: float = 0) -> Iterator[Pieces]:
    for node, begins in zip(program.graph.nodes, figures.clock, strict=False):
        if isinstance(loop := node.op, Loop):
            yield Pieces(loop.count, str(loop.subject), node.source, loop.flops, later + begins, loop.seconds, depth)
            yield from _loops(loop.body, loop.figures, depth + 1, later + begins)


def _names(task: Task) -> dict[Value, str]:
    """For inputs, for what is only a cast or a view of one, and for what flows into one's update."""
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
    return "a constant" if node is None else str(node.op).split(".")[1]


def _memory_curve(fitted: Fitted) -> list[tuple[float, int]]:
    clock, memory = np.array(fitted.figures.clock), fitted.figures.memory
    slots = np.floor(clock * _CURVE_POINTS / max(clock[-1], math.ulp(1)))
    firsts = np.unique(slots, return_index=True)[1]
    return [(float(t), int(size)) for t, size in zip(clock[firsts], np.maximum.reduceat(memory, firsts), strict=True)]

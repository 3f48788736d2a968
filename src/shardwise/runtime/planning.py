"""From a task to a lowered program and its Plan: searched, read from the cache, or given by the user."""

import json
import math
from typing import NamedTuple

import torch

from shardwise import cache
from shardwise.capture.walk import Role
from shardwise.errors import PlanError
from shardwise.layout.layout import REPLICATED, Layout
from shardwise.layout.mesh import Mesh
from shardwise.layout.text import format_layout
from shardwise.lowering.estimate import estimate
from shardwise.lowering.lower import lower
from shardwise.lowering.program import Program
from shardwise.planner.costs import Costs
from shardwise.planner.hardware import Hardware, format_bytes, parse_bytes
from shardwise.planner.pins import pinned_layouts
from shardwise.planner.plan import Collective, Plan, sharding_from_json, sharding_to_json
from shardwise.planner.search import search
from shardwise.planner.task import Sharding, Task
from shardwise.planner.verify import verify_sharding
from shardwise.rules.factors import factor_finder
from shardwise.runtime.options import Options
from shardwise.state.shards import Placement

# Seconds for a byte held, as multiples of one pass over it: each is tried until a plan fits in memory.
_BYTE_PRICES = (0, 1, 8, 64, 1024, 2**20)


class Planned(NamedTuple):
    plan: Plan
    program: Program
    sharding: Sharding
    placements: list[Placement | None]  # Of each input as it is passed.


class Planner:
    def __init__(self, task: Task, hardware: Hardware, in_flight: frozenset[int]) -> None:
        self._task, self._hardware, self._in_flight = task, hardware, in_flight
        self._factors_of = factor_finder()
        self._lowered: Planned | None = None

    def choose(self, options: Options, meshes: list[Mesh]) -> tuple[Sharding, float]:
        """The sharding to run, and the search's gap. In a job, one rank does this for all."""
        task = self._task
        if options.plan is not None:
            if options.plan.fingerprint != task.graph.fingerprint:
                raise PlanError(
                    "the saved plan is for another graph: the function, a shape, a dtype, the optimizer, train or "
                    "eval mode, or the version of torch or shardwise differs. Leave plan= out, or plan again."
                )
            verify_sharding(task, options.plan._sharding, self._factors_of)
            return options.plan._sharding, options.plan.gap
        rules = sorted({self._factors_of(node).rule.equation for node in task.graph.nodes})
        border = task.inputs, task.outputs, task.pins, task.given, task.wanted
        key = cache.code_version(), task.graph.fingerprint, rules, border, meshes, self._hardware, options.memory
        path = cache.entry("plans", *key)
        if (saved := cache.read(path)) is not None:
            data, gap = json.loads(saved)
            return sharding_from_json(data), gap
        sharding, gap = self._search(meshes, options.memory or parse_bytes(self._hardware.memory))
        cache.write(path, json.dumps([sharding_to_json(sharding), gap]).encode())
        return sharding, gap

    def _search(self, meshes: list[Mesh], budget: int | None) -> tuple[Sharding, float]:
        smallest = math.inf
        for multiple in _BYTE_PRICES:
            price = multiple / self._hardware.memory_bandwidth
            sharding, _, gap = search(self._task, meshes, self._hardware, self._factors_of, price)
            if budget is None or (peak := self.lowered(sharding, gap).plan.peak_bytes) <= budget:
                return sharding, gap
            smallest = min(smallest, peak)
        assert budget is not None
        raise PlanError(
            f"no plan that was found fits in {format_bytes(budget)} per rank on {meshes[0].size} ranks; the smallest "
            f"needs {format_bytes(smallest)}. Use more ranks, a smaller batch, or "
            f'memory="{math.ceil(smallest / 2**20)}MiB".'
        )

    def lowered(self, sharding: Sharding, gap: float) -> Planned:
        if self._lowered is None or self._lowered.sharding != sharding:
            costs = Costs(self._hardware, sharding.mesh)
            program = lower(self._task, sharding, costs, self._factors_of, self._in_flight)
            placements = [Placement.of(sharding.mesh, layout) for layout in sharding.arriving]
            self._lowered = Planned(self._report(sharding, program, costs, gap), program, sharding, placements)
        return self._lowered

    def _report(self, sharding: Sharding, program: Program, costs: Costs, gap: float) -> Plan:
        graph, figures = self._task.graph, estimate(program, costs)
        collectives = []
        for node in program.graph.nodes:
            if (transfer := program.transfers.get(node)) is not None:
                given = sum(value.nbytes for value in node.operands)
                ranks = math.prod(sharding.mesh.shape[axis] for axis in transfer.axes)
                size = given * ranks if transfer.kind == "all_gather" else given
                seconds = costs.transfer(transfer.kind, transfer.axes, given)
                collectives.append(
                    Collective(transfer.kind, transfer.axes, size, node.source, seconds, len(node.operands))
                )
        whole = {str(node.op) for node in graph.nodes if node.operands and not self._factors_of(node).has_rule}
        return Plan(
            sharding.mesh,
            self._layouts(sharding),
            collectives,
            figures.seconds,
            figures.waiting_seconds,
            figures.peak_bytes,
            figures.flops,
            sorted(whole),
            self._hardware,
            gap,
            graph.fingerprint,
            sharding,
        )

    def _layouts(self, sharding: Sharding) -> dict[str, str]:
        task = self._task
        first_read: dict[object, Layout] = {}
        for node, strategy in zip(task.graph.nodes, sharding.strategies, strict=True):
            if node.op is not torch.ops.aten.permute.default and any(v.node is None for v in node.operands):
                for operand, layout in zip(
                    node.operands, self._factors_of(node).operand_layouts(strategy), strict=True
                ):
                    if layout.splits:
                        first_read.setdefault(operand, layout)
        layouts = {}
        pinned = pinned_layouts(task, sharding.mesh)
        for index, (input, value, held) in enumerate(zip(task.inputs, task.graph.inputs, sharding.held, strict=True)):
            if input.role in (Role.PARAMETER, Role.BUFFER, Role.DATA):
                # Whole data is cut where it is used, so that is the layout worth knowing.
                cut_later = input.role is Role.DATA and held == REPLICATED and index not in pinned
                layout = first_read.get(value, held) if cut_later else held
                layouts.update(
                    dict.fromkeys((input.name, *input.aliases), format_layout(layout, value.shape, sharding.mesh))
                )
        return layouts

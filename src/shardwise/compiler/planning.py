"""From a trace to a scheduled program and its Plan: searched, read from the cache, or given by the user."""

import functools
import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

import torch

from shardwise import cache
from shardwise.compiler.dump import Dump, graph_text, guards_text, program_text
from shardwise.compiler.io_spec import IOSpec
from shardwise.compiler.memory.growth import room_to_grow
from shardwise.compiler.memory.loop_search import Batch
from shardwise.compiler.options import Options
from shardwise.compiler.pipeline import fit_and_schedule, lower
from shardwise.compiler.report import Report
from shardwise.compiler.rules.factors import factor_finder
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.search.costs import Costs
from shardwise.compiler.search.explain import explain_misfit
from shardwise.compiler.search.hardware import Hardware
from shardwise.compiler.search.plan import Plan, sharding_from_json, sharding_to_json
from shardwise.compiler.search.pricing import Prices
from shardwise.compiler.search.search import Search
from shardwise.compiler.search.task import Sharding, Task
from shardwise.compiler.search.verify import verify_sharding
from shardwise.compiler.spmd.program import Program
from shardwise.errors import PlanError
from shardwise.frontend.trace.trace import Trace
from shardwise.ir import ops
from shardwise.ir.layout.conditions import renamed
from shardwise.ir.layout.sizes import map_sizes
from shardwise.ir.roles import Role
from shardwise.stages import stage
from shardwise.units import parse_bytes

# What the unbounded plan's peak is made to cost, in multiples of its time. The higher ones are tried only to fit.
_MEMORY_PRICES = (1 / 2, 2, 8, 64, 2**10, 2**25)
_HIGHEST_PRICE_FOR_SPEED = 2
_GOOD_ENOUGH = 1.03  # Of the time with no budget.
_MUCH_RECOMPUTING = 0.05
_KEEPS_SAMPLES_APART = 64  # A price on moving activations, since that may rule out micro-batches.
_MUCH_WAITING = 0.03  # Of a step. Then a plan that gathers no weights may be faster than the search thinks.


T = TypeVar("T")


class Misfit(PlanError):
    """No plan keeps to the budget."""


class Team(Protocol):
    """The ranks that compile a step together, as a `Job` has them. There may be one."""

    rank: int

    def share(self, compute: Callable[[], T]) -> T: ...
    def collect(self, compute: Callable[[], T]) -> list[T]: ...
    def busy(self) -> AbstractContextManager[None]: ...


class Decision(NamedTuple):
    """All that a rank needs to build the same program as every other."""

    sharding: Sharding
    memory: int | None
    fuses: bool
    gap: float
    timed_out: bool


class Planned(NamedTuple):
    spec: IOSpec
    plan: Plan
    program: Program
    unbounded_bytes: int = 0  # What the peak and the time would be with no budget.
    unbounded_seconds: float = 0
    dump: Dump = Dump()

    @property
    def sharding(self) -> Sharding:
        return self.plan._sharding

    @property
    def work(self) -> Work:
        return Work(Costs(self.plan.hardware, self.plan.mesh))

    @property
    def fits(self) -> bool:
        return self.plan.peak_bytes <= (self.plan.memory or math.inf)

    @property
    def is_roomy(self) -> bool:
        """Whether it fits with no speed given up."""
        return self.fits and self.program.reach == math.inf and not self.plan.loops


def plan_step(
    trace: Trace,
    spec: IOSpec,
    options: Options,
    measure: Callable[[torch.device], Hardware],
    team: Team,
    meanwhile: Callable[[], object] = bool,
) -> Planned:
    """One rank decides for all, since solvers with a time limit disagree. The others call `meanwhile`."""
    dump, names = Dump(trace.name), [input.name for input in trace.inputs]
    dump.write("guards", lambda: guards_text(trace))
    dump.write("captured", lambda: graph_text(trace.captured.graph, names[: len(trace.captured.inputs)]))
    dump.write("normalised", lambda: graph_text(trace.graph, names))
    hardware = options.hardware or (options.plan.hardware if options.plan else measure(spec.device))
    if options.plan is not None and _only_its_layouts_fit(options.plan, spec):
        spec = spec._replace(task=replace(spec.task.with_state_unbound(), pins=options.plan.layouts))
        options = replace(options, plan=None, memory=options.memory or options.plan.memory)
    planner = Planner(spec, hardware)
    with stage(f"planning {trace.name} for {spec.meshes[0].size} ranks"):
        if team.rank:
            with team.busy(), suppress(Exception):  # A fault comes again where all ranks learn of it.
                meanwhile()
        decision = team.share(lambda: planner.choose(options))
        with team.busy():
            planned = planner.lowered(*decision)
    program = planned.program
    if decision.memory:
        room = room_to_grow(program, decision.fuses, decision.memory - planned.plan.peak_bytes)
        program.conditions = [*program.conditions, *room]
    names += ["<rank>"] * len(program.devices)
    dump.write("plan", lambda: str(planned.plan))
    dump.write("lowered", lambda: graph_text(program.unscheduled or program.graph, names))
    dump.write("scheduled", lambda: program_text(program, names))
    for name, graph in trace.history.items():
        dump.write_pass(name, functools.partial(graph_text, graph, names[: len(trace.inputs)]))
    for name, result in program.history:
        dump.write_pass(name, functools.partial(program_text, result, names))
    return planned._replace(dump=dump)


def _only_its_layouts_fit(plan: Plan, spec: IOSpec) -> bool:
    """Whether it is for these tensors, but may be for another path, or was traced without this kind of GPU."""
    graph = spec.task.graph
    named = zip(spec.task.inputs, graph.inputs, strict=True)
    types = {name: str(v.type) for input, v in named if input.is_named for name in (input.name, *input.aliases)}
    is_for_gpu = plan.hardware.device == spec.device.type != "cpu"
    reads = any(node.op is ops.read for node in graph.nodes)
    return (is_for_gpu or reads) and plan.fingerprint != graph.fingerprint and plan._types == types


class Planner:
    def __init__(self, spec: IOSpec, hardware: Hardware) -> None:
        self._spec, self._task, self._hardware = spec, spec.task, hardware
        self._factors_of, self._symbols = factor_finder(), spec.task.graph.symbols()
        self._report = Report(spec.task, self._factors_of)
        self._work_on = functools.cache(lambda mesh: Work(Costs(hardware, mesh)))
        self._best: tuple[Decision, Planned] | None = None

    def choose(self, options: Options) -> Decision:
        task, meshes, fuses = self._task, self._spec.meshes, options.backend == "inductor"
        if options.plan is not None:
            return self._follow(options.plan, options.memory or options.plan.memory, fuses)
        memory = options.memory or parse_bytes(self._hardware.memory)
        rules = sorted({(str(node.op), self._factors_of(node).rule.structure) for node in task.graph.nodes})
        limits = self._symbols, self._hardware, memory, fuses, options.search_seconds
        path = cache.entry("plans", cache.code_version(), self._spec.key, rules, task.pins, task.given, meshes, limits)
        if (saved := cache.read(path)) is not None:
            data, *rest = json.loads(saved)
            return Decision(sharding_from_json(data, self._symbols), *rest)

        def search(task: Task) -> tuple[Decision, Planned]:
            return self._search(Search(task, meshes, self._hardware, self._factors_of, limits[-1]), memory, fuses)

        try:
            self._best = search(task)
        except PlanError:  # State that an earlier program laid out is moved, if that is the only way to fit.
            if (unbound := task.with_state_unbound()).given == task.given:
                raise
            self._best = search(unbound)
        decision = self._best[0]
        cache.write(path, json.dumps([sharding_to_json(decision.sharding), *decision[1:]]).encode())
        return decision

    def lowered(
        self, sharding: Sharding, memory: int | None, fuses: bool, gap: float, timed_out: bool, is_thorough: bool = True
    ) -> Planned:
        """Takes the fields of a Decision. With a budget of 0 it gives the smallest program."""
        if self._best is not None and self._best[0] == (sharding, memory, fuses, gap, timed_out):
            return self._best[1]
        spec, work = self._spec, self._work_on(sharding.mesh)
        is_one_piece = spec.first_gradient is None and not spec.leaving
        lowered = lower(self._task, sharding, self._factors_of, spec.in_flight, is_one_piece)
        fitted = fit_and_schedule(
            lowered, work, fuses, math.inf if memory is None else memory, _batch(self._task), spec.scratch, is_thorough
        )
        again = max(round(fitted.figures.flops - sum(map(work.flops, lowered.graph.nodes))), 0)
        known = {"memory": memory, "gap": gap, "timed_out": timed_out, "recomputed_flops": again}
        plan = self._report.plan(sharding._replace(symbols=tuple(self._symbols.values())), fitted, work, **known)
        free = fitted.unbounded or fitted.figures
        return Planned(self._spec, plan, fitted.program, free.peak_bytes, free.seconds)

    def _follow(self, plan: Plan, memory: int | None, fuses: bool) -> Decision:
        if plan.fingerprint != self._task.graph.fingerprint:
            raise PlanError(
                "the saved plan is for another graph: the function, a shape, a dtype, the device, the optimizer, train "
                "or eval mode, or the version of torch or shardwise differs. Plan again, or keep its layouts with "
                "mesh=plan.mesh, pins=plan.layouts."
            )
        sharding = map_sizes(plan._sharding, lambda size: renamed(size, self._symbols))
        verify_sharding(self._task, sharding, self._factors_of)
        decision = Decision(sharding, memory, fuses, plan.gap, plan.timed_out)
        self._best = decision, self.lowered(*decision)
        if memory and not self._best[1].fits:
            raise PlanError(explain_misfit(self._best[1].plan, memory, "the saved plan does not fit"))
        return decision

    def _search(self, search: Search, memory: int | None, fuses: bool) -> tuple[Decision, Planned]:
        """The search knows nothing of the peak, so memory is given a rising price until paying more gains nothing."""
        found = search.cheapest(Prices())
        tried = [Decision(found.sharding, memory, fuses, found.gap, found.timed_out)]
        best = tried[0], self.lowered(*tried[0], is_thorough=False)
        unit, fastest = found.cost / max(best[1].unbounded_bytes, 1), best[1].unbounded_seconds

        def best_after(prices: Prices) -> tuple[Decision, Planned]:
            found = search.cheapest(prices)
            if any(found.sharding == earlier.sharding for earlier in tried):
                return best
            tried.append(Decision(found.sharding, memory, fuses, found.gap, found.timed_out))
            return min(
                best, (tried[-1], self.lowered(*tried[-1], is_thorough=False)), key=lambda entry: _merit(entry[1])
            )

        plan = best[1].plan
        if self._hardware.overlaps and best[1].is_roomy and plan.waiting_seconds > _MUCH_WAITING * plan.seconds:
            best = best_after(Prices(hides_inputs=False))
        for multiple in _MEMORY_PRICES:
            is_good = multiple > _HIGHEST_PRICE_FOR_SPEED or best[1].plan.seconds <= _GOOD_ENOUGH * fastest
            if best[1].is_roomy or (best[1].fits and is_good):
                break
            best = best_after(Prices(multiple * unit))
        last = tried[-1]
        for multiple in (0, _HIGHEST_PRICE_FOR_SPEED):
            if best[1].fits and best[1].plan.recomputed_flops <= _MUCH_RECOMPUTING * best[1].plan.flops:
                break
            best = best_after(Prices(multiple * unit, urgent=_KEEPS_SAMPLES_APART))
        if memory and not best[1].fits:
            smallest = self.lowered(*last._replace(memory=0)).plan
            if smallest.peak_bytes > memory:
                raise Misfit(explain_misfit(smallest, memory, "no plan fits"))
            return last, self.lowered(*last)
        return best


def _batch(task: Task) -> Batch:
    data = [place for place, input in enumerate(task.inputs) if input.role is Role.DATA]
    return Batch(data, [place for place, input in enumerate(task.inputs) if input.gradient_of is not None])


def _merit(planned: Planned) -> tuple[bool, float]:
    """Lower is better: the fastest that fits, or else the smallest."""
    return (False, planned.plan.seconds) if planned.fits else (True, planned.plan.peak_bytes)

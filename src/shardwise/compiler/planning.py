"""From a trace to a scheduled program and its Plan.

The sharding is one that the user gave, or one from the disk cache, or else the result of a search. The search cannot
see a program's peak memory or how well its collectives are hidden. So it is run at several prices, each sharding that
it proposes is lowered and fitted to the budget, and the fastest that fits wins.
"""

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
from shardwise.compiler.search.search import Search, SearchResult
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

# The prices of memory that are tried in turn. At a price of 1, the peak of the first plan costs as much as its time.
_MEMORY_PRICES = (1 / 2, 2, 8, 64, 2**10, 2**25)
_HIGHEST_PRICE_FOR_SPEED = 2  # Higher prices are tried only while nothing fits.
_GOOD_ENOUGH = 1.03  # A plan that fits, and takes at most this multiple of the time with no budget, ends the search.
_MUCH_RECOMPUTING = 0.05  # If more of the arithmetic is recomputation, a plan with micro-batches may be faster.
_ACTIVATION_PENALTY = 64  # Collectives on activations may rule out micro-batches, so they then cost this much more.
_MUCH_WAITING = 0.03  # If more of a step is spent waiting, a plan that gathers no weights may be faster.

T = TypeVar("T")


class NoPlanFitsError(PlanError):
    """Raised when no plan keeps to the memory budget."""


class Team(Protocol):
    """The ranks that compile a step together, which may be only one. A `Job` is such a team."""

    rank: int

    def share(self, compute: Callable[[], T]) -> T:
        """Run `compute` on one rank, and return its result on all."""

    def collect(self, compute: Callable[[], T]) -> list[T]:
        """Run `compute` on every rank, and return all the results on each."""

    def busy(self) -> AbstractContextManager[None]:
        """Mark a block of long local work, during which this rank is not to be taken for stuck."""


class ShardingDecision(NamedTuple):
    """All that a rank needs to build the same program as every other."""

    sharding: Sharding
    memory: int | None
    fuses: bool  # Whether the back end fuses light operators.
    gap: float  # This and `timed_out` are as in `Plan`.
    timed_out: bool


class Planned(NamedTuple):
    """A step that has been planned: its scheduled program, and the Plan that describes it."""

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
    def fits_easily(self) -> bool:
        """Whether it fits with no speed given up to save memory."""
        return self.fits and self.program.reach == math.inf and not self.plan.loops


def plan_step(
    trace: Trace,
    spec: IOSpec,
    options: Options,
    measure: Callable[[torch.device], Hardware],
    team: Team,
    meanwhile: Callable[[], object] | None = None,
) -> Planned:
    """Choose a sharding for a traced step, and make its scheduled program. Every rank of the team must call this.

    One rank decides for all, since solvers with a time limit may disagree. The others call `meanwhile`. `measure`
    gives the hardware's speeds if the options do not.
    """
    dump = Dump(trace.name)
    _dump_trace(dump, trace)
    if options.hardware is not None:
        hardware = options.hardware
    elif options.plan is not None:
        hardware = options.plan.hardware
    else:
        hardware = measure(spec.device)
    if options.plan is not None and _can_only_reuse_layouts(options.plan, spec):
        spec = spec._replace(task=replace(spec.task.without_state_layouts(), pins=options.plan.layouts))
        options = replace(options, plan=None, memory=options.memory or options.plan.memory)

    planner = Planner(spec, hardware)
    with stage(f"planning {trace.name} for {spec.meshes[0].size} ranks"):
        if team.rank and meanwhile is not None:
            with team.busy(), suppress(Exception):  # Any error will come again later, where all ranks learn of it.
                meanwhile()
        decision = team.share(lambda: planner.choose(options))
        with team.busy():
            planned = planner.build(decision)
    if decision.memory:
        program = planned.program
        limits = room_to_grow(program, decision.fuses, decision.memory - planned.plan.peak_bytes)
        program.conditions = [*program.conditions, *limits]
    _dump_program(dump, trace, planned)
    return planned._replace(dump=dump)


def _dump_trace(dump: Dump, trace: Trace) -> None:
    names = [input.name for input in trace.inputs]
    dump.write("guards", lambda: guards_text(trace))
    dump.write("captured", lambda: graph_text(trace.captured.graph, names[: len(trace.captured.inputs)]))
    dump.write("normalised", lambda: graph_text(trace.graph, names))


def _dump_program(dump: Dump, trace: Trace, planned: Planned) -> None:
    program = planned.program
    trace_names = [input.name for input in trace.inputs]
    names = trace_names + ["<rank>"] * len(program.devices)
    dump.write("plan", lambda: str(planned.plan))
    dump.write("lowered", lambda: graph_text(program.unscheduled or program.graph, names))
    dump.write("scheduled", lambda: program_text(program, names))
    for name, graph in trace.history.items():
        dump.write_pass(name, functools.partial(graph_text, graph, trace_names))
    for name, result in program.history:
        dump.write_pass(name, functools.partial(program_text, result, names))


def _can_only_reuse_layouts(plan: Plan, spec: IOSpec) -> bool:
    """Whether a saved plan is for the same tensors but another graph, for a reason that is not the user's mistake.

    The step may take another branch on a tensor, or the plan may have been traced without this kind of GPU. Its layouts
    are then used as pins.
    """
    graph = spec.task.graph
    named = zip(spec.task.inputs, graph.inputs, strict=True)
    types = {name: str(v.type) for input, v in named if input.is_named for name in (input.name, *input.aliases)}
    is_for_gpu = plan.hardware.device == spec.device.type != "cpu"
    may_branch = any(node.op is ops.read for node in graph.nodes)
    return (is_for_gpu or may_branch) and plan.fingerprint != graph.fingerprint and plan._types == types


class _Candidate(NamedTuple):
    """A decision, with the program that it leads to."""

    decision: ShardingDecision
    planned: Planned


class Planner:
    """Plans one step. One rank calls `choose`, and then every rank calls `build` with its decision."""

    def __init__(self, spec: IOSpec, hardware: Hardware) -> None:
        self._spec = spec
        self._task = spec.task
        self._hardware = hardware
        self._factors_of = factor_finder()
        self._symbols = spec.task.graph.symbols()
        self._report = Report(spec.task, self._factors_of)
        self._work_on = functools.cache(lambda mesh: Work(Costs(hardware, mesh)))
        self._chosen: _Candidate | None = None  # Kept so that the rank which chose does not build it again.

    def choose(self, options: Options) -> ShardingDecision:
        """Take the sharding from the user's plan or from the disk cache, or else search for one and cache it."""
        task, meshes = self._task, self._spec.meshes
        fuses = options.backend == "inductor"
        if options.plan is not None:
            return self._follow_saved_plan(options.plan, options.memory or options.plan.memory, fuses)
        memory = options.memory or parse_bytes(self._hardware.memory)
        rules = sorted({(str(node.op), self._factors_of(node).rule.structure) for node in task.graph.nodes})
        limits = self._symbols, self._hardware, memory, fuses, options.search_seconds
        path = cache.entry("plans", cache.code_version(), self._spec.key, rules, task.pins, task.given, meshes, limits)
        if (saved := cache.read(path)) is not None:
            data, *rest = json.loads(saved)
            return ShardingDecision(sharding_from_json(data, self._symbols), *rest)

        def search_for(task: Task) -> _Candidate:
            search = Search(task, meshes, self._hardware, self._factors_of, options.search_seconds)
            return self._search(search, memory, fuses)

        try:
            self._chosen = search_for(task)
        except PlanError:  # State that an earlier program laid out is moved, if that is the only way to fit.
            unbound = task.without_state_layouts()
            if unbound.given == task.given:
                raise
            self._chosen = search_for(unbound)
        decision = self._chosen.decision
        cache.write(path, json.dumps([sharding_to_json(decision.sharding), *decision[1:]]).encode())
        return decision

    def build(self, decision: ShardingDecision, is_thorough: bool = True) -> Planned:
        """Lower a sharding, fit it to its budget, and describe the result. A budget of 0 gives the smallest program.

        `is_thorough` is as in `fit`.
        """
        if self._chosen is not None and self._chosen.decision == decision:
            return self._chosen.planned
        spec = self._spec
        work = self._work_on(decision.sharding.mesh)
        is_one_piece = spec.first_gradient is None and not spec.leaving
        lowered = lower(self._task, decision.sharding, self._factors_of, spec.in_flight, is_one_piece)
        budget = math.inf if decision.memory is None else decision.memory
        batch = _batch_inputs(self._task)
        fitted = fit_and_schedule(lowered, work, decision.fuses, budget, batch, spec.scratch, is_thorough)
        plan = self._report.plan(
            decision.sharding._replace(symbols=tuple(self._symbols.values())),
            fitted,
            work,
            memory=decision.memory,
            gap=decision.gap,
            timed_out=decision.timed_out,
            recomputed_flops=max(round(fitted.estimate.flops - sum(map(work.flops, lowered.graph.nodes))), 0),
        )
        unbounded = fitted.unbounded or fitted.estimate
        return Planned(spec, plan, fitted.program, unbounded.peak_bytes, unbounded.seconds)

    def _follow_saved_plan(self, plan: Plan, memory: int | None, fuses: bool) -> ShardingDecision:
        """Check that a saved plan is for this graph and keeps to the budget, and return its decision."""
        if plan.fingerprint != self._task.graph.fingerprint:
            raise PlanError(
                "the saved plan is for another graph: the function, a shape, a dtype, the device, the optimizer, train "
                "or eval mode, or the version of torch or shardwise differs. Plan again, or keep its layouts with "
                "mesh=plan.mesh, pins=plan.layouts."
            )
        sharding = map_sizes(plan._sharding, lambda size: renamed(size, self._symbols))
        verify_sharding(self._task, sharding, self._factors_of)
        decision = ShardingDecision(sharding, memory, fuses, plan.gap, plan.timed_out)
        planned = self.build(decision)
        self._chosen = _Candidate(decision, planned)
        if memory and not planned.fits:
            raise PlanError(explain_misfit(planned.plan, memory, "the saved plan does not fit"))
        return decision

    def _search(self, search: Search, memory: int | None, fuses: bool) -> _Candidate:
        """Search at plain prices, and then at other prices for as long as the best program leaves much to gain."""
        tried: list[ShardingDecision] = []

        def evaluate(found: SearchResult) -> _Candidate:
            decision = ShardingDecision(found.sharding, memory, fuses, found.gap, found.timed_out)
            tried.append(decision)
            return _Candidate(decision, self.build(decision, is_thorough=False))

        def improve(best: _Candidate, prices: Prices) -> _Candidate:
            found = search.cheapest(prices)
            if any(found.sharding == earlier.sharding for earlier in tried):
                return best
            return min(best, evaluate(found), key=_sort_key)

        first = search.cheapest(Prices())
        best = evaluate(first)
        unit_price = first.cost / max(best.planned.unbounded_bytes, 1)
        fastest = best.planned.unbounded_seconds

        # The search may have counted on hiding more of the weights' gathers than the schedule could.
        plan = best.planned.plan
        if self._hardware.overlaps and best.planned.fits_easily and plan.waiting_seconds > _MUCH_WAITING * plan.seconds:
            best = improve(best, Prices(hides_inputs=False))

        # Raise the price of memory until paying more gains nothing.
        for multiple in _MEMORY_PRICES:
            is_good = multiple > _HIGHEST_PRICE_FOR_SPEED or best.planned.plan.seconds <= _GOOD_ENOUGH * fastest
            if best.planned.fits_easily or (best.planned.fits and is_good):
                break
            best = improve(best, Prices(byte=multiple * unit_price))
        leanest = tried[-1]

        # Look for shardings that keep the samples apart, and so allow micro-batches.
        for multiple in (0, _HIGHEST_PRICE_FOR_SPEED):
            plan = best.planned.plan
            if best.planned.fits and plan.recomputed_flops <= _MUCH_RECOMPUTING * plan.flops:
                break
            best = improve(best, Prices(byte=multiple * unit_price, urgent=_ACTIVATION_PENALTY))

        if not memory or best.planned.fits:
            return best
        smallest = self.build(leanest._replace(memory=0)).plan
        if smallest.peak_bytes > memory:
            raise NoPlanFitsError(explain_misfit(smallest, memory, "no plan fits"))
        return _Candidate(leanest, self.build(leanest))


def _batch_inputs(task: Task) -> Batch:
    data = [place for place, input in enumerate(task.inputs) if input.role is Role.DATA]
    return Batch(data, [place for place, input in enumerate(task.inputs) if input.gradient_of is not None])


def _sort_key(candidate: _Candidate) -> tuple[bool, float]:
    """Sort the candidates that fit first, by their time, and then the others, by their peak."""
    planned = candidate.planned
    return (False, planned.plan.seconds) if planned.fits else (True, planned.plan.peak_bytes)

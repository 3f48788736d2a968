"""The program tables of a compiled function, for real and for simulated ranks.

When no existing program serves a call, these tables trace the function, plan it and compile it. `dispatch.py` shows
when each of their methods is called. A *layer* is a module that is compiled on its own, because the function that calls
it runs as Python (see `fallback/descent.py`).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from shardwise.backends.simulator import Simulation
from shardwise.comm.devices import device_sharers
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job, current_job, job_size
from shardwise.compiler.compilation import Compilation, compile_step
from shardwise.compiler.io_spec import IOSpec
from shardwise.compiler.options import Options
from shardwise.compiler.pipeline import normalise_step
from shardwise.compiler.planning import NoPlanFitsError, Planned, plan_step
from shardwise.compiler.rules.rule import rules_version
from shardwise.compiler.search.task import Task
from shardwise.errors import PlanError, RankError
from shardwise.frontend.cache import MOST_TRACES
from shardwise.frontend.call import Args, Call, CallState, Kwargs
from shardwise.frontend.guards.signature import Signature, SignatureKey
from shardwise.frontend.reasons import condition_text
from shardwise.frontend.stats import Stats
from shardwise.frontend.trace.accumulation import SpareMemory
from shardwise.frontend.trace.captured import Captured, Target
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.layout.conditions import broken
from shardwise.ir.roles import Role
from shardwise.runtime.arguments.forms import spec_of
from shardwise.runtime.arguments.parts import count_as_equal, exchange_counts
from shardwise.runtime.arguments.real import RankShards
from shardwise.runtime.arguments.shards import Shards
from shardwise.runtime.arguments.simulated import SimulatedShards
from shardwise.runtime.dispatch import ProgramTable, SizesFixed, prepare_to_run
from shardwise.runtime.measure import job_hardware, local_hardware
from shardwise.runtime.module_order_check import check_module_order
from shardwise.runtime.traces import Traces
from shardwise.stages import stage
from shardwise.tensor import gradients
from shardwise.tensor.gather import is_split

T = TypeVar("T", Compilation, Planned)

# The options that must be equal on all ranks.
_SETTINGS = ("mesh", "pins", "outputs", "memory", "hardware", "plan", "reduce_dtype", "dynamic", "optimizer")


class Compilations:
    """The programs that have been compiled for the current job. Layers that look alike share one such list."""

    def __init__(self) -> None:
        self.known: list[Compilation] = []  # The most recently used comes first.
        self._job: Job | None = None
        self._rules = rules_version()
        # The job before this one, with its programs. A remote worker goes back and forth between its cluster's job and
        # one of its own. If it forgot the cluster's programs meanwhile, it would compile while the other ranks run.
        self._previous: tuple[Job | None, list[Compilation]] = None, []

    def switch_to(self, job: Job) -> None:
        """Make `known` the programs of that job."""
        if job is self._job:
            return
        previous_job, previous_programs = self._previous
        self._previous = self._job, self.known
        self._job = job
        self.known = previous_programs if previous_job is job else []

    def forget_outdated(self) -> None:
        """Drop all programs if a sharding rule has changed since they were made."""
        if self._rules != rules_version():
            self._rules = rules_version()
            self.known = []
            self._previous = None, []

    def note_use(self, compilation: Compilation) -> None:
        """Move the program to the front of `known`, and drop the least recently used if there are too many."""
        if not self.known or self.known[0] is not compilation:
            self.known = [compilation, *(other for other in self.known if other is not compilation)][:MOST_TRACES]


class LayerContext(NamedTuple):
    """What a layer is given by the function that calls it: programs to share, and its part of the memory budget."""

    compilations: Compilations
    # Returns the budgets to plan within, smallest first. The first that can be met is used. If the flag `is_frugal` is
    # set, they leave out the room that the layer needs only briefly.
    budgets: Callable[[Task, bool], Sequence[int | None]]
    # Returns how many bytes the layer's forward may keep for its backward.
    room_to_keep: Callable[[], float] = lambda: math.inf
    # Returns layouts for the parameters that a plan leaves whole, although the other layers need that memory.
    splits: Callable[[Planned], dict[str, str]] = lambda planned: {}


class Programs(ProgramTable):
    """The table of a function that runs on the ranks of the current job.

    If `then` is given, it is called with the function's result and signature, and is traced as part of the step.
    """

    def __init__(
        self,
        function: Callable[..., object],
        options: Options,
        then: Callable[[object, Signature], None] | None = None,
        stats: Stats | None = None,
        layer: LayerContext | None = None,
    ) -> None:
        self.layer = layer
        self._shared = layer.compilations if layer else Compilations()
        self._options = options
        self.stats = stats or Stats()
        self._alone = Job(alone=True)  # For work that involves no other rank.
        self._module = function if isinstance(function, torch.nn.Module) else None
        device = options.hardware.device if options.hardware else "cpu"
        with_backward = self._module is not None and not then
        self._new_traces = partial(
            Traces,
            function,
            self.stats,
            device,
            with_backward,
            then,
            options.variables,
            ignores_unread=True,
            falls_back=not options.fullgraph,
            is_layer=layer is not None,
        )
        self._start_afresh()
        self.name = self._traces.name

    def _trace_of(self, name: str, captured: Captured, key: SignatureKey) -> Trace:
        """Normalise a newly captured graph. A subclass may add passes of its own."""
        return normalise_step(name, captured, key)

    def _start_afresh(self) -> None:
        """Begin with an empty trace cache, and drop the programs that follow outdated sharding rules."""
        self._rules, self._traces = rules_version(), self._new_traces()
        self._traces.normalise = self._trace_of
        self.paths = self._traces.paths
        self._planned_alone: dict[str, Planned] = {}
        self._shared.forget_outdated()

    @property
    def traces(self) -> Traces:
        """The function's trace cache. It is emptied whenever a sharding rule has changed."""
        if self._rules != rules_version():
            self._start_afresh()
        return self._traces

    @property
    def _compilations(self) -> list[Compilation]:
        return self._shared.known

    def job(self) -> Job:
        job = current_job()
        wanted = self._options.ranks(job.size)
        if wanted != job.size:
            raise PlanError(
                f"the mesh has {wanted} ranks, but this job has {job.size}. Start {wanted} with torchrun or "
                'sw.spawn, or leave mesh out. With no job, .plan(...), .check(...) and backend="simulator" take '
                "any mesh."
            )
        self._shared.switch_to(job)
        return job

    def note_call(self) -> None:
        self.stats.calls += 1

    def find(self, args: Args, kwargs: Kwargs, job: Job, call_state: CallState) -> Call:
        return self.traces.find(args, kwargs, partial(exchange_counts, job=job), job.busy, True, call_state)

    def find_alone(self, args: Args, kwargs: Kwargs, runs: bool = False, call_state: CallState | None = None) -> Call:
        """Like `find`, but without communication: every rank is taken to bring as many rows as this one."""
        count_rows = partial(count_as_equal, ranks=self._options.ranks(job_size()))
        return self.traces.find(args, kwargs, count_rows, nullcontext, runs, call_state)

    def lookup(self, call: Call) -> Compilation | None:
        with self._fixing_sizes_on_error(call):
            spec = self._spec(call, job_size())
        if self._options.plan is not None:  # A saved plan decides all layouts, whatever they are now.
            spec = spec._replace(task=spec.task.without_state_layouts())
        return next((known for known in self._compilations if known.serves(spec) and known.holds_at(call.sizes)), None)

    def compile(self, call: Call, job: Job) -> Compilation:
        if self._module is not None and self.layer is None and job.size > 1:
            check_module_order(self._module, job)
        call = call.for_planning()
        with self._fixing_sizes_on_error(call):
            spec = self._keeping_state_layouts(self._spec(call, job.size))
            measure = partial(job_hardware, job, sharers=device_sharers(job, spec.device))
            again = partial(self._compiling_again, job)
            compilation = self._within_budget(
                spec, lambda spec, options: compile_step(call.trace, spec, options, measure, job, again, job_size())
            )
        prepare_to_run(compilation, job)
        if self._options.plan is None:
            self.stats.plans += 1
        self._note_program(call, compilation)
        return compilation

    def planned_call(self, args: Args, kwargs: Kwargs, call_state: CallState | None = None) -> tuple[Call, Planned]:
        """Trace and plan a call without running it and without communication, as `.plan` and `.check` need."""
        with suppress(SizesFixed):
            call = self.find_alone(args, kwargs, False, call_state)
            return call, self.plan_alone(call)
        call = self.find_alone(args, kwargs, False, call_state)  # Again, with fixed sizes.
        return call, self.plan_alone(call)

    def plan_alone(self, call: Call) -> Planned:
        """Return the plan of the program that would run the call. If there is none, plan without the other ranks."""
        if (compilation := self.lookup(call)) is not None:
            return compilation.planned
        call = call.for_planning()
        spec = self._keeping_state_layouts(self._spec(call, job_size()))
        key = repr((spec.key, spec.task.given, spec.meshes, call.signature.symbols()))
        if key not in self._planned_alone:
            with self._fixing_sizes_on_error(call):
                planned = self._within_budget(
                    spec, lambda spec, options: plan_step(call.trace, spec, options, local_hardware, self._alone)
                )
            self._planned_alone = dict([*self._planned_alone.items(), (key, planned)][-MOST_TRACES:])
            if self._options.plan is None:
                self.stats.plans += 1
        return self._planned_alone[key]

    def _within_budget(self, spec: IOSpec, plan: Callable[[IOSpec, Options], T]) -> T:
        """Call `plan`. For a layer, do so with the smallest of its budgets in which a plan fits."""
        if self.layer is None:
            return plan(spec, self._options)
        layer = self.layer

        def first_that_fits(spec: IOSpec, is_frugal: bool) -> T:
            *smaller, largest = layer.budgets(spec.task, is_frugal)
            for memory in smaller:
                with suppress(NoPlanFitsError):
                    return plan(spec, replace(self._options, memory=memory))
            return plan(spec, replace(self._options, memory=largest))

        found = first_that_fits(spec, is_frugal=False)
        if splits := layer.splits(found if isinstance(found, Planned) else found.planned):
            spec = spec._replace(task=replace(spec.task, given=splits | spec.task.given))
            found = first_that_fits(spec, is_frugal=False)
        if isinstance(found, Compilation) and found.kept_bytes > layer.room_to_keep():
            found = first_that_fits(spec, is_frugal=True)
        return found

    def _spec(self, call: Call, ranks: int) -> IOSpec:
        """Tell the compiler in which layouts the call's tensors come, and in which its outputs are wanted."""
        spec = spec_of(call, self._options, ranks)
        if self.layer is None:
            return spec
        return spec._replace(task=replace(spec.task, compares_samples=True))

    def _keeping_state_layouts(self, spec: IOSpec) -> IOSpec:
        """Make a further program with symbolic sizes keep the state's layouts, even of parameters that are whole.

        The spec has the layouts of sharded state already, but would leave the planner free to split the rest.
        """
        earlier = [known.planned for known in self._compilations if known.planned.spec.trains == spec.trains]
        if not earlier or not spec.task.graph.sizes():
            return spec
        layouts = zip(earlier[0].spec.task.inputs, earlier[0].sharding.arriving, strict=True)
        whole = {input.name: "R" for input, layout in layouts if input.role is Role.PARAMETER and not layout.splits}
        return spec._replace(task=replace(spec.task, given=whole | spec.task.given))

    @contextmanager
    def _fixing_sizes_on_error(self, call: Call) -> Iterator[None]:
        """If the block fails for a call with symbolic sizes, give those up and raise `SizesFixed`.

        What fails for symbols, such as a pin or a user's rule, may well work for numbers.
        """
        try:
            yield
        except Exception as error:
            if not call.sizes or isinstance(error, (RankError, NoPlanFitsError)) or self._options.plan is not None:
                raise
            self.traces.fix_sizes(error)
            raise SizesFixed from error

    @contextmanager
    def _compiling_again(self, job: Job, reason: str) -> Iterator[None]:
        """Count and report a block in which the back end compiles an existing program for other sizes."""
        self.stats.programs += 1
        self.stats.reasons.append(reason)
        with job.busy(), stage(f"compiling {self.name} for other sizes"):
            yield

    def _note_program(self, call: Call, compilation: Compilation) -> None:
        """Count a new program, and record why it was needed and how much of its budget it leaves."""
        self.stats.programs += 1
        planned = compilation.planned
        for known in self._compilations:
            if known.planned.spec.key != planned.spec.key:
                continue
            if outgrown := broken(known.planned.program.conditions, call.sizes):
                self.stats.reasons.append(f"a change in {condition_text(outgrown, call.signature)}")
                break
        effects = call.trace.captured.effects
        leaves_grads = any(effect.target in (Target.GRAD, Target.ADDED_TO_GRAD) for effect in effects)
        if self._module is None and leaves_grads:
            self._note_spare_room(planned)

    def _note_spare_room(self, planned: Planned) -> None:
        """Tell the trace cache how much more state fits beside a program that leaves gradients behind.

        The next call will find those gradients, and perhaps new optimizer state. If they fit, the same program can
        serve it. The room is counted in bytes of whole tensors that are split as the gradients are.
        """
        task, plan = planned.spec.task, planned.plan
        whole_bytes = local_bytes = 0
        for output, whole, local in zip(task.outputs, task.graph.outputs, planned.program.graph.outputs, strict=False):
            if output.owner:
                whole_bytes += whole.nbytes
                local_bytes += local.nbytes
        if local_bytes:
            spare = ((plan.memory or math.inf) - plan.peak_bytes) * whole_bytes / local_bytes
            self.traces.room = SpareMemory(frozenset(input.name for input in task.inputs), spare)

    def note_use(self, compilation: Compilation) -> None:
        self._traces.remember_call()
        self._shared.note_use(compilation)

    def shards(self, call: Call, compilation: Compilation, job: Job) -> Shards:
        if self._module is not None and job.size > 1 and torch.is_grad_enabled():
            # The caller's eager code may give these parameters gradients too, which the ranks must then combine.
            is_local = bool(compilation.planned.spec.local_outputs)
            for input, tensor in zip(call.trace.inputs, call.inputs(), strict=True):
                if input.role is Role.PARAMETER and (is_local or not (tensor.is_cpu or is_split(tensor))):
                    gradients.watch(tensor, is_local, sets_aside=True)
        return RankShards(call, compilation, self._options, job)

    def identity(self, call: Call) -> dict[str, str]:
        """Return the options and a hash of the graph. The hash comes last, as the least helpful difference to show."""
        settings = {f"sw.compile's {name}": repr(getattr(self._options, name)) for name in _SETTINGS}
        places = {input.name: index for index, input in enumerate(call.trace.inputs)}
        receivers = [(how, places.get(name)) for name, how in call.trace.captured.receivers()]
        return settings | {"the program": token_of(call.trace.graph.fingerprint, receivers).hex()}


class SimulatedPrograms(Programs):
    """The table for `backend="simulator"`. This process plays every rank, whatever job it is in."""

    shards_state = False

    def job(self) -> Job:
        return self._alone

    def find(self, args: Args, kwargs: Kwargs, job: Job, call_state: CallState) -> Call:
        return self.find_alone(args, kwargs, True, call_state)

    def compile(self, call: Call, job: Job) -> Compilation:
        compilation = Compilation(self.name, self.plan_alone(call), Simulation, job, Simulation)
        self._note_program(call, compilation)
        return compilation

    def shards(self, call: Call, compilation: Compilation, job: Job) -> Shards:
        return SimulatedShards(call, compilation)

"""From a trace to code that runs."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial

import torch

from shardwise.backends import eager, inductor
from shardwise.backends.aliasing import Runner
from shardwise.backends.cpu.building import own_kernels
from shardwise.backends.cpu.choice import Kernels, fastest_kernels
from shardwise.backends.executable import Executable, Pausing, Runnable, graphs_of
from shardwise.backends.script import script_of
from shardwise.backends.translation import without_lines
from shardwise.comm import interrupts
from shardwise.compiler.dump import program_text
from shardwise.compiler.io_spec import IOSpec
from shardwise.compiler.options import Options
from shardwise.compiler.planning import Planned, Team, plan_step
from shardwise.compiler.probe import probe_of
from shardwise.compiler.schedule.split import ForwardBackward, paused
from shardwise.compiler.search.hardware import Hardware
from shardwise.compiler.search.pins import pinned_layouts
from shardwise.compiler.spmd.program import Program
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.graph import Graph
from shardwise.ir.layout.conditions import broken
from shardwise.ir.layout.layout import REPLICATED
from shardwise.ir.layout.sizes import Sizes
from shardwise.ir.roles import STATE, Role
from shardwise.stages import stage
from shardwise.tensor.shards import Placement

Build = Callable[[Program], Runnable]


def compile_step(
    trace: Trace,
    spec: IOSpec,
    options: Options,
    measure: Callable[[torch.device], Hardware],
    team: Team,
    again: inductor.Again = nullcontext,
) -> "Compilation":
    on_cpu = spec.device.type == "cpu"
    if options.backend == "inductor" and not all(team.collect(lambda: inductor.can_compile(spec.device.type))):
        options = replace(options, backend="eager")
    writes_cpp = options.backend == "inductor" and on_cpu
    planned = plan_step(trace, spec, options, measure, team, own_kernels if writes_cpp else bool)
    kernels = team.share(lambda: fastest_kernels(has_compiler=True)) if writes_cpp else Kernels(has_compiler=True)

    def runner(graph: Graph, any_length: bool) -> Runner:
        if options.backend == "eager":
            return eager.interpreter(graph)
        show = partial(planned.dump.write, "update-code" if any_length else "code")
        return inductor.compiler(graph, any_length, kernels, show=show, again=again)

    def build(program: Program) -> Executable:
        """If it fails on one rank, it fails on all."""
        made: list[Executable] = []

        def make() -> None:
            script = script_of(program.graph, shares_layers=options.backend == "inductor")
            if options.backend == "inductor":
                inductor.generate_together(graphs_of(program, script), kernels)
            made.append(Executable(program, team.rank, runner, script))

        team.collect(make)
        return made[0]

    def interpret(program: Program) -> Executable:
        return Executable(program, team.rank, lambda graph, _: eager.interpreter(graph))

    return Compilation(trace.name, planned, build, team, interpret)


class Compilation:
    """A planned step, ready to run. For a module, `program` and `executable` are only the forward."""

    def __init__(self, name: str, planned: Planned, build: Build, team: Team, interpret: Build | None = None) -> None:
        self.name, self.planned, self._build, self._team = name, planned, build, team
        spec, sharding = planned.spec, planned.sharding
        self.placements = [Placement.of(sharding.mesh, layout) for layout in sharding.arriving]
        self.idle = _idle_state(planned)
        self._backwards: dict[tuple[int, ...], tuple[Runnable, list[int]]] = {}
        self.backward_programs: dict[tuple[int, ...], Program] = {}
        self.program, self.parts = planned.program, None
        if spec.first_gradient is not None:
            with team.busy():
                self.parts = ForwardBackward(planned.program, spec.task, spec.first_gradient, planned.work)
            self.program = self.parts.first
            planned.dump.write("forward", lambda: program_text(self.program))
        self.pauses = bool(not self.parts and spec.leaving and self.program.unscheduled is not None)
        self.probe, self.is_built = probe_of(planned) if interpret else None, False
        self.probing = interpret(self.probe.program) if interpret and self.probe else None
        if self.probe is None:
            self.executable  # noqa: B018

    @cached_property
    def executable(self) -> Runnable:
        """With a probe it is built at the first run, so that a path which that rules out is never compiled."""
        with interrupts.allowed(), stage(f"compiling {self.name}"):
            executable, self.is_built = self._built(self.program, self.planned.spec.leaving * self.pauses), True
        return executable

    @cached_property
    def fingerprint(self) -> str:
        """Equal on ranks that run the same transfers and work, on the same parts of the same tensors."""
        program, sharding = self.planned.program, self.planned.sharding
        updates = [(update.kernel.fingerprint, update.operands) for update in program.updates]
        return repr((without_lines(program.graph)[0].fingerprint, updates, sharding.arriving, sharding.outputs))

    def backward(self, outputs: tuple[int, ...]) -> tuple[Runnable, list[int]]:
        """As `ForwardBackward.backward`. Which outputs get a gradient is known only then, so it is compiled then."""
        assert self.parts is not None
        if outputs not in self._backwards:
            with stage(f"compiling the backward of {self.name}"):
                with self._team.busy():
                    program, gives = self.parts.backward(outputs)
                self.backward_programs[outputs] = program
                self.planned.dump.write("backward", lambda: program_text(program))
                leaving = self.planned.spec.leaving
                urgent = [place for place, output in enumerate(gives) if output in leaving]
                self._backwards[outputs] = self._built(program, urgent), gives
        return self._backwards[outputs]

    @property
    def kept_bytes(self) -> int:
        """What a module's forward makes for its backward."""
        if self.parts is None:
            return 0
        made = self.program.graph.outputs[self.planned.spec.first_gradient :]
        return sum(value.nbytes for value in made)

    def holds_at(self, sizes: Sizes) -> bool:
        return not sizes or broken(self.planned.program.conditions, sizes) is None

    def serves(self, spec: IOSpec) -> bool:
        """Whether it is for this graph, and takes sharded inputs as they are. Whole state can be sharded for it."""
        task, own = spec.task, self.planned.spec
        if task.graph.fingerprint != own.task.graph.fingerprint or (spec.key, spec.device) != (own.key, own.device):
            return False
        mesh, arriving, *_ = self.planned.sharding
        if mesh.shape not in [allowed.shape for allowed in spec.meshes]:
            return False
        task = replace(task, graph=own.task.graph)  # Its symbols are those of the layouts.
        given, pinned = task.given_layouts(mesh), pinned_layouts(task, mesh)
        return all(
            given.get(index, REPLICATED) == layout or (input.role in STATE and (index in pinned or index not in given))
            for index, (input, layout) in enumerate(zip(task.inputs, arriving, strict=True))
            if input.role is not Role.RANDOM_KEY and input.gradient_of is None and index not in self.idle
        )

    def _built(self, program: Program, urgent: list[int]) -> Runnable:
        """It pauses when the `urgent` outputs are ready. A package's native code cannot be cut."""
        if not urgent or program.unscheduled is None:
            return self._build(program)
        with self._team.busy():
            parts = paused(program, urgent, self.planned.work)
        self.planned.dump.write("before-the-pause", lambda: program_text(parts.first))
        self.planned.dump.write("after-the-pause", lambda: program_text(parts.rest))
        return Pausing(parts, self._build)


def _idle_state(planned: Planned) -> frozenset[int]:
    """The state that the step never looks at, and that has no pin. It may have any layout."""
    task, graph = planned.spec.task, planned.spec.task.graph
    if not graph.nodes:  # A package's.
        return frozenset()
    used = {*graph.users(), *graph.outputs, *graph.writes, *graph.writes.values()}
    owners, pinned = {output.owner for output in task.outputs}, pinned_layouts(task, planned.sharding.mesh)
    return frozenset(
        index
        for index, (input, value) in enumerate(zip(task.inputs, graph.inputs, strict=True))
        if input.role in STATE and value not in used and index not in pinned and input.name not in owners
    )

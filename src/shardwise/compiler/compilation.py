"""From a trace to code that runs: planning the step, and handing its program to a back end."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial

import torch

from shardwise.backends import eager, inductor
from shardwise.backends.aliasing import Runner
from shardwise.backends.cpu.building import built_library
from shardwise.backends.cpu.choice import Kernels, fastest_kernels
from shardwise.backends.executable import Executable, Runnable, TwoPartRunner, graphs_of
from shardwise.backends.repeats import CompileCosts
from shardwise.backends.script import script_of
from shardwise.backends.translation import strip_source_lines
from shardwise.comm import interrupts
from shardwise.compiler.dump import program_text
from shardwise.compiler.io_spec import IOSpec
from shardwise.compiler.options import Options
from shardwise.compiler.planning import Planned, Team, plan_step
from shardwise.compiler.probe import make_probe
from shardwise.compiler.schedule.split import ForwardBackward, split_at_outputs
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

Build = Callable[[Program], Runnable]  # Makes a program ready to run.


def compile_step(
    trace: Trace,
    spec: IOSpec,
    options: Options,
    measure: Callable[[torch.device], Hardware],
    team: Team,
    again: inductor.RecompileScope = nullcontext,
    ranks: int = 1,
) -> "Compilation":
    """Plan a traced step and generate its code. Every rank of the team must call this.

    If Inductor cannot compile on some rank, all ranks use the eager back end. `measure` is as in `plan_step`.
    `ranks` is how many processes are likely to compile the same program now, if that is more than the team.
    """
    on_cpu = spec.device.type == "cpu"
    if options.backend == "inductor" and not all(team.collect(lambda: inductor.can_compile(spec.device.type))):
        options = replace(options, backend="eager")
    writes_cpp = options.backend == "inductor" and on_cpu
    meanwhile = partial(built_library, "tiles") if writes_cpp else None
    planned = plan_step(trace, spec, options, measure, team, meanwhile)
    kernels = team.share(fastest_kernels) if writes_cpp else Kernels()

    def runner(graph: Graph, any_length: bool) -> Runner:
        if options.backend == "eager":
            return eager.interpreter(graph)
        show = partial(planned.dump.write, "update-code" if any_length else "code")
        return inductor.compiler(graph, any_length, kernels, show=show, again=again)

    def build(program: Program) -> Executable:
        """Generate a program's code. If that fails on one rank, it fails on all."""
        made: list[Executable] = []

        def make() -> None:
            costs = CompileCosts(ranks=max(ranks, program.mesh.size)) if options.backend == "inductor" else None
            script = script_of(program.graph, costs)
            if options.backend == "inductor":
                inductor.generate_together(graphs_of(program, script), kernels)
            made.append(Executable(program, team.rank, runner, script))

        team.collect(make)
        return made[0]

    def interpret(program: Program) -> Executable:
        return Executable(program, team.rank, lambda graph, _: eager.interpreter(graph))

    return Compilation(trace.name, planned, build, team, interpret)


class Compilation:
    """A planned step, ready to run. For a module, `program` and `executable` are only the forward.

    Attributes:
        placements: How each input must be laid out when it is passed in.
        idle: The indices of the state that the step never looks at, and that may therefore have any layout.
        parts: For a module, the joint program cut into forward and backward.
        pauses: Whether the program stops once its arguments' gradients are ready, so that they can be sent on early.
        probe: The part of the step that finds its cheap data-dependent scalars, if any. `probe_runner` runs it.
    """

    def __init__(self, name: str, planned: Planned, build: Build, team: Team, interpret: Build | None = None) -> None:
        self.name = name
        self.planned = planned
        self._build = build
        self._team = team
        spec, sharding = planned.spec, planned.sharding
        self.placements = [Placement.of(sharding.mesh, layout) for layout in sharding.arriving]
        self.idle = _idle_state(planned)
        self._backwards: dict[tuple[int, ...], tuple[Runnable, list[int]]] = {}
        self.backward_programs: dict[tuple[int, ...], Program] = {}
        self.program = planned.program
        self.parts: ForwardBackward | None = None
        if spec.first_gradient is not None:
            with team.busy():
                self.parts = ForwardBackward(planned.program, spec.task, spec.first_gradient, planned.work)
            self.program = self.parts.first
            planned.dump.write("forward", lambda: program_text(self.program))
        self.pauses = self.parts is None and bool(spec.leaving) and self.program.unscheduled is not None
        self.is_built = False
        self.probe = make_probe(planned) if interpret else None
        self.probe_runner = interpret(self.probe.program) if interpret and self.probe else None
        if self.probe is None:
            self.executable  # noqa: B018  Reading it builds it.

    @cached_property
    def executable(self) -> Runnable:
        """The program's code.

        If there is a probe, it is built only at the first run, so that a path which the probe rules out is never
        compiled.
        """
        urgent = self.planned.spec.leaving if self.pauses else []
        with interrupts.allowed(), stage(f"compiling {self.name}"):
            executable = self._build_with_pause(self.program, urgent)
            self.is_built = True
        return executable

    @cached_property
    def fingerprint(self) -> str:
        """A text that is equal on ranks that run the same collectives and work, on the same parts of the
        same tensors.
        """
        program, sharding = self.planned.program, self.planned.sharding
        updates = [(update.kernel.fingerprint, update.operands) for update in program.updates]
        return repr((strip_source_lines(program.graph)[0].fingerprint, updates, sharding.arriving, sharding.outputs))

    def backward(self, outputs: tuple[int, ...]) -> tuple[Runnable, list[int]]:
        """Return the code of a module's backward for the `outputs` that got a gradient, and which results it gives.

        Both are as in `ForwardBackward.backward`. It is compiled on first use, since only then are those outputs known.
        """
        assert self.parts is not None
        if outputs not in self._backwards:
            with stage(f"compiling the backward of {self.name}"):
                with self._team.busy():
                    program, gives = self.parts.backward(outputs)
                self.backward_programs[outputs] = program
                self.planned.dump.write("backward", lambda: program_text(program))
                leaving = self.planned.spec.leaving
                urgent = [place for place, output in enumerate(gives) if output in leaving]
                self._backwards[outputs] = self._build_with_pause(program, urgent), gives
        return self._backwards[outputs]

    @property
    def kept_bytes(self) -> int:
        """The size of the tensors that a module's forward saves for its backward."""
        if self.parts is None:
            return 0
        made = self.program.graph.outputs[self.planned.spec.first_gradient :]
        return sum(value.nbytes for value in made)

    def holds_at(self, sizes: Sizes) -> bool:
        """Whether the program's conditions hold for these values of the variable sizes."""
        return not sizes or broken(self.planned.program.conditions, sizes) is None

    def serves(self, spec: IOSpec) -> bool:
        """Whether this compilation can run a call: it is for that graph, and takes the sharded inputs as they are.

        State that is still whole is no obstacle, since it can be sharded to suit.
        """
        task, own = spec.task, self.planned.spec
        if task.graph.fingerprint != own.task.graph.fingerprint or (spec.key, spec.device) != (own.key, own.device):
            return False
        mesh, arriving = self.planned.sharding.mesh, self.planned.sharding.arriving
        if mesh.shape not in [allowed.shape for allowed in spec.meshes]:
            return False
        task = replace(task, graph=own.task.graph)  # The layouts are written in our own graph's symbols.
        given, pinned = task.given_layouts(mesh), pinned_layouts(task, mesh)
        for index, (input, layout) in enumerate(zip(task.inputs, arriving, strict=True)):
            if input.role is Role.RANDOM_KEY or input.gradient_of is not None or index in self.idle:
                continue
            can_be_moved = input.role in STATE and (index in pinned or index not in given)
            if not can_be_moved and given.get(index, REPLICATED) != layout:
                return False
        return True

    def _build_with_pause(self, program: Program, urgent: list[int]) -> Runnable:
        """Build a program so that it pauses when its `urgent` outputs are ready, if it has any.

        A package's program has no unscheduled graph and cannot be cut, so it never pauses.
        """
        if not urgent or program.unscheduled is None:
            return self._build(program)
        with self._team.busy():
            parts = split_at_outputs(program, urgent, self.planned.work)
        self.planned.dump.write("before-the-pause", lambda: program_text(parts.first))
        self.planned.dump.write("after-the-pause", lambda: program_text(parts.rest))
        return TwoPartRunner(parts, self._build)


def _idle_state(planned: Planned) -> frozenset[int]:
    """Return the indices of the state that the step never looks at, and that has no pin."""
    task, graph = planned.spec.task, planned.spec.task.graph
    if not graph.nodes:  # A program from a package comes without its graph.
        return frozenset()
    used = {*graph.users(), *graph.outputs, *graph.writes, *graph.writes.values()}
    owners = {output.owner for output in task.outputs}
    pinned = pinned_layouts(task, planned.sharding.mesh)
    return frozenset(
        index
        for index, (input, value) in enumerate(zip(task.inputs, graph.inputs, strict=True))
        if input.role in STATE and value not in used and index not in pinned and input.name not in owners
    )

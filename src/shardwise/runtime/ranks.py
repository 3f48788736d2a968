"""Running a call on the ranks of a job: agreeing on it, and building its program the first time."""

import warnings
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from shardwise._torch.inductor import has_cpp_compiler
from shardwise._torch.profiler import named
from shardwise.backends import eager, inductor
from shardwise.backends.allocator import keep_freed_memory
from shardwise.backends.executable import Compiler, Executable, Pausing
from shardwise.backends.products import onednn_is_faster
from shardwise.capture.walk import STATE, Role
from shardwise.comm import interrupts
from shardwise.comm.job import Job, current_job, token_of
from shardwise.errors import CaptureError, PlanError
from shardwise.layout.layout import REPLICATED
from shardwise.layout.mesh import rank_groups
from shardwise.lowering.halves import Halves
from shardwise.lowering.pause import paused
from shardwise.lowering.program import Program
from shardwise.planner.pins import pinned_layouts
from shardwise.runtime.binding import Binding, PausingBinding
from shardwise.runtime.border import Border, border_of, form_of, input_tensors
from shardwise.runtime.differentiable import Backwards, ModuleBinding
from shardwise.runtime.effects import refuse_shared_memory
from shardwise.runtime.lookalikes import refuse_other_lookalike
from shardwise.runtime.measure import job_hardware
from shardwise.runtime.options import Options
from shardwise.runtime.parts import exchange_counts
from shardwise.runtime.planning import Planned, Planner
from shardwise.runtime.progress import stage
from shardwise.runtime.traces import MOST_TRACES, Call, Traces
from shardwise.state import gradients, replicas
from shardwise.state.place import is_agreed, is_placed, place
from shardwise.state.sharded import ShardedTensor, placement_of
from shardwise.state.shards import Placement


@dataclass
class Built:
    border: Border
    planned: Planned
    executable: Executable | Pausing
    backwards: Backwards | None = None  # If so, the executable is only a module's forward.

    def serves(self, border: Border) -> bool:
        """Whether it is for this graph, and takes sharded inputs as they are. Whole state can be sharded for it."""
        task, own = border.task, self.border.task
        same = (task.graph.fingerprint, task.inputs, task.outputs, task.wanted, border.in_flight)
        if same != (own.graph.fingerprint, own.inputs, own.outputs, own.wanted, self.border.in_flight):
            return False
        mesh, arriving, *_ = self.planned.sharding
        if mesh.shape not in [allowed.shape for allowed in border.meshes]:
            return False
        given, pinned = task.given_layouts(mesh), pinned_layouts(task, mesh)
        return all(
            given.get(index, REPLICATED) == layout or (input.role in STATE and (index in pinned or index not in given))
            for index, (input, layout) in enumerate(zip(task.inputs, arriving, strict=True))
            if input.role is not Role.RANDOM_KEY and input.gradient_of is None
        )


class RankRunner:
    def __init__(self, traces: Traces, options: Options, module: torch.nn.Module | None) -> None:
        self._traces, self._options, self._module = traces, options, module
        self._built: list[Built] = []
        self._bindings: dict[Any, tuple[Binding, Built]] = {}
        self._job: Job | None = None
        # A remote worker goes back and forth between its cluster's job and one of its own, and must not forget alone.
        self._left: tuple[Job | None, list[Built]] = None, []

    def built_for(self, border: Border) -> Built | None:
        """A saved plan decides all layouts, whatever they are now."""
        if self._options.plan is not None:
            border = border._replace(task=border.task.with_state_unbound())
        return next((built for built in self._built if built.serves(border)), None)

    def __call__(self, args: Any, kwargs: dict[str, Any]) -> Any:
        job = current_job()
        if job is not self._job:
            self._join(job)
        with named("check the call of", self._traces.name):
            call = self._traces.find(args, kwargs, partial(exchange_counts, job=job), job.busy, fills_meta=True)
            binding, built = self._bindings.pop(_binding_key(call), (None, None))
            if binding is None or built is None or binding.standing is not call.signature.standing:
                binding, built = self._bind(call, job)
            self._remember(call, binding, built)
            if job.size > 1:
                self._agree(call, binding.token, job, touched := binding.replicas.touched())
                if touched:
                    binding.replicas.settle(touched, job)
        with named("run", self._traces.name):
            return binding.run(call, job)

    def _remember(self, call: Call, binding: Binding, built: Built) -> None:
        """Those that were used longest ago go first."""
        self._bindings[_binding_key(call)] = binding, built
        if len(self._bindings) > MOST_TRACES:
            del self._bindings[next(iter(self._bindings))]
        if not self._built or self._built[0] is not built:
            self._built = [built, *(other for other in self._built if other is not built)][:MOST_TRACES]

    def _join(self, job: Job) -> None:
        wanted = self._options.ranks(job.size)
        if wanted != job.size:
            raise PlanError(
                f"the mesh has {wanted} ranks, but this job has {job.size}. Start {wanted} with torchrun or sw.spawn, "
                'or leave mesh out. With no job, .plan(...), .check(...) and backend="simulator" take any mesh.'
            )
        (left, built), self._left = self._left, (self._job, self._built)
        self._job, self._built, self._bindings = job, built if left is job else [], {}

    def _agree(self, call: Call, token: bytes, job: Job, touched: Any = (), moves: Any = ()) -> None:
        numbers = [call.numbers[register] for register in call.trace.captured.registers.values()]
        if numbers or touched or moves:
            token = token_of(token, numbers, touched, moves)
        describe = partial(_description, call, self._options, touched, moves)
        job.agree(token, describe, f"the call of {self._traces.name}")

    def _bind(self, call: Call, job: Job) -> tuple[Binding, Built]:
        border = border_of(call, self._options, job.size)
        task, tensors = border.task, input_tensors(call)
        names = [input.name for input in task.inputs]
        if meta := [name for name, tensor in zip(names, tensors, strict=True) if getattr(tensor, "is_meta", False)]:
            raise CaptureError(
                f"{meta[0]} is on the meta device and holds no values. Give it values; for optimizer state, call "
                "sw.materialize(model) before making the optimizer."
            )
        refuse_shared_memory(
            names, tensors, [i for i, value in enumerate(task.graph.inputs) if value in task.graph.writes], call
        )
        state = [i for i, input in enumerate(task.inputs) if input.role in STATE and tensors[i] is not None]
        unagreed = [names[index] for index in state if not is_agreed(tensors[index])]
        built = self.built_for(border)
        misplaced = built is None or not all(is_placed(tensors[i], built.planned.placements[i]) for i in state)
        parameters = _parameters(call).values()
        is_new = job.size > 1 and None in map(replicas.serial_of, parameters)
        if built is None or misplaced or unagreed or is_new:
            self._agree(call, self._steady_token(call, border), job, (), [built is None, misplaced, unagreed])
            if is_new and self._module is not None:
                refuse_other_lookalike(self._module, job)
            with interrupts.allowed():
                built = built or self._build(border, call.trace.captured.first_gradient, job)
            place([(tensors[index], built.planned.placements[index]) for index in state], job)
            replicas.number([*parameters] if is_new else [], job)
            border = border_of(call, self._options, job.size)
        if self._module is not None and border.local_outputs and job.size > 1 and torch.is_grad_enabled():
            for parameter in parameters:
                gradients.watch(parameter, is_local=True)
        kind: Any = PausingBinding if isinstance(built.executable, Pausing) else Binding
        if built.backwards is not None:
            kind = partial(ModuleBinding, built.backwards)
        token = self._steady_token(call, border)
        # Bindings hold shards, so those of outdated state must go.
        self._bindings = {key: old for key, old in self._bindings.items() if key[0] == ShardedTensor.changes}
        return kind(call, border, built.planned, built.executable, self._options, token), built

    def _steady_token(self, call: Call, border: Border) -> bytes:
        task, serials = border.task, list(map(replicas.serial_of, _parameters(call).values()))
        return token_of(
            task.graph.fingerprint, task.given, task.wanted, sorted(border.in_flight), _settings(self._options), serials
        )

    def _build(self, border: Border, first_gradient: int | None, job: Job) -> Built:
        options, name = self._options, self._traces.name
        if options.backend == "inductor" and border.device.type == "cpu" and not all(job.collect(_can_compile)):
            options = replace(options, backend="eager")
        hardware = options.hardware or (options.plan.hardware if options.plan else job_hardware(job, border.device))
        planner = Planner(border.task, hardware, border.in_flight)
        with stage(f"planning {name} for {job.size} ranks"):
            chosen = job.share(lambda: planner.choose(options, border.meshes))
            with job.busy():
                planned = planner.lowered(*chosen)
        for axes in sorted({transfer.axes for transfer in planned.program.transfers.values()}):
            job.prepare(rank_groups(planned.plan.mesh, axes))
        if border.device.type == "cpu":
            keep_freed_memory(planned.plan.peak_bytes)
        whole = partial(_executable, job, _compiler(options.backend, border.device, job))

        def build(program: Program, urgent: list[int]) -> Executable | Pausing:
            if not urgent:
                return whole(program)
            with job.busy():
                parts = paused(program, urgent, planned.work)
            return Pausing(program, parts, whole)

        with stage(f"compiling {name}"):
            if first_gradient is None:
                built = Built(border, planned, build(planned.program, border.leaving))
            else:
                with job.busy():
                    halves = Halves(planned.program, border.task, first_gradient, planned.work)
                built = Built(border, planned, whole(halves.forward), Backwards(halves, name, border.leaving, build))
        return built


def _executable(job: Job, compiler: Compiler, program: Program) -> Executable:
    """If compiling fails on one rank, it fails on all."""
    made: list[Executable] = []
    job.collect(lambda: made.append(Executable(program, job.rank, compiler)))
    return made[0]


def _compiler(backend: str, device: torch.device, job: Job) -> Compiler:
    if backend != "inductor":
        return lambda graph, any_length: eager.interpreter(graph)
    # One rank chooses the kernels, since replicas must round alike.
    use_onednn = device.type == "cpu" and job.share(onednn_is_faster) and bool(torch.backends.mkldnn.enabled)
    return partial(inductor.compiler, use_onednn=use_onednn)


@cache
def _can_compile() -> bool:
    if not (found := has_cpp_compiler()):
        warnings.warn(
            "shardwise found no C++ compiler, so steps run operator by operator, which is slower. Install g++ (or name "
            'another in CXX) and the headers of Python, or pass backend="eager" to silence this.',
            stacklevel=1,
        )
    return found


def _binding_key(call: Call) -> tuple[Any, ...]:
    return ShardedTensor.changes, call.trace, *map(form_of, call.signature.call.tensors.values())


def _parameters(call: Call) -> dict[str, torch.Tensor]:
    named = zip(call.trace.inputs, input_tensors(call), strict=True)
    return {input.name: tensor for input, tensor in named if input.role is Role.PARAMETER}


def _settings(options: Options) -> dict[str, str]:
    settings = {
        name: repr(getattr(options, name)) for name in ("mesh", "pins", "outputs", "memory", "hardware", "plan")
    }
    return {f"sw.compile's {name}": text for name, text in settings.items()}


def _description(call: Call, options: Options, touched: Any, moves: Any) -> dict[str, str]:
    """What to show when ranks disagree. The graph's fingerprint goes last, as the cause of last resort."""
    tensors = {
        input.name: f"{value.type} {_form_text(tensor)}".strip()
        for input, value, tensor in zip(call.trace.inputs, call.trace.graph.inputs, input_tensors(call), strict=True)
        if input.role not in (Role.NUMBER, Role.RANDOM_KEY)
    }
    plain = {
        name: repr(fact[1]) for name, fact in call.signature.guards if type(fact) is tuple and fact[:1] in _PLAIN_FACTS
    }
    numbers = {name: repr(value) for name, value in call.signature.call.numbers.items()}
    serials = {name: replicas.serial_of(tensor) for name, tensor in _parameters(call).items()}
    which = {f"which tensor {name} is": "a new one" if n is None else f"parameter {n}" for name, n in serials.items()}
    changed = dict.fromkeys((f"eager code's change to {name}" for name in touched), "a write")
    progress = "a first call, or one with new state" if moves else "a repeated call"
    return (
        tensors
        | plain
        | numbers
        | changed
        | which
        | _settings(options)
        | {"the program": call.trace.graph.fingerprint, "this is": progress}
    )


_PLAIN_FACTS = ((bool,), (int,), (str,))


def _form_text(tensor: Any) -> str:
    placement: Placement | None = placement_of(tensor)
    return "from_local" if form_of(tensor).part_dim is not None else "sharded" if placement else ""

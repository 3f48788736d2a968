"""`sw.load_program`, and the object that it returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._torch import aot
from shardwise.backends.allocator import keep_freed_memory
from shardwise.capture.remote_args import with_remote_values
from shardwise.capture.signature import Signature
from shardwise.capture.walk import STATE, Role
from shardwise.comm import interrupts
from shardwise.comm.job import Job, current_job, job_size, token_of
from shardwise.errors import Error, PlanError
from shardwise.layout.mesh import Mesh
from shardwise.package import native
from shardwise.package.arguments import Leaves, Parameters, describe
from shardwise.package.file import PackageFile, PathLike, open_package
from shardwise.package.selection import Selector
from shardwise.package.state import State
from shardwise.package.variant import Variant
from shardwise.planner.plan import Plan
from shardwise.runtime.binding import Binding
from shardwise.runtime.border import form_of, input_tensors
from shardwise.runtime.in_flight import is_in_flight, waited
from shardwise.runtime.lock import one_at_a_time
from shardwise.runtime.options import checked_options
from shardwise.runtime.parts import exchange_counts
from shardwise.runtime.traces import Call
from shardwise.state.place import is_agreed, place
from shardwise.state.sharded import ShardedTensor, placement_of
from shardwise.state.shards import Placement, take_shard


def load_program(path: PathLike) -> "LoadedProgram":
    """Open a package that `.export` wrote. Every rank calls this, and reads its own share of the state.

    A package holds native code, which runs with this process's rights: load only one that you would run as a program.
    """
    with open_package(path) as package, torch.inference_mode(False), torch.no_grad():
        return LoadedProgram(package)


class LoadedProgram:
    """An exported function. It takes that function's arguments, less the modules and optimizers, which it holds.

    Those are its attributes, under the names of the arguments: `program.optimizer.param_groups[0]["lr"] = 1e-4`.
    """

    def __init__(self, package: PackageFile) -> None:
        manifest = package.manifest()
        native.refuse_other_target(package.name, manifest["target"], manifest["operators"])
        self._variants = [Variant(index, data) for index, data in enumerate(manifest["variants"])]
        self._name, self._identity = f"the package of {manifest['name']}", package.identity
        if self.mesh.size != job_size():
            raise PlanError(
                f"{package.name} was exported for {self.mesh.size} ranks, but this job has {job_size()}. Start "
                f"{self.mesh.size} with torchrun or sw.spawn, or export it again with mesh={job_size()}."
            )
        self._job = job = current_job()
        with job.busy():
            self._state = State(manifest["state"], self._read_state(package, manifest["state"]), package.keys)
            runners = {
                name: native.runner(aot.Library(package.content(f"{name}.so"), package.content(f"{name}.json")), device)
                for name, device in manifest["code"].items()
            }
            constants = {name: package.tensor(name) for name in manifest["constants"]}
            self._built = [variant.built(job.rank, runners, constants) for variant in self._variants]
        for groups in manifest["groups"]:
            job.prepare(groups)
        if set(manifest["code"].values()) == {"cpu"}:
            keep_freed_memory(max(variant.plan.peak_bytes for variant in self._variants))
        self._state.has_phases = any(variant.next_phase for variant in self._variants)
        self._parameters = Parameters(manifest["parameters"])
        self._selector = Selector(self._name, self._parameters, self._variants, manifest["follows_gradients"])
        self._options = checked_options(self.mesh, "inductor", None, None, manifest["outputs"], None, None)
        self._bindings: dict[Variant, tuple[Any, Binding]] = {}

    @property
    def mesh(self) -> Mesh:
        return self._variants[0].plan.mesh

    @property
    def plan(self) -> Plan:
        """That of the first call that was exported."""
        return self._variants[0].plan

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = self._selector.leaves(*with_remote_values(args, kwargs))
        with one_at_a_time, interrupts.held():
            signature = self._state.signature()
            fitting = self._selector.fitting(leaves, signature, self._state.phase)
            job = self._current_job()
            variant, numbers = self._with_rows(fitting, leaves, job) if fitting[0][0].rows else fitting[0]
            key = signature.key, *map(form_of, signature.call.tensors.values())
            self._pass_arguments(variant, leaves, signature)
            call = Call(signature, variant.trace, numbers, _no_source)
            bound_for, binding = self._bindings.get(variant, (None, None))
            if (
                binding is None
                or binding.standing is not signature.standing
                or bound_for != (ShardedTensor.changes, key)
            ):
                binding = self._bind(variant, call, leaves, job)
                self._bindings[variant] = (ShardedTensor.changes, key), binding
            elif job.size > 1:
                self._agree(variant, call, leaves, job, binding.token)
            result = binding.run(call, job)
            self._state.phase = variant.next_phase
            return result

    def named_state(self) -> dict[str, Any]:
        """The modules and optimizers, by name. They share the program's tensors, and cannot be run themselves."""
        return self._state.modules() | self._state.optimizers

    def state_dict(self) -> dict[str, Any]:
        """The modules' tensors as `model.fc.weight`, any others that steps change, and each optimizer's state dict."""
        return self._state.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank passes the same state, whole or sharded."""
        self._state.load_state_dict(state)

    def __getattr__(self, name: str) -> Any:
        if "_state" not in vars(self):
            raise AttributeError(name)
        named, optimizers = self.named_state(), list(self._state.optimizers.values())
        if name in named:
            return named[name]
        if name == "optimizer" and len(optimizers) == 1:
            return optimizers[0]
        raise AttributeError(f"{self._name} has no attribute {name!r}; its named_state() has {list(named)}")

    def __repr__(self) -> str:
        return f"<{self._name}{self._parameters}, on {self.mesh}>"

    def __reduce__(self) -> Any:
        raise TypeError("a loaded program cannot be copied or pickled. Call sw.load_program on each rank instead.")

    def _read_state(self, package: PackageFile, state: dict[str, Any]) -> dict[str, Tensor]:
        placements: dict[str, Placement | None] = {}
        for variant in reversed(self._variants):
            placements |= {input.name: p for input, p in zip(variant.inputs, variant.placements, strict=True)}
        tensors, rank = {}, self._job.rank
        for name, device in state["devices"].items():
            if (placement := placements.get(name)) is None:
                tensors[name] = package.tensor(name).to(device)
            else:
                mapped = package.unverified(name)
                shard = package.verify(name, take_shard(mapped, placement, rank), state["shards"][name][rank])
                tensors[name] = ShardedTensor(shard.to(device), tuple(mapped.shape), placement, rank)
        return tensors

    def _current_job(self) -> Job:
        job = current_job()
        if (job.rank, job.size) != (self._job.rank, self._job.size):
            raise Error(
                f"{self._name} was loaded as rank {self._job.rank} of {self._job.size} in another job. Load it again."
            )
        return job

    def _with_rows(self, fitting: list[tuple[Variant, Any]], leaves: Leaves, job: Job) -> tuple[Variant, Any]:
        """How many rows `from_local` parts have in all is the one thing that a rank cannot check alone."""
        parts = {path: leaves.values[path] for path in sorted(fitting[0][0].rows)}
        exchange_counts(list(parts.values()), job)
        rows = {path: sum(part.counts) for path, part in parts.items()}
        if found := next((entry for entry in fitting if entry[0].rows == rows), None):
            return found
        known = " or ".join(dict.fromkeys(str(variant.rows) for variant, _ in fitting))
        raise ValueError(f"{self._name} takes from_local parts whose rows add up to {known}, not {rows}")

    def _pass_arguments(self, variant: Variant, leaves: Leaves, signature: Signature) -> None:
        for path, name in variant.tensors.items():
            tensor = leaves.values[path]
            if name in variant.written_arguments and is_in_flight(tensor):
                tensor = waited(tensor)
            signature.call.tensors[name] = tensor
        signature.call.namespaces = [
            ("", self._state.buffers),
            *((path, leaves.namespaces[path]) for path in variant.namespaces),
        ]

    def _bind(self, variant: Variant, call: Call, leaves: Leaves, job: Job) -> Binding:
        wanted, given = [], input_tensors(call)
        for input, value, tensor, placement in zip(
            variant.inputs, call.trace.graph.inputs, given, variant.placements, strict=True
        ):
            if input.role in (Role.NUMBER, Role.RANDOM_KEY) or input.name in call.trace.captured.fills:
                continue
            if tensor is None or (tensor.shape, tensor.dtype, tensor.device.type) != (
                *value.type[:2],
                value.device.type,
            ):
                raise Error(
                    f"{self._name} needs {input.name} to be {value.type} on {value.device.type}, but it has become "
                    f"{describe(tensor)}. Load state that fits, or export it again."
                )
            wanted += [(tensor, placement)] if input.role in STATE else []
        moves = [i for i, (t, placement) in enumerate(wanted) if placement_of(t) != placement or not is_agreed(t)]
        token = token_of(self._identity, variant.index)
        self._agree(variant, call, leaves, job, token, moves)
        place([wanted[index] for index in moves], job)
        # Bindings hold shards, so those of outdated state must go.
        self._bindings = {v: old for v, old in self._bindings.items() if old[1].standing is call.signature.standing}
        return Binding(call, *self._built[variant.index], self._options, token)

    def _agree(self, variant: Variant, call: Call, leaves: Leaves, job: Job, token: bytes, moves: Any = ()) -> None:
        numbers = [call.numbers[register] for register in call.trace.captured.registers.values()]

        def description() -> dict[str, str]:
            floats = call.signature.call.numbers | {path: leaves.values[path] for path in variant.floats}
            progress = f"variant {variant.index}" + ", with new state" * bool(moves)
            return (
                {"the package's checksum": self._identity}
                | variant.arguments
                | {name: repr(value) for name, value in floats.items()}
                | {"this is": progress}
            )

        job.agree(
            token_of(token, numbers, moves) if numbers or moves else token, description, f"the call of {self._name}"
        )


def _no_source() -> None:
    raise Error("a package has no Python source to run")

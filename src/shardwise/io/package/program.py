"""`sw.load_program`, and the object that it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._torch import aot
from shardwise._torch.kernels import load as load_kernels
from shardwise.backends.aliasing import Runner
from shardwise.backends.cpu import building
from shardwise.comm import devices
from shardwise.comm.devices import device_sharers
from shardwise.comm.job import current_job, job_size
from shardwise.compiler.options import checked_options
from shardwise.compiler.search.plan import Plan
from shardwise.errors import FormatError, PlanError
from shardwise.io.package import native
from shardwise.io.package.arguments import FunctionParameters
from shardwise.io.package.file import PackageFile, PathLike, open_package
from shardwise.io.package.selection import VariantSelector
from shardwise.io.package.state import PackageState
from shardwise.io.package.table import VariantTable
from shardwise.io.package.variant import Variant
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.size_text import parse_size
from shardwise.runtime.dispatch import Dispatcher, prepare_to_run
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import Placement, take_shard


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
        native.check_target(package.name, manifest["target"], manifest["operators"])
        self._variants = [Variant(index, data) for index, data in enumerate(manifest["variants"])]
        self._name = f"the package of {manifest['name']}"
        if self.mesh.size != job_size():
            raise PlanError(
                f"{package.name} was exported for {self.mesh.size} ranks, but this job has {job_size()}. Start "
                f"{self.mesh.size} with torchrun or sw.spawn, or export it again with mesh={job_size()}."
            )
        job = current_job()
        if "cuda" in manifest["code"].values():
            device_sharers(job, devices.device())
        with job.busy():
            tensors = self._read_tensors(package, manifest["state"], job.rank)
            self._state = PackageState(manifest["state"], tensors, package.keys)
            runners = _load_native_code(package, manifest)
            constants = {name: package.tensor(name) for name in manifest["constants"]}
            compilations = {variant: variant.compilation(job, runners, constants) for variant in self._variants}
        for compilation in compilations.values():
            prepare_to_run(compilation, job)
        self._state.has_phases = any(variant.next_phase for variant in self._variants)
        self._parameters = FunctionParameters(manifest["parameters"])
        selector = VariantSelector(self._name, self._parameters, self._variants, manifest["follows_gradients"])
        options = checked_options(self.mesh, "inductor", None, None, manifest["outputs"], None, None)
        self._dispatch = Dispatcher(VariantTable(selector, compilations, self._state, options, package.identity, job))

    @property
    def mesh(self) -> Mesh:
        """The mesh that the package was exported for."""
        return self._variants[0].plan.mesh

    @property
    def plan(self) -> Plan:
        """The plan of the first call that was exported."""
        return self._variants[0].plan

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._dispatch(args, kwargs)

    def named_state(self) -> dict[str, Any]:
        """Return the modules and optimizers, by name. They share the program's tensors, and cannot be run."""
        return self._state.modules() | self._state.optimizers

    def state_dict(self) -> dict[str, Any]:
        """Return the state, as it is sharded.

        It has the modules' tensors under keys such as `model.fc.weight`, any other tensors that steps change, and each
        optimizer's state dict under its name.
        """
        return self._state.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy a state dict into the program. Every rank passes the same state, whole or sharded."""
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

    def _read_tensors(self, package: PackageFile, state: dict[str, Any], rank: int) -> dict[str, Tensor]:
        """Read this rank's shard of each tensor, in the layout of the first variant that takes it."""
        placements: dict[str, Placement | None] = {}
        for variant in reversed(self._variants):
            for input, placement in zip(variant.inputs, variant.placements, strict=True):
                placements[input.name] = placement
        tensors = {}
        for name, device in state["devices"].items():
            if (placement := placements.get(name)) is None:
                tensors[name] = package.tensor(name).to(device)
            else:
                mapped = package.unverified(name)
                shard = package.verify(name, take_shard(mapped, placement, rank), state["shards"][name][rank])
                tensors[name] = ShardedTensor(shard.to(device), tuple(mapped.shape), placement, rank)
        return tensors


def _load_native_code(package: PackageFile, manifest: dict[str, Any]) -> dict[str, Runner]:
    """Load the package's libraries. Returns the function that runs each graph, by the graph's fingerprint."""
    kernels: dict[str, Callable[..., None]] = {}
    for name, source_hash in manifest["kernels"].items():
        if source_hash != building.source_hash(name):  # Our Python would call them with the wrong arguments.
            raise FormatError(
                f"{package.name} holds the kernels of another release of shardwise. Install that release, or export it "
                "again; sw.read_weights still reads its weights."
            )
        kernels |= load_kernels(package.content(f"{name}.so"))
    runners = {}
    for name, device in manifest["code"].items():
        library = aot.Library(package.content(f"{name}.so"), package.content(f"{name}.json"))
        unknowns = list(map(parse_size, manifest.get("unknowns", {}).get(name, ())))
        limits = list(map(parse_size, manifest.get("limits", {}).get(name, ())))
        runners[name] = native.runner(library, device, kernels, unknowns, limits)
    return runners

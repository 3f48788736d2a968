"""`sw.load_program`, and the object that it returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._torch import aot
from shardwise.comm import devices
from shardwise.comm.devices import device_sharers
from shardwise.comm.job import current_job, job_size
from shardwise.compiler.options import checked_options
from shardwise.compiler.search.plan import Plan
from shardwise.errors import PlanError
from shardwise.io.package import native
from shardwise.io.package.arguments import Parameters
from shardwise.io.package.file import PackageFile, PathLike, open_package
from shardwise.io.package.selection import Selector
from shardwise.io.package.state import State
from shardwise.io.package.table import Variants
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
        native.refuse_other_target(package.name, manifest["target"], manifest["operators"])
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
            self._state = State(manifest["state"], self._read_state(package, manifest["state"], job.rank), package.keys)
            runners = {}
            for name, device in manifest["code"].items():
                library = aot.Library(package.content(f"{name}.so"), package.content(f"{name}.json"))
                unknowns = list(map(parse_size, manifest.get("unknowns", {}).get(name, ())))
                limits = list(map(parse_size, manifest.get("limits", {}).get(name, ())))
                runners[name] = native.runner(library, device, unknowns, limits)
            constants = {name: package.tensor(name) for name in manifest["constants"]}
            compilations = {variant: variant.compilation(job, runners, constants) for variant in self._variants}
        for compilation in compilations.values():
            prepare_to_run(compilation, job)
        self._state.has_phases = any(variant.next_phase for variant in self._variants)
        self._parameters = Parameters(manifest["parameters"])
        selector = Selector(self._name, self._parameters, self._variants, manifest["follows_gradients"])
        options = checked_options(self.mesh, "inductor", None, None, manifest["outputs"], None, None)
        self._dispatch = Dispatcher(Variants(selector, compilations, self._state, options, package.identity, job))

    @property
    def mesh(self) -> Mesh:
        return self._variants[0].plan.mesh

    @property
    def plan(self) -> Plan:
        """That of the first call that was exported."""
        return self._variants[0].plan

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._dispatch(args, kwargs)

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

    def _read_state(self, package: PackageFile, state: dict[str, Any], rank: int) -> dict[str, Tensor]:
        placements: dict[str, Placement | None] = {}
        for variant in reversed(self._variants):
            placements |= {input.name: p for input, p in zip(variant.inputs, variant.placements, strict=True)}
        tensors = {}
        for name, device in state["devices"].items():
            if (placement := placements.get(name)) is None:
                tensors[name] = package.tensor(name).to(device)
            else:
                mapped = package.unverified(name)
                shard = package.verify(name, take_shard(mapped, placement, rank), state["shards"][name][rank])
                tensors[name] = ShardedTensor(shard.to(device), tuple(mapped.shape), placement, rank)
        return tensors

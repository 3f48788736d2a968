"""Checking the arguments of `sw.compile`, and holding them in one object."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardwise.compiler.optimizer_room import copies_held_by
from shardwise.compiler.search.hardware import Hardware
from shardwise.compiler.search.pins import candidate_meshes, pinned_axes
from shardwise.compiler.search.plan import Plan
from shardwise.errors import PlanError
from shardwise.frontend.variables import Dynamic, checked_dynamic
from shardwise.ir.layout.mesh import Mesh
from shardwise.tensor.dtensors import mesh_of
from shardwise.units import parse_bytes

BACKENDS = ("inductor", "eager", "simulator")
OUTPUTS = ("whole", "local", "dtensor")
SEARCH_SECONDS = 60.0


@dataclass(frozen=True)
class Options:
    """The arguments of `sw.compile`, in the forms that the compiler uses. `checked_options` makes one."""

    mesh: Mesh | int | None
    device_mesh: Any  # The torch DeviceMesh that was passed as `mesh`, if one was.
    backend: str
    memory: int | None
    pins: dict[str, str]
    outputs: str
    hardware: Hardware | None
    plan: Plan | None
    search_seconds: float = SEARCH_SECONDS
    reduce_dtype: torch.dtype | None = None
    dynamic: Dynamic = None
    optimizer: float = 0  # As `Task.optimizer_copies`.
    fullgraph: bool = False

    @property
    def variables(self) -> Dynamic:
        """Which dimensions of the arguments may vary. Unless `dynamic` names them, a saved plan's own are used."""
        if self.plan is None or isinstance(self.dynamic, Mapping):
            return self.dynamic
        found = {}
        for name, type_text in self.plan._types.items():
            sizes = type_text.partition("[")[2].split(",")  # As in "float32[s0, 4]", where s0 varies.
            if varying := [dim for dim, size in enumerate(sizes) if "s" in size]:
                found[name] = dict.fromkeys(varying)
        return found or False

    def ranks(self, in_job: int) -> int:
        """Return the number of ranks to plan for. Without a mesh that is `in_job`, the size of the job."""
        if self.mesh is None:
            return in_job
        return self.mesh if isinstance(self.mesh, int) else self.mesh.size

    def meshes(self, in_job: int) -> list[Mesh]:
        """Return the meshes among which the search may choose."""
        if isinstance(self.mesh, Mesh):
            return [self.mesh]
        return candidate_meshes(self.ranks(in_job), pinned_axes(self.pins))


def checked_options(
    mesh: object,
    backend: str,
    memory: object,
    pins: object,
    outputs: str,
    hardware: object,
    plan: object,
    search_seconds: object = SEARCH_SECONDS,
    reduce_dtype: object = None,
    dynamic: object = None,
    optimizer: object = None,
    fullgraph: object = False,
) -> Options:
    """Check the arguments of `sw.compile`, and convert presets, paths, sizes in text and the like to `Options`."""
    if not isinstance(fullgraph, bool):
        raise TypeError(f"fullgraph must be True or False, not {fullgraph!r}")
    if reduce_dtype not in (None, torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise ValueError(f"reduce_dtype must be a float type such as torch.bfloat16, or None, not {reduce_dtype!r}")
    if not (isinstance(search_seconds, (int, float)) and search_seconds >= 0):
        raise ValueError(f"search_seconds must be a number, zero or more, not {search_seconds!r}")
    for name, value, allowed in (("backend", backend, BACKENDS), ("outputs", outputs, OUTPUTS)):
        if value not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    if backend == "simulator" and outputs != "whole":
        raise ValueError('the simulator plays every rank in one process, so its outputs can only be "whole"')
    device_mesh = mesh if type(mesh).__name__ == "DeviceMesh" else None
    if device_mesh is not None:
        mesh = mesh_of(device_mesh)
        if mesh is None:
            raise PlanError(f"{device_mesh} must hold all of the job's ranks in order, as init_device_mesh makes it")
    if not (mesh is None or isinstance(mesh, Mesh) or (type(mesh) is int and mesh > 0)):
        raise TypeError(f"mesh must be a sw.Mesh, a number of ranks, a DeviceMesh or None, not {mesh!r}")
    hardware = Hardware.preset(hardware) if isinstance(hardware, str) else hardware
    if not (hardware is None or isinstance(hardware, Hardware)):
        raise TypeError(f"hardware must be a sw.Hardware or a preset's name, not {hardware!r}")
    if not (pins is None or isinstance(pins, Mapping)):
        raise TypeError(f'pins must map names to layouts, as {{"model.*.weight": "S0"}} does; got {pins!r}')
    pins = dict(pins or {})
    axes = pinned_axes(pins)
    if isinstance(mesh, Mesh) and axes not in (None, mesh.ndim):
        raise PlanError(f"the pins have {axes} entries each, but {mesh} needs {mesh.ndim}, one for each axis")

    plan = Plan.load(plan) if isinstance(plan, (str, os.PathLike)) else plan
    if plan is not None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a sw.Plan or the path of a saved one, not {plan!r}")
        if pins:
            raise PlanError("a saved plan has fixed every layout already. Pass either plan= or pins=.")
        agrees = mesh.shape == plan.mesh.shape if isinstance(mesh, Mesh) else mesh in (None, plan.mesh.size)
        if not agrees:
            raise PlanError(f"the plan is for {plan.mesh}, not mesh={mesh}. Leave mesh out, or plan again.")
        mesh = plan.mesh
    return Options(
        mesh=mesh,
        device_mesh=device_mesh,
        backend=backend,
        memory=parse_bytes(memory),
        pins=pins,
        outputs=outputs,
        hardware=hardware,
        plan=plan,
        search_seconds=search_seconds,
        reduce_dtype=reduce_dtype,
        dynamic=checked_dynamic(dynamic),
        optimizer=copies_held_by(optimizer),
        fullgraph=fullgraph,
    )

"""Writing a package: exploring its calls, planning them over shared layouts, and compiling them."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.inductor import has_cpp_compiler
from shardwise._torch.symbols import unknowns_in
from shardwise.backends.script import script_of
from shardwise.comm.job import Job, current_job
from shardwise.compiler.io_spec import IOSpec
from shardwise.compiler.moe.ops import grouped_mm, grouped_outer
from shardwise.compiler.options import Options
from shardwise.compiler.planning import Planned, plan_step
from shardwise.compiler.spmd.program import Program
from shardwise.errors import Error
from shardwise.frontend.call import Args, Kwargs
from shardwise.frontend.trace.captured import Target
from shardwise.io.package import native
from shardwise.io.package.examples import Example
from shardwise.io.package.explore import MOST_CALLS, Exploration, Explored, explore
from shardwise.io.package.file import PathLike, checksum, write_package
from shardwise.io.package.sizes import for_other_sizes, variables_to_json
from shardwise.io.package.state import describe_state
from shardwise.io.package.variant import constant_name, program_to_json
from shardwise.ir.kernels.attention import attend_rows, attend_rows_backward
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.mesh import Mesh, rank_groups
from shardwise.ir.layout.text import format_layout
from shardwise.ir.roles import STATE, Role
from shardwise.paths import local_path
from shardwise.runtime.measure import local_hardware
from shardwise.stages import stage
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.shards import Placement, take_shard

_UNSTORABLE = (torch.complex32, torch.complex128)  # safetensors has no name for them.
_SINCE_VERSION_3 = attend_rows, attend_rows_backward, grouped_mm, grouped_outer


def export(
    path: PathLike,
    function: Callable[..., Any],
    options: Options,
    leading: Args,
    calls: list[tuple[Args, Kwargs]],
) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"export takes the package's path first, and then the arguments; got {type(path).__name__}")
    path = local_path(path)
    if not 0 < len(calls) <= MOST_CALLS:
        raise ValueError(f"a package holds 1 to {MOST_CALLS} calls, not {len(calls)}")
    examples = [Example(function, leading, args, kwargs, bool(options.variables)) for args, kwargs in calls]
    if options.variables:
        examples += for_other_sizes(function, options, examples, MOST_CALLS - len(examples))
    exploration = explore(function, options, examples)
    changed = {name for found in exploration.found for name in _changed_names(found)}
    tensors, keys, state = describe_state(
        exploration.start, exploration.held | exploration.adopted, examples[0].leaves, changed
    )
    state["devices"] = {name: tensor.device.type for name, tensor in tensors.items()}
    stored = {name for found in exploration.found for name in found.python.get("stored", ())}
    state |= (
        {"numbers": {name: exploration.start.call.numbers.get(name, 0) for name in sorted(stored)}} if stored else {}
    )
    job = current_job() if any(map(is_split, tensors.values())) else None  # Then every rank is here, to gather.
    wholes = {}
    for name, tensor in tensors.items():
        tensor = whole(tensor) if is_split(tensor) else tensor
        if job is None or job.rank == 0:
            wholes[name] = tensor.detach().cpu()

    def write() -> None:
        _write(Path(path), exploration, options, wholes, keys, state)

    write() if job is None else job.share(write)


def _changed_names(found: Explored) -> set[str]:
    effects, written = found.python["effects"], {found.names[index] for index in found.trace.graph.written_inputs()}
    companions = {input.name for input in found.trace.inputs if input.role is Role.COMPANION}
    assigned = {key for target, place, key, *_ in effects if target == Target.HOLDER.name and place is None}
    return written - companions - set(found.python["tensors"].values()) | assigned


def _write(
    path: Path, exploration: Exploration, options: Options, tensors: dict[str, Tensor], keys: dict[str, str], state: Any
) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a package is one file. Add a file's name to the path.")
    if not has_cpp_compiler():
        raise Error("exporting needs a C++ compiler, and none was found. Install g++ or clang++; loading needs none.")
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = _storable(tensors)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".shardwise-") as folder:  # Fails before the long part.
        plans = _SharedPlans(options)
        lowered = [plans.planned(found) for found in exploration.found]
        follows_gradients = any(
            target in (Target.GRAD.name, Target.HISTORY.name) or found.python["settings"]
            for found in exploration.found
            for target, *_ in found.python["effects"]
        )
        files, constants, code, assumed = _compile([planned.program for planned in lowered], exploration.name)
        variants = []
        for found, planned in zip(exploration.found, lowered, strict=True):
            graphs = *script_of(planned.program.graph).graphs(), *(update.kernel for update in planned.program.updates)
            conditions = [*planned.program.conditions, *(c for graph in graphs for c in assumed[graph.fingerprint])]
            open_ends = variables_to_json(found, conditions)
            arguments = found.example.leaves.described(follows_gradients, open_ends.get("variables", {}))
            variants.append({"arguments": arguments} | found.python | open_ends | program_to_json(found.names, planned))
        sets = any(effect[0] == Target.OPTIMIZER_SETTING.name for variant in variants for effect in variant["effects"])
        reads = any(found.trace.captured.arithmetic.late for found in exploration.found)
        if sets or reads or "numbers" in state or any({"variables", "patched"} & set(v) for v in variants):
            code.setdefault("unknowns", {})  # That makes it version 2.
        state["shards"] = {
            name: _shard_checksums(tensors[name], placement)
            for name, placement in plans.placements.items()
            if placement is not None and name in tensors
        }
        manifest = {
            "name": exploration.name,
            "parameters": exploration.found[0].example.parameters.data,
            "outputs": options.outputs,
            "follows_gradients": follows_gradients,
            "groups": sorted({rank_groups(p.plan.mesh, c.axes) for p in lowered for c in p.plan.collectives}),
            **code,
            "state": state,
            "variants": variants,
        }
        write_package(Path(folder, "new"), tensors | _storable(constants), keys, files, manifest)
        os.replace(Path(folder, "new"), path)


def _compile(
    programs: list[Program], step: str
) -> tuple[dict[str, bytes], dict[str, Tensor], dict[str, Any], dict[str, Sequence[Condition]]]:
    """The files and constants of all distinct graphs, what the manifest says about them, and what each assumes."""
    scripts = [script_of(program.graph) for program in programs]
    graphs = {graph.fingerprint: (graph, False) for script in scripts for graph in script.graphs()}
    graphs |= {u.kernel.fingerprint: (u.kernel, u.takes_any_length) for program in programs for u in program.updates}
    files: dict[str, bytes] = {}
    constants: dict[str, Tensor] = {}
    assumed: dict[str, Sequence[Condition]] = {}
    limits = {}
    for count, (name, (graph, any_length)) in enumerate(graphs.items(), 1):
        with stage(f"compiling {step}, part {count} of {len(graphs)}"):
            files[f"{name}.so"], files[f"{name}.json"], conditions = native.compiled(graph, any_length)
        if late := [c for c in conditions if any(symbol.is_late for symbol in c.test.symbols)]:
            limits[name] = [condition.test for condition in late]
        assumed[name] = [condition for condition in conditions if condition not in late]
    for graph in [*(program.graph for program in programs), *(graph for graph, _ in graphs.values())]:
        constants |= {constant_name(graph.fingerprint, i): x.cpu() for i, x in enumerate(graph.constants.values())}
    devices = {name: graph.device for name, (graph, _) in graphs.items()}
    code: dict[str, Any] = {
        "code": {name: device.type for name, device in devices.items()},
        "constants": list(constants),
        "target": native.target(set(devices.values())),
        "operators": sorted({op for graph, _ in graphs.values() for op in native.custom_operators(graph)}),
    }
    if unknowns := {name: own for name, (graph, _) in graphs.items() if (own := unknowns_in(graph.sizes()))}:
        code["unknowns"] = unknowns
    called = {node.op for graph, _ in graphs.values() for node in graph.nodes}
    if not all(script.is_one_graph for script in scripts) or not called.isdisjoint(_SINCE_VERSION_3):
        code["limits"] = limits  # That makes it version 3.
    if any(node.op is native.EXCHANGE for graph, _ in graphs.values() for node in native.with_exchanges(graph).nodes):
        code["exchanges"] = True  # And that version 4.
    return files, constants, code, assumed


class _SharedPlans:
    """The first variant that takes a piece of state decides its layout, and later ones keep it."""

    def __init__(self, options: Options) -> None:
        self._options = replace(options, backend="inductor")
        self._mesh: Mesh | None = None
        self._layouts: dict[str, str] = {}
        self._done: dict[str, Planned] = {}
        self.placements: dict[str, Placement | None] = {}

    def planned(self, found: Explored) -> Planned:
        spec = _awaiting_arguments(found)
        task, options = spec.task, self._options
        state = {input.name for input in task.inputs if input.role in STATE}
        passed = {name: text for name, text in task.given.items() if name not in state}
        key = repr((spec.key, passed, task.graph.symbols()))
        if key not in self._done:
            if self._mesh is not None:
                given = passed | {name: text for name, text in self._layouts.items() if name in state}
                spec = spec._replace(task=replace(task, given=given), meshes=[self._mesh])
                hardware = options.hardware or (options.plan.hardware if options.plan else None)
                options = replace(options, plan=None, hardware=hardware)
            self._done[key] = plan_step(found.trace, spec, options, local_hardware, Job(alone=True))
        planned = self._done[key]
        mesh = self._mesh = planned.sharding.mesh
        for name, value, layout in zip(found.names, task.graph.inputs, planned.sharding.arriving, strict=True):
            if name not in found.python["tensors"].values():
                self.placements.setdefault(name, Placement.of(mesh, layout))
            if name in state and name not in self._layouts:
                self._layouts[name] = format_layout(layout, value.shape, mesh)
        return planned


def _awaiting_arguments(found: Explored) -> IOSpec:
    """Unless the example shows which arguments will be in flight, any may be, and each gets a wait at its first use.

    The others, and any that is written, are waited for before the run.
    """
    spec, arguments = found.spec, set(found.python["tensors"].values())
    graph = spec.task.graph
    read = {
        index
        for index, (name, value) in enumerate(zip(found.names, graph.inputs, strict=True))
        if name in arguments and value not in graph.writes
    }
    return spec._replace(in_flight=frozenset((read & spec.in_flight or read) if spec.meshes[0].size > 1 else ()))


def _storable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Dense, and with no memory in common."""
    stored, storages = {}, set()
    for name, tensor in tensors.items():
        if tensor.dtype in _UNSTORABLE:
            raise Error(f"a package cannot store {name}, which is {tensor.dtype}. Hold it as torch.view_as_real gives.")
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
        stored[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    return stored


def _shard_checksums(tensor: Tensor, placement: Placement) -> list[int]:
    """For each rank, so that it can check its share without reading the rest."""
    mesh, layout = placement
    parts = [tuple(layout.boxes(tuple(tensor.shape), mesh, rank)) for rank in range(mesh.size)]
    holders = {boxes: rank for rank, boxes in enumerate(parts)}
    checksums = {boxes: checksum(take_shard(tensor, placement, rank)) for boxes, rank in holders.items()}
    return [checksums[boxes] for boxes in parts]

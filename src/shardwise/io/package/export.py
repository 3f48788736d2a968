"""Writing a package: finding its variants, planning them so that they agree on the state's layout, and compiling."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch.inductor import has_cpp_compiler
from shardwise._torch.symbols import unknowns_in
from shardwise.backends.cpu import building
from shardwise.backends.script import Script
from shardwise.comm.job import Job, current_job
from shardwise.compiler.io_spec import IOSpec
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
from shardwise.io.package.handover import native_script
from shardwise.io.package.sizes import for_other_sizes, variables_to_json
from shardwise.io.package.state import describe_state
from shardwise.io.package.variant import constant_name, program_to_json
from shardwise.ir.graph import Graph
from shardwise.ir.layout.conditions import Condition, distinct, replaced
from shardwise.ir.layout.mesh import Mesh, rank_groups
from shardwise.ir.layout.sizes import Size, Sizes
from shardwise.ir.layout.text import format_layout
from shardwise.ir.roles import STATE, Role
from shardwise.paths import local_path
from shardwise.runtime.measure import local_hardware
from shardwise.stages import stage
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.shards import Placement, take_shard

_UNSTORABLE = (torch.complex32, torch.complex128)  # safetensors has no name for them.


def export(
    path: PathLike,
    function: Callable[..., Any],
    options: Options,
    leading: Args,
    calls: list[tuple[Args, Kwargs]],
) -> None:
    """Write the package for `calls` of `function`. `leading` are the arguments before theirs: a method's `self`."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"export takes the package's path first, and then the arguments; got {type(path).__name__}")
    path = local_path(path)
    if not 0 < len(calls) <= MOST_CALLS:
        raise ValueError(f"a package holds 1 to {MOST_CALLS} calls, not {len(calls)}")
    examples = [Example(function, leading, args, kwargs, bool(options.variables)) for args, kwargs in calls]
    if options.variables:
        examples += for_other_sizes(function, options, examples, MOST_CALLS - len(examples))
    exploration = explore(function, options, examples)

    changed = {name for found in exploration.found for name in _changed_tensors(found)}
    held = exploration.held | exploration.adopted
    tensors, keys, state = describe_state(exploration.start, held, examples[0].leaves, changed)
    state["devices"] = {name: tensor.device.type for name, tensor in tensors.items()}
    stored_numbers = {name for found in exploration.found for name in found.data.get("stored", ())}
    if stored_numbers:
        state["numbers"] = {name: exploration.start.call.numbers.get(name, 0) for name in sorted(stored_numbers)}

    # If the state is sharded already, every rank has called this. They gather it together, and rank 0 writes.
    job = current_job() if any(map(is_split, tensors.values())) else None
    gathered = {}
    for name, tensor in tensors.items():
        tensor = whole(tensor) if is_split(tensor) else tensor
        if job is None or job.rank == 0:
            gathered[name] = tensor.detach().cpu()

    def write() -> None:
        _compile_and_write(Path(path), exploration, options, gathered, keys, state)

    if job is None:
        write()
    else:
        job.share(write)


def _changed_tensors(found: Explored) -> set[str]:
    """Return the names of the held tensors that a variant writes in place or assigns to."""
    written = {found.names[index] for index in found.trace.graph.written_inputs()}
    companions = {input.name for input in found.trace.inputs if input.role is Role.COMPANION}
    arguments = set(found.data["tensors"].values())
    effects = found.data["effects"]
    assigned = {key for target, place, key, *_ in effects if target == Target.HOLDER.name and place is None}
    return (written - companions - arguments) | assigned


def _compile_and_write(
    path: Path,
    exploration: Exploration,
    options: Options,
    tensors: dict[str, Tensor],
    keys: dict[str, str],
    state: dict[str, Any],
) -> None:
    """Plan and compile every variant, and then replace the file in one step. `tensors` are whole, on the CPU."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a package is one file. Add a file's name to the path.")
    if not has_cpp_compiler():
        raise Error("exporting needs a C++ compiler, and none was found. Install g++ or clang++; loading needs none.")
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = _storable(tensors)
    # The folder comes first, so that a place which cannot be written fails before the long compilation.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".shardwise-") as folder:
        planner = _VariantPlanner(options)
        all_planned = [planner.plan(found) for found in exploration.found]
        follows_gradients = any(map(_depends_on_autograd_state, exploration.found))
        scripts = [native_script(planned.program.graph) for planned in all_planned]
        code = _compile([planned.program for planned in all_planned], scripts, exploration.name)
        variants = [
            _variant_to_json(found, planned, script, code, follows_gradients)
            for found, planned, script in zip(exploration.found, all_planned, scripts, strict=True)
        ]
        state["shards"] = {
            name: _shard_checksums(tensors[name], placement)
            for name, placement in planner.placements.items()
            if placement is not None and name in tensors
        }
        plans = [planned.plan for planned in all_planned]
        groups = {rank_groups(plan.mesh, collective.axes) for plan in plans for collective in plan.collectives}
        manifest = {
            "name": exploration.name,
            "parameters": exploration.found[0].example.parameters.data,
            "outputs": options.outputs,
            "follows_gradients": follows_gradients,
            "groups": sorted(groups),
            **code.manifest,
            "state": state,
            "variants": variants,
        }
        write_package(Path(folder, "new"), tensors | _storable(code.constants), keys, code.files, manifest)
        os.replace(Path(folder, "new"), path)


def _depends_on_autograd_state(found: Explored) -> bool:
    """Whether a variant may give gradients to its arguments. Then it matters whether they require or have one."""
    targets = {target for target, *_ in found.data["effects"]}
    if Target.GRAD.name in targets or Target.HISTORY.name in targets:
        return True
    has_optimizer = bool(found.data["settings"])
    return has_optimizer and bool(targets)


class _NativeCode(NamedTuple):
    """The compiled graphs of a package. Each is known by its fingerprint."""

    files: dict[str, bytes]
    constants: dict[str, Tensor]
    manifest: dict[str, Any]  # What the manifest says about them.
    conditions: dict[str, Sequence[Condition]]  # What each graph's code assumes of the variable sizes.


def _compile(programs: list[Program], scripts: list[Script], step_name: str) -> _NativeCode:
    """Compile each distinct graph of the programs and their scripts once."""
    graphs: dict[str, Graph] = {}
    takes_any_length: dict[str, bool] = {}
    for script in scripts:
        for graph in script.graphs():
            graphs[graph.fingerprint] = graph
    for program in programs:
        for update in program.updates:
            graphs[update.kernel.fingerprint] = update.kernel
            takes_any_length[update.kernel.fingerprint] = update.takes_any_length

    files: dict[str, bytes] = {}
    conditions: dict[str, Sequence[Condition]] = {}
    limits, unknowns = {}, {}
    own_libraries: set[str] = set()
    for count, (name, graph) in enumerate(graphs.items(), 1):
        with stage(f"compiling {step_name}, part {count} of {len(graphs)}"):
            library = native.compiled(graph, takes_any_length.get(name, False))
        files[f"{name}.so"], files[f"{name}.json"], assumed = library
        own_libraries |= native.own_libraries(library)
        # An unbacked size is known only during a run, so conditions on one cannot help to choose the variant.
        on_unbacked = [each for each in assumed if any(symbol.is_late for symbol in each.test.symbols)]
        conditions[name] = [each for each in assumed if each not in on_unbacked]
        if on_unbacked:
            limits[name] = [each.test for each in on_unbacked]
        if sizes := unknowns_in(graph.sizes()):
            unknowns[name] = sizes

    files |= {f"{name}.so": building.built_library(name) for name in sorted(own_libraries)}

    constants: dict[str, Tensor] = {}
    for graph in [*(program.graph for program in programs), *graphs.values()]:
        for index, constant in enumerate(graph.constants.values()):
            constants[constant_name(graph.fingerprint, index)] = constant.cpu()
    manifest: dict[str, Any] = {
        "code": {name: graph.device.type for name, graph in graphs.items()},
        "kernels": {name: building.source_hash(name) for name in sorted(own_libraries)},
        "constants": list(constants),
        "target": native.target({graph.device for graph in graphs.values()}),
        "operators": sorted({op for graph in graphs.values() for op in native.custom_operators(graph)}),
    }
    if unknowns:
        manifest["unknowns"] = unknowns
    if limits:
        manifest["limits"] = limits
    return _NativeCode(files, constants, manifest, conditions)


def _variant_to_json(
    found: Explored, planned: Planned, script: Script, code: _NativeCode, follows_gradients: bool
) -> dict[str, Any]:
    program = planned.program
    conditions = list(program.conditions)
    for graph, numbers in script.parts():
        conditions += _at_slots(code.conditions[graph.fingerprint], numbers)
    for update in program.updates:
        conditions += code.conditions[update.kernel.fingerprint]
    variables = variables_to_json(found, distinct(conditions))
    arguments = found.example.leaves.descriptions(follows_gradients, variables.get("variables", {}))
    return {"arguments": arguments, **found.data, **variables, **program_to_json(found.names, planned, script)}


def _at_slots(conditions: Sequence[Condition], numbers: Sizes) -> Iterator[Condition]:
    """Yield what the conditions of code that layers share ask of the variable sizes, for one layer's `numbers`."""
    for test, source in conditions:
        rest = replaced(test, {symbol: numbers[symbol.name] for symbol in test.symbols if symbol.name in numbers})
        if type(rest) is Size:
            yield Condition(rest, source)
        else:
            assert rest, f"the code that layers share needs {test}"


class _VariantPlanner:
    """Plans a package's variants. The first one that takes a tensor of the state decides its layout for all of them."""

    def __init__(self, options: Options) -> None:
        self._options = replace(options, backend="inductor")
        self._mesh: Mesh | None = None
        self._layouts: dict[str, str] = {}  # Of the state so far, as text.
        self._done: dict[str, Planned] = {}
        self.placements: dict[str, Placement | None] = {}  # Of every input so far that is not an argument.

    def plan(self, found: Explored) -> Planned:
        """Plan and lower a variant, unless an equal one has been."""
        spec = _with_arguments_in_flight(found)
        task, options = spec.task, self._options
        state = {input.name for input in task.inputs if input.role in STATE}
        passed = {name: text for name, text in task.given.items() if name not in state}
        key = repr((spec.key, passed, task.graph.symbols()))
        if key not in self._done:
            if self._mesh is not None:
                given = passed | {name: text for name, text in self._layouts.items() if name in state}
                spec = spec._replace(task=replace(task, given=given), meshes=[self._mesh])
                # A plan that the user gave is for the first variant only, but its hardware holds for all.
                hardware = options.hardware
                if hardware is None and options.plan is not None:
                    hardware = options.plan.hardware
                options = replace(options, plan=None, hardware=hardware)
            self._done[key] = plan_step(found.trace, spec, options, local_hardware, Job(alone=True))
        planned = self._done[key]
        mesh = self._mesh = planned.sharding.mesh
        for name, value, layout in zip(found.names, task.graph.inputs, planned.sharding.arriving, strict=True):
            if name not in found.data["tensors"].values():
                self.placements.setdefault(name, Placement.of(mesh, layout))
            if name in state and name not in self._layouts:
                self._layouts[name] = format_layout(layout, value.shape, mesh)
        return planned


def _with_arguments_in_flight(found: Explored) -> IOSpec:
    """Choose the arguments that may be results of unfinished collectives. Each gets a wait at its first use.

    They are those that the example has in flight, or all if it has none. The others, and any that the step writes, are
    waited for before the run.
    """
    spec, arguments = found.spec, set(found.data["tensors"].values())
    if spec.meshes[0].size == 1:
        return spec._replace(in_flight=frozenset())
    graph = spec.task.graph
    read_only = frozenset(
        index
        for index, (name, value) in enumerate(zip(found.names, graph.inputs, strict=True))
        if name in arguments and value not in graph.writes
    )
    in_example = read_only & spec.in_flight
    return spec._replace(in_flight=in_example if in_example else read_only)


def _storable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors as safetensors needs them: contiguous, and with no memory in common."""
    stored, storages = {}, set()
    for name, tensor in tensors.items():
        if tensor.dtype in _UNSTORABLE:
            raise Error(f"a package cannot store {name}, which is {tensor.dtype}. Hold it as torch.view_as_real gives.")
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
        stored[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    return stored


def _shard_checksums(tensor: Tensor, placement: Placement) -> list[int]:
    """Return the checksum of each rank's shard, so that a rank can verify its own without reading the rest."""
    mesh, layout = placement
    boxes_by_rank = [tuple(layout.boxes(tuple(tensor.shape), mesh, rank)) for rank in range(mesh.size)]
    one_holder = {boxes: rank for rank, boxes in enumerate(boxes_by_rank)}
    checksums = {boxes: checksum(take_shard(tensor, placement, rank)) for boxes, rank in one_holder.items()}
    return [checksums[boxes] for boxes in boxes_by_rank]

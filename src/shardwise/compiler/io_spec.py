"""How a call's tensors are laid out as it begins, and how its outputs are wanted."""

import fnmatch
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from shardwise.compiler.options import Options
from shardwise.compiler.rows import follow_rows
from shardwise.compiler.search.task import Task
from shardwise.errors import CaptureError
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.sizes import Sizes, at
from shardwise.ir.layout.text import format_layout
from shardwise.ir.roles import STATE, Role, Rows
from shardwise.tensor.shards import Placement

_LARGE_BUFFER = 2**16


class Form(NamedTuple):
    """What, besides its type, decides how a tensor enters a program."""

    placement: Placement | None = None
    part_dim: int | None = None
    in_flight: bool = False
    stays_whole: bool = False
    can_be_split: bool = False  # In place, with no harm to other tensors. Looked at only if the step writes to it.


class IOSpec(NamedTuple):
    task: Task
    meshes: list[Mesh]  # Those that the planner may choose from.
    in_flight: frozenset[int]
    local_outputs: dict[int, Rows]
    first_gradient: int | None = None  # As in `Captured`.
    scratch: frozenset[int] = frozenset()  # The inputs whose patches need not be taken back.

    @property
    def device(self) -> torch.device:
        return self.task.graph.device

    @property
    def trains(self) -> bool:
        """Whether it gives gradients, or writes anything but buffers and data."""
        task = self.task
        written = {task.inputs[index].role for index in task.graph.written_inputs()}
        return any(output.owner for output in task.outputs) or not written.isdisjoint((Role.PARAMETER, Role.COMPANION))

    @property
    def leaving(self) -> list[int]:
        """If an argument in flight gets a gradient, the outputs that are arguments' gradients: wanted early."""
        data = {input.name: index for index, input in enumerate(self.task.inputs) if input.role is Role.DATA}
        owners = {place: data[out.owner] for place, out in enumerate(self.task.outputs) if out.owner in data}
        return [] if self.in_flight.isdisjoint(owners.values()) else list(owners)

    @property
    def key(self) -> str:
        """All but the layouts that inputs come in and the meshes."""
        task = self.task
        ends = task.inputs, task.outputs, task.wanted, sorted(self.in_flight), self.local_outputs, self.first_gradient
        return repr(
            (
                task.graph.fingerprint,
                ends,
                task.reduce_dtype,
                task.caches,
                task.optimizer_copies,
                sorted(self.scratch),
                len(task.zero_padded),
            )
        )


def io_spec(
    trace: Trace, forms: list[Form], sizes: Sizes, options: Options, job_size: int, doubled: Callable[[], Trace]
) -> IOSpec:
    """`forms` are the inputs'. `doubled` traces the call with twice the rows in each `from_local` part."""
    meshes = options.meshes(job_size)
    # What is sharded already stays so, state before data, unless the options ask for another mesh.
    placed = sorted(
        (i for i, form in enumerate(forms) if form.placement), key=lambda i: trace.inputs[i].role not in STATE
    )
    for live in (placement.mesh for i in placed if (placement := forms[i].placement)):
        is_free = not isinstance(options.mesh, Mesh) and not options.pins and live.size == meshes[0].size
        if kept := [live] if is_free else [mesh for mesh in meshes if mesh.shape == live.shape]:
            meshes = kept
            break
    given = {}
    for input, value, form in zip(trace.inputs, trace.graph.inputs, forms, strict=True):
        if form.part_dim is not None:
            given[input.name] = f"S{form.part_dim}"
        elif form.placement and [form.placement.mesh.shape] == [mesh.shape for mesh in meshes]:
            given[input.name] = format_layout(form.placement.layout, at(value.shape, sizes), form.placement.mesh)
        elif form.stays_whole:
            given[input.name] = "R"

    returned = [index for index, output in enumerate(trace.captured.outputs) if output.is_returned]
    wanted: dict[int, tuple[int, int, int] | None] = dict.fromkeys(returned) if options.outputs == "dtensor" else {}
    parts = {index: form.part_dim for index, form in enumerate(forms) if form.part_dim is not None}
    local_outputs = _local_outputs(trace, parts, meshes[0].size, doubled) if options.outputs == "local" else {}
    wanted |= {index: (dim, outer, unit) for index, (dim, unit, _, outer) in local_outputs.items()}
    task = Task(trace.graph, trace.inputs, trace.captured.outputs, options.pins, given, wanted, options.reduce_dtype)
    task = replace(task, optimizer_copies=options.optimizer)
    in_flight = frozenset(i for i, form in enumerate(forms) if form.in_flight and trace.inputs[i].role is Role.DATA)
    spec = IOSpec(task, meshes, in_flight, local_outputs, trace.captured.first_gradient)
    return with_caches(spec, _caches(spec, forms)) if trace.graph.writes else spec


def with_caches(spec: IOSpec, caches: dict[str, tuple[int, ...]]) -> IOSpec:
    """Those inputs are state, as `Task.caches` has them."""
    inputs = [input._replace(role=Role.BUFFER) if input.name in caches else input for input in spec.task.inputs]
    return spec._replace(task=replace(spec.task, inputs=inputs, caches=spec.task.caches | caches))


def _caches(spec: IOSpec, forms: list[Form]) -> dict[str, tuple[int, ...]]:
    """An argument must look like no batch, which would be sharded anew at each call, to the user's surprise."""
    task, graph, found = spec.task, spec.task.graph, {}
    read = {x for node in graph.nodes for x in node.operands[node in task.patching :]} if task.patches else set()
    for input, value, form in zip(task.inputs, graph.inputs, forms, strict=True):
        patches = task.patches.get(value, []) if value.dtype.is_floating_point and value.ndim > 1 else []
        if not form.can_be_split or spec.meshes[0].size == 1:
            continue
        if input.role is Role.BUFFER:
            is_cache = bool(patches) or value.nbytes >= _LARGE_BUFFER
        else:
            is_pinned = any(glob == input.name or fnmatch.fnmatchcase(input.name, glob) for glob in task.pins)
            is_read = any(patch.nodes[0].values[0] in read for patch in patches[-1:])
            is_cache = is_pinned or (is_read and not spec.trains)
        if is_cache:
            found[input.name] = tuple(sorted({dim for patch in task.patches.get(value, ()) for dim in patch.dims}))
    return found


def _local_outputs(trace: Trace, parts: dict[int, int], ranks: int, doubled: Callable[[], Trace]) -> dict[int, Rows]:
    """`parts` has the dimension of each `from_local` input."""
    graph, key = trace.graph, tuple(parts.items())
    if key not in trace.local_outputs:
        # A dimension of size 1 cannot be followed, since any other of that size could be it.
        has_one_row = ranks > 1 and any(graph.inputs[index].shape[dim] == 1 for index, dim in parts.items())
        found = _rows_of_outputs(doubled() if has_one_row else trace, parts)
        for index, (dim, unit, part, outer) in found.items():
            shape = graph.outputs[index].shape if index < len(graph.outputs) else ()
            if part is not None and shape[dim : dim + 1] != (outer * graph.inputs[part].shape[parts[part]] * unit,):
                raise CaptureError(
                    f"output {index} has no dimension for the batch when that is one row, as after squeeze(), so it "
                    'cannot be divided among the ranks. Keep the dimension, or use outputs="whole".'
                )
        trace.local_outputs[key] = found
    return trace.local_outputs[key]


def _rows_of_outputs(trace: Trace, parts: dict[int, int]) -> dict[int, Rows]:
    graph = trace.graph
    returned = {
        index: value
        for index, (output, value) in enumerate(zip(trace.captured.outputs, graph.outputs, strict=True))
        if output.is_returned and value.ndim and value.numel()
    }
    if parts:
        found = follow_rows(graph, parts)
        return {index: found[value] for index, value in returned.items() if value in found}
    # With no parts, the batch is the first dimension of the data, and every output splits evenly.
    data = (i for i, input in enumerate(trace.inputs) if input.role is Role.DATA and input.gradient_of is None)
    found = follow_rows(graph, {index: 0 for index in data if graph.inputs[index].ndim})
    return {index: Rows(found[value].dim if value in found else 0, 1, None) for index, value in returned.items()}

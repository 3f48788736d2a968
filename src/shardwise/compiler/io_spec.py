"""Describing a call to the planner: how its tensors are laid out as it begins, and how its outputs are wanted.

One trace can be called with whole tensors, with shards, or with each rank's own part of a batch, and each of those
needs another program. An `IOSpec` is the trace's graph together with those facts.
"""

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
from shardwise.ir.graph import Value
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.sizes import Sizes, at
from shardwise.ir.layout.text import format_layout
from shardwise.ir.roles import STATE, Role, Rows
from shardwise.tensor.shards import Placement

_LARGE_BUFFER = 2**16  # The plan may shard a written buffer of at least so many bytes.


class InputForm(NamedTuple):
    """The facts about one input, besides its type, that decide how it enters a program."""

    placement: Placement | None = None  # Its layout, if it is sharded already.
    part_dim: int | None = None  # If each rank passes its own part with `from_local`, the dimension of the parts.
    in_flight: bool = False  # Whether it is the result of a collective that has not been waited for yet.
    stays_whole: bool = False  # Whether it must remain replicated.
    can_be_split: bool = False  # Whether it can be sharded in place, harming no other tensor. Only for written inputs.


class IOSpec(NamedTuple):
    """Everything about a call that its plan and its program depend on, apart from the user's options."""

    task: Task
    meshes: list[Mesh]  # Those that the planner may choose from.
    in_flight: frozenset[int]  # The arguments that the program itself waits for.
    local_outputs: dict[int, Rows]  # The outputs of which each rank gets only its own rows.
    first_gradient: int | None = None  # As in `Captured`. It is set for a module that has a backward.
    scratch: frozenset[int] = frozenset()  # The inputs whose patches need not be undone if a check fails.

    @property
    def device(self) -> torch.device:
        return self.task.graph.device

    @property
    def trains(self) -> bool:
        """Whether the step returns gradients, or writes to parameters, their gradients or optimizer state."""
        task = self.task
        written = {task.inputs[index].role for index in task.graph.written_inputs()}
        return any(output.owner for output in task.outputs) or not written.isdisjoint((Role.PARAMETER, Role.COMPANION))

    @property
    def leaving(self) -> list[int]:
        """The outputs that should be ready early: all the arguments' gradients, if an argument in flight gets one."""
        data = {input.name: index for index, input in enumerate(self.task.inputs) if input.role is Role.DATA}
        owners = {place: data[out.owner] for place, out in enumerate(self.task.outputs) if out.owner in data}
        return [] if self.in_flight.isdisjoint(owners.values()) else list(owners)

    @property
    def key(self) -> str:
        """A text that identifies the spec, apart from its meshes, its pins and the layouts that its inputs come in."""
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
    trace: Trace, forms: list[InputForm], sizes: Sizes, options: Options, job_size: int, doubled: Callable[[], Trace]
) -> IOSpec:
    """Describe one call of a trace, whose inputs have these `forms`.

    `doubled` traces the call again with twice the rows in each `from_local` part. It is needed only for a batch of one.
    """
    meshes = _allowed_meshes(trace, forms, options, job_size)
    given = {}
    for input, value, form in zip(trace.inputs, trace.graph.inputs, forms, strict=True):
        if form.part_dim is not None:
            given[input.name] = f"S{form.part_dim}"
        elif form.placement and len(meshes) == 1 and form.placement.mesh.shape == meshes[0].shape:
            given[input.name] = format_layout(form.placement.layout, at(value.shape, sizes), form.placement.mesh)
        elif form.stays_whole:
            given[input.name] = "R"

    wanted: dict[int, tuple[int, int, int] | None] = {}
    local_outputs: dict[int, Rows] = {}
    if options.outputs == "dtensor":
        wanted = {index: None for index, output in enumerate(trace.captured.outputs) if output.is_returned}
    elif options.outputs == "local":
        parts = {index: form.part_dim for index, form in enumerate(forms) if form.part_dim is not None}
        local_outputs = _local_outputs(trace, parts, meshes[0].size, doubled)
        wanted = {index: (rows.dim, rows.outer, rows.unit) for index, rows in local_outputs.items()}
    task = Task(trace.graph, trace.inputs, trace.captured.outputs, options.pins, given, wanted, options.reduce_dtype)
    task = replace(task, optimizer_copies=options.optimizer)
    in_flight = frozenset(i for i, form in enumerate(forms) if form.in_flight and trace.inputs[i].role is Role.DATA)
    spec = IOSpec(task, meshes, in_flight, local_outputs, trace.captured.first_gradient)
    return with_caches(spec, _find_caches(spec, forms)) if trace.graph.writes else spec


def _allowed_meshes(trace: Trace, forms: list[InputForm], options: Options, job_size: int) -> list[Mesh]:
    """Keep the mesh on which inputs are sharded already, unless the options ask for another. State goes before data."""
    meshes = options.meshes(job_size)
    sharded = [(input, form.placement) for input, form in zip(trace.inputs, forms, strict=True) if form.placement]
    sharded.sort(key=lambda entry: entry[0].role not in STATE)
    is_unconstrained = not isinstance(options.mesh, Mesh) and not options.pins
    for _, placement in sharded:
        if is_unconstrained and placement.mesh.size == meshes[0].size:
            return [placement.mesh]
        if matching := [mesh for mesh in meshes if mesh.shape == placement.mesh.shape]:
            return matching
    return meshes


def with_caches(spec: IOSpec, caches: dict[str, tuple[int, ...]]) -> IOSpec:
    """Return the spec in which these inputs are state that stays sharded between calls. See `Task.caches`."""
    inputs = [input._replace(role=Role.BUFFER) if input.name in caches else input for input in spec.task.inputs]
    return spec._replace(task=replace(spec.task, inputs=inputs, caches=spec.task.caches | caches))


def _find_caches(spec: IOSpec, forms: list[InputForm]) -> dict[str, tuple[int, ...]]:
    """Choose the written inputs whose lasting layout the plan may choose, each with the dimensions that stay whole.

    A buffer qualifies if it is large, or is written in part. An argument must be pinned, or else look like a decoder's
    cache: written in part and then read, by a step that does not train. A batch must not qualify, since it would be
    sharded anew at each call, to the user's surprise.
    """
    task, graph = spec.task, spec.task.graph
    if spec.meshes[0].size == 1:
        return {}
    read: set[Value] = set()
    if task.patches:
        for node in graph.nodes:
            # A node that only passes a patched input on does not read it.
            read.update(node.operands[1:] if node in task.patching else node.operands)
    found = {}
    for input, value, form in zip(task.inputs, graph.inputs, forms, strict=True):
        if not form.can_be_split:
            continue
        patches = task.patches.get(value, [])
        is_patched = bool(patches) and value.dtype.is_floating_point and value.ndim > 1
        if input.role is Role.BUFFER:
            is_cache = is_patched or value.nbytes >= _LARGE_BUFFER
        else:
            is_pinned = any(glob == input.name or fnmatch.fnmatchcase(input.name, glob) for glob in task.pins)
            is_read = is_patched and patches[-1].nodes[0].values[0] in read
            is_cache = is_pinned or (is_read and not spec.trains)
        if is_cache:
            found[input.name] = tuple(sorted({dim for patch in patches for dim in patch.dims}))
    return found


def _local_outputs(trace: Trace, parts: dict[int, int], ranks: int, doubled: Callable[[], Trace]) -> dict[int, Rows]:
    """Find where each rank's own rows are in the outputs. The answer is kept with the trace.

    `parts` maps the index of each `from_local` input to its batch dimension.
    """
    graph = trace.graph
    key = tuple(parts.items())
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
    """Follow the batch to each tensor that the step returns, other than scalars and empty ones."""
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

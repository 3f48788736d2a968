"""How a call's tensors are laid out as it begins, and how its outputs are wanted."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.capture.trace import capture
from shardwise.capture.walk import STATE, Role
from shardwise.errors import CaptureError
from shardwise.layout.mesh import Mesh
from shardwise.layout.text import format_layout
from shardwise.planner.task import Task
from shardwise.rules.normalise import normalise
from shardwise.runtime.in_flight import is_in_flight
from shardwise.runtime.options import Options
from shardwise.runtime.parts import Part, even_counts
from shardwise.runtime.rows import Rows, follow_rows
from shardwise.runtime.traces import Call, Trace, running_plainly
from shardwise.state.dtensors import dtensor_placement, is_dtensor
from shardwise.state.gather import is_split
from shardwise.state.sharded import planned_placement
from shardwise.state.shards import Placement


class Form(NamedTuple):
    """What, besides its shape, decides how a tensor enters a program."""

    placement: Placement | None = None
    part_dim: int | None = None
    in_flight: bool = False


PLAIN = Form()

_kept_whole = WeakIdKeyDictionary()
_followed: "WeakKeyDictionary[Trace, dict[Any, dict[int, Rows]]]" = WeakKeyDictionary()


def keep_layout(tensor: torch.Tensor) -> None:
    """No later plan may split this tensor if it is whole now: autograd graphs and eager optimizers refer to it."""
    if not is_split(tensor):
        _kept_whole[tensor] = True


def form_of(tensor: Any) -> Form:
    if type(tensor) is torch.Tensor:
        return PLAIN
    if type(tensor) is Part:  # Uneven parts are waited for at once, to be evened out.
        return Form(None, tensor.dim, is_in_flight(tensor.tensor) and tensor.counts == even_counts(tensor.counts))
    if is_dtensor(tensor):
        placement = dtensor_placement(tensor)
        return Form(placement, None, placement is not None and is_in_flight(tensor))
    return Form(planned_placement(tensor), None, is_in_flight(tensor))


def input_tensors(call: Call) -> list[Any]:
    """For each input of the trace, the caller's tensor, or None if it is yet to be made."""
    tensors = call.signature.tensors | call.trace.captured.adopted
    return [tensors.get(input.name) for input in call.trace.inputs]


class Border(NamedTuple):
    task: Task
    meshes: list[Mesh]
    in_flight: frozenset[int]
    local_outputs: dict[int, Rows]

    @property
    def device(self) -> torch.device:
        """The one that does the work."""
        values = [*self.task.graph.inputs, *(value for node in self.task.graph.nodes for value in node.values)]
        return next((value.device for value in values if value.device.type != "cpu"), torch.device("cpu"))

    @property
    def leaving(self) -> list[int]:
        """If an argument in flight gets a gradient, the outputs that are arguments' gradients: wanted early."""
        data = {input.name: index for index, input in enumerate(self.task.inputs) if input.role is Role.DATA}
        owners = {place: data[out.owner] for place, out in enumerate(self.task.outputs) if out.owner in data}
        return [] if self.in_flight.isdisjoint(owners.values()) else list(owners)


def border_of(call: Call, options: Options, job_size: int) -> Border:
    trace = call.trace
    values = trace.graph.inputs
    tensors = input_tensors(call)
    forms = [PLAIN if tensor is None else form_of(tensor) for tensor in tensors]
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
    for input, value, form, tensor in zip(trace.inputs, values, forms, tensors, strict=True):
        if form.part_dim is not None:
            given[input.name] = f"S{form.part_dim}"
        elif form.placement and [form.placement.mesh.shape] == [mesh.shape for mesh in meshes]:
            given[input.name] = format_layout(form.placement.layout, value.shape, form.placement.mesh)
        elif tensor is not None and not form.placement and tensor in _kept_whole:
            given[input.name] = "R"

    returned = [index for index, output in enumerate(trace.captured.outputs) if output.is_returned]
    wanted: dict[int, str | None] = dict.fromkeys(returned) if options.outputs == "dtensor" else {}
    parts = {index: form.part_dim for index, form in enumerate(forms) if form.part_dim is not None}
    local_outputs = _local_outputs(call, parts, meshes[0].size) if options.outputs == "local" else {}
    for index, (dim, unit, _, outer) in local_outputs.items():
        rows = trace.graph.outputs[index].shape[dim] // outer // unit
        wanted[index] = f"S{dim}{f'/{outer}' * (outer > 1)}:{unit * -(-rows // meshes[0].size)}"
    task = Task(trace.graph, trace.inputs, trace.captured.outputs, options.pins, given, wanted)
    in_flight = frozenset(i for i, form in enumerate(forms) if form.in_flight and trace.inputs[i].role is Role.DATA)
    return Border(task, meshes, in_flight, local_outputs)


def _local_outputs(call: Call, parts: dict[int, int], ranks: int) -> dict[int, Rows]:
    """`parts` has the dimension of each `from_local` input."""
    known, key = _followed.setdefault(call.trace, {}), tuple(parts.items())
    if key not in known:
        graph = call.trace.graph
        has_one_row = ranks > 1 and any(graph.inputs[index].shape[dim] == 1 for index, dim in parts.items())
        known[key] = _rows_of_outputs(_with_more_rows(call, parts) if has_one_row else call.trace, parts)
        for index, (dim, unit, part, outer) in known[key].items():
            shape = graph.outputs[index].shape if index < len(graph.outputs) else ()
            if part is not None and shape[dim : dim + 1] != (outer * graph.inputs[part].shape[parts[part]] * unit,):
                raise CaptureError(
                    f"output {index} has no dimension for the batch when that is one row, as after squeeze(), so it "
                    'cannot be divided among the ranks. Keep the dimension, or use outputs="whole".'
                )
    return known[key]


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


def _with_more_rows(call: Call, parts: dict[int, int]) -> Trace:
    """A dimension of size 1 cannot be followed, since any other of that size could be it."""
    tensors = input_tensors(call)
    before = {index: tensors[index].counts for index in parts}
    try:
        for index, counts in before.items():
            tensors[index].counts = [2 * count for count in counts]
        with running_plainly():
            captured = capture(call.invoke, call.signature, torch.device("cpu"), "")
        return Trace(captured, normalise(captured.graph).graph, captured.inputs)
    finally:
        for index, counts in before.items():
            tensors[index].counts = counts

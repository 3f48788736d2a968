"""How a call's tensors are laid out as it begins, and how its outputs are wanted."""

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.capture.walk import STATE, Role
from shardwise.layout.mesh import Mesh
from shardwise.layout.text import format_layout
from shardwise.planner.task import Task
from shardwise.runtime.in_flight import is_in_flight
from shardwise.runtime.options import Options
from shardwise.runtime.parts import Part, even_counts
from shardwise.runtime.traces import Call
from shardwise.state.dtensors import dtensor_placement, is_dtensor
from shardwise.state.sharded import planned_placement
from shardwise.state.shards import Placement


class Form(NamedTuple):
    """What, besides its shape, decides how a tensor enters a program."""

    placement: Placement | None = None
    part_dim: int | None = None
    in_flight: bool = False


PLAIN = Form()

_kept_whole = WeakIdKeyDictionary()


def keep_layout(tensor: torch.Tensor) -> None:
    """No later plan may split this tensor if it is whole now: autograd graphs and eager optimizers refer to it."""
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
    tensors = call.survey.tensors | call.trace.captured.adopted
    return [tensors.get(input.name) for input in call.trace.inputs]


class Rows(NamedTuple):
    """A local output: along `dim` it has `unit` elements for each row of `part`. With no part, it splits evenly."""

    dim: int
    unit: int
    part: int | None  # An input's index.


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
    local_outputs = {}
    parts = [
        (i, form.part_dim, values[i].shape[form.part_dim]) for i, form in enumerate(forms) if form.part_dim is not None
    ]
    for index in returned if options.outputs == "local" else ():
        shape = trace.graph.outputs[index].shape
        if (rows := _rows_of(shape, parts)) is not None:
            local_outputs[index] = rows
            wanted[index] = f"S{rows.dim}:{rows.unit * -(-shape[rows.dim] // rows.unit // meshes[0].size)}"
    task = Task(trace.graph, trace.inputs, trace.captured.outputs, options.pins, given, wanted)
    in_flight = frozenset(i for i, form in enumerate(forms) if form.in_flight and trace.inputs[i].role is Role.DATA)
    return Border(task, meshes, in_flight, local_outputs)


def _rows_of(shape: tuple[int, ...], parts: list[tuple[int, int, int]]) -> Rows | None:
    if not shape or 0 in shape:
        return None
    for index, dim, rows in parts:
        if dim < len(shape) and shape[dim] == rows:
            return Rows(dim, 1, index)
    for index, dim, rows in parts:
        if rows and (shape[0] == rows or (dim == 0 and shape[0] % rows == 0)):  # A batch flattened with its sequence.
            return Rows(0, shape[0] // rows, index)
    return Rows(0, 1, None)

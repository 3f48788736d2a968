"""A built program tied to one trace and one set of live state: the path that every repeated call takes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch.subclass import local_part
from shardwise.capture.walk import STATE, Role
from shardwise.comm.job import Job
from shardwise.errors import CaptureError
from shardwise.graph.execute import plain_operators
from shardwise.graph.views import memory_order
from shardwise.layout.layout import REPLICATED, Shape
from shardwise.layout.mesh import Mesh
from shardwise.lowering.arrival import only_read, ticket_for
from shardwise.runtime import parts
from shardwise.runtime.border import Border, form_of, input_tensors
from shardwise.runtime.effects import (
    History,
    continue_backward,
    finish_call,
    into_history,
    made_input,
    refuse_shared_memory,
)
from shardwise.runtime.in_flight import collective_behind, earlier_waits, waited
from shardwise.runtime.later import Later
from shardwise.runtime.options import Options
from shardwise.runtime.planning import Planned
from shardwise.runtime.rows import Rows
from shardwise.runtime.traces import Call
from shardwise.source import user_line
from shardwise.state import dtensors
from shardwise.state.gather import is_split, whole
from shardwise.state.optimizers import serve_optimizers
from shardwise.state.place import mark_agreed
from shardwise.state.replicas import Replicas
from shardwise.state.sharded import ShardedTensor
from shardwise.state.shards import Placement, dense_strides, strides_in_order, take_shard, with_strides

_ALIGNMENT = 16  # Inductor's GPU kernels take inputs to start at a multiple of this many bytes.


class Given(NamedTuple):
    """For each input of a run: the caller's tensor, this rank's shard of it, and that as the program can read it."""

    tensors: list[Any]
    shards: list[Tensor]
    dense: list[Tensor]


class Binding:
    def __init__(
        self, call: Call, border: Border, planned: Planned, executable: Any, options: Options, token: bytes
    ) -> None:
        self.standing, self.token = call.signature.standing, token
        self._border, self._planned, self._executable, self._options = border, planned, executable, options
        task, self._device, self._leaving = border.task, border.device, border.leaving
        if any(output.owner for output in task.outputs):  # Gradients leave, so an eager optimizer may follow.
            serve_optimizers()
        self._tensors = input_tensors(call)
        self._names = [input.name for input in task.inputs]
        self._written = [index for index, value in enumerate(task.graph.inputs) if value in task.graph.writes]
        self._writes_data = any(task.inputs[index].role is Role.DATA for index in self._written)
        first_gradient = call.trace.captured.first_gradient
        self._given_at_once = range(len(task.outputs) if first_gradient is None else first_gradient)
        # A module's backward comes later, when the caller may have changed the tensor.
        self._only_read = only_read(planned.program.graph) if first_gradient is None else set()
        self._indices = {name: index for index, name in enumerate(self._names)}
        self._dense = Tensor.contiguous if self._device.type == "cpu" else _aligned
        self._made = [index for index, tensor in enumerate(self._tensors) if tensor is None]
        self._varying = [index for index, name in enumerate(self._names) if name in call.signature.call.tensors]
        self.replicas = Replicas(
            {
                input.name: tensor
                for input, tensor in zip(task.inputs, self._tensors, strict=True)
                if input.role in (Role.PARAMETER, Role.BUFFER) and isinstance(tensor, Tensor)
            },
            {self._names[index] for index in self._written},
        )
        self._updates = any(task.inputs[index].role in STATE for index in self._written)
        self._strides = {
            index: strides_in_order(task.graph.outputs[index].shape, order)
            for index, order in call.trace.captured.orders.items()
        }
        for index in self._varying:
            self._tensors[index] = None
        self._shards = [tensor.local if type(tensor) is ShardedTensor else tensor for tensor in self._tensors]
        # Data that the function refers to, and does not take as an argument, may need converting too.
        self._converted = self._varying + [
            index
            for index, tensor in enumerate(self._tensors)
            if tensor is not None and task.inputs[index].role not in STATE and type(tensor) is not Tensor
        ]

    def run(self, call: Call, job: Job) -> Any:
        given = self._given(call, job)
        with plain_operators():
            try:
                results = self._executable.run(given.dense, user_line)
            finally:
                job.progress.is_midway |= self._executable.is_updating
            outputs = self._outputs(given, results, job)
        return self._finish(call, given, outputs, job, partial(history, job))

    def _finish(self, call: Call, given: Given, outputs: list[Tensor], job: Job, history: History | None) -> Any:
        returned = finish_call(call, outputs, self._new_state(call, given, job), history)
        if self._updates:
            job.progress.end_update()
        return returned

    def _given(self, call: Call, job: Job) -> Given:
        tensors, shards = self._tensors.copy(), self._shards.copy()
        for index in self._varying:
            tensors[index] = call.signature.call.tensors[self._names[index]]
        if self._writes_data:
            refuse_shared_memory(self._names, tensors, self._written, call)
        with plain_operators():
            for index in self._converted:
                shards[index] = self._shard_of(index, tensors[index], job)
            for index in self._made:
                shape = self._executable.program.graph.inputs[index].shape
                shards[index] = made_input(call, index, shape, job.rank)
            return Given(tensors, shards, list(map(self._dense, shards)))

    def _outputs(self, given: Given, results: Sequence[Tensor], job: Job) -> list[Tensor]:
        """After the program has run. What it wrote to copies is written to the caller's tensors."""
        tensors, shards, dense = given
        if self._updates:
            job.progress.begin_update()
        for index in self._written:
            if dense[index] is not shards[index]:
                shards[index].copy_(dense[index])
        if self._written:  # So that autograd notices, in a graph that saved one of them.
            torch.autograd.graph.increment_version([t for i in self._written if (t := tensors[i]) is not None])
            self.replicas.accept_writes()
        return [self._output(index, results[index], tensors, job) for index in self._given_at_once]

    def _new_state(self, call: Call, given: Given, job: Job) -> dict[str, Tensor]:
        task, made = self._border.task, {}
        for index in self._made:
            name, _, owner, *_ = task.inputs[index]
            if name in call.trace.captured.fills:
                strides = dense_strides(given.tensors[self._indices[owner]]) if owner else None
                shape, placement = task.graph.inputs[index].shape, self._planned.placements[index]
                made[name] = _as_state(given.shards[index], shape, strides, placement, job)
        return made

    def _later(self, sources: list[Tensor], given: Given) -> Later:
        """Before the program runs. It goes behind the waits even on a rank that has looked at an argument early."""
        arguments = (given.tensors[index] for index in self._border.in_flight)
        return Later(sources, self._device, earlier_waits(x.tensor if type(x) is parts.Part else x for x in arguments))

    def _shard_of(self, index: int, tensor: Any, job: Job) -> Tensor:
        if index in self._border.in_flight:
            return ticket_for(lambda: self._arrived_shard(index, tensor, job), index in self._only_read)
        if type(tensor) is Tensor and self._planned.placements[index] is None:
            return tensor
        return self._arrived_shard(index, tensor, job)

    def _arrived_shard(self, index: int, tensor: Any, job: Job) -> Tensor:
        placement = self._planned.placements[index]
        if type(tensor) is parts.Part:
            given = waited(tensor.tensor)
            shard = parts.to_shard(given, tensor.dim, tensor.counts, parts.even_counts(tensor.counts), job)
        elif placement is not None and form_of(tensor).placement == placement:
            given = tensor.local if type(tensor) is ShardedTensor else waited(local_part(tensor))
            shard = dtensors.padded(given, placement.layout.local_shape(tuple(tensor.shape)))
        else:
            given = tensor if is_split(tensor) else waited(tensor)
            shard = waited(whole(tensor)) if is_split(tensor) else given
            shard = shard if placement is None else take_shard(shard, placement, job.rank)
        if index in self._written and (shard is not given or index in self._border.in_flight):
            raise CaptureError(
                f"the step changes {self._names[index]} in place, but it is in flight or split unevenly, so the "
                "change would be made to a copy. Use an operator that returns a new tensor."
            )
        return shard

    def _output(self, index: int, shard: Tensor, tensors: list[Any], job: Job) -> Tensor:
        task, sharding = self._border.task, self._planned.sharding
        (owner, is_returned), layout = task.outputs[index], sharding.outputs[index]
        shape, strides = task.graph.outputs[index].shape, self._strides.get(index)
        if is_returned and self._options.outputs == "dtensor" and torch.distributed.is_initialized():
            return dtensors.to_dtensor(shard, shape, sharding.mesh, layout, job.rank, self._options.device_mesh)
        if is_returned and layout == REPLICATED:
            return with_strides(shard, strides)
        owner_index = None if owner is None else self._indices[owner]
        holder = None if owner_index is None else tensors[owner_index]
        if is_returned or type(holder) is parts.Part:
            rows = self._border.local_outputs[index] if is_returned else Rows(holder.dim, 1, owner_index)  # type: ignore[union-attr]
            own = parts.from_shard(shard, rows.dim, *row_counts(rows, shape, tensors, job), job, rows.outer)
            return with_strides(own, strides and strides_in_order(own.shape, memory_order(shape, strides) or ()))
        if dtensors.is_dtensor(holder):
            own_mesh = holder.device_mesh  # type: ignore[union-attr]
            mesh = sharding.mesh if layout.splits else Mesh(*own_mesh.shape)
            return dtensors.to_dtensor(shard, shape, mesh, layout, job.rank, own_mesh)
        return _as_state(shard, shape, strides, Placement.of(sharding.mesh, layout), job)


class PausingBinding(Binding):
    """For a step whose backward reaches an argument in flight. Its gradient travels while the rest of the step runs."""

    def run(self, call: Call, job: Job) -> Any:
        given = self._given(call, job)
        later, has_grad, returned = self._later([], given), torch.is_grad_enabled(), []
        with plain_operators():
            ready, resume = self._executable.begin(given.dense.copy(), user_line)
            gradients = {i: self._output(i, ready[i], given.tensors, job) for i in self._leaving}

        def finish() -> tuple[()]:
            with plain_operators():
                outputs = self._outputs(given, resume(), job)
            with torch.set_grad_enabled(has_grad):
                returned.append(self._finish(call, given, outputs, job, None))
            return ()

        later.put_off.append(finish)
        continue_backward([*into_history(call, gradients, partial(history, job)), (later.token, later.token.detach())])
        return returned.pop()


def row_counts(rows: Rows, shape: tuple[int, ...], tensors: list[Any], job: Job) -> tuple[list[int], list[int]]:
    """How much of a local output each rank's caller has, and how much each rank's program has."""
    dim, unit, part, _ = rows
    counts = [shape[dim], *[0] * (job.size - 1)] if part is None else tensors[part].counts
    held = [unit * count for count in parts.even_counts(counts)]
    return held if part is None else [unit * count for count in counts], held


def _as_state(shard: Tensor, shape: Shape, strides: Shape | None, placement: Placement | None, job: Job) -> Tensor:
    if placement is not None:
        return ShardedTensor(shard, shape, placement, job.rank, strides)
    shard = with_strides(shard, strides)
    mark_agreed(shard)
    return shard


def history(job: Job, argument: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    tensor, sharers = gradient_target(argument, job)
    return tensor, grad / sharers if sharers > 1 else grad


def gradient_target(argument: Any, job: Job) -> tuple[Tensor, int]:
    """The tensor into whose eager history an argument's gradient flows, and what to divide that gradient by."""
    if type(argument) is parts.Part:
        return waited(argument.tensor), 1
    if dtensors.is_dtensor(argument):
        return argument, 1
    # A collective's backward adds up the ranks' gradients, and here they are all the same one.
    tensor = waited(argument)
    return tensor, 1 if collective_behind(tensor) is None else job.size


def _aligned(tensor: Tensor) -> Tensor:
    return (
        tensor.contiguous()
        if tensor.data_ptr() % _ALIGNMENT == 0
        else tensor.clone(memory_format=torch.contiguous_format)
    )

"""Inputs and outputs on a real rank. State is sharded already, so only data has to be cut for each run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.subclass import local_part
from shardwise.comm.job import Job
from shardwise.compiler.compilation import Compilation
from shardwise.compiler.options import Options
from shardwise.compiler.spmd.arrival import read_only_arrivals, ticket_for
from shardwise.errors import CaptureError
from shardwise.frontend.call import Call
from shardwise.ir.execute import plain_operators
from shardwise.ir.layout.layout import REPLICATED, Shape
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.sizes import Sizes, at
from shardwise.ir.roles import STATE, Role, Rows
from shardwise.ir.views import memory_order
from shardwise.runtime.arguments import parts
from shardwise.runtime.arguments.forms import form_of, keep_layout
from shardwise.runtime.arguments.in_flight import collective_behind, waited
from shardwise.runtime.arguments.shards import RunInputs, Shards
from shardwise.runtime.arguments.whole import Division
from shardwise.runtime.effects import make_input
from shardwise.tensor import dtensors
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.optimizers import install_optimizer_hooks
from shardwise.tensor.place import agreed_until_written, is_agreed, mark_agreed
from shardwise.tensor.replicas import Replicas
from shardwise.tensor.sharded import ShardedTensor, ShardedView
from shardwise.tensor.shards import Placement, strides_in_order, take_shard, with_strides

_ALIGNMENT = 16  # Inductor's GPU kernels take inputs to start at a multiple of this many bytes.


class RankShards(Shards):
    """Converts between the caller's tensors and one real rank's shards."""

    def __init__(self, call: Call, compilation: Compilation, options: Options, job: Job) -> None:
        super().__init__(call, compilation)
        self._options, self._job, self._placements = options, job, compilation.placements
        task, graph = self._task, compilation.program.graph
        self._local_shapes = [value.shape for value in graph.inputs]
        # The arguments in flight that the program may read without a copy. A module has none, since its backward comes
        # later, when the caller may have changed the tensor.
        self._only_read = set() if compilation.parts else read_only_arrivals(graph)
        self._dense = dense_on(self._spec.device)
        self._shards = [tensor.local if type(tensor) is ShardedTensor else tensor for tensor in self.persistent]
        # Data that the function refers to, and does not take as an argument, may need converting too.
        self._converted = self._varying + [
            index
            for index, tensor in enumerate(self.persistent)
            if tensor is not None and task.inputs[index].role not in STATE and type(tensor) is not Tensor
        ]
        self._caches = [self.names[index] for index in self._varying if task.inputs[index].role is Role.BUFFER]
        self.replicas = Replicas(
            {
                input.name: tensor
                for input, tensor in zip(task.inputs, self.persistent, strict=True)
                if input.role in (Role.PARAMETER, Role.BUFFER) and isinstance(tensor, Tensor)
            },
            {self.names[index] for index in self.written},
        )
        if any(output.owner for output in task.outputs):  # Gradients leave, so an eager optimizer may follow.
            install_optimizer_hooks()
        if compilation.parts:  # The caller's autograd graph will refer to the state that gets gradients.
            for output in task.outputs[self._spec.first_gradient :]:
                index = self.indices[output.owner or ""]
                if task.inputs[index].role in STATE and self.persistent[index] is not None:
                    keep_layout(self.persistent[index])

    def are_agreed(self, call: Call) -> bool:
        return all(is_agreed(call.signature.call.tensors[name]) for name in self._caches)

    def accept_caches(self, tensors: list[Any]) -> None:
        for name in self._caches:
            agreed_until_written(tensors[self.indices[name]])

    def _cut(self, call: Call, tensors: list[Any]) -> RunInputs:
        shards = self._shards.copy()
        with plain_operators():
            for index in self._converted:
                shards[index] = self._shard_of(index, tensors[index], call.sizes)
            for index in self.made:
                shards[index] = make_input(call, index, self._local_shapes[index], self._job.rank)
            return RunInputs(tensors, shards, list(map(self._dense, shards)), call.sizes)

    def write_back(self, given: RunInputs) -> None:
        for index in self.written:
            if given.dense[index] is not given.shards[index]:
                given.shards[index].copy_(given.dense[index])
            if type(given.tensors[index]) is ShardedView:
                given.tensors[index].copy_(given.shards[index])

    def output(self, index: int, shard: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor:
        task, sharding, job = self._task, self._sharding, self._job
        owner, is_returned = task.outputs[index]
        shape, layout, strides = self._output_form(index, sizes)
        if is_returned and self._options.outputs == "dtensor" and torch.distributed.is_initialized():
            return dtensors.to_dtensor(shard, shape, sharding.mesh, layout, job.rank, self._options.device_mesh)
        if is_returned and layout == REPLICATED:
            return with_strides(shard, strides)
        # What remains is a result of which each rank gets its own rows, or a gradient or state that is to be of the
        # same kind as the input that owns it.
        owner_index = None if owner is None else self.indices[owner]
        holder: Any = None if owner_index is None else tensors[owner_index]
        if is_returned or type(holder) is parts.Part:
            rows = at(self._spec.local_outputs[index], sizes) if is_returned else Rows(holder.dim, 1, owner_index)
            own = parts.from_shard(shard, rows.dim, *self._row_counts(rows, shape, tensors), job, rows.outer)
            if strides:
                strides = strides_in_order(own.shape, memory_order(shape, strides) or ())
            return with_strides(own, strides)
        if dtensors.is_dtensor(holder):
            mesh = sharding.mesh if layout.splits else Mesh(*holder.device_mesh.shape)
            return dtensors.to_dtensor(shard, shape, mesh, layout, job.rank, holder.device_mesh)
        return self._as_state(shard, shape, strides, Placement.of(sharding.mesh, layout))

    def new_state(self, index: int, given: RunInputs, strides: Shape | None) -> Tensor:
        shape = self._task.graph.inputs[index].shape
        return self._as_state(given.shards[index], shape, strides, self._placements[index])

    def gradient_shard(self, output: int, index: int, grad: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor:
        rows = at(self._spec.local_outputs.get(output), sizes)
        if rows is None or self._job.size == 1:
            return self._dense(self._shard_of(index, grad, sizes))
        counts = self._row_counts(rows, tuple(at(self._task.graph.outputs[output].shape, sizes)), tensors)
        return self._dense(parts.to_shard(grad, rows.dim, *counts, self._job, rows.outer))

    def whole_input(self, index: int, shard: Tensor, sizes: Sizes) -> Tensor:
        shape, placement = at((self._task.graph.inputs[index].shape, self._placements[index]), sizes)
        return shard if placement is None else whole(ShardedTensor(shard, shape, placement, self._job.rank))

    def division(self, output: int, tensors: list[Any], sizes: Sizes) -> Division | None:
        rows = at(self._spec.local_outputs.get(output), sizes)
        if rows is None:
            return None
        counts, _ = self._row_counts(rows, tuple(at(self._task.graph.outputs[output].shape, sizes)), tensors)
        return Division(rows.dim, counts, rows.outer)

    def gradient_target(self, argument: Any) -> tuple[Tensor, int]:
        if type(argument) is parts.Part:
            return waited(argument.tensor), 1
        if dtensors.is_dtensor(argument):
            return argument, 1
        # A collective's backward adds up the ranks' gradients, and here they are all the same one.
        tensor = waited(argument)
        return tensor, 1 if collective_behind(tensor) is None else self._job.size

    def _shard_of(self, index: int, tensor: object, sizes: Sizes) -> Tensor:
        """Return this rank's shard of an input. For one in flight, return a ticket that the program waits on."""
        if index in self._spec.in_flight:
            return ticket_for(lambda: self._arrived_shard(index, tensor, sizes), index in self._only_read)
        if type(tensor) is Tensor and self._placements[index] is None:
            return tensor
        return self._arrived_shard(index, tensor, sizes)

    def _arrived_shard(self, index: int, tensor: Any, sizes: Sizes) -> Tensor:
        """Wait for a tensor if need be, and return this rank's shard of it in the layout that the program takes."""
        placement = at(self._placements[index], sizes)
        # `given` is the caller's own memory. A write reaches the caller only if the shard is that very tensor.
        if type(tensor) is parts.Part:
            rows = waited(tensor.tensor)
            given = None if tensor.is_ragged or len(set(tensor.counts)) > 1 else rows  # All ranks must refuse alike.
            shard = parts.to_shard(rows, tensor.dim, tensor.counts, parts.even_counts(tensor.counts), self._job)
        elif placement is not None and form_of(tensor).placement == placement:
            given = tensor.local if type(tensor) is ShardedTensor else waited(local_part(tensor))
            shard = dtensors.padded(given, placement.layout.local_shape(tuple(tensor.shape)))
        else:
            given = tensor if is_split(tensor) else waited(tensor)
            shard = waited(whole(tensor)) if is_split(tensor) else given
            if placement is not None:
                shard = take_shard(shard, placement, self._job.rank)
        if type(tensor) is ShardedView and placement is None:  # Such as some rows of a cache. It is written back.
            return shard
        if index in self.written and (shard is not given or index in self._spec.in_flight):
            raise CaptureError(
                f"the step changes {self.names[index]} in place, but it is in flight, padded or split unevenly, so the "
                "change would be made to a copy. Use an operator that returns a new tensor."
            )
        return shard

    def _row_counts(self, rows: Rows, shape: Shape, tensors: list[Any]) -> tuple[list[int], list[int]]:
        """Return how many rows of a local output each rank's caller gets, and how many each rank's program holds."""
        dim, unit, part, _ = rows
        if part is None:  # No `from_local` argument says how to divide them, so the callers get an even split too.
            held = [unit * count for count in parts.even_split(shape[dim], self._job.size)]
            return held, held
        counts = tensors[part].counts
        return [unit * count for count in counts], [unit * count for count in parts.even_counts(counts)]

    def _as_state(self, shard: Tensor, shape: Shape, strides: Shape | None, placement: Placement | None) -> Tensor:
        """Wrap a shard as state: a `ShardedTensor`, or a plain tensor that is known to be equal on all ranks."""
        if placement is not None:
            return ShardedTensor(shard, shape, placement, self._job.rank, strides)
        shard = with_strides(shard, strides)
        mark_agreed(shard)
        return shard


def dense_on(device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return the function that makes a tensor contiguous, and aligned if programs for that device need it."""
    return Tensor.contiguous if device.type == "cpu" else _aligned


def _aligned(tensor: Tensor) -> Tensor:
    is_aligned = tensor.data_ptr() % _ALIGNMENT == 0
    return tensor.contiguous() if is_aligned else tensor.clone(memory_format=torch.contiguous_format)

"""Inputs and outputs of simulated ranks. The caller's tensors stay whole: each run cuts them and joins the results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import Error, MismatchError
from shardwise.frontend.call import Call
from shardwise.ir.execute import plain_operators
from shardwise.ir.layout.layout import Layout, Shape
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.sizes import Sizes, at
from shardwise.runtime.arguments.parts import Part
from shardwise.runtime.arguments.shards import RunInputs, Shards
from shardwise.runtime.effects import make_input
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import Placement, assemble, take_shard, with_strides

_POISON = 77  # Fills the padding of integer shards. Floats get NaN. Either makes a leak of padding show.


class SimulatedShards(Shards):
    """Converts for a process that plays every rank. Each of its shards is all ranks' shards, stacked."""

    def _cut(self, call: Call, tensors: list[Any]) -> RunInputs:
        wholes, mesh = whole_inputs(call), self._sharding.mesh
        with plain_operators():
            pairs = zip(wholes, at(self._sharding.arriving, call.sizes), strict=True)
            shards = [torch.stack(cut(whole, mesh, layout)) for whole, layout in pairs]
        return RunInputs(wholes, shards, shards, call.sizes)

    def write_back(self, given: RunInputs) -> None:
        mesh, layouts = self._sharding.mesh, at(self._sharding.arriving, given.sizes)
        new = {i: joined(given.shards[i].unbind(), given.tensors[i].shape, mesh, layouts[i]) for i in self.written}
        for index, whole in new.items():
            given.tensors[index].copy_(whole)

    def output(self, index: int, shard: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor:
        shape, layout, strides = self._output_form(index, sizes)
        return with_strides(joined(shard.unbind(), shape, self._sharding.mesh, layout), strides)

    def new_state(self, index: int, given: RunInputs, strides: Shape | None) -> Tensor:
        return with_strides(given.tensors[index], strides)

    def whole_input(self, index: int, shard: Tensor, sizes: Sizes) -> Tensor:
        shape, layout = at((self._task.graph.inputs[index].shape, self._sharding.arriving[index]), sizes)
        return joined(shard.unbind(), shape, self._sharding.mesh, layout)

    def gradient_shard(self, output: int, index: int, grad: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor:
        return torch.stack(cut(grad, self._sharding.mesh, at(self._sharding.outputs[output], sizes)))


def whole_inputs(call: Call) -> list[Tensor]:
    """Return every input of the call's trace as a whole tensor, making those that the caller does not hold."""
    wholes = []
    for index, (tensor, value) in enumerate(zip(call.inputs(), call.trace.graph.inputs, strict=True)):
        if tensor is None:
            wholes.append(make_input(call, index, value.shape, 0))
        else:
            wholes.append(whole_of(call.trace.inputs[index].name, tensor))
    return wholes


def whole_of(name: str, tensor: Any) -> Tensor:
    """Return an argument as a whole tensor. The other ranks' `from_local` parts are taken to equal this one."""
    if type(tensor) is Part:
        return torch.cat([tensor.tensor] * len(tensor.counts), tensor.dim)
    if type(tensor) is ShardedTensor or not isinstance(tensor, Tensor) or tensor.is_meta:
        raise Error(
            f"simulated ranks need all the values of {name} in this process, but it is sharded, in flight or on "
            "the meta device. Simulate or check before the first real call, or on a model filled from sw.gather."
        )
    return tensor


def cut(whole: Tensor, mesh: Mesh, layout: Layout) -> list[Tensor]:
    """Return each rank's shard, with poisoned padding. Of a partial sum, all ranks but the first get zeros."""
    poison = torch.nan if whole.is_floating_point() or whole.is_complex() else _POISON
    shards = []
    for rank in range(mesh.size):
        if layout.pending and rank > 0:
            shards.append(torch.zeros_like(whole))
        else:
            shards.append(take_shard(whole, Placement(mesh, layout), rank, poison))
    return shards


def joined(shards: Sequence[Tensor], shape: Shape, mesh: Mesh, layout: Layout) -> Tensor:
    """Join the ranks' shards into the whole tensor. Raises `MismatchError` unless replicas agree exactly."""
    whole = assemble(dict(enumerate(shards)), shape, Placement(mesh, layout))
    for rank, shard in enumerate(shards):
        for box in layout.boxes(shape, mesh, rank):
            own, first = shard[box.in_shard], whole[box.in_whole]
            both_nan = (own != own) & (first != first)
            if not ((own == first) | both_nan).all():
                raise MismatchError(
                    f"rank {rank} holds other values than its replicas of a tensor of shape {list(shape)}"
                )
    return whole

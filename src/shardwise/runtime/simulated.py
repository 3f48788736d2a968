"""Running a call on simulated ranks. The caller's tensors stay whole: they are cut up for each run and joined after."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.simulator import Observer, simulate
from shardwise.errors import Error, MismatchError
from shardwise.graph.execute import plain_operators
from shardwise.layout.layout import Layout, Shape
from shardwise.layout.mesh import Mesh
from shardwise.runtime.border import input_tensors
from shardwise.runtime.effects import finish_call, made_input, refuse_shared_memory
from shardwise.runtime.parts import Part
from shardwise.runtime.planning import Planned
from shardwise.runtime.traces import Call
from shardwise.state.sharded import ShardedTensor
from shardwise.state.shards import Placement, assemble, take_shard

_POISON = 77  # In integer padding. Float padding is NaN, so that any leak shows.


def whole_inputs(call: Call) -> list[Tensor]:
    wholes = []
    for index, (tensor, value) in enumerate(zip(input_tensors(call), call.trace.graph.inputs, strict=True)):
        name = call.trace.inputs[index].name
        if tensor is None:
            tensor = made_input(call, index, value.shape, 0)
        elif type(tensor) is Part:
            tensor = torch.cat([tensor.tensor] * len(tensor.counts), tensor.dim)
        elif type(tensor) is ShardedTensor or not isinstance(tensor, Tensor) or tensor.is_meta:
            raise Error(
                f"simulated ranks need all the values of {name} in this process, but it is sharded, in flight or on "
                "the meta device. Simulate or check before the first real call, or on a model filled from sw.gather."
            )
        wholes.append(tensor)
    return wholes


def run_simulated(
    call: Call, planned: Planned, wholes: list[Tensor], observe: Observer | None = None
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The whole outputs, and the new value of each input that is written. `wholes` are left as they are."""
    graph, (mesh, arriving, _, _, leaving) = call.trace.graph, planned.sharding
    with plain_operators():
        inputs = [
            [_shard(whole, mesh, layout, rank) for whole, layout in zip(wholes, arriving, strict=True)]
            for rank in range(mesh.size)
        ]
        results = simulate(planned.program, inputs, observe)
        outputs = [
            joined([own[index] for own in results], value.shape, mesh, layout)
            for index, (value, layout) in enumerate(zip(graph.outputs, leaving, strict=True))
        ]
        written = {
            index: joined([own[index] for own in inputs], value.shape, mesh, arriving[index])
            for index, value in enumerate(graph.inputs)
            if value in graph.writes
        }
    return outputs, written


def run_call(call: Call, planned: Planned) -> Any:
    inputs, graph = call.trace.inputs, call.trace.graph
    wholes = whole_inputs(call)
    targets = [index for index, value in enumerate(graph.inputs) if value in graph.writes]
    refuse_shared_memory([input.name for input in inputs], wholes, targets)
    outputs, written = run_simulated(call, planned, wholes)
    with torch.no_grad():
        for index, value in written.items():
            wholes[index].copy_(value)
    named = {input.name: whole for input, whole in zip(inputs, wholes, strict=True)}
    whole_of = dict(zip(map(id, input_tensors(call)), wholes, strict=True))
    return finish_call(call, outputs, named, lambda argument, grad: (whole_of[id(argument)], grad))


def _shard(whole: Tensor, mesh: Mesh, layout: Layout, rank: int) -> Tensor:
    if layout.pending and rank:
        return torch.zeros_like(whole)
    poison = torch.nan if whole.is_floating_point() or whole.is_complex() else _POISON
    return take_shard(whole, Placement(mesh, layout), rank, poison)


def joined(shards: Sequence[Tensor], shape: Shape, mesh: Mesh, layout: Layout) -> Tensor:
    """The whole tensor. Ranks that hold the same elements must agree on them exactly."""
    whole = assemble(shards, shape, Placement(mesh, layout))
    for rank, shard in enumerate(shards):
        for box in layout.boxes(shape, mesh, rank):
            own, first = shard[box.in_shard], whole[box.in_whole]
            if not ((own == first) | ((own != own) & (first != first))).all():
                raise MismatchError(
                    f"rank {rank} holds other values than its replicas of a tensor of shape {list(shape)}"
                )
    return whole

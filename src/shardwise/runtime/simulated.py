"""Running a call on simulated ranks. The caller's tensors stay whole: they are cut up for each run and joined after."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.simulator import simulate
from shardwise.errors import Error, MismatchError
from shardwise.graph.execute import plain_operators
from shardwise.layout.layout import Layout, Shape
from shardwise.layout.mesh import Mesh
from shardwise.lowering.halves import Halves
from shardwise.lowering.program import Program
from shardwise.planner.task import Task
from shardwise.runtime.attach import Forward, attached
from shardwise.runtime.border import input_tensors
from shardwise.runtime.effects import finish_call, made_input, refuse_shared_memory
from shardwise.runtime.incomplete import feeding_outputs
from shardwise.runtime.parts import Part
from shardwise.runtime.planning import Planned
from shardwise.runtime.traces import Call
from shardwise.state.sharded import ShardedTensor
from shardwise.state.shards import Placement, assemble, dense_strides, strides_in_order, take_shard, with_strides

_POISON = 77  # In integer padding. Float padding is NaN, so that any leak shows.

Play = Callable[[Program, list[list[Tensor]]], list[Sequence[Tensor]]]  # Each rank's outputs, from its inputs.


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
    call: Call, planned: Planned, wholes: list[Tensor], play: Play = simulate
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The whole outputs, and the new value of each input that is written. `wholes` are left as they are."""
    return _Ranks(call, planned).run(planned.program, wholes, len(call.trace.graph.outputs), play)


def run_call(call: Call, planned: Planned, task: Task) -> Any:
    inputs, graph, first_gradient = call.trace.inputs, call.trace.graph, call.trace.captured.first_gradient
    wholes = whole_inputs(call)
    targets = [index for index, value in enumerate(graph.inputs) if value in graph.writes]
    refuse_shared_memory([input.name for input in inputs], wholes, targets, call)
    named = {input.name: whole for input, whole in zip(inputs, wholes, strict=True)}
    if first_gradient is None:
        outputs, written = run_simulated(call, planned, wholes)
    else:
        ranks, halves = _Ranks(call, planned), Halves(planned.program, task, first_gradient, planned.work)
        outputs, written = ranks.run(halves.forward, wholes, first_gradient)
    with torch.no_grad():
        for index, value in written.items():
            wholes[index].copy_(value)
    for index, order in call.trace.captured.orders.items():
        if index < len(outputs):
            outputs[index] = with_strides(outputs[index], strides_in_order(graph.outputs[index].shape, order))
    for name, _, owner, *_ in inputs:
        if owner and name in call.trace.captured.fills:
            named[name] = with_strides(named[name], dense_strides(named[owner]))
    if first_gradient is not None:
        outputs = ranks.attached(halves, outputs, named)
    whole_of = dict(zip(map(id, input_tensors(call)), wholes, strict=True))
    return finish_call(call, outputs, named, lambda argument, grad: (whole_of[id(argument)], grad))


class _Ranks:
    def __init__(self, call: Call, planned: Planned) -> None:
        self._trace, self._sharding, self._mesh = call.trace, planned.sharding, planned.sharding.mesh
        self._borders: list[list[Any]] = []  # Each rank's inputs, then its outputs.

    def run(
        self, program: Program, wholes: list[Tensor], count: int, play: Play = simulate
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        graph, mesh, arriving = self._trace.graph, self._mesh, self._sharding.arriving
        with plain_operators():
            inputs = [
                [_shard(whole, mesh, layout, rank) for whole, layout in zip(wholes, arriving, strict=True)]
                for rank in range(mesh.size)
            ]
            results = play(program, inputs)
            self._borders = [[*own, *program.devices, *made] for own, made in zip(inputs, results, strict=True)]
            written = {
                index: joined([own[index] for own in inputs], value.shape, mesh, arriving[index])
                for index, value in enumerate(graph.inputs)
                if value in graph.writes
            }
            return self._joined_outputs(results, range(count)), written

    def attached(self, halves: Halves, outputs: list[Tensor], named: dict[str, Tensor]) -> list[Tensor]:
        """After the forward of `halves` has run."""
        inputs, mesh, places = self._trace.inputs, self._mesh, halves.saved_places
        owners = {i: out.owner or "" for i, out in enumerate(self._trace.captured.outputs) if i >= len(outputs)}

        def backward(saved: list[Tensor], grads: dict[int, Tensor]) -> list[Tensor | None]:
            program, gives = halves.backward(tuple(grads))
            given = [
                saved[rank * len(places) : (rank + 1) * len(places)]
                + [_shard(grad, mesh, self._sharding.outputs[output], rank) for output, grad in grads.items()]
                for rank in range(mesh.size)
            ]
            found = dict(zip(gives, self._joined_outputs(simulate(program, given), gives), strict=True))
            return list(map(found.get, owners))

        differentiable = [input.gradient_of for input in inputs if input.gradient_of is not None]
        saved, self._borders = [border[place] for border in self._borders for place in places], []
        unchanging = {inputs[place].name: named[inputs[place].name] for place in places if place < len(inputs)}
        feeding = feeding_outputs(self._trace.captured.graph, differentiable)
        sources = [named[owner] for owner in owners.values()]
        return attached(Forward(outputs, differentiable, sources, saved, unchanging, backward, None, feeding))

    def _joined_outputs(self, results: list[Sequence[Tensor]], indices: Sequence[int]) -> list[Tensor]:
        values, layouts = self._trace.graph.outputs, self._sharding.outputs
        return [
            joined([own[place] for own in results], values[index].shape, self._mesh, layouts[index])
            for place, index in enumerate(indices)
        ]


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

"""Whole copies of weights, for the layers of a wrapped module that run as Python."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import version_of
from shardwise.ir.execute import plain_operators
from shardwise.runtime.ddp import weights
from shardwise.runtime.ddp.own import ProgramOwner, averaged_at_once
from shardwise.runtime.ddp.traffic import BACKWARD_SECONDS, EVALUATION_SECONDS, FORWARD_SECONDS
from shardwise.runtime.fallback.weights import gathered_weights, write_back_always
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import take_shard, with_strides


def fetched_weights(
    module: nn.Module, replica: ProgramOwner
) -> AbstractContextManager[list[tuple[ShardedTensor, Tensor]]]:
    """In this block, a module whose children have no parameters holds plain, whole weights.

    Their gradients are averaged as usual.
    """

    def fetch(parameters: list[ShardedTensor]) -> Any:
        if None in map(weights.weight_of, parameters):  # A copy of the module, such as a moving average.
            return [_FetchUnwrapped.apply(parameter) for parameter in parameters]
        return _Fetch.apply(replica, torch.is_grad_enabled(), *parameters)

    return gathered_weights(module, fetch, _write_back_if_changed)


class _Fetch(torch.autograd.Function):
    """Fetches a layer's weights in forward, and hands over their gradients in backward, each with a short script."""

    @staticmethod
    def forward(ctx: Any, replica: ProgramOwner, trains: bool, *parameters: ShardedTensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.replica = replica
        ctx.weights = list(map(weights.weight_of, parameters))
        traffic = replica.traffic
        script = traffic.script_for((False, weight) for weight in ctx.weights)
        seconds = FORWARD_SECONDS if trains else EVALUATION_SECONDS
        with (
            plain_operators(),
            traffic.running(script, (replica.number, trains), seconds, replica.has_room_for_wholes) as session,
        ):
            wholes = [with_strides(session.fetch(x), x.parameter.stride()).data for x in ctx.weights]
        ctx.mark_non_differentiable(*(x for x, own in zip(wholes, parameters, strict=True) if not own.requires_grad))
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        replica, traffic = ctx.replica, ctx.replica.traffic
        dense = [x for x, grad in zip(ctx.weights, grads, strict=True) if grad is not None and not grad.is_sparse]
        averaged = [] if torch.is_grad_enabled() else averaged_at_once(replica, dense)
        by_weight = dict(zip(ctx.weights, grads, strict=True))
        script = traffic.script_for((True, weight) for weight in averaged)
        with plain_operators(), traffic.running(script, (replica.number, "backward"), BACKWARD_SECONDS) as session:
            for weight in averaged:
                session.give(weight, by_weight.pop(weight))
        by_weight.update(session.kept)  # Autograd gets all that has not been averaged.
        return None, None, *(by_weight.pop(weight, None) for weight in ctx.weights)


class _FetchUnwrapped(torch.autograd.Function):
    """Gathers a sharded weight that belongs to no wrapped module. Its gradient is left as it is."""

    @staticmethod
    def forward(ctx: Any, parameter: ShardedTensor) -> Tensor:
        return parameter.whole("a layer's weight").data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _write_back_if_changed(parameter: ShardedTensor, whole: Tensor) -> None:
    """Write the whole copy back if the layer changed it. A write through `.data` shows only in the values."""
    if type(parameter) is not ShardedTensor:
        return
    has_changed = not whole.is_inference() and version_of(whole)
    with torch.no_grad():
        shard = take_shard(whole, parameter.placement, parameter.rank)
        boxes = parameter.placement.layout.boxes(tuple(parameter.shape), parameter.placement.mesh, parameter.rank)
        has_changed = has_changed or not all(torch.equal(shard[x.in_shard], parameter.local[x.in_shard]) for x in boxes)
    if has_changed:
        write_back_always(parameter, whole)

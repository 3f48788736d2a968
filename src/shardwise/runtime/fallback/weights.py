"""Giving a module that runs as Python plain, whole copies of its sharded weights, which any kernel can read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import version_of
from shardwise._torch.modules import refresh_cached_weights
from shardwise._torch.tracing import MODULE_PARAMETERS, mark_like
from shardwise.frontend.guards.namespaces import TensorAttributes
from shardwise.tensor.sharded import ShardedTensor

PURPOSE = "the gathering of a weight for a module that runs as Python"


@contextmanager
def gathered_weights(
    module: nn.Module,
    gather: Callable[[list[ShardedTensor]], Iterable[Tensor]] = lambda parameters: map(_Gather.apply, parameters),
    write_back: Callable[[ShardedTensor, Tensor], None] | None = None,
) -> Iterator[list[tuple[ShardedTensor, Tensor]]]:
    """In this block, the module holds whole tensors in place of its own sharded parameters. Yields the pairs.

    A module whose children have parameters is left alone, since it may be a whole step that updates its parameters.
    Each operator then gathers what it reads. Afterwards `write_back` gets each pair; the default is
    `write_back_always`.
    """
    slots = vars(module)[MODULE_PARAMETERS]
    has_layers = any(next(child.parameters(), None) is not None for child in module.children())
    sharded = {} if has_layers else {name: x for name, x in slots.items() if type(x) is ShardedTensor}
    wholes = dict(zip(sharded, gather(list(sharded.values())) if sharded else (), strict=True))
    for name, whole in wholes.items():
        mark_like(whole, sharded[name])
        vars(whole).update(TensorAttributes(sharded[name]))
    slots.update(wholes)
    try:
        yield [(sharded[name], whole) for name, whole in wholes.items()]
    finally:
        for name, whole in wholes.items():
            if slots.get(name) is whole:
                slots[name] = sharded[name]
                (write_back or write_back_always)(sharded[name], whole)
        if wholes:
            refresh_cached_weights(module)


def write_back_always(parameter: ShardedTensor, whole: Tensor) -> None:
    """Copy the whole tensor's values back, changed or not: a write through `.data` or a pointer leaves no sign."""
    with torch.no_grad():
        parameter.assign(whole)
    if not whole.is_inference() and version_of(whole):
        torch.autograd.graph.increment_version(parameter)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: ShardedTensor) -> Tensor:
        return parameter.whole(PURPOSE).data  # With a count of writes that starts from zero.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad  # The parameter's hook takes this rank's shard of it.

"""Reducing sharded tensors to one number each, as clipping and logging do. Each rank gives the number for its part."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import ops
from shardwise.layout.mesh import rank_groups
from shardwise.source import user_line
from shardwise.state.sharded import ShardedTensor, ShardedView

aten = torch.ops.aten

Reduce = Callable[[Tensor], Tensor]

# Each gives the same for a tensor as for the results of its parts.
_NESTING = (aten.sum.default, aten.max.default, aten.min.default, aten.any.default, aten.all.default)


def reduced(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's result, or NotImplemented if it is no such reduction."""
    if op is aten._foreach_norm.Scalar:
        return NotImplemented if ShardedView in map(type, args[0]) else _norms(*args, **kwargs)
    if type(tensor := args[0]) is not ShardedTensor:
        return NotImplemented
    if op is aten.linalg_vector_norm.default and len(args) < 3 and kwargs.keys() <= {"dtype"}:
        return _norms([tensor], *args[1:], **kwargs)[0]
    if op in (aten.sum.default, aten.mean.default) and not kwargs and tensor.is_floating_point():
        wide = partial(torch.sum, dtype=torch.promote_types(tensor.dtype, torch.float32))
        (total,) = _over_ranks([tensor], wide, torch.sum, op)
        return (total if op is aten.sum.default else total / tensor.numel()).to(tensor.dtype)
    return _over_ranks([tensor], op, op, op)[0] if op in _NESTING and not kwargs else NotImplemented


def _norms(tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    def of_part(part: Tensor) -> Tensor:
        return torch.linalg.vector_norm(part, ord, dtype=torch.promote_types(dtype or part.dtype, torch.float32))

    join = torch.sum if ord == 0 else partial(torch.linalg.vector_norm, ord=ord)
    norms = iter(_over_ranks([x for x in tensors if isinstance(x, ShardedTensor)], of_part, join, "norm"))
    return [
        next(norms).to((dtype or tensor.dtype).to_real())
        if isinstance(tensor, ShardedTensor)
        else torch.linalg.vector_norm(tensor, ord, dtype=dtype)
        for tensor in tensors
    ]


def _over_ranks(tensors: list[ShardedTensor], of_part: Reduce, join: Reduce, what: object) -> list[Tensor]:
    """In one transfer for all the tensors."""

    def own(tensor: ShardedTensor) -> Tensor:
        numbers = [of_part(box) for _, box in tensor.boxes()] or [of_part(tensor.local.new_zeros(1))]
        return numbers[0] if len(numbers) == 1 else join(torch.stack(numbers))

    def counted(tensor: ShardedTensor, numbers: Tensor) -> Tensor:
        """Without those of replicas, and of ranks that hold only padding."""
        (mesh, layout), shape = tensor.placement, tuple(tensor.shape)
        ranks = [rank for rank in rank_groups(mesh, layout.used_axes)[0] if any(layout.boxes(shape, mesh, rank))]
        return numbers if len(ranks) == mesh.size else numbers[ranks]

    (job,) = {tensor.job() for tensor in tensors}
    name = f"the {what} of a sharded tensor, which every rank must take (or else use sw.gather)"
    spec = ops.transfer_spec("all_gather", (job.everyone,), source=user_line(), name=name)
    everyones = ops.finish(ops.begin(list(map(own, tensors)), spec))
    return [join(counted(tensor, numbers)) for tensor, numbers in zip(tensors, everyones, strict=True)]

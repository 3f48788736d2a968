"""Reduces sharded tensors to one number each, as clipping and logging do, without gathering them.

Each rank reduces the *parts* that it holds, which are its shard without the padding. The ranks exchange those numbers,
and each joins them into the result.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import OpOverload
from shardwise.comm import ops
from shardwise.ir.layout.layout import Shape
from shardwise.ir.layout.mesh import rank_groups
from shardwise.source import user_line
from shardwise.tensor import alone
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import Placement, is_padded

aten = torch.ops.aten

ReduceParts = Callable[[list[Tensor]], Sequence[Tensor]]  # Gives a number for each of some tensors of one dtype.
Join = Callable[..., Tensor]  # Reduces those numbers along its argument `dim`.

# For each operator, how the results of a tensor's parts give the result of the whole.
_JOINS: dict[Any, Join] = {
    aten.sum.default: torch.sum,
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.any.default: torch.any,
    aten.all.default: torch.all,
}


def reduced(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the operator if it reduces a `ShardedTensor` to one number. Otherwise return `NotImplemented`."""
    tensor = args[0]
    if type(tensor) is not ShardedTensor:
        return NotImplemented
    if op is aten.linalg_vector_norm.default and len(args) < 3 and kwargs.keys() <= {"dtype"}:
        return _norms([tensor], *args[1:], **kwargs)[0]
    if op in (aten.sum.default, aten.mean.default) and not kwargs and tensor.is_floating_point():
        (total,) = _reduce_over_ranks(
            [tensor], lambda parts: [x.sum(dtype=_at_least_float32(x.dtype)) for x in parts], torch.sum, op
        )
        return (total if op is aten.sum.default else total / tensor.numel()).to(tensor.dtype)
    if op in _JOINS and not kwargs:
        return _reduce_over_ranks([tensor], lambda parts: list(map(op, parts)), _JOINS[op], op)[0]
    return NotImplemented


def _norms(tensors: list[ShardedTensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    def reduce_parts(parts: list[Tensor]) -> Any:
        return aten._foreach_norm.Scalar(parts, ord, _at_least_float32(dtype or parts[0].dtype))

    join: Join = torch.sum if ord == 0 else partial(torch.linalg.vector_norm, ord=ord)
    norms = _reduce_over_ranks(tensors, reduce_parts, join, f"norm of order {ord}")
    return [norm.to((dtype or tensor.dtype).to_real()) for tensor, norm in zip(tensors, norms, strict=True)]


def _sums_of_powers(tensors: list[ShardedTensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    def reduce_parts(parts: list[Tensor]) -> Any:
        return aten._foreach_powsum.Scalar(parts, ord, _at_least_float32(dtype or parts[0].dtype))

    sums = _reduce_over_ranks(tensors, reduce_parts, torch.sum, "sum of powers")
    return [total.to((dtype or tensor.dtype).to_real()) for tensor, total in zip(tensors, sums, strict=True)]


def _maxima(tensors: list[ShardedTensor]) -> list[Tensor]:
    return _reduce_over_ranks(tensors, aten._foreach_max.default, torch.amax, "maximum")


# The `foreach` operators that reduce, and what gives their results for sharded tensors.
OF_LISTS: dict[Any, Callable[..., list[Tensor]]] = {
    aten._foreach_norm.Scalar: _norms,
    aten._foreach_powsum.Scalar: _sums_of_powers,
    aten._foreach_max.default: _maxima,
}


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _reduce_over_ranks(
    tensors: list[ShardedTensor], reduce_parts: ReduceParts, join: Join, what: object
) -> list[Tensor]:
    """Reduce each tensor to one number, with one collective for all of them, or by reading their shards alone."""
    if not tensors:
        return []
    # Tensors that have the same dtype and the same holders are reduced together, as one vector of numbers.
    groups: dict[tuple[torch.dtype, tuple[int, ...]], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.dtype, _holders(tensor.placement, tensor.shape)), []).append(index)
    name = f"the {what} of a sharded tensor"
    if alone.must_read_alone(tensors, name):
        by_holder = [
            torch.stack([_read_numbers(tensors[index], holders, reduce_parts, join) for index in group], 1)
            for (_, holders), group in groups.items()
        ]
    else:
        (job,) = {tensor.job() for tensor in tensors}
        spec = ops.collective_spec("all_gather", (job.everyone,), source=user_line(), name=name)
        own = [
            _reduce_each([_own_parts(tensors[index]) for index in group], reduce_parts, join)
            for group in groups.values()
        ]
        by_holder = [
            by_rank if len(holders) == job.size else by_rank[list(holders)]
            for (_, holders), by_rank in zip(groups, ops.exchange(own, spec), strict=True)
        ]
    results: dict[int, Tensor] = {}
    for group, counted in zip(groups.values(), by_holder, strict=True):
        results.update(zip(group, aten.unbind_copy.int(join(counted, dim=0)), strict=True))
    return [results[index] for index in range(len(tensors))]


def _own_parts(tensor: ShardedTensor) -> list[Tensor]:
    """Return this rank's parts of the tensor. If it holds only padding, return a zero, which no rank will count."""
    return tensor.without_padding() or [tensor.local.new_zeros(1)]


def _read_numbers(tensor: ShardedTensor, holders: tuple[int, ...], reduce_parts: ReduceParts, join: Join) -> Tensor:
    """Read the holders' shards alone, and compute the number that each of those ranks would give for the tensor."""
    mesh, layout = tensor.placement
    shape = tuple(tensor.shape)
    parts = []
    for rank, shard in zip(holders, alone.read_shards(tensor, list(holders)), strict=True):
        if is_padded(tensor.placement, shape):
            parts.append([shard[box.in_shard] for box in layout.boxes(shape, mesh, rank)])
        else:
            parts.append([shard])
    return _reduce_each(parts, reduce_parts, join)


def _reduce_each(parts: list[list[Tensor]], reduce_parts: ReduceParts, join: Join) -> Tensor:
    """Reduce each list of parts to one number, and return those numbers as a vector."""
    numbers = iter(reduce_parts([part for own in parts for part in own]))
    by_tensor = [[next(numbers) for _ in own] for own in parts]
    return torch.stack([own[0] if len(own) == 1 else join(torch.stack(own), dim=0) for own in by_tensor])


@lru_cache(maxsize=4096)
def _holders(placement: Placement, shape: Shape) -> tuple[int, ...]:
    """Ranks that together hold each element once. That leaves out replicas, and ranks that hold only padding."""
    mesh, layout = placement
    return tuple(rank for rank in rank_groups(mesh, layout.used_axes)[0] if any(layout.boxes(shape, mesh, rank)))

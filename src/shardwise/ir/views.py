"""The few view operators that a graph keeps, and how a write goes back through each."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardwise._torch.symbols import hint_of
from shardwise._torch.tracing import OpOverload
from shardwise.ir import ops
from shardwise.ir.graph import TensorType, Value

aten = torch.ops.aten
Emit = Callable[..., Value]  # (op, result type, *args, **kwargs)

_NO_END = 2**62  # Torch writes an open end as the largest int.
_RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.detach.default,
    aten.alias.default,
    aten.lift_fresh.default,
}
_PIECES = {
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
}
_UNDONE_BY = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    aten._conj_physical.default: aten._conj_physical.default,
    aten.neg.default: aten.neg.default,
}
# These only set a flag on a tensor, which whatever reads its memory would miss.
_FLAGS = {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}
UNMARKED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}


class View(NamedTuple):
    """`op(parent, *args)`, which has the given type."""

    op: OpOverload
    args: tuple[Any, ...]
    type: TensorType

    def read(self, emit: Emit, parent: Value) -> Value:
        same_shape = parent.shape == self.type.shape
        if same_shape and self.op in (aten.reshape.default, aten.expand.default, aten.slice.Tensor):
            return parent
        return emit(self.op, self.type, parent, *self.args)

    def write(self, emit: Emit, parent: Value, value: Value) -> Value:
        """The parent's value once this view of it holds `value`."""
        if self.op is aten.reshape.default:
            return reshape_view(parent.type).read(emit, value)
        if self.op is aten.permute.default:
            return emit(self.op, parent.type, value, inverse_order(self.args[0]))
        if self.op is aten.slice.Tensor and self.type.shape == parent.shape:
            return value
        if self.op is aten.slice.Tensor:
            return emit(aten.slice_scatter.default, parent.type, parent, value, *self.args)
        if self.op is aten.select.int:
            return emit(aten.select_scatter.default, parent.type, parent, value, *self.args)
        if self.op is aten.diagonal.default:
            return emit(aten.diagonal_scatter.default, parent.type, parent, value, *self.args)
        if self.op is aten.view.dtype:
            return emit(self.op, parent.type, value, parent.dtype)
        if self.op in _UNDONE_BY:
            return emit(_UNDONE_BY[self.op], parent.type, value)
        # Any other view picks elements: apply it to their positions to learn which.
        flat = parent.type.reshaped([parent.numel()])
        positions = emit(aten.arange.default, flat._replace(dtype=torch.int64), parent.numel(), device=parent.device)
        positions = reshape_view(positions.type.reshaped(parent.shape)).read(emit, positions)
        picked = emit(self.op, self.type._replace(dtype=torch.int64), positions, *self.args)
        written = emit(aten.index_put.default, flat, reshape_view(flat).read(emit, parent), [picked], value)
        return reshape_view(parent.type).read(emit, written)


def reshape_view(result: TensorType) -> View:
    return View(aten.reshape.default, (list(result.shape),), result)


def inverse_order(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def strided_views(owner: TensorType, strides: tuple[int, ...], result: torch.Tensor) -> list[View] | None:
    """The views that lead from a tensor to the `result` of `as_strided` on its memory, unless that has gaps."""
    order = memory_order(owner.shape, strides)
    if order is None:
        return None
    flat, wanted = owner.reshaped([math.prod(owner.shape)]), TensorType.of(result)
    views = [_permuted(owner, order), reshape_view(flat)]
    order = memory_order(wanted.shape, result.stride())
    if order is None or result.numel() != flat.shape[0] or result.storage_offset():
        return [*views, View(ops.strided, (list(wanted.shape), list(result.stride()), result.storage_offset()), wanted)]
    stored = _permuted(wanted, order).type  # All the memory in another shape, as channels-last pooling makes.
    return [*views, reshape_view(stored), _permuted(stored, inverse_order(order))]


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dimensions from the outermost in, if the elements fill their memory exactly."""
    order = sorted(range(len(shape)), key=lambda dim: -hint_of(strides[dim]))
    sizes = [shape[dim] for dim in order]
    dense = all(size == 1 or strides[order[i]] == math.prod(sizes[i + 1 :]) for i, size in enumerate(sizes))
    return order if dense else None


def slice_bounds(size: int, start: int | None, stop: int | None, step: int) -> tuple[int, int, int]:
    """`slice.indices`, which would fix a traced size."""
    return 0 if start is None else _bound(start, size), size if stop is None else _bound(stop, size), step


def _bound(index: int, size: int) -> int:
    if index < 0:
        return index + size if index + size >= 0 else 0
    return size if (type(index) is int and index >= _NO_END) or index > size else index


def _permuted(parent: TensorType, order: list[int]) -> View:
    return normal_views(aten.permute.default, parent, (order,), [parent.reshaped(parent.shape[d] for d in order)])[0]


def normal_views(op: OpOverload, parent: TensorType, args: tuple[Any, ...], results: list[TensorType]) -> list[View]:
    """For each result of `op(parent, *args)`, the same view as a reshape, permute, expand, slice or select if it is."""
    rank = len(parent.shape)
    if op in _PIECES:
        dim = (args[1] if len(args) > 1 else 0) % rank
        views, start = [], 0
        for result in results:
            views.append(View(aten.slice.Tensor, (dim, start, start + result.shape[dim], 1), result))
            start += result.shape[dim]
        return views
    if op is aten.unbind.int:
        dim = (args[0] if args else 0) % rank
        return [View(aten.select.int, (dim, index), result) for index, result in enumerate(results)]
    (result,) = results
    if op in _RESHAPES:
        return [reshape_view(result)]
    if op in (aten.permute.default, aten.t.default, aten.transpose.int):
        order = list(range(rank))
        if rank > 1 and op is aten.permute.default:
            order = [dim % rank for dim in args[0]]
        elif rank > 1:
            first, second = args or (0, 1)
            order[first], order[second] = order[second], order[first]
        return [reshape_view(result) if order == sorted(order) else View(aten.permute.default, (order,), result)]
    if op is aten.expand.default:
        return [View(op, (list(result.shape),), result)]
    if op is aten.slice.Tensor:
        defaults: tuple[Any, ...] = (0, None, None, 1)
        dim, *bounds = args + defaults[len(args) :]
        return [View(op, (dim % rank, *slice_bounds(parent.shape[dim], *bounds)), result)]
    if op is aten.select.int:
        return [View(op, (args[0] % rank, _bound(args[1], parent.shape[args[0]])), result)]
    return [View(_FLAGS.get(op, op), args, result)]

"""The few view operators that a graph uses, and how a write to a view becomes a new value of the viewed tensor.

ATen has dozens of views. The recorder turns most of them into a reshape, permute, expand, slice or select, so that
later stages need to know only those.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardwise._torch.symbols import hint_of
from shardwise._torch.tracing import OpOverload
from shardwise.ir import ops
from shardwise.ir.graph import TensorType, Value

aten = torch.ops.aten
Emit = Callable[..., Value]  # Appends a node, as `Builder.emit` does: (op, result type, *args, **kwargs).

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
_SPLITS = {
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
}
_INVERSE_OF = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    aten._conj_physical.default: aten._conj_physical.default,
    aten.neg.default: aten.neg.default,
}
# These views only set a flag on a tensor, which whatever reads its memory would miss. So we compute their results.
_MATERIALISED = {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}
# Views whose schema does not say that they are.
UNMARKED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}


class ViewStep(NamedTuple):
    """One view of a parent tensor: `op(parent, *args)`, whose result has the given type."""

    op: OpOverload
    args: tuple[Any, ...]
    type: TensorType

    def read(self, emit: Emit, parent: Value) -> Value:
        """Take this view of `parent`. No node is added if it changes nothing."""
        same_shape = parent.shape == self.type.shape
        if same_shape and self.op in (aten.reshape.default, aten.expand.default, aten.slice.Tensor):
            return parent
        return emit(self.op, self.type, parent, *self.args)

    def write(self, emit: Emit, parent: Value, value: Value) -> Value:
        """Compute the parent's new value after `value` is written to this view of it."""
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
        if self.op in _INVERSE_OF:
            return emit(_INVERSE_OF[self.op], parent.type, value)
        # Any other view picks elements: apply it to their positions to learn which.
        flat = parent.type.reshaped([parent.numel()])
        positions = emit(aten.arange.default, flat._replace(dtype=torch.int64), parent.numel(), device=parent.device)
        positions = reshape_view(positions.type.reshaped(parent.shape)).read(emit, positions)
        picked = emit(self.op, self.type._replace(dtype=torch.int64), positions, *self.args)
        written = emit(aten.index_put.default, flat, reshape_view(flat).read(emit, parent), [picked], value)
        return reshape_view(parent.type).read(emit, written)


def reshape_view(result: TensorType) -> ViewStep:
    return ViewStep(aten.reshape.default, (list(result.shape),), result)


def inverse_order(order: list[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def strided_views(owner: TensorType, strides: tuple[int, ...], result: torch.Tensor) -> list[ViewStep] | None:
    """Express `as_strided` as views of the tensor that owns the memory, which has this type and these strides.

    `result` is the fake tensor that `as_strided` gave. Returns None if the owner does not fill its memory exactly.
    """
    order = memory_order(owner.shape, strides)
    if order is None:
        return None
    flat, wanted = owner.reshaped([math.prod(owner.shape)]), TensorType.of(result)
    views = [_permuted(owner, order), reshape_view(flat)]
    order = memory_order(wanted.shape, result.stride())
    if order is None or result.numel() != flat.shape[0] or result.storage_offset():
        return [
            *views,
            ViewStep(ops.strided, (list(wanted.shape), list(result.stride()), result.storage_offset()), wanted),
        ]
    stored = _permuted(wanted, order).type  # All the memory in another shape, as channels-last pooling makes.
    return [*views, reshape_view(stored), _permuted(stored, inverse_order(order))]


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dimensions by their order in memory, outermost first; or None if the elements overlap or leave gaps."""
    order = sorted(range(len(shape)), key=lambda dim: -hint_of(strides[dim]))
    sizes = [shape[dim] for dim in order]
    dense = all(size == 1 or strides[order[i]] == math.prod(sizes[i + 1 :]) for i, size in enumerate(sizes))
    return order if dense else None


def slice_bounds(size: int, start: int | None, stop: int | None, step: int) -> tuple[int, int, int]:
    """Like `slice.indices`, which we cannot use since it would turn a symbolic size into a constant."""
    first = 0 if start is None else _clamp_index(start, size)
    end = size if stop is None else _clamp_index(stop, size)
    return first, end, step


def _clamp_index(index: int, size: int) -> int:
    """Count a negative index from the end, and bring it within [0, size]."""
    if index < 0:
        return index + size if index + size >= 0 else 0
    return size if (type(index) is int and index >= _NO_END) or index > size else index


def _permuted(parent: TensorType, order: list[int]) -> ViewStep:
    return normal_views(aten.permute.default, parent, (order,), [parent.reshaped(parent.shape[d] for d in order)])[0]


def normal_views(
    op: OpOverload, parent: TensorType, args: tuple[Any, ...], results: list[TensorType]
) -> list[ViewStep]:
    """Describe each result of `op(parent, *args)` as a reshape, permute, expand, slice or select, where it is one."""
    ndim = len(parent.shape)
    if op in _SPLITS:
        dim = (args[1] if len(args) > 1 else 0) % ndim
        views, start = [], 0
        for result in results:
            views.append(ViewStep(aten.slice.Tensor, (dim, start, start + result.shape[dim], 1), result))
            start += result.shape[dim]
        return views
    if op is aten.unbind.int:
        dim = (args[0] if args else 0) % ndim
        return [ViewStep(aten.select.int, (dim, index), result) for index, result in enumerate(results)]
    (result,) = results
    if op in _RESHAPES:
        return [reshape_view(result)]
    if op in (aten.permute.default, aten.t.default, aten.transpose.int):
        order = list(range(ndim))
        if ndim > 1 and op is aten.permute.default:
            order = [dim % ndim for dim in args[0]]
        elif ndim > 1:
            first, second = args or (0, 1)
            order[first], order[second] = order[second], order[first]
        return [reshape_view(result) if order == sorted(order) else ViewStep(aten.permute.default, (order,), result)]
    if op is aten.expand.default:
        return [ViewStep(op, (list(result.shape),), result)]
    if op is aten.slice.Tensor:
        defaults: tuple[Any, ...] = (0, None, None, 1)
        dim, *bounds = args + defaults[len(args) :]
        return [ViewStep(op, (dim % ndim, *slice_bounds(parent.shape[dim], *bounds)), result)]
    if op is aten.select.int:
        return [ViewStep(op, (args[0] % ndim, _clamp_index(args[1], parent.shape[args[0]])), result)]
    return [ViewStep(_MATERIALISED.get(op, op), args, result)]

"""Operators that work along some dimensions and leave the others alone."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.rules.rule import (
    WHOLE,
    Rule,
    equation,
    letters,
    named_arguments,
    node_rule,
    replace_at,
    rewrite,
    rule,
)
from shardwise.ir.functional import named_overloads
from shardwise.ir.graph import Node, Value

aten, prims = torch.ops.aten, torch.ops.prims

_COMBINE: dict[Any, Any] = {aten.amax: "max", aten.any: "max", aten.amin: "min", aten.all: "min", aten.sum: "sum"}


def _dims(tensor: Any, dim: Any) -> list[int]:
    """The dimensions that a reduction's `dim` argument names; none means all."""
    if isinstance(dim, int):
        dim = [dim]
    return sorted({d % tensor.ndim for d in dim}) if dim and tensor.ndim else list(range(tensor.ndim))


def wide(tensor: Tensor) -> Tensor:
    """Kernels accumulate half-precision numbers in float32."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


@node_rule(*_COMBINE)
def _combine(node: Node) -> Rule | None:
    (tensor,), (result,) = node.operands, node.values
    dim = named_arguments(node).get("dim")
    if dim == [] and node.op.overloadpacket in (aten.any, aten.all):
        return None
    term = letters(tensor.ndim)
    kept = replace_at(term, _dims(tensor, dim), WHOLE if result.ndim == tensor.ndim else "")
    reduce = _COMBINE[node.op.overloadpacket]
    if reduce == "sum" and result.dtype == torch.bool:
        reduce = "max"
    return Rule(f"{term}->{kept}", linear=reduce == "sum" and result.dtype == tensor.dtype, reduce=reduce, fill=None)


@rewrite(aten.max.default, prims.amax.default)
def _max(tensor: Tensor, dims: Any = (), **_: object) -> Tensor:
    return tensor.amax(dims)


@rewrite(aten.min.default, prims.amin.default)
def _min(tensor: Tensor, dims: Any = (), **_: object) -> Tensor:
    return tensor.amin(dims)


@rewrite(prims.sum.default)
def _sum(tensor: Tensor, dims: Any, **_: object) -> Tensor:
    return tensor.sum(dims, dtype=tensor.dtype) if dims else tensor


@rewrite(aten.mean.default, aten.mean.dim)
def _mean(tensor: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """A sum over the global count, so that ranks with unequal parts still give the mean."""
    tensor, dims = tensor.to(dtype or tensor.dtype), _dims(tensor, dim)
    return (wide(tensor).sum(dims, keepdim) / math.prod(tensor.shape[d] for d in dims)).to(tensor.dtype)


@rewrite(aten.var_mean.correction)
def var_mean(tensor: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    if tensor.is_complex():
        return NotImplemented
    dims, values = _dims(tensor, dim), wide(tensor)
    mean = _mean(values, dims, True)
    freedom = math.prod(tensor.shape[d] for d in dims) - (1 if correction is None else correction)
    deviation = values - mean
    variance = (deviation * deviation).sum(dims, keepdim) / max(freedom, 0)
    return variance.to(tensor.dtype), mean.reshape(variance.shape).to(tensor.dtype)


@rewrite(aten.var.correction)
def _var(tensor: Tensor, dim: Any = None, **options: Any) -> Any:
    return NotImplemented if tensor.is_complex() else var_mean(tensor, dim, **options)[0]


@rewrite(prims.var.default)
def _primitive_var(tensor: Tensor, dims: Any, correction: Any = 1, **_: object) -> Any:
    return _var(tensor, dims, correction=correction)


@rewrite(aten.linalg_vector_norm.default)
def _norm(tensor: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if tensor.numel() == 0 or tensor.is_complex():
        return NotImplemented
    dims, values = _dims(tensor, dim), wide(tensor.to(dtype or tensor.dtype))
    if ord == 2:
        norm = (values * values).sum(dims, keepdim).sqrt()
    elif ord == 0:
        norm = (values != 0).sum(dims, keepdim)
    elif math.isinf(ord):
        norm = (torch.amax if ord > 0 else torch.amin)(values.abs(), dims, keepdim)
    else:
        norm = values.abs().pow(ord).sum(dims, keepdim).pow(1 / ord)
    return norm.to(dtype or tensor.dtype)


@node_rule(
    *named_overloads(
        "cummax cummin cumprod cumsum flip hash_tensor kthvalue logcumsumexp median mode nanmedian prod roll sort topk"
    ),
    aten.max.dim,
    aten.min.dim,
)
def _along(node: Node) -> Rule | None:
    given = named_arguments(node)
    dims, (tensor,) = given.get("dim", given.get("dims")), node.operands
    if dims is None or dims == []:
        return None
    term = replace_at(letters(tensor.ndim), dims, WHOLE)
    results = [term if result.ndim == tensor.ndim else term.replace(WHOLE, "") for result in node.values]
    return Rule(equation([term], results), fill=None)


def _first_extreme(tensor: Tensor, dim: int | None, keepdim: bool, extreme: Any) -> Tensor:
    """Two reductions, so that the dimension itself may be split, as a vocabulary is. NaN beats any number."""
    dims = _dims(tensor, dim)
    shape = [size if d in dims else 1 for d, size in enumerate(tensor.shape)]
    positions = torch.arange(math.prod(shape), device=tensor.device).reshape(shape)
    is_extreme = (tensor == extreme(tensor, dims, True)) | (tensor != tensor)
    return torch.where(is_extreme, positions, math.prod(shape)).amin(dims, keepdim)


@rewrite(aten.argmax.default)
def _argmax(tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first_extreme(tensor, dim, keepdim, torch.amax)


@rewrite(aten.argmin.default)
def _argmin(tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first_extreme(tensor, dim, keepdim, torch.amin)


@rule(aten.histc.default)
def _histogram(tensor: Value, bins: int = 100, low: float = 0, high: float = 0) -> Rule | None:
    """Counts add up, and padding is put beyond the last bin. Equal bounds mean the data's own, which ranks lack."""
    beyond = math.inf if tensor.dtype.is_floating_point else math.floor(high) + 1
    if low == high or not (tensor.dtype.is_floating_point or beyond <= torch.iinfo(tensor.dtype).max):
        return None
    return Rule(f"{letters(tensor.ndim)}->{WHOLE}", fill=beyond)

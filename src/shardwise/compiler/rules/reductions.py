"""Rules and rewrites for operators that work along some dimensions and leave the others alone.

Only sums, maxima and minima can combine the parts of a split dimension. So means, variances, norms and argmax are
rewritten into those. Scans and sorts keep their dimension whole.
"""

import math
from collections.abc import Callable, Sequence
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

Dims = int | Sequence[int] | None  # A reduction's `dim` argument.

# How the ranks' results of each reduction combine.
_COMBINE: dict[Any, Any] = {aten.amax: "max", aten.any: "max", aten.amin: "min", aten.all: "min", aten.sum: "sum"}


def _reduced_dims(tensor: Tensor | Value, dim: Dims) -> list[int]:
    """Return the dimensions that a reduction's `dim` argument names. None or an empty list means all."""
    if isinstance(dim, int):
        dim = [dim]
    if not dim or not tensor.ndim:
        return list(range(tensor.ndim))
    return sorted({d % tensor.ndim for d in dim})


def widen(tensor: Tensor) -> Tensor:
    """Convert half-precision numbers to float32, in which torch's kernels accumulate them too."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


@node_rule(*_COMBINE)
def _combine(node: Node) -> Rule | None:
    (tensor,), (result,) = node.operands, node.values
    dim = named_arguments(node).get("dim")
    if dim == [] and node.op.overloadpacket in (aten.any, aten.all):  # For these it means no dimension, not all.
        return None
    term = letters(tensor.ndim)
    kept = replace_at(term, _reduced_dims(tensor, dim), WHOLE if result.ndim == tensor.ndim else "")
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
def _mean(tensor: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """Divide a sum by the count of the whole tensor, so that ranks with unequal parts still give the mean."""
    tensor = tensor.to(dtype or tensor.dtype)
    dims = _reduced_dims(tensor, dim)
    return (widen(tensor).sum(dims, keepdim) / math.prod(tensor.shape[d] for d in dims)).to(tensor.dtype)


@rewrite(aten.var_mean.correction)
def var_mean(tensor: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Any:
    """Compute the variance and the mean from two sums, so that the reduced dimensions may be split."""
    if tensor.is_complex():
        return NotImplemented
    dims = _reduced_dims(tensor, dim)
    values = widen(tensor)
    mean = _mean(values, dims, True)
    freedom = math.prod(tensor.shape[d] for d in dims) - (1 if correction is None else correction)
    deviation = values - mean
    variance = (deviation * deviation).sum(dims, keepdim) / max(freedom, 0)
    return variance.to(tensor.dtype), mean.reshape(variance.shape).to(tensor.dtype)


@rewrite(aten.var.correction)
def _var(tensor: Tensor, dim: Dims = None, **options: Any) -> Any:
    return NotImplemented if tensor.is_complex() else var_mean(tensor, dim, **options)[0]


@rewrite(prims.var.default)
def _primitive_var(tensor: Tensor, dims: Dims, correction: float | None = 1, **_: object) -> Any:
    return _var(tensor, dims, correction=correction)


@rewrite(aten.linalg_vector_norm.default)
def _norm(
    tensor: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    if tensor.numel() == 0 or tensor.is_complex():
        return NotImplemented
    dims = _reduced_dims(tensor, dim)
    values = widen(tensor.to(dtype or tensor.dtype))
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
def _along_whole_dims(node: Node) -> Rule | None:
    """The dimensions that the operator works along stay whole, and any other may be split."""
    given = named_arguments(node)
    dims = given.get("dim", given.get("dims"))
    (tensor,) = node.operands
    if dims is None or dims == []:
        return None
    term = replace_at(letters(tensor.ndim), dims, WHOLE)
    results = [term if result.ndim == tensor.ndim else term.replace(WHOLE, "") for result in node.values]
    return Rule(equation([term], results), fill=None)


def _first_extreme(tensor: Tensor, dim: int | None, keepdim: bool, extreme: Callable[..., Tensor]) -> Tensor:
    """Find the first position of the maximum or minimum. NaN beats any number.

    It takes two plain reductions, so that the dimension itself may be split, as a vocabulary is.
    """
    dims = _reduced_dims(tensor, dim)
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
    """The ranks' counts add up, and padding is put beyond the last bin.

    Equal bounds mean the minimum and maximum of the data, which no rank knows, so such a call runs whole.
    """
    beyond = math.inf if tensor.dtype.is_floating_point else math.floor(high) + 1
    if low == high or not (tensor.dtype.is_floating_point or beyond <= torch.iinfo(tensor.dtype).max):
        return None
    return Rule(f"{letters(tensor.ndim)}->{WHOLE}", fill=beyond)

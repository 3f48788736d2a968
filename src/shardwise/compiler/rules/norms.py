"""Rewrites of normalisations and losses into sums, so that any dimension can be split, such as a vocabulary."""

from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.rules.pointwise import require
from shardwise.compiler.rules.reductions import var_mean, widen
from shardwise.compiler.rules.rule import rewrite

aten = torch.ops.aten

_NO_REDUCTION, _MEAN = 0, 1  # ATen's codes for a loss's `reduction`.


@rewrite(aten.native_layer_norm.default)
def _layer_norm(
    tensor: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    _, declared, _ = aten.native_layer_norm(tensor, shape, weight, bias, eps)  # Only for the statistics' dtype.
    variance, mean = var_mean(widen(tensor), list(range(-len(shape), 0)), correction=0, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    result = (widen(tensor) - mean) * scale
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result.to(tensor.dtype), mean.to(declared.dtype), scale.to(declared.dtype)


@rewrite(aten.native_group_norm.default)
def _group_norm(tensor: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> tuple[Tensor, ...]:
    _, declared, _ = aten.native_group_norm(tensor, weight, bias, *sizes)  # Only for the statistics' dtype.
    samples, channels, _, groups, eps = sizes
    grouped = widen(tensor).unflatten(1, (groups, channels // groups))
    variance, mean = var_mean(grouped, list(range(2, grouped.ndim)), correction=0, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    result = ((grouped - mean) * scale).flatten(1, 2)
    per_channel = (channels, *[1] * (tensor.ndim - 2))
    result = result if weight is None else result * weight.reshape(per_channel)
    result = result if bias is None else result + bias.reshape(per_channel)
    return result.to(tensor.dtype), *(moment.reshape(samples, groups).to(declared.dtype) for moment in (mean, scale))


@rewrite(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    others = [d for d in range(grad.ndim) if d != dim]
    products = widen(grad) * widen(direction)
    along = (products.sum(others, keepdim=True) if others else products) / norms
    return (length / norms * (grad - direction * along / norms)).to(direction.dtype), along.to(length.dtype)


def _class_dim(scores: Tensor) -> int:
    return min(1, scores.ndim - 1)


def _label_weights(scores: Tensor, labels: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """Return how much each label counts in the loss, which is 0 for one that is ignored."""
    is_counted = labels != ignored
    if weight is None:
        return is_counted.to(widen(scores).dtype)
    return torch.where(is_counted, widen(weight).take(labels * is_counted), 0)


@rewrite(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """Check the labels, and gather each one's score, which works when the classes are split."""
    dim = _class_dim(scores)
    labels = labels.long().reshape(scores.shape[:dim] + scores.shape[dim + 1 :])
    classes = scores.shape[dim]
    is_counted = labels != ignored
    valid = ~is_counted | ((labels >= 0) & (labels < classes))
    require(valid, IndexError, f"a target is out of bounds for {classes if type(classes) is int else 'the'} classes")
    labels = torch.where(valid, labels, ignored)
    weights = _label_weights(scores, labels, weight, ignored)
    picked = scores.gather(dim, (labels * is_counted * valid).unsqueeze(dim)).squeeze(dim)
    losses = torch.where(is_counted, -widen(picked) * weights, 0)
    if reduction == _NO_REDUCTION and scores.ndim > 1:
        return losses.to(scores.dtype), scores.new_zeros(())
    total = weights.sum()
    return (losses.sum() / total if reduction == _MEAN else losses.sum()).to(scores.dtype), total.to(scores.dtype)


@rewrite(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    grad: Tensor, scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """Compare the labels with every class. Unlike a scatter, that splits by class and fuses with softmax's backward."""
    dim = _class_dim(scores)
    labels = labels.long().reshape(scores.shape[:dim] + scores.shape[dim + 1 :])
    grad = widen(grad) / widen(total) if reduction == _MEAN else widen(grad)
    share = torch.where(labels != ignored, -grad * _label_weights(scores, labels, weight, ignored), 0)
    classes = torch.arange(scores.shape[dim], device=scores.device).reshape(-1, *[1] * (scores.ndim - dim - 1))
    return torch.where(labels.unsqueeze(dim) == classes, share.unsqueeze(dim).to(scores.dtype), 0)

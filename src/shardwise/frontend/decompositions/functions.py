"""Functions that torch traces wrongly, or not at all, written in terms of others.

Several are here because torch's form would *fix* a variable size: use its present value, so that the trace holds for
no other.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._torch.symbols import hint_of
from shardwise._torch.tracing import GROUPED_MM, UNSCALE, UPDATE_SCALE, FakeTensor, is_traced
from shardwise.frontend.decompositions.fast_paths import FUSED_KERNELS
from shardwise.frontend.decompositions.gpu_kernels import (
    attention_without_cudnn,
    grouped_mm_under_autocast,
    without_cudnn,
)
from shardwise.frontend.decompositions.recurrent import RECURRENT
from shardwise.trees import leaves


def _multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: object = None, reduce: object = None, reduction: str = "mean"
) -> Any:
    """`F.multilabel_margin_loss`. Torch's traced form also counts the places after the -1 that ends the labels."""
    if input.shape != target.shape or input.ndim not in (1, 2) or input.shape[-1] == 0:
        return NotImplemented
    if reduce is False:  # `reduce` and `size_average` are deprecated, but override `reduction`.
        reduction = "none"
    elif size_average is False:
        reduction = "sum"
    elif size_average is not None or reduce is not None:
        reduction = "mean"
    is_label = (target == -1).cumsum(-1) == 0
    labels = torch.where(is_label, target, 0)
    classes = torch.arange(input.shape[-1], device=input.device)
    is_wanted = (is_label[..., None] & (labels[..., None] == classes)).any(-2, keepdim=True)
    margins = (1 - input.gather(-1, labels)[..., None] + input[..., None, :]).relu()
    losses = torch.where(is_label[..., None] & ~is_wanted, margins, 0).sum((-2, -1)) / input.shape[-1]
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]


def _from_tensors(data: Any = None, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """`torch.tensor([loss, accuracy])`, by stacking. Torch's own reads each tensor's memory."""
    if not isinstance(data, (list, tuple)) or not any(map(torch.is_tensor, leaves(data))):
        return NotImplemented
    device = device or torch.get_default_device()

    def stacked(item: Any) -> Tensor:
        if not isinstance(item, (list, tuple)):
            return torch.as_tensor(item, dtype=dtype, device=device).detach().reshape(())
        parts = list(map(stacked, item))
        common = reduce(torch.promote_types, [part.dtype for part in parts])
        return torch.stack([part.to(common) for part in parts])

    return stacked(data).requires_grad_(options.get("requires_grad", False))


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """`F.bilinear` for variable sizes, which torch's own would fix."""
    if input1.shape[:-1] != input2.shape[:-1] or all(type(size) is int for size in input1.shape):
        return NotImplemented
    result = (torch.einsum("...i,oij->...oj", input1, weight) * input2.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _einsum(equation: Any, *operands: Any) -> Any:
    """`torch.einsum` of three or more operands, for which opt_einsum chooses the order of the contractions.

    That would fix the variable sizes. Any order is right, so opt_einsum is shown this call's sizes as plain ints.
    """
    backend = torch.backends.opt_einsum
    if len(operands) < 3 or not (isinstance(equation, str) and backend.is_available() and backend.enabled):
        return NotImplemented
    shapes = [tuple(map(hint_of, operand.shape)) for operand in operands]
    path, _ = backend.get_opt_einsum().contract_path(equation, *shapes, shapes=True, optimize=backend.strategy)
    return torch.ops.aten.einsum(equation, operands, path=[place for pair in path for place in pair])


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`F.scaled_dot_product_attention`, with eager's check of the mask, and without cuDNN for variable sizes."""
    _check_mask(query, key, attn_mask)
    return attention_without_cudnn(query, key, value, attn_mask, *args, **kwargs)


def _check_mask(query: Tensor, key: Tensor, attn_mask: Any) -> None:
    """Raise if the mask is larger than the scores.

    Eager raises, as it adds the mask to the scores in place. Torch's traced form would broadcast the scores instead.
    """
    if not torch.is_tensor(attn_mask) or not is_traced(attn_mask):
        return
    if min(query.ndim, key.ndim) < 2 or query.numel() == 0 or key.numel() == 0:
        return
    pairs = zip_longest(reversed(query.shape[:-2]), reversed(key.shape[:-2]), fillvalue=1)
    scores = [key.shape[-2], query.shape[-2], *(other if size == 1 else size for size, other in pairs)]  # Last first.
    for size, of_mask in zip_longest(scores, reversed(attn_mask.shape), fillvalue=1):
        if size == 1 and of_mask != 1:
            raise RuntimeError(f"a mask of shape {list(attn_mask.shape)} does not fit scores of shape {scores[::-1]}")


def _equal(input: Tensor, other: Tensor) -> bool:
    """`torch.equal`, as a branch on one computed value."""
    return input.shape == other.shape and bool((input == other).all())


def _allclose(*args: Any, **kwargs: Any) -> bool:
    """`torch.allclose`, as a branch on one computed value."""
    return bool(torch.isclose(*args, **kwargs).all())


def _unscale(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's kernel that unscales the gradients, and sets `found_inf` if any is not finite."""
    non_finite = torch.stack([(~grad.isfinite()).sum() for grad in grads]).sum()
    found_inf.masked_fill_(non_finite > 0, 1)
    for grad in grads:
        grad.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, every: int
) -> Tensor:
    """GradScaler's kernel that lowers the scale after an overflow, and raises it after `every` steps without one."""
    failed = found_inf.reshape(()) != 0
    grown = (scale.double() * growth).float()
    grows = streak + 1 == every
    kept = torch.where(grows & grown.isfinite(), grown, scale)
    scale.copy_(torch.where(failed, (scale.double() * backoff).float(), kept))
    streak.copy_(torch.where(failed | grows, 0, streak + 1))
    return scale


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    """`F.batch_norm` whose `momentum` is a tensor, as when a module averages over `num_batches_tracked`."""
    if isinstance(eps, Tensor):
        return NotImplemented
    if not training or running_mean is None or running_var is None:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, eps=eps)
    # With a momentum of 1, these become the statistics of this batch alone.
    mean, variance = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    result = F.batch_norm(input, mean, variance, weight, bias, True, 1.0, eps)
    with torch.no_grad():
        running_mean.lerp_(mean, momentum.to(mean.dtype))
        running_var.lerp_(variance, momentum.to(mean.dtype))
    return result


def _full_with_tensor(function: Callable[..., Tensor], position: int) -> Callable[..., Any]:
    """Return a form of `torch.full` or the like whose fill value, the argument at `position`, is a 0-d tensor."""

    def full(*args: Any, **kwargs: Any) -> Any:
        if len(args) != position + 1 or not torch.is_tensor(args[position]):
            return NotImplemented
        *leading, fill_value = args
        if function is not torch.full_like and any(map(torch.is_tensor, leaves(leading[-1]))):  # A size is one too.
            return NotImplemented
        made = function(*leading, 0.0 if fill_value.is_floating_point() else 0, **kwargs)
        if made.requires_grad:
            return NotImplemented
        return made.copy_(fill_value)

    return full


def _indexing_by_symbols(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a form of `__getitem__` or `__setitem__` that uses `select` for symbolic ints, which torch would fix."""

    def index(tensor: Tensor, indices: Any, *values: object) -> Any:
        entries = list(indices) if type(indices) is tuple else [indices]
        if torch.SymInt not in map(type, entries) or any(type(entry) in (list, bool) for entry in entries):
            return NotImplemented
        dims_taken = list(map(_dims_taken_by, entries))
        for_ellipsis = tensor.ndim - sum(dims_taken)
        dims_taken = [for_ellipsis if entry is ... else n for entry, n in zip(entries, dims_taken, strict=True)]
        for place in reversed(range(len(entries))):
            if type(entries[place]) is torch.SymInt:
                tensor = tensor.select(sum(dims_taken[:place]), entries.pop(place))
        return function(tensor, tuple(entries), *values)

    return index


def _dims_taken_by(index: Any) -> int:
    """Return how many of a tensor's dimensions one entry of an index takes. An ellipsis counts as none."""
    if index is None or index is ...:
        return 0
    if torch.is_tensor(index) and index.dtype == torch.bool:
        return index.ndim
    return 1


def _one_hot(input: Tensor, num_classes: int = -1) -> Any:
    """`F.one_hot`, with its checks. Torch 2.11 traces it without, and gives zeros for a class that is out of range."""
    # `is_traced` would also accept a tensor under vmap, which has no rule for the checks.
    if not isinstance(input, FakeTensor) or input.dtype != torch.int64 or num_classes <= 0:
        return NotImplemented
    require = torch.ops.aten._assert_async.msg
    require((input >= 0).all(), "one_hot: Class values must be non-negative.")
    require((input < num_classes).all(), "one_hot: Class values must be smaller than num_classes.")
    return (input.unsqueeze(-1) == torch.arange(num_classes, dtype=torch.int64, device=input.device)).to(torch.int64)


# The replacement for each function. It takes the function's own arguments, and may return NotImplemented.
REWRITTEN: dict[Any, Callable[..., Any]] = {
    **RECURRENT,
    **FUSED_KERNELS,
    torch.equal: _equal,
    Tensor.equal: _equal,
    torch.allclose: _allclose,
    Tensor.allclose: _allclose,
    Tensor.__getitem__: _indexing_by_symbols(Tensor.__getitem__),
    Tensor.__setitem__: _indexing_by_symbols(Tensor.__setitem__),
    UNSCALE: _unscale,
    UPDATE_SCALE: _update_scale,
    F.bilinear: _bilinear,
    F.one_hot: _one_hot,
    F.scaled_dot_product_attention: _attention,
    F.grid_sample: without_cudnn(F.grid_sample),
    torch.grid_sampler: without_cudnn(torch.grid_sampler),
    GROUPED_MM: partial(grouped_mm_under_autocast, GROUPED_MM),
    torch.einsum: _einsum,
    F.multilabel_margin_loss: _multilabel_margin_loss,
    torch.tensor: _from_tensors,
    torch.as_tensor: _from_tensors,
}
# Likewise, for calls with data-dependent scalars. These replacements get all traced scalars as 0-d tensors.
WITH_TENSORS_FOR_NUMBERS: dict[Any, Callable[..., Any]] = {
    F.batch_norm: _batch_norm,
    torch.full: _full_with_tensor(torch.full, 1),
    torch.full_like: _full_with_tensor(torch.full_like, 1),
    Tensor.new_full: _full_with_tensor(Tensor.new_full, 2),
}

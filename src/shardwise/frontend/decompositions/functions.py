"""Functions that torch traces wrongly, or not at all, written in terms of others."""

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
from shardwise.frontend.decompositions.gpu_kernels import attention_without_plans, under_autocast, without_cudnn
from shardwise.frontend.decompositions.recurrent import RECURRENT
from shardwise.trees import leaves


def _multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: object = None, reduce: object = None, reduction: str = "mean"
) -> Any:
    """Torch's traced form also counts the places after the -1 that ends each list of labels."""
    if input.shape != target.shape or input.ndim not in (1, 2) or input.shape[-1] == 0:
        return NotImplemented
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    is_label = (target == -1).cumsum(-1) == 0
    labels, classes = torch.where(is_label, target, 0), torch.arange(input.shape[-1], device=input.device)
    is_wanted = (is_label[..., None] & (labels[..., None] == classes)).any(-2, keepdim=True)
    margins = (1 - input.gather(-1, labels)[..., None] + input[..., None, :]).relu()
    losses = torch.where(is_label[..., None] & ~is_wanted, margins, 0).sum((-2, -1)) / input.shape[-1]
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]


def _from_tensors(data: Any = None, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """`torch.tensor([loss, accuracy])` reads each tensor's memory."""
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
    """Torch's own fixes the sizes."""
    if input1.shape[:-1] != input2.shape[:-1] or all(type(size) is int for size in input1.shape):
        return NotImplemented
    result = (torch.einsum("...i,oij->...oj", input1, weight) * input2.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _einsum(equation: Any, *operands: Any) -> Any:
    """opt_einsum would fix the sizes as it chooses an order. Any order is right, so it is shown those of this call."""
    backend = torch.backends.opt_einsum
    if len(operands) < 3 or not (isinstance(equation, str) and backend.is_available() and backend.enabled):
        return NotImplemented
    shapes = [tuple(map(hint_of, operand.shape)) for operand in operands]
    path, _ = backend.get_opt_einsum().contract_path(equation, *shapes, shapes=True, optimize=backend.strategy)
    return torch.ops.aten.einsum(equation, operands, path=[place for pair in path for place in pair])


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    _check_mask(query, key, attn_mask)
    return attention_without_plans(query, key, value, attn_mask, *args, **kwargs)


def _check_mask(query: Tensor, key: Tensor, attn_mask: Any) -> None:
    """Eager adds the mask to the scores in place, but torch's traced form would broadcast them to it."""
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
    return input.shape == other.shape and bool((input == other).all())


def _unscale(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    faults = torch.stack([(~grad.isfinite()).sum() for grad in grads]).sum()
    found_inf.masked_fill_(faults > 0, 1)
    for grad in grads:
        grad.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, every: int
) -> Tensor:
    failed, grown = found_inf.reshape(()) != 0, (scale.double() * growth).float()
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
    if isinstance(eps, Tensor):
        return NotImplemented
    if not training or running_mean is None or running_var is None:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, eps=eps)
    mean, variance = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    result = F.batch_norm(input, mean, variance, weight, bias, True, 1.0, eps)
    with torch.no_grad():
        running_mean.lerp_(mean, momentum.to(mean.dtype))
        running_var.lerp_(variance, momentum.to(mean.dtype))
    return result


def _filling(function: Callable[..., Tensor], place: int) -> Callable[..., Any]:
    def filled(*args: Any, **kwargs: Any) -> Any:
        sizes = leaves(args[place - 1]) if len(args) == place + 1 and function is not torch.full_like else ()
        if len(args) != place + 1 or any(map(torch.is_tensor, sizes)) or not torch.is_tensor(number := args[place]):
            return NotImplemented
        made = function(*args[:place], 0.0 if number.is_floating_point() else 0, **kwargs)
        return NotImplemented if made.requires_grad else made.copy_(number)

    return filled


# Each takes the function's own arguments, and may return NotImplemented.
def _selecting_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """Indexing by a variable would fix its value."""

    def index(tensor: Tensor, indices: Any, *values: object) -> Any:
        entries = list(indices) if type(indices) is tuple else [indices]
        if torch.SymInt not in map(type, entries) or any(type(entry) in (list, bool) for entry in entries):
            return NotImplemented
        widths = [x.ndim if torch.is_tensor(x) and x.dtype == torch.bool else int(x is not None) for x in entries]
        widths = [tensor.ndim - sum(widths) + 1 if x is ... else n for x, n in zip(entries, widths, strict=True)]
        for place in reversed(range(len(entries))):
            if type(entries[place]) is torch.SymInt:
                tensor = tensor.select(sum(widths[:place]), entries.pop(place))
        return function(tensor, tuple(entries), *values)

    return index


def _one_hot(input: Tensor, num_classes: int = -1) -> Any:
    """Torch 2.11 traces it without its checks, and so gives a row of zeros for a class that is out of range."""
    # Not `is_traced`: vmap has no rule for checks.
    if not isinstance(input, FakeTensor) or input.dtype != torch.int64 or num_classes <= 0:
        return NotImplemented
    require = torch.ops.aten._assert_async.msg
    require((input >= 0).all(), "one_hot: Class values must be non-negative.")
    require((input < num_classes).all(), "one_hot: Class values must be smaller than num_classes.")
    return (input.unsqueeze(-1) == torch.arange(num_classes, dtype=torch.int64, device=input.device)).to(torch.int64)


REWRITTEN: dict[Any, Callable[..., Any]] = {
    **RECURRENT,
    **FUSED_KERNELS,
    **dict.fromkeys((torch.equal, Tensor.equal), _equal),
    **dict.fromkeys(
        (torch.allclose, Tensor.allclose), lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all())
    ),
    **{function: _selecting_first(function) for function in (Tensor.__getitem__, Tensor.__setitem__)},
    UNSCALE: _unscale,
    UPDATE_SCALE: _update_scale,
    F.bilinear: _bilinear,
    F.one_hot: _one_hot,
    F.scaled_dot_product_attention: _attention,
    **{function: without_cudnn(function) for function in (F.grid_sample, torch.grid_sampler)},
    GROUPED_MM: partial(under_autocast, GROUPED_MM),
    torch.einsum: _einsum,
    F.multilabel_margin_loss: _multilabel_margin_loss,
    torch.tensor: _from_tensors,
    torch.as_tensor: _from_tensors,
}
# Likewise, for calls with numbers that were read from tensors, which they get as 0-d tensors.
WITH_TENSORS_FOR_NUMBERS: dict[Any, Callable[..., Any]] = {
    F.batch_norm: _batch_norm,
    **{f: _filling(f, place) for f, place in ((torch.full, 1), (torch.full_like, 1), (Tensor.new_full, 2))},
}

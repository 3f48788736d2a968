"""Functions that torch traces wrongly, or not at all, written in terms of others."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.capture.recurrent import RECURRENT
from shardwise.trees import leaves


def _multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: object = None, reduce: object = None, reduction: str = "mean"
) -> Any:
    """Torch's traced form also counts the places after the -1 that ends each list of labels."""
    if input.shape != target.shape or input.ndim not in (1, 2):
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
    result = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias


# Each takes the function's own arguments, and may return NotImplemented.
REWRITTEN: dict[Any, Callable[..., Any]] = {
    **RECURRENT,
    F.bilinear: _bilinear,
    F.multilabel_margin_loss: _multilabel_margin_loss,
    torch.tensor: _from_tensors,
    torch.as_tensor: _from_tensors,
}

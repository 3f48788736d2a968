"""Functions that torch traces wrongly, or not at all, written in terms of others."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.trees import leaves


def _recurrent(function: Any, tensor: Tensor, hidden: Any, weights: Any, *options: Any) -> Any:
    """Layer by layer, since torch's traced form leaves out the dropout between layers."""
    if torch.is_tensor(hidden) and not hidden.is_floating_point():  # The batch sizes of a packed sequence.
        return NotImplemented
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    directions, per_layer = 1 + bidirectional, len(weights) // layers
    tensor = tensor.transpose(0, 1) if batch_first else tensor
    finals = []
    for layer in range(layers):
        if layer and dropout and training:
            tensor = torch.dropout(tensor, dropout, True)
        own = [state[layer * directions :][:directions] for state in leaves(hidden)]
        arguments = own[0] if torch.is_tensor(hidden) else own, weights[layer * per_layer :][:per_layer]
        # oneDNN's kernel for inference cannot be split, and gives other results than its fake kernel does.
        with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
            tensor, *final = function(tensor, *arguments, has_biases, 1, 0.0, training, bidirectional, False)
        finals.append(final)
    return tensor.transpose(0, 1) if batch_first else tensor, *map(torch.cat, zip(*finals, strict=True))


def _multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: Any = None, reduce: Any = None, reduction: str = "mean"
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


# Each takes the function's own arguments, and may return NotImplemented.
REWRITTEN: dict[Any, Callable[..., Any]] = {
    **{function: partial(_recurrent, function) for function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
    F.multilabel_margin_loss: _multilabel_margin_loss,
    torch.tensor: _from_tensors,
    torch.as_tensor: _from_tensors,
}

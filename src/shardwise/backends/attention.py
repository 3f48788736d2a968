"""Attention of one query to a few keys on the CPU, as plain loops. Calling ATen's kernel costs more than its work."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.graph.ir import Node

aten = torch.ops.aten

_MOST_KEYS = 128


def attention_kernel(node: Node) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """What to give Inductor in place of the node's operator, if anything."""
    if node.op is not aten._scaled_dot_product_flash_attention_for_cpu.default:
        return None
    query, key, *_ = node.operands
    is_small = query.shape[2] == 1 and key.numel() != 0 and type(key.shape[2]) is int and key.shape[2] <= _MOST_KEYS
    return one_query if is_small and query.dtype == torch.float32 else None


def one_query(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of the softmax's sum. As in ATen, a query that sees no key gives zeros."""
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    scores = (query * key).sum(-1)[:, :, None] * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    if is_causal:  # The mask is counted from the first key.
        scores, value = scores[..., :1], value[:, :, :1]
    most = scores.amax(-1, keepdim=True)
    most = torch.where(most == -torch.inf, 0, most)
    weights = (scores - most).exp()
    total = weights.sum(-1, keepdim=True)
    total = torch.where(total == 0, 1, total)
    return (weights.mT * value).sum(2, keepdim=True) / total, (most + total.log())[..., 0]

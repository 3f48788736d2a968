"""Attention on the CPU, where ATen's kernel would do needless work: for few keys, and for a cache that is not full."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise._torch.inductor import PythonKernels
from shardwise.graph import ops
from shardwise.graph.execute import kernel, shares_memory
from shardwise.graph.ir import Node
from shardwise.rules.rule import named_arguments

aten = torch.ops.aten

_MOST_KEYS = 128
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default


def _up_to_the_last_seen(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    seen = (mask != -torch.inf).flatten(0, -2).any(0).nonzero()
    count = int(seen[-1]) + 1 if len(seen) else 1
    found = kernel(_FLASH)(query, key[:, :, :count], value[:, :, :count], attn_mask=mask[..., :count], scale=scale)
    return found[0].contiguous(), found[1].contiguous()


def _fake(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:-1], dtype=wide)


_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define(
    "attend_to_filled(Tensor query, Tensor key, Tensor value, Tensor mask, float? scale) -> (Tensor, Tensor)",
    tags=(torch.Tag.flexible_layout,),
)
_library.impl("attend_to_filled", _up_to_the_last_seen, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::attend_to_filled", _fake, lib=_library)

PYTHON_KERNELS: PythonKernels = {torch.ops.shardwise.attend_to_filled.default: _up_to_the_last_seen}


def cache_attention(node: Node) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """For masked attention to all of a cache's positions: a kernel that leaves out those after the last in use."""
    if node.op is not _FLASH or (given := named_arguments(node))["attn_mask"] is None or given["is_causal"]:
        return None
    version, length = given["key"], given["key"].shape[2]
    while version.node is not None and version.node.op is not ops.patch and shares_memory(version.node):
        version = version.node.operands[0]
    is_cache = version.node is not None and version.node.op is ops.patch and length in version.shape
    if not is_cache or length <= _MOST_KEYS or given["attn_mask"].shape[-1] != length:
        return None
    return lambda query, key, value, *_, attn_mask, scale=None: torch.ops.shardwise.attend_to_filled(
        query, key, value, attn_mask, scale
    )


def attention_kernel(node: Node) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """One query to a few keys, as plain loops for Inductor. Calling ATen's kernel costs more than its work."""
    if node.op is not _FLASH:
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

"""Attention on the CPU, where ATen's kernel would do needless work: for few keys, and for a cache that is not full."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise._torch.inductor import PythonKernels
from shardwise.compiler.rules.rule import named_arguments
from shardwise.ir import ops
from shardwise.ir.execute import kernel, shares_memory
from shardwise.ir.graph import Node, Value

aten = torch.ops.aten

_MOST_KEYS, _MOST_QUERIES = 128, 8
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
    length = given["key"].shape[2]
    if not _is_in_a_cache(given["key"], whole=True) or length <= _MOST_KEYS or given["attn_mask"].shape[-1] != length:
        return None
    return lambda query, key, value, *_, attn_mask, scale=None: torch.ops.shardwise.attend_to_filled(
        query, key, value, attn_mask, scale
    )


def attention_kernel(node: Node) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """A few queries, as plain loops for Inductor. Calling ATen's kernel costs more than its work."""
    if node.op is not _FLASH:
        return None
    query, key, *_ = node.operands
    rows, length = query.shape[2], key.shape[2]
    if type(length) is int:
        is_small = rows == 1 and key.numel() != 0 and length <= _MOST_KEYS
    else:  # The heads that share their keys may come as one's queries.
        is_small = type(rows) is int and rows <= _MOST_QUERIES and _is_in_a_cache(key) and not cache_attention(node)
        is_small &= not named_arguments(node)["is_causal"]
    return few_queries if is_small and query.dtype == torch.float32 else None


def few_queries(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of the softmax's sum. As in ATen, a query that sees no key gives zeros."""
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1)[:, :, None] for x in (key, value))
    scores = (query[:, :, :, None] * key).sum(-1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    if is_causal:  # Of one query. The mask is counted from the first key.
        scores, value = scores[..., :1], value[:, :, :, :1]
    most = scores.amax(-1, keepdim=True)
    most = torch.where(most == -torch.inf, 0, most)
    weights = (scores - most).exp()
    total = weights.sum(-1, keepdim=True)
    total = torch.where(total == 0, 1, total)
    return (weights[..., None] * value).sum(3) / total, (most + total.log())[..., 0]


def _is_in_a_cache(key: Value, whole: bool = False) -> bool:
    """With `whole`, it must have all of the cache's positions."""
    version = key
    while version.node is not None and version.node.op is not ops.patch and shares_memory(version.node):
        version = version.node.operands[0]
    return version.node is not None and version.node.op is ops.patch and (not whole or key.shape[2] in version.shape)

"""Attention on the CPU in two cases of decoding where ATen's kernel does needless work.

With a key-value cache that is not full, it goes through all the masked positions. With few queries and keys, calling it
costs more than the work itself.
"""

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


def _attend_to_filled(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Attend only to the keys up to the last one that the mask lets any query see."""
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
_library.impl("attend_to_filled", _attend_to_filled, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::attend_to_filled", _fake, lib=_library)

PYTHON_KERNELS: PythonKernels = {torch.ops.shardwise.attend_to_filled.default: _attend_to_filled}


def cache_attention(node: Node) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """If the node is masked attention to all positions of a long cache, return a kernel that skips the unused end."""
    if node.op is not _FLASH:
        return None
    given = named_arguments(node)
    if given["attn_mask"] is None or given["is_causal"]:
        return None
    length = given["key"].shape[2]
    if not _is_in_a_cache(given["key"], whole=True) or length <= _MOST_KEYS or given["attn_mask"].shape[-1] != length:
        return None
    return lambda query, key, value, *_, attn_mask, scale=None: torch.ops.shardwise.attend_to_filled(
        query, key, value, attn_mask, scale
    )


def attention_kernel(node: Node) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """If the node is attention with very few queries, return `few_queries`, which Inductor turns into plain loops."""
    if node.op is not _FLASH:
        return None
    query, key, *_ = node.operands
    rows, length = query.shape[2], key.shape[2]
    if type(length) is int:
        is_small = rows == 1 and key.numel() != 0 and length <= _MOST_KEYS
    else:  # Heads that share their keys may come as several queries of one head.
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
    """Return attention's result and logsumexp, by element-wise operators and sums.

    As in ATen, a query that sees no key gives zeros.
    """
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1)[:, :, None] for x in (key, value))
    scores = (query[:, :, :, None] * key).sum(-1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:  # There is then only one query, and the causal mask lets it see only the first key.
        scores, value = scores[..., :1], value[:, :, :, :1]
    largest = scores.amax(-1, keepdim=True)
    largest = torch.where(largest == -torch.inf, 0, largest)
    weights = (scores - largest).exp()
    total = weights.sum(-1, keepdim=True)
    total = torch.where(total == 0, 1, total)
    return (weights[..., None] * value).sum(3) / total, (largest + total.log())[..., 0]


def _is_in_a_cache(key: Value, whole: bool = False) -> bool:
    """Whether `key` is a view of an input that the graph has patched. With `whole`, it must have all its positions."""
    version = key
    while version.node is not None and version.node.op is not ops.patch and shares_memory(version.node):
        version = version.node.operands[0]
    return version.node is not None and version.node.op is ops.patch and (not whole or key.shape[2] in version.shape)

"""Torch's `varlen_attn`, and transformers' `flash_attention_2`, in terms of the operator in ir/kernels/varlen.py."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.ir.kernels.varlen import VarlenAttention

_NO_WINDOW = [-1, -1]
# A call with any of these needs the library's own kernel, and so runs as Python.
_BEYOND_TORCHS_KERNEL = ("softcap", "s_aux", "block_table", "k_cache")
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def torch_varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor | None,
    longest_query: object,
    longest_key: object,
    is_causal: bool = False,
    scale: float | None = None,
    window: list[int] | None = None,
    has_groups: bool = False,
    *paging: object,
) -> Any:
    """Replace the operator behind `varlen_attn`. The longest lengths are not read, so a change needs no new trace."""
    if not query.is_cuda or key_bounds is None or any(option is not None for option in paging):
        return NotImplemented
    settings = "bounds", is_causal, list(map(int, window or _NO_WINDOW)), _optional_float(scale)
    out, logsumexp = VarlenAttention.apply(query[None], key[None], value[None], [query_bounds, key_bounds], *settings)
    return out[0], logsumexp[0].T, None


def transformers_functions() -> dict[Any, Callable[..., Any]]:
    """Return our replacement for transformers' flash attention function, keyed by the original, if that is loaded."""
    original = getattr(sys.modules.get("transformers.modeling_flash_attention_utils"), "_flash_attention_forward", None)
    return {} if original is None else {original: partial(_flash_attention_2, original)}


def _flash_attention_2(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Take the place of `_flash_attention_forward`. Its tensors are [batch, positions, heads, features]."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    given = bound.arguments | bound.kwargs
    query, key, value = (given[f"{name}_states"] for name in ("query", "key", "value"))
    is_plain = not given.get("dropout") and all(given.get(name) is None for name in _BEYOND_TORCHS_KERNEL)
    if given.get("attn_implementation") != "flash_attention_2" or not is_plain or given.get("use_top_left_mask"):
        return original(*args, **kwargs)
    if given.get("target_dtype") and query.dtype == torch.float32:
        query, key, value = (x.to(given["target_dtype"]) for x in (query, key, value))
    mask = given["attention_mask"]
    positions = given.get("position_ids")
    is_causal = bool(given["is_causal"])
    window = _window_for(given.get("sliding_window"))
    scale = _optional_float(given.get("softmax_scale"))

    def attend(tensors: Sequence[Tensor], marks: list[Tensor], kind: str) -> Tensor:
        out: Tensor = VarlenAttention.apply(*tensors, marks, kind, is_causal, window, scale)[0]
        return out.reshape(query.shape)

    if mask is not None:
        key, value = key[:, : mask.shape[1]], value[:, : mask.shape[1]]
    elif all(given.get(name) is not None for name in _BOUNDS):
        in_one_row = [x.flatten(0, 1)[None] for x in (query, key, value)]
        return attend(in_one_row, [given["cu_seq_lens_q"], given["cu_seq_lens_k"]], "bounds")
    elif positions is not None and query.shape[0] == 1 and positions.shape[-1] != 1 and _is_packed(positions):
        return attend((query, key, value), [positions.reshape(1, -1)], "positions")
    is_square = query.shape[1] == key.shape[1]
    if mask is None and window == _NO_WINDOW and (is_square or not is_causal):
        return _dense_attention(query, key, value, None, is_causal, scale)
    mask = key.new_ones(key.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    if is_square:
        return attend((query, key, value), [mask], "mask")
    return _with_earlier_keys(query, key, value, mask, is_causal, window, scale)


def _is_packed(positions: Tensor) -> bool:
    """Whether these position ids do anything but count up by one. Then the row holds several sequences."""
    in_order = torch.arange(positions.shape[1], device=positions.device) + positions.min()
    return bool((positions != in_order).any())


def _window_for(size: Any) -> list[int]:
    """Return how many keys a query sees before and after its own."""
    if size is None:
        return _NO_WINDOW
    if isinstance(size, tuple):
        return list(map(int, size))
    return [int(size) - 1, int(size) - 1]


def _with_earlier_keys(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, is_causal: bool, window: list[int], scale: float | None
) -> Tensor:
    """Attend where the keys outnumber the queries, as with a cache, by making the mask that the kernel implies.

    The kernel counts only real tokens, and lines the last query up with the last key. A query with no key gives zeros.
    """
    has_padded_queries = is_causal and query.shape[1] != 1
    is_real = mask[:, -query.shape[1] :] if has_padded_queries else mask.new_ones(query.shape[:2])
    keys_after, queries_after = (x.sum(1, keepdim=True) - x.cumsum(1) for x in (mask, is_real))
    back = keys_after[:, None, :] - queries_after[:, :, None]  # How far each key lies before each query.
    seen = mask[:, None, :] & is_real[:, :, None]
    if is_causal:
        seen = seen & (back >= 0)
    if window[0] >= 0:
        seen = seen & (back <= window[0])
    if window[1] >= 0:
        seen = seen & (back >= -window[1])
    # A query that sees no key would give NaN. It is shown all of them, and its result is replaced.
    sees_any = seen.any(-1, keepdim=True)
    out = _dense_attention(query, key, value, (seen | ~sees_any)[:, None], False, scale)
    return torch.where(sees_any[..., None], out, 0)


def _dense_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """Call `F.scaled_dot_product_attention` on tensors whose positions come before their heads."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)


def _optional_float(scale: Any) -> float | None:
    return None if scale is None else float(scale)

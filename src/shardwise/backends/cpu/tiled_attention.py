"""Our CPU kernel for attention and its backward. ATen's spends half of its time outside its matrix products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.inductor import PythonKernels
from shardwise.backends.cpu.building import own_kernel
from shardwise.compiler.rules.rule import named_arguments
from shardwise.ir.graph import Node
from shardwise.ir.layout.sizes import elements

aten = torch.ops.aten

_FEWEST_QUERIES = 16  # With fewer, packing the keys takes longer than it saves.
_MOST_KEYS = 2048  # With more, a head's keys and values leave the cache, and ATen's blocks do better.


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return attention's result and logsumexp."""
    out, log_sums = _empty_results(query)
    _call([query, key, value, mask, out, None, None, None, None], log_sums, is_causal, scale)
    return out, log_sums


def attend_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key and the value."""
    results = _empty_gradients(gradient, query, key, value)
    _call([query, key, value, mask, out, gradient, *results], log_sums.contiguous(), is_causal, scale)
    return results


def _call(tensors: list[Any], log_sums: Tensor, is_causal: bool, scale: float | None) -> None:
    """Call the C++ kernel on its nine tensors, with None for any that it does not need.

    They are the query, key, value, mask and result, then the gradients of the result, query, key and value.
    """
    query, key, _, mask, out, gradient, *gradients = tensors
    batch, heads, queries, width = query.shape
    _, key_heads, keys, _ = key.shape
    is_backward = gradient is not None
    if not (query.numel() and key.numel()):  # A variable size may be zero.
        results = gradients if is_backward else [out, log_sums]
        for result in results:
            result.zero_()
        return
    if mask is not None:
        tensors[3] = mask.expand(batch, heads, queries, keys)
    tensors = [query if x is None else x for x in tensors]  # The kernel needs some pointer for each.
    numbers = [batch, heads, key_heads, queries, keys, width, *(stride for x in tensors for stride in x.stride())]
    flags = mask is not None, is_causal, is_backward
    scale = width**-0.5 if scale is None else scale
    own_kernel("tiled_attention")(
        *tensors, log_sums, torch.tensor(numbers, device="cpu"), *flags, scale, torch.get_num_threads()
    )


def _empty_by_position(like: Tensor) -> Tensor:
    """Allocate a tensor with the heads of one position side by side in memory, as the layers around it want them."""
    batch, heads, positions, width = like.shape
    return like.new_empty(batch, positions, heads, width).transpose(1, 2)


def _empty_results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _empty_by_position(query), query.new_empty(query.shape[:-1])


def _empty_gradients(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    return _empty_by_position(query), _empty_by_position(key), _empty_by_position(value)


_library = torch.library.Library("shardwise", "FRAGMENT")
_OPTIONS = "Tensor? mask, bool is_causal, float? scale"
PYTHON_KERNELS: PythonKernels = {}
for _schema, _kernel, _fake in (
    (
        f"tiled_attention(Tensor query, Tensor key, Tensor value, {_OPTIONS}) -> (Tensor, Tensor)",
        attend,
        _empty_results,
    ),
    (
        "tiled_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor out, "
        f"Tensor log_sums, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
        attend_backward,
        _empty_gradients,
    ),
):
    _name = _library.define(_schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{_name}", _fake, lib=_library)
    PYTHON_KERNELS[getattr(torch.ops.shardwise, _name).default] = _kernel

# For each of ATen's operators: ours, and how many of the first arguments it takes over.
_REPLACEMENTS = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: (torch.ops.shardwise.tiled_attention.default, 3),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (
        torch.ops.shardwise.tiled_attention_backward.default,
        6,
    ),
}


def tiled_attention(node: Node) -> Callable[..., Any] | None:
    """If the node is attention that our kernel does faster, return a function for Inductor that calls it."""
    if node.op not in _REPLACEMENTS or any(operand.dtype != torch.float32 for operand in node.operands):
        return None
    ours, count = _REPLACEMENTS[node.op]
    given = named_arguments(node)
    queries, keys = (elements(given[name].shape[2:3]) for name in ("query", "key"))
    if given["dropout_p"] or queries < _FEWEST_QUERIES or keys > _MOST_KEYS:
        return None
    is_causal = given["is_causal"]
    return lambda *args, attn_mask=None, scale=None, **_: ours(*args[:count], attn_mask, is_causal, scale)

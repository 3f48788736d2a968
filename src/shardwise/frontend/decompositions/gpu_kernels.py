"""Choosing among a GPU's kernels while a step is traced, where eager's choice would not suit a compiled step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

_ALIGNED_ELEMENTS = 8  # The grouped product wants each row of 16-bit numbers to start at a multiple of 16 bytes.


def attention_without_cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """For variable sizes, trace attention with another fused kernel than cuDNN's, if one can serve.

    cuDNN builds an execution plan for each new length, which takes about half a second.
    """
    is_variable = any(type(size) is not int for size in (*query.shape, *key.shape))
    if not (query.is_cuda and is_variable and cuda.cudnn_sdp_enabled()) or dropout_p:
        return NotImplemented
    if torch.is_autocast_enabled("cuda"):  # Which kernels can serve depends on the type that they get.
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
    call = cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, options.get("enable_gqa", False))
    if not cuda.can_use_flash_attention(call) and not cuda.can_use_efficient_attention(call):
        return NotImplemented
    with _switched_off(cuda.enable_cudnn_sdp):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)


def without_cudnn(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Return a form of `grid_sample` that avoids cuDNN's operator, which cannot be traced. Torch's gives the same."""

    def call(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (input.is_cuda and torch.backends.cudnn.enabled):
            return NotImplemented
        with _switched_off(lambda is_on: setattr(torch.backends.cudnn, "enabled", is_on)):
            return function(input, *args, **kwargs)

    return call


def grouped_mm_under_autocast(
    grouped_product: Callable[..., Tensor], rows: Tensor, weights: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run the grouped product of a mixture of experts in autocast's dtype, and convert its result back to float32.

    Autocast does not know this operator, so it would stay in float32.
    """
    kind = rows.device.type
    is_aligned = all(size % _ALIGNED_ELEMENTS == 0 for size in weights.shape[-2:])
    has_options = any(option is not None for option in [*args[1:], kwargs.get("bias"), kwargs.get("out_dtype")])
    is_float32 = rows.dtype == weights.dtype == torch.float32
    if not (torch.is_autocast_enabled(kind) and is_float32 and is_aligned and weights.ndim == 3) or has_options:
        return NotImplemented
    dtype = torch.get_autocast_dtype(kind)
    return grouped_product(rows.to(dtype), weights.to(dtype), *args, **kwargs).float()


@contextmanager
def _switched_off(switch: Callable[[bool], None]) -> Iterator[None]:
    """Turn off, for a `with` block, a setting of torch that is on."""
    switch(False)
    try:
        yield
    finally:
        switch(True)

"""The inference fast paths of torch's transformer modules, in operators that have sharding rules.

They do not compute what the modules' slow paths do, so a trace must take them exactly when eager does:

- The fused kernels hide every key whose mask is not zero, ignore `is_causal`, and give NaN for a query with no key.
- nn.TransformerEncoder drops padded positions into a nested tensor, and puts zeros there before its final norm.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise._torch import fast_paths
from shardwise.ir import ops

_KEY_PADDING_MASK = 1  # The kernels' `mask_type` for [batch, keys]. Other masks are [batch, heads, queries, keys].


@contextmanager
def taking_fast_paths(mode: object) -> Iterator[None]:
    """Make the modules take the paths that they would take without the torch function mode `mode`."""
    with fast_paths.allowing_fused_kernels(mode), fast_paths.replacing_encoder_forward(partial(_encoder, mode)):
        yield


def _encoder(mode: object, encoder: Any, src: Tensor, mask: Tensor | None, padding: Any, is_causal: Any) -> Any:
    """Takes the place of nn.TransformerEncoder.forward.

    Torch's own branches on whether all padding is at the ends of the rows. That is data, so this uses a mask instead.
    """
    if not fast_paths.is_only_mode(mode) or mask is not None or not _would_use_nested_tensor(encoder, src, padding):
        return fast_paths.torch_encoder_forward(encoder, src, mask, padding, is_causal)

    # The nested tensor takes as many positions from the start of each row as that row has without padding.
    is_padding = padding.bool()
    lengths = (~is_padding).sum(1, keepdim=True)
    dropped = torch.arange(src.shape[1], device=src.device) >= lengths
    if getattr(encoder, "mask_check", True):  # Then nothing is dropped unless all padding is at the rows' ends.
        dropped = is_padding & (dropped == is_padding).all()
        if padding.is_floating_point():
            padding = padding.masked_fill(dropped, -torch.inf)
    else:
        padding = dropped
    ops.check(dropped.all().long(), "RuntimeError", "every position of nn.TransformerEncoder's batch is padding")

    # Torch's own loop runs the layers. The final norm comes after the dropped positions have been zeroed.
    layers_alone = SimpleNamespace(layers=encoder.layers, norm=None, use_nested_tensor=False)
    kept = src.masked_fill(dropped[..., None], 0)  # What was there, even NaN, must not reach other positions.
    output = fast_paths.torch_encoder_forward(layers_alone, kept, None, padding, is_causal)
    output = output.masked_fill(dropped[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _would_use_nested_tensor(encoder: nn.TransformerEncoder, src: Tensor, padding: Tensor | None) -> bool:
    """Check torch's conditions for a nested tensor, except those on the attention mask and the padding's values."""
    if padding is None or not getattr(encoder, "use_nested_tensor", False):
        return False
    layer: Any = encoder.layers[0]
    if layer.training or torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return False
    if src.ndim != 3 or padding.shape != src.shape[:2]:
        return False
    if padding.dtype != torch.bool and not padding.is_floating_point():
        return False
    tensors = [src, layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias]
    for part in (layer.self_attn.out_proj, layer.norm1, layer.norm2, layer.linear1, layer.linear2):
        tensors += [part.weight, part.bias]
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """Compute the fused kernel of nn.MultiheadAttention, which calls it only for self-attention."""
    if query is not key or key is not value:
        return NotImplemented
    projected = F.linear(query, in_weight, in_bias).unflatten(-1, (3, heads, width // heads))
    query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
    if projected.numel() == 0:
        return projected.new_empty(*projected.shape[:2], width), None
    hidden = None if mask is None else _hidden_keys(mask, mask_type, query)

    weights = None
    if need_weights:
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        if hidden is not None:
            scores = scores.masked_fill(hidden, -torch.inf)
        weights = scores.softmax(-1)
        attended = weights @ value
        if average_weights:
            weights = weights.mean(1)
    elif hidden is None:
        attended = F.scaled_dot_product_attention(query, key, value)
    else:
        attended = F.scaled_dot_product_attention(query, key, value, ~hidden)
        attended = attended.masked_fill(hidden.all(-1, keepdim=True), torch.nan)
    return F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _hidden_keys(mask: Tensor, mask_type: int | None, query: Tensor) -> Tensor:
    """Return which keys each query may not see, in a shape that broadcasts to [batch, heads, queries, keys]."""
    batch, heads, length, _ = query.shape
    wanted = (batch, length) if mask_type == _KEY_PADDING_MASK else (batch, heads, length, length)
    if mask.shape != wanted:
        raise RuntimeError(f"the attention mask has shape {list(mask.shape)}, but should have {list(wanted)}")
    if mask_type == _KEY_PADDING_MASK:
        return mask.bool()[:, None, None]
    for dim in (0, 1):  # The module expands one mask to all samples and heads. Converting that would copy it for each.
        if mask.stride(dim) == 0:
            mask = mask.narrow(dim, 0, 1)
    return mask.bool()


def _encoder_layer(
    src: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    linear1_weight: Tensor,
    linear1_bias: Tensor,
    linear2_weight: Tensor,
    linear2_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """Compute the fused kernel of nn.TransformerEncoderLayer."""
    if src.numel() == 0:
        return src.clone()

    def attend(x: Tensor) -> Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *projections, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = F.gelu if use_gelu else F.relu
        return F.linear(activation(F.linear(x, linear1_weight, linear1_bias)), linear2_weight, linear2_bias)

    x = src
    for block, weight, bias in ((attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)):
        change = block(F.layer_norm(x, (width,), weight, bias, eps) if norm_first else x)
        x = (x + change).to(change.dtype)  # The kernel adds in place, which under autocast keeps the shorter type.
        if not norm_first:
            x = F.layer_norm(x, (width,), weight, bias, eps)
    return x


FUSED_KERNELS: dict[object, Callable[..., Any]] = {
    fast_paths.FUSED_ATTENTION: _attention,
    fast_paths.FUSED_ENCODER_LAYER: _encoder_layer,
}

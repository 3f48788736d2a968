"""The GPU's three fused attention kernels, with their layouts. Where a real one would misread strides, these raise."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

_library = torch.library.Library("aten", "IMPL")
aten = torch.ops.aten
cudnn_plans = set()  # Each would take half a second to build.


def _kernel(function):
    _library.impl(f"_scaled_dot_product_{function.__name__}", function, "CUDA")


def _by_position(heads):
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


def _for_each_query_head(query, heads):
    return heads.float().repeat_interleave(query.shape[1] // heads.shape[1], 1)


def _scores(query, key, bias, is_causal, scale):
    for name, tensor in {"query": query, "key": key, "bias": bias}.items():
        if tensor is not None and (tensor.stride(-1) != 1 or any(stride % 8 for stride in tensor.stride()[:-1])):
            raise RuntimeError(f"the rows of {name} are not dense and aligned: {tensor.stride()}")
    scores = query.float() @ _for_each_query_head(query, key).mT * (scale or query.shape[-1] ** -0.5)
    scores = scores if bias is None else scores + bias
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).triu(1)
    return scores.masked_fill(future, -torch.inf) if is_causal else scores


def _kept(scores, dropout_p, seed):
    """Dropout's factors. As in the real kernels, they depend on the seed and on the whole shape."""
    if not dropout_p:
        return 1
    generator = torch.Generator().manual_seed(int(seed.view(torch.int64).flatten()[0]))
    return (torch.rand(scores.shape, generator=generator) >= dropout_p).to(scores.device) / (1 - dropout_p)


def _forward(query, key, value, bias, is_causal, scale, dropout=(0, None)):
    scores = _scores(query, key, bias, is_causal, scale)
    weights = scores.softmax(-1) * _kept(scores, *dropout)
    return (weights @ _for_each_query_head(query, value)).to(query.dtype), scores.logsumexp(-1)


def _backward(grad, query, key, value, bias, out, logsumexp, is_causal, scale, dropout=(0, None)):
    """The gradients of the query, key and value; and that of the scores."""
    if not logsumexp.is_contiguous():
        raise RuntimeError(f"logsumexp {list(logsumexp.shape)} is read as contiguous, but has {logsumexp.stride()}")
    logsumexp = logsumexp.flatten(2)[..., : query.shape[2], None]
    weights, grad = (_scores(query, key, bias, is_causal, scale) - logsumexp).exp(), grad.float()
    kept = _kept(weights, *dropout)
    of_scores = weights * (kept * (grad @ _for_each_query_head(query, value).mT) - (grad * out).sum(-1, keepdim=True))
    scaled = of_scores * (scale or query.shape[-1] ** -0.5)
    shared = (
        x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (scaled.mT @ query.float(), (weights * kept).mT @ grad)
    )
    grads = [scaled @ _for_each_query_head(query, key), *shared]
    return [x.to(query.dtype) for x in grads], of_scores.to(query.dtype)


def _laid_out_like(like, tensor):
    return torch.empty_like(like).copy_(tensor)


def _order_of(tensor):
    return sorted((dim for dim, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)


def _plan_for(query, key):
    if key.shape[2] == 1:
        raise RuntimeError("cuDNN does not take keys of length 1")
    cudnn_plans.add((query.shape, key.shape))


def _no_seed(shape, dtype, device):
    return torch.zeros(shape, dtype=torch.int64, device=device).view(dtype)


@_kernel
def flash_attention(query, key, value, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    seeds = [_no_seed(shape, torch.uint64, query.device) for shape in ([2], [])]
    if dropout_p:
        seeds[0] = torch.randint(2**31, (2,)).to(query.device).view(torch.uint64)
    out, logsumexp = _forward(query, key, value, None, is_causal, scale, (dropout_p, seeds[0]))
    return _laid_out_like(query, out), logsumexp, None, None, query.shape[2], key.shape[2], *seeds, query.new_empty(0)


@_kernel
def flash_attention_backward(grad, query, key, value, out, logsumexp, *rest, scale=None):
    grads, _ = _backward(grad, query, key, value, None, out, logsumexp, rest[5], scale, (rest[4], rest[6]))
    return tuple(map(_laid_out_like, (query, key, value), grads))


@_kernel
def efficient_attention(query, key, value, bias, needs_logsumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    out, logsumexp = _forward(query, key, value, bias, is_causal, scale)
    logsumexp = F.pad(logsumexp, (0, -query.shape[2] % 32))[..., : None if needs_logsumexp else 0]
    return _by_position(out), logsumexp, *(_no_seed([], torch.int64, "cpu") for _ in range(2))


@_kernel
def efficient_attention_backward(grad, query, key, value, bias, out, logsumexp, *rest, scale=None):
    _, _, _, needed, *is_causal = rest
    if out.shape[2] > 1 and out.stride(2) != out.shape[1] * out.shape[3]:
        raise RuntimeError(f"out {list(out.shape)} is read by position and then by head, but has {out.stride()}")
    grads, of_bias = _backward(grad, query, key, value, bias, out, logsumexp, any(is_causal), scale)
    return *map(_by_position, grads), of_bias if needed[3] else None


@_kernel
def cudnn_attention(
    query, key, value, bias, needs_logsumexp, dropout_p=0.0, is_causal=False, debug=False, *, scale=None
):
    _plan_for(query, key)
    out, logsumexp = _forward(query, key, value, bias, is_causal, scale)
    seeds = (_no_seed([], torch.int64, query.device) for _ in range(2))
    return _laid_out_like(query, out), logsumexp[..., None], None, None, query.shape[2], key.shape[2], *seeds, None


@_kernel
def cudnn_attention_backward(grad, query, key, value, out, logsumexp, seed, offset, bias, *rest, scale=None):
    _plan_for(query, key)
    # Torch looks its plan up by the query, key and value alone, and that plan has the strides of an earlier call.
    for name, tensor in {"out": out, "its gradient": grad}.items():
        if _order_of(tensor) != _order_of(query):
            raise RuntimeError(f"{name} is read as the query {query.stride()} lies, but has {tensor.stride()}")
    grads, _ = _backward(grad, query, key, value, bias, out, logsumexp, rest[-1], scale)
    return tuple(map(_laid_out_like, (query, key, value), grads))


def _can_use_flash(call):
    return call.query.dtype in _HALVES and call.attn_mask is None and torch.backends.cuda.flash_sdp_enabled()


def _chosen_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **options):
    """As on an H100: cuDNN first, and then flash attention. Only flash attention has dropout here."""
    if query.dtype in _HALVES and attn_mask is None and query.ndim == 4:
        if torch.backends.cuda.cudnn_sdp_enabled() and not dropout_p and key.shape[2] > 1:
            return aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, is_causal, scale=scale)[
                0
            ]
        if torch.backends.cuda.flash_sdp_enabled():
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    math = aten._scaled_dot_product_attention_math
    return math(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options)[0]


_HALVES = torch.float16, torch.bfloat16
_library.impl("scaled_dot_product_attention", _chosen_attention, "AutogradCUDA")
vars(torch.backends.cuda).update(
    SDPAParams=lambda query, key, value, attn_mask, *_: SimpleNamespace(query=query, attn_mask=attn_mask),
    can_use_flash_attention=_can_use_flash,
    can_use_efficient_attention=lambda call: False,
)

"""Further kernels that only GPUs have, with what they ask of their operands."""

import itertools

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def _sequences(query, key, query_bounds, key_bounds, longest):
    if {query_bounds.dtype, key_bounds.dtype} != {torch.int32} or query.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("flash attention wants 16-bit tensors and 32-bit bounds")
    runs = [[slice(*ends) for ends in itertools.pairwise(bounds.tolist())] for bounds in (query_bounds, key_bounds)]
    if any(run.stop - run.start > most for side, most in zip(runs, longest, strict=True) for run in side):
        raise RuntimeError("a sequence is longer than the kernel was told")
    return zip(*runs, strict=True)


def _scores(query, key, is_causal, scale=None, window_size_left=None, window_size_right=None, **_):
    """[heads, queries, keys] for one sequence. Its last query lines up with its last key."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * (scale or query.shape[-1] ** -0.5)
    back = (torch.arange(len(query)) + len(key) - len(query))[:, None] - torch.arange(len(key))
    hidden = (back < 0) & is_causal
    for size, distance in ((window_size_left, back), (window_size_right, -back)):
        if size is not None and size >= 0:
            hidden |= distance > size
    return scores.masked_fill(hidden.to(query.device), -torch.inf)


def _flash_forward(query, key, value, query_bounds, key_bounds, *rest, **options):
    """Tokens beyond the last bound get NaN, since the real kernel leaves them unwritten."""
    out = torch.full_like(query, torch.nan)
    logsumexp = torch.full((query.shape[1], len(query)), torch.nan, device=query.device)
    for rows, keys in _sequences(query, key, query_bounds, key_bounds, rest[:2]):
        scores = _scores(query[rows], key[keys], rest[3], **options)
        values = value[keys].float().repeat_interleave(query.shape[1] // key.shape[1], 1)
        out[rows], logsumexp[:, rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)
    seeds = (torch.zeros(shape, dtype=torch.int64, device=query.device).view(torch.uint64) for shape in ([2], []))
    return out, logsumexp, *seeds, query.new_empty(0)


def _flash_backward(grad, query, key, value, out, logsumexp, query_bounds, key_bounds, *rest, **options):
    if not logsumexp.is_contiguous() or logsumexp.shape != (query.shape[1], len(query)):
        raise RuntimeError("logsumexp is read as contiguous [heads, tokens]")
    grads, group = [torch.full_like(x, torch.nan) for x in (query, key, value)], query.shape[1] // key.shape[1]
    for rows, keys in _sequences(query, key, query_bounds, key_bounds, rest[:2]):
        weights = (_scores(query[rows], key[keys], rest[3], **options) - logsumexp[:, rows, None]).exp()
        own, shared = grad[rows].float(), [x[keys].float().repeat_interleave(group, 1) for x in (key, value)]
        of_scores = weights * (torch.einsum("qhd,khd->hqk", own, shared[1]) - (own * out[rows]).sum(-1).T[..., None])
        of_scores = of_scores * (options.get("scale") or query.shape[-1] ** -0.5)
        grads[0][rows] = torch.einsum("hqk,khd->qhd", of_scores, shared[0])
        for total, pair in ((grads[1], (of_scores, query[rows].float())), (grads[2], (weights, own))):
            total[keys] = torch.einsum("hqk,qhd->khd", *pair).unflatten(1, (-1, group)).sum(2)
    return tuple(grads)


def _grid_sampler(input, grid, mode, padding, align_corners):
    """Torch's choice. cuDNN's operator has no traced form, so only eager code gets past it."""
    if (
        torch.backends.cudnn.enabled
        and (mode, padding, align_corners) == (0, 0, True)
        and type(input) is not torch.Tensor
    ):
        return aten.cudnn_grid_sampler(input, grid)
    return aten.grid_sampler_2d(input, grid, mode, padding, align_corners)


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    if not a.is_contiguous() or not b.T.is_contiguous() or a.shape[1] % 16 or b.shape[1] % 16:
        raise RuntimeError("the float8 product wants rows by columns, and sizes in multiples of 16")
    return ((a.float() @ b.float()) * scale_a * scale_b).to(out_dtype)


_library.impl("_flash_attention_forward", _flash_forward, "CUDA")
_library.impl("_flash_attention_backward", _flash_backward, "CUDA")
_library.impl("grid_sampler", _grid_sampler, "AutogradCUDA")
_library.impl("_scaled_mm", _scaled_mm, "CUDA")

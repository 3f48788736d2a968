"""Causal attention for some of the queries, as a rank needs it when the sequence is split among ranks.

The operators `attend_rows` and `attend_rows_backward` call whichever fused kernel the step uses. Such a kernel counts
its causal mask from the first query. So a run of later queries takes two calls: one without a mask, for the keys that
all of them see, and a causal one for the keys at their own positions. The two results are then combined by their
logsumexps, which are called `sums` here.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.ir.execute import ATTENTION_KERNELS, kernel

_KERNELS = {schema_of(op).name: op for op in ATTENTION_KERNELS}
_EFFICIENT_ROWS = 32  # The memory-efficient kernel pads its logsumexp to a multiple of this.
SEEDS = "philox_seed", "philox_offset", "rng_state", "unused"  # Backward kernels want them, even with no dropout.


def call_attention_kernel(op: OpOverload, given: dict[str, Any], prepared: bool = False) -> Any:
    """Call an attention kernel with those arguments in `given` that it has a parameter for.

    `max_q` and `max_k` are taken from the query and the key. With `prepared`, the operands may have any strides.
    """
    given = given | {"max_q": given["query"].shape[2], "max_k": given["key"].shape[2]}
    parameters = schema_of(op).parameters
    args = [given.get(p.name, p.default) for p in parameters if not p.keyword_only]
    kwargs = {p.name: given[p.name] for p in parameters if p.keyword_only and p.name in given}
    run = kernel(op) if prepared else op
    return run(*args, **kwargs)


def to_plain_logsumexp(logsumexp: Tensor, rows: int) -> Tensor:
    """Turn any kernel's logsumexp into [batch, heads, rows], without padding."""
    return logsumexp.flatten(2)[..., :rows]


def to_kernel_logsumexp(op: OpOverload, sums: Tensor, ndim: int) -> Tensor:
    """Reverse `to_plain_logsumexp`, for the kernel `op`, whose logsumexp has `ndim` dimensions."""
    if "efficient" in schema_of(op).name:
        return torch.constant_pad_nd(sums, (0, -sums.shape[2] % _EFFICIENT_ROWS), torch.inf)
    return sums if ndim == 3 else sums[..., None]


def _calls(seen: Tensor) -> Iterator[tuple[slice, list[tuple[slice, bool]]]]:
    """Yield each run of consecutive queries with its kernel calls. A call is its keys, and whether it is causal."""
    starts = torch.nonzero((seen.diff() != 1) | (seen[:-1] == 0)).flatten() + 1
    bounds = [0, *starts.tolist(), len(seen)] if len(seen) else []
    for (start, stop), count in zip(itertools.pairwise(bounds), seen[bounds[:-1]].tolist(), strict=True):
        if not count:  # Padding.
            continue
        first = count - 1  # The position of the run's first query.
        calls = [(slice(first, first + stop - start), True)]
        if first > 0:
            calls.append((slice(0, first), False))
        yield slice(start, stop), calls


def _attend_rows(
    name: str, query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the attention's result and logsumexp, by the kernel called `name`.

    `seen` is on the CPU, and says how many of the first keys each query sees. That is zero for padding.
    """
    out, sums = (blank.zero_() for blank in _empty_results(name, query, key, value))
    options = {"dropout_p": 0.0, "compute_log_sumexp": True, "attn_bias": None, "scale": scale}
    for rows, calls in _calls(seen):
        parts = []
        for keys, is_causal in calls:
            given: dict[str, Any] = {
                "query": query[:, :, rows],
                "key": key[:, :, keys],
                "value": value[:, :, keys],
                "is_causal": is_causal,
            }
            if given["key"].shape[2] == 1:
                part, logsumexp = _attend_one_key(given["query"], given["key"], given["value"], scale)
            else:
                part, logsumexp, *_ = call_attention_kernel(_KERNELS[name], given | options, prepared=True)
            parts.append((part, to_plain_logsumexp(logsumexp, part.shape[2])))
        part, total = parts[0]
        for other, other_sums in parts[1:]:
            part = torch.lerp(part.to(total.dtype), other.to(total.dtype), torch.sigmoid(other_sums - total)[..., None])
            total = torch.logaddexp(total, other_sums)
        out[:, :, rows], sums[:, :, rows] = part, total
    return out, sums


def _attend_rows_backward(
    name: str, tensors: list[Tensor], seeds: list[Tensor], seen: Tensor, ndim: int, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, the key and the value."""
    op = _KERNELS[name]
    grad, query, key, value, out, sums = tensors
    query_grad, key_grad, value_grad = (blank.zero_() for blank in _empty_gradients(name, tensors))
    options = dict(zip((p.name for p in schema_of(op).parameters if p.name in SEEDS), seeds, strict=True))
    options |= {"dropout_p": 0.0, "grad_input_mask": [True, True, True, False], "scale": scale}  # type: ignore[dict-item]
    for rows, calls in _calls(seen):
        given = dict.fromkeys(("grad_out", "grad_out_"), grad[:, :, rows])  # The kernels differ in this name.
        given["query"] = query[:, :, rows]
        given["out"] = out[:, :, rows]
        given["logsumexp"] = to_kernel_logsumexp(op, sums[:, :, rows], ndim)
        for keys, is_causal in calls:
            call: dict[str, Any] = {"key": key[:, :, keys], "value": value[:, :, keys], "is_causal": is_causal}
            if call["key"].shape[2] == 1:
                terms = _one_key_backward(
                    given["grad_out"], given["query"], call, given["out"], sums[:, :, rows], scale
                )
            else:
                terms = call_attention_kernel(op, given | call | options, prepared=True)
            totals = query_grad[:, :, rows], key_grad[:, :, keys], value_grad[:, :, keys]
            for total, term in zip(totals, terms, strict=False):
                total += term
    return query_grad, key_grad, value_grad


def _attend_one_key(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Compute the result and the logsumexp for a single key, which cuDNN's kernel refuses."""
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query.to(wide) * key).sum(-1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    return value.expand(*query.shape[:3], -1), scores


def _one_key_backward(
    grad: Tensor, query: Tensor, call: dict[str, Any], out: Tensor, sums: Tensor, scale: float | None
) -> tuple[Tensor, ...]:
    """Compute a single key's terms of the three gradients. `out` and `sums` are those over all keys."""
    values, scores = _attend_one_key(query, call["key"], call["value"], scale)
    weights = (scores - sums).exp()[..., None]
    grad = grad.to(scores.dtype)
    heads = call["key"].shape[1]
    scores_grad = weights * (grad * (values.to(grad.dtype) - out)).sum(-1, keepdim=True)
    scores_grad = scores_grad * (query.shape[-1] ** -0.5 if scale is None else scale)
    shared = (x.sum(2, keepdim=True).unflatten(1, (heads, -1)).sum(2) for x in (scores_grad * query, weights * grad))
    return scores_grad * call["key"].repeat_interleave(query.shape[1] // heads, 1), *shared


def _empty_results(name: str, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*query.shape[:3], value.shape[3]), query.new_empty(query.shape[:3], dtype=wide)


def _empty_gradients(name: str, tensors: list[Tensor], *_: object) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors[1:4])


_library = torch.library.Library("shardwise", "FRAGMENT")
for _schema, _kernel, _fake in (
    (
        "attend_rows(str name, Tensor query, Tensor key, Tensor value, Tensor seen, float? scale) -> (Tensor, Tensor)",
        _attend_rows,
        _empty_results,
    ),
    (
        "attend_rows_backward(str name, Tensor[] tensors, Tensor[] seeds, Tensor seen, int ndim, float? scale) "
        "-> (Tensor, Tensor, Tensor)",
        _attend_rows_backward,
        _empty_gradients,
    ),
):
    _name = _library.define(_schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{_name}", _fake, lib=_library)

attend_rows = torch.ops.shardwise.attend_rows.default
attend_rows_backward = torch.ops.shardwise.attend_rows_backward.default

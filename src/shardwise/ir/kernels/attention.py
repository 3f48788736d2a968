"""Attention for some of the queries, by whichever fused kernel the step uses.

Causal kernels count their mask from the first query. So a run of later queries takes two calls, one for the keys that
all of them see and a causal one for their own, and the two results are weighed by their softmax's sums.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.ir.execute import ATTENTION_KERNELS, kernel

_KERNELS = {schema_of(op).name: op for op in ATTENTION_KERNELS}
_EFFICIENT_ROWS = 32  # That kernel pads its sums to a multiple of this.
SEEDS = "philox_seed", "philox_offset", "rng_state", "unused"  # Backward kernels want them, even with no dropout.


def called(op: OpOverload, given: dict[str, Any], prepared: bool = False) -> Any:
    """With those of the arguments that it has a name for, and the lengths that the query and the key have now."""
    given = given | {"max_q": given["query"].shape[2], "max_k": given["key"].shape[2]}
    parameters = schema_of(op).parameters
    args = [given.get(p.name, p.default) for p in parameters if not p.keyword_only]
    return (kernel(op) if prepared else op)(
        *args, **{p.name: given[p.name] for p in parameters if p.keyword_only and p.name in given}
    )


def plain_sums(logsumexp: Tensor, rows: int) -> Tensor:
    return logsumexp.flatten(2)[..., :rows]


def kernels_sums(op: OpOverload, sums: Tensor, ndim: int) -> Tensor:
    """From `plain_sums` to the form that the kernel has."""
    if "efficient" in schema_of(op).name:
        return torch.constant_pad_nd(sums, (0, -sums.shape[2] % _EFFICIENT_ROWS), torch.inf)
    return sums if ndim == 3 else sums[..., None]


def _calls(seen: Tensor) -> Iterator[tuple[slice, list[tuple[slice, bool]]]]:
    """Each run of consecutive queries, with its keys for each call and whether that is causal."""
    starts = torch.nonzero((seen.diff() != 1) | (seen[:-1] == 0)).flatten() + 1
    bounds = [0, *starts.tolist(), len(seen)] if len(seen) else []
    for (start, stop), count in zip(itertools.pairwise(bounds), seen[bounds[:-1]].tolist(), strict=True):
        if count:
            own, earlier = slice(count - 1, count - 1 + stop - start), slice(0, count - 1)
            yield slice(start, stop), [(own, True), *[(earlier, False)] * (count > 1)]


def _attend_rows(
    name: str, query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """`seen` is on the CPU, and says how many keys each query sees: none, for padding."""
    out, sums = (blank.zero_() for blank in _blank_rows(name, query, key, value))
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
                part, logsumexp, *_ = called(_KERNELS[name], given | options, prepared=True)
            parts.append((part, plain_sums(logsumexp, part.shape[2])))
        part, total = parts[0]
        for other, its in parts[1:]:
            part = torch.lerp(part.to(total.dtype), other.to(total.dtype), torch.sigmoid(its - total)[..., None])
            total = torch.logaddexp(total, its)
        out[:, :, rows], sums[:, :, rows] = part, total
    return out, sums


def _attend_rows_backward(
    name: str, tensors: list[Tensor], seeds: list[Tensor], seen: Tensor, ndim: int, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    op, (grad, query, key, value, out, sums) = _KERNELS[name], tensors
    of_query, of_key, of_value = (blank.zero_() for blank in _blank_gradients(name, tensors))
    options = dict(zip((p.name for p in schema_of(op).parameters if p.name in SEEDS), seeds, strict=True))
    options |= {"dropout_p": 0.0, "grad_input_mask": [True, True, True, False], "scale": scale}  # type: ignore[dict-item]
    for rows, calls in _calls(seen):
        given = dict.fromkeys(("grad_out", "grad_out_"), grad[:, :, rows]) | {
            "query": query[:, :, rows],
            "out": out[:, :, rows],
        }
        given["logsumexp"] = kernels_sums(op, sums[:, :, rows], ndim)
        for keys, is_causal in calls:
            own: dict[str, Any] = {"key": key[:, :, keys], "value": value[:, :, keys], "is_causal": is_causal}
            if own["key"].shape[2] == 1:
                terms = _one_key_backward(given["grad_out"], given["query"], own, given["out"], sums[:, :, rows], scale)
            else:
                terms = called(op, given | own | options, prepared=True)
            for total, term in zip(
                (of_query[:, :, rows], of_key[:, :, keys], of_value[:, :, keys]), terms, strict=False
            ):
                total += term
    return of_query, of_key, of_value


def _attend_one_key(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """cuDNN's kernel refuses this case."""
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query.to(wide) * key).sum(-1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    return value.expand(*query.shape[:3], -1), scores


def _one_key_backward(
    grad: Tensor, query: Tensor, own: dict[str, Any], out: Tensor, sums: Tensor, scale: float | None
) -> tuple[Tensor, ...]:
    """That key's terms of the gradients. `out` and `sums` are those over all keys."""
    values, scores = _attend_one_key(query, own["key"], own["value"], scale)
    weights, grad, heads = (scores - sums).exp()[..., None], grad.to(scores.dtype), own["key"].shape[1]
    of_scores = weights * (grad * (values.to(grad.dtype) - out)).sum(-1, keepdim=True)
    of_scores = of_scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    shared = (x.sum(2, keepdim=True).unflatten(1, (heads, -1)).sum(2) for x in (of_scores * query, weights * grad))
    return of_scores * own["key"].repeat_interleave(query.shape[1] // heads, 1), *shared


def _blank_rows(name: str, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*query.shape[:3], value.shape[3]), query.new_empty(query.shape[:3], dtype=wide)


def _blank_gradients(name: str, tensors: list[Tensor], *_: object) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors[1:4])


_library = torch.library.Library("shardwise", "FRAGMENT")
for _schema, _kernel, _fake in (
    (
        "attend_rows(str name, Tensor query, Tensor key, Tensor value, Tensor seen, float? scale) -> (Tensor, Tensor)",
        _attend_rows,
        _blank_rows,
    ),
    (
        "attend_rows_backward(str name, Tensor[] tensors, Tensor[] seeds, Tensor seen, int ndim, float? scale) "
        "-> (Tensor, Tensor, Tensor)",
        _attend_rows_backward,
        _blank_gradients,
    ),
):
    _name = _library.define(_schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{_name}", _fake, lib=_library)

attend_rows = torch.ops.shardwise.attend_rows.default
attend_rows_backward = torch.ops.shardwise.attend_rows_backward.default

"""Fused attention kernels, forward and backward, on any device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.symbols import traced
from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.rule import WHOLE, Rule, equation, named_arguments, node_rule
from shardwise.compiler.rules.shard import Shard
from shardwise.ir import ops
from shardwise.ir.execute import ATTENTION_KERNELS
from shardwise.ir.graph import Node, TensorType, Value
from shardwise.ir.kernels.attention import SEEDS, attend_rows, attend_rows_backward, called, kernels_sums, plain_sums
from shardwise.ir.kernels.flex import flex_attention, flex_attention_backward
from shardwise.ir.kernels.varlen import varlen_attention, varlen_attention_backward
from shardwise.ir.layout.layout import Layout, Split

QUERY_ROWS = "q"
_BY_QUERY = ("query", "out", "grad_out", "grad_out_", "logsumexp", "attn_mask", "attn_bias")


@node_rule(*ATTENTION_KERNELS)
def _attention(node: Node) -> Rule | None:
    given = named_arguments(node)
    query, key, is_causal = given["query"], given["key"], given.get("is_causal")
    mask = next((given[name] for name in ("attn_mask", "attn_bias") if given.get(name) is not None), None)
    if given.get("dropout_p"):  # The backward of a rank's own attention. Its mask depends on the shapes.
        return _whole(node, _flops(query, key, True, is_causal))
    if query.shape[0] != key.shape[0] or (mask is not None and mask.ndim not in (2, 4)):
        return None
    is_odd = given.get("return_debug_mask") or (is_causal and (mask is not None or query.shape[2] != key.shape[2]))
    rows, is_backward = WHOLE if is_odd else QUERY_ROWS, "out" in given
    sums = given["logsumexp"] if is_backward else node.results[1]
    # One GPU kernel pads them. Then each rank gives its own among zeros, and they add up to the whole.
    are_sums_padded = sums is not None and sums.shape[2] != query.shape[2]

    def term(value: Value, by_query: bool) -> str:
        if value.ndim < 3 or value.numel() == 0:
            return rows + WHOLE if value is mask else "*"
        by_query &= not (value is sums and are_sums_padded)
        # Query heads are (key heads, group), so that grouped queries stay with their keys.
        return f"b(h{WHOLE}){rows if by_query else WHOLE}" + WHOLE * (value.ndim - 3)

    operands = [term(value, name in _BY_QUERY) for name, value in given.items() if isinstance(value, Value)]
    results = [term(v, not is_backward or i not in (1, 2)) for i, v in enumerate(node.results) if v is not None]
    flops = _flops(query, key, is_backward, is_causal)
    is_plain = is_odd or (query.device.type == "cpu" and not is_causal)
    local = None if is_plain else partial(_some_rows, node.op, tuple(node.result_types), are_sums_padded)
    return Rule(equation(operands, results), sizes={"h": key.shape[1]}, flops=flops, fill=None, local=local)


@node_rule(attend_rows, attend_rows_backward)
def _attention_by_rows(node: Node) -> Rule:
    """On average, which is what each rank has when they are balanced."""
    is_backward = node.op is attend_rows_backward
    query, key = node.operands[is_backward:][:2]
    terms = (
        [f"b(h{WHOLE})" + WHOLE * (v.ndim - 2) if v.ndim > 2 else "*" for v in side]
        for side in (node.operands, node.values)
    )
    return Rule(equation(*terms), sizes={"h": key.shape[1]}, flops=_flops(query, key, is_backward, True), fill=None)


@node_rule(ops.drawing)
def _attention_with_dropout(node: Node) -> Rule:
    _, query, key, *_ = node.operands
    return _whole(node, _flops(query, key, False, None))


@node_rule(varlen_attention, varlen_attention_backward)
def _varlen_attention(node: Node) -> Rule:
    """Where the sequences lie is data, so only heads are split, and rows if a mask marks each by itself."""
    given = named_arguments(node)
    query, key, rows = given["query"], given["key"], "b" if given["kind"] == "mask" else WHOLE
    tensors = node.operands[: -len(given["marks"])]
    operands, results = ([f"{rows}_(h_)" + WHOLE * (x.ndim - 3) for x in side] for side in (tensors, node.values))
    operands += [rows + WHOLE * (mark.ndim - 1) for mark in given["marks"]]
    # As for one sequence in each row, which is the most that it can be.
    flops = 4 * query.numel() * key.shape[1] * (2.5 if "out" in given else 1) / (2 if given["is_causal"] else 1)
    return Rule(equation(operands, results), sizes={"h": key.shape[2]}, flops=flops)


@node_rule(flex_attention, flex_attention_backward)
def _flex_attention(node: Node) -> Rule:
    """The gradient of a captured tensor, such as a learnt bias, is a sum over the rows and the heads."""
    given = named_arguments(node)
    query, key, is_backward = given["query"], given["key"], node.op is flex_attention_backward

    def by_head(values: list[Value]) -> list[str]:
        return ["b(h_)" + WHOLE * (value.ndim - 2) for value in values]

    operands = [*by_head([*given.get("grads", ()), query, key, given["value"]]), "b", "(h_)"]
    operands += [*by_head(given["blocks"]), *(WHOLE * value.ndim for value in given["captured"])]
    results = by_head(node.values[:3]) + [WHOLE * value.ndim for value in node.values[3:]]
    flops = _flops(query, key, is_backward, None) + (_flops(query, key, False, None) if is_backward else 0)
    return Rule(equation(operands, results), sizes={"h": key.shape[1]}, flops=flops)


def _whole(node: Node, flops: float) -> Rule:
    terms = ([WHOLE * value.ndim for value in side] for side in (node.operands, node.values))
    return Rule(equation(*terms), flops=flops)


def _flops(query: Value, key: Value, is_backward: bool, is_causal: bool | None) -> float:
    """Causal kernels skip the blocks that are masked."""
    return 4 * query.numel() * key.shape[2] * (2.5 if is_backward else 1) / (2 if is_causal else 1)


def causal_splits(node: Node, factors: Factors, strategy: Layout) -> list[Split]:
    """Those of a causal attention's queries. It then reads their positions, which should be on the CPU."""
    if node.op not in ATTENTION_KERNELS or not named_arguments(node).get("is_causal"):
        return []
    return [split for split in strategy.splits if split.dim == factors.letters.get(QUERY_ROWS)]


def _some_rows(
    op: OpOverload, types: tuple[TensorType | None, ...], are_sums_padded: bool, shard: Shard, *args: Any, **kwargs: Any
) -> Any:
    if not shard.is_split(QUERY_ROWS):
        return op(*args, **kwargs)
    name, given = schema_of(op).name, dict(zip((p.name for p in schema_of(op).parameters), args, strict=False)) | kwargs
    query, key, value, scale = given["query"], given["key"], given["value"], given.get("scale")
    seen = torch.where(shard.is_real(QUERY_ROWS), shard.positions(QUERY_ROWS) + 1, 0)
    if "out" in given:
        sums, ndim = given["logsumexp"].flatten(2), given["logsumexp"].ndim
        if are_sums_padded:
            sums = torch.constant_pad_nd(sums, (1, 0)).index_select(2, seen.to(sums.device))
        if not given.get("is_causal"):
            return called(op, given | {"logsumexp": kernels_sums(op, sums, ndim)})
        tensors = [args[0], query, key, value, given["out"], sums]
        seeds = [seed for name, seed in given.items() if name in SEEDS]
        return *attend_rows_backward(name, tensors, seeds, seen, ndim, scale), *[None] * (len(types) - 3)
    if given.get("is_causal"):
        out, sums = attend_rows(name, query, key, value, seen, scale)
        others = [type and torch.zeros(traced(type.shape), dtype=type.dtype, device=type.device) for type in types[2:]]
    else:
        out, sums, *others = op(*args, **kwargs)
    return out, types[1] and _as_declared(sums, types[1], seen, are_sums_padded, shard.whole_size(QUERY_ROWS)), *others


def _as_declared(sums: Tensor, declared: TensorType, seen: Tensor, are_padded: bool, length: int) -> Tensor:
    sums, width = plain_sums(sums, seen.shape[0]), traced(declared.shape[2])
    if not are_padded:
        return sums if len(declared.shape) == 3 else sums[..., None]
    if declared.shape[2] == 0:
        return sums[..., :0]
    blank = torch.where(torch.arange(width + 1, device=sums.device) > length, torch.inf, 0.0).to(sums.dtype)
    return blank.expand(*sums.shape[:2], -1).index_add(2, seen.to(sums.device), sums)[..., 1:]

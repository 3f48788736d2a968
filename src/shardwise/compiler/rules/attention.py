"""Rules for fused attention kernels, forward and backward, on any device.

Attention can be split by sample (`b`), by head (`h`), and for most kernels by query position (`q`). The heads of the
queries are written `(h_)`, with `h` the key heads, so that grouped queries stay with their keys. The keys' positions
are never split.

Here `sums` is the log-sum-exp of each query's scores, which forward saves for backward.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.symbols import traced
from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.rule import WHOLE, Rule, equation, equation_for, named_arguments, node_rule, whole_rule
from shardwise.compiler.rules.shard import Shard
from shardwise.ir import ops
from shardwise.ir.execute import ATTENTION_KERNELS
from shardwise.ir.graph import Node, TensorType, Value
from shardwise.ir.kernels.attention import (
    SEEDS,
    attend_rows,
    attend_rows_backward,
    call_attention_kernel,
    to_kernel_logsumexp,
    to_plain_logsumexp,
)
from shardwise.ir.kernels.flex import flex_attention, flex_attention_backward
from shardwise.ir.kernels.varlen import varlen_attention, varlen_attention_backward
from shardwise.ir.layout.layout import Layout, Split

QUERY_ROWS = "q"
# The kernels' arguments that have an entry for each query position.
_BY_QUERY = ("query", "out", "grad_out", "grad_out_", "logsumexp", "attn_mask", "attn_bias")


@node_rule(*ATTENTION_KERNELS)
def _attention(node: Node) -> Rule | None:
    """The rule of torch's own kernels, which come from `scaled_dot_product_attention`."""
    given = named_arguments(node)
    query, key = given["query"], given["key"]
    is_causal = given.get("is_causal")
    is_backward = "out" in given
    mask = next((given[name] for name in ("attn_mask", "attn_bias") if given.get(name) is not None), None)
    # This is the backward of attention that a rank ran on its own. The dropout mask depends on the shapes.
    if given.get("dropout_p"):
        return whole_rule(node, _flops(query, key, True, is_causal))
    if query.shape[0] != key.shape[0] or (mask is not None and mask.ndim not in (2, 4)):
        return None
    is_irregular_causal = is_causal and (mask is not None or query.shape[2] != key.shape[2])
    keeps_queries_whole = given.get("return_debug_mask") or is_irregular_causal
    rows = WHOLE if keeps_queries_whole else QUERY_ROWS
    sums = given["logsumexp"] if is_backward else node.results[1]
    # One GPU kernel pads the sums. Then each rank gives its own among zeros, and they add up to the whole.
    are_sums_padded = sums is not None and sums.shape[2] != query.shape[2]

    def term(value: Value, by_query: bool) -> str:
        if value.ndim < 3 or value.numel() == 0:
            return rows + WHOLE if value is mask else "*"
        if value is sums and are_sums_padded:
            by_query = False
        return f"b(h{WHOLE}){rows if by_query else WHOLE}" + WHOLE * (value.ndim - 3)

    operands = [term(value, name in _BY_QUERY) for name, value in given.items() if isinstance(value, Value)]
    by_key = (1, 2) if is_backward else ()  # The results that are the gradients of the keys and the values.
    results = [term(value, index not in by_key) for index, value in enumerate(node.results) if value is not None]
    flops = _flops(query, key, is_backward, is_causal)
    runs_as_is = keeps_queries_whole or (query.device.type == "cpu" and not is_causal)
    local = None if runs_as_is else partial(_attend_local_queries, node.op, tuple(node.result_types), are_sums_padded)
    return Rule(equation(operands, results), sizes={"h": key.shape[1]}, flops=flops, fill=None, local=local)


@node_rule(attend_rows, attend_rows_backward)
def _attention_by_rows(node: Node) -> Rule:
    """The rule of causal attention on some of the queries, for loops and costs in a lowered graph.

    Its arithmetic is the average over the ranks, which is what each has once their queries are balanced.
    """
    is_backward = node.op is attend_rows_backward
    query, key = node.operands[1:3] if is_backward else node.operands[:2]
    terms = equation_for(node, lambda value: f"b(h{WHOLE})" + WHOLE * (value.ndim - 2) if value.ndim > 2 else "*")
    return Rule(terms, sizes={"h": key.shape[1]}, flops=_flops(query, key, is_backward, True), fill=None)


@node_rule(ops.drawing)
def _attention_with_dropout(node: Node) -> Rule:
    """It runs whole, since the kernel's dropout mask depends on the shapes."""
    _, query, key, *_ = node.operands
    return whole_rule(node, _flops(query, key, False, None))


@node_rule(varlen_attention, varlen_attention_backward)
def _varlen_attention(node: Node) -> Rule:
    """Where the sequences lie depends on data, so only heads split. Rows do too, if a mask describes each by itself."""
    given = named_arguments(node)
    query, key = given["query"], given["key"]
    rows = "b" if given["kind"] == "mask" else WHOLE

    def by_head(values: list[Value]) -> list[str]:
        return [f"{rows}_(h_)" + WHOLE * (value.ndim - 3) for value in values]

    operands = by_head(node.operands[: -len(given["marks"])])
    operands += [rows + WHOLE * (mark.ndim - 1) for mark in given["marks"]]
    results = by_head(node.values)
    # Count the arithmetic as if each row were one sequence, which is the most that it can be.
    flops = 4 * query.numel() * key.shape[1] * (2.5 if "out" in given else 1) / (2 if given["is_causal"] else 1)
    return Rule(equation(operands, results), sizes={"h": key.shape[2]}, flops=flops)


@node_rule(flex_attention, flex_attention_backward)
def _flex_attention(node: Node) -> Rule:
    """Split by sample and head. The gradient of a captured tensor, such as a learnt bias, is a sum over both."""
    given = named_arguments(node)
    query, key = given["query"], given["key"]
    is_backward = node.op is flex_attention_backward

    def by_head(values: list[Value]) -> list[str]:
        return ["b(h_)" + WHOLE * (value.ndim - 2) for value in values]

    operands = [*by_head([*given.get("grads", ()), query, key, given["value"]]), "b", "(h_)"]
    operands += [*by_head(given["blocks"]), *(WHOLE * value.ndim for value in given["captured"])]
    results = by_head(node.values[:3]) + [WHOLE * value.ndim for value in node.values[3:]]
    flops = _flops(query, key, is_backward, None)
    if is_backward:  # It is given no result of forward, so it computes that again.
        flops += _flops(query, key, False, None)
    return Rule(equation(operands, results), sizes={"h": key.shape[1]}, flops=flops)


def _flops(query: Value, key: Value, is_backward: bool, is_causal: bool | None) -> float:
    """Count a kernel's arithmetic. A causal one skips the masked blocks, which are about half."""
    return 4 * query.numel() * key.shape[2] * (2.5 if is_backward else 1) / (2 if is_causal else 1)


def causal_splits(node: Node, factors: Factors, strategy: Layout) -> list[Split]:
    """If the node is causal attention, return the strategy's splits of its queries.

    Such a node reads its queries' positions as it runs, so those should be on the CPU.
    """
    if node.op not in ATTENTION_KERNELS or not named_arguments(node).get("is_causal"):
        return []
    return [split for split in strategy.splits if split.dim == factors.letters.get(QUERY_ROWS)]


def _attend_local_queries(
    op: OpOverload, types: tuple[TensorType | None, ...], are_sums_padded: bool, shard: Shard, *args: Any, **kwargs: Any
) -> Any:
    """Run an attention kernel, forward or backward, on this rank's queries. `types` are those of the whole results."""
    if not shard.is_split(QUERY_ROWS):
        return op(*args, **kwargs)
    schema = schema_of(op)
    given = dict(zip((parameter.name for parameter in schema.parameters), args, strict=False)) | kwargs
    query, key, value, scale = given["query"], given["key"], given["value"], given.get("scale")
    # Each query's position plus one, which is how many keys it sees under a causal mask. Padding has 0.
    visible = torch.where(shard.is_real(QUERY_ROWS), shard.positions(QUERY_ROWS) + 1, 0)

    if "out" in given:  # This is the backward.
        ndim = given["logsumexp"].ndim
        sums = given["logsumexp"].flatten(2)
        if are_sums_padded:
            sums = torch.constant_pad_nd(sums, (1, 0)).index_select(2, visible.to(sums.device))
        if not given.get("is_causal"):
            return call_attention_kernel(op, given | {"logsumexp": to_kernel_logsumexp(op, sums, ndim)})
        tensors = [args[0], query, key, value, given["out"], sums]
        seeds = [seed for name, seed in given.items() if name in SEEDS]
        grads = attend_rows_backward(schema.name, tensors, seeds, visible, ndim, scale)
        return *grads, *[None] * (len(types) - 3)

    if given.get("is_causal"):
        out, sums = attend_rows(schema.name, query, key, value, visible, scale)
        others = [None if type is None else _zeros(type) for type in types[2:]]
    else:
        out, sums, *others = op(*args, **kwargs)
    if types[1] is None:
        return out, None, *others
    return out, _sums_as_declared(sums, types[1], visible, are_sums_padded, shard.whole_size(QUERY_ROWS)), *others


def _zeros(type: TensorType) -> Tensor:
    return torch.zeros(traced(type.shape), dtype=type.dtype, device=type.device)


def _sums_as_declared(sums: Tensor, declared: TensorType, visible: Tensor, are_padded: bool, length: int) -> Tensor:
    """Give this rank's sums the form that the kernel declares for its result. `length` is the number of all queries.

    If that form is padded, the rank's sums go at their own positions among zeros, and the padding is infinite.
    """
    sums = to_plain_logsumexp(sums, visible.shape[0])
    width = traced(declared.shape[2])
    if not are_padded:
        return sums if len(declared.shape) == 3 else sums[..., None]
    if declared.shape[2] == 0:
        return sums[..., :0]
    blank = torch.where(torch.arange(width + 1, device=sums.device) > length, torch.inf, 0.0).to(sums.dtype)
    return blank.expand(*sums.shape[:2], -1).index_add(2, visible.to(sums.device), sums)[..., 1:]

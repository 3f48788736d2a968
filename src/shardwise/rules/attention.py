"""Fused attention kernels, forward and backward, on any device."""

from shardwise.graph.execute import ATTENTION_KERNELS
from shardwise.graph.ir import Node, Value
from shardwise.rules.rule import WHOLE, Rule, equation, named_arguments, node_rule

QUERY_ROWS = "q"  # Only the CPU's kernel splits by this, so a plan that is made there for GPUs must not.
_BY_QUERY = ("query", "out", "grad_out", "grad_out_", "logsumexp", "attn_mask", "attn_bias")


@node_rule(*ATTENTION_KERNELS)
def _attention(node: Node) -> Rule | None:
    given = named_arguments(node)
    query, key = given["query"], given["key"]
    mask = next((given[name] for name in ("attn_mask", "attn_bias") if given.get(name) is not None), None)
    if query.shape[0] != key.shape[0] or (mask is not None and mask.ndim not in (2, 4)):
        return None
    # A causal mask is counted from the first query, and GPU kernels bake in the length or pad to it.
    rows = QUERY_ROWS if query.device.type == "cpu" and not given.get("is_causal") else WHOLE

    def term(value: Value, by_query: bool) -> str:
        if value.ndim < 3 or value.numel() == 0:
            return rows + WHOLE if value is mask else "*"
        # Query heads are (key heads, group), so that grouped queries stay with their keys.
        return f"b(h{WHOLE}){rows if by_query else WHOLE}" + WHOLE * (value.ndim - 3)

    is_backward = "out" in given
    operands = [term(value, name in _BY_QUERY) for name, value in given.items() if isinstance(value, Value)]
    results = [term(v, not is_backward or i not in (1, 2)) for i, v in enumerate(node.results) if v is not None]
    flops = 4 * query.numel() * key.shape[2] * (2.5 if is_backward else 1)
    flops = flops / 2 if given.get("is_causal") else flops  # The kernels skip the blocks that are masked.
    return Rule(equation(operands, results), sizes={"h": key.shape[1]}, flops=flops, fill=None)

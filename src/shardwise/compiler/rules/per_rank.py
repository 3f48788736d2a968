"""The rule of `per_rank`, an operator that each rank runs on its own tensors, whatever the plan does around it.

Under the DDP wrapper, `stacking.py` stacks the ranks' tensors along a new first dimension, the factor `r`. An operator
that must see one rank's tensors at a time is wrapped in `per_rank`, whose only strategy splits `r` over all ranks.
"""

import re

from shardwise.compiler.rules.factors import Factors, call_key, rule_of
from shardwise.compiler.rules.rule import WHOLE, Rule, equation, rule
from shardwise.ir import ops
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.layout import Layout, even_split
from shardwise.ir.layout.mesh import Mesh, wide_axes


class PerRankCall:
    """The second argument of `per_rank`: the node that each rank runs, and which of its operands are stacked."""

    def __init__(self, node: Node, are_stacked: list[bool]) -> None:
        self.node = node
        self.are_stacked = tuple(are_stacked)
        self._key = call_key(node), self.are_stacked

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PerRankCall) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        # This text is part of the graph's fingerprint, so it leaves out the GPU's index, which differs between ranks.
        return re.sub(r"device\(type=('\w+'), index=\d+\)", r"\1", repr(self.node))


@rule(ops.per_rank)
def _stacked(operands: list[Value], call: PerRankCall) -> Rule:
    node = call.node
    terms = []
    for operand, is_stacked in zip(node.operands, call.are_stacked, strict=True):
        whole = WHOLE * operand.ndim
        terms.append(f"r{whole}" if is_stacked else whole)
    ranks = operands[call.are_stacked.index(True)].shape[0]
    inner_rule = rule_of(node)
    flops = ranks * inner_rule.flops if inner_rule else 0
    return Rule(equation(terms, ["r" + WHOLE * value.ndim for value in node.values]), flops=flops)


def per_rank_strategy(factors: Factors, mesh: Mesh) -> Layout:
    """Return the only strategy of a `per_rank` node, in which each rank has its own entry of the stack."""
    return Layout.of([even_split(factors.letters["r"], mesh.size, wide_axes(mesh), mesh)])


def lower_per_rank(builder: Builder, operands: list[Value], call: PerRankCall) -> list[Value]:
    """Lower a `per_rank` node. On one rank each stack holds one tensor, so unwrap, run the inner node, and wrap."""
    pairs = zip(operands, call.are_stacked, strict=True)
    own = iter([builder.reshape(value, value.shape[1:]) if is_stacked else value for value, is_stacked in pairs])
    results = builder.copy(call.node, *call.node.arguments(lambda _: next(own)))
    return [builder.reshape(result, (1, *result.shape)) for result in results if result is not None]

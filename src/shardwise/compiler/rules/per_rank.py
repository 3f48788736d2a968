"""An operator that each rank runs on its own tensors, whatever the plan does around it."""

import re
from typing import Any

from shardwise.compiler.rules.factors import Factors, call_key, rule_of
from shardwise.compiler.rules.rule import WHOLE, Rule, equation, rule
from shardwise.ir import ops
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.layout import Layout, even_split
from shardwise.ir.layout.mesh import Mesh, wide_axes


class OwnCall:
    """The second argument of `per_rank`: one rank's node, and which of its operands are stacked."""

    def __init__(self, node: Node, are_stacked: list[bool]) -> None:
        self.node, self.are_stacked = node, tuple(are_stacked)
        self._key = call_key(node), self.are_stacked

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OwnCall) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return re.sub(r"device\(type=('\w+'), index=\d+\)", r"\1", repr(self.node))  # Each rank has another GPU.


@rule(ops.per_rank)
def _stacked(operands: list[Value], call: OwnCall) -> Rule:
    node, own = call.node, rule_of(call.node)
    terms = ["r" * is_stacked + WHOLE * x.ndim for x, is_stacked in zip(node.operands, call.are_stacked, strict=True)]
    ranks = operands[call.are_stacked.index(True)].shape[0]
    flops = ranks * own.flops if own else 0
    return Rule(equation(terms, ["r" + WHOLE * value.ndim for value in node.values]), flops=flops)


def own_strategy(factors: Factors, mesh: Mesh) -> Layout:
    """The only one that such a node has."""
    return Layout.of([even_split(factors.letters["r"], mesh.size, wide_axes(mesh), mesh)])


def own_results(builder: Builder, operands: list[Value], call: OwnCall) -> list[Any]:
    """On one rank, where each stack holds one tensor."""
    pairs = zip(operands, call.are_stacked, strict=True)
    own = iter([builder.reshape(value, value.shape[1:]) if is_stacked else value for value, is_stacked in pairs])
    results = builder.copy(call.node, *call.node.arguments(lambda _: next(own)))
    return [builder.reshape(result, (1, *result.shape)) for result in results if result is not None]

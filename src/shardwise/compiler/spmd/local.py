"""One operator on the pieces that a strategy gives: a rank's, or those of one pass of a loop."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise.compiler.rules.attention import causal_splits
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.per_rank import own_results
from shardwise.compiler.rules.shard import padding_to_fill, run_local
from shardwise.errors import PlanError
from shardwise.ir import ops
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Node, TensorType, Value
from shardwise.ir.layout.conditions import equated
from shardwise.ir.layout.layout import Layout
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.sizes import map_sizes, seen
from shardwise.trees import leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
RankOn = Callable[[torch.device], Value]


def local_type(value: Value, layout: Layout) -> TensorType:
    return value.type.reshaped(layout.local_shape(value.shape))


def local_results(
    builder: Builder,
    node: Node,
    factors: Factors,
    strategy: Layout,
    mesh: Mesh,
    rank_on: RankOn,
    arguments: Arguments,
    zero_padded: tuple[bool, ...] = (),
) -> list[Value]:
    """One for each of the node's values."""
    if node.op is ops.per_rank:
        return own_results(builder, *arguments[0])
    types = dict(zip(node.values, map(local_type, node.values, factors.result_layouts(strategy)), strict=True))
    if factors.rule.local or padding_to_fill(factors, strategy, mesh):
        rank = rank_on(torch.device("cpu") if causal_splits(node, factors, strategy) else node.values[0].device)
        results = list(
            leaves(builder.inline(run_local, node.op, factors, strategy, mesh, rank, *arguments, zero_padded))
        )
    else:
        results = builder.add(node.op, *arguments, [types[v] if v else None for v in node.results])
    return conformed(builder, node, results, types)


def conformed(builder: Builder, node: Node, results: list[Any], types: dict[Value, TensorType]) -> list[Value]:
    shards = [shard for shard, value in zip(results, node.results, strict=True) if value is not None]
    return [_conformed(builder, node, shard, types[value]) for shard, value in zip(shards, node.values, strict=True)]


def _conformed(builder: Builder, node: Node, shard: Value, wanted: TensorType) -> Value:
    """The whole trace knew of its sizes what one operator's does not, such as which of two is the smaller."""
    if shard.type == wanted:
        return shard
    if map_sizes(shard.type, seen) != map_sizes(wanted, seen):
        raise PlanError(f"the rule for {node} gives {shard} on each rank, where it should give {wanted}")
    for sizes in zip(shard.shape, wanted.shape, strict=True):
        builder.graph.conditions += equated(*sizes, builder.source)
    return builder.reshape(shard, wanted.shape)

"""Adding the nodes that run one operator on shards: those of a rank, or the pieces of one iteration of a loop."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise.compiler.rules.attention import causal_splits
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.per_rank import lower_per_rank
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
RankOn = Callable[[torch.device], Value]  # Gives the graph's input that holds the rank on this device.


def local_type(value: Value, layout: Layout) -> TensorType:
    """The type of each rank's shard of `value`, with any padding."""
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
    """Add the node's work under `strategy`, and return the shard of each of its tensor results.

    `arguments` are the node's, with shards as operands. `zero_padded` says, for each operand, whether its padding is
    known to hold zeros.
    """
    if node.op is ops.per_rank:
        return lower_per_rank(builder, *arguments[0])
    types = dict(zip(node.values, map(local_type, node.values, factors.result_layouts(strategy)), strict=True))
    if factors.rule.local or padding_to_fill(factors, strategy, mesh):
        rank = rank_on(torch.device("cpu") if causal_splits(node, factors, strategy) else node.values[0].device)
        returned = builder.inline(run_local, node.op, factors, strategy, mesh, rank, *arguments, zero_padded)
        results = list(leaves(returned))
    else:
        results = builder.add(node.op, *arguments, [None if value is None else types[value] for value in node.results])
    return conform_results(builder, node, results, types)


def conform_results(builder: Builder, node: Node, results: list[Any], types: dict[Value, TensorType]) -> list[Value]:
    """Keep those of `results` that the node gives as tensors, and give each exactly the type that is wanted for it."""
    shards = [shard for shard, value in zip(results, node.results, strict=True) if value is not None]
    return [_conform(builder, node, shard, types[value]) for shard, value in zip(shards, node.values, strict=True)]


def _conform(builder: Builder, node: Node, shard: Value, wanted: TensorType) -> Value:
    """Reshape a shard whose symbolic sizes are written differently from those wanted, and assume that they are equal.

    The trace of the whole step knew things of its sizes that one operator's does not, such as which of two is smaller.
    """
    if shard.type == wanted:
        return shard
    if map_sizes(shard.type, seen) != map_sizes(wanted, seen):
        raise PlanError(f"the rule for {node} gives {shard} on each rank, where it should give {wanted}")
    for sizes in zip(shard.shape, wanted.shape, strict=True):
        builder.graph.conditions += equated(*sizes, builder.source)
    return builder.reshape(shard, wanted.shape)

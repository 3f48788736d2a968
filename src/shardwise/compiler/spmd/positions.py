"""Balancing causal attention among ranks that each hold a run of consecutive positions.

Later queries see more keys, so later ranks would have more work. For the length of the kernel, the first rank and the
last therefore swap the second half of their queries, the second and the last but one do likewise, and so on. All then
have the same work, and no layout changes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.symbols import traced
from shardwise.compiler.rules.attention import QUERY_ROWS, causal_splits
from shardwise.compiler.rules.factors import Factors, Term
from shardwise.compiler.rules.shard import Shard
from shardwise.compiler.spmd.local import Arguments, RankOn, conform_results, local_type
from shardwise.compiler.spmd.program import CollectiveOp
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.layout import Layout, Split
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.sizes import piece
from shardwise.trees import leaves, map_leaves

_POSITIONS = 2  # The dimension of a query or a result that holds the positions.


def balanced_attention(
    builder: Builder, node: Node, factors: Factors, strategy: Layout, mesh: Mesh, rank_on: RankOn, arguments: Arguments
) -> list[Value]:
    """Like `local_results`, for causal attention whose queries are split by position. For any other node, return []."""
    splits = causal_splits(node, factors, strategy)
    if len(splits) != 1 or splits[0].outer != 1 or splits[0].inner == 1:
        return []
    (split,) = splits
    half = piece(split.inner, 2)

    def swap(value: Value, term: Term, length: int) -> Value:
        """Exchange the second half of the positions with the mirror rank, and keep the first `length`."""
        if not any(split.dim in dim for dim in term):
            return value
        first, second = builder.inline(_halves, value, half, _POSITIONS)
        received = builder.emit(CollectiveOp("permute", split.axes), second.type, second)
        joined = builder.inline(_join_halves, first, received, length)
        return builder.reshape(joined, (*value.shape[:_POSITIONS], length, *value.shape[_POSITIONS + 1 :]))

    operand_terms = iter(factors.operands)
    arguments = map_leaves(arguments, Value, lambda operand: swap(operand, next(operand_terms), 2 * half))
    returned = builder.inline(_run_swapped, factors, strategy, mesh, split, rank_on(torch.device("cpu")), *arguments)
    result_terms = iter(factors.results)
    results = [
        None if value is None else swap(shard, next(result_terms), split.inner)
        for shard, value in zip(leaves(returned), node.results, strict=True)
    ]
    types = dict(zip(node.values, map(local_type, node.values, factors.result_layouts(strategy)), strict=True))
    return conform_results(builder, node, results, types)


def _halves(tensor: Tensor, half: int, dim: int) -> tuple[Tensor, Tensor]:
    """Cut a dimension into two runs of `half`, after padding it if its length is odd."""
    if padding := 2 * half - tensor.shape[dim]:
        tensor = torch.constant_pad_nd(tensor, [0, 0] * (tensor.ndim - dim - 1) + [0, padding])
    both = tensor.unflatten(dim, (2, half))
    return both.select(dim, 0), both.select(dim, 1)


def _join_halves(first: Tensor, second: Tensor, rows: int) -> Tensor:
    return torch.cat([first, second], _POSITIONS).narrow(_POSITIONS, 0, rows)


def _run_swapped(
    factors: Factors, strategy: Layout, mesh: Mesh, split: Split, rank: Tensor, args: Any, kwargs: Any
) -> Any:
    assert factors.rule.local is not None
    return factors.rule.local(_SwappedShard(factors, strategy, mesh, rank, split), *args, **kwargs)


class _SwappedShard(Shard):
    """Tells the attention rule that the second half of this rank's queries are those of its mirror rank."""

    def __init__(self, factors: Factors, strategy: Layout, mesh: Mesh, rank: Tensor, split: Split) -> None:
        super().__init__(factors, strategy, mesh, rank)
        mirror = rank  # It has the opposite position along each of the split's axes.
        for axis in split.axes:
            stride = math.prod(mesh.shape[axis + 1 :])
            mirror = mirror + (mesh.shape[axis] - 1 - 2 * (mirror // stride % mesh.shape[axis])) * stride
        self._mirror = Shard(factors, strategy, mesh, mirror)
        self._half = traced(piece(split.inner, 2))

    def _places(self, factor: str) -> tuple[Tensor, Tensor]:
        assert factor == QUERY_ROWS
        pairs = zip(super()._places(factor), self._mirror._places(factor), strict=True)
        index, real = (
            torch.cat([_halves(own, self._half, 0)[0], _halves(other, self._half, 0)[1]]) for own, other in pairs
        )
        return index, real

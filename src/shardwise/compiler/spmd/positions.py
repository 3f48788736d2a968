"""Balancing causal attention between ranks that hold consecutive positions.

Later queries see more keys. So for the length of the kernel, the first rank and the last swap the second half of their
queries, the second and the last but one likewise, and so on. All then have the same work, and no layout changes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.symbols import traced
from shardwise.compiler.rules.attention import QUERY_ROWS, causal_splits
from shardwise.compiler.rules.factors import Factors, Term
from shardwise.compiler.rules.shard import Shard
from shardwise.compiler.spmd.local import Arguments, RankOn, conformed, local_type
from shardwise.compiler.spmd.program import CollectiveOp
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.layout import Layout, Split
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.sizes import piece
from shardwise.trees import leaves, map_leaves

_ROWS = 2  # The dimension of positions.


def balanced_attention(
    builder: Builder, node: Node, factors: Factors, strategy: Layout, mesh: Mesh, rank_on: RankOn, arguments: Arguments
) -> list[Value]:
    """As `local_results`; or nothing, if the node is no such attention."""
    splits = causal_splits(node, factors, strategy)
    if len(splits) != 1 or splits[0].outer != 1 or splits[0].inner == 1:
        return []
    axes, length = splits[0].axes, splits[0].inner
    half = piece(length, 2)

    def swapped(value: Value, term: Term, rows: int) -> Value:
        if not any(splits[0].dim in dim for dim in term):
            return value
        first, second = builder.inline(_halves, value, half, _ROWS)
        joined = builder.inline(_joined, first, builder.emit(CollectiveOp("permute", axes), second.type, second), rows)
        return builder.reshape(joined, (*value.shape[:_ROWS], rows, *value.shape[_ROWS + 1 :]))

    terms = iter(factors.operands)
    arguments = map_leaves(arguments, Value, lambda operand: swapped(operand, next(terms), 2 * half))
    returned = builder.inline(
        _run_swapped, factors, strategy, mesh, splits[0], rank_on(torch.device("cpu")), *arguments
    )
    made = iter(factors.results)
    results = [
        value and swapped(x, next(made), length) for x, value in zip(leaves(returned), node.results, strict=True)
    ]
    types = dict(zip(node.values, map(local_type, node.values, factors.result_layouts(strategy)), strict=True))
    return conformed(builder, node, results, types)


def _halves(tensor: Tensor, half: int, dim: int) -> tuple[Tensor, Tensor]:
    if padding := 2 * half - tensor.shape[dim]:
        tensor = torch.constant_pad_nd(tensor, [0, 0] * (tensor.ndim - dim - 1) + [0, padding])
    both = tensor.unflatten(dim, (2, half))
    return both.select(dim, 0), both.select(dim, 1)


def _joined(first: Tensor, second: Tensor, rows: int) -> Tensor:
    return torch.cat([first, second], _ROWS).narrow(_ROWS, 0, rows)


def _run_swapped(
    factors: Factors, strategy: Layout, mesh: Mesh, split: Split, rank: Tensor, args: Any, kwargs: Any
) -> Any:
    assert factors.rule.local is not None
    return factors.rule.local(_Swapped(factors, strategy, mesh, rank, split), *args, **kwargs)


class _Swapped(Shard):
    def __init__(self, factors: Factors, strategy: Layout, mesh: Mesh, rank: Tensor, split: Split) -> None:
        super().__init__(factors, strategy, mesh, rank)
        for axis in split.axes:
            stride = math.prod(mesh.shape[axis + 1 :])
            rank = rank + (mesh.shape[axis] - 1 - 2 * (rank // stride % mesh.shape[axis])) * stride
        self._mirror, self._half = Shard(factors, strategy, mesh, rank), traced(piece(split.inner, 2))

    def _places(self, factor: str) -> tuple[Tensor, Tensor]:
        assert factor == QUERY_ROWS
        pairs = zip(super()._places(factor), self._mirror._places(factor), strict=True)
        index, real = (
            torch.cat([_halves(own, self._half, 0)[0], _halves(other, self._half, 0)[1]]) for own, other in pairs
        )
        return index, real

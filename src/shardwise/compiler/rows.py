"""Following the batch through a graph, to learn which elements of each output belong to which row of the batch.

With `outputs="local"`, each rank gets back the part of each output that belongs to the rows which it passed in. The
batch may have been transposed or merged with other dimensions on the way, so it is followed through the sharding rules.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardwise.compiler.rules.factors import Factors, factor_finder
from shardwise.compiler.rules.propagation import DimCut, to_factor, to_tensors
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.roles import Rows


class _FlatRows(NamedTuple):
    """Where the batch is among a tensor's elements in row-major order. Unlike `Rows`, this survives any reshape.

    The elements are `outer` blocks, and each block has `inner` elements for each row of the batch.
    """

    outer: int
    inner: int
    part: int  # The index of the input whose rows these are.


def follow_rows(graph: Graph, parts: dict[int, int]) -> dict[Value, Rows]:
    """Find where the batch is in each value of the graph. A value that has no rows is left out.

    `parts` maps the indices of some inputs to their batch dimensions. The rules say which dimensions are the same
    index. That holds in both directions, so a mask that is made from the batch's size alone has rows too, if it ever
    meets the batch. If a value has the batch in several dimensions, the first is returned.
    """
    known: dict[Value, dict[_FlatRows, None]] = defaultdict(dict)  # The inner dictionaries are ordered sets.
    for index, dim in parts.items():
        known[graph.inputs[index]][_flatten(graph.inputs[index], DimCut(dim), index)] = None

    factors_of = factor_finder()
    has_grown = bool(parts)
    while has_grown:
        has_grown = False
        for node in [*graph.nodes, *reversed(graph.nodes)]:
            tensors = node.operands + node.values
            starts = [(place, flat) for place, value in enumerate(tensors) for flat in known[value]]
            for place, flat in starts:
                for value, carried in _carry(node, factors_of(node), place, flat):
                    if carried not in known[value]:
                        known[value][carried] = None
                        has_grown = True

    found: dict[Value, Rows] = {}
    for value, candidates in known.items():
        for flat in candidates:
            cut = _unflatten(value, flat)
            if cut is not None and (value not in found or cut.dim < found[value].dim):
                found[value] = Rows(cut.dim, cut.unit, flat.part, cut.outer)
    return found


def _carry(node: Node, factors: Factors, place: int, flat: _FlatRows) -> Iterator[tuple[Value, _FlatRows]]:
    """Given where the rows are in the node's tensor at `place`, yield where they are in its other tensors."""
    tensors = node.operands + node.values
    tensor = tensors[place]
    cut = _unflatten(tensor, flat)
    if node.op is torch.ops.aten.reshape.default or (cut is None and torch.Tag.pointwise in node.op.tags):
        # The elements keep their order, so the rows need not lie in any one dimension.
        yield from ((value, flat) for value in tensors if value.numel() == tensor.numel())
        return
    if cut is None:
        return

    lookups = {factors.letters.get(letter) for letter in factors.rule.lookup}
    factor_cut = to_factor(factors, place, cut)
    if factor_cut is not None and factor_cut.dim not in lookups:
        for other, other_cut in to_tensors(factors, factor_cut):
            yield tensors[other], _flatten(tensors[other], other_cut, flat.part)
    elif place < len(node.operands):
        # The operator may mix the rows, as a sort or an unknown operator does. A result still counts as having them if
        # it has a dimension of the same size at the same position, which is not another of the operand's dimensions.
        operand_factors = {factor for dimension in factors.terms[place] for factor in dimension}
        for value, term in zip(node.values, factors.results, strict=True):
            has_same_size = cut.dim < value.ndim and value.shape[cut.dim] == tensor.shape[cut.dim]
            if has_same_size and operand_factors.isdisjoint(term[cut.dim]):
                yield value, _flatten(value, cut, flat.part)


def _flatten(value: Value, cut: DimCut, part: int) -> _FlatRows:
    before, after = math.prod(value.shape[: cut.dim]), math.prod(value.shape[cut.dim + 1 :])
    return _FlatRows(before * cut.outer, cut.unit * after, part)


def _unflatten(value: Value, flat: _FlatRows) -> DimCut | None:
    """Find the dimension that holds the rows. Return None if the value is empty, or they span several dimensions."""
    if not value.numel():
        return None
    for dim in range(value.ndim):
        before, after = math.prod(value.shape[:dim]), math.prod(value.shape[dim + 1 :])
        if flat.outer % before == 0 and flat.inner % after == 0:
            return DimCut(dim, flat.outer // before, flat.inner // after)
    return None

"""Following the batch through a graph, to learn which elements of each output belong to which row of the batch."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardwise.compiler.rules.factors import Factors, factor_finder
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.roles import Rows


class _Mark(NamedTuple):
    """A tensor's elements, in row-major order, are `outer` blocks, each with `inner` for each row of the batch."""

    outer: int
    inner: int
    part: int


def follow_rows(graph: Graph, parts: dict[int, int]) -> dict[Value, Rows]:
    """`parts` gives the batch's dimension in some inputs, by index. A value that is left out has no rows.

    The rules say which dimensions are the same index. That holds both ways, so a mask that is made from the batch's
    size alone has rows too, if it ever meets the batch.
    """
    marks: dict[Value, dict[_Mark, None]] = defaultdict(dict)
    for index, dim in parts.items():
        marks[graph.inputs[index]][_mark(graph.inputs[index], Rows(dim, 1, index))] = None
    factors_of, count = factor_finder(), 0
    while count != (count := sum(map(len, marks.values()))):
        for node in [*graph.nodes, *reversed(graph.nodes)]:
            tensors = node.operands + node.values
            for place, mark in [(place, mark) for place, value in enumerate(tensors) for mark in marks[value]]:
                for value, same in _same_index(node, factors_of(node), place, mark):
                    marks[value][same] = None
    found = {value: [rows for mark in own if (rows := _rows(value, mark))] for value, own in marks.items()}
    return {value: min(rows, key=lambda rows: rows.dim) for value, rows in found.items() if rows}


def _same_index(node: Node, factors: Factors, place: int, mark: _Mark) -> Iterator[tuple[Value, _Mark]]:
    """Where else the node has the rows that `mark` finds in its tensor at `place`."""
    tensors = node.operands + node.values
    tensor, rows = tensors[place], _rows(tensors[place], mark)
    if node.op is torch.ops.aten.reshape.default or (rows is None and torch.Tag.pointwise in node.op.tags):
        yield from ((value, mark) for value in tensors if value.numel() == tensor.numel())
        return
    if rows is None:
        return
    lookups = {factors.letters.get(letter) for letter in factors.rule.lookup}
    found = factors.factor_of(factors.terms[place][rows.dim], rows.outer, rows.unit)
    if found is not None and found[0] not in lookups:
        factor, blocks, unit = found
        for other, dim, outside, inside in factors.occurrences[factor]:
            yield tensors[other], _mark(tensors[other], Rows(dim, unit * inside, mark.part, outside * blocks))
    elif place < len(node.operands):
        # It mixes the rows, as a sort or an unknown operator may. They are still there if their dimension is.
        own = {factor for term in factors.terms[place] for factor in term}
        for value, term in zip(node.values, factors.results, strict=True):
            if value.shape[rows.dim : rows.dim + 1] == (tensor.shape[rows.dim],) and own.isdisjoint(term[rows.dim]):
                yield value, _mark(value, rows)


def _mark(value: Value, rows: Rows) -> _Mark:
    assert rows.part is not None
    before, after = math.prod(value.shape[: rows.dim]), math.prod(value.shape[rows.dim + 1 :])
    return _Mark(before * rows.outer, rows.unit * after, rows.part)


def _rows(value: Value, mark: _Mark) -> Rows | None:
    """None if a reshape has spread the rows over several dimensions."""
    for dim in range(value.ndim) if value.numel() else ():
        before, after = math.prod(value.shape[:dim]), math.prod(value.shape[dim + 1 :])
        if mark.outer % before == 0 and mark.inner % after == 0:
            return Rows(dim, mark.inner // after, mark.part, mark.outer // before)
    return None

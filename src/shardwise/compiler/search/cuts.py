"""Finding the ways of cutting each dimension that the search should try, and the layouts that they give.

Any dimension can be cut plainly, into equal consecutive pieces. A finer cut, such as by heads within a fused QKV
weight, is worth trying only if it lines up with a plain cut elsewhere. So cuts are propagated through the rules from
heavy operators, from the data and from pins, and each dimension that they reach gets them as candidates.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.propagation import DimCut, to_factor, to_tensors
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.layout import Layout, Shape, Split, even_split
from shardwise.ir.layout.mesh import Mesh, wide_axes
from shardwise.ir.layout.sizes import gcd

Grain = tuple[int, int]  # The `outer` and `unit` of a `DimCut`.
Seed = tuple[Value, DimCut]  # A cut from which propagation starts.
PLAIN: Grain = (1, 1)

_MOST_FOUND = 8  # How many cuts of one dimension or factor are propagated.
_MOST_TRIED = 3  # How many cuts of one dimension or factor are made into layouts.


class CandidateCuts:
    """The cuts worth trying for each dimension of a graph's values, and for each factor of its nodes."""

    def __init__(self, graph: Graph, factors_of: Callable[[Node], Factors], seeds: Iterable[Seed]) -> None:
        self._factors_of = factors_of
        self._found: dict[tuple[Node | Value, int], list[Grain]] = defaultdict(list)
        self._waiting: deque[Seed] = deque()
        touching: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        for node in graph.nodes:
            for place, value in enumerate(node.operands + node.values):
                touching[value].append((node, place))

        for value, cut in seeds:
            self._reach_dimension(value, cut)
        for node in graph.nodes:
            if factors_of(node).rule.flops:
                for factor in factors_of(node).splittable:
                    self._reach_factor(node, DimCut(factor))
        while self._waiting:
            value, cut = self._waiting.popleft()
            for node, place in touching[value]:
                if (factor_cut := to_factor(factors_of(node), place, cut)) is not None:
                    self._reach_factor(node, factor_cut)

    def of(self, owner: Node | Value, dims: Iterable[int]) -> tuple[tuple[int, Grain], ...]:
        """Return the candidates for these factors of a node, or dimensions of a value. The plain cut is always one."""
        return tuple((dim, grain) for dim in dims for grain in sorted({PLAIN, *self._found.get((owner, dim), ())}))

    def _record(self, owner: Node | Value, cut: DimCut) -> bool:
        """Add a candidate. Return False if it is known already, or its dimension has enough."""
        found = self._found[owner, cut.dim]
        grain = cut.outer, cut.unit
        if grain in found or len(found) >= _MOST_FOUND:
            return False
        found.append(grain)
        return True

    def _reach_dimension(self, value: Value, cut: DimCut) -> None:
        if self._record(value, cut):
            self._waiting.append((value, cut))

    def _reach_factor(self, node: Node, cut: DimCut) -> None:
        if self._record(node, cut):
            tensors = node.operands + node.values
            for place, tensor_cut in to_tensors(self._factors_of(node), cut):
                self._reach_dimension(tensors[place], tensor_cut)


def cut_of(split: Split, shape: Shape) -> DimCut:
    """Return the cut that a split makes, with the longest runs that it keeps together."""
    return DimCut(split.dim, split.outer, gcd(split.inner, split.period(shape)))


def layouts_from(cuts: Sequence[tuple[int, Grain]], shape: Shape, mesh: Mesh, may_be_partial: bool) -> list[Layout]:
    """List every layout in which each mesh axis replicates, makes one of the cuts, or perhaps holds a partial sum.

    The first is the replicated layout.
    """
    axes = wide_axes(mesh)
    options = _distinct_cuts(cuts, shape, mesh)
    uses: list[str | tuple[int, Grain]] = ["replicate", *options]
    if may_be_partial:
        uses.append("partial")
    layouts: dict[Layout, None] = {}
    for picks in itertools.product(uses, repeat=len(axes)):
        along = {pick: tuple(axis for axis, other in zip(axes, picks, strict=True) if other == pick) for pick in picks}
        chosen = [option for option in options if option in along]
        splits = [even_split(dim, shape[dim], along[dim, grain], mesh, *grain) for dim, grain in chosen]
        layout = Layout.of(splits, along.get("partial", ()))
        if layout.nests(shape):
            layouts[layout] = None
    return list(layouts)


def _distinct_cuts(cuts: Sequence[tuple[int, Grain]], shape: Shape, mesh: Mesh) -> list[tuple[int, Grain]]:
    """Keep the first few cuts of each dimension that really divide it, and that give different splits on this mesh."""
    axes = wide_axes(mesh)
    groupings = [group for count in range(1, len(axes) + 1) for group in itertools.combinations(axes, count)]
    distinct: dict[int, dict[tuple[Split, ...], Grain]] = defaultdict(dict)
    for dim, (outer, unit) in cuts:
        if 0 not in shape and shape[dim] // outer > unit and len(distinct[dim]) < _MOST_TRIED:
            splits = tuple(even_split(dim, shape[dim], group, mesh, outer, unit) for group in groupings)
            distinct[dim].setdefault(splits, (outer, unit))
    return [(dim, grain) for dim, found in distinct.items() for grain in found.values()]

"""Which ways of cutting each dimension are worth trying.

Any dimension can be cut into equal runs. A finer cut, such as by heads within a fused QKV weight, is tried wherever
views carry it to from a dimension that a heavy operator, an input or a pin would cut plainly.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from shardwise.compiler.rules.factors import Factors
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.layout import Layout, Shape, Split, even_split
from shardwise.ir.layout.mesh import Mesh, wide_axes
from shardwise.ir.layout.sizes import gcd

Cut = tuple[int, int]  # The number of outer blocks, and the length of the runs that stay together.
Seed = tuple[Value, int, Cut]  # A cut of one of a value's dimensions.
PLAIN: Cut = (1, 1)
_MOST_FOUND = 8
_MOST_TRIED = 3


class Cuts:
    def __init__(self, graph: Graph, factors_of: Callable[[Node], Factors], seeds: Iterable[Seed]) -> None:
        self._factors_of = factors_of
        self._found: dict[tuple[Node | Value, int], list[Cut]] = defaultdict(list)
        self._waiting: deque[Seed] = deque()
        self._touching: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        for node in graph.nodes:
            for place, value in enumerate(node.operands + node.values):
                self._touching[value].append((node, place))
        for seed in seeds:
            self._reach_dimension(*seed)
        for node in graph.nodes:
            if factors_of(node).rule.flops:
                for factor in factors_of(node).splittable:
                    self._reach_factor(node, factor, PLAIN)
        while self._waiting:
            value, dim, cut = self._waiting.popleft()
            for node, place in self._touching[value]:
                factors = factors_of(node)
                if found := factors.factor_of(factors.terms[place][dim], *cut):
                    self._reach_factor(node, found[0], found[1:])

    def of(self, owner: Node | Value, dims: Iterable[int]) -> tuple[tuple[int, Cut], ...]:
        """The cuts of a node's factors or of a value's dimensions."""
        return tuple((dim, cut) for dim in dims for cut in sorted({PLAIN, *self._found.get((owner, dim), ())}))

    def _is_new(self, key: tuple[Node | Value, int], cut: Cut) -> bool:
        found = self._found[key]
        if cut in found or len(found) >= _MOST_FOUND:
            return False
        found.append(cut)
        return True

    def _reach_dimension(self, value: Value, dim: int, cut: Cut) -> None:
        if self._is_new((value, dim), cut):
            self._waiting.append((value, dim, cut))

    def _reach_factor(self, node: Node, factor: int, cut: Cut) -> None:
        if self._is_new((node, factor), cut):
            values = node.operands + node.values
            for place, dim, outside, inside in self._factors_of(node).occurrences[factor]:
                self._reach_dimension(values[place], dim, (outside * cut[0], cut[1] * inside))


def cut_of(split: Split, shape: Shape) -> Cut:
    return split.outer, gcd(split.inner, split.period(shape))


def layouts_from(cuts: Sequence[tuple[int, Cut]], shape: Shape, mesh: Mesh, may_pend: bool) -> list[Layout]:
    """Every way to give each mesh axis one cut or none. The first is the replicated one."""
    axes = wide_axes(mesh)
    groupings = [group for count in range(1, len(axes) + 1) for group in itertools.combinations(axes, count)]
    distinct: dict[int, dict[tuple[Split, ...], tuple[int, Cut]]] = defaultdict(dict)
    for dim, cut in cuts:
        if 0 not in shape and shape[dim] // cut[0] > cut[1] and len(distinct[dim]) < _MOST_TRIED:
            splits = tuple(even_split(dim, shape[dim], group, mesh, *cut) for group in groupings)
            distinct[dim].setdefault(splits, (dim, cut))
    options = [option for found in distinct.values() for option in found.values()]
    layouts: dict[Layout, None] = {}
    for picks in itertools.product(["replicate", *options, *(["pend"] if may_pend else [])], repeat=len(axes)):
        along = {pick: tuple(axis for axis, other in zip(axes, picks, strict=True) if other == pick) for pick in picks}
        chosen = [(dim, cut) for dim, cut in options if (dim, cut) in along]
        layout = Layout.of(
            (even_split(dim, shape[dim], along[dim, cut], mesh, *cut) for dim, cut in chosen), along.get("pend", ())
        )
        if layout.nests(shape):
            layouts[layout] = None
    return list(layouts)

"""Finding where to cut a graph so that its repeated layers become equal parts, which are then compiled only once.

Layers are seldom exact repeats, since buckets of collectives do not line up with them. So the graph is first cut into
small pieces, and equal pieces are given the same number, their kind. Then, as in byte-pair encoding, two neighbouring
kinds are joined wherever that pair occurs, for as long as that leaves less to compile. Last, large parts
are divided, so that several ranks can each compile a share.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from copy import copy
from dataclasses import replace
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import torch

from shardwise.backends.caches import CacheUse
from shardwise.compiler.rules.factors import call_key
from shardwise.compiler.spmd.liveness import fuses_with_others, is_view
from shardwise.compiler.spmd.program import WAITS
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value

_CALL_COST = 0.5  # A price on running one more part at each step, in the unit of `CompileCosts`.
_SMALLEST_SHARE = 200  # A part is not divided among ranks into shares smaller than this.


class CompileCosts(NamedTuple):
    """What decides where a back end's graphs are cut. The unit is the time that it takes to compile one node."""

    per_part: float = 40  # For compiling any graph, however small.
    least_saved: float = 500  # Layers are not shared if that would save less.
    ranks: int = 1  # How many processes can compile parts at once.


def hoist_seeds_and_output_views(graph: Graph) -> tuple[Graph, list[Value]]:
    """Move random operators' seeds, and outputs that are views, right behind their operands.

    Also returns the moved values, which must be stored. Each seed is made with a constant of its own, and would set its
    layer apart from the others. A view would have to be copied, if any part but the one that makes its memory returned
    it.
    """
    seeds = [node for node in graph.nodes if node.op is torch.ops.aten.bitwise_xor.Scalar and not node.values[0].ndim]
    early = set(seeds)
    for value in graph.outputs:
        while value.node is not None and is_view(value.node):
            early.add(value.node)
            value = value.node.operands[0]
    place: dict[Node | None, int] = {None: -1}
    for index, node in enumerate(graph.nodes):
        place[node] = place[node.operands[0].node] if node in early else index
    ordered = replace(graph, nodes=sorted(graph.nodes, key=place.__getitem__))
    return ordered, [value for value in [*graph.outputs, *(node.values[0] for node in seeds)] if value.node in early]


def find_cuts(graph: Graph, stored: Collection[Value], caches: CacheUse, costs: CompileCosts) -> set[Node]:
    """Return the nodes that begin a part. A value that is not `stored` is made again in each part that reads it."""
    if len(graph.nodes) < min(costs.least_saved, 2 * _SMALLEST_SHARE) or graph.writes:
        return set()
    firsts, pieces, sizes = _cut_into_pieces(graph, stored, caches)
    parts = _joined(pieces, sizes, costs.per_part)
    to_compile = sum(costs.per_part + size for size in {kind: size for kind, size, _ in parts}.values())
    lengths = [length for _, _, length in parts]
    if len(graph.nodes) - to_compile < costs.least_saved:
        to_compile, lengths = len(graph.nodes), [len(pieces)]
    share = max(to_compile / costs.ranks, _SMALLEST_SHARE)
    places = []
    for begin, end in pairwise([0, *accumulate(lengths)]):
        within = _divided([sizes[piece] for piece in pieces[begin:end]], share)
        places += [begin, *(begin + index for index in within)]
    return {firsts[place] for place in places[1:]}


def _divided(sizes: list[int], share: float) -> Iterator[int]:
    """Divide pieces of these sizes into parts of about `share`. Yield the first piece's index in each later one."""
    each = sum(sizes) / max(round(sum(sizes) / share), 1)
    parts = [int((end - size / 2) / each) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return (index for index in range(1, len(sizes)) if parts[index] != parts[index - 1])


def _cut_into_pieces(
    graph: Graph, stored: Collection[Value], caches: CacheUse
) -> tuple[list[Node], list[int], dict[int, int]]:
    """Return each piece's first node, each piece's kind, and each kind's number of nodes.

    A piece begins at an operator that nothing is fused with, so a cut there costs no pass over memory.
    """
    numbers: dict[Hashable, int] = defaultdict(count().__next__)  # Gives equal things equal numbers.
    unstored: dict[Value, int] = {}  # These count as a part of each node that reads them.
    firsts: list[Node] = []
    contents: list[list[int]] = []
    sizes: list[int] = []
    uncounted: dict[Value, int] = {}  # How many nodes make an unstored value. They count for its first reader.
    for previous, node in pairwise([None, *graph.nodes]):
        assert node is not None
        number = numbers[call_key(_without_slot(node, caches)), tuple(map(unstored.get, node.operands))]
        size = 1 + sum(uncounted.pop(operand, 0) for operand in node.operands)
        if node.op is not ops.patch and not any(value in stored for value in node.values):
            unstored |= dict.fromkeys(node.values, number)
            uncounted |= dict.fromkeys(node.values[:1], size)
            continue
        if not firsts or _may_begin_a_part(node, previous, caches):
            firsts.append(node)
            contents.append([])
            sizes.append(0)
        contents[-1].append(number)
        sizes[-1] += size
    kinds = [numbers[tuple(content)] for content in contents]
    return firsts, kinds, dict(zip(kinds, sizes, strict=True))


def _may_begin_a_part(node: Node, previous: Node | None, caches: CacheUse) -> bool:
    if node.op in WAITS and node.operands[0].node is previous:  # A ticket is slower if it has to leave its part.
        return False
    return not (fuses_with_others(node) or node.op is ops.patch or node in caches.in_the_middle)


def _without_slot(node: Node, caches: CacheUse) -> Node:
    if node not in caches.slots:
        return node
    blank = copy(node)
    blank.args = node.args[: caches.slots[node]]
    return blank


def _joined(pieces: list[int], sizes: dict[int, int], per_part: float) -> list[tuple[int, int, int]]:
    """Join neighbouring pieces into parts. Return each part's kind, its number of nodes and its number of pieces."""
    sizes = dict(sizes)
    lengths = dict.fromkeys(sizes, 1)
    new_kinds = count(max(sizes, default=0) + 1)
    while True:
        uses = Counter(pieces)
        gains = []
        for (first, second), times in Counter(pairwise(pieces)).items():
            if first != second:
                # A kind that occurs only in this pair would no longer be compiled.
                gone = sum(per_part + sizes[kind] for kind in (first, second) if uses[kind] == times)
                gain = gone + _CALL_COST * times - (per_part + sizes[first] + sizes[second])
                if gain > 0:
                    gains.append((-gain, first, second))
        if not gains:
            return [(kind, sizes[kind], lengths[kind]) for kind in pieces]
        joins: dict[tuple[int, int], int] = {}
        taken: set[int] = set()
        for _, first, second in sorted(gains):
            if taken.isdisjoint((first, second)):  # Then one join does not change what another gains.
                taken.update((first, second))
                joins[first, second] = kind = next(new_kinds)
                sizes[kind] = sizes[first] + sizes[second]
                lengths[kind] = lengths[first] + lengths[second]
        joined: list[int] = []
        for piece in pieces:
            if joined and (joined[-1], piece) in joins:
                joined[-1] = joins[joined[-1], piece]
            else:
                joined.append(piece)
        pieces = joined

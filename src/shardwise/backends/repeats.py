"""Where to cut a graph so that its repeated layers become equal parts, which are then compiled once.

Layers are seldom exact repeats, since buckets of transfers fall where they will. So the graph begins as small pieces,
and neighbours are joined, wherever that pair occurs, for as long as that makes less to compile.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace
from itertools import accumulate, count, pairwise

import torch

from shardwise.compiler.rules.factors import call_key
from shardwise.compiler.spmd.liveness import fuses_with_others, is_view
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value

# Costs, in the time that it takes to compile one node.
_PART = 40  # What any graph costs.
_CALL = 0.5  # A price on running one more part at each step.
LEAST_SAVED = 500


def with_early_values(graph: Graph) -> tuple[Graph, list[Value]]:
    """With these moved right behind their operands, where they must be stored.

    Each random operator's seed would set its layer apart from the others. And an output that is a view would have to be
    copied, in any part but the one that makes its memory.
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


def cuts_of(graph: Graph, stored: Collection[Value]) -> set[Node]:
    """The nodes that begin a part. What is not `stored` is made again in each part that reads it."""
    if len(graph.nodes) < LEAST_SAVED or graph.writes or any(node.op is ops.patch for node in graph.nodes):
        return set()
    firsts, pieces, sizes = _pieces(graph, stored)
    parts = _joined(pieces, sizes)
    cost = sum(_PART + size for size in {kind: size for kind, size, _ in parts}.values())
    if sum(sizes[piece] for piece in pieces) - cost < LEAST_SAVED:
        return set()
    return {firsts[place] for place in accumulate(length for _, _, length in parts[:-1])}


def _pieces(graph: Graph, stored: Collection[Value]) -> tuple[list[Node], list[int], dict[int, int]]:
    """Each one's first node; its kind, which is equal for equal work; and each kind's number of nodes.

    A piece begins at an operator that nothing is fused with, so a cut there costs no pass over memory.
    """
    numbers: dict[Hashable, int] = defaultdict(count().__next__)
    made: dict[Value, int] = {}
    firsts, contents, sizes, size = list[Node](), list[list[int]](), list[int](), 0
    for node in graph.nodes:
        number, size = numbers[call_key(node), tuple(map(made.get, node.operands))], size + 1
        if not any(value in stored for value in node.values):
            made |= dict.fromkeys(node.values, number)
            continue
        if not firsts or not fuses_with_others(node):
            firsts.append(node)
            contents.append([])
            sizes.append(0)
        contents[-1].append(number)
        sizes[-1], size = sizes[-1] + size, 0
    kinds = [numbers[tuple(content)] for content in contents]
    return firsts, kinds, dict(zip(kinds, sizes, strict=True))


def _joined(pieces: list[int], sizes: dict[int, int]) -> list[tuple[int, int, int]]:
    """Each part's kind, its number of nodes and its number of pieces."""
    sizes, lengths, new_kinds = dict(sizes), dict.fromkeys(sizes, 1), count(max(sizes, default=0) + 1)
    while True:
        uses, gains = Counter(pieces), []
        for (first, second), times in Counter(pairwise(pieces)).items():
            if first != second:
                gone = sum(_PART + sizes[kind] for kind in (first, second) if uses[kind] == times)
                gain = gone + _CALL * times - (_PART + sizes[first] + sizes[second])
                gains += [(-gain, first, second)] * (gain > 0)
        if not gains:
            return [(kind, sizes[kind], lengths[kind]) for kind in pieces]
        joins, taken = dict[tuple[int, int], int](), set[int]()
        for _, first, second in sorted(gains):
            if taken.isdisjoint((first, second)):  # Then one join does not change what another gains.
                taken.update((first, second))
                joins[first, second] = kind = next(new_kinds)
                sizes[kind], lengths[kind] = sizes[first] + sizes[second], lengths[first] + lengths[second]
        joined: list[int] = []
        for piece in pieces:
            if joined and (joined[-1], piece) in joins:
                joined[-1] = joins[joined[-1], piece]
            else:
                joined.append(piece)
        pieces = joined

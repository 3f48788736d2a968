"""The memory and time of a program with loops, for any number of passes, without making it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwise.compiler.memory.looping import in_order
from shardwise.compiler.memory.regions import Region
from shardwise.compiler.rules.propagation import DimCut
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.cutting import Cutting
from shardwise.compiler.spmd.liveness import lifetimes, memory_profile
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.sizes import planned


class _Body(NamedTuple):
    beside: float  # The bytes that are held outside while it runs, with the copies of pieces left out.
    copied: float  # Those of the operands whose pieces are copies.
    whole: np.ndarray  # At each of its nodes, the bytes that do not depend on the number of passes.
    cut: np.ndarray  # And those that do, as if there were one pass.


class Sketch:
    def __init__(self, graph: Graph, cutting: Cutting, regions: list[Region], work: Work, fuses: bool) -> None:
        self._units, self._work = planned(cutting.units), work
        position = {node: index for index, node in enumerate(graph.nodes)}
        loops = {_loop_node(region, cutting): region for region in regions}
        nodes = in_order(graph, {node: region.results for node, region in loops.items()}, position)
        outside = memory_profile(lifetimes(replace(graph, nodes=nodes), fuses), len(nodes))
        self.outside, self._bodies = float(outside.max()), []
        self._seconds, self._bytes_a_pass, self._seconds_a_pass = sum(map(work.seconds, nodes)), 0, 0.0
        for index, node in enumerate(nodes):
            if (region := loops.get(node)) is None:
                continue
            body = Graph(nodes=region.nodes(position), outputs=list(filter(cutting.result_cut, region.results)))
            lives, taken = lifetimes(body, fuses), _taken(region, cutting)
            lasting = {value for node in (*region.before, *region.after) for value in node.values}
            lasting.update(value for node in region.cut for value in node.values if cutting.result_cut(value) is None)
            whole, cut = (
                memory_profile({v: x for v, x in lives.items() if (v not in lasting) == side}, len(body.nodes))
                for side in (False, True)
            )
            copied = sum(x.nbytes for x, its in taken if its and its.outer * math.prod(x.shape[: its.dim]) != 1)
            widened = sum(x.nbytes for x in region.results if cutting.result_cut(x) is None and x.dtype.itemsize == 2)
            self._bodies.append(_Body(outside[index] + widened, copied, whole, cut))
            self._seconds += sum(map(work.seconds, region.cut))
            self._seconds_a_pass += sum(map(work.seconds, [*region.before, *region.after]))
            self._bytes_a_pass += sum(x.nbytes for x, its in taken if its is None)
            self._bytes_a_pass += sum(3 * value.nbytes for value in region.results if cutting.result_cut(value) is None)

    def beside(self, count: int) -> float:
        """The most that is held outside a body while it runs."""
        return max(body.beside + body.copied * self._share(count) for body in self._bodies)

    def held(self, count: int) -> float:
        share = self._share(count)
        peaks = (body.beside + body.copied * share + (body.whole + body.cut * share).max() for body in self._bodies)
        return float(max(self.outside, *peaks))

    def seconds(self, count: int) -> float:
        return self._seconds + count * (self._seconds_a_pass + self._work.costs.memory_pass(self._bytes_a_pass))

    def _share(self, count: int) -> float:
        return float(-(-self._units // count) / self._units)


def _taken(region: Region, cutting: Cutting) -> list[tuple[Value, DimCut | None]]:
    needs = [need for node in region.cut for need in cutting.operand_cuts(node)]
    needs += [(operand, None) for node in region.before for operand in node.operands]
    inside = {(x, cut) for x, cut in needs if x.node in region.cut and cutting.is_made_as(x, cut)}
    return [
        (x, cut) for x, cut in dict.fromkeys(needs) if (x, cut) not in inside and (cut or x.node not in region.before)
    ]


def _loop_node(region: Region, cutting: Cutting) -> Node:
    node = Node(None, [value for value, _ in _taken(region, cutting)], {}, [])
    node.results = list(region.results)
    return node

"""Estimating the memory and time of a program with loops, for any number of passes, without building the program.

Building and scheduling a looped program is slow, so `loop_search.py` compares its candidates by these sketches first.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwise.compiler.memory.looping import order_with_loops
from shardwise.compiler.memory.regions import LoopRegion
from shardwise.compiler.rules.propagation import DimCut
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.cutting import Cutting
from shardwise.compiler.spmd.liveness import lifetimes, memory_profile
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.sizes import planned


class _LoopMemory(NamedTuple):
    """The bytes that are held while one loop runs. `copied` and `cut` are for one pass, and shrink with more."""

    outside: float  # What is held outside the body, apart from `copied`.
    copied: float  # The operands whose pieces are not contiguous, and so must be copied.
    whole: np.ndarray  # At each node of the body, the tensors whose size does not depend on the number of passes.
    cut: np.ndarray  # At each node of the body, the tensors that are cut into pieces.


class Sketch:
    """A rough model of the graph that has a loop for each of the `regions`. `count` is always the number of passes."""

    def __init__(self, graph: Graph, cutting: Cutting, regions: list[LoopRegion], work: Work, fuses: bool) -> None:
        self._units = planned(cutting.units)
        self._work = work
        position = {node: index for index, node in enumerate(graph.nodes)}
        loops = {_placeholder_node(region, cutting): region for region in regions}
        nodes = order_with_loops(graph, {node: region.results for node, region in loops.items()}, position)
        outside = memory_profile(lifetimes(replace(graph, nodes=nodes), fuses), len(nodes))

        self._peak_outside = float(outside.max())
        self._loops: list[_LoopMemory] = []
        self._fixed_seconds = sum(map(work.seconds, nodes))
        self._seconds_per_pass = 0.0
        self._bytes_per_pass = 0  # Every pass reads the whole operands, and adds its terms to the totals.
        for index, node in enumerate(nodes):
            region = loops.get(node)
            if region is None:
                continue
            operands = _operands(region, cutting)
            totals = [value for value in region.results if cutting.result_cut(value) is None]
            copied = sum(value.nbytes for value, cut in operands if _is_copied(value, cut))
            widened = sum(value.nbytes for value in totals if value.dtype.itemsize == 2)  # They are kept in float32.
            whole, cut = _body_profiles(region, cutting, position, fuses)
            self._loops.append(_LoopMemory(outside[index] + widened, copied, whole, cut))
            self._fixed_seconds += sum(map(work.seconds, region.cut))
            self._seconds_per_pass += sum(map(work.seconds, [*region.before, *region.after]))
            self._bytes_per_pass += sum(value.nbytes for value, cut in operands if cut is None)
            self._bytes_per_pass += sum(3 * value.nbytes for value in totals)

    def bytes_outside_body(self, count: int) -> float:
        """The most that is held outside a loop's body while it runs."""
        return max(loop.outside + loop.copied * self._share(count) for loop in self._loops)

    def peak_bytes(self, count: int) -> float:
        """The most that the program holds at any time, besides its inputs."""
        share = self._share(count)
        peaks = (loop.outside + loop.copied * share + (loop.whole + loop.cut * share).max() for loop in self._loops)
        return float(max(self._peak_outside, *peaks))

    def seconds(self, count: int) -> float:
        per_pass = self._seconds_per_pass + self._work.costs.memory_pass(self._bytes_per_pass)
        return self._fixed_seconds + count * per_pass

    def _share(self, count: int) -> float:
        """The part of a cut tensor that one pass holds, padding included."""
        return float(-(-self._units // count) / self._units)


def _is_copied(value: Value, cut: DimCut | None) -> bool:
    """Whether each pass copies its piece of an operand. A piece of the outermost dimension is only a view."""
    return cut is not None and cut.outer * math.prod(value.shape[: cut.dim]) != 1


def _body_profiles(
    region: LoopRegion, cutting: Cutting, position: dict[Node, int], fuses: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes held at each node of a body: by the tensors that stay whole, and by those that are cut."""
    body = Graph(nodes=region.nodes(position), outputs=list(filter(cutting.result_cut, region.results)))
    lives = lifetimes(body, fuses)
    uncut = {value for node in (*region.before, *region.after) for value in node.values}
    uncut.update(value for node in region.cut for value in node.values if cutting.result_cut(value) is None)
    whole = {value: life for value, life in lives.items() if value in uncut}
    cut = {value: life for value, life in lives.items() if value not in uncut}
    return memory_profile(whole, len(body.nodes)), memory_profile(cut, len(body.nodes))


def _operands(region: LoopRegion, cutting: Cutting) -> list[tuple[Value, DimCut | None]]:
    """List the values that a region reads from outside, each with the cut in which it reads them."""
    reads = [read for node in region.cut for read in cutting.operand_cuts(node)]
    reads += [(operand, None) for node in region.before for operand in node.operands]

    def is_made_inside(value: Value, cut: DimCut | None) -> bool:
        if value.node in region.cut and cutting.is_made_as(value, cut):
            return True
        return cut is None and value.node in region.before

    return [read for read in dict.fromkeys(reads) if not is_made_inside(*read)]


def _placeholder_node(region: LoopRegion, cutting: Cutting) -> Node:
    """Make a node with no operator that has the operands and the results of the region's loop."""
    node = Node(None, [value for value, _ in _operands(region, cutting)], {}, [])
    node.results = list(region.results)
    return node

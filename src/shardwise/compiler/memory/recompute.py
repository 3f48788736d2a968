"""Lowering a graph's peak memory by dropping values that are idle at the peak, and making them again when needed.

Gathering a weight again for backward and recomputing an activation are both this one mechanism. Random numbers are a
pure function of their position, so they come out the same the second time.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from shardwise.compiler.schedule.work import Work, is_start_or_wait
from shardwise.compiler.spmd.liveness import Life, lifetimes, memory_profile
from shardwise.compiler.spmd.program import CollectiveOp, Program
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.rewrite import Rewriter

_MOST_ROUNDS = 6  # Lowering one peak may leave another as the highest, so there are several rounds.
_MOST_NODES = 200  # A value that takes more nodes to make again is kept.
_SMALLEST_SHARE = 1e-4  # A value that is a smaller share of the peak is not worth dropping.


def recompute_to_fit(program: Program, work: Work, fuses: bool, target: float) -> Program:
    """Rewrite an unscheduled program so that its temporaries take at most `target` bytes, or as few as possible."""
    for _ in range(_MOST_ROUNDS):
        peak = _Peak(program.graph, work, fuses)
        if peak.bytes <= target or not peak.drop_until(target):
            break
        program = program.with_graph(*peak.rewritten())
    return program


class _Recomputation(NamedTuple):
    """What it takes to make one value again."""

    seconds: float
    needs: list[Value]  # The values that it starts from, among those held at the peak.


class _Peak:
    """The point at which a graph holds most memory, and a growing choice of values to drop there."""

    def __init__(self, graph: Graph, work: Work, fuses: bool) -> None:
        self._graph = graph
        self._work = work
        lives = lifetimes(graph, fuses)
        self._profile = memory_profile(lives, len(graph.nodes))
        self._position = at = int(self._profile.argmax())
        self.bytes = self._profile[at]
        self._held = {value: life for value, life in lives.items() if life.born < at <= life.reads[-1]}
        self._next_read = {value: life.reads[bisect_left(life.reads, at)] for value, life in self._held.items()}
        self._last_read = {value: life.reads[-1] for value, life in self._held.items()}
        self._dropped: dict[Value, _Recomputation] = {}

    def drop_until(self, target: float) -> bool:
        """Choose values to drop until at most `target` bytes are held here. Return whether any was chosen.

        Those that free most for each second of work go first, and of equal ones those that were made earliest.
        """
        candidates = {}
        for value in self._held:
            is_idle = self._next_read[value] > self._position
            is_output = self._last_read[value] >= len(self._graph.nodes)
            if is_idle and not is_output and value.nbytes > _SMALLEST_SHARE * self.bytes:
                recomputation = self._recomputation(value)
                if recomputation is not None:
                    candidates[value] = recomputation

        def preference(value: Value) -> tuple[np.float32, int]:
            # Rounding to float32 makes costs equal that differ only in the order of their sums.
            return np.float32(candidates[value].seconds / value.nbytes), self._held[value].born

        for value in sorted(candidates, key=preference):
            self._try_to_drop(value, candidates[value], target)
            if self._profile[self._position] <= target:
                break
        return bool(self._dropped)

    def rewritten(self) -> tuple[Graph, dict[Value, Value]]:
        """Return the graph that makes each dropped value again at its next read, and each new value's original."""
        rewriter = Rewriter(self._graph)
        before_peak, from_peak = self._graph.nodes[: self._position], self._graph.nodes[self._position :]
        # A stale value may not be read after the peak. Views and fused results have no memory of their own, so they
        # are stale if what they read is dropped.
        stale = set(self._dropped)
        for node in before_peak:
            rewriter.copy_node(node)
            if not stale.isdisjoint(node.operands):
                stale.update(value for value in node.values if value not in self._held)
        # Remaking a value may also need values that were freed before the peak.
        gone = {value for node in before_peak for value in node.values if value not in self._held} | stale

        def remake(value: Value) -> Value:
            if value in gone:
                assert value.node is not None
                # The node's other results that are still held go on being read from its first run.
                kept = {other: rewriter.latest(other) for other in value.node.values if other not in gone}
                rewriter.copy_node(value.node, remake)
                copy = rewriter.graph.nodes[-1]
                if isinstance(copy.op, CollectiveOp):
                    copy.op = copy.op._replace(is_repeat=True)
                rewriter.copies.update(kept)
                gone.difference_update(value.node.values)
            return rewriter.latest(value)

        for node in from_peak:
            rewriter.copy_node(node, lambda value: remake(value) if value in stale else rewriter.latest(value))
        return rewriter.finish().pruned(), rewriter.copied_from

    def _recomputation(self, value: Value) -> _Recomputation | None:
        """Trace a value back to those that are held at the peak. Return None if it cannot be made again from them."""
        nodes: dict[Node | None, None] = {value.node: None}
        needs: dict[Value, None] = {}
        waiting = [value.node]
        while waiting:
            node = waiting.pop()
            if node is None or is_start_or_wait(node) or node.op is ops.patch or len(nodes) > _MOST_NODES:
                return None
            for operand in node.operands:
                if operand in self._held:
                    needs[operand] = None
                elif operand.node is not None and operand.node not in nodes:
                    nodes[operand.node] = None
                    waiting.append(operand.node)
        return _Recomputation(sum(self._work.seconds(node) for node in nodes if node), list(needs))

    def _try_to_drop(self, value: Value, recomputation: _Recomputation, target: float) -> None:
        """Drop a value, unless that costs too much memory elsewhere.

        What it is made from must be there when it is next read, so those values are held for longer or made again
        sooner. The drop is refused if that takes back over half of the gain, in bytes times nodes, or makes a new peak.
        """
        remade_at = self._next_read[value]
        idle_from = _idle_from(self._held[value], self._position)
        rises: list[tuple[int, int, int]] = []  # From one position up to another, so many more bytes are held.
        needed: set[Value] = set()
        waiting = list(recomputation.needs)
        while waiting:
            other = waiting.pop()
            if other not in needed:
                needed.add(other)
                if other in self._dropped and self._next_read[other] > remade_at:
                    rises.append((remade_at, self._next_read[other], other.nbytes))
                    waiting += self._dropped[other].needs
                if self._last_read[other] < remade_at:
                    rises.append((self._last_read[other] + 1, remade_at + 1, other.nbytes))
        if 2 * sum((stop - start) * size for start, stop, size in rises) > (remade_at - idle_from) * value.nbytes:
            return
        profile = self._profile.copy() if rises else self._profile
        profile[idle_from:remade_at] -= value.nbytes
        for start, stop, size in rises:
            profile[start:stop] += size
        if any(profile[start:stop].max() > max(target, profile[self._position]) for start, stop, _ in rises):
            return
        self._profile = profile
        self._dropped[value] = recomputation
        for other in needed:
            self._next_read[other] = min(self._next_read[other], remade_at)
            self._last_read[other] = max(self._last_read[other], remade_at)


def _idle_from(life: Life, at: int) -> int:
    """Return the position just after the value's last use before `at`."""
    earlier = bisect_left(life.reads, at)
    return (life.reads[earlier - 1] if earlier else life.born) + 1

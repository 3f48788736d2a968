"""Lowering a graph's peak by dropping values that are idle there, and making them again when they are next read.

One mechanism gathers a weight again for backward and recomputes an activation. Random numbers are a pure function of
their position, so they come out the same.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from shardwise.compiler.schedule.work import Work, is_border
from shardwise.compiler.spmd.copying import Copier
from shardwise.compiler.spmd.liveness import Life, lifetimes, memory_profile
from shardwise.compiler.spmd.program import CollectiveOp, Program
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value

_MOST_ROUNDS = 6
_MOST_NODES = 200  # In the making of one value.
_SMALLEST_SHARE = 1e-4  # Of the peak. A smaller value is not worth dropping.


def recomputed(program: Program, work: Work, fuses: bool, target: float) -> Program:
    """An unscheduled program whose temporaries take at most `target` bytes, or as few as could be reached."""
    for _ in range(_MOST_ROUNDS):
        peak = _Peak(program.graph, work, fuses)
        if peak.bytes <= target or not peak.drop_until(target):
            break
        program = program.with_graph(*peak.rewritten())
    return program


class _Recipe(NamedTuple):
    seconds: float
    needs: list[Value]  # Other values that are held at the peak.


class _Peak:
    def __init__(self, graph: Graph, work: Work, fuses: bool) -> None:
        self._graph, self._work = graph, work
        lives = lifetimes(graph, fuses)
        self._profile = memory_profile(lives, len(graph.nodes))
        self._at = at = int(self._profile.argmax())
        self.bytes = self._profile[at]
        self._held = {value: life for value, life in lives.items() if life.born < at <= life.reads[-1]}
        self._next_read = {value: life.reads[bisect_left(life.reads, at)] for value, life in self._held.items()}
        self._last_read = {value: life.reads[-1] for value, life in self._held.items()}
        self._dropped: dict[Value, _Recipe] = {}

    def drop_until(self, target: float) -> bool:
        """Those that free most for each second of work go first, and of equal ones those that are idle longest."""
        recipes = {
            value: recipe
            for value in self._held
            if value.nbytes > _SMALLEST_SHARE * self.bytes and self._next_read[value] > self._at
            if self._last_read[value] < len(self._graph.nodes) and (recipe := self._recipe(value))
        }
        for value in sorted(recipes, key=lambda v: (np.float32(recipes[v].seconds / v.nbytes), self._held[v].born)):
            self._try_to_drop(value, recipes[value], target)
            if self._profile[self._at] <= target:
                break
        return bool(self._dropped)

    def rewritten(self) -> tuple[Graph, dict[Value, Value]]:
        copier, nodes = Copier(), self._graph.nodes
        for node in nodes[: self._at]:
            copier.copy(node)
        # Views and fused results have no memory, and are stale if what they read is dropped.
        stale = set(self._dropped)
        for node in nodes[: self._at]:
            if not stale.isdisjoint(node.operands):
                stale.update(value for value in node.values if value not in self._held)
        gone = {value for node in nodes[: self._at] for value in node.values if value not in self._held} | stale

        def remade(value: Value) -> Value:
            if value in gone:
                assert value.node is not None
                kept = {other: copier.latest(other) for other in value.node.values if other not in gone}
                node = copier.copy(value.node, remade)
                if isinstance(node.op, CollectiveOp):
                    node.op = node.op._replace(is_repeat=True)
                copier.copies.update(kept)
                gone.difference_update(value.node.values)
            return copier.latest(value)

        for node in nodes[self._at :]:
            copier.copy(node, lambda value: remade(value) if value in stale else copier.latest(value))
        return copier.graph_like(self._graph).pruned(), copier.copied_from

    def _recipe(self, value: Value) -> _Recipe | None:
        nodes: dict[Node | None, None] = {value.node: None}
        needs: dict[Value, None] = {}
        waiting = [value.node]
        while waiting:
            node = waiting.pop()
            if node is None or is_border(node) or node.op is ops.patch or len(nodes) > _MOST_NODES:
                return None
            for operand in node.operands:
                if operand in self._held:
                    needs[operand] = None
                elif operand.node is not None and operand.node not in nodes:
                    nodes[operand.node] = None
                    waiting.append(operand.node)
        return _Recipe(sum(self._work.seconds(node) for node in nodes if node), list(needs))

    def _try_to_drop(self, value: Value, recipe: _Recipe, target: float) -> None:
        """What it needs must then be there when it is next read: held for longer, or made again sooner."""
        back = self._next_read[value]
        idle_from = _idle_from(self._held[value], self._at)
        rises, needed, waiting = [], set(), list(recipe.needs)
        while waiting:
            other = waiting.pop()
            if other not in needed:
                needed.add(other)
                if other in self._dropped and self._next_read[other] > back:
                    rises.append((back, self._next_read[other], other.nbytes))
                    waiting += self._dropped[other].needs
                if self._last_read[other] < back:
                    rises.append((self._last_read[other] + 1, back + 1, other.nbytes))
        if 2 * sum((stop - start) * size for start, stop, size in rises) > (back - idle_from) * value.nbytes:
            return
        profile = self._profile.copy() if rises else self._profile
        profile[idle_from:back] -= value.nbytes
        for start, stop, size in rises:
            profile[start:stop] += size
        if any(profile[start:stop].max() > max(target, profile[self._at]) for start, stop, _ in rises):
            return
        self._profile, self._dropped[value] = profile, recipe
        for other in needed:
            self._next_read[other] = min(self._next_read[other], back)
            self._last_read[other] = max(self._last_read[other], back)


def _idle_from(life: Life, at: int) -> int:
    earlier = bisect_left(life.reads, at)
    return (life.reads[earlier - 1] if earlier else life.born) + 1

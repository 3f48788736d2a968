"""A lower bound on a Problem, and how far above it each choice must put a solution.

This is coordinate ascent on the dual of the solver's linear program. Cost is only ever moved, between a variable and
its links and between the readers that share a transfer, so the bound holds after any number of sweeps.
"""

import time
from typing import NamedTuple

import numpy as np

from shardwise.compiler.search.problem import Problem

_MOST_SWEEPS, _SWEEPS_BETWEEN_CHECKS, _LEAST_GAIN = 400, 20, 3e-4


class Relaxed(NamedTuple):
    """A solution that makes a choice, or has a pair, costs at least `bound` plus that one's slack."""

    bound: float
    choice_slack: np.ndarray  # For all variables' choices, in order.
    pair_slack: np.ndarray  # For the pairs of all links' readers, in order.


def relax(problem: Problem, ceiling: float, deadline: float) -> Relaxed:
    """Stops early once the bound reaches `ceiling`, or the clock `deadline`."""
    dual = _Dual(problem, ceiling)
    bound = dual.bound()
    for _ in range(_MOST_SWEEPS // _SWEEPS_BETWEEN_CHECKS):
        for _ in range(_SWEEPS_BETWEEN_CHECKS):
            dual.spread_over_links()
            dual.even_out_shares()
            dual.collect_in_variables()
        before, bound = bound, dual.bound()
        if bound - before <= _LEAST_GAIN * bound or bound >= ceiling or time.monotonic() > deadline:
            break
    return Relaxed(bound, *dual.slacks())


class _Groups:
    """Positions in an array, grouped by a label from 0 to `count`."""

    def __init__(self, labels: np.ndarray, count: int, empty: float) -> None:
        self.labels, self._count, self._empty = labels, count, empty
        self._order = None if np.all(labels[:-1] <= labels[1:]) else np.argsort(labels, kind="stable")
        self._present, self._starts = np.unique(np.sort(labels), return_index=True)

    def least(self, values: np.ndarray) -> np.ndarray:
        found = np.full(self._count, self._empty)
        found[self._present] = np.minimum.reduceat(values if self._order is None else values[self._order], self._starts)
        return found

    def total(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.labels, values, self._count)


class _Dual:
    """An edge joins a link's maker to one reader. A slot is one state at one end of an edge."""

    def __init__(self, problem: Problem, ceiling: float) -> None:
        starts = np.cumsum([0, *map(len, problem.own)])
        columns: dict[str, list[np.ndarray]] = {name: [] for name in ("cost", "edge", "cell", "maker", "reader")}
        slots, choices = [], []
        slot_count = cell_count = 0
        for link in problem.links:
            for reader, (s, t) in zip(link.readers, link.pairs(), strict=True):
                columns["cost"].append(link.weight * link.matrix[s, t])
                columns["edge"].append(np.full(len(s), len(columns["edge"])))
                columns["cell"].append(cell_count + s * link.matrix.shape[1] + t)
                for name, end, states, count in zip(
                    ("maker", "reader"), (link.maker, reader), (s, t), link.matrix.shape, strict=True
                ):
                    columns[name].append(slot_count + states)
                    slots.append(slot_count + end.states)
                    choices.append(starts[end.variable] + np.arange(len(end.states)))
                    slot_count += count
            cell_count += link.matrix.size
        cost, edge, cell, maker, reader_slot = map(np.concatenate, columns.values())
        never = 4 * ceiling or 1.0  # As good as infinite, and safe in arithmetic.
        self._edges = _Groups(edge, len(columns["edge"]), never)
        self._ends = _Groups(maker, slot_count, never), _Groups(reader_slot, slot_count, never)
        self._slots = _Groups(np.concatenate(slots), slot_count, 0.0)
        self._choices = _Groups(np.concatenate(choices), starts[-1], 0.0)
        self._variables = _Groups(np.repeat(np.arange(len(problem.own)), np.diff(starts)), len(problem.own), 0.0)
        self._is_maker = np.zeros(slot_count, dtype=bool)
        self._is_maker[np.concatenate(slots[::2])] = True
        self._degrees = np.bincount(self._choices.labels)[self._choices.labels]

        sharers = np.bincount(cell)[cell]
        self._pairs = np.minimum(cost, never) / sharers
        self._shared = np.nonzero((sharers > 1) & (cost > 0))[0]
        distinct, labels = np.unique(cell[self._shared], return_inverse=True)
        self._cells = _Groups(labels, len(distinct), 0.0)
        self._shares, self._sharers = self._pairs[self._shared], sharers[self._shared]
        self._own = np.minimum(np.concatenate(problem.own), never)

    def bound(self) -> float:
        return float(self._variables.least(self._own).sum() + self._edges.least(self._pairs).sum())

    def spread_over_links(self) -> None:
        moved = self._slots.least(self._own_slack()[self._choices.labels] / self._degrees)
        self._own -= self._choices.total(moved[self._slots.labels])
        self._pairs += moved[self._ends[0].labels] + moved[self._ends[1].labels]

    def even_out_shares(self) -> None:
        """Of a transfer that several readers could use, those that would not use it anyway pay less."""
        cells, values = self._cells, self._pairs[self._shared]
        excess = values - cells.total(values)[cells.labels] / self._sharers
        given, wanted = np.clip(excess, 0, self._shares), np.maximum(-excess, 0)
        change = wanted * (cells.total(given) / np.maximum(cells.total(wanted), 1e-300))[cells.labels] - given
        self._shares += change
        self._pairs[self._shared] = values + change

    def collect_in_variables(self) -> None:
        moved = np.zeros(len(self._is_maker))
        for side, share in ((0, 0.5), (1, 1.0), (0, 1.0)):
            least = share * self._ends[side].least(self._pairs)
            self._pairs -= least[self._ends[side].labels]
            moved += np.where(self._is_maker != bool(side), least, 0)
        self._own += self._choices.total(moved[self._slots.labels])

    def slacks(self) -> tuple[np.ndarray, np.ndarray]:
        own = self._own_slack()
        of_slot = self._slots.least(own[self._choices.labels])
        pairs = self._pairs - self._edges.least(self._pairs)[self._edges.labels]
        return own, pairs + np.maximum(*(of_slot[end.labels] for end in self._ends))

    def _own_slack(self) -> np.ndarray:
        return self._own - self._variables.least(self._own)[self._variables.labels]

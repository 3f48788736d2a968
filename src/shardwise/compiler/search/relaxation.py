"""A lower bound on the cost of a `Problem`, and how far above that bound each choice must put a solution.

This is coordinate ascent on the dual of the linear program in `solver.py`. A solution costs at least the sum of every
variable's cheapest choice and every reader's cheapest pair. Moving cost between a variable and its links, or between
the readers that share a collective, changes no solution's total but can raise that sum. So the bound holds after any
number of sweeps.
"""

import time
from typing import NamedTuple

import numpy as np

from shardwise.compiler.search.problem import Problem

_MOST_SWEEPS = 400
_SWEEPS_BETWEEN_CHECKS = 20
_LEAST_GAIN = 3e-4  # The ascent stops once the bound rises by a smaller share than this between two checks.


class Relaxed(NamedTuple):
    """A lower bound. A solution that makes some choice, or uses some pair, costs at least `bound` plus its slack."""

    bound: float
    choice_slack: np.ndarray  # For all variables' choices, in order.
    pair_slack: np.ndarray  # For the pairs of all links' readers, in order.


def relax(problem: Problem, ceiling: float, deadline: float) -> Relaxed:
    """Raise the bound until it stalls or reaches `ceiling`, or `time.monotonic()` passes `deadline`."""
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
    """The positions of an array, grouped by a label from 0 to `count`. `empty` is the minimum of an empty group."""

    def __init__(self, labels: np.ndarray, count: int, empty: float) -> None:
        self.labels = labels
        self._count = count
        self._empty = empty
        self._order = None if np.all(labels[:-1] <= labels[1:]) else np.argsort(labels, kind="stable")
        self._present, self._starts = np.unique(np.sort(labels), return_index=True)

    def least(self, values: np.ndarray) -> np.ndarray:
        """Return the minimum of each group."""
        found = np.full(self._count, self._empty)
        found[self._present] = np.minimum.reduceat(values if self._order is None else values[self._order], self._starts)
        return found

    def total(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of each group."""
        return np.bincount(self.labels, values, self._count)


class _Dual:
    """The costs of a problem in flat arrays, which the sweeps move about.

    `_own` has the cost of each choice, and `_pairs` that of each pair. An edge joins a link's maker to one reader. A
    slot is one state at one end of an edge. A cell is one entry of a link's matrix, which the edges of that link share.
    """

    def __init__(self, problem: Problem, ceiling: float) -> None:
        starts = np.cumsum([0, *map(len, problem.own)])
        columns: dict[str, list[np.ndarray]] = {name: [] for name in ("cost", "edge", "cell", "maker", "reader")}
        slots, choices = [], []  # For each end of each edge: the slot of each choice, and that choice's index.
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

        # A cell is paid for once however many readers use it, so its cost starts out divided equally among them.
        sharers = np.bincount(cell)[cell]
        self._pairs = np.minimum(cost, never) / sharers
        self._shared = np.nonzero((sharers > 1) & (cost > 0))[0]
        distinct, labels = np.unique(cell[self._shared], return_inverse=True)
        self._cells = _Groups(labels, len(distinct), 0.0)
        self._shares = self._pairs[self._shared]
        self._sharers = sharers[self._shared]
        self._own = np.minimum(np.concatenate(problem.own), never)

    def bound(self) -> float:
        """Return the current lower bound."""
        return float(self._variables.least(self._own).sum() + self._edges.least(self._pairs).sum())

    def spread_over_links(self) -> None:
        """Move what each choice costs above its variable's cheapest onto the pairs of its edges, in equal parts."""
        moved = self._slots.least(self._own_slack()[self._choices.labels] / self._degrees)
        self._own -= self._choices.total(moved[self._slots.labels])
        self._pairs += moved[self._ends[0].labels] + moved[self._ends[1].labels]

    def even_out_shares(self) -> None:
        """Shift a shared cell's cost from the readers whose pair is dear anyway to those whose pair is cheap."""
        cells, values = self._cells, self._pairs[self._shared]
        excess = values - cells.total(values)[cells.labels] / self._sharers
        given, wanted = np.clip(excess, 0, self._shares), np.maximum(-excess, 0)
        change = wanted * (cells.total(given) / np.maximum(cells.total(wanted), 1e-300))[cells.labels] - given
        self._shares += change
        self._pairs[self._shared] = values + change

    def collect_in_variables(self) -> None:
        """Move the cost that all the pairs of a slot have in common back onto the choices that lead to that slot."""
        moved = np.zeros(len(self._is_maker))
        for side, share in ((0, 0.5), (1, 1.0), (0, 1.0)):  # Side 0 is the maker's, which first takes only half.
            least = share * self._ends[side].least(self._pairs)
            self._pairs -= least[self._ends[side].labels]
            moved += np.where(self._is_maker != bool(side), least, 0)
        self._own += self._choices.total(moved[self._slots.labels])

    def slacks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `Relaxed.choice_slack` and `Relaxed.pair_slack`."""
        own = self._own_slack()
        of_slot = self._slots.least(own[self._choices.labels])
        pairs = self._pairs - self._edges.least(self._pairs)[self._edges.labels]
        return own, pairs + np.maximum(*(of_slot[end.labels] for end in self._ends))

    def _own_slack(self) -> np.ndarray:
        return self._own - self._variables.least(self._own)[self._variables.labels]

"""Solving a Problem with HiGHS.

    minimise    sum own[v][i] x[v,i]  +  sum over links  weight matrix[s,t] y[s,t]
    subject to  sum_i x[v,i] = 1                                     for each variable v
                sum_t e[r,s,t] = sum of x[maker,i] with state s      for each reader r of a link
                sum_s e[r,s,t] = sum of x[r,j] with state t
                y[s,t] >= e[r,s,t]                                   (y is e where a link has one reader)
                x binary;  e, y >= 0, and 0 where the cost is infinite

The linear relaxation is usually whole already, so it is tried first.
"""

import time
from typing import NamedTuple

import highspy
import numpy as np

from shardwise.planner.problem import Link, Problem, Reader, folded, repeated_classes, simplified

COLUMN_BUDGET = 15_000  # A larger problem is folded, so that repeated layers share variables.
_FOLDS = ((2, 2), (2, 1), (1, 1))
_RELATIVE_GAP = 1e-3
_COST_SCALE = 1e5  # What the all-replicated plan costs in the solver's units, far above its tolerances.


class Solution(NamedTuple):
    choices: list[int]
    cost: float
    gap: float  # How much cheaper the best solution of the folded problem may be, as a share of `cost`.


def solve(problem: Problem, seconds: float, relative_gap: float = _RELATIVE_GAP) -> Solution:
    whole = small = simplified(problem)
    classes = list(range(len(whole.own)))
    for rounds, period in _FOLDS:
        if small.size > COLUMN_BUDGET:
            classes = repeated_classes(whole, rounds, period)
            small = folded(whole, classes)
    choices, cost, gap = _solve_exactly(small, seconds, relative_gap)
    return Solution([choices[group] for group in classes], cost, gap)


def _solve_exactly(problem: Problem, seconds: float, relative_gap: float) -> Solution:
    if not problem.links:
        best = [int(costs.argmin()) for costs in problem.own]
        return Solution(best, problem.cost(best), 0)
    deadline = time.monotonic() + seconds
    best = [0] * len(problem.own)
    cost, bound = problem.cost(best), 0.0
    scale = _COST_SCALE / (cost or 1)
    program = _Program(problem)
    highs = program.highs(scale)
    highs.setOptionValue("mip_rel_gap", relative_gap)
    for whole_numbers in (False, True):
        if whole_numbers:
            count = program.starts[-1]
            highs.changeColsIntegrality(count, np.arange(count, dtype=np.int32), np.ones(count, dtype=np.uint8))
        highs.setOptionValue("time_limit", max(deadline - time.monotonic(), 0.01))
        highs.run()
        values = np.array(highs.getSolution().col_value)[: program.starts[-1]]
        if len(values):
            rounded = [int(shares.argmax()) for shares in np.split(values, program.starts[1:-1])]
            if (rounded_cost := problem.cost(rounded)) < cost:
                best, cost = rounded, rounded_cost
        if whole_numbers:
            bound = max(bound, highs.getInfo().mip_dual_bound / scale)
        elif highs.getModelStatus() == highspy.HighsModelStatus.kOptimal:
            bound = highs.getInfo().objective_function_value / scale
        if cost - bound <= (relative_gap + 1e-9) * cost:
            break
    return Solution(best, cost, max(1 - bound / cost, 0) if cost else 0)


class _Program:
    """The columns and rows written out at the head of this file."""

    def __init__(self, problem: Problem) -> None:
        self.starts = np.cumsum([0, *map(len, problem.own)])
        self._costs: list[np.ndarray] = []
        self._bounds: list[np.ndarray] = []
        self._entries: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._column_count = self._row_count = 0
        for costs in problem.own:
            self._add(self._rows(1, 1, 1), self._columns(costs), 1)
        for link in problem.links:
            self._add_link(link)

    def highs(self, scale: float) -> highspy.Highs:
        costs, bounds = np.concatenate(self._costs), np.concatenate(self._bounds)
        rows, columns, values = (np.concatenate(part) for part in zip(*self._entries, strict=True))
        order = np.argsort(columns, kind="stable")
        allowed = np.isfinite(costs)
        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = len(costs), len(bounds)
        model.col_cost_ = np.minimum(np.where(allowed, costs, 0) * scale, 1e4 * _COST_SCALE)
        model.col_lower_, model.col_upper_ = np.zeros(len(costs)), allowed.astype(float)
        model.row_lower_, model.row_upper_ = bounds[:, 0], bounds[:, 1]
        model.a_matrix_.start_ = np.searchsorted(columns[order], np.arange(len(costs) + 1))
        model.a_matrix_.index_, model.a_matrix_.value_ = rows[order], values[order]
        highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.passModel(model)
        return highs

    def _add_link(self, link: Link) -> None:
        costs = link.weight * link.matrix
        paid = np.full(costs.shape, -1)
        shared = len(link.readers) > 1
        for reader in link.readers:
            pairs = np.zeros(costs.shape, dtype=bool)
            same = reader.variable == link.maker.variable
            pairs[link.maker.states if same else link.maker.states[:, None], reader.states] = True
            s, t = np.nonzero(pairs & np.isfinite(costs))
            e = self._columns(np.zeros(len(s)) if shared else costs[s, t])
            if same:  # One variable decides both states, so each pair is tied to the choices that give it.
                width = costs.shape[1]
                self._match(Reader(reader.variable, link.maker.states * width + reader.states), s * width + t, e)
            else:
                self._match(link.maker, s, e)
                self._match(reader, t, e)
            if shared:
                s, t, e = (array[costs[s, t] > 0] for array in (s, t, e))
                new = paid[s, t] < 0
                paid[s[new], t[new]] = self._columns(costs[s[new], t[new]])
                rows = self._rows(len(e), 0, np.inf)
                self._add(rows, paid[s, t], 1)
                self._add(rows, e, -1)

    def _match(self, end: Reader, states: np.ndarray, columns: np.ndarray) -> None:
        """For each state of `end`: the `columns` with that state add up to the choices with it."""
        distinct, index = np.unique(end.states, return_inverse=True)
        rows = self._rows(len(distinct), 0, 0)
        self._add(rows[np.searchsorted(distinct, states)], columns, 1)
        self._add(rows[index], self.starts[end.variable] + np.arange(len(index)), -1)

    def _columns(self, costs: np.ndarray) -> np.ndarray:
        self._costs.append(costs)
        self._column_count += len(costs)
        return np.arange(self._column_count - len(costs), self._column_count)

    def _rows(self, count: int, lower: float, upper: float) -> np.ndarray:
        self._bounds.append(np.tile([float(lower), upper], (count, 1)))
        self._row_count += count
        return np.arange(self._row_count - count, self._row_count)

    def _add(self, rows: np.ndarray, columns: np.ndarray, value: float) -> None:
        self._entries.append((np.broadcast_to(rows, columns.shape), columns, np.full(len(columns), float(value))))

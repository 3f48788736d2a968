"""Solving a `Problem` as an integer program, with HiGHS.

`x[v,i]` says that variable v takes choice i. `e[r,s,t]` says that a link's maker is in state s while its reader r is in
state t; such an (s, t) is called a pair. `y[s,t]` says that some reader of the link needs that pair, so it is paid for.

    minimise    sum own[v][i] x[v,i]  +  sum over links  weight matrix[s,t] y[s,t]
    subject to  sum_i x[v,i] = 1                                     for each variable v
                sum_t e[r,s,t] = sum of x[maker,i] with state s      for each reader r of a link
                sum_s e[r,s,t] = sum of x[r,j] with state t
                y[s,t] >= e[r,s,t]                                   (y is e where a link has one reader)
                x binary;  e, y >= 0, and 0 where the cost is infinite

Most columns are hopeless, so HiGHS first gets only those that `relax` ranks best, and more if that bound leaves room
for a better answer. The linear relaxation's answer is usually integral already, so it is tried before branching.
"""

import math
import time
from typing import NamedTuple

import highspy
import numpy as np

from shardwise.compiler.search.problem import CostLink, Endpoint, Problem, fold_classes, repeated_classes, simplify
from shardwise.compiler.search.relaxation import relax

COLUMN_BUDGET = 15_000  # A larger problem is folded, so that repeated layers share variables.
_FOLDS = ((3, 2), (3, 1), (2, 1))  # The `rounds` and `period` of `repeated_classes`, from the mildest folding on.
_FIRST_PAIRS_PER_READER = 4  # How many pairs HiGHS gets at first.
_GROWTH = 3  # Each further attempt gets so many times more.
_RELATIVE_GAP = 1e-3  # A solution that is proved to be this near the best is good enough.
# Branching is slow, so it is not used to chase gains that are far below the cost model's error.
_BRANCHING_GAPS = 20  # It stops at this multiple of the relative gap,
_BRANCHING_SECONDS = 4.0  # or after this time.
_COST_SCALE = 1e5  # What the best plan so far costs in the solver's units, far above its tolerances.


class Solution(NamedTuple):
    """A choice for each variable, and what they cost together."""

    choices: list[int]
    cost: float
    bound: float  # No solution of the folded problem costs less.
    timed_out: bool = False


def solve(problem: Problem, seconds: float, ceiling: float = math.inf, relative_gap: float = _RELATIVE_GAP) -> Solution:
    """Return the best solution found in `seconds`. If none can cost less than `ceiling`, it may be any valid one."""
    deadline = time.monotonic() + seconds
    whole = small = simplify(problem)
    classes = list(range(len(whole.own)))
    for rounds, period in _FOLDS:
        if small.size > COLUMN_BUDGET:
            classes = repeated_classes(whole, rounds, period)
            small = fold_classes(whole, classes)
    solution = _solve_folded(small, deadline, ceiling, relative_gap)
    return solution._replace(choices=[solution.choices[group] for group in classes])


def _solve_folded(problem: Problem, deadline: float, ceiling: float, relative_gap: float) -> Solution:
    """Start from the relaxation's answer, and give HiGHS more and more pairs until the bound shows that it is done."""
    if not problem.links:
        best = [int(costs.argmin()) for costs in problem.own]
        return Solution(best, problem.cost(best), problem.cost(best))
    best = [0] * len(problem.own)
    relaxed = relax(problem, min(problem.cost(best), ceiling), deadline)
    starts = np.cumsum([0, *map(len, problem.own)])
    best = min(best, _best_choices(-relaxed.choice_slack, starts), key=problem.cost)
    cost, bound = problem.cost(best), relaxed.bound
    slacks = np.append(np.sort(relaxed.pair_slack), np.inf)
    count = _FIRST_PAIRS_PER_READER * sum(len(link.readers) for link in problem.links)
    while bound < min(cost, ceiling) * (1 - relative_gap - 1e-9):
        goal = min(cost, ceiling)
        if time.monotonic() > deadline:
            return Solution(best, cost, bound, timed_out=True)
        # A solution that uses a pair with more slack than `limit` costs more than `relaxed.bound + limit`.
        limit = min(slacks[min(count, len(slacks) - 1)], goal - relaxed.bound)
        program = _IntegerProgram(problem, relaxed.pair_slack <= limit + 1e-9 * goal, best)
        best, bound_within = program.solve(deadline, goal, relative_gap)
        before, cost = cost, problem.cost(best)
        bound = max(bound, min(bound_within, relaxed.bound + limit))
        # Beyond the budget, a larger program would take long only to prove what more columns no longer improve.
        has_stalled = cost > before * (1 - relative_gap) and count * _GROWTH > COLUMN_BUDGET // 2
        if (has_stalled or limit >= goal - relaxed.bound) and time.monotonic() < deadline:
            break
        count *= _GROWTH
    return Solution(best, cost, min(bound, cost))


def _best_choices(scores: np.ndarray, starts: np.ndarray) -> list[int]:
    """Pick each variable's choice with the highest score. `starts` says where each variable's scores begin."""
    return [int(own.argmax()) for own in np.split(scores[: starts[-1]], starts[1:-1])]


class _IntegerProgram:
    """The program at the head of this file, restricted to the `kept` pairs and those of a `known` solution.

    `kept` is a mask over the pairs of all links' readers, in order.
    """

    def __init__(self, problem: Problem, kept: np.ndarray, known: list[int]) -> None:
        self._problem = problem
        self._known = known
        self.starts = np.cumsum([0, *map(len, problem.own)])
        self._costs: list[np.ndarray] = []
        self._bounds: list[np.ndarray] = []
        self._entries: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._column_count = self._row_count = 0
        for costs in problem.own:
            self._add_entries(self._new_rows(1, 1, 1), self._new_columns(costs), 1)
        for link in problem.links:
            pairs = []
            for reader, (s, t) in zip(link.readers, link.pairs(), strict=True):
                known_row = link.maker.states[known[link.maker.variable]]
                known_column = reader.states[known[reader.variable]]
                chosen = kept[: len(s)] | ((s == known_row) & (t == known_column))
                kept = kept[len(s) :]
                pairs.append((s[chosen], t[chosen]))
            self._add_link(link, pairs)

    def solve(self, deadline: float, goal: float, relative_gap: float) -> tuple[list[int], float]:
        """Return the best choices found, and a lower bound for solutions that use only these pairs.

        A solution that costs `goal` or more is not looked for.
        """
        best = self._known
        bound = 0.0
        scale = _COST_SCALE / goal
        highs = self._highs(scale)
        highs.setOptionValue("mip_rel_gap", relative_gap * _BRANCHING_GAPS)
        for is_integral in (False, True):
            if is_integral:
                deadline = min(deadline, time.monotonic() + _BRANCHING_SECONDS)
                count = self.starts[-1]
                highs.changeColsIntegrality(count, np.arange(count, dtype=np.int32), np.ones(count, dtype=np.uint8))
            highs.setOptionValue("time_limit", max(deadline - time.monotonic(), 0.01))
            highs.run()
            values = np.array(highs.getSolution().col_value)
            if len(values):
                best = min(best, _best_choices(values, self.starts), key=self._problem.cost)
            if is_integral:
                bound = max(bound, highs.getInfo().mip_dual_bound / scale)
            elif highs.getModelStatus() == highspy.HighsModelStatus.kOptimal:
                bound = highs.getInfo().objective_function_value / scale
            if bound >= min(self._problem.cost(best), goal) * (1 - relative_gap * _BRANCHING_GAPS - 1e-9):
                break
        return best, bound

    def _highs(self, scale: float) -> highspy.Highs:
        """Pass the program to a new instance of HiGHS, with its costs multiplied by `scale`."""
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

    def _add_link(self, link: CostLink, pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
        """Add the columns `e` and `y` of one link, and their constraints."""
        costs = link.weight * link.matrix
        paid = np.full(costs.shape, -1)  # The column `y` of each pair, once it has one.
        shared = len(link.readers) > 1
        for reader, (s, t) in zip(link.readers, pairs, strict=True):
            e = self._new_columns(np.zeros(len(s)) if shared else costs[s, t])
            if reader.variable == link.maker.variable:  # Each pair is then tied to the choices that give it.
                width = costs.shape[1]
                self._match(Endpoint(reader.variable, link.maker.states * width + reader.states), s * width + t, e)
            else:
                self._match(link.maker, s, e)
                self._match(reader, t, e)
            if shared:
                s, t, e = (array[costs[s, t] > 0] for array in (s, t, e))
                new = paid[s, t] < 0
                paid[s[new], t[new]] = self._new_columns(costs[s[new], t[new]])
                rows = self._new_rows(len(e), 0, np.inf)
                self._add_entries(rows, paid[s, t], 1)
                self._add_entries(rows, e, -1)

    def _match(self, end: Endpoint, states: np.ndarray, columns: np.ndarray) -> None:
        """Require, for each state of `end`, that the `columns` with that state add up to the choices that give it."""
        distinct, index = np.unique(end.states, return_inverse=True)
        rows = self._new_rows(len(distinct), 0, 0)
        self._add_entries(rows[np.searchsorted(distinct, states)], columns, 1)
        self._add_entries(rows[index], self.starts[end.variable] + np.arange(len(index)), -1)

    def _new_columns(self, costs: np.ndarray) -> np.ndarray:
        """Add a column for each cost, and return their indices."""
        self._costs.append(costs)
        self._column_count += len(costs)
        return np.arange(self._column_count - len(costs), self._column_count)

    def _new_rows(self, count: int, lower: float, upper: float) -> np.ndarray:
        """Add `count` constraints with these bounds, and return their indices."""
        self._bounds.append(np.tile([float(lower), upper], (count, 1)))
        self._row_count += count
        return np.arange(self._row_count - count, self._row_count)

    def _add_entries(self, rows: np.ndarray, columns: np.ndarray, value: float) -> None:
        self._entries.append((np.broadcast_to(rows, columns.shape), columns, np.full(len(columns), float(value))))

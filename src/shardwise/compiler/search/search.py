"""Finding the cheapest sharding of a task over some meshes."""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.search.choices import Choices
from shardwise.compiler.search.costs import Costs
from shardwise.compiler.search.cuts import CandidateCuts
from shardwise.compiler.search.hardware import Hardware
from shardwise.compiler.search.pricing import Pricer, Prices, Timing
from shardwise.compiler.search.problem import Problem
from shardwise.compiler.search.solver import Solution, solve
from shardwise.compiler.search.task import Sharding, Task
from shardwise.errors import PlanError
from shardwise.ir.graph import Node
from shardwise.ir.layout.mesh import Mesh

_SIMPLER_MESH_MARGIN = 0.99  # A later mesh, which has more axes, must win by more than the cost model's noise.
_HIDDEN_PRICE = 0.2  # The part of its time that a transfer is charged if compute hides it.
_HIDING_SHARE = 0.8  # The part of a step's compute that can hide transfers.


class Found(NamedTuple):
    sharding: Sharding
    cost: float
    gap: float  # How much cheaper the best sharding may be, as a share of `cost`.
    timed_out: bool


class Search:
    """`seconds` is the solver's time for all calls of `cheapest` together."""

    def __init__(
        self, task: Task, meshes: list[Mesh], hardware: Hardware, factors_of: Callable[[Node], Factors], seconds: float
    ) -> None:
        self._seconds, self._overlaps = seconds, hardware.overlaps
        self._pricers, refusals = [], []
        timing = Timing(task, factors_of)
        cuts_from = cache(partial(CandidateCuts, task.graph, factors_of))
        for mesh in meshes:
            try:
                choices = Choices(task, mesh, factors_of, cuts_from)
                self._pricers.append(Pricer(choices, Costs(hardware, mesh), timing))
            except PlanError as error:  # A pin may fit only some of the meshes.
                refusals.append(error)
        if not self._pricers:
            raise refusals[0]

    def cheapest(self, prices: Prices) -> Found:
        """The price of hidden transfers is set here."""
        cost, self._gap, self._timed_out = math.inf, 0.0, False
        for pricer in self._pricers:
            ceiling = cost * _SIMPLER_MESH_MARGIN
            on_mesh, picks = self._cheapest_on(pricer, prices, ceiling)
            if on_mesh < ceiling:
                cost, best = on_mesh, (pricer.choices, picks)
        return Found(best[0].sharding(best[1]), float(cost), float(self._gap), self._timed_out)

    def _cheapest_on(self, pricer: Pricer, prices: Prices, ceiling: float) -> tuple[float, list[int]]:
        """The solver adds costs up, but compute hides only so much. So it tries transfers both cheap and dear."""
        cheap = pricer.problem(prices._replace(hidden=_HIDDEN_PRICE if self._overlaps else 1))
        first = self._solve(cheap, ceiling)
        if not self._overlaps or first.cost >= ceiling:
            return first.cost, first.choices
        dear = pricer.problem(prices._replace(hidden=1))

        def with_what_shows(picks: list[int]) -> tuple[float, list[int]]:
            low, hides = cheap.cost(picks), _HIDING_SHARE * pricer.compute_seconds(picks)
            return max(low, dear.cost(picks) - (1 - _HIDDEN_PRICE) * hides), picks

        found = with_what_shows(first.choices)
        if found[0] * _SIMPLER_MESH_MARGIN <= first.cost:
            return found
        return min(found, with_what_shows(self._solve(dear, math.inf).choices))

    def _solve(self, problem: Problem, ceiling: float) -> Solution:
        began = time.monotonic()
        solution = solve(problem, self._seconds / 2, ceiling)
        self._seconds -= time.monotonic() - began
        self._gap = max(self._gap, 1 - solution.bound / min(solution.cost, ceiling) if solution.cost else 0)
        self._timed_out |= solution.timed_out
        return solution

"""Finding the cheapest sharding of a task, over several candidate meshes."""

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
_HIDDEN_PRICE = 0.2  # The share of its time that a collective is charged if compute hides it.
_HIDING_SHARE = 0.8  # The share of a step's compute that can hide collectives.


class SearchResult(NamedTuple):
    """A sharding, with its cost at the prices that it was found for."""

    sharding: Sharding
    cost: float
    gap: float  # How much cheaper the best sharding may be, as a share of `cost`.
    timed_out: bool


class Search:
    """The search for one task. It can be repeated at different `Prices`, and reuses what does not depend on them.

    `seconds` is the solver's time limit for all calls of `cheapest` together.
    """

    def __init__(
        self, task: Task, meshes: list[Mesh], hardware: Hardware, factors_of: Callable[[Node], Factors], seconds: float
    ) -> None:
        self._seconds = seconds
        self._overlaps = hardware.overlaps
        self._pricers: list[Pricer] = []
        refusals = []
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

    def cheapest(self, prices: Prices) -> SearchResult:
        """Find the cheapest sharding on any of the meshes. `prices.hidden` is ignored, since it is chosen here."""
        self._gap = 0.0
        self._timed_out = False
        cost = math.inf
        for pricer in self._pricers:
            ceiling = cost * _SIMPLER_MESH_MARGIN
            on_mesh, picks = self._cheapest_on_mesh(pricer, prices, ceiling)
            if on_mesh < ceiling:
                cost, best_pricer, best_picks = on_mesh, pricer, picks
        return SearchResult(best_pricer.choices.sharding(best_picks), float(cost), float(self._gap), self._timed_out)

    def _cheapest_on_mesh(self, pricer: Pricer, prices: Prices, ceiling: float) -> tuple[float, list[int]]:
        """Return the lowest cost on one mesh, and the choices that give it. A cost over `ceiling` is of no interest.

        The solver can only add costs up, but compute can hide only so much communication. So the problem is solved with
        collectives priced as hidden, and if too many would show, again at their full price.
        """
        cheap = pricer.problem(prices._replace(hidden=_HIDDEN_PRICE if self._overlaps else 1))
        first = self._solve(cheap, ceiling)
        if not self._overlaps or first.cost >= ceiling:
            return first.cost, first.choices
        full_price = pricer.problem(prices._replace(hidden=1))

        def cost_with_limited_hiding(picks: list[int]) -> tuple[float, list[int]]:
            can_hide = _HIDING_SHARE * pricer.compute_seconds(picks)
            return max(cheap.cost(picks), full_price.cost(picks) - (1 - _HIDDEN_PRICE) * can_hide), picks

        found = cost_with_limited_hiding(first.choices)
        if found[0] * _SIMPLER_MESH_MARGIN <= first.cost:
            return found
        return min(found, cost_with_limited_hiding(self._solve(full_price, math.inf).choices))

    def _solve(self, problem: Problem, ceiling: float) -> Solution:
        """Run the solver with half of the time that is left, and note how far from the best its answer may be."""
        began = time.monotonic()
        solution = solve(problem, self._seconds / 2, ceiling)
        self._seconds -= time.monotonic() - began
        if solution.cost:
            self._gap = max(self._gap, 1 - solution.bound / min(solution.cost, ceiling))
        self._timed_out |= solution.timed_out
        return solution

"""Finding the cheapest sharding of a task over some meshes."""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from shardwise.errors import PlanError
from shardwise.graph.ir import Node
from shardwise.layout.mesh import Mesh
from shardwise.planner.choices import Choices
from shardwise.planner.costs import Costs
from shardwise.planner.cuts import Cuts
from shardwise.planner.hardware import Hardware
from shardwise.planner.pricing import Pricer, Prices, Timing
from shardwise.planner.solver import solve
from shardwise.planner.task import Sharding, Task
from shardwise.rules.factors import Factors

_SIMPLER_MESH_MARGIN = 0.99  # A later mesh, which has more axes, must win by more than the cost model's noise.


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
        self._seconds = seconds
        self._pricers, refusals = [], []
        timing = Timing(task, factors_of)
        cuts_from = cache(partial(Cuts, task.graph, factors_of))
        for mesh in meshes:
            try:
                self._pricers.append(Pricer(Choices(task, mesh, factors_of, cuts_from), Costs(hardware, mesh), timing))
            except PlanError as error:  # A pin may fit only some of the meshes.
                refusals.append(error)
        if not self._pricers:
            raise refusals[0]

    def cheapest(self, prices: Prices) -> Found:
        cost, bound, timed_out = math.inf, math.inf, False
        for pricer in self._pricers:
            problem, ceiling = pricer.problem(prices), cost * _SIMPLER_MESH_MARGIN
            began = time.monotonic()
            solution = solve(problem, self._seconds / 2, ceiling)
            self._seconds -= time.monotonic() - began
            if solution.cost < ceiling:
                best, cost = (pricer.choices, solution.choices), solution.cost
            bound = min(bound, solution.bound / (1 if cost == solution.cost else _SIMPLER_MESH_MARGIN))
            timed_out |= solution.timed_out
        return Found(best[0].sharding(best[1]), float(cost), float(max(1 - bound / cost, 0)) if cost else 0, timed_out)

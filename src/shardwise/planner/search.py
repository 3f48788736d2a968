"""Finding the cheapest sharding of a task over some meshes."""

from collections.abc import Callable
from typing import NamedTuple

from shardwise.errors import PlanError
from shardwise.graph.ir import Node
from shardwise.layout.mesh import Mesh
from shardwise.planner.choices import Choices
from shardwise.planner.costs import Costs
from shardwise.planner.hardware import Hardware
from shardwise.planner.pricing import price
from shardwise.planner.solver import solve
from shardwise.planner.task import Sharding, Task
from shardwise.rules.factors import Factors

SEARCH_SECONDS = 30.0
_SIMPLER_MESH_MARGIN = 0.99  # A later mesh, which has more axes, must win by more than the cost model's noise.


class Found(NamedTuple):
    sharding: Sharding
    cost: float
    gap: float


def search(
    task: Task, meshes: list[Mesh], hardware: Hardware, factors_of: Callable[[Node], Factors], byte_price: float = 0
) -> Found:
    best: Found | None = None
    refusals = []
    for mesh in meshes:
        try:
            choices = Choices(task, mesh, factors_of)
        except PlanError as error:  # A pin may fit only some of the meshes.
            refusals.append(error)
            continue
        solution = solve(price(choices, Costs(hardware, mesh), byte_price), SEARCH_SECONDS / len(meshes))
        if best is None or solution.cost < best.cost * _SIMPLER_MESH_MARGIN:
            best = Found(choices.sharding(solution.choices), solution.cost, solution.gap)
    if best is None:
        raise refusals[0]
    return best

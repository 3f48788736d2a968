import itertools

import numpy as np
import pytest

from shardwise.compiler.search import solver
from shardwise.compiler.search.problem import CostLink, Endpoint, Problem, simplify


def random_problem(seed):
    generator = np.random.default_rng(seed)
    counts = [1, *generator.integers(2, 4, size=6)]

    def end():
        variable = generator.integers(len(counts))
        return Endpoint(variable, np.array([0, *generator.integers(3, size=counts[variable] - 1)]))

    links = []
    for _ in range(9):
        matrix = generator.choice([0, 1, 2, 5, np.inf], size=(3, 3))
        matrix[:, 0] = generator.integers(6, size=3)
        links.append(CostLink(end(), tuple(end() for _ in range(generator.integers(1, 4))), matrix))
    return Problem([generator.random(count) * 6 for count in counts], links)


@pytest.mark.parametrize("seed", range(40))
def test_the_solver_agrees_with_brute_force(seed):
    problem = random_problem(seed)
    everything = list(itertools.product(*(range(len(costs)) for costs in problem.own)))
    costs = list(map(problem.cost, everything))
    solution = solver.solve(problem, 30, relative_gap=0)
    assert problem.cost(solution.choices) == pytest.approx(min(costs))
    assert list(map(simplify(problem).cost, everything[::7])) == pytest.approx(costs[::7])


def test_a_layout_that_two_readers_want_is_paid_for_once():
    states = np.array([0, 1])
    link = CostLink(Endpoint(0, np.array([0])), (Endpoint(1, states), Endpoint(2, states)), np.array([[0.0, 3.0]]))
    solution = solver.solve(Problem([np.zeros(1), np.array([2.0, 0]), np.array([2.0, 0])], [link]), 30)
    assert (solution.choices, solution.cost) == ([0, 1, 1], 3)


def test_a_folded_chain_can_still_alternate(monkeypatch):
    states, unlike = np.array([0, 1]), np.eye(2)
    links = [CostLink(Endpoint(i, states), (Endpoint(i + 1, states),), unlike) for i in range(199)]
    monkeypatch.setattr(solver, "COLUMN_BUDGET", 100)
    assert solver.solve(Problem([np.ones(2)] * 200, links), 30).cost == 200


def test_with_no_time_the_answer_is_still_valid():
    for problem in map(random_problem, range(5)):
        solution = solver.solve(problem, 0)
        assert problem.cost(solution.choices) == pytest.approx(solution.cost)
        assert solution.cost < np.inf

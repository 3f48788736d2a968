"""Ways to force a split. The planner rightly replicates a tiny model, and a replicated plan passes every test."""

import random
from contextlib import contextmanager
from unittest import mock

import numpy as np

import shardwise as sw
from shardwise.compiler import planning
from shardwise.planner import search
from shardwise.planner.solver import Solution

FREE_LINKS = sw.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e18, link_latency=0)


@contextmanager
def random_plans(seed):
    """Steps that are first called in here get a random valid plan instead of the cheapest."""
    generator = random.Random(seed)

    def solve(problem, seconds, ceiling):
        # A reader can ask for a pending sum only if its maker, which is always an earlier variable, leaves one.
        constraints = [[] for _ in problem.own]
        for maker, readers, matrix, _ in problem.links:
            for reader in readers:
                constraints[max(maker.variable, reader.variable)].append((maker, reader, matrix))
        choices = []
        for variable, costs in enumerate(problem.own):
            allowed = [
                choice
                for choice in range(len(costs))
                if all(_is_possible([*choices, choice], *constraint) for constraint in constraints[variable])
            ]
            choices.append(generator.choice(allowed))
        return Solution(choices, generator.random(), 0)

    with mock.patch.object(search, "solve", solve), mock.patch.object(planning, "cache") as cache:
        cache.read.return_value = None
        yield


def _is_possible(choices, maker, reader, matrix):
    return np.isfinite(matrix[maker.states[choices[maker.variable]], reader.states[choices[reader.variable]]])


def is_split(plan):
    """Whether some operator really runs on pieces."""
    return any(strategy.splits for strategy in plan._sharding.strategies)


def program_of(compiled, *args):
    programs = compiled._programs
    return programs.plan_alone(programs.find_alone(args, {})).program

"""Ways to force a split. The planner rightly replicates a tiny model, and a replicated plan passes every test."""

import random
from contextlib import contextmanager
from unittest import mock

import numpy as np

import shardwise as sw
from shardwise.compiler import planning
from shardwise.compiler.search import search
from shardwise.compiler.search.solver import Solution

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
    """Whether some operator runs on pieces. If the step has products or attention, one of those must."""
    if not any(strategy.splits for strategy in plan._sharding.strategies):
        return False
    # Work that every rank repeats is listed with the share that a split would have spared each of them.
    ranks = plan.mesh.size
    repeated = sum(each.flops for each in plan.repeated if each.ranks == ranks) * ranks / (ranks - 1)
    return not plan.flops or repeated < 0.99 * (plan.flops - plan.recomputed_flops)


def with_a_random_plan(seed, is_wanted, make_step, *args):
    """A step from `make_step()`, already planned for `args`, with the first random plan for which `is_wanted` holds."""
    for attempt in range(50):
        with random_plans(f"{seed}.{attempt}"):
            if is_wanted((step := make_step()).plan(*args)):
                return step
    raise AssertionError("no random plan splits what the test is about")


def program_of(compiled, *args):
    programs = compiled._programs
    return programs.plan_alone(programs.find_alone(args, {})).program


def sharing_one_trace(steps):
    """For steps of one function that are checked on one call. A trace does not depend on the mesh."""
    calls, find = [], steps[0]._programs.find_alone

    def find_once(*arguments):
        if not calls:
            calls.append(find(*arguments))
        return calls[0]

    for step in steps:
        step._programs.find_alone = find_once
    return steps

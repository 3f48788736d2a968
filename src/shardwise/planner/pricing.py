"""Turning the choices and the cost model into the solver's arrays."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from shardwise.capture.walk import STATE
from shardwise.graph.ir import Graph, Node, TensorType, Value
from shardwise.layout.layout import Layout
from shardwise.planner.choices import Choices, Options, Placed
from shardwise.planner.costs import Costs
from shardwise.planner.problem import Link, Problem, Reader
from shardwise.rules.factors import Factors


def price(choices: Choices, costs: Costs, byte_price: float = 0) -> Problem:
    """Costs are seconds, plus `byte_price` for each byte of state, of heavy results and of resharded copies."""
    task, graph = choices.task, choices.task.graph
    own = [np.zeros(count) for count in choices.counts]

    @cache
    def sizes(options: Options, type: TensorType) -> np.ndarray:
        return np.array([_local_bytes(layout, type) for layout in options.layouts], dtype=float)

    @cache
    def node_costs(factors: Factors, strategies: Options, types: tuple[TensorType, ...]) -> np.ndarray:
        return np.array([_node_cost(factors, strategy, types, costs, byte_price) for strategy in strategies.layouts])

    @cache
    def reshard_costs(made: Options, needed: tuple[Options, ...], type: TensorType, bucketed: bool) -> tuple:
        targets = list(dict.fromkeys(layout for options in needed for layout in options.distinct))
        matrix = np.array(
            [
                [
                    costs.reshard(source, target, type.shape, type.dtype.itemsize, bucketed)
                    + byte_price * max(_local_bytes(target, type) - _local_bytes(source, type), 0)
                    for target in targets
                ]
                for source in made.distinct
            ]
        )
        return matrix, [np.array([targets.index(layout) for layout in options.layouts]) for options in needed]

    for value, input in zip(graph.inputs, task.inputs, strict=True):
        if input.role in STATE:
            variable, options = choices.made[value]
            passes = 2 if value in graph.writes else 0
            own[variable] += sizes(options, value.type) * (costs.memory_pass(passes) + byte_price)
    for node, (variable, strategies) in choices.strategies.items():
        types = tuple(value.type for value in node.operands + node.values)
        own[variable] += node_costs(choices.factors_of(node), strategies, types)

    urgent = _between_heavy_work(graph, choices.factors_of)
    links = []
    for value, needed in choices.needed.items():
        made: Placed = choices.made[value]
        readers = [placed for placed in needed if placed != made]
        if readers:
            wanted = tuple(placed.options for placed in readers)
            matrix, states = reshard_costs(made.options, wanted, value.type, value not in urgent)
            ends = [Reader(placed.variable, state) for placed, state in zip(readers, states, strict=True)]
            links.append(Link(Reader(made.variable, made.options.states), tuple(ends), matrix))
    return Problem(own, links)


def _local_bytes(layout: Layout, type: TensorType) -> int:
    return math.prod(layout.local_shape(type.shape)) * type.dtype.itemsize


def _node_cost(
    factors: Factors, strategy: Layout, types: tuple[TensorType, ...], costs: Costs, byte_price: float
) -> float:
    if factors.is_view:
        return 0
    layouts = factors.operand_layouts(strategy) + factors.result_layouts(strategy)
    sizes = [_local_bytes(layout, type) for layout, type in zip(layouts, types, strict=True)]
    result_sizes = sizes[len(factors.operands) :]
    share = math.prod(strategy.local_shape(factors.sizes)) / max(math.prod(factors.sizes), 1)
    cost = costs.compute(factors.rule.flops * share, result_sizes if factors.rule.lookup else sizes)
    for index, size in enumerate(result_sizes):
        if factors.rule.reduce != "sum" and (axes := factors.reduced_axes(index, strategy)):
            cost += costs.transfer("all_reduce", axes, size)
    return cost + (byte_price * sum(result_sizes) if factors.rule.flops else 0)


def _between_heavy_work(graph: Graph, factors_of: Callable[[Node], Factors]) -> set[Value]:
    """Values that come from one heavy operator and lead to another. Transfers of all others can wait for a bucket."""
    after: set[Value] = set()
    for node in graph.nodes:
        if factors_of(node).rule.flops or not after.isdisjoint(node.operands):
            after.update(node.values)
    before: set[Value] = set()
    for node in reversed(graph.nodes):
        if factors_of(node).rule.flops or not before.isdisjoint(node.values):
            before.update(node.operands)
    return after & before

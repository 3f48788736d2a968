"""Turning the choices and the cost model into the solver's arrays."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from shardwise.compiler.moe.rules import journeys_in, sent_along
from shardwise.compiler.rules.attention import QUERY_ROWS
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.search.choices import Choices, Options, Placed
from shardwise.compiler.search.costs import Costs
from shardwise.compiler.search.problem import Link, Problem, Reader
from shardwise.compiler.search.task import Task
from shardwise.ir.graph import Node, TensorType, Value
from shardwise.ir.layout.layout import Layout
from shardwise.ir.layout.sizes import elements
from shardwise.ir.roles import STATE

# The parts of the price of a byte that are paid by a tensor that soon dies, and by one that can be made again.
_PASSING_SHARE, _REMADE_SHARE = 1 / 32, 1 / 8


class Prices(NamedTuple):
    """What the search adds to seconds, or takes off, for limits that hold for the step as a whole."""

    byte: float = 0  # Seconds for each byte that is held at the step's peak.
    hidden: float = 1  # The part of its time that a transfer pays if compute can hide it.
    hides_inputs: bool = True  # Whether that goes for gathering weights too, which only forward can hide.
    urgent: float = 1  # The multiple of its time that a transfer pays between two heavy operators.


class Timing:
    """When in the step each value is needed, whatever the mesh."""

    def __init__(self, task: Task, factors_of: Callable[[Node], Factors]) -> None:
        nodes = task.graph.nodes
        after: set[Value] = set()
        born: dict[Value, int] = {}
        owners: dict[Value, Value] = {}
        reads: dict[Value, list[int]] = {}
        for index, node in enumerate(nodes):
            if factors_of(node).rule.flops or not after.isdisjoint(node.operands):
                after.update(node.values)
            if factors_of(node).is_view or node in task.patching:
                owners[node.values[0]] = owners.get(node.operands[0], node.operands[0])
                continue
            born.update(dict.fromkeys(node.values, index))
            for operand in node.operands:
                reads.setdefault(owners.get(operand, operand), []).append(index)
        before: set[Value] = set()
        for node in reversed(nodes):
            if factors_of(node).rule.flops or not before.isdisjoint(node.values):
                before.update(node.operands)
        # Values that come from one heavy operator and lead to another. Transfers of all others can wait, and hide.
        self.urgent = after & before

        change = np.zeros(len(nodes) + 1)
        for value in before.intersection(born, reads):
            change[born[value]] += value.nbytes
            change[reads[value][-1]] -= value.nbytes
        turn = int(change.cumsum().argmax())  # Where activations peak: for training, where backward begins.
        held = {value for value, at in reads.items() if born.get(value, -1) <= turn < at[-1]}
        self.kept = held.intersection(born)
        self.read_twice = {value for value in held if reads[value][0] <= turn and value in before}
        self.journeys = journeys_in(task.graph, factors_of)
        self.read_twice.update(view for view, owner in owners.items() if owner in self.read_twice)


class Pricer:
    """Prices the choices on one mesh. Whatever does not depend on `Prices` is worked out once."""

    def __init__(self, choices: Choices, costs: Costs, timing: Timing) -> None:
        self.choices, self._costs, self._timing = choices, costs, timing
        self._sizes = cache(lambda options, type: np.array([float(_bytes(x, type)) for x in options.layouts]))
        self._reshards = cache(self._find_reshards)
        self._reshard = cache(costs.reshard)
        self._only = cache(lambda layout: Placed(0, Options((layout,))))
        task, factors_of = choices.task, choices.factors_of
        self._seconds = [np.zeros(count) for count in choices.counts]
        # A variable, the bytes of a tensor that it decides, and the seconds that would free them.
        self._held: list[tuple[int, np.ndarray, np.ndarray | None]] = []
        self._passing: list[tuple[int, np.ndarray]] = []
        for value, input in zip(task.graph.inputs, task.inputs, strict=True):
            if input.role in STATE:
                variable, options = choices.made[value]
                sizes = self._sizes(options, value.type)
                # A patch writes much less, but counting all of it is what keeps a cache small.
                self._seconds[variable] += sizes * costs.memory_pass(2 if value in task.graph.writes else 0)
                self._held.append((variable, sizes, None))
        for value in map(task.graph.inputs.__getitem__, task.trained_outside):
            variable, options = choices.made[value]
            self._held.append((variable, task.optimizer_copies * self._sizes(options, value.type), None))
        node_costs: dict[object, np.ndarray] = {}  # Nodes with the same factors are the same call.
        for node, (variable, strategies) in choices.strategies.items():
            if node in task.patching:
                continue
            key = factors, _, sent = factors_of(node), strategies, timing.journeys.sent.get(node, ())
            if factors.is_view:
                continue
            if (seconds := node_costs.get(key)) is None:
                types = tuple([v.type for v in node.operands + node.values])
                seconds = node_costs[key] = np.array(
                    [_node_cost(factors, x, types, sent, costs) for x in strategies.layouts]
                )
            self._seconds[variable] += seconds
            for value in node.values:
                if value in timing.kept:
                    self._held.append((variable, self._sizes(choices.made[value].options, value.type), seconds))
                elif factors.rule.flops:
                    self._passing.append((variable, self._sizes(choices.made[value].options, value.type)))
        detours = cache(self._find_detours)
        self._between_products = []
        for node, first in timing.journeys.firsts.items():
            ends = choices.strategies[first], choices.strategies[node]
            if node is not first and all(end.variable for end in ends):
                rows = sum(value.nbytes for value in node.operands + node.values if value.ndim == 2)
                matrix, *states = detours(
                    rows, *((factors_of(n), end.options) for n, end in zip((first, node), ends, strict=True))
                )
                maker, reader = (Reader(end.variable, own) for end, own in zip(ends, states, strict=True))
                self._between_products.append(Link(maker, (reader,), matrix))
        self._ends = []
        for value, needed in choices.needed.items():
            made = choices.made[value]
            if len(needed) > 1 or made not in needed:
                readers = dict.fromkeys(self._plain(placed) for placed in needed if placed != made)
                self._ends.append((value, self._plain(made), list(readers)))

    def problem(self, prices: Prices) -> Problem:
        own = [seconds.copy() for seconds in self._seconds]
        for variable, sizes, remake in self._held if prices.byte else ():
            held = prices.byte * sizes
            own[variable] += held if remake is None else np.minimum(held, remake + _REMADE_SHARE * held)
        for variable, sizes in self._passing if prices.byte else ():
            own[variable] += _PASSING_SHARE * prices.byte * sizes

        @cache
        def priced(
            made: Options, needed: tuple[Options, ...], type: TensorType, urgent: bool, shows: bool, twice: bool
        ) -> tuple:
            seconds, extra_bytes, states = self._reshards(made, needed, type, not urgent)
            if not urgent and not shows:  # Starting a transfer is never hidden.
                seconds = np.maximum(prices.hidden * seconds, np.minimum(seconds, self._costs.hardware.link_latency))
            seconds, held = seconds * (prices.urgent if urgent else 1), prices.byte * extra_bytes
            # A copy that forward and backward both read is either kept or made again.
            return seconds + _PASSING_SHARE * held + (np.minimum(held, seconds) if twice else 0), states

        links, timing = list(self._between_products), self._timing
        for value, made, readers in self._ends:
            wanted = tuple([placed.options for placed in readers])
            twice = value in timing.read_twice
            shows = value.node is None and not prices.hides_inputs
            dtype = self.choices.task.sum_dtypes.get(value) if made.options.may_pend else None
            type = value.type if dtype is None else value.type._replace(dtype=dtype)
            matrix, states = priced(made.options, wanted, type, value in timing.urgent, shows, twice)
            ends = [Reader(placed.variable, state) for placed, state in zip(readers, states, strict=True)]
            links.append(Link(Reader(made.variable, made.options.states), tuple(ends), matrix))
        return Problem(own, links)

    def compute_seconds(self, picks: list[int]) -> float:
        return float(sum(seconds[pick] for seconds, pick in zip(self._seconds, picks, strict=True)))

    def _plain(self, placed: Placed) -> Placed:
        """A layout that is the same under every choice, as a scalar's is, ties no variables together."""
        return self._only(placed.options.layouts[0]) if len(placed.options.distinct) == 1 else placed

    def _find_detours(self, nbytes: int, *products: tuple[Factors, Options]) -> tuple:
        """Rows that two products send along different axes travel for each."""
        along = [
            [split.axes if (split := sent_along(factors, x)) else () for x in options.layouts]
            for factors, options in products
        ]
        kinds, own = sorted({*along[0], *along[1]}), nbytes / self._costs.mesh.size
        seconds = np.array([self._costs.transfer("all_to_all", axes, own) if axes else 0 for axes in kinds])
        matrix = (seconds[:, None] + seconds) * (1 - np.eye(len(kinds)))
        return matrix, *(np.array(list(map(kinds.index, side))) for side in along)

    def _find_reshards(self, made: Options, needed: tuple[Options, ...], type: TensorType, bucketed: bool) -> tuple:
        targets = list(dict.fromkeys(layout for options in needed for layout in options.distinct))
        shape, itemsize = type.shape, type.dtype.itemsize
        seconds = [[self._reshard(source, to, shape, itemsize, bucketed) for to in targets] for source in made.distinct]
        before, after = (np.array([float(_bytes(x, type)) for x in side]) for side in (made.distinct, targets))
        states = {options: np.array([targets.index(x) for x in options.layouts]) for options in set(needed)}
        return np.array(seconds), np.maximum(after - before[:, None], 0), [states[options] for options in needed]


def _bytes(layout: Layout, type: TensorType) -> int:
    return elements(layout.local_shape(type.shape)) * type.dtype.itemsize


def _node_cost(
    factors: Factors, strategy: Layout, types: tuple[TensorType, ...], sent: tuple[int, ...], costs: Costs
) -> float:
    layouts = factors.operand_layouts(strategy) + factors.result_layouts(strategy)
    sizes = [_bytes(layout, type) for layout, type in zip(layouts, types, strict=True)]
    result_sizes = sizes[len(factors.operands) :]
    experts, flops = sent_along(factors, strategy), factors.rule.flops
    sharing = strategy.without(experts) if experts else strategy
    share = elements(sharing.local_shape(factors.sizes)) / max(elements(factors.sizes), 1)
    cost = costs.compute(flops * share, result_sizes if factors.rule.lookup and not flops else sizes, types)
    if experts:  # With the counts that go before them.
        cost += sum(costs.transfer("all_to_all", experts.axes, sizes[place]) for place in sent)
        cost += costs.transfer("all_to_all", experts.axes, 0) * bool(sent) / 4
    for split in strategy.splits if flops and factors.rule.local else ():
        if split.dim == factors.letters.get(QUERY_ROWS):  # Half of the queries and of the results change ranks.
            cost += 2 * costs.transfer("permute", split.axes, sizes[0] / 2) + costs.memory_pass(4 * sizes[0])
    for index, size in enumerate(result_sizes):
        if factors.rule.reduce != "sum" and (axes := factors.reduced_axes(index, strategy)):
            cost += costs.transfer("all_reduce", axes, size)
    return cost

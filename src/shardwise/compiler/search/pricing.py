"""Turning a graph's `Choices` and the cost model into the solver's arrays.

Each choice of a variable costs the time of the work that it decides. Each value that may be made in one layout and read
in another costs the time of resharding it. The solver can only add such costs up. Peak memory and the hiding of
collectives behind compute belong to the step as a whole, so they enter as `Prices`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from shardwise.compiler.moe.rules import expert_parallel_split, find_expert_traffic
from shardwise.compiler.rules.attention import QUERY_ROWS
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.search.choices import Choices, LayoutChoice, LayoutOptions
from shardwise.compiler.search.costs import Costs
from shardwise.compiler.search.problem import CostLink, Endpoint, Problem
from shardwise.compiler.search.task import Task
from shardwise.ir.graph import Node, TensorType, Value
from shardwise.ir.layout.layout import Layout
from shardwise.ir.layout.mesh import Axes
from shardwise.ir.layout.sizes import elements
from shardwise.ir.roles import STATE

_SHORT_LIVED_SHARE = 1 / 32  # The share of the price of memory that a tensor pays if it is soon freed.
_RECOMPUTED_SHARE = 1 / 8  # The share that it pays if it is recomputed, besides the time for that.


class Prices(NamedTuple):
    """Adjustments to plain seconds, which stand for limits that hold for the step as a whole."""

    byte: float = 0  # Seconds for each byte that is held at the step's peak.
    hidden: float = 1  # The share of its time that a collective pays if compute can hide it.
    hides_inputs: bool = True  # Whether that goes for gathering weights too, which only forward can hide.
    urgent: float = 1  # The multiple of its time that a collective pays between two heavy operators.


class Timing:
    """When in the step each value is needed. That does not depend on the mesh.

    The turning point is where activations peak, which in training is where backward begins.

    Attributes:
        urgent: The values that come from one heavy operator and lead to another. Collectives on any other value can
            wait, and so hide behind compute.
        kept: The temporaries that are held across the turning point.
        read_twice: The values that are read on both sides of it and lead to a heavy operator, as weights do.
        journeys: Which rows travel to experts and back.
    """

    def __init__(self, task: Task, factors_of: Callable[[Node], Factors]) -> None:
        nodes = task.graph.nodes
        after_heavy: set[Value] = set()
        born: dict[Value, int] = {}
        bases: dict[Value, Value] = {}  # For a view, the value whose memory it uses.
        reads: dict[Value, list[int]] = {}
        for index, node in enumerate(nodes):
            if factors_of(node).rule.flops or not after_heavy.isdisjoint(node.operands):
                after_heavy.update(node.values)
            if factors_of(node).is_view or node in task.patching:
                bases[node.values[0]] = bases.get(node.operands[0], node.operands[0])
                continue
            born.update(dict.fromkeys(node.values, index))
            for operand in node.operands:
                reads.setdefault(bases.get(operand, operand), []).append(index)
        before_heavy: set[Value] = set()
        for node in reversed(nodes):
            if factors_of(node).rule.flops or not before_heavy.isdisjoint(node.values):
                before_heavy.update(node.operands)
        self.urgent = after_heavy & before_heavy

        change = np.zeros(len(nodes) + 1)
        for value in before_heavy.intersection(born, reads):
            change[born[value]] += value.nbytes
            change[reads[value][-1]] -= value.nbytes
        turning_point = int(change.cumsum().argmax())
        held = {value for value, at in reads.items() if born.get(value, -1) <= turning_point < at[-1]}
        self.kept = held.intersection(born)
        self.read_twice = {value for value in held if reads[value][0] <= turning_point and value in before_heavy}
        self.read_twice.update(view for view, base in bases.items() if base in self.read_twice)
        self.journeys = find_expert_traffic(task.graph, factors_of)


class _Memory(NamedTuple):
    """The memory of one tensor, for each choice of the variable that decides its layout."""

    variable: int
    nbytes: np.ndarray
    recompute_seconds: np.ndarray | None = None  # The time that would free it, if it can be recomputed.


class _ReshardTable(NamedTuple):
    """The costs of resharding a value, from each layout that it is made in (rows) to each that it is read in."""

    seconds: np.ndarray
    extra_bytes: np.ndarray
    columns: list[np.ndarray]  # For each reader, the column that each of its choices asks for.


class Pricer:
    """Prices the choices on one mesh. Whatever does not depend on `Prices` is worked out once."""

    def __init__(self, choices: Choices, costs: Costs, timing: Timing) -> None:
        self.choices = choices
        self._costs = costs
        self._timing = timing
        # Equal layers get the very same arrays, which is how `problem.py` recognises them.
        self._sizes = cache(lambda options, type: np.array([float(_bytes(x, type)) for x in options.layouts]))
        self._reshard_table = cache(self._make_reshard_table)
        self._reshard = cache(costs.reshard)
        self._fixed = cache(lambda layout: LayoutChoice(0, LayoutOptions((layout,))))

        self._seconds = [np.zeros(count) for count in choices.counts]  # The local work of each variable's choices.
        self._held: list[_Memory] = []  # The tensors that are held at the peak.
        self._short_lived: list[_Memory] = []  # The other results of heavy operators.
        self._price_state()
        self._price_nodes()
        self._expert_links = self._link_expert_products()
        # The values that may need resharding, each with the layout that it is made in and those that it is read in.
        self._resharded: list[tuple[Value, LayoutChoice, list[LayoutChoice]]] = []
        for value, needed in choices.needed.items():
            made = choices.made[value]
            if len(needed) > 1 or made not in needed:
                readers = dict.fromkeys(self._fixed_if_constant(choice) for choice in needed if choice != made)
                self._resharded.append((value, self._fixed_if_constant(made), list(readers)))

    def problem(self, prices: Prices) -> Problem:
        """Return the solver's problem at these prices."""
        own = [seconds.copy() for seconds in self._seconds]
        if prices.byte:
            for variable, nbytes, recompute_seconds in self._held:
                price = prices.byte * nbytes
                if recompute_seconds is not None:
                    price = np.minimum(price, recompute_seconds + _RECOMPUTED_SHARE * price)
                own[variable] += price
            for variable, nbytes, _ in self._short_lived:
                own[variable] += _SHORT_LIVED_SHARE * prices.byte * nbytes

        price_reshards = cache(partial(self._price_reshards, prices))
        links = list(self._expert_links)
        for value, made, readers in self._resharded:
            dtype = self.choices.task.sum_dtypes.get(value) if made.options.may_be_partial else None
            matrix, columns = price_reshards(
                made.options,
                tuple([reader.options for reader in readers]),
                value.type if dtype is None else value.type._replace(dtype=dtype),
                is_urgent=value in self._timing.urgent,
                is_exposed=value.node is None and not prices.hides_inputs,
                is_read_twice=value in self._timing.read_twice,
            )
            ends = [Endpoint(reader.variable, states) for reader, states in zip(readers, columns, strict=True)]
            links.append(CostLink(Endpoint(made.variable, made.options.states), tuple(ends), matrix))
        return Problem(own, links)

    def compute_seconds(self, picks: list[int]) -> float:
        """Return the time of the nodes' own work under these choices, with no resharding."""
        return float(sum(seconds[pick] for seconds, pick in zip(self._seconds, picks, strict=True)))

    def _price_state(self) -> None:
        """Note the memory of parameters, buffers and optimizer state, and the time that writing them takes."""
        task = self.choices.task
        for value, input in zip(task.graph.inputs, task.inputs, strict=True):
            if input.role in STATE:
                variable, options = self.choices.made[value]
                sizes = self._sizes(options, value.type)
                # A patch writes much less than this, but counting all of it is what keeps a cache small.
                if value in task.graph.writes:
                    self._seconds[variable] += sizes * self._costs.memory_pass(2)
                self._held.append(_Memory(variable, sizes))
        for index in task.trained_outside:
            value = task.graph.inputs[index]
            variable, options = self.choices.made[value]
            self._held.append(_Memory(variable, task.optimizer_copies * self._sizes(options, value.type)))

    def _price_nodes(self) -> None:
        """Note the time of each node under each of its strategies, and the memory of its results."""
        choices, timing = self.choices, self._timing
        known: dict[object, np.ndarray] = {}  # Nodes that share their `Factors` are equal calls.
        for node, (variable, strategies) in choices.strategies.items():
            factors = choices.factors_of(node)
            if factors.is_view or node in choices.task.patching:
                continue
            sent = timing.journeys.sent.get(node, ())
            key = factors, strategies, sent
            if key not in known:
                types = tuple([value.type for value in node.operands + node.values])
                known[key] = np.array([_node_cost(factors, x, types, sent, self._costs) for x in strategies.layouts])
            seconds = known[key]
            self._seconds[variable] += seconds
            for value in node.values:
                if value in timing.kept:
                    self._held.append(_Memory(variable, self._sizes(choices.made[value].options, value.type), seconds))
                elif factors.rule.flops:
                    self._short_lived.append(_Memory(variable, self._sizes(choices.made[value].options, value.type)))

    def _link_expert_products(self) -> list[CostLink]:
        """Charge the products of one layer of experts for sending their rows along other axes than its first does."""
        choices = self.choices
        price_detours = cache(self._price_detours)
        links = []
        for node, first in self._timing.journeys.firsts.items():
            start, end = choices.strategies[first], choices.strategies[node]
            if node is first or not start.variable or not end.variable:
                continue
            nbytes = sum(value.nbytes for value in node.operands + node.values if value.ndim == 2)
            matrix, rows, columns = price_detours(
                nbytes, choices.factors_of(first), start.options, choices.factors_of(node), end.options
            )
            links.append(CostLink(Endpoint(start.variable, rows), (Endpoint(end.variable, columns),), matrix))
        return links

    def _price_detours(
        self, nbytes: int, first: Factors, first_options: LayoutOptions, later: Factors, later_options: LayoutOptions
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Price two products' choices: rows that they send along different axes have to travel once for each.

        Return the matrix, the row for each choice of the first product, and the column for each choice of the later.
        """
        first_axes = [_expert_axes(first, strategy) for strategy in first_options.layouts]
        later_axes = [_expert_axes(later, strategy) for strategy in later_options.layouts]
        kinds = sorted({*first_axes, *later_axes})
        local_bytes = nbytes / self._costs.mesh.size
        seconds = np.array([self._costs.transfer("all_to_all", axes, local_bytes) if axes else 0 for axes in kinds])
        matrix = (seconds[:, None] + seconds) * (1 - np.eye(len(kinds)))
        return matrix, np.array([kinds.index(x) for x in first_axes]), np.array([kinds.index(x) for x in later_axes])

    def _fixed_if_constant(self, choice: LayoutChoice) -> LayoutChoice:
        """Detach a layout from its variable if it is the same under every choice, as a scalar's is."""
        return self._fixed(choice.options.layouts[0]) if len(choice.options.distinct) == 1 else choice

    def _price_reshards(
        self,
        prices: Prices,
        made: LayoutOptions,
        needed: tuple[LayoutOptions, ...],
        type: TensorType,
        is_urgent: bool,
        is_exposed: bool,
        is_read_twice: bool,
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Turn a value's `_ReshardTable` into one matrix of prices. Return that, and the table's `columns`."""
        seconds, extra_bytes, columns = self._reshard_table(made, needed, type, not is_urgent)
        if is_urgent:
            seconds = seconds * prices.urgent
        elif not is_exposed:  # Compute hides the collective, but never the time that starting it takes.
            seconds = np.maximum(prices.hidden * seconds, np.minimum(seconds, self._costs.hardware.link_latency))
        memory_price = prices.byte * extra_bytes
        matrix = seconds + _SHORT_LIVED_SHARE * memory_price
        if is_read_twice:  # A copy that forward and backward both read is either kept or made again.
            matrix = matrix + np.minimum(memory_price, seconds)
        return matrix, columns

    def _make_reshard_table(
        self, made: LayoutOptions, needed: tuple[LayoutOptions, ...], type: TensorType, bucketed: bool
    ) -> _ReshardTable:
        targets = list(dict.fromkeys(layout for options in needed for layout in options.distinct))
        shape, itemsize = type.shape, type.dtype.itemsize
        seconds = [[self._reshard(source, to, shape, itemsize, bucketed) for to in targets] for source in made.distinct]
        before = np.array([float(_bytes(layout, type)) for layout in made.distinct])
        after = np.array([float(_bytes(layout, type)) for layout in targets])
        columns = {options: np.array([targets.index(x) for x in options.layouts]) for options in set(needed)}
        extra_bytes = np.maximum(after - before[:, None], 0)
        return _ReshardTable(np.array(seconds), extra_bytes, [columns[options] for options in needed])


def _expert_axes(factors: Factors, strategy: Layout) -> Axes:
    """Return the mesh axes along which a product sends its rows to experts."""
    split = expert_parallel_split(factors, strategy)
    return () if split is None else split.axes


def _bytes(layout: Layout, type: TensorType) -> int:
    """Return the size of one rank's shard."""
    return elements(layout.local_shape(type.shape)) * type.dtype.itemsize


def _node_cost(
    factors: Factors, strategy: Layout, types: tuple[TensorType, ...], sent: tuple[int, ...], costs: Costs
) -> float:
    """Return the seconds that a node takes under one strategy, with the collectives that are part of the operator.

    `types` are those of its operands and results, and `sent` are the places of those that travel to or from experts.
    """
    layouts = factors.operand_layouts(strategy) + factors.result_layouts(strategy)
    sizes = [_bytes(layout, type) for layout, type in zip(layouts, types, strict=True)]
    result_sizes = sizes[len(factors.operands) :]
    flops = factors.rule.flops
    experts = expert_parallel_split(factors, strategy)
    sharing = strategy.without(experts) if experts else strategy
    share = elements(sharing.local_shape(factors.sizes)) / max(elements(factors.sizes), 1)
    cost = costs.compute(flops * share, result_sizes if factors.rule.lookup and not flops else sizes, types)
    if experts and sent:
        cost += sum(costs.transfer("all_to_all", experts.axes, sizes[place]) for place in sent)
        cost += costs.transfer("all_to_all", experts.axes, 0) / 4  # A share of the exchange of counts before them.
    if flops and factors.rule.local:
        for split in strategy.splits:
            # To balance causal attention, half of the queries and of the results change ranks.
            if split.dim == factors.letters.get(QUERY_ROWS):
                cost += 2 * costs.transfer("permute", split.axes, sizes[0] / 2) + costs.memory_pass(4 * sizes[0])
    for index, size in enumerate(result_sizes):
        if factors.rule.reduce != "sum" and (axes := factors.reduced_axes(index, strategy)):
            cost += costs.transfer("all_reduce", axes, size)
    return cost

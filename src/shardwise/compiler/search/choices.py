"""Reducing a graph to a few decisions.

Inputs and heavy operators each get a variable. A light operator follows an operand: for each choice of that
operand's variable it takes the strategy that moves nothing.
"""

import itertools
from collections.abc import Callable, Container, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from shardwise.compiler.moe.rules import sending
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.per_rank import own_strategy
from shardwise.compiler.rules.propagation import DimCut
from shardwise.compiler.search.cuts import PLAIN, CandidateCuts, Grain, Seed, cut_of, layouts_from
from shardwise.compiler.search.pins import pinned_layouts
from shardwise.compiler.search.task import Sharding, Task
from shardwise.ir import ops
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.layout import REPLICATED, Layout, Shape
from shardwise.ir.layout.mesh import Mesh, wide_axes
from shardwise.ir.layout.text import is_plain
from shardwise.ir.roles import Role
from shardwise.ir.views import inverse_order

# Below this, an operator on whole tensors is not worth a variable of its own.
_SMALL_BYTES = 2**16
_FEWEST_TO_SPLIT = 2**10


class Options:
    """A layout for each choice of a variable. Equal ones are one object, so that work on them can be cached."""

    def __init__(self, layouts: tuple[Layout, ...]) -> None:
        self.layouts = layouts
        self.distinct = list(dict.fromkeys(layouts))
        self.states = np.array([self.distinct.index(layout) for layout in layouts])
        self.may_pend = any(layout.pending for layout in layouts)


class Placed(NamedTuple):
    variable: int
    options: Options

    def under(self, choices: list[int]) -> Layout:
        return self.options.layouts[choices[self.variable]]


def through_permute(value: Value) -> tuple[Value, tuple[int, ...] | None]:
    """A transposed tensor is resharded as the original, so that forward and backward share one transfer of it."""
    if value.node is not None and value.node.op is torch.ops.aten.permute.default:
        return value.node.args[0], tuple(value.node.args[1])
    return value, None


class Choices:
    def __init__(
        self,
        task: Task,
        mesh: Mesh,
        factors_of: Callable[[Node], Factors],
        cuts_from: Callable[[tuple[Seed, ...]], CandidateCuts],
    ) -> None:
        self.task, self.mesh, self.factors_of = task, mesh, factors_of
        self.counts = [1]  # Of each variable's choices. Variable 0 is for whatever has no choice.
        self.made: dict[Value, Placed] = {}
        self.needed: dict[Value, dict[Placed, None]] = {}
        self.strategies: dict[Node, Placed] = {}
        self.arriving: list[Placed] = []
        self._leads: dict[Value, Placed] = {}  # What a value's light users follow.
        self._undecided: set[Value] = set()  # Pending sums, whose first user decides how they are settled.
        self._order: dict[Value, int] = {}
        # Parameters of one byte to an element, and what has been made of them without getting wider.
        self._packed = {
            value
            for value, input in zip(task.graph.inputs, task.inputs, strict=True)
            if input.role is Role.PARAMETER and value.dtype.itemsize == 1
        }
        self._options = cache(Options)
        self._enumerated = cache(self._enumerate)
        self._followed = cache(self._follow)
        self._applied = cache(self._apply)
        self._renumbered = cache(lambda options, dims: self._each(x.renumbered(dims) for x in options.layouts))
        self._whole = self._fixed(REPLICATED)
        self._output_placed = cache(self._place_output)

        self._add_inputs(cuts_from)
        for constant in task.graph.constants:
            self._define(constant, self._whole)
        for node in task.graph.nodes:
            if node.op is not torch.ops.aten.permute.default:
                self._add_node(node)
        arriving = dict(zip(task.graph.inputs, self.arriving, strict=True))
        for target, value in task.graph.writes.items():
            self._need(value, arriving[target])
        self.outputs = [self._output_placed(index) for index in range(len(task.outputs))]
        for value, placed in zip(task.graph.outputs, self.outputs, strict=True):
            self._need(value, placed)

    def sharding(self, choices: list[int]) -> Sharding:
        graph = self.task.graph
        return Sharding(
            self.mesh,
            [placed.under(choices) for placed in self.arriving],
            [self.made[value].under(choices) for value in graph.inputs],
            [self.strategies.get(node, self._whole).under(choices) for node in graph.nodes],
            [placed.under(choices) for placed in self.outputs],
        )

    def _add_inputs(self, cuts_from: Callable[[tuple[Seed, ...]], CandidateCuts]) -> None:
        task, mesh = self.task, self.mesh
        values = task.graph.inputs
        self._indices = {input.name: index for index, input in enumerate(task.inputs)}
        given = task.given_layouts(mesh)
        fixed = given | pinned_layouts(task, mesh)
        seeds = [(values[i], cut_of(s, values[i].shape)) for i, layout in fixed.items() for s in layout.splits]
        data = [value for value, input in zip(values, task.inputs, strict=True) if input.role is Role.DATA]
        data += [values[self._indices[name]] for name in sorted(task.caches)]
        seeds += [(value, DimCut(dim)) for value in data for dim in range(value.ndim)]
        self._cuts = cuts_from(tuple(seeds))
        used = {operand for node in task.graph.nodes for operand in node.operands}
        quantised = self._parts_of_quantised_weights()

        for index, (value, input) in enumerate(zip(values, task.inputs, strict=True)):
            if input.gradient_of is not None:
                held = self._output_placed(input.gradient_of)
            elif index in fixed:
                held = self._fixed(fixed[index])
            elif input.role is Role.RANDOM_KEY:  # Rank 0 passes the key and the others zero.
                held = self._fixed(Layout((), wide_axes(mesh)))
            elif input.owner is not None and task.inputs[self._indices[input.owner]].role is Role.PARAMETER:
                held = self.made[values[self._indices[input.owner]]]
            elif input.name in quantised and value in used and value.numel() >= _FEWEST_TO_SPLIT:
                held = self._free(value, must_split=True)  # Whoever quantises a model is short of memory.
            elif input.role is Role.PARAMETER and value in used:
                held = self._free(value)
            elif input.name in task.caches:
                held = self._free(value, task.caches[input.name])
            else:
                held = self._whole
            self._define(value, held)
            is_argument = input.role is Role.DATA and input.gradient_of is None
            if input.role is Role.DATA and index not in fixed and held == self._whole and value not in task.patches:
                self._leads[value] = self._free(value)  # Every rank has it whole, so any part of it is at hand.
            self.arriving.append(self._fixed(given.get(index, REPLICATED)) if is_argument else held)

    def _parts_of_quantised_weights(self) -> set[str]:
        """The names of the packed weights, and of their scales, which go on from those names."""
        named = zip(self.task.graph.inputs, self.task.inputs, strict=True)
        packed = {input.name for value, input in named if value in self._packed}
        found = set()
        for input in self.task.inputs if packed else ():
            beginnings = itertools.accumulate(input.name.split("."), lambda start, word: f"{start}.{word}")
            if input.role is Role.PARAMETER and not packed.isdisjoint(beginnings):
                found.add(input.name)
        return found

    def _add_node(self, node: Node) -> None:
        factors = self.factors_of(node)
        roots = [through_permute(operand)[0] for operand in node.operands]
        leader = self._leader(node, factors, roots)
        if node.op is ops.per_rank:
            leader, strategy = None, self._fixed(own_strategy(factors, self.mesh))
        elif leader is None:
            may_pend = factors.rule.linear and bool(roots) and all(self._leads[root].options.may_pend for root in roots)
            cuts = self._cuts.of(node, factors.splittable)
            strategy = self._variable(self._enumerated(cuts, factors.sizes, may_pend, factors))
        else:
            lead = self._lead_of(node.operands[leader])
            strategy = Placed(lead.variable, self._followed(factors, leader, lead.options))
        self.strategies[node] = strategy
        operands, results = self._applied(factors, strategy.options)
        for place, (operand, options) in enumerate(zip(node.operands, operands, strict=True)):
            needed = self._need(operand, Placed(strategy.variable, options))
            if leader is None and place in factors.covering and roots[place] in self._undecided:  # noqa: SIM102
                if not options.may_pend and not factors.rule.flops:
                    self._leads[roots[place]] = needed
                    self._undecided.remove(roots[place])
        for value, options in zip(node.values, results, strict=True):
            self._define(value, Placed(strategy.variable, options))
            if options.may_pend and (leader is None or roots[leader] in self._undecided):
                self._undecided.add(value)

    def _leader(self, node: Node, factors: Factors, roots: list[Value]) -> int | None:
        """The operand that the node follows, or None if it needs a variable."""
        if node in self.task.patching:  # What is written moves, and never what it is written to.
            return 0
        if factors.rule.flops or not factors.covering or self._unpacks(node, roots):
            return None
        if factors.rule.linear and len(roots) == 1:
            return 0
        settled = [place for place in factors.covering if roots[place] not in self._undecided]

        def preference(place: int) -> tuple[bool, bool, int]:
            lead = self._leads[roots[place]]
            return lead != self._whole, not lead.options.may_pend, self._order[roots[place]]

        leader = max(settled, key=preference, default=None)
        if leader is not None and self._leads[roots[leader]] == self._whole:  # noqa: SIM102
            if roots[leader].nbytes > _SMALL_BYTES or len(settled) < len(factors.covering):
                return None
        return leader

    def _unpacks(self, node: Node, roots: list[Value]) -> bool:
        """Whether it widens a quantised weight. With a variable of its own, the weight can travel packed."""
        if self._packed.isdisjoint(roots):
            return False
        self._packed.update(value for value in node.values if value.dtype.itemsize == 1)
        return any(value.dtype.itemsize > 1 for value in node.values)

    def _place_output(self, index: int) -> Placed:
        owner, shape = self.task.outputs[index].owner, self.task.graph.outputs[index].shape
        if owner is not None:
            return self.arriving[self._indices[owner]]
        if (wanted := self.task.wanted_layout(index, self.mesh)) is not None:
            return self._fixed(wanted)
        plain = layouts_from([(dim, PLAIN) for dim in range(len(shape))], shape, self.mesh, False)
        return self._variable(self._each(layout for layout in plain if is_plain(layout, shape, self.mesh)))

    def _define(self, value: Value, placed: Placed) -> None:
        self.made[value] = self._leads[value] = placed
        self._order[value] = len(self._order)

    def _need(self, value: Value, placed: Placed) -> Placed:
        root, order = through_permute(value)
        if order is not None:
            placed = Placed(placed.variable, self._renumbered(placed.options, order))
        self.needed.setdefault(root, {})[placed] = None
        return placed

    def _lead_of(self, value: Value) -> Placed:
        root, order = through_permute(value)
        lead = self._leads[root]
        if order is None:
            return lead
        return Placed(lead.variable, self._renumbered(lead.options, tuple(inverse_order(list(order)))))

    def _each(self, layouts: Iterable[Layout]) -> Options:
        return self._options(tuple(layouts))

    def _fixed(self, layout: Layout) -> Placed:
        return Placed(0, self._each([layout]))

    def _variable(self, options: Options) -> Placed:
        if len(options.layouts) == 1:
            return Placed(0, options)
        self.counts.append(len(options.layouts))
        return Placed(len(self.counts) - 1, options)

    def _free(self, value: Value, whole_dims: Container[int] = (), must_split: bool = False) -> Placed:
        cuts = self._cuts.of(value, (dim for dim in range(value.ndim) if dim not in whole_dims))
        options = self._enumerated(cuts, value.shape, False, None)
        if must_split:
            most = max(len(layout.used_axes) for layout in options.layouts)
            options = self._each(layout for layout in options.layouts if len(layout.used_axes) == most)
        return self._variable(options)

    def _enumerate(
        self, cuts: tuple[tuple[int, Grain], ...], shape: Shape, may_pend: bool, factors: Factors | None
    ) -> Options:
        layouts = layouts_from(cuts, shape, self.mesh, may_pend)
        if factors is None:
            return self._each(layouts)
        valid = list(filter(factors.is_valid, layouts))
        return self._each([*valid, *(sent for layout in valid for sent in sending(factors, layout, self.mesh))])

    def _follow(self, factors: Factors, leader: int, lead: Options) -> Options:
        keep_pending = factors.rule.linear and len(factors.operands) == 1
        return self._each(factors.strategy_from(factors.operands[leader], x, keep_pending) for x in lead.layouts)

    def _apply(self, factors: Factors, strategies: Options) -> tuple[list[Options], list[Options]]:
        operands = zip(*map(factors.operand_layouts, strategies.layouts), strict=True)
        results = zip(*map(factors.result_layouts, strategies.layouts), strict=True)
        return [self._each(layouts) for layouts in operands], [self._each(layouts) for layouts in results]

"""Reducing the sharding of a graph to a few decisions.

A decision is a variable, and its choices are numbered. Inputs and heavy operators, which are those whose rules have
`flops`, each get a variable. Most light operators get none, and follow one of their operands, the leader: for each
choice of that operand's variable they take the strategy that needs no communication.

The result says, as a function of the variables, in which layout each value is made and in which layouts it is needed.
`pricing.py` charges for the differences.
"""

import itertools
from collections.abc import Callable, Container, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from shardwise.compiler.moe.rules import expert_parallel_strategies
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.rules.per_rank import per_rank_strategy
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

_SMALL_BYTES = 2**16  # A light operator on a whole tensor that is no larger is not worth a variable of its own.
_FEWEST_TO_SPLIT = 2**10  # A part of a quantised weight that has fewer elements need not be split.


class LayoutOptions:
    """A layout for each choice of a variable. Equal lists share one object, so that work on them can be cached."""

    def __init__(self, layouts: tuple[Layout, ...]) -> None:
        self.layouts = layouts
        self.distinct = list(dict.fromkeys(layouts))
        # For each choice, the place of its layout in `distinct`.
        self.states = np.array([self.distinct.index(layout) for layout in layouts])
        self.may_be_partial = any(layout.pending for layout in layouts)


class LayoutChoice(NamedTuple):
    """A layout that depends on one variable."""

    variable: int
    options: LayoutOptions

    def under(self, picks: list[int]) -> Layout:
        """Return the layout, given the choice that was picked for every variable."""
        return self.options.layouts[picks[self.variable]]


def through_permute(value: Value) -> tuple[Value, tuple[int, ...] | None]:
    """If a value is a permutation, return its operand and the order. Otherwise return the value itself and None.

    A transposed tensor is resharded as the original, so that forward and backward share one collective for it.
    """
    if value.node is not None and value.node.op is torch.ops.aten.permute.default:
        return value.node.args[0], tuple(value.node.args[1])
    return value, None


class Choices:
    """The variables of one task on one mesh, and how every layout depends on them.

    Attributes:
        counts: The number of choices of each variable. Variable 0 has one, and serves whatever is fixed.
        made: The layout in which each value is made, or an input is first held.
        needed: The layouts in which each value is read, as an ordered set.
        strategies: The strategy of each node, other than permutations.
        arriving: The layout in which each input is passed to the program.
        outputs: The layout in which each output leaves it.
    """

    def __init__(
        self,
        task: Task,
        mesh: Mesh,
        factors_of: Callable[[Node], Factors],
        cuts_from: Callable[[tuple[Seed, ...]], CandidateCuts],
    ) -> None:
        self.task = task
        self.mesh = mesh
        self.factors_of = factors_of
        self.counts = [1]
        self.made: dict[Value, LayoutChoice] = {}
        self.needed: dict[Value, dict[LayoutChoice, None]] = {}
        self.strategies: dict[Node, LayoutChoice] = {}
        self.arriving: list[LayoutChoice] = []
        self._leads: dict[Value, LayoutChoice] = {}  # The layout that a value's light readers follow.
        self._undecided: set[Value] = set()  # Possible partial sums, for which no reader has chosen a layout yet.
        self._order: dict[Value, int] = {}  # The order in which values were made.
        # Quantised weights: parameters with one byte to an element, and the values of that width made from them.
        self._packed = {
            value
            for value, input in zip(task.graph.inputs, task.inputs, strict=True)
            if input.role is Role.PARAMETER and value.dtype.itemsize == 1
        }
        # Every layer of a model asks the same questions.
        self._options = cache(LayoutOptions)
        self._enumerated = cache(self._enumerate)
        self._followed = cache(self._follow)
        self._applied = cache(self._apply)
        self._renumbered = cache(lambda options, dims: self._options_of(x.renumbered(dims) for x in options.layouts))
        self._whole = self._fixed(REPLICATED)
        self._output_layout = cache(self._choose_output_layout)

        self._add_inputs(cuts_from)
        for constant in task.graph.constants:
            self._define(constant, self._whole)
        for node in task.graph.nodes:
            if node.op is not torch.ops.aten.permute.default:
                self._add_node(node)
        arriving = dict(zip(task.graph.inputs, self.arriving, strict=True))
        for target, value in task.graph.writes.items():
            self._need(value, arriving[target])
        self.outputs = [self._output_layout(index) for index in range(len(task.outputs))]
        for value, choice in zip(task.graph.outputs, self.outputs, strict=True):
            self._need(value, choice)

    def sharding(self, picks: list[int]) -> Sharding:
        """Return the sharding that results from picking these choices, one for each variable."""
        graph = self.task.graph
        return Sharding(
            self.mesh,
            [choice.under(picks) for choice in self.arriving],
            [self.made[value].under(picks) for value in graph.inputs],
            [self.strategies.get(node, self._whole).under(picks) for node in graph.nodes],
            [choice.under(picks) for choice in self.outputs],
        )

    def _add_inputs(self, cuts_from: Callable[[tuple[Seed, ...]], CandidateCuts]) -> None:
        """Decide which layouts each input may have, and find the candidate cuts that spread from the inputs."""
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
                held = self._output_layout(input.gradient_of)
            elif index in fixed:
                held = self._fixed(fixed[index])
            elif input.role is Role.RANDOM_KEY:  # Rank 0 passes the key and the others zero.
                held = self._fixed(Layout((), wide_axes(mesh)))
            elif input.owner is not None and task.inputs[self._indices[input.owner]].role is Role.PARAMETER:
                held = self.made[values[self._indices[input.owner]]]
            elif input.name in quantised and value in used and value.numel() >= _FEWEST_TO_SPLIT:
                held = self._input_variable(value, must_split=True)  # Whoever quantises a model is short of memory.
            elif input.role is Role.PARAMETER and value in used:
                held = self._input_variable(value)
            elif input.name in task.caches:
                held = self._input_variable(value, task.caches[input.name])
            else:
                held = self._whole
            self._define(value, held)
            is_argument = input.role is Role.DATA and input.gradient_of is None
            if input.role is Role.DATA and index not in fixed and held == self._whole and value not in task.patches:
                # Every rank has it whole, so any part of it is at hand.
                self._leads[value] = self._input_variable(value)
            self.arriving.append(self._fixed(given.get(index, REPLICATED)) if is_argument else held)

    def _parts_of_quantised_weights(self) -> set[str]:
        """Return the names of the packed weights, and of their scales, whose names extend those of the weights."""
        named = zip(self.task.graph.inputs, self.task.inputs, strict=True)
        packed = {input.name for value, input in named if value in self._packed}
        if not packed:
            return set()
        found = set()
        for input in self.task.inputs:
            prefixes = itertools.accumulate(input.name.split("."), lambda start, word: f"{start}.{word}")
            if input.role is Role.PARAMETER and not packed.isdisjoint(prefixes):
                found.add(input.name)
        return found

    def _add_node(self, node: Node) -> None:
        """Let a node follow an operand or give it a variable, and record the layouts that it reads and makes."""
        factors = self.factors_of(node)
        roots = [through_permute(operand)[0] for operand in node.operands]
        leader = self._find_leader(node, factors, roots)
        if node.op is ops.per_rank:
            leader = None
            strategy = self._fixed(per_rank_strategy(factors, self.mesh))
        elif leader is None:
            has_partial_operands = bool(roots) and all(self._leads[root].options.may_be_partial for root in roots)
            may_be_partial = factors.rule.linear and has_partial_operands
            cuts = self._cuts.of(node, factors.splittable)
            strategy = self._new_variable(self._enumerated(cuts, factors.sizes, may_be_partial, factors))
        else:
            lead = self._lead_of(node.operands[leader])
            strategy = LayoutChoice(lead.variable, self._followed(factors, leader, lead.options))
        self.strategies[node] = strategy
        operands, results = self._applied(factors, strategy.options)
        for place, (operand, options) in enumerate(zip(node.operands, operands, strict=True)):
            needed = self._need(operand, LayoutChoice(strategy.variable, options))
            # The first light node that reduces a partial sum decides the layout which later readers follow.
            reduces = leader is None and not options.may_be_partial and not factors.rule.flops
            if reduces and place in factors.covering and roots[place] in self._undecided:
                self._leads[roots[place]] = needed
                self._undecided.remove(roots[place])
        for value, options in zip(node.values, results, strict=True):
            self._define(value, LayoutChoice(strategy.variable, options))
            if options.may_be_partial and (leader is None or roots[leader] in self._undecided):
                self._undecided.add(value)

    def _find_leader(self, node: Node, factors: Factors, roots: list[Value]) -> int | None:
        """Return the index of the operand that the node follows, or None if the node needs a variable.

        `roots` are its operands, seen through any permutation.
        """
        if node in self.task.patching:  # The new values are moved to the patched tensor, never the reverse.
            return 0
        if factors.rule.flops or not factors.covering or self._unpacks(node, roots):
            return None
        if factors.rule.linear and len(roots) == 1:
            return 0
        decided = [place for place in factors.covering if roots[place] not in self._undecided]

        def preference(place: int) -> tuple[bool, bool, int]:
            """Prefer an operand that may be split, then one that is never a partial sum, then the latest."""
            lead = self._leads[roots[place]]
            return lead != self._whole, not lead.options.may_be_partial, self._order[roots[place]]

        leader = max(decided, key=preference, default=None)
        if leader is None or self._leads[roots[leader]] != self._whole:
            return leader
        # Following a whole operand means running whole, which suits only small work with no partial sum to reduce.
        is_small = roots[leader].nbytes <= _SMALL_BYTES
        return leader if is_small and len(decided) == len(factors.covering) else None

    def _unpacks(self, node: Node, roots: list[Value]) -> bool:
        """Whether the node widens a quantised weight. Given a variable of its own, it lets the weight travel packed.

        Results that are still one byte wide are noted as packed too.
        """
        if self._packed.isdisjoint(roots):
            return False
        self._packed.update(value for value in node.values if value.dtype.itemsize == 1)
        return any(value.dtype.itemsize > 1 for value in node.values)

    def _choose_output_layout(self, index: int) -> LayoutChoice:
        """Return the layout in which an output leaves: its owner's, the one that was asked for, or any plain one."""
        owner, shape = self.task.outputs[index].owner, self.task.graph.outputs[index].shape
        if owner is not None:
            return self.arriving[self._indices[owner]]
        if (wanted := self.task.wanted_layout(index, self.mesh)) is not None:
            return self._fixed(wanted)
        plain = layouts_from([(dim, PLAIN) for dim in range(len(shape))], shape, self.mesh, False)
        return self._new_variable(self._options_of(layout for layout in plain if is_plain(layout, shape, self.mesh)))

    def _define(self, value: Value, choice: LayoutChoice) -> None:
        self.made[value] = self._leads[value] = choice
        self._order[value] = len(self._order)

    def _need(self, value: Value, choice: LayoutChoice) -> LayoutChoice:
        """Record that a value is read in some layout. Return that layout as it applies before any permutation."""
        root, order = through_permute(value)
        if order is not None:
            choice = LayoutChoice(choice.variable, self._renumbered(choice.options, order))
        self.needed.setdefault(root, {})[choice] = None
        return choice

    def _lead_of(self, value: Value) -> LayoutChoice:
        """Return the layout that a light reader of the value follows."""
        root, order = through_permute(value)
        lead = self._leads[root]
        if order is None:
            return lead
        return LayoutChoice(lead.variable, self._renumbered(lead.options, tuple(inverse_order(list(order)))))

    def _options_of(self, layouts: Iterable[Layout]) -> LayoutOptions:
        return self._options(tuple(layouts))

    def _fixed(self, layout: Layout) -> LayoutChoice:
        return LayoutChoice(0, self._options_of([layout]))

    def _new_variable(self, options: LayoutOptions) -> LayoutChoice:
        if len(options.layouts) == 1:
            return LayoutChoice(0, options)
        self.counts.append(len(options.layouts))
        return LayoutChoice(len(self.counts) - 1, options)

    def _input_variable(self, value: Value, whole_dims: Container[int] = (), must_split: bool = False) -> LayoutChoice:
        """Make a variable for an input's layout. With `must_split`, only layouts that use the most axes are offered."""
        cuts = self._cuts.of(value, (dim for dim in range(value.ndim) if dim not in whole_dims))
        options = self._enumerated(cuts, value.shape, False, None)
        if must_split:
            most = max(len(layout.used_axes) for layout in options.layouts)
            options = self._options_of(layout for layout in options.layouts if len(layout.used_axes) == most)
        return self._new_variable(options)

    def _enumerate(
        self, cuts: tuple[tuple[int, Grain], ...], shape: Shape, may_be_partial: bool, factors: Factors | None
    ) -> LayoutOptions:
        """List the layouts that the cuts allow for a tensor or, given `factors`, the valid strategies of a node."""
        layouts = layouts_from(cuts, shape, self.mesh, may_be_partial)
        if factors is None:
            return self._options_of(layouts)
        valid = list(filter(factors.is_valid, layouts))
        return self._options_of(
            [*valid, *(sent for layout in valid for sent in expert_parallel_strategies(factors, layout, self.mesh))]
        )

    def _follow(self, factors: Factors, leader: int, lead: LayoutOptions) -> LayoutOptions:
        """For each layout of the leader, return the strategy that keeps the most of it."""
        keep_partial = factors.rule.linear and len(factors.operands) == 1
        return self._options_of(factors.strategy_from(factors.operands[leader], x, keep_partial) for x in lead.layouts)

    def _apply(self, factors: Factors, strategies: LayoutOptions) -> tuple[list[LayoutOptions], list[LayoutOptions]]:
        """Return the layouts that these strategies give to each operand, and to each result."""
        operands = zip(*map(factors.operand_layouts, strategies.layouts), strict=True)
        results = zip(*map(factors.result_layouts, strategies.layouts), strict=True)
        return [self._options_of(layouts) for layouts in operands], [self._options_of(layouts) for layouts in results]

"""Cutting a program in two: a module's forward from its backward, or a step at the point where some outputs are ready.

The cut is made in the unscheduled graph, and each part is then scheduled by itself. The values that the second part
needs from the first are called carried.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardwise.compiler.schedule.order import REACH, overlap_collectives, sink_to_first_use
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.search.task import Task
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.liveness import is_element_wise, is_view
from shardwise.compiler.spmd.program import Loop, Program, RuntimeChecks, Update
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.rewrite import Results, Rewriter

aten = torch.ops.aten


class Partition:
    """A program cut in two. `first` is the first part, and `rest` makes the second.

    The first part runs the `early` nodes, gives `outputs` and then the carried values, and makes the checks. The second
    gives `results`. It takes the carried values, and then some of the inputs in `brought`, which the first does not
    read. It runs the early nodes in `again` a second time, so that their values need not be carried. The first part
    makes the updates, unless `updates_last`.
    """

    def __init__(
        self,
        whole: Program,
        work: Work,
        early: set[Node],
        again: set[Node],
        outputs: list[Value],
        results: list[Value],
        brought: Collection[Value] = (),
        updates_last: bool = False,
    ) -> None:
        graph = self._graph = _unscheduled(whole)
        self._whole = whole
        self._work = work
        self._updates_last = updates_last
        count = len(graph.inputs) - len(whole.devices)
        inputs, self._ranks = graph.inputs[:count], graph.inputs[count:]

        needed = dict.fromkeys(results)  # By the second part. It is a dict for its order.
        if updates_last:
            needed.update(dict.fromkeys(_updated_values(whole)))
        self._later: list[Node] = []
        for node in reversed(graph.nodes):
            if node not in early or (node in again and not needed.keys().isdisjoint(node.values)):
                self._later.append(node)
                needed.update(dict.fromkeys(node.operands))
        # In their own order, all repeated nodes would run first, and their results be held until they are needed.
        self._later = sink_to_first_use(self._later[::-1], early)
        at_hand = {*self._ranks, *graph.constants, *brought, *(value for node in self._later for value in node.values)}
        self._carried = [value for value in needed if value not in at_hand]

        # A carried value that is an input or an output anyway needs no output of its own, unless it may change between
        # the parts. If the first part makes the updates, those change inputs, and the caller may change the outputs.
        changing = set() if updates_last else {*outputs, *(inputs[place] for place in whole.written_inputs())}
        places = {value: place for place, value in enumerate(inputs + outputs) if value not in changing}
        passed = [value for value in self._carried if value not in places]
        places |= {value: place for place, value in enumerate(passed, count + len(outputs))}
        self.carried = [places[value] for value in self._carried]  # Indices into first's inputs, then outputs.

        # The first part keeps the whole program's list of inputs, with empty tensors for those that come later.
        inputs = [Value(value.type.reshaped([0])) if value in brought else value for value in graph.inputs]
        first = Graph(inputs, graph.constants, [node for node in graph.nodes if node in early], outputs + passed)
        self.first = self._finish_part(first, {}, whole.checks, not updates_last)

    def rest(
        self,
        results: list[Value],
        brought: Collection[Value] = (),
        zero: Collection[Value] = frozenset(),
        checks: RuntimeChecks | None = None,
    ) -> Program:
        """Make the second part. The values in `zero` are known to be zeros, so they are left out, also from sums."""
        rewriter = Rewriter(
            Graph([*self._carried, *brought, *self._ranks], self._graph.constants, self._later, results)
        )
        for index, value in enumerate(self._carried):
            rewriter.replace_input(index, value.type)

        def operand(value: Value) -> Value:
            if value not in zero:
                return rewriter.latest(value)
            shape, dtype, device = value.type
            return rewriter.emit(aten.full.default, value.type, list(shape), 0, dtype=dtype, device=device)

        def without_zeros(node: Node) -> Results:
            terms = [value for value in node.operands if value not in zero]
            if node.op is aten.add.Tensor and not node.kwargs and _has_one_nonzero_term(node, terms):
                return [rewriter.latest(terms[0])]
            if all(value in zero for value in node.values):
                return [None] * len(node.results)
            return rewriter.copy_node(node, operand)

        graph = rewriter.rewrite(without_zeros)
        return self._finish_part(graph, rewriter.copies, checks, self._updates_last, in_flight=frozenset(), origins={})

    def _finish_part(
        self, part: Graph, copies: dict[Value, Value], checks: RuntimeChecks | None, updates: bool, **changes: Any
    ) -> Program:
        """Schedule a part, after adding outputs for what its checks read, and its updates if it makes them."""
        whole_values = self._graph.inputs + self._graph.outputs
        indices = {value: index for index, value in enumerate(part.inputs)}

        def index_in_part(index_in_whole: int) -> int:
            value = whole_values[index_in_whole]
            value = copies.get(value, value)
            if value not in indices:
                indices[value] = len(part.inputs) + len(part.outputs)
                part.outputs.append(value)
            return indices[value]

        if checks is not None:
            checks = checks._replace(output=index_in_part(len(self._graph.inputs) + checks.output) - len(part.inputs))
        own = []
        if updates:
            own = [Update(kernel, list(map(index_in_part, operands))) for kernel, operands in self._whole.updates]
        program = replace(self._whole, graph=part.pruned(), updates=own, checks=checks, backward_checks=None, **changes)
        return overlap_collectives(program, self._work, self._whole.reach)


class ForwardBackward(Partition):
    """A module's joint program, cut into forward and backward.

    `first` is the forward. It takes all of the task's inputs, with empty tensors for the outputs' gradients. The task's
    outputs from `first_gradient` on are the gradients that backward gives.
    """

    def __init__(self, joint: Program, task: Task, first_gradient: int, work: Work) -> None:
        graph = _unscheduled(joint)
        self._gradients = range(first_gradient, len(task.outputs))
        named = zip(task.inputs, graph.inputs, strict=False)
        self._brought = {input.gradient_of: value for input, value in named if input.gradient_of is not None}
        outputs = graph.outputs[:first_gradient]
        results = [*(graph.outputs[place] for place in self._gradients), *_checked_values(joint, joint.backward_checks)]
        early = _nodes_needed_for(graph, [*outputs, *_checked_values(joint, joint.checks), *_updated_values(joint)])
        again = _cheap_to_repeat(graph, early, results)
        super().__init__(joint, work, early, again, outputs, results, set(self._brought.values()))

    def backward(self, outputs: tuple[int, ...]) -> tuple[Program, list[int]]:
        """Make the backward for the case that only these of the forward's outputs get a gradient.

        Backward is linear in those gradients, so whatever depends only on the others is dropped. Also returns the
        indices of the task's outputs that this backward gives. The other inputs get no gradient.
        """
        graph, checks = self._graph, self._whole.backward_checks
        present = [self._brought[output] for output in outputs]
        zero = _dependents(graph, self._brought.values()) - _dependents(graph, present)
        gives = [place for place in self._gradients if graph.outputs[place] not in zero]
        if not zero.isdisjoint(_checked_values(self._whole, checks)):
            checks = None
        return self.rest([graph.outputs[place] for place in gives], present, zero, checks), gives


class TwoParts(NamedTuple):
    """A step in two parts, of which the second makes the updates."""

    first: Program
    rest: Program
    carried: list[int]  # What `rest` takes, as indices into the first part's inputs followed by its outputs.
    early: list[int]  # The indices of the whole program's outputs that the first part gives.
    late: list[int]  # And of those that the second gives.


def split_at_outputs(program: Program, urgent: Iterable[int], work: Work) -> TwoParts:
    """Cut a program where the outputs with the indices `urgent` are ready, so that they can be sent while the rest
    runs.

    Other work is put off to the second part, but not past more than a few heavy operators, since that holds memory.
    """
    graph = _unscheduled(program)
    reach = min(program.reach, REACH)
    nodes = _nodes_needed_for(
        graph, [*(graph.outputs[place] for place in urgent), *_checked_values(program, program.checks)]
    )
    heavy = [index for index, node in enumerate(graph.nodes) if node in nodes and work.flops(node)]
    if len(heavy) > reach:
        nodes.update(graph.nodes[: heavy[-int(reach) - 1]])
    places = range(program.result_count)
    late = [place for place in places if (node := graph.outputs[place].node) is not None and node not in nodes]
    early = sorted({*places} - {*late})
    outputs = [graph.outputs[place] for place in early]
    results = [graph.outputs[place] for place in late]
    # A view is taken again, since passing it on would copy it.
    parts = Partition(program, work, nodes, set(filter(is_view, nodes)), outputs, results, updates_last=True)
    return TwoParts(parts.first, parts.rest(results), parts.carried, early, late)


def _dependents(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """Like `Graph.dependents`, but it looks inside loops, each of whose results depends only on some operands."""
    found = set(values)
    for node in graph.nodes:
        if isinstance(node.op, Loop):
            body = node.op.body.unscheduled
            assert body is not None
            inner = _dependents(body, (own for own, x in zip(body.inputs, node.operands, strict=False) if x in found))
            found.update(value for value, own in zip(node.values, body.outputs, strict=True) if own in inner)
        elif not found.isdisjoint(node.operands):
            found.update(node.values)
    return found


def _unscheduled(program: Program) -> Graph:
    assert program.unscheduled is not None
    return program.unscheduled


def _checked_values(program: Program, checks: RuntimeChecks | None) -> list[Value]:
    return [_unscheduled(program).outputs[checks.output]] if checks else []


def _updated_values(program: Program) -> list[Value]:
    border = _unscheduled(program).inputs + _unscheduled(program).outputs
    return [border[place] for update in program.updates for place in update.operands]


def _nodes_needed_for(graph: Graph, values: list[Value]) -> set[Node]:
    """The nodes that the values need, and also those that run for their effect or wait for an input in flight."""
    arrived = [node.values[0] for node in graph.nodes if node.op is arrive]
    return set(replace(graph, outputs=values + arrived).pruned().nodes)


def _cheap_to_repeat(graph: Graph, early: set[Node], results: list[Value]) -> set[Node]:
    """Choose the forward's nodes that backward runs again, to carry less.

    They are views, fetches of weights that must not be kept, and element-wise work on what is carried anyway.
    """
    needed = {*(value for node in graph.nodes if node not in early for value in node.operands), *results}
    at_hand = {*graph.inputs, *graph.constants}  # What backward has at no further cost.
    again = set()
    for node in graph.nodes:
        if node not in early:
            continue
        is_never_kept = node.op is ops.supply and node.args[1] == ops.NEVER_KEPT
        if is_view(node) or is_never_kept or (is_element_wise(node) and at_hand.issuperset(node.operands)):
            again.add(node)
        if not needed.isdisjoint(node.values) or (node in again and at_hand.issuperset(node.operands)):
            at_hand.update(value for value in node.values if node in again or value in needed)
            if is_view(node):
                at_hand.update(node.operands)
    return again


def _has_one_nonzero_term(add: Node, terms: list[Value]) -> bool:
    """Whether a sum of two tensors equals the only one of them that is in `terms`, with no broadcast or cast."""
    return len(add.operands) == 2 and [term.type for term in terms] == add.result_types

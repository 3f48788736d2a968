"""Cutting a program in two: a module's forward from its backward, or a step where some outputs are ready."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardwise.compiler.schedule.order import REACH, scheduled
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
    """The first part runs the `early` nodes, gives `outputs` and makes the checks. The rest gives `results`.

    The rest runs the early nodes in `again` a second time, to spare carrying their values. It takes the values that are
    carried, and then some of those that are `brought`, which are inputs that the first part does not read.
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
        self._whole, self._work, self._updates_last = whole, work, updates_last
        count = len(graph.inputs) - len(whole.devices)
        inputs, self._ranks = graph.inputs[:count], graph.inputs[count:]

        needed, self._later = dict.fromkeys(results + _updated(whole) * updates_last), list[Node]()
        for node in reversed(graph.nodes):
            if node not in early or (node in again and not needed.keys().isdisjoint(node.values)):
                self._later.append(node)
                needed.update(dict.fromkeys(node.operands))
        self._later.reverse()
        at_hand = {*self._ranks, *graph.constants, *brought, *(value for node in self._later for value in node.values)}
        self._carried = [value for value in needed if value not in at_hand]

        # If the first part makes the updates, the caller's code runs before the rest, and may change the outputs too.
        changing = set() if updates_last else {*outputs, *(inputs[place] for place in whole.written_inputs())}
        places = {value: place for place, value in enumerate(inputs + outputs) if value not in changing}
        passed = [value for value in self._carried if value not in places]
        places |= {value: place for place, value in enumerate(passed, count + len(outputs))}
        self.carried = [places[value] for value in self._carried]  # In the first part's inputs, then its outputs.

        inputs = [Value(value.type.reshaped([0])) if value in brought else value for value in graph.inputs]
        first = Graph(inputs, graph.constants, [node for node in graph.nodes if node in early], outputs + passed)
        self.first = self._finished(first, {}, whole.checks, not updates_last)

    def rest(
        self,
        results: list[Value],
        brought: Collection[Value] = (),
        zero: Collection[Value] = frozenset(),
        checks: RuntimeChecks | None = None,
    ) -> Program:
        """The `zero` values are not computed, and fall out of sums."""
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
            if node.op is aten.add.Tensor and not node.kwargs and _is_lone_term(node, terms):
                return [rewriter.latest(terms[0])]
            if all(value in zero for value in node.values):
                return [None] * len(node.results)
            return rewriter.copy_node(node, operand)

        graph = rewriter.rewrite(without_zeros)
        return self._finished(graph, rewriter.copies, checks, self._updates_last, in_flight=frozenset(), origins={})

    def _finished(
        self, part: Graph, copies: dict[Value, Value], checks: RuntimeChecks | None, updates: bool, **changes: Any
    ) -> Program:
        """Scheduled, with further outputs for what its checks and its updates read."""
        border, places = self._graph.inputs + self._graph.outputs, {v: at for at, v in enumerate(part.inputs)}

        def place_in_part(place: int) -> int:
            if (value := copies.get(border[place], border[place])) not in places:
                places[value] = len(part.inputs) + len(part.outputs)
                part.outputs.append(value)
            return places[value]

        if checks is not None:
            checks = checks._replace(output=place_in_part(len(self._graph.inputs) + checks.output) - len(part.inputs))
        own = [Update(kernel, list(map(place_in_part, read))) for kernel, read in self._whole.updates * updates]
        program = replace(self._whole, graph=part.pruned(), updates=own, checks=checks, backward_checks=None, **changes)
        return scheduled(program, self._work, self._whole.reach)


class ForwardBackward(Partition):
    """A module's. `first` is the forward: it takes the task's inputs, with the outputs' gradients empty."""

    def __init__(self, joint: Program, task: Task, first_gradient: int, work: Work) -> None:
        graph = _unscheduled(joint)
        self._gradients = range(first_gradient, len(task.outputs))
        named = zip(task.inputs, graph.inputs, strict=False)
        self._brought = {input.gradient_of: value for input, value in named if input.gradient_of is not None}
        outputs = graph.outputs[:first_gradient]
        results = [*(graph.outputs[place] for place in self._gradients), *_checked(joint, joint.backward_checks)]
        early = _needed_for(graph, [*outputs, *_checked(joint, joint.checks), *_updated(joint)])
        again = _cheap_to_repeat(graph, early, results)
        super().__init__(joint, work, early, again, outputs, results, set(self._brought.values()))

    def backward(self, outputs: tuple[int, ...]) -> tuple[Program, list[int]]:
        """For gradients of these outputs only, and which of the task's outputs it gives. Other inputs get no gradient.

        Backward is linear in those gradients, so what only the others feed falls away.
        """
        graph, checks = self._graph, self._whole.backward_checks
        present = [self._brought[output] for output in outputs]
        zero = _dependents(graph, self._brought.values()) - _dependents(graph, present)
        gives = [place for place in self._gradients if graph.outputs[place] not in zero]
        checks = checks if zero.isdisjoint(_checked(self._whole, checks)) else None
        return self.rest([graph.outputs[place] for place in gives], present, zero, checks), gives


class Paused(NamedTuple):
    first: Program
    rest: Program
    carried: list[int]
    early: list[int]  # The places of the whole program's outputs that the first part gives.
    late: list[int]


def paused(program: Program, urgent: Iterable[int], work: Work) -> Paused:
    """The outputs at the places `urgent` come from the first part, so that they can be sent off before the rest runs.

    Other work is put off, but not past more than a few heavy nodes, since it holds memory.
    """
    graph, reach = _unscheduled(program), min(program.reach, REACH)
    nodes = _needed_for(graph, [*(graph.outputs[place] for place in urgent), *_checked(program, program.checks)])
    heavy = [index for index, node in enumerate(graph.nodes) if node in nodes and work.flops(node)]
    nodes.update(graph.nodes[: heavy[-int(reach) - 1]] if len(heavy) > reach else ())
    places = range(program.result_count)
    late = [place for place in places if (node := graph.outputs[place].node) is not None and node not in nodes]
    early = sorted({*places} - {*late})
    outputs, results = ([graph.outputs[place] for place in side] for side in (early, late))
    # A view is taken again, since passing it on would copy it.
    parts = Partition(program, work, nodes, set(filter(is_view, nodes)), outputs, results, updates_last=True)
    return Paused(parts.first, parts.rest(results), parts.carried, early, late)


def _dependents(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """Each result of a loop depends only on some of its operands."""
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


def _checked(program: Program, checks: RuntimeChecks | None) -> list[Value]:
    return [_unscheduled(program).outputs[checks.output]] if checks else []


def _updated(program: Program) -> list[Value]:
    border = _unscheduled(program).inputs + _unscheduled(program).outputs
    return [border[place] for update in program.updates for place in update.operands]


def _needed_for(graph: Graph, values: list[Value]) -> set[Node]:
    arrived = [node.values[0] for node in graph.nodes if node.op is arrive]
    return set(replace(graph, outputs=values + arrived).pruned().nodes)


def _cheap_to_repeat(graph: Graph, early: set[Node], results: list[Value]) -> set[Node]:
    """Views, and light work on what is carried anyway."""
    needed = {*(value for node in graph.nodes if node not in early for value in node.operands), *results}
    at_hand, again = {*graph.inputs, *graph.constants}, set()
    for node in (node for node in graph.nodes if node in early):
        is_never_kept = node.op is ops.supply and node.args[1] == ops.NEVER_KEPT
        if is_view(node) or is_never_kept or (is_element_wise(node) and at_hand.issuperset(node.operands)):
            again.add(node)
        if not needed.isdisjoint(node.values) or (node in again and at_hand.issuperset(node.operands)):
            at_hand.update(value for value in node.values if node in again or value in needed)
            at_hand.update(node.operands if is_view(node) else ())
    return again


def _is_lone_term(add: Node, terms: list[Value]) -> bool:
    return len(add.operands) == 2 and [term.type for term in terms] == add.result_types

"""Cutting a module's program into a forward and a backward."""

from dataclasses import replace
from typing import NamedTuple

import torch

from shardwise.capture.backward import dependents
from shardwise.graph.ir import Graph, Node, Value
from shardwise.lowering.arrival import arrive
from shardwise.lowering.copying import Copier
from shardwise.lowering.memory import is_element_wise, is_view
from shardwise.lowering.program import Program, Update
from shardwise.lowering.schedule import scheduled
from shardwise.lowering.work import Work
from shardwise.planner.task import Task

aten = torch.ops.aten


class Backward(NamedTuple):
    """Takes the saved tensors, and then the gradients of some outputs."""

    program: Program
    gives: list[int]  # Which of the task's outputs are its first outputs. Other inputs get no gradient.


class Halves:
    """`forward` takes the task's inputs, with the gradients empty, and gives its outputs up to `first_gradient`."""

    def __init__(self, joint: Program, task: Task, first_gradient: int, work: Work) -> None:
        assert joint.unscheduled is not None
        graph = self._graph = joint.unscheduled
        self._joint, self._work = joint, work
        self._gradients = range(first_gradient, len(task.outputs))
        named = zip(task.inputs, graph.inputs, strict=False)
        self._brought = {input.gradient_of: value for input, value in named if input.gradient_of is not None}
        self._ranks = graph.inputs[len(task.inputs) :]
        later = [*self._gradients, *([joint.backward_verdict.output] if joint.backward_verdict else [])]
        places = [place for place in range(len(graph.outputs)) if place not in later]
        outputs = [graph.outputs[place] for place in places]
        arrived = [node.values[0] for node in graph.nodes if node.op is arrive]
        early = set(replace(graph, outputs=outputs + arrived).pruned().nodes)
        self._later_nodes, self._saved = self._cut(early, [graph.outputs[place] for place in later])

        # Backward needs what an input held before the forward wrote to it, so that is copied.
        written = {graph.inputs[place] for place in joint.written_inputs()}
        border = {value: place for place, value in enumerate(graph.inputs) if value not in written}
        kept = [value for value in self._saved if value not in border]
        border |= {value: place for place, value in enumerate(kept, len(graph.inputs) + len(outputs))}
        self.saved_places = [border[value] for value in self._saved]  # In the forward's inputs followed by its outputs.

        empty = {value: Value(value.type.reshaped([0])) for value in self._brought.values()}
        inputs = [empty.get(value, value) for value in graph.inputs]
        forward = Graph(inputs, graph.constants, graph.nodes, outputs + kept).pruned()
        moved = {len(inputs) + old: len(inputs) + new for new, old in enumerate(places)}
        updates = [Update(kernel, [moved.get(at, at) for at in operands]) for kernel, operands in joint.updates]
        verdict = joint.verdict and joint.verdict._replace(output=places.index(joint.verdict.output))
        self.forward = scheduled(replace(joint, graph=forward, updates=updates, verdict=verdict), work, joint.reach)

    def backward(self, outputs: tuple[int, ...]) -> Backward:
        """For gradients of these outputs only. Backward is linear in them, so what only the others feed falls away."""
        graph, joint, copier = self._graph, self._joint, Copier()
        present = [self._brought[output] for output in outputs]
        absent = dependents(graph, list(self._brought.values())) - dependents(graph, present)
        copier.copies = {value: Value(value.type) for value in self._saved}
        inputs = [*copier.copies.values(), *present, *self._ranks]

        def operand(value: Value) -> Value:
            if value not in absent:
                return copier.latest(value)
            shape, dtype, device = value.type
            copier.nodes.append(
                Node(aten.full.default, (list(shape), 0), {"dtype": dtype, "device": device}, [value.type])
            )
            return copier.nodes[-1].values[0]

        for node in self._later_nodes:
            terms = [value for value in node.operands if value not in absent]
            if node.op is aten.add.Tensor and not node.kwargs and _is_lone_term(node, terms):
                copier.copies[node.values[0]] = copier.latest(terms[0])
            elif absent.isdisjoint(node.values):
                copier.copy(node, operand)
        gives = [place for place in self._gradients if graph.outputs[place] not in absent]
        results = [copier.latest(graph.outputs[place]) for place in gives]
        verdict = joint.backward_verdict
        if verdict is not None and graph.outputs[verdict.output] not in absent:
            results.append(copier.latest(graph.outputs[verdict.output]))
        verdict = verdict._replace(output=len(gives)) if verdict and results[len(gives) :] else None
        backward = Graph(inputs, graph.constants, copier.nodes, results).pruned()
        program = replace(joint, graph=backward, updates=[], verdict=verdict, in_flight=frozenset(), origins={})
        return Backward(scheduled(program, self._work, joint.reach), gives)

    def _cut(self, early: set[Node], results: list[Value]) -> tuple[list[Node], list[Value]]:
        """Backward's nodes, and what they read from forward. Light work on what is saved anyway is done again."""
        graph = self._graph
        free = {*graph.constants, *self._ranks, *self._brought.values()}
        needed = dict.fromkeys([*(v for node in graph.nodes if node not in early for v in node.operands), *results])
        at_hand = {*graph.inputs, *graph.constants}
        again = set()
        for node in (node for node in graph.nodes if node in early):
            if is_view(node) or (is_element_wise(node) and at_hand.issuperset(node.operands)):
                again.add(node)
            if not needed.keys().isdisjoint(node.values) or (node in again and at_hand.issuperset(node.operands)):
                at_hand.update(value for value in node.values if node in again or value in needed)
                at_hand.update(node.operands if is_view(node) else ())
        later = []
        for node in reversed(graph.nodes):
            if node not in early or (node in again and node.values[0] in needed):
                later.append(node)
                needed.update(dict.fromkeys(node.operands))
        made = {value for node in later for value in node.values}
        return later[::-1], [value for value in needed if value not in made and value not in free]


def _is_lone_term(add: Node, terms: list[Value]) -> bool:
    return len(add.operands) == 2 and [term.type for term in terms] == add.result_types

"""Finding outputs such as logits, which a module returns beside the loss that it has computed from them.

Callers seldom look at them. So the graph gives the much smaller tensor from which each follows, such as the last hidden
states, and the planner is free to split the large one or to make it in chunks.
"""

from typing import Any

import torch

from shardwise.frontend.trace.captured import LazyOutput
from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.ir.graph import Graph, Value
from shardwise.ir.layout.sizes import elements
from shardwise.ir.roles import Role

_LEAST_BYTES = 2**20
_LEAST_RATIO = 4  # Of its elements to those of its source.
_MOST_NODES = 32


def make_outputs_lazy(fake_inputs: FakeInputs) -> dict[int, LazyOutput]:
    """Before backward is traced. Each one's place among the outputs goes to its source, which gets no gradient."""
    graph, fakes, outputs = fake_inputs.recorder.graph, fake_inputs.output_fakes, fake_inputs.outputs
    returned = [index for index, output in enumerate(outputs) if output.is_returned]
    losses = [index for index in returned if not fakes[index].ndim and fakes[index].is_floating_point()]
    found = {}
    for index in returned if losses else ():
        value, fake = graph.outputs[index], fakes[index]
        if value.nbytes < _LEAST_BYTES or graph.outputs.count(value) > 1 or not fake.is_contiguous():
            continue
        later = graph.dependents([value])
        feeds_a_loss = any(graph.outputs[loss] in later and _has_history_of(fakes[loss], fake) for loss in losses)
        if feeds_a_loss and (lazy := _recipe_for(value, fake_inputs)) is not None:
            fed = [other for other, each in enumerate(graph.outputs) if other != index and each in later]
            found[index] = lazy._replace(requires_grad=fake.requires_grad, feeds=fed)
    for index, lazy in found.items():
        graph.outputs[index] = lazy.recipe.inputs[0]
    return found


def _has_history_of(loss: torch.Tensor, output: torch.Tensor) -> bool:
    """Then whatever the output's gradient would reach gets one from the loss too."""
    if not output.requires_grad:
        return True
    nodes: list[Any] = [loss.grad_fn]
    seen = set(nodes)
    for node in filter(None, nodes):
        if node is output.grad_fn:
            return True
        earlier = {each for each, _ in node.next_functions} - seen
        nodes += earlier
        seen |= earlier
    return False


def _recipe_for(value: Value, fake_inputs: FakeInputs) -> LazyOutput | None:
    """If a few operators make it from one much smaller tensor, and from state that the call does not write to."""
    graph = fake_inputs.recorder.graph
    state = {
        each: input.name
        for each in graph.inputs
        if (input := fake_inputs.input_of(each)).role in (Role.PARAMETER, Role.BUFFER)
        and fake_inputs.recorder.value_of(fake_inputs.fakes[input.name]) is each
    }
    activations = graph.dependents([each for each in graph.inputs if each not in state])
    needed = {value}
    for node in reversed(graph.nodes):
        if len(needed) == 1 and _is_much_smaller(next(iter(needed)), value):
            break
        if not needed.isdisjoint(node.values):
            needed = needed.difference(node.values) | activations.intersection(node.operands)
    if len(needed) != 1 or not _is_much_smaller(source := needed.pop(), value):
        return None
    nodes = graph.needed_for([value], at_hand={source})
    if len(nodes) > _MOST_NODES or any(node.draw is not None or not str(node.op).startswith("aten.") for node in nodes):
        return None
    operands = dict.fromkeys(operand for node in nodes for operand in node.operands)
    weights = [operand for operand in operands if operand in state]
    constants = {operand: graph.constants[operand] for operand in operands if operand in graph.constants}
    return LazyOutput(Graph([source, *weights], constants, nodes, [value]), [state[weight] for weight in weights])


def _is_much_smaller(source: Value, value: Value) -> bool:
    return _LEAST_RATIO * elements(source.shape) <= elements(value.shape)

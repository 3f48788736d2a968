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

_LEAST_BYTES = 2**20  # A smaller output is not worth it.
_LEAST_RATIO = 4  # Of the output's elements to those of the tensor that it is computed from.
_MOST_NODES = 32  # Between those two.


def make_outputs_lazy(fake_inputs: FakeInputs) -> dict[int, LazyOutput]:
    """Replace each such output of the graph by its source, and return how to compute it, by its index.

    Call this before backward is traced. The source gets no gradient as an output.
    """
    graph, fakes, outputs = fake_inputs.recorder.graph, fake_inputs.output_fakes, fake_inputs.outputs
    returned = [index for index, output in enumerate(outputs) if output.is_returned]
    losses = [index for index in returned if not fakes[index].ndim and fakes[index].is_floating_point()]
    if not losses:
        return {}
    found = {}
    for index in returned:
        value, fake = graph.outputs[index], fakes[index]
        if value.nbytes < _LEAST_BYTES or graph.outputs.count(value) > 1 or not fake.is_contiguous():
            continue
        dependents = graph.dependents([value])
        feeds_a_loss = any(
            graph.outputs[loss] in dependents and _backward_reaches(fakes[loss], fake) for loss in losses
        )
        if feeds_a_loss and (lazy := _recipe_for(value, fake_inputs)) is not None:
            fed = [other for other, each in enumerate(graph.outputs) if other != index and each in dependents]
            found[index] = lazy._replace(requires_grad=fake.requires_grad, feeds=fed)
    for index, lazy in found.items():
        graph.outputs[index] = lazy.recipe.inputs[0]
    return found


def _backward_reaches(loss: torch.Tensor, output: torch.Tensor) -> bool:
    """Whether backward from `loss` passes through `output`, or `output` needs no gradient.

    Then every tensor that a gradient of the output would reach gets one from the loss too.
    """
    if not output.requires_grad:
        return True
    nodes: list[Any] = [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:  # The list grows during this loop.
        if node is None:
            continue
        if node is output.grad_fn:
            return True
        earlier = {each for each, _ in node.next_functions} - seen
        nodes += earlier
        seen |= earlier
    return False


def _recipe_for(value: Value, fake_inputs: FakeInputs) -> LazyOutput | None:
    """Find a few operators that make `value` from one much smaller tensor, and from state that is not written to."""
    recorder = fake_inputs.recorder
    graph = recorder.graph
    state: dict[Value, str] = {}
    for each in graph.inputs:
        name, role, *_ = fake_inputs.input_of(each)
        if role in (Role.PARAMETER, Role.BUFFER) and recorder.value_of(fake_inputs.fakes[name]) is each:
            state[each] = name
    activations = graph.dependents([each for each in graph.inputs if each not in state])
    # Go back through the graph, until `value` follows from a single activation that is small enough.
    needed = {value}
    for node in reversed(graph.nodes):
        if len(needed) == 1 and _is_much_smaller(next(iter(needed)), value):
            break
        if not needed.isdisjoint(node.values):
            needed = needed.difference(node.values) | activations.intersection(node.operands)
    if len(needed) != 1:
        return None
    (source,) = needed
    if not _is_much_smaller(source, value):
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

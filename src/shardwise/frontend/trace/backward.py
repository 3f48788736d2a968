"""Tracing the backward that a caller will run from a module's outputs, so that both directions are planned together."""

from collections.abc import Container

import torch

from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.ir import ops
from shardwise.ir.execute import plain_operators
from shardwise.ir.graph import Graph, Value
from shardwise.ir.recorder import Untraceable
from shardwise.ir.roles import Input


def trace_backward(fake_inputs: FakeInputs, left_out: Container[int]) -> dict[str, torch.Tensor]:
    """Record backward from the differentiable outputs, except those at the indices `left_out`.

    Each output's gradient is a new input of the graph. Returns the gradients of the inputs that it reaches, by name.
    """
    outputs = enumerate(fake_inputs.output_fakes)
    roots = {index: fake for index, fake in outputs if fake.requires_grad and index not in left_out}
    leaves = {name: fake for name, fake in fake_inputs.fakes.items() if fake.requires_grad and fake.is_leaf}
    before = [fake.grad for fake in leaves.values()]
    for fake in leaves.values():
        fake.grad = None
    with plain_operators():
        torch.autograd.backward(list(roots.values()), list(map(fake_inputs.gradient_for, roots)))
    gradients = {name: fake.grad for name, fake in leaves.items() if fake.grad is not None}
    for fake, grad in zip(leaves.values(), before, strict=True):
        fake.grad = grad
    return gradients


def finish_joint_graph(graph: Graph, inputs: list[Input], first_gradient: int) -> list[Input]:
    """Check a graph of forward and backward, remove its unused `.grad` inputs, and return the remaining inputs.

    Without those inputs, one program serves both a first backward and the ones that accumulate.
    """
    output_grads = [value for value, input in zip(graph.inputs, inputs, strict=True) if input.gradient_of is not None]
    read_by_python = [node.operands[0] for node in graph.nodes if node.op is ops.read]
    needed_after_forward = [*graph.outputs[:first_gradient], *graph.writes.values(), *read_by_python]
    if not graph.dependents(output_grads).isdisjoint(needed_after_forward):
        raise Untraceable(
            "its backward reads, changes or stores a tensor, as a hook may. Compile a whole step, with backward() "
            "inside it."
        )
    used = used_values(graph)
    kept = {
        value: input
        for value, input in zip(graph.inputs, inputs, strict=True)
        if value in used or not input.name.endswith(".grad")
    }
    graph.inputs = list(kept)
    return list(kept.values())


def used_values(graph: Graph) -> set[Value]:
    """Return the values that a node reads, that the graph returns, or that are on either side of a write."""
    return {*graph.users(), *graph.outputs, *graph.writes, *graph.writes.values()}

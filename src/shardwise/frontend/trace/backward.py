"""Tracing the backward that a caller will run from a module's outputs, so that both directions are planned together."""

from collections.abc import Container

import torch

from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.ir import ops
from shardwise.ir.execute import plain_operators
from shardwise.ir.graph import Graph
from shardwise.ir.recorder import Untraceable
from shardwise.ir.roles import Input


def trace_backward(fake_inputs: FakeInputs, left_out: Container[int]) -> dict[str, torch.Tensor]:
    """From a new input for each differentiable output. Gives the gradients of the inputs that it reaches, by name."""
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
    """Drop the unread `.grad` inputs, so that one program serves a first backward and those that accumulate."""
    brought = [value for value, input in zip(graph.inputs, inputs, strict=True) if input.gradient_of is not None]
    read = [node.operands[0] for node in graph.nodes if node.op is ops.read]
    if not graph.dependents(brought).isdisjoint([*graph.outputs[:first_gradient], *graph.writes.values(), *read]):
        raise Untraceable(
            "its backward reads, changes or stores a tensor, as a hook may. Compile a whole step, with backward() "
            "inside it."
        )
    used = {*graph.users(), *graph.outputs, *graph.writes, *graph.writes.values()}
    kept = {v: i for v, i in zip(graph.inputs, inputs, strict=True) if v in used or not i.name.endswith(".grad")}
    graph.inputs = list(kept)
    return list(kept.values())

"""Keeping gradients and optimizer state out of a graph, so that the program of a first backward serves later ones.

Under gradient accumulation, later calls see `.grad` tensors and optimizer state that the first call did not. If these
stayed inputs, each such call would have a different graph, and would need a plan and code of its own.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from shardwise.frontend.trace.captured import Captured, Effect, Target
from shardwise.frontend.trace.results import TensorLeaf
from shardwise.ir.checked import checks_its_operands
from shardwise.ir.graph import Node, Value
from shardwise.ir.roles import STATE, Output, Role


class SpareMemory(NamedTuple):
    """What a program leaves of its memory budget, for state that it was not planned with."""

    inputs: frozenset[str]  # The names of the inputs that it was planned with.
    nbytes: float  # How many bytes of whole tensors fit, if they are split as its gradients are.


def without_later_state(captured: Captured, room: SpareMemory) -> Captured:
    """Remove the inputs that only a later call has, if there is room to keep them outside the program.

    These are new state that the step does not read, and each `.grad` that the step only adds to. For such a `.grad`,
    the graph returns the term to add, as if the `.grad` had been None, and an effect adds it after the run.
    """
    graph, users = captured.graph, captured.graph.users()
    results = [*graph.outputs, *graph.writes.values()]
    by_name = {input.name: value for input, value in zip(captured.inputs, graph.inputs, strict=True)}
    gets_new_grad = {place for target, place, *_ in captured.effects if target is Target.GRAD}
    terms: dict[str, Value] = {}  # By the name of the parameter.
    for input in captured.inputs:
        if input.role is not Role.PARAMETER or input.name in gets_new_grad:
            continue
        grad = by_name.get(f"{input.name}.grad")
        if grad is None or grad not in graph.writes:
            continue
        term = _added_term(grad, graph.writes[grad], users, results)
        if term is not None:
            terms[input.name] = term

    new = {by_name[input.name] for input in captured.inputs if input.role in STATE and input.name not in room.inputs}
    removed = {by_name[f"{name}.grad"] for name in terms} | new.difference(users, results, graph.writes)
    if sum(value.nbytes for value in removed) > room.nbytes:
        return captured
    first = len(graph.outputs)
    graph = replace(
        graph,
        inputs=[value for value in graph.inputs if value not in removed],
        outputs=[*graph.outputs, *terms.values()],
        writes={target: value for target, value in graph.writes.items() if target not in removed},
    )
    effects = [Effect(Target.ADDED_TO_GRAD, name, None, TensorLeaf(index)) for index, name in enumerate(terms, first)]
    return replace(
        captured,
        graph=graph.pruned(keep=checks_its_operands),
        inputs=[input for input in captured.inputs if by_name[input.name] not in removed],
        outputs=[*captured.outputs, *map(Output, terms)],
        effects=effects + captured.effects,
    )


def _added_term(grad: Value, total: Value, users: Mapping[Value, list[Node]], results: list[Value]) -> Value | None:
    """Return `term` if all that the graph does with `grad` is `grad += term`. `total` is what it writes to `grad`."""
    add = total.node
    if add is None or add.op is not torch.ops.aten.add.Tensor or add.kwargs:
        return None
    if users.get(grad) != [add] or grad in results:
        return None
    if total in users or results.count(total) != 1:
        return None
    if [operand.type for operand in add.operands] != [grad.type, grad.type]:
        return None
    first, second = add.operands
    return second if first is grad else first

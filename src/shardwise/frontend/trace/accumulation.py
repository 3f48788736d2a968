"""Keeping gradients and optimizer state out of a graph, so that the program of a first backward serves later ones."""

from dataclasses import replace
from typing import NamedTuple

import torch

from shardwise.frontend.trace.captured import Captured, Effect, Target
from shardwise.frontend.trace.results import Build
from shardwise.ir.checked import checks_its_operands
from shardwise.ir.roles import STATE, Output, Role


class Room(NamedTuple):
    """What a program leaves of its budget, for state that it was not planned with."""

    inputs: frozenset[str]
    nbytes: float  # Of whole tensors that are split as its gradients are.


def without_later_state(captured: Captured, room: Room) -> Captured:
    """New state that the step does not read is no input any more, if there is room for it.

    Nor is a `.grad` that the step only adds to. The graph gives the term, as if that had been None.
    """
    graph, users = captured.graph, captured.graph.users()
    leaving = [*graph.outputs, *graph.writes.values()]
    by_name = {input.name: value for input, value in zip(captured.inputs, graph.inputs, strict=True)}
    replaced = {place for target, place, *_ in captured.effects if target is Target.GRAD}
    terms = {}
    for name in (
        input.name for input in captured.inputs if input.role is Role.PARAMETER and input.name not in replaced
    ):
        grad = by_name.get(f"{name}.grad")
        if grad is None or grad in leaving or (total := graph.writes.get(grad)) is None or (add := total.node) is None:
            continue
        is_sum = add.op is torch.ops.aten.add.Tensor and not add.kwargs and users.get(grad) == [add]
        if is_sum and [x.type for x in add.operands] == [grad.type] * 2 and total not in users:
            terms.update({name: add.operands[add.operands[0] is grad]} if leaving.count(total) == 1 else {})
    new = {by_name[input.name] for input in captured.inputs if input.role in STATE and input.name not in room.inputs}
    gone = {by_name[f"{name}.grad"] for name in terms} | new.difference(users, leaving, graph.writes)
    if sum(value.nbytes for value in gone) > room.nbytes:
        return captured
    first = len(graph.outputs)
    graph = replace(
        graph,
        inputs=[value for value in graph.inputs if value not in gone],
        outputs=[*graph.outputs, *terms.values()],
        writes={target: value for target, value in graph.writes.items() if target not in gone},
    )
    effects = [Effect(Target.ADDED_TO_GRAD, name, None, _output(index)) for index, name in enumerate(terms, first)]
    return replace(
        captured,
        graph=graph.pruned(keep=checks_its_operands),
        inputs=[input for input in captured.inputs if by_name[input.name] not in gone],
        outputs=[*captured.outputs, *map(Output, terms)],
        effects=effects + captured.effects,
    )


def _output(index: int) -> Build:
    return lambda outputs, numbers: outputs[index]

"""Adding to existing gradients outside the graph, so that one program serves a first backward and those that follow."""

from dataclasses import replace

import torch

from shardwise.capture.captured import Captured, Effect, Output, Target
from shardwise.capture.results import Build
from shardwise.capture.walk import Role


def adding_gradients_apart(captured: Captured) -> Captured:
    """A `.grad` that the step only adds to is no input any more. The graph gives the term, as if it had been None."""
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
    gone, first = {by_name[f"{name}.grad"] for name in terms}, len(graph.outputs)
    graph = replace(
        graph,
        inputs=[value for value in graph.inputs if value not in gone],
        outputs=[*graph.outputs, *terms.values()],
        writes={target: value for target, value in graph.writes.items() if target not in gone},
    )
    effects = [Effect(Target.ADDED_TO_GRAD, name, None, _output(index)) for index, name in enumerate(terms, first)]
    return replace(
        captured,
        graph=graph.pruned(),
        inputs=[input for input in captured.inputs if by_name[input.name] not in gone],
        outputs=[*captured.outputs, *map(Output, terms)],
        effects=effects + captured.effects,
    )


def _output(index: int) -> Build:
    return lambda outputs, numbers: outputs[index]

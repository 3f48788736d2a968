"""Running graphs operator by operator, with no compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwise.graph.execute import last_uses, memory_owner, run_node
from shardwise.graph.ir import Graph, Value

Runner = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


def bound_inputs(graph: Graph, inputs: Sequence[Any]) -> dict[Value, Any]:
    return dict(zip([*graph.inputs, *graph.constants], inputs, strict=True))


def placed_constants(graph: Graph) -> list[torch.Tensor]:
    return [data.to(value.device) for value, data in graph.constants.items()]


def needs_copy(values: Sequence[Value]) -> list[bool]:
    """Which results must be copied, so that none shares memory with an input, a constant or another result."""
    owners = [memory_owner(value) for value in values]
    first = {owner: index for index, owner in reversed(list(enumerate(owners)))}
    return [owner.node is None or first[owner] != index for index, owner in enumerate(owners)]


def finish(graph: Graph, tensors: dict[Value, Any], copies: list[bool]) -> list[torch.Tensor]:
    """Make the graph's writes, and give its outputs. `copies` is `needs_copy` of the outputs and written values."""
    results = [
        tensors[value].clone(memory_format=torch.contiguous_format) if copy else tensors[value].contiguous()
        for value, copy in zip([*graph.outputs, *graph.writes.values()], copies, strict=True)
    ]
    for target, result in zip(graph.writes, results[len(graph.outputs) :], strict=True):
        tensors[target].copy_(result)
    return results[: len(graph.outputs)]


def interpreter(graph: Graph) -> Runner:
    """A function of the graph's inputs followed by its constants."""
    dying = last_uses(graph)
    copies = needs_copy([*graph.outputs, *graph.writes.values()])

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = bound_inputs(graph, inputs)
        for node in graph.nodes:
            run_node(node, tensors)
            for value in dying[node]:
                del tensors[value]
        return finish(graph, tensors, copies)

    return run

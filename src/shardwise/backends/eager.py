"""Running graphs operator by operator, with no compiler."""

from collections.abc import Iterable, Sequence

import torch

from shardwise.backends.aliasing import Runner, separated, weakly_held
from shardwise.backends.cpu.attention import cache_attention
from shardwise.ir.execute import last_uses
from shardwise.ir.graph import Graph, Value
from shardwise.ir.interpret import interpret
from shardwise.ir.layout.sizes import FIXED, Sizes


def bound_inputs(graph: Graph, inputs: Sequence[torch.Tensor]) -> dict[Value, torch.Tensor]:
    return dict(zip([*graph.inputs, *graph.constants], inputs, strict=True))


def placed_constants(graph: Graph) -> list[torch.Tensor]:
    return [data.to(value.device) for value, data in graph.constants.items()]


def finish(
    graph: Graph, tensors: dict[Value, torch.Tensor], held: Iterable[torch.UntypedStorage]
) -> list[torch.Tensor]:
    """Make the graph's writes, and give its outputs, in other memory than is `held`."""
    results = separated([tensors[value] for value in [*graph.outputs, *graph.writes.values()]], held)
    if graph.writes:
        torch.ops.aten._foreach_copy_.default(
            [tensors[target] for target in graph.writes], results[len(graph.outputs) :]
        )
    return results[: len(graph.outputs)]


def interpreter(graph: Graph) -> Runner:
    """A function of the graph's inputs followed by its constants. It empties that list, to free each when it can."""
    dying, kernels = last_uses(graph), {node: cache_attention(node) for node in graph.nodes}

    def run(inputs: list[torch.Tensor], sizes: Sizes = FIXED) -> list[torch.Tensor]:
        tensors, held = bound_inputs(graph, inputs), weakly_held(inputs)
        inputs.clear()
        interpret(graph.nodes, tensors, sizes, kernel_for=kernels.get, free_after=dying)
        return finish(graph, tensors, held)

    return run

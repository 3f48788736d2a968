"""The eager back end, which runs a graph operator by operator and needs no compiler."""

from collections.abc import Iterable, Sequence

import torch

from shardwise.backends.aliasing import Runner, weak_storages, without_sharing
from shardwise.backends.cpu.attention import cache_attention
from shardwise.ir.execute import last_uses
from shardwise.ir.graph import Graph, Value
from shardwise.ir.interpret import interpret
from shardwise.ir.layout.sizes import FIXED, Sizes


def bound_inputs(graph: Graph, inputs: Sequence[torch.Tensor]) -> dict[Value, torch.Tensor]:
    """Pair the graph's inputs, followed by its constants, with these tensors."""
    return dict(zip([*graph.inputs, *graph.constants], inputs, strict=True))


def placed_constants(graph: Graph) -> list[torch.Tensor]:
    """The graph's constants, each on the device where the graph uses it."""
    return [data.to(value.device) for value, data in graph.constants.items()]


def finish(
    graph: Graph, tensors: dict[Value, torch.Tensor], held: Iterable[torch.UntypedStorage]
) -> list[torch.Tensor]:
    """End a run: make the graph's writes, and return its outputs. No output shares memory with a `held` storage."""
    results = without_sharing([tensors[value] for value in [*graph.outputs, *graph.writes.values()]], held)
    if graph.writes:
        torch.ops.aten._foreach_copy_.default(
            [tensors[target] for target in graph.writes], results[len(graph.outputs) :]
        )
    return results[: len(graph.outputs)]


def interpreter(graph: Graph) -> Runner:
    """Make a `Runner` for the graph."""
    dying = last_uses(graph)
    kernels = {node: cache_attention(node) for node in graph.nodes}

    def run(inputs: list[torch.Tensor], sizes: Sizes = FIXED) -> list[torch.Tensor]:
        tensors = bound_inputs(graph, inputs)
        held = weak_storages(inputs)
        inputs.clear()
        interpret(graph.nodes, tensors, sizes, kernel_for=kernels.get, free_after=dying)
        return finish(graph, tensors, held)

    return run

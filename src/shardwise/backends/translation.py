"""Translating a graph to the FX graph that Inductor takes, for compiling either just in time or ahead of time."""

import copy
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from shardwise._torch.symbols import traced_from, unknowns_in
from shardwise._torch.tracing import schema_of
from shardwise.backends.cpu.choice import Kernels
from shardwise.comm.spec import parse_spec
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.program import STARTS, WAITS
from shardwise.ir.execute import kernel, memory_owner
from shardwise.ir.graph import Graph, Value
from shardwise.ir.layout.sizes import Size, map_sizes

aten = torch.ops.aten

BORDERS = *STARTS, *WAITS, arrive  # Inductor may not fuse across these.


def strip_source_lines(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Replace the source line in each collective's spec with a number, so that cached code survives the user's edits.

    Also returns the real spec for each new one.
    """
    nodes = list(graph.nodes)
    real_specs: dict[str, str] = {}
    by_ticket: dict[Value, str] = {}
    for index, node in enumerate(nodes):
        if node.op in (*STARTS, *WAITS):
            ticket = node.values[0] if node.op in STARTS else node.operands[0]
            if ticket not in by_ticket:  # A part of a script may have the wait without its start.
                (spec,) = (given for given in node.args if isinstance(given, str))
                by_ticket[ticket] = replace(parse_spec(spec), source=f"#{len(real_specs)}").text()
                real_specs[by_ticket[ticket]] = spec
            nodes[index] = copy.copy(node)
            nodes[index].args = tuple(by_ticket[ticket] if isinstance(given, str) else given for given in node.args)
    if real_specs:
        graph = replace(graph, nodes=nodes)
    return graph, real_specs


def to_fx(graph: Graph, kernels: Kernels) -> torch.fx.GraphModule:
    """Translate a graph to FX, with our own `kernels` in place of some operators.

    The FX graph takes the inputs, the constants, and then the unknowns of the symbolic sizes. Each of those is a
    number, or a tensor of shape [0, number].
    """
    fx = torch.fx.Graph()
    nodes = {value: fx.placeholder(f"input_{i}") for i, value in enumerate([*graph.inputs, *graph.constants])}
    unknowns = {size: fx.placeholder(f"size_{i}") for i, size in enumerate(unknowns_in(graph.sizes()))}

    @cache
    def computed(size: Size) -> torch.fx.Node:
        return fx.call_function(_size_function(size), tuple(unknowns[unknown] for unknown in unknowns_in([size])))

    for node in graph.nodes:
        if (fused := kernels.call_for(node)) is not None:
            function, operands = fused
            call = fx.call_function(function, tuple(nodes[value] for value in operands))
        else:
            function = kernels.replacement(node) or kernel(node.op)
            call = fx.call_function(function, *map_sizes(node.arguments(nodes.__getitem__), computed))
        gives_several = len(node.results) > 1 or schema_of(node.op).returns != ("Tensor",)
        for index, value in enumerate(node.results):
            if value is not None:
                nodes[value] = fx.call_function(operator.getitem, (call, index)) if gives_several else call
    values = [*graph.outputs, *graph.writes.values()]
    results = [
        fx.call_method("clone" if copy else "contiguous", (nodes[value],), {"memory_format": torch.contiguous_format})
        for value, copy in zip(values, _needs_copy(values), strict=True)
    ]
    for target, result in zip(graph.writes, results[len(graph.outputs) :], strict=True):
        fx.call_function(aten.copy_.default, (nodes[target], result))
    fx.output(tuple(results[: len(graph.outputs)]))
    return torch.fx.GraphModule(torch.nn.Module(), fx)


def _size_function(size: Size) -> Callable[..., Any]:
    """Make a function that computes `size` from its unknowns, as the FX graph gets them."""

    def compute(*given: Any) -> Any:
        numbers = [number.shape[1] if isinstance(number, torch.Tensor) else number for number in given]
        return traced_from(size, dict(zip(unknowns_in([size]), numbers, strict=True)))

    return compute


def _needs_copy(values: list[Value]) -> list[bool]:
    """For each result, whether the graph shows that it shares memory with an input, a constant or an earlier result.

    Inductor fuses the copies that we add for these, and AOTAutograd then has no views to make again after each run.
    """
    owners = [memory_owner(value) for value in values]
    first = {owner: index for index, owner in reversed(list(enumerate(owners)))}
    return [owner.node is None or first[owner] != index for index, owner in enumerate(owners)]

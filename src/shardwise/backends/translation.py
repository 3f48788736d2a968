"""A graph as Inductor takes it, just in time or ahead of time."""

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

BORDERS = *STARTS, *WAITS, arrive  # Nothing is fused across these.


def without_lines(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """With numbers for source lines in its specs, so that code outlives edits; and the true spec for each new one."""
    nodes, specs, by_ticket = list(graph.nodes), dict[str, str](), dict[Value, str]()
    for index, node in enumerate(nodes):
        if node.op in (*STARTS, *WAITS):
            ticket = node.values[0] if node.op in STARTS else node.operands[0]
            if ticket not in by_ticket:  # A part of a script may have the wait alone.
                (spec,) = (given for given in node.args if isinstance(given, str))
                by_ticket[ticket] = replace(parse_spec(spec), source=f"#{len(specs)}").text()
                specs[by_ticket[ticket]] = spec
            nodes[index] = copy.copy(node)
            nodes[index].args = tuple(by_ticket[ticket] if isinstance(given, str) else given for given in node.args)
    return replace(graph, nodes=nodes) if specs else graph, specs


def to_fx(graph: Graph, kernels: Kernels) -> torch.fx.GraphModule:
    """It takes the inputs, the constants, and then the unknowns: each a number, or a tensor of shape [0, number]."""
    fx = torch.fx.Graph()
    nodes = {value: fx.placeholder(f"input_{i}") for i, value in enumerate([*graph.inputs, *graph.constants])}
    unknowns = {size: fx.placeholder(f"size_{i}") for i, size in enumerate(unknowns_in(graph.sizes()))}
    computed = cache(lambda size: fx.call_function(_computing(size), tuple(map(unknowns.get, unknowns_in([size])))))
    for node in graph.nodes:
        if (fused := kernels.call_for(node)) is not None:
            call = fx.call_function(fused[0], tuple(nodes[value] for value in fused[1]))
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


def _computing(size: Size) -> Callable[..., Any]:
    def compute(*given: Any) -> Any:
        numbers = [number.shape[1] if isinstance(number, torch.Tensor) else number for number in given]
        return traced_from(size, dict(zip(unknowns_in([size]), numbers, strict=True)))

    return compute


def _needs_copy(values: list[Value]) -> list[bool]:
    """The results that plainly share memory. Inductor fuses these copies, and AOTAutograd then has no views to redo."""
    owners = [memory_owner(value) for value in values]
    first = {owner: index for index, owner in reversed(list(enumerate(owners)))}
    return [owner.node is None or first[owner] != index for index, owner in enumerate(owners)]

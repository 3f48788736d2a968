"""Values that no input and no random number reaches. They are the same at every call, so a trace may read them."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise._torch.tracing import outside_tracing
from shardwise.ir.execute import kernel, plain_operators
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.interpret import Kernel, interpret
from shardwise.ir.layout.sizes import Size, map_sizes
from shardwise.trees import leaves, map_leaves

aten = torch.ops.aten

_CPU = torch.device("cpu")


def known_values(graph: Graph, values: list[Value], fix: Callable[[Size], Any]) -> list[torch.Tensor] | None:
    """The values, computed on the CPU since the graph's device need not exist here; or None if one can vary.

    `fix` gives the value of a symbolic size that they depend on.
    """
    empty = [value for value in values if 0 in value.shape]  # Whatever reaches these, they cannot vary.
    others = [value for value in values if value not in empty]
    if not is_known(graph, others):
        return None

    def kernel_for(node: Node) -> Kernel:
        return lambda *args, **kwargs: _run_without_repeats(node, *map_sizes((args, kwargs), fix))

    with outside_tracing(), plain_operators():
        tensors: dict[Value, Any] = {value: data.cpu() for value, data in graph.constants.items()}
        tensors |= {value: zeros_for(value, fix) for value in empty}
        interpret(graph.needed_for(others), tensors, kernel_for=kernel_for)
    return [tensors[value] for value in values]


def zeros_for(value: Value, fix: Callable[[Size], Any]) -> torch.Tensor:
    """A tensor on the CPU with the value's shape and dtype."""
    return torch.zeros(map_sizes(value.shape, fix), dtype=value.dtype, device=_CPU)


def is_known(graph: Graph, values: list[Value]) -> bool:
    seen, waiting = set(values), list(values)
    while waiting:
        value = waiting.pop()
        if not (_is_pure(value.node) if value.node else value in graph.constants):
            return False
        waiting += (new := set(value.node.operands if value.node else ()) - seen)
        seen |= new
    return True


def on_cpu(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_leaves((args, kwargs), torch.device, lambda _: _CPU)
    return op(*args, **kwargs)


def _run_without_repeats(node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    """Where every operand repeats along a dimension, as expanded positions do along the batch, do the work once."""
    run = kernel(node.op)
    if torch.Tag.pointwise in node.op.tags and len(node.values) == 1:
        own_dim = None
    elif node.op in (aten.cumsum.default, aten.cat.default) and node.values[0].ndim:
        own_dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % node.values[0].ndim
    else:
        return on_cpu(run, args, kwargs)
    operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not operands or any(x.numel() == 0 for x in operands):
        return on_cpu(run, args, kwargs)
    ndim, lengths = node.values[0].ndim, dict[int, int]()
    for dim in range(-ndim, 0):  # From the end, as broadcasting counts.
        longer = [x for x in operands if x.ndim >= -dim and x.shape[dim] > 1]
        if dim + ndim != own_dim and longer and all(x.stride(dim) == 0 for x in longer):
            lengths[dim] = longer[0].shape[dim]

    def first_of_each(x: torch.Tensor) -> torch.Tensor:
        return x[tuple(slice(1) if dim in lengths else slice(None) for dim in range(-x.ndim, 0))]

    result = on_cpu(run, *map_leaves((args, kwargs), torch.Tensor, first_of_each))
    return result.expand([lengths.get(dim, -1) for dim in range(-ndim, 0)])


def _is_pure(node: Node) -> bool:
    """A custom operator may read anything."""
    return node.op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in node.op.tags

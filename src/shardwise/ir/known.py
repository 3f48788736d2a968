"""Computing the values of a graph that depend on no input and no random number, such as a causal mask.

They are the same at every call, so a trace may read them, branch on them, or take shapes from them.
"""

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
    """Compute `values`, or return None if one of them can differ from call to call.

    They are computed on the CPU, since the graph's device need not exist here. `fix` gives the number for each symbolic
    size that they depend on.
    """
    empty = [value for value in values if 0 in value.shape]  # These cannot vary, whatever they depend on.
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
    """Whether the values come only from the graph's constants, through operators that are pure and not random."""
    seen = set(values)
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value.node is None:
            if value not in graph.constants:
                return False
        elif not _is_pure(value.node):
            return False
        else:
            new = set(value.node.operands) - seen
            waiting += new
            seen |= new
    return True


def on_cpu(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator with the CPU in place of any device among its arguments."""
    args, kwargs = map_leaves((args, kwargs), torch.device, lambda _: _CPU)
    return op(*args, **kwargs)


def _run_without_repeats(node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a node on the CPU. Along a dimension in which every operand repeats itself, do the work only once.

    Position ids that are expanded along the batch are the usual case.
    """
    run = kernel(node.op)
    if torch.Tag.pointwise in node.op.tags and len(node.values) == 1:
        operated_dim = None
    elif node.op in (aten.cumsum.default, aten.cat.default) and node.values[0].ndim:
        operated_dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % node.values[0].ndim
    else:
        return on_cpu(run, args, kwargs)
    operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not operands or any(x.numel() == 0 for x in operands):
        return on_cpu(run, args, kwargs)
    ndim = node.values[0].ndim
    lengths: dict[int, int] = {}  # Of the dimensions that only repeat.
    for dim in range(-ndim, 0):  # From the end, as broadcasting counts.
        longer = [x for x in operands if x.ndim >= -dim and x.shape[dim] > 1]
        if dim + ndim != operated_dim and longer and all(x.stride(dim) == 0 for x in longer):
            lengths[dim] = longer[0].shape[dim]

    def without_repeats(x: torch.Tensor) -> torch.Tensor:
        return x[tuple(slice(1) if dim in lengths else slice(None) for dim in range(-x.ndim, 0))]

    result = on_cpu(run, *map_leaves((args, kwargs), torch.Tensor, without_repeats))
    return result.expand([lengths.get(dim, -1) for dim in range(-ndim, 0)])


def _is_pure(node: Node) -> bool:
    """Whether the results depend only on the arguments. A custom operator may read anything, so none counts."""
    return node.op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in node.op.tags

"""Running a graph's nodes on real tensors, one operator at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardwise.ir.execute import run_node
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.sizes import FIXED, Sizes

Kernel = Callable[..., Any]  # Takes and returns what an operator does.


def interpret(
    nodes: Iterable[Node],
    tensors: dict[Value, Any],
    sizes: Sizes = FIXED,
    *,
    kernel_for: Callable[[Node], Kernel | None] | None = None,
    after: Callable[[Node], None] | None = None,
    free_after: Mapping[Node, Iterable[Value]] | None = None,
) -> None:
    """Run `nodes` in order, and add their results to `tensors`, which must hold every other value that they read.

    This neither makes a graph's writes nor turns off autograd and autocast. For the latter, see `plain_operators`.

    Args:
        sizes: The number that each symbolic size stands for.
        kernel_for: Gives a function to call in place of a node's operator, or None for the operator itself.
        after: Called with each node once it has run. It may read or change that node's tensors.
        free_after: For each node, the values to drop from `tensors` after that, as `last_uses` gives them.
    """
    for node in nodes:
        run_node(node, tensors, sizes, None if kernel_for is None else kernel_for(node))
        if after is not None:
            after(node)
        if free_after is not None:
            for value in free_after[node]:
                del tensors[value]

"""Giving one form to symbolic sizes that must be equal, so that rules can see that two dimensions match."""

from collections.abc import Callable
from dataclasses import replace

from shardwise.compiler.rules.factors import Factors, SizesMustAgree
from shardwise.ir.graph import Graph, Node
from shardwise.ir.layout.conditions import Equations, equated


def rewrite_with_equal_sizes(
    graph: Graph, rewrite: Callable[[Graph], Graph], factors_of: Callable[[Node], Factors]
) -> Graph:
    """Apply `rewrite` to the graph, with sizes that must be equal written alike.

    Rewriting a node or finding its rule can reveal that more sizes must be equal. The rewrite then starts again.
    """
    if not graph.conditions and not graph.sizes():
        return rewrite(graph)
    equations = Equations()
    equations.assume(graph.conditions)
    while True:
        try:
            rewritten = rewrite(graph.resized(equations))
            for node in rewritten.nodes:
                factors_of(node)
            _check_writes(rewritten)
        except SizesMustAgree as found:
            if not equations.assume(found.conditions, must_solve=True):
                raise
        else:
            if not equations.assume(rewritten.conditions):
                return replace(rewritten, conditions=equations.conditions)


def _check_writes(graph: Graph) -> None:
    """Raise `SizesMustAgree` if a value that is written to an input has its sizes in another form."""
    conditions = []
    for target, value in graph.writes.items():
        for sizes in zip(target.shape, value.shape, strict=True):
            conditions += equated(*sizes, "a write")
    if conditions:
        raise SizesMustAgree(conditions)

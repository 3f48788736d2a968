"""Making a new graph from another's nodes."""

from collections.abc import Callable
from dataclasses import replace

from shardwise.ir.graph import Graph, Node, Value


class Copier:
    """Inputs and constants are shared with the old graph. A node may be copied twice; the later copy then counts."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.copies: dict[Value, Value] = {}
        self.copied_from: dict[Value, Value] = {}

    def latest(self, value: Value) -> Value:
        return self.copies.get(value, value)

    def copy(self, node: Node, operand: Callable[[Value], Value] | None = None) -> Node:
        made = Node(node.op, *node.arguments(operand or self.latest), node.result_types, node.source)
        self.nodes.append(made)
        for old, new in zip(node.values, made.values, strict=True):
            self.copies[old], self.copied_from[new] = new, old
        return made

    def graph_like(self, graph: Graph) -> Graph:
        return replace(graph, nodes=self.nodes, outputs=list(map(self.latest, graph.outputs)))

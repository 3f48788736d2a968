"""Making a new graph from an old one, node by node. Most passes of the compiler are written this way.

rewriter = Rewriter(graph)

def replace(node):
    if node.op is not aten.clone.default:
        return None  # Copy the node.
    return [rewriter.latest(node.operands[0])]

without_clones = rewriter.rewrite(replace)
"""

from collections.abc import Callable, Sequence
from typing import Any

from shardwise.ir.builder import Builder, is_view_operator
from shardwise.ir.graph import Graph, Node, TensorType, Value

Results = Sequence[Value | None]  # One entry for each of a node's results.


class Rewriter(Builder):
    """A builder that starts from `original`, and keeps track of the new value that stands for each old one.

    The new graph shares the original's inputs and constants, and takes over its conditions. The original is not
    changed. Most passes just call `rewrite`. One that visits the nodes in another order, or some of them twice, calls
    `copy_node` and `substitute` itself, and then `finish`.

    With `merge_views`, views are copied as a `Builder` adds them: equal ones are made once, and chains are shortened.
    Otherwise every copy is exact, as a graph needs whose order and memory have been planned.
    """

    def __init__(self, original: Graph, *, merge_views: bool = False) -> None:
        super().__init__()
        self.graph = Graph(list(original.inputs), dict(original.constants), conditions=list(original.conditions))
        self.copies: dict[Value, Value] = {}  # From an old value to the latest new one that stands for it.
        self.copied_from: dict[Value, Value] = {}  # From a new value to the old one that it stands for.
        self._original = original
        self._merges_views = merge_views

    def rewrite(
        self, replace: Callable[[Node], Results | None] | None = None, after: Callable[[Node], None] | None = None
    ) -> Graph:
        """Copy or replace each of the original's nodes in order, and return the new graph. It is not pruned.

        `replace` returns None to have a node copied. Or it adds other nodes, and returns the values that stand for the
        node's results, with None for any that nothing will read. `after` is called once the node has been dealt with.
        Both get the old node, and the nodes that they add get its source line.
        """
        for node in self._original.nodes:
            self.source = node.source
            results = None if replace is None else replace(node)
            if results is None:
                self.copy_node(node)
            else:
                self._substitute_results(node, results)
            if after is not None:
                after(node)
        return self.finish()

    def latest(self, value: Value) -> Value:
        """The value that stands for `value` in the new graph. One that has no copy stands for itself."""
        return self.copies.get(value, value)

    def arguments(self, node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An old node's positional and keyword arguments, with the new graph's values as operands."""
        return node.arguments(self.latest)

    def substitute(self, old: Value, new: Value) -> None:
        """Let `new` stand for `old` in every node that is copied from here on, and in the outputs and writes."""
        self.copies[old] = new
        self.copied_from[new] = old

    def replace_input(self, index: int, type: TensorType) -> Value:
        """Put a new input of this type in place of the one at `index`, and return it."""
        new = self.graph.inputs[index] = Value(type)
        self.substitute(self._original.inputs[index], new)
        return new

    def copy_node(self, node: Node, operand: Callable[[Value], Value] | None = None) -> Results:
        """Append a copy of `node`, and return its results. If a node is copied twice, the later copy counts.

        `operand` chooses the new value for each operand, in place of `latest`. It may add nodes.
        """
        args, kwargs = node.arguments(operand or self.latest)
        if self._merges_views and is_view_operator(node.op):
            results = self.copy(node, args, kwargs)
        else:
            copy = Node(node.op, args, kwargs, node.result_types, node.source, node.draw)
            self.graph.nodes.append(copy)
            results = copy.results
        self._substitute_results(node, results)
        return results

    def finish(self) -> Graph:
        """Give the new graph the original's outputs and writes, and return it."""
        self.graph.outputs = [self.latest(value) for value in self._original.outputs]
        if self._original.writes:
            # A write goes to the input itself, whatever has come to stand for its contents.
            inputs = dict(zip(self._original.inputs, self.graph.inputs, strict=False))
            self.graph.writes = {inputs[target]: self.latest(value) for target, value in self._original.writes.items()}
        return self.graph

    def _substitute_results(self, node: Node, results: Results) -> None:
        for old, new in zip(node.results, results, strict=True):
            if old is not None and new is not None:
                self.copies[old] = new
                self.copied_from[new] = old

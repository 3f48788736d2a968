"""Rewriting a captured graph into the operators that have sharding rules.

A node is expanded by its registered rewrite, if it has one. If it has no rule either, it is expanded by torch's own
decomposition, provided that this leads to operators with rules. An expansion is a small traced graph, whose nodes are
expanded in turn. Whatever remains without a rule runs whole on every rank.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from shardwise._torch.tracing import decomposition_of, schema_of
from shardwise.compiler.rules.empty import error_in_eager, gives_only_zeros
from shardwise.compiler.rules.factors import call_key, rule_of
from shardwise.compiler.rules.rule import RANDOM_REWRITES, REWRITES
from shardwise.errors import TraceError
from shardwise.ir import ops
from shardwise.ir.builder import Builder, Template, template_of
from shardwise.ir.checked import checks_its_operands
from shardwise.ir.functional import fill_value
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.layout.conditions import equated, fixes_a_size
from shardwise.ir.layout.sizes import map_sizes, seen
from shardwise.ir.recorder import Untraceable
from shardwise.ir.rewrite import Rewriter
from shardwise.source import capture_error_message
from shardwise.trees import leaves

aten = torch.ops.aten

MAX_DECOMPOSED_NODES = 200  # Beyond this, a decomposition is a loop written out, and slower than running whole.


def decompose(graph: Graph) -> Graph:
    """Replace each operator that has no sharding rule by operators that have one, where that is possible.

    A graph that draws random numbers gains one last input: the key from which every rank computes its part of them.
    """
    rewriter = Rewriter(graph)
    decomposer = _Decomposer(rewriter)
    decomposed = rewriter.rewrite(lambda node: decomposer.append(node, *rewriter.arguments(node), within=()))
    decomposed.writes = {target: value for target, value in decomposed.writes.items() if target is not value}
    return decomposed.pruned()


class _Decomposer:
    """Adds nodes to a builder, expanding each as far as it needs.

    `within` is always the operators that are being expanded. An expansion may use its own operator, which then stays.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.key: Value | None = None  # The input that holds the random key, once a node needs it.
        self._expansions: dict[Hashable, Template | None] = {}

    def append(self, node: Node, args: Any, kwargs: dict[str, Any], within: tuple[Any, ...]) -> list[Value | None]:
        """Add a node, or what replaces it, with these arguments from the new graph. Return its results there."""
        builder = self.builder
        if (fill := fill_value(node)) is not None:
            return self._filled(node, fill)
        if not within and (error := error_in_eager(node)) is not None:
            one_fault = self._full(TensorType((), torch.int64, node.operands[0].device), 1)
            builder.add(ops.check, (one_fault, *error), {}, [])
            return self._filled(node, 0)
        is_yet_to_be_checked = checks_its_operands(node) and node.op not in within
        if gives_only_zeros(node) and not is_yet_to_be_checked:
            return self._filled(node, 0)
        operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Value)]
        expansion: Template | None
        if node.draw is not None:
            operands.insert(0, self._seed(node))
            expansion = self._random_expansion(node, operands[0])
        else:
            expansion = self._expansion(node, within)
        if expansion is None:
            return builder.copy(node, args, kwargs)
        template, returned = expansion
        renamed = builder.splice(template, operands, partial(self.append, within=(*within, node.op)))
        results = list(leaves(returned)) if node.results else []
        return [
            None if old is None else self._conform(renamed[new], old.type)
            for old, new in zip(node.results, results, strict=True)
        ]

    def _filled(self, node: Node, number: Any) -> list[Value | None]:
        """Add a tensor that is full of `number` in place of each of the node's results."""
        return [None if result is None else self._full(result, number) for result in node.result_types]

    def _full(self, result: TensorType, number: Any) -> Value:
        shape, dtype, device = result
        return self.builder.emit(aten.full.default, result, list(shape), number, dtype=dtype, device=device)

    def _conform(self, value: Value, wanted: TensorType) -> Value:
        """Give an expansion's result the type of the result that it replaces.

        Torch's decompositions sometimes give side results, such as saved statistics, in another dtype.
        """
        value = self.builder.cast(value, wanted.dtype)
        if map_sizes(value.shape, seen) == map_sizes(wanted.shape, seen):
            for sizes in zip(value.shape, wanted.shape, strict=True):
                self.builder.graph.conditions += equated(*sizes, self.builder.source)
        return self.builder.reshape(value, wanted.shape)

    def _seed(self, node: Node) -> Value:
        """Derive the seed of one random node from the call's key and the node's own number."""
        if self.key is None:
            self.key = self.builder.new_input(TensorType((), torch.int64, node.values[0].device))
        return self.builder.emit(aten.bitwise_xor.Scalar, self.key.type, self.key, node.draw)

    def _random_expansion(self, node: Node, seed: Value) -> Template:
        try:
            return template_of(RANDOM_REWRITES[str(node.op)], (seed, *node.args), node.kwargs)
        except (KeyError, NotImplementedError):
            reason = f"{node.op} has no form that draws the same on every mesh. Draw outside, and pass the numbers in."
            if "attention" in schema_of(node.op).name:
                reason = f"{node.op} draws a mask that depends on the sharding. Use F.scaled_dot_product_attention."
            raise TraceError(capture_error_message(reason, [node.source])) from None

    def _expansion(self, node: Node, within: tuple[Any, ...]) -> Template | None:
        """Return the graph that replaces a node, or None if the node stays."""
        if node.op in within:
            return None
        key = call_key(node)
        if key not in self._expansions:
            self._expansions[key] = self._find_expansion(node, within)
        return self._expansions[key]

    def _find_expansion(self, node: Node, within: tuple[Any, ...]) -> Template | None:
        if (rewrite := REWRITES.get(str(node.op))) and (found := self._traced(rewrite, node)):
            return found
        if rule_of(node) is not None or schema_of(node.op).is_view or (node.results and not node.operands):
            return None
        if not node.results:
            reason = f"{node.op} runs only for its side effect, which a graph cannot hold. Call it outside."
            raise TraceError(capture_error_message(reason, [node.source]))
        decomposition = decomposition_of(node.op)
        try:
            found = self._traced(decomposition, node) if decomposition else None
        # Torch's decompositions do not cover every call. Running whole is always right.
        except (Exception, Untraceable):
            return None
        if found is None:
            return None
        graph, _ = found
        if fixes_a_size(graph.conditions) or len(graph.nodes) > MAX_DECOMPOSED_NODES:
            return None
        return found if self._has_rules(graph, (*within, node.op)) else None

    def _traced(self, function: Callable[..., Any], node: Node) -> Template | None:
        """Trace a function on the node's arguments. Return None if it declines, or its results do not match."""
        template, returned = template_of(function, node.args, node.kwargs)
        results = list(leaves(returned)) if node.results else []
        fits = len(results) == len(node.results) and all(
            old is None or (isinstance(new, Value) and seen(new.numel()) == seen(old.numel()))
            for old, new in zip(node.results, results, strict=True)
        )
        return (template, returned) if fits and returned is not NotImplemented else None

    def _has_rules(self, graph: Graph, within: tuple[Any, ...]) -> bool:
        """Whether every node that reads a tensor comes down to operators with rules."""
        for node in graph.nodes:
            if torch.Tag.nondeterministic_seeded in node.op.tags:
                return False
            if fill_value(node) is None and not gives_only_zeros(node):
                expansion = self._expansion(node, within)
                if expansion is not None and not self._has_rules(expansion[0], (*within, node.op)):
                    return False
                if expansion is None and node.operands and rule_of(node) is None:
                    return False
        return True

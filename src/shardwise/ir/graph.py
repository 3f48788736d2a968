"""The compiler's intermediate representation: a list of calls of pure operators.

Its tensors have a shape, a dtype and a device, but no strides, so no later stage can get those wrong. A dimension may
be a symbolic `Size` although its type says `int`. No node changes its operands. A step's changes to its inputs are
listed apart, in `Graph.writes`.
"""

import hashlib
import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.sizes import Size, Symbol, elements, map_sizes, sizes_in
from shardwise.trees import instances_in, map_leaves


class TensorType(NamedTuple):
    """All that a graph knows of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorType":
        return TensorType(tuple(tensor.shape), tensor.dtype, tensor.device)

    def reshaped(self, shape: Iterable[int]) -> "TensorType":
        """The same dtype and device with another shape, which need not have as many elements."""
        return self._replace(shape=tuple(shape))

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


class Value:
    """A tensor in a graph: an input, a constant, or a result of `node`."""

    __slots__ = ("device", "dtype", "node", "shape", "type")

    def __init__(self, type: TensorType, node: "Node | None" = None) -> None:
        self.type = type
        self.shape, self.dtype, self.device = type
        self.node = node

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in memory, with each symbolic size at the value that the search plans for."""
        return elements(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return str(self.type)


class Node:
    """One call of an operator.

    Attributes:
        op: A torch operator. In a lowered graph it may also be a `CollectiveOp` or a `Loop`.
        operands: The values among `args` and `kwargs`, in order.
        results: One entry for each thing that the operator returns. It is None where that is no tensor.
        source: The user's `file:line` that the call came from, or "".
        draw: For a random operator, a number that tells it from all others but its own recomputation.
    """

    __slots__ = ("args", "draw", "kwargs", "op", "operands", "results", "source")

    def __init__(
        self,
        op: Any,
        args: Iterable[Any],
        kwargs: dict[str, Any],
        result_types: Iterable[TensorType | None],
        source: str = "",
        draw: int | None = None,
    ) -> None:
        self.op = op
        self.args = tuple(args)
        self.kwargs = kwargs
        self.operands: list[Value] = instances_in((self.args, kwargs) if kwargs else self.args, Value)
        self.results = [None if result is None else Value(result, self) for result in result_types]
        self.source = source
        self.draw = draw

    @property
    def values(self) -> list[Value]:
        """The results that are tensors."""
        return [*filter(None, self.results)]

    @property
    def result_types(self) -> list[TensorType | None]:
        return [None if result is None else result.type for result in self.results]

    def arguments(self, convert: Callable[[Value], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's arguments, with `convert` applied to the operands in order."""
        return map_leaves(self.args, Value, convert), map_leaves(self.kwargs, Value, convert) if self.kwargs else {}

    def __repr__(self) -> str:
        return _describe(self, repr)


@dataclass(eq=False)
class Graph:
    """Nodes in running order. After the last, each input in `writes` is overwritten with its new value."""

    inputs: list[Value] = field(default_factory=list)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    writes: dict[Value, Value] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)  # What tracing assumed of the symbolic sizes.

    def pruned(self, keep: Callable[[Node], bool] | None = None) -> "Graph":
        """Return the graph without the nodes and constants that nothing needs. The remaining nodes are shared.

        A node with no results is there for its effect, and so stays. So does any for which `keep` is true.
        """
        live = {*self.outputs, *self.writes.values()}
        kept = []
        for node in reversed(self.nodes):
            if not node.results or any(result in live for result in node.results) or (keep and keep(node)):
                kept.append(node)
                live.update(node.operands)
        constants = {value: data for value, data in self.constants.items() if value in live}
        return Graph(self.inputs, constants, kept[::-1], self.outputs, self.writes, self.conditions)

    def needed_for(self, values: Iterable[Value], at_hand: Container[Value] = ()) -> list[Node]:
        """The nodes that must run, in order, to compute `values` if those `at_hand` are known already."""
        needed: set[Node] = set()
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if value not in at_hand and value.node is not None and value.node not in needed:
                needed.add(value.node)
                waiting += value.node.operands
        return [node for node in self.nodes if node in needed]

    def dependents(self, values: Iterable[Value]) -> set[Value]:
        """The given values, and every value that is computed from one of them."""
        found = set(values)
        for node in self.nodes:
            if not found.isdisjoint(node.operands):
                found.update(node.values)
        return found

    def sizes(self) -> list[Size]:
        """The symbolic sizes in the graph's shapes and arguments, in order of appearance."""
        nodes = [(node.args, node.kwargs, [value.shape for value in node.values]) for node in self.nodes]
        return list(dict.fromkeys(sizes_in([[value.shape for value in self.inputs], nodes])))

    def symbols(self) -> dict[str, Symbol]:
        """The symbols that the graph's sizes are made of, by name."""
        return {symbol.name: symbol for size in self.sizes() for symbol in size.symbols}

    def resized(self, convert: Callable[[Size], Any]) -> "Graph":
        """Return a copy in which each symbolic size is converted. It has no conditions."""
        convert = cache(convert)
        new = {value: Value(map_sizes(value.type, convert)) for value in [*self.inputs, *self.constants]}
        nodes = []
        for node in self.nodes:
            args, kwargs, types = map_sizes((*node.arguments(new.__getitem__), node.result_types), convert)
            nodes.append(Node(node.op, args, kwargs, types, node.source, node.draw))
            new.update(zip(node.values, nodes[-1].values, strict=True))
        return Graph(
            inputs=[new[value] for value in self.inputs],
            constants={new[value]: data for value, data in self.constants.items()},
            nodes=nodes,
            outputs=[new[value] for value in self.outputs],
            writes={new[target]: new[value] for target, value in self.writes.items()},
        )

    def users(self) -> dict[Value, list[Node]]:
        """For each value that is an operand, the nodes that read it, once for each read."""
        found: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for operand in node.operands:
                found.setdefault(operand, []).append(node)
        return found

    def written_inputs(self) -> list[int]:
        """The indices of the inputs that the graph overwrites."""
        return [index for index, value in enumerate(self.inputs) if value in self.writes]

    def verify(self) -> None:
        """Assert that every value is made before it is used, and that writes keep their input's type."""
        made = {*self.inputs, *self.constants}
        for node in self.nodes:
            assert made.issuperset(node.operands), f"{node} comes before one of its operands"
            made.update(node.values)
        assert made.issuperset([*self.outputs, *self.writes.values()]), "an output is never made"
        for target, value in self.writes.items():
            assert target.type == value.type, f"{value} is written to {target}"

    @property
    def device(self) -> torch.device:
        """The device that does the work: the first in the graph that is not the CPU, or else the CPU."""
        values = [*self.inputs, *self.constants, *(value for node in self.nodes for value in node.values)]
        return next((value.device for value in values if value.device.type != "cpu"), torch.device("cpu"))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the graph's text and constants. Source lines and the indices of GPUs are no part of it.

        It is cached, so read it only once the graph is complete.
        """
        digest = hashlib.sha256(str(self).encode())
        for data in self.constants.values():
            digest.update(data.cpu().resolve_conj().reshape(-1).clone().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:32]

    def __str__(self) -> str:
        # Saved plans hold a hash of this text, so any change to it makes them stale.
        names: dict[Value, str] = {}

        def define(value: Value | None) -> str:
            if value is None:
                return "_"
            names[value] = f"v{len(names)}"
            return f"{names[value]}: {value.type} {value.device.type}"

        def show(argument: object) -> str:
            if isinstance(argument, (list, tuple)):
                return f"[{', '.join(map(show, argument))}]"
            if isinstance(argument, torch.device):
                return argument.type
            return names[argument] if isinstance(argument, Value) else repr(argument)

        lines = [f"input {define(value)}" for value in self.inputs]
        lines += [f"constant {define(value)}" for value in self.constants]
        lines += [f"{', '.join(map(define, node.results))} = {_describe(node, show)}" for node in self.nodes]
        lines += [f"write {show(target)} = {show(value)}" for target, value in self.writes.items()]
        return "\n".join([*lines, f"return {show(self.outputs)}"])


def _describe(node: Node, show: Callable[[Any], str]) -> str:
    """Write a node as a call, with `show` giving the text of each argument."""
    arguments = [*map(show, node.args), *(f"{name}={show(value)}" for name, value in node.kwargs.items())]
    call = f"{node.op}({', '.join(arguments)})"
    return call if node.draw is None else f"{call} draw {node.draw}"


def freeze(tree: object) -> Any:
    """Make a hashable key from an operator's arguments, in which each `Value` counts only by its type."""
    if isinstance(tree, Value):
        return tree.type
    if isinstance(tree, list) or type(tree) is tuple:
        return tuple([freeze(item) for item in tree])
    if isinstance(tree, dict):
        return tuple([(name, freeze(item)) for name, item in tree.items()])
    # 1, 1.0 and True are equal keys but not equal arguments; nor are 0.0 and -0.0.
    return repr(tree) if isinstance(tree, (bool, float, complex)) else tree

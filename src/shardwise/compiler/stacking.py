"""From one rank's graph to the graph of all ranks, each with arguments of its own, as under DDP.

Whatever depends on the arguments is *stacked*: it gets a first dimension for the rank. A parameter's gradient is the
mean over that. The planner may leave the dimension split, which is data parallelism, or gather it around some products,
which is tensor parallelism. Operators that have no stacked form here become `per_rank`, and stay on their own rank.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch

from shardwise._torch.tracing import schema_of
from shardwise.compiler.rules.factors import rule_of
from shardwise.compiler.rules.per_rank import OwnCall
from shardwise.compiler.rules.pointwise import general_rule
from shardwise.ir import ops
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Graph, Node, TensorType, Value

aten = torch.ops.aten


def stacked_graph(
    graph: Graph, ranks: int, shared: Collection[int], brought: list[int], gradients: dict[int, int]
) -> Graph:
    """`shared` are the places of the inputs that all ranks have alike, and `brought` those of the outputs' gradients.

    `gradients` has, for each output that is a gradient, the place of its input.
    """
    averaged = {place for place, owner in gradients.items() if owner in shared}
    own = [graph.outputs[place] for place in gradients if place not in averaged]
    # Backward is linear, so dividing what it is brought gives means too. That may be far less to divide.
    bytes_before = sum(value.nbytes for value in [*own, *(graph.inputs[place] for place in brought)])
    divides_first = bytes_before < sum(graph.outputs[place].nbytes for place in averaged)
    divides_first &= all(graph.inputs[place].dtype != torch.float16 for place in brought)

    stacker = _Stacker(graph, ranks, shared, averaged)
    builder = stacker.builder
    for place in brought if divides_first else ():
        stacker.stacks[graph.inputs[place]] = _times(builder, stacker.stacks[graph.inputs[place]], 1 / ranks)
    for node in graph.nodes:
        stacker.add(node)
    for place, value in enumerate(graph.outputs):
        if place not in averaged:
            is_divided = divides_first and place in gradients
            result = _times(builder, stacker.stack(value), ranks) if is_divided else stacker.stack(value)
        elif value in stacker.alike:
            result = stacker.alike[value]
        else:
            result = stacker.total(value) if divides_first else _times(builder, stacker.total(value), 1 / ranks)
        builder.graph.outputs.append(result)
    builder.graph.writes = {stacker.stacks[target]: stacker.stack(value) for target, value in graph.writes.items()}
    return builder.graph.pruned()


def _times(builder: Builder, value: Value, factor: float) -> Value:
    return builder.emit(aten.mul.Tensor, value.type, value, factor)


class _Stacker:
    def __init__(self, graph: Graph, ranks: int, shared: Collection[int], averaged: set[int]) -> None:
        self.builder, self.ranks = Builder(), ranks
        self.alike = {value: self.builder.constant(data, value.type) for value, data in graph.constants.items()}
        self.stacks: dict[Value, Value] = {}
        self._totals: dict[Value, Value] = {}  # Sums over the ranks.
        for place, value in enumerate(graph.inputs):
            if place in shared:
                self.alike[value] = self.builder.new_input(value.type)
            else:
                self.stacks[value] = self.builder.new_input(self.stacked_type(value))
        self._only_summed = _only_summed(graph, set(self.stacks), averaged)

    def stacked_type(self, value: Value) -> TensorType:
        return value.type.reshaped((self.ranks, *value.shape))

    def stack(self, value: Value) -> Value:
        if value not in self.alike:
            return self.stacks[value]
        return self.builder.expand(
            self.builder.reshape(self.alike[value], (1, *value.shape)), (self.ranks, *value.shape)
        )

    def total(self, value: Value) -> Value:
        if value not in self._totals:
            self._totals[value] = self.builder.summed(self.stacks[value], [0])
        return self._totals[value]

    def either(self, value: Value) -> Value:
        return self.alike.get(value) or self.stacks[value]

    def merged(self, value: Value) -> Value:
        """The ranks' tensors, joined along their first dimension."""
        return self.builder.reshape(self.stack(value), (self.ranks * value.shape[0], *value.shape[1:]))

    def add(self, node: Node) -> None:
        builder = self.builder
        builder.source = node.source
        if all(operand in self.alike for operand in node.operands):
            self._note(self.alike, node, builder.copy(node, *node.arguments(self.alike.__getitem__)))
        elif node.op is ops.check:
            builder.copy(node, *node.arguments(self.total))
        elif node in self._only_summed and (totals := self._summed(node)) is not None:
            self._note(self._totals, node, totals)
        elif _is_attention(node):
            self._add_attention(node)
        elif (stack := _FORMS.get(node.op, _element_wise)(self, node)) is not None:
            self.stacks[node.values[0]] = stack
        else:
            self._add_own(node)

    def _add_own(self, node: Node) -> None:
        call = OwnCall(node, [operand not in self.alike for operand in node.operands])
        types: list[TensorType | None] = list(map(self.stacked_type, node.values))
        results = self.builder.add(ops.per_rank, (list(map(self.either, node.operands)), call), {}, types)
        self._note(self.stacks, node, results)

    def _summed(self, node: Node) -> list[Value | None] | None:
        """The results' sums over the ranks, if they can be had without each rank's own."""
        builder = self.builder
        if _passes_sums(node, self.alike):
            return builder.copy(node, *node.arguments(self.total))
        if node.op is aten.embedding_dense_backward.default and not node.args[4]:
            return builder.copy(node, *node.arguments(self.stack))
        if node.op is aten.mm.default and not any(operand in self.alike for operand in node.operands):
            first, second = node.operands
            rows = builder.permute(self.stack(first), [0, 2, 1])
            rows = builder.reshape(rows, (self.ranks * first.shape[1], first.shape[0]))
            return [builder.emit(node.op, node.values[0].type, builder.permute(rows, [1, 0]), self.merged(second))]
        return None

    def _add_attention(self, node: Node) -> None:
        """The ranks' batches are joined. Operands and results of few dimensions are a kernel's seeds and the like."""
        builder, rows = self.builder, node.operands[0].shape[0]
        if any(x not in self.alike for x in node.operands if x.ndim < 3) or node.operands[0].ndim != 4:
            return self._add_own(node)

        def operand(value: Value) -> Value:
            if value in self.alike and (value.ndim < 3 or (value.ndim == 4 and value.shape[0] == 1 != rows)):
                return self.alike[value]
            whole = builder.expand(self.stack(value), (self.ranks, rows, *value.shape[1:]))
            return builder.reshape(whole, (self.ranks * rows, *value.shape[1:]))

        def has_rows(value: Value | None) -> bool:
            return value is not None and value.ndim >= 3 and bool(value.numel())

        if any(x.shape[0] != rows for x in node.values if has_rows(x)):  # The gradient of a mask that was broadcast.
            return self._add_own(node)
        types = node.result_types
        for place, value in enumerate(node.results):
            if value is not None and has_rows(value):
                types[place] = value.type.reshaped((self.ranks * rows, *value.shape[1:]))
        for old, new in zip(node.results, builder.add(node.op, *node.arguments(operand), types), strict=True):
            if old is not None and new is not None and has_rows(old):
                self.stacks[old] = builder.reshape(new, (self.ranks, *old.shape))
            elif old is not None and new is not None:
                self.alike[old] = new

    def _note(self, table: dict[Value, Value], node: Node, results: list[Any]) -> None:
        table.update(zip(node.values, filter(None, results), strict=True))


def _only_summed(graph: Graph, stacked_inputs: set[Value], averaged: set[int]) -> set[Node]:
    """The nodes of whose results only the sum over the ranks is needed."""
    differing = set(stacked_inputs)
    for node in graph.nodes:
        if not differing.isdisjoint(node.operands):
            differing.update(node.values)
    alike = {value for node in graph.nodes for value in node.operands} - differing
    needed = {*(value for place, value in enumerate(graph.outputs) if place not in averaged), *graph.writes.values()}
    found = set()
    for node in reversed(graph.nodes):
        if node.values and needed.isdisjoint(node.values):
            found.add(node)
        if node not in found or not _passes_sums(node, alike):
            needed.update(node.operands)
    return found


def _passes_sums(node: Node, alike: Collection[Value]) -> bool:
    """Whether it is linear. One that makes its operands smaller is better run before the ranks' terms are added."""
    rule, result = rule_of(node), node.values[0]
    if any(operand in alike or operand.numel() > result.numel() for operand in node.operands):
        return False
    is_cast = (
        node.op is aten._to_copy.default and result.dtype.is_floating_point and node.operands[0].dtype.is_floating_point
    )
    return is_cast or bool(rule and rule.linear)


def _is_attention(node: Node) -> bool:
    return node.op.namespace == "aten" and schema_of(node.op).name.startswith("_scaled_dot_product")


def _element_wise(stacker: _Stacker, node: Node) -> Value | None:
    result, operands = node.values[0], node.operands
    if len(node.results) != 1 or general_rule(node) is None or "fill" in schema_of(node.op).name:
        return None
    # A tensor of no dimensions counts less when types are promoted, and may be on another device.
    types = {(operand.dtype, operand.device) for operand in operands if operand.dtype != torch.bool}
    if any(not operand.ndim for operand in operands) and (
        len(types) > 1 or any(x.device != result.device for x in operands)
    ):
        return None

    def aligned(value: Value) -> Value:
        if value in stacker.alike:
            return stacker.alike[value]
        return stacker.builder.reshape(
            stacker.stack(value), (stacker.ranks, *[1] * (result.ndim - value.ndim), *value.shape)
        )

    args, kwargs = node.arguments(aligned)
    return stacker.builder.emit(node.op, stacker.stacked_type(result), *args, **kwargs)


def _product(stacker: _Stacker, node: Node) -> Value:
    builder, (first, second), result = stacker.builder, node.operands, node.values[0]
    (rows, columns), ranks = result.shape, stacker.ranks
    if second in stacker.alike:
        product = builder.emit(
            node.op, result.type.reshaped((ranks * rows, columns)), stacker.merged(first), stacker.alike[second]
        )
        return builder.reshape(product, (ranks, rows, columns))
    return builder.emit(aten.bmm.default, stacker.stacked_type(result), stacker.stack(first), stacker.stack(second))


def _batched_product(stacker: _Stacker, node: Node) -> Value | None:
    result = node.values[0]
    if any(operand in stacker.alike for operand in node.operands):
        return None
    merged = result.type.reshaped((stacker.ranks * result.shape[0], *result.shape[1:]))
    product = stacker.builder.emit(node.op, merged, *map(stacker.merged, node.operands))
    return stacker.builder.reshape(product, (stacker.ranks, *result.shape))


def _reshape(stacker: _Stacker, node: Node) -> Value:
    return stacker.builder.reshape(stacker.stack(node.args[0]), stacker.stacked_type(node.values[0]).shape)


def _permute(stacker: _Stacker, node: Node) -> Value:
    return stacker.builder.permute(stacker.stack(node.args[0]), [0, *_shifted(node.args[1], node.args[0].ndim)])


def _expand(stacker: _Stacker, node: Node) -> Value:
    value, result = node.args[0], node.values[0]
    aligned = (stacker.ranks, *[1] * (result.ndim - value.ndim), *value.shape)
    return stacker.builder.expand(
        stacker.builder.reshape(stacker.stack(value), aligned), (stacker.ranks, *result.shape)
    )


def _along_a_dimension(stacker: _Stacker, node: Node) -> Value | None:
    """For an operator whose second argument is a dimension, or a list of some."""
    ndim, dims = node.operands[0].ndim, node.args[1]
    if not ndim or dims is None or dims == [] or any(operand.ndim != ndim for operand in node.operands):
        return None
    (first, _, *rest), kwargs = node.arguments(stacker.stack)
    shifted = _shifted([dims], ndim)[0] if isinstance(dims, int) else _shifted(dims, ndim)
    return stacker.builder.emit(node.op, stacker.stacked_type(node.values[0]), first, shifted, *rest, **kwargs)


def _sum_of_all(stacker: _Stacker, node: Node) -> Value | None:
    if not (ndim := node.args[0].ndim):
        return None
    arguments = stacker.stack(node.args[0]), _shifted(range(ndim), ndim), False
    return stacker.builder.emit(aten.sum.dim_IntList, stacker.stacked_type(node.values[0]), *arguments, **node.kwargs)


def _embedding(stacker: _Stacker, node: Node) -> Value | None:
    if node.args[0] not in stacker.alike:
        return None
    return stacker.builder.emit(node.op, stacker.stacked_type(node.values[0]), *node.arguments(stacker.either)[0])


def _shifted(dims: Any, ndim: int) -> list[int]:
    return [dim % ndim + 1 for dim in dims]


_FORMS: dict[Any, Callable[[_Stacker, Node], Value | None]] = {
    aten.mm.default: _product,
    aten.bmm.default: _batched_product,
    aten.reshape.default: _reshape,
    aten.permute.default: _permute,
    aten.expand.default: _expand,
    aten.sum.default: _sum_of_all,
    aten.embedding.default: _embedding,
    **dict.fromkeys((aten.sum.dim_IntList, aten.amax.default, aten.amin.default), _along_a_dimension),
    **dict.fromkeys((aten.slice.Tensor, aten.cat.default, aten.gather.default), _along_a_dimension),
}

"""Turning one rank's graph into the graph of all ranks, each with arguments of its own, as under DDP.

This is much like `vmap` over the ranks. Whatever depends on the arguments is *stacked*: it gets a first dimension for
the rank. All other values, such as the parameters, are *shared*. A parameter's gradient is the mean over the ranks.

The search may leave the new dimension split, which is data parallelism, or gather it around some products, which is
tensor parallelism. An operator that has no stacked form here becomes `per_rank`, and each rank runs it on its own part.
"""

from collections.abc import Callable, Collection, Iterable

import torch

from shardwise._torch.tracing import schema_of
from shardwise.compiler.rules.factors import rule_of
from shardwise.compiler.rules.per_rank import PerRankCall
from shardwise.compiler.rules.pointwise import general_rule
from shardwise.ir import ops
from shardwise.ir.builder import Builder
from shardwise.ir.graph import Graph, Node, TensorType, Value

aten = torch.ops.aten


def stack_ranks(
    graph: Graph, ranks: int, shared: Collection[int], brought: list[int], gradients: dict[int, int]
) -> Graph:
    """Stack one rank's joint graph of forward and backward.

    Args:
        shared: The indices of the inputs that are the same on all ranks. The others are stacked.
        brought: The indices of the inputs that are the gradients of forward's outputs.
        gradients: For each output that is a gradient, the index of its input. If that input is shared, the output is
            the mean over the ranks. All other outputs are stacked.
    """
    averaged = {index for index, owner in gradients.items() if owner in shared}
    # Backward is linear, so means also result if we divide the gradients that it is given, and then multiply those of
    # its results that are not averaged. That may be far less work. In float16, though, it could underflow.
    not_averaged = [graph.outputs[index] for index in gradients if index not in averaged]
    given = [graph.inputs[index] for index in brought]
    is_less_work = sum(x.nbytes for x in not_averaged + given) < sum(graph.outputs[i].nbytes for i in averaged)
    divides_first = is_less_work and all(value.dtype != torch.float16 for value in given)

    stacker = _Stacker(graph, ranks, shared, averaged)
    builder = stacker.builder
    if divides_first:
        for value in given:
            stacker.stacks[value] = _times(builder, stacker.stacks[value], 1 / ranks)
    for node in graph.nodes:
        stacker.add(node)
    for index, value in enumerate(graph.outputs):
        if index not in averaged:
            result = stacker.stack(value)
            if divides_first and index in gradients:
                result = _times(builder, result, ranks)
        elif value in stacker.shared:
            result = stacker.shared[value]
        else:
            result = stacker.total(value)
            if not divides_first:
                result = _times(builder, result, 1 / ranks)
        builder.graph.outputs.append(result)
    builder.graph.writes = {stacker.stacks[target]: stacker.stack(value) for target, value in graph.writes.items()}
    return builder.graph.pruned()


def _times(builder: Builder, value: Value, factor: float) -> Value:
    return builder.emit(aten.mul.Tensor, value.type, value, factor)


class _Stacker:
    """Builds the stacked graph. An old value may have three forms in it: shared, stacked, or summed over the ranks."""

    def __init__(self, graph: Graph, ranks: int, shared: Collection[int], averaged: set[int]) -> None:
        self.builder = Builder()
        self.ranks = ranks
        self.shared = {value: self.builder.constant(data, value.type) for value, data in graph.constants.items()}
        self.stacks: dict[Value, Value] = {}
        self._totals: dict[Value, Value] = {}  # Sums over the ranks.
        for place, value in enumerate(graph.inputs):
            if place in shared:
                self.shared[value] = self.builder.new_input(value.type)
            else:
                self.stacks[value] = self.builder.new_input(self.stacked_type(value))
        self._needed_only_summed = _find_needed_only_summed(graph, set(self.stacks), averaged)

    def stacked_type(self, value: Value) -> TensorType:
        return value.type.reshaped((self.ranks, *value.shape))

    def stack(self, value: Value) -> Value:
        """The value with a first dimension for the rank. A shared one is expanded."""
        if value not in self.shared:
            return self.stacks[value]
        unsqueezed = self.builder.reshape(self.shared[value], (1, *value.shape))
        return self.builder.expand(unsqueezed, (self.ranks, *value.shape))

    def total(self, value: Value) -> Value:
        """The sum over the ranks of a value that is not shared."""
        if value not in self._totals:
            self._totals[value] = self.builder.summed(self.stacks[value], [0])
        return self._totals[value]

    def shared_or_stack(self, value: Value) -> Value:
        return self.shared.get(value) or self.stacks[value]

    def concatenated(self, value: Value) -> Value:
        """The ranks' tensors, joined along their own first dimension."""
        return self.builder.reshape(self.stack(value), (self.ranks * value.shape[0], *value.shape[1:]))

    def add(self, node: Node) -> None:
        """Add the nodes that do an old node's work for all ranks."""
        builder = self.builder
        builder.source = node.source
        if all(operand in self.shared for operand in node.operands):
            self._note(self.shared, node, builder.copy(node, *node.arguments(self.shared.__getitem__)))
        elif node.op is ops.check:
            builder.copy(node, *node.arguments(self.total))
        elif node in self._needed_only_summed and (totals := self._sum_directly(node)) is not None:
            self._note(self._totals, node, totals)
        elif _is_attention(node):
            self._add_attention(node)
        elif (stack := _STACKED_FORMS.get(node.op, _stack_element_wise)(self, node)) is not None:
            self.stacks[node.values[0]] = stack
        else:
            self._add_per_rank(node)

    def _add_per_rank(self, node: Node) -> None:
        """Add the node as `per_rank`, which is right for any operator, but cannot be sharded in any other way."""
        call = PerRankCall(node, [operand not in self.shared for operand in node.operands])
        types: list[TensorType | None] = list(map(self.stacked_type, node.values))
        results = self.builder.add(ops.per_rank, (list(map(self.shared_or_stack, node.operands)), call), {}, types)
        self._note(self.stacks, node, results)

    def _sum_directly(self, node: Node) -> list[Value | None] | None:
        """Compute the results' sums over the ranks without each rank's own results, or return None if that cannot be
        done.

        A weight's gradient is the usual case. It becomes one product over the rows of all ranks.
        """
        builder = self.builder
        if _commutes_with_sum(node, self.shared):
            return builder.copy(node, *node.arguments(self.total))
        if node.op is aten.embedding_dense_backward.default and not node.args[4]:  # No `scale_grad_by_freq`.
            return builder.copy(node, *node.arguments(self.stack))
        if node.op is aten.mm.default and not any(operand in self.shared for operand in node.operands):
            first, second = node.operands
            rows = builder.permute(self.stack(first), [0, 2, 1])
            rows = builder.reshape(rows, (self.ranks * first.shape[1], first.shape[0]))
            return [
                builder.emit(node.op, node.values[0].type, builder.permute(rows, [1, 0]), self.concatenated(second))
            ]
        return None

    def _add_attention(self, node: Node) -> None:
        """Add attention on all ranks' batches, joined. Tensors of under 3 dimensions are a kernel's seeds and such."""
        builder, rows = self.builder, node.operands[0].shape[0]
        if any(x not in self.shared for x in node.operands if x.ndim < 3) or node.operands[0].ndim != 4:
            return self._add_per_rank(node)

        def operand(value: Value) -> Value:
            if value in self.shared and (value.ndim < 3 or (value.ndim == 4 and value.shape[0] == 1 != rows)):
                return self.shared[value]
            whole = builder.expand(self.stack(value), (self.ranks, rows, *value.shape[1:]))
            return builder.reshape(whole, (self.ranks * rows, *value.shape[1:]))

        def has_rows(value: Value | None) -> bool:
            return value is not None and value.ndim >= 3 and bool(value.numel())

        if any(x.shape[0] != rows for x in node.values if has_rows(x)):  # The gradient of a mask that was broadcast.
            return self._add_per_rank(node)
        types = node.result_types
        for place, value in enumerate(node.results):
            if value is not None and has_rows(value):
                types[place] = value.type.reshaped((self.ranks * rows, *value.shape[1:]))
        for old, new in zip(node.results, builder.add(node.op, *node.arguments(operand), types), strict=True):
            if old is None or new is None:
                continue
            if has_rows(old):
                self.stacks[old] = builder.reshape(new, (self.ranks, *old.shape))
            else:
                self.shared[old] = new

    def _note(self, table: dict[Value, Value], node: Node, results: list[Value | None]) -> None:
        table.update(zip(node.values, filter(None, results), strict=True))


def _find_needed_only_summed(graph: Graph, stacked_inputs: set[Value], averaged: set[int]) -> set[Node]:
    """Find the nodes of whose results only the sum over the ranks is needed."""
    shared = {value for node in graph.nodes for value in node.operands} - graph.dependents(stacked_inputs)
    needed_stacked = {value for index, value in enumerate(graph.outputs) if index not in averaged}
    needed_stacked.update(graph.writes.values())
    found = set()
    for node in reversed(graph.nodes):
        if node.values and needed_stacked.isdisjoint(node.values):
            found.add(node)
        if node not in found or not _commutes_with_sum(node, shared):
            needed_stacked.update(node.operands)
    return found


def _commutes_with_sum(node: Node, shared: Collection[Value]) -> bool:
    """Whether the node is linear, and so should run once on its operands' sums over the ranks.

    One that makes its operands smaller does not count, since it is better run before the ranks' terms are added.
    """
    result = node.values[0]
    if any(operand in shared or operand.numel() > result.numel() for operand in node.operands):
        return False
    is_cast = node.op is aten._to_copy.default
    if is_cast and result.dtype.is_floating_point and node.operands[0].dtype.is_floating_point:
        return True
    rule = rule_of(node)
    return rule is not None and bool(rule.linear)


def _is_attention(node: Node) -> bool:
    return node.op.namespace == "aten" and schema_of(node.op).name.startswith("_scaled_dot_product")


def _stack_element_wise(stacker: _Stacker, node: Node) -> Value | None:
    result, operands = node.values[0], node.operands
    if len(node.results) != 1 or general_rule(node) is None or "fill" in schema_of(node.op).name:
        return None
    # A 0-d tensor counts less when dtypes are promoted, and may be on another device. Stacked, it would be neither.
    if any(operand.ndim == 0 for operand in operands):
        types = {(operand.dtype, operand.device) for operand in operands if operand.dtype != torch.bool}
        if len(types) > 1 or any(operand.device != result.device for operand in operands):
            return None

    def broadcastable(value: Value) -> Value:
        if value in stacker.shared:
            return stacker.shared[value]
        shape = (stacker.ranks, *[1] * (result.ndim - value.ndim), *value.shape)
        return stacker.builder.reshape(stacker.stack(value), shape)

    args, kwargs = node.arguments(broadcastable)
    return stacker.builder.emit(node.op, stacker.stacked_type(result), *args, **kwargs)


def _stack_mm(stacker: _Stacker, node: Node) -> Value:
    """With a shared weight, this is one product over the rows of all ranks. Otherwise it is a batched product."""
    builder, ranks = stacker.builder, stacker.ranks
    first, second = node.operands
    (result,) = node.values
    rows, columns = result.shape
    if second in stacker.shared:
        product_type = result.type.reshaped((ranks * rows, columns))
        product = builder.emit(node.op, product_type, stacker.concatenated(first), stacker.shared[second])
        return builder.reshape(product, (ranks, rows, columns))
    return builder.emit(aten.bmm.default, stacker.stacked_type(result), stacker.stack(first), stacker.stack(second))


def _stack_bmm(stacker: _Stacker, node: Node) -> Value | None:
    result = node.values[0]
    if any(operand in stacker.shared for operand in node.operands):
        return None
    concatenated = result.type.reshaped((stacker.ranks * result.shape[0], *result.shape[1:]))
    product = stacker.builder.emit(node.op, concatenated, *map(stacker.concatenated, node.operands))
    return stacker.builder.reshape(product, (stacker.ranks, *result.shape))


def _stack_reshape(stacker: _Stacker, node: Node) -> Value:
    return stacker.builder.reshape(stacker.stack(node.args[0]), stacker.stacked_type(node.values[0]).shape)


def _stack_permute(stacker: _Stacker, node: Node) -> Value:
    return stacker.builder.permute(stacker.stack(node.args[0]), [0, *_shifted(node.args[1], node.args[0].ndim)])


def _stack_expand(stacker: _Stacker, node: Node) -> Value:
    value, result = node.args[0], node.values[0]
    aligned = (stacker.ranks, *[1] * (result.ndim - value.ndim), *value.shape)
    stack = stacker.builder.reshape(stacker.stack(value), aligned)
    return stacker.builder.expand(stack, (stacker.ranks, *result.shape))


def _stack_along_dims(stacker: _Stacker, node: Node) -> Value | None:
    """Stack an operator whose second argument is a dimension, or a list of dimensions."""
    ndim, dims = node.operands[0].ndim, node.args[1]
    if not ndim or dims is None or dims == [] or any(operand.ndim != ndim for operand in node.operands):
        return None
    (first, _, *rest), kwargs = node.arguments(stacker.stack)
    shifted = _shifted([dims], ndim)[0] if isinstance(dims, int) else _shifted(dims, ndim)
    return stacker.builder.emit(node.op, stacker.stacked_type(node.values[0]), first, shifted, *rest, **kwargs)


def _stack_sum_of_all(stacker: _Stacker, node: Node) -> Value | None:
    ndim = node.args[0].ndim
    if not ndim:
        return None
    arguments = stacker.stack(node.args[0]), _shifted(range(ndim), ndim), False
    return stacker.builder.emit(aten.sum.dim_IntList, stacker.stacked_type(node.values[0]), *arguments, **node.kwargs)


def _stack_embedding(stacker: _Stacker, node: Node) -> Value | None:
    if node.args[0] not in stacker.shared:
        return None
    return stacker.builder.emit(
        node.op, stacker.stacked_type(node.values[0]), *node.arguments(stacker.shared_or_stack)[0]
    )


def _shifted(dims: Iterable[int], ndim: int) -> list[int]:
    """The indices that these dimensions have once the rank's is before them."""
    return [dim % ndim + 1 for dim in dims]


# Each adds an operator's stacked form and returns its result, or returns None if this call has no such form.
_STACKED_FORMS: dict[object, Callable[[_Stacker, Node], Value | None]] = {
    aten.mm.default: _stack_mm,
    aten.bmm.default: _stack_bmm,
    aten.reshape.default: _stack_reshape,
    aten.permute.default: _stack_permute,
    aten.expand.default: _stack_expand,
    aten.sum.default: _stack_sum_of_all,
    aten.embedding.default: _stack_embedding,
    **dict.fromkeys((aten.sum.dim_IntList, aten.amax.default, aten.amin.default), _stack_along_dims),
    **dict.fromkeys((aten.slice.Tensor, aten.cat.default, aten.gather.default), _stack_along_dims),
}

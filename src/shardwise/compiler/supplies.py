"""Graphs that get their weights and random numbers from Python as they run, and hand gradients over as they come."""

from collections.abc import Collection

import torch

from shardwise._torch.tracing import schema_of
from shardwise.errors import TraceError
from shardwise.ir import ops
from shardwise.ir.builder import Builder
from shardwise.ir.execute import ATTENTION_KERNELS
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.kernels.own_draws import describe_call
from shardwise.ir.recorder import Draws
from shardwise.ir.rewrite import Results, Rewriter
from shardwise.source import refusal

aten = torch.ops.aten

TICKET = TensorType((1,), torch.int64, torch.device("cpu"))
# These look only at the shape of any tensor that they take, so they can be drawn at any time.
_BY_SHAPE_ALONE = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "random", "randperm", "uniform"),
    *("normal_functional", "log_normal", "exponential", "cauchy", "geometric", "native_dropout"),
}


def with_supplied_draws(graph: Graph, draws: Draws) -> Graph:
    """Each random operator asks one more input, a ticket, for the draw with its place in `draws`."""
    for node, _ in draws.values():
        is_by_shape = schema_of(node.op).name in _BY_SHAPE_ALONE and len(node.operands) <= 1
        if not is_by_shape and node.op not in (aten.bernoulli.p, aten.normal.float_float, *ATTENTION_KERNELS):
            reason = f"{node.op} draws by the values of a tensor, so a graph cannot keep eager's order of draws."
            raise TraceError(refusal(reason, [node.source]))
    builder, places = Rewriter(graph, merge_views=True), {draw: place for place, draw in enumerate(draws)}
    ticket = builder.new_input(TICKET)

    def replace(node: Node) -> Results | None:
        if node.draw is None:
            return None
        args, kwargs = builder.arguments(node)
        if node.op in ATTENTION_KERNELS:
            operands, call = describe_call(node.op, (args, kwargs), node.results)
            types: list[TensorType | None] = [value.type for value in node.values]
            results = iter(builder.add(ops.drawing, (ticket, places[node.draw], operands, call), {}, types))
            return [None if result is None else next(results) for result in node.results]
        drawn = _supplied(builder, ticket, places[node.draw], node.values[-1].type)
        if node.op is not aten.native_dropout.default:
            return [drawn]
        return [builder.inline(_dropped, args[0], drawn, node.args[1], node.args[2] is not False), drawn]

    return builder.rewrite(replace)


def with_supplied_weights(graph: Graph, places: Collection[int], gradients: dict[int, int], may_keep: bool) -> Graph:
    """The inputs at `places` become tickets. `gradients` has, for each output that is a gradient, its input's place.

    Unless it `may_keep` a weight from forward to backward, it fetches that twice.
    """
    builder = Rewriter(graph, merge_views=True)
    tickets = {place: builder.replace_input(place, TICKET) for place in places}
    unfetched = {graph.inputs[place]: ticket for place, ticket in tickets.items()}
    receivers: dict[Value, list[int]] = {}
    for output, owner in gradients.items():
        if owner in places:
            receivers.setdefault(graph.outputs[output], []).append(output)
    receipts: dict[int, Value] = {}

    def at_hand(value: Value) -> Value:
        if value in unfetched:  # A weight is fetched just before its first use.
            index = 0 if may_keep else ops.NEVER_KEPT
            builder.substitute(value, _supplied(builder, unfetched.pop(value), index, value.type))
        return builder.latest(value)

    def hand_over(values: list[Value]) -> None:
        for value in values:
            for output in receivers.pop(value, ()):
                receipts[output] = builder.emit(ops.hand_over, TICKET, tickets[gradients[output]], at_hand(value))

    builder.rewrite(lambda node: builder.copy_node(node, at_hand), after=lambda node: hand_over(node.values))
    hand_over(list(receivers))
    for value in [*graph.outputs, *graph.writes.values()]:  # A weight may be returned without being used.
        at_hand(value)
    result = builder.finish()
    for output, receipt in receipts.items():
        result.outputs[output] = receipt
    return result


def _supplied(builder: Builder, ticket: Value, index: int, wanted: TensorType) -> Value:
    return builder.emit(ops.supply, wanted, ticket, index, list(wanted.shape), wanted.dtype, wanted.device)


def _dropped(tensor: torch.Tensor, kept: torch.Tensor, p: float, is_training: bool) -> torch.Tensor:
    return tensor * kept * (1 / (1 - p) if p < 1 else 0.0) if is_training else tensor.clone()

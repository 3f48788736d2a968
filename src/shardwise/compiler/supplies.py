"""Graphs that get their weights and random numbers from Python as they run, and hand gradients over as they come."""

from collections.abc import Collection
from dataclasses import replace

import torch

from shardwise._torch.tracing import schema_of
from shardwise.errors import TraceError
from shardwise.ir import ops
from shardwise.ir.builder import Builder
from shardwise.ir.execute import ATTENTION_KERNELS
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.kernels.own_draws import described
from shardwise.ir.recorder import Draws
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
    builder, places = Builder(), {draw: place for place, draw in enumerate(draws)}
    inputs = [builder.new_input(value.type) for value in graph.inputs]
    ticket = builder.new_input(TICKET)

    def append(node: Node, args: tuple[object, ...], kwargs: dict[str, object]) -> list[Value | None]:
        builder.source = node.source
        if node.draw is None:
            return builder.copy(node, args, kwargs)
        if node.op in ATTENTION_KERNELS:
            operands, call = described(node.op, (args, kwargs), node.results)
            types: list[TensorType | None] = [value.type for value in node.values]
            results = iter(builder.add(ops.drawing, (ticket, places[node.draw], operands, call), {}, types))
            return [None if result is None else next(results) for result in node.results]
        drawn = _supplied(builder, ticket, places[node.draw], node.values[-1].type)
        if node.op is not aten.native_dropout.default:
            return [drawn]
        return [builder.inline(_dropped, args[0], drawn, node.args[1], node.args[2] is not False), drawn]

    return _finished(builder, graph, builder.splice(graph, inputs, append))


def with_supplied_weights(graph: Graph, places: Collection[int], gradients: dict[int, int], may_keep: bool) -> Graph:
    """The inputs at `places` become tickets. `gradients` has, for each output that is a gradient, its input's place.

    Unless it `may_keep` a weight from forward to backward, it fetches that twice.
    """
    builder, renamed = Builder(), dict[Value, Value]()
    inputs = [builder.new_input(TICKET if place in places else value.type) for place, value in enumerate(graph.inputs)]
    tickets = {graph.inputs[place]: inputs[place] for place in places}
    renamed |= {value: new for value, new in zip(graph.inputs, inputs, strict=True) if value not in tickets}
    renamed |= {value: builder.constant(data, value.type) for value, data in graph.constants.items()}
    receivers: dict[Value, list[int]] = {}
    for output, owner in gradients.items():
        if owner in places:
            receivers.setdefault(graph.outputs[output], []).append(output)
    receipts: dict[int, Value] = {}

    def at_hand(value: Value) -> Value:
        if value not in renamed:  # A weight is fetched just before its first use.
            renamed[value] = _supplied(builder, tickets[value], 0 if may_keep else ops.NEVER_KEPT, value.type)
        return renamed[value]

    def hand_over(value: Value) -> None:
        for output in receivers.pop(value, ()):
            receipts[output] = builder.emit(ops.hand_over, TICKET, inputs[gradients[output]], at_hand(value))

    for node in graph.nodes:
        builder.source = node.source
        results = builder.copy(node, *node.arguments(at_hand))
        renamed.update(zip(node.values, filter(None, results), strict=True))
        for value in node.values:
            hand_over(value)
    for value in list(receivers):
        hand_over(value)
    outputs = [receipts.get(place) or at_hand(value) for place, value in enumerate(graph.outputs)]
    writes = {renamed[target]: at_hand(value) for target, value in graph.writes.items()}
    return replace(builder.graph, outputs=outputs, writes=writes, conditions=graph.conditions)


def _supplied(builder: Builder, ticket: Value, index: int, wanted: TensorType) -> Value:
    return builder.emit(ops.supply, wanted, ticket, index, list(wanted.shape), wanted.dtype, wanted.device)


def _dropped(tensor: torch.Tensor, kept: torch.Tensor, p: float, is_training: bool) -> torch.Tensor:
    return tensor * kept * (1 / (1 - p) if p < 1 else 0.0) if is_training else tensor.clone()


def _finished(builder: Builder, graph: Graph, renamed: dict[Value, Value]) -> Graph:
    builder.graph.outputs = [renamed[value] for value in graph.outputs]
    builder.graph.writes = {renamed[target]: renamed[value] for target, value in graph.writes.items()}
    return builder.graph

"""Rewriting a graph so that it calls Python as it runs: for its weights and random numbers, and with its gradients.

The DDP wrapper needs this when each rank runs a program of its own. A sharded weight is then fetched just before its
use, a gradient is handed over as soon as it is made, and random numbers are those that eager code would draw. The graph
reaches Python through a ticket: a small input that names a `Supplier` (see `ir/ops.py`).
"""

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
from shardwise.source import capture_error_message

aten = torch.ops.aten

TICKET = TensorType((1,), torch.int64, torch.device("cpu"))
# These look only at the shape of any tensor that they take, so they can be drawn at any time.
_BY_SHAPE_ALONE = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "random", "randperm", "uniform"),
    *("normal_functional", "log_normal", "exponential", "cauchy", "geometric", "native_dropout"),
}


def with_supplied_draws(graph: Graph, draws: Draws) -> Graph:
    """Add a ticket as the last input. Each random operator asks that for its numbers, by its index in `draws`."""
    for node, _ in draws.values():
        is_by_shape = schema_of(node.op).name in _BY_SHAPE_ALONE and len(node.operands) <= 1
        if not is_by_shape and node.op not in (aten.bernoulli.p, aten.normal.float_float, *ATTENTION_KERNELS):
            reason = (
                f"{node.op} draws numbers that depend on a tensor's values, so a graph cannot keep the order in which "
                "eager code draws."
            )
            raise TraceError(capture_error_message(reason, [node.source]))
    places = {draw: place for place, draw in enumerate(draws)}
    rewriter = Rewriter(graph, merge_views=True)
    ticket = rewriter.new_input(TICKET)

    def replace(node: Node) -> Results | None:
        if node.draw is None:
            return None
        args, kwargs = rewriter.arguments(node)
        if node.op in ATTENTION_KERNELS:  # A fused kernel draws for itself, so it runs with the generators set for it.
            operands, call = describe_call(node.op, (args, kwargs), node.results)
            types: list[TensorType | None] = [value.type for value in node.values]
            results = iter(rewriter.add(ops.drawing, (ticket, places[node.draw], operands, call), {}, types))
            return [None if result is None else next(results) for result in node.results]
        drawn = _emit_supply(rewriter, ticket, places[node.draw], node.values[-1].type)
        if node.op is not aten.native_dropout.default:
            return [drawn]
        _, p, train = node.args  # What was drawn is the mask. A `train` of None counts as True.
        return [rewriter.inline(_apply_dropout, args[0], drawn, p, train is not False), drawn]

    return rewriter.rewrite(replace)


def with_supplied_weights(graph: Graph, places: Collection[int], gradients: dict[int, int], may_keep: bool) -> Graph:
    """Replace the weights at the input indices `places` with tickets, by which the graph fetches them.

    `gradients` has, for each output that is a gradient, the index of its input. The gradient of a fetched weight is
    handed over, and its output is only a receipt. Unless the graph `may_keep` a weight from forward to backward, it
    fetches that twice.
    """
    rewriter = Rewriter(graph, merge_views=True)
    tickets = {place: rewriter.replace_input(place, TICKET) for place in places}
    unfetched = {graph.inputs[place]: ticket for place, ticket in tickets.items()}
    receivers: dict[Value, list[int]] = {}  # For each gradient that is still to be handed over, its outputs.
    for output, owner in gradients.items():
        if owner in places:
            receivers.setdefault(graph.outputs[output], []).append(output)
    receipts: dict[int, Value] = {}

    def fetch_if_weight(value: Value) -> Value:
        if value in unfetched:  # A weight is fetched just before its first use.
            index = 0 if may_keep else ops.NEVER_KEPT
            rewriter.substitute(value, _emit_supply(rewriter, unfetched.pop(value), index, value.type))
        return rewriter.latest(value)

    def hand_over(values: list[Value]) -> None:
        for value in values:
            for output in receivers.pop(value, ()):
                receipts[output] = rewriter.emit(
                    ops.hand_over, TICKET, tickets[gradients[output]], fetch_if_weight(value)
                )

    rewriter.rewrite(lambda node: rewriter.copy_node(node, fetch_if_weight), after=lambda node: hand_over(node.values))
    hand_over(list(receivers))
    for value in [*graph.outputs, *graph.writes.values()]:  # A weight may be returned without being used.
        fetch_if_weight(value)
    result = rewriter.finish()
    for output, receipt in receipts.items():
        result.outputs[output] = receipt
    return result


def _emit_supply(builder: Builder, ticket: Value, index: int, wanted: TensorType) -> Value:
    return builder.emit(ops.supply, wanted, ticket, index, list(wanted.shape), wanted.dtype, wanted.device)


def _apply_dropout(tensor: torch.Tensor, kept: torch.Tensor, p: float, is_training: bool) -> torch.Tensor:
    if not is_training:
        return tensor.clone()
    scale = 1 / (1 - p) if p < 1 else 0.0
    return tensor * kept * scale

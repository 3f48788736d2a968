"""Guessing what a value will be in a typical step: one in which every number is finite, and every mask is full.

When a step branches on a tensor, its first trace must guess the outcome. The guess is verified when the step runs, so
it may be rough: each tensor is taken to hold one number throughout, which is 1 where nothing better is known.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from shardwise._torch.tracing import outside_tracing, schema_of
from shardwise.ir.functional import fill_value
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.known import on_cpu
from shardwise.ir.layout.sizes import map_sizes, seen

# Given a tensor that holds one number throughout, these give that number again.
_LIKE_THEIR_OPERAND = {"any", "all", "amax", "amin", "max", "min", "mean", "stack", "cat", "index", "constant_pad_nd"}


def guess_value(graph: Graph, value: Value, number_of: Callable[[Value], Any], drawn: float) -> Any:
    """Guess the one number that `value` holds.

    `number_of` gives an input's contents, if it is a number. `drawn` is what every random operator gives.
    """
    with outside_tracing():
        numbers: dict[Value, torch.Tensor] = {}

        def number(value: Value) -> torch.Tensor:
            if value not in numbers:
                data = graph.constants.get(value)
                given = data.flatten()[0].item() if data is not None and data.numel() else number_of(value)
                numbers[value] = _scalar_like(given if type(given) in (bool, int, float) else 1, value)
            return numbers[value]

        for node in graph.needed_for([value]):
            found = _guess_result(node, number) if node.draw is None else drawn
            numbers.update(
                {result: _scalar_like(found if math.isfinite(found) else 1, result) for result in node.values}
            )
        return number(value).item()


def _scalar_like(number: Any, like: Value) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(like.dtype)


def _guess_result(node: Node, number: Callable[[Value], torch.Tensor]) -> Any:
    name = schema_of(node.op).name
    if (fill := fill_value(node)) is not None:
        return map_sizes(fill, seen).real
    if not node.operands or any(value.dtype.is_complex for value in node.operands + node.values):
        return 1
    first = number(node.operands[0]).item()
    if torch.Tag.pointwise in node.op.tags:
        try:
            return on_cpu(node.op, *map_sizes(node.arguments(number), seen)).item()
        except (RuntimeError, AttributeError):  # A division by zero, or several results.
            return 1
    if name == "sum":
        return first * (seen(node.operands[0].numel()) // max(seen(node.values[0].numel()), 1))
    if schema_of(node.op).is_view or name in _LIKE_THEIR_OPERAND or name == "_to_copy":
        return first
    return 1

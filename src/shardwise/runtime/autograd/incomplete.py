"""Refusing to show the gradient of a module's output that also feeds another output.

The compiled backward never computes such an output's whole gradient, so a hook or `retain_grad()` would see only a part
of it. To notice such a request, autograd gets an edge from the second output to the first. Along it comes a placeholder
gradient, which raises an error if anything but the module's own node uses or keeps it.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import after_backward_pass
from shardwise._torch.subclass import new_wrapper, no_torch_function
from shardwise.errors import Error
from shardwise.ir.graph import Graph, TensorType, Value

aten = torch.ops.aten

_REFUSAL = (
    "an output of a compiled module feeds another output inside the module, and its gradient was asked for, by "
    "retain_grad(), a hook or torch.autograd.grad. The compiled backward does not give that. Compile a whole step, "
    "with that code inside it, or compile the two parts as modules of their own."
)


def feeding_outputs(graph: Graph, outputs: list[int]) -> dict[int, list[int]]:
    """For each of `outputs` that is computed from others of them, return the nearest such others.

    In the result's order, an output comes after those that feed it.
    """
    indices: dict[Value, list[int]] = {}
    for index in outputs:
        indices.setdefault(graph.outputs[index], []).append(index)
    nearest: dict[Value, frozenset[int]] = {}  # For each value, the outputs that it is, or else is computed from.
    found: dict[int, list[int]] = {}
    for value in [*graph.inputs, *(value for node in graph.nodes for value in node.values)]:
        operands = value.node.operands if value.node else ()
        feeding = frozenset().union(*(nearest.get(operand, ()) for operand in operands))
        for index in indices.get(value, ()):
            if feeding:
                found[index] = sorted(feeding)
            feeding = frozenset([index])
        nearest[value] = feeding
    return found


class _Incomplete(Tensor):
    """A gradient that lacks the part that flows through another output. `known` is the rest of it.

    It supports only addition, with which autograd accumulates gradients. `made` collects a weak reference to each one.
    """

    known: Tensor | None

    @staticmethod
    def __new__(cls: Any, like: Any, known: Tensor | None, made: list[Any]) -> "_Incomplete":
        tensor: _Incomplete = new_wrapper(cls, like.shape, like)
        vars(tensor).update(known=known, made=made)
        made.append(weakref.ref(tensor))
        return tensor

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is aten.isnan.default:  # Anomaly detection asks.
            return torch.zeros((), dtype=torch.bool)
        if op is not aten.add.Tensor or kwargs or not all(map(torch.is_tensor, args)):
            raise Error(_REFUSAL)
        first = next(term for term in args if isinstance(term, _Incomplete))
        terms = [term for term in map(known_part, args) if term is not None]
        return _Incomplete(first, sum(terms[1:], terms[0]) if terms else None, vars(first)["made"])


def known_part(grad: Tensor | None) -> Tensor | None:
    """Return what is known of a gradient that may be a placeholder."""
    return grad.known if isinstance(grad, _Incomplete) else grad


class FedOutput(torch.autograd.Function):
    """The identity on an output, with autograd edges to the outputs that feed it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *feeding: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.types = [TensorType.of(tensor) for tensor in feeding]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        made: list[Any] = []

        def refuse_if_kept() -> None:
            if any(reference() is not None for reference in made):
                raise Error(_REFUSAL)

        after_backward_pass(refuse_if_kept)
        placeholders = [None if grad is None else _Incomplete(type, None, made) for type in ctx.types]
        return known_part(grad), *placeholders

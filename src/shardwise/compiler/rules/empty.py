"""Recognising calls whose outcome follows from their shapes alone, because a tensor has no elements.

`decompose.py` replaces those that give only zeros, so that no rewrite, rule or kernel sees them, and an empty batch
gathers no weights. Those that eager PyTorch refuses become a run-time check that fails.
"""

import torch

from shardwise._torch.tracing import outside_tracing
from shardwise.ir import ops
from shardwise.ir.execute import kernel, plain_operators
from shardwise.ir.graph import Node
from shardwise.ir.known import zeros_for
from shardwise.ir.layout.sizes import map_sizes, seen

aten = torch.ops.aten

_LARGEST_TRIAL = 2**20  # `error_in_eager` tries a call only if its results take at most so many bytes.

# Each element of their results is a sum over some elements of the first operand, times others.
_SUMS_OF_PRODUCTS = {
    aten.mm.default,
    aten.bmm.default,
    aten.convolution_backward.default,
    aten.embedding_dense_backward.default,
}


def gives_only_zeros(node: Node) -> bool:
    """Whether every result is empty, or is a sum of no terms."""
    if not node.values or node.op.namespace not in ("aten", "prims"):  # A custom operator may do anything.
        return False
    if node.op in _SUMS_OF_PRODUCTS and 0 in node.operands[0].shape:
        return True
    return all(0 in value.shape for value in node.values)


def error_in_eager(node: Node) -> tuple[str, str] | None:
    """If a call on the CPU has only empty operands and raises in eager PyTorch, return the error's name and message.

    Fake kernels accept some such calls that real ones refuse. With no values to depend on, the real one can be tried.
    """
    if not node.operands or any(0 not in value.shape or value.device.type != "cpu" for value in node.operands):
        return None
    if node.op.namespace != "aten" or node.draw is not None or sum(x.nbytes for x in node.values) > _LARGEST_TRIAL:
        return None
    with outside_tracing(), plain_operators():
        args, kwargs = map_sizes(node.arguments(lambda value: zeros_for(value, seen)), seen)
        try:
            kernel(node.op)(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            name = type(error).__name__
            if name not in ops.ERRORS:
                name = "RuntimeError"
            return name, f"{node}: {error}"
    return None

"""What ATen's many variants of an operator mean: the pure form of one that writes, and the value of one that fills."""

from functools import cache
from typing import Any

import torch

from shardwise._torch.tracing import OpOverload, overloads_of, schema_of
from shardwise.ir.graph import Node

aten = torch.ops.aten

# The pure forms of these have other signatures, so `pure_form` would not find them by matching.
_IRREGULAR = {aten.bernoulli_.float: aten.bernoulli.p}


@cache
def pure_form(op: OpOverload) -> OpOverload | None:
    """Find the pure operator for an in-place or `out=` one, or None if there is none.

    It takes the same inputs. It returns any new tensors that `op` returns, and then what `op` would write.
    """
    if op in _IRREGULAR:
        return _IRREGULAR[op]
    schema = schema_of(op)
    wanted = [parameter.type for parameter in schema.parameters if not parameter.is_out]
    stem = f"__{schema.name[3:]}" if schema.name.startswith("__i") else schema.name.removesuffix("_")
    namespace = getattr(torch.ops, schema.namespace)
    packets = [getattr(namespace, name) for name in (f"{stem}_functional", stem) if hasattr(namespace, name)]
    candidates = [other for packet in packets for other in overloads_of(packet) if not schema_of(other).is_mutating]
    for extra in (0, 4):  # The out= form of a factory lacks dtype, layout, device and pin_memory.
        for other in candidates:
            types = [parameter.type for parameter in schema_of(other).parameters]
            if len(types) == len(wanted) + extra and types[: len(wanted)] == wanted:
                return other
    return None


def named_overloads(names: str) -> set[OpOverload]:
    """Every overload of the ATen operators of these names, as far as this version of torch has them."""
    return {op for name in names.split() if hasattr(aten, name) for op in overloads_of(getattr(aten, name))}


# An uninitialised tensor may hold anything, so it counts as zeros.
_ZEROS = named_overloads(
    "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided empty_permuted"
    " _efficientzerotensor"
)
_ONES = named_overloads("ones ones_like new_ones")
_FILLS = named_overloads("full full_like new_full scalar_tensor") | {aten.fill.Scalar}


def fill_value(node: Node) -> Any:
    """The number that a node fills its result with, or None if it does something else."""
    if node.op in _FILLS:
        return node.args[-1]
    if node.op in _ZEROS:
        return 0
    return 1 if node.op in _ONES else None

"""Reading and writing optimizers' step counts, which a compiled step treats as Python numbers.

Reading a count from a GPU makes the host wait. So its value is remembered until the tensor's version changes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch.autograd import version_of

_known = WeakIdKeyDictionary()  # For a count on a GPU: its version when it was last read or written, and its value.


def read_counts(counters: Sequence[Tensor | float]) -> list[float]:
    """Return each count as a Python number. All those that must be fetched from a GPU share one copy."""
    values: list[float] = []
    stale: dict[int, Tensor] = {}  # By the index in `values`.
    for counter in counters:
        if not isinstance(counter, Tensor):
            values.append(counter)
        elif counter.is_cpu:
            values.append(counter.item())
        elif counter.is_meta:  # Fused Adagrad makes its counts beside its parameters. It has taken no step yet.
            values.append(0.0)
        else:
            version, value = _known.get(counter, (None, 0.0))
            if version != _version(counter):
                stale[len(values)] = counter
            values.append(value)
    if stale:
        tensors = list(stale.values())
        fetched = _in_own_types(tensors, torch.stack([tensor.double() for tensor in tensors]).tolist())
        _remember(tensors, fetched)
        for index, value in zip(stale, fetched, strict=True):
            values[index] = value
    return values


def write_counts(counters: Sequence[Tensor], values: Sequence[float]) -> None:
    """Set each count in place, with two fused operators for all of them."""
    values = _in_own_types(counters, values)
    torch.ops.aten._foreach_zero_.default(counters)
    torch.ops.aten._foreach_add_.ScalarList(counters, values)
    _remember(counters, values)


def _in_own_types(counters: Sequence[Tensor], values: Sequence[float]) -> list[float]:
    """Convert the value of each integer tensor to an int."""
    return [value if count.is_floating_point() else int(value) for count, value in zip(counters, values, strict=True)]


def _remember(counters: Sequence[Tensor], values: Sequence[float]) -> None:
    for counter, value in zip(counters, values, strict=True):
        if not counter.is_cpu:
            _known[counter] = _version(counter), value


def _version(counter: Tensor) -> object:
    """Return what changes when a tensor is written to. An inference tensor has no version, so it never looks equal."""
    return object() if counter.is_inference() else version_of(counter)

"""Optimizers' step counts, which a step follows as Python numbers. Reading one from a GPU would make the host wait."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch.autograd import version_of

_known = WeakIdKeyDictionary()  # For a count on a GPU: its version when it was last read or written, and its value.


def read_counts(counters: Sequence[Tensor | float]) -> list[float]:
    # Fused Adagrad makes its counts beside its parameters. On the meta device, it has taken no step yet.
    counters = [0.0 if isinstance(x, Tensor) and x.is_meta else x for x in counters]
    stale = [x for x in counters if isinstance(x, Tensor) and not x.is_cpu and _known.get(x, (None,))[0] != _stamp(x)]
    if stale:
        values = torch.stack([count.double() for count in stale]).tolist()
        _note(
            stale,
            [value if count.is_floating_point() else int(value) for count, value in zip(stale, values, strict=True)],
        )
    return [x if not isinstance(x, Tensor) else x.item() if x.is_cpu else _known[x][1] for x in counters]


def write_counts(counters: Sequence[Tensor], values: Sequence[float]) -> None:
    values = [value if count.is_floating_point() else int(value) for count, value in zip(counters, values, strict=True)]
    torch.ops.aten._foreach_zero_.default(counters)
    torch.ops.aten._foreach_add_.ScalarList(counters, values)
    _note(counters, values)


def _note(counters: Sequence[Tensor], values: Sequence[float]) -> None:
    for counter, value in zip(counters, values, strict=True):
        if not counter.is_cpu:
            _known[counter] = _stamp(counter), value


def _stamp(counter: Tensor) -> object:
    return object() if counter.is_inference() else version_of(counter)

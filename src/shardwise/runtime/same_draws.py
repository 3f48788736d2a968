"""Giving eager code the same random numbers as its compiled form draws.

A compiled step's random numbers are a hash of the call's key, the operator's number and the element's index. To compare
such a step with eager code, or to repeat it as Python, eager's random operators are replaced by that hash.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise._torch.tracing import OpOverload, TorchDispatchMode, schema_of
from shardwise.compiler.rules.rule import RANDOM_REWRITES
from shardwise.frontend.trace.randomness import OperatorSeeds
from shardwise.ir.functional import pure_form
from shardwise.trees import leaves


@contextmanager
def drawing_from(key: Tensor | None, draws: OperatorSeeds) -> Iterator[None]:
    """In this block, random operators give what they gave in the compiled call with that `key`.

    `key` is None if the call has no random operators. `draws` numbers the operators as the trace did.
    """
    if key is None:
        yield
        return
    # A GPU's fused kernels for attention draw their own dropout masks, so they cannot be used.
    with _HashedRandomness(key, draws), nullcontext() if key.is_cpu else sdpa_kernel(SDPBackend.MATH):
        yield


class _HashedRandomness(TorchDispatchMode):
    """Replaces each random operator, also in its in-place and `out=` forms, with its entry in `RANDOM_REWRITES`."""

    def __init__(self, key: Tensor, draws: OperatorSeeds) -> None:
        super().__init__()
        self._key, self._draws = key, draws

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        in_place = torch.Tag.nondeterministic_seeded in op.tags and schema_of(op).is_mutating
        rewrite = RANDOM_REWRITES.get(str(pure_form(op) if in_place else op))
        if rewrite is None:
            return op(*args, **kwargs)
        parameters = schema_of(op).parameters
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        targets = [given[parameter.name] for parameter in parameters if parameter.is_written]
        defaults = [p.default for p in parameters[len(args) :] if not p.keyword_only]
        kwargs.pop("out", None)
        drawn = rewrite(self._key ^ self._draws(), *args, *defaults, **kwargs)
        if not targets:
            return drawn
        results = list(leaves(drawn))  # What the operator returns, then what it writes.
        for target, result in zip(targets, results[-len(targets) :], strict=True):
            target.copy_(result)
        return results[0] if len(results) > len(targets) else targets[0]

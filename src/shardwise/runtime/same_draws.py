"""Giving eager code the random numbers that its compiled form draws."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise._torch.tracing import OpOverload, TorchDispatchMode, schema_of
from shardwise.compiler.rules.rule import RANDOM_REWRITES
from shardwise.frontend.trace.randomness import Draws
from shardwise.ir.functional import pure_form
from shardwise.trees import leaves


@contextmanager
def drawing_from(key: Tensor | None, draws: Draws) -> Iterator[None]:
    """`key` is that of the compiled call, if it has random operators. `draws` numbers them as the trace did."""
    if key is None:
        yield
        return
    # A GPU's fused kernels for attention draw their own masks.
    with _Rewriting(key, draws), nullcontext() if key.is_cpu else sdpa_kernel(SDPBackend.MATH):
        yield


class _Rewriting(TorchDispatchMode):
    def __init__(self, key: Tensor, draws: Draws) -> None:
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

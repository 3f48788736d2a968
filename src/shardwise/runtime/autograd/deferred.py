"""Having autograd run our work between the start of a reverse transfer and its wait."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardwise._torch.autograd import run_after

Gradients = Sequence[Tensor | None]


class Deferred:
    """Autograd runs the newest ready node first. So make this after a `Pending` has started, and before its wait.

    Backward from `token` then does the `work` that was added last, which gives the gradients of `sources`. `waits`
    are those that have been made already.
    """

    def __init__(self, sources: list[Tensor], device: torch.device, waits: list[Node]) -> None:
        self.sources = sources
        self.work: list[Callable[[], Gradients]] = []
        # On the gradients' device, since each device has a queue of its own.
        anchor = torch.empty(0, device=device, requires_grad=True)
        with torch.enable_grad():
            self.token: Tensor = _Deferred.apply(self.work, anchor, *sources)
        for wait in waits:
            run_after(self.token.grad_fn, wait)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: list[Callable[[], Gradients]], anchor: Tensor, *sources: Tensor) -> Tensor:
        ctx.work = work
        return anchor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.work.pop()()

"""Having autograd run some of our work while a gradient travels between ranks.

The backward of a collective's wait starts the reverse collective, and the backward of its start waits for that. Of the
nodes that are ready, autograd runs the newest first. So a node that is made between a collective's start and its wait
runs, in backward, while the reverse collective is in flight.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardwise._torch.autograd import run_after

Gradients = Sequence[Tensor | None]


class DeferredBackward:
    """An autograd node that runs work which has been put off. Make it after a `Pending` starts, and before its wait.

    Backward from `token` runs the function that was last added to `work`, which returns the gradients of `sources`.
    `waits` are the nodes of waits that have been made already; this node is ordered to run after them too.
    """

    def __init__(self, sources: list[Tensor], device: torch.device, waits: list[Node]) -> None:
        self.sources = sources
        self.work: list[Callable[[], Gradients]] = []
        # On the gradients' device, since each device has a queue of its own.
        anchor = torch.empty(0, device=device, requires_grad=True)
        with torch.enable_grad():
            self.token: Tensor = _RunDeferredWork.apply(self.work, anchor, *sources)
        for wait in waits:
            run_after(self.token.grad_fn, wait)


class _RunDeferredWork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: list[Callable[[], Gradients]], anchor: Tensor, *sources: Tensor) -> Tensor:
        ctx.work = work
        return anchor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.work.pop()()

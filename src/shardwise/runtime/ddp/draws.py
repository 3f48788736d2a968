"""Random numbers for a wrapped module's programs, drawn by eager's own operators and in eager's order.

Under DDP each rank draws from its own generators, so a program must not use the hash that `sw.compile` uses. It calls
back here for each *draw*, which is the result of one random operator.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from shardwise.frontend.trace.captured import Captured
from shardwise.ir.execute import ATTENTION_KERNELS, kernel, plain_operators
from shardwise.ir.graph import Value
from shardwise.ir.layout.sizes import Sizes, at
from shardwise.ir.ops import Supplier
from shardwise.tensor import random_state

aten = torch.ops.aten


class EagerDraws(Supplier):
    """Supplies the draws of one run, numbered in the order in which eager code would make them.

    The program may ask for them in another order. A draw that is asked for again, as recomputation does, is made again
    from the state that the generators had before it.
    """

    def __init__(self, captured: Captured, sizes: Sizes) -> None:
        super().__init__()
        self._draws = list(captured.draws.values())
        self._sizes, self._device = sizes, captured.graph.device
        self._states: list[random_state.RandomState] = []  # Before each draw that has been made.
        self._early: dict[int, Tensor] = {}  # Draws that were made to keep the order, and not yet asked for.

    def supply(self, index: int) -> Tensor:
        self._draw_the_first(index + 1)
        if index in self._early:
            return self._early.pop(index)
        with self.from_the_start(index):
            return self._drawn(index)

    @contextmanager
    def drawing(self, index: int) -> Iterator[None]:
        """Put the generators in the right state for a block in which the program makes that draw itself."""
        self._draw_the_first(index)
        if len(self._states) == index:
            self._states.append(random_state.current(self._device))
            yield
        else:
            self._early.pop(index, None)  # A draw on blank tensors has moved the generators past it.
            with self.from_the_start(index):
                yield

    def finish(self) -> None:
        """After the run, make the draws that it never asked for. Eager code draws what it never uses, too."""
        self._draw_the_first(len(self._draws))
        self._early.clear()

    def take_back(self) -> None:
        """Put the generators back to before the first draw, for a run that turns out not to count."""
        if self._states:
            random_state.restore(self._states[0], self._device)

    @contextmanager
    def from_the_start(self, index: int = 0) -> Iterator[None]:
        """In this block, the generators are as they were before that draw."""
        now = random_state.current(self._device)
        random_state.restore(self._states[index] if self._states else now, self._device)
        try:
            yield
        finally:
            random_state.restore(now, self._device)

    def _draw_the_first(self, count: int) -> None:
        """Make those of the first `count` draws that have not been made yet."""
        while len(self._states) < count:
            self._states.append(random_state.current(self._device))
            self._early[len(self._states) - 1] = self._drawn(len(self._states) - 1)

    def _drawn(self, index: int) -> Tensor:
        """Make one draw from the generators as they are. Of dropout that is the mask."""
        node, order = self._draws[index]
        args, kwargs = node.arguments(partial(self._blank, order))
        args, kwargs = at((args, kwargs), self._sizes)
        with plain_operators(), torch.no_grad():
            if node.op in ATTENTION_KERNELS:
                drawn: Tensor = kernel(node.op)(*args, **kwargs)[1]
            elif node.op is not aten.native_dropout.default:
                drawn = node.op(*args, **kwargs)
            elif args[0].is_cpu and args[2] is not False:  # As `F.dropout` draws there.
                drawn = torch.empty_like(args[0], dtype=torch.bool).bernoulli_(1 - args[1])
            else:
                drawn = node.op(*args, **kwargs)[1]
        return drawn.contiguous()

    def _blank(self, order: Sequence[int] | None, value: Value) -> Tensor:
        """Return an uninitialised operand for a random operator, in eager's memory order, on which draws depend."""
        shape = at(value.shape, self._sizes)
        return torch.empty_permuted(shape, list(order or range(len(shape))), dtype=value.dtype, device=value.device)

"""A tensor that is still on its way."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import is_async_tensor
from shardwise.comm.autograd import arrive, launch_adopted


class Pending:
    """The result of a collective that may still be running. It can enter and leave `torch.compile`d code.

    `shape`, `dtype`, `device` and `requires_grad` describe the result, and never wait.
    """

    def __init__(self, ticket: Tensor, shape: Sequence[int], dtype: torch.dtype, last_step: str = "", dim: int = 0):
        """Made by the functions of `sw.comm`. What arrives has this `shape`, and `last_step` makes it the result."""
        self._tensor = ticket  # After the wait, the result.
        self._waited = False
        self._arriving_shape = tuple(shape)
        self._last_step, self._dim = last_step, dim
        self.dtype = dtype

    @property
    def shape(self) -> torch.Size:
        shape, dim = self._arriving_shape, self._dim
        if self._last_step == "concatenate":
            return torch.Size((*shape[1 : dim + 1], shape[0] * shape[dim + 1], *shape[dim + 2 :]))
        return torch.Size(shape[1:] if self._last_step in _OVER_RANKS else shape)

    @property
    def device(self) -> torch.device:
        return self._tensor.device

    @property
    def requires_grad(self) -> bool:
        return self._tensor.requires_grad

    def wait(self) -> Tensor:
        """The result. Later calls give the same tensor, so its gradients are summed before they travel back."""
        if not self._waited:
            if self._tensor.requires_grad and not torch.is_grad_enabled():
                with torch.enable_grad():  # The start decides whether there is a gradient, not the first wait.
                    self._tensor = self._arrive()
            else:
                self._tensor = self._arrive()
            self._waited = True
        return self._tensor

    def _arrive(self) -> Tensor:
        arrived = arrive(self._tensor, self._arriving_shape, self.dtype)
        if self._last_step == "concatenate":
            return arrived.movedim(0, self._dim).flatten(self._dim, self._dim + 1)
        if self._last_step == "divide":
            return arrived / self._dim
        if self._last_step in _OVER_RANKS:
            return _OVER_RANKS[self._last_step](arrived, 0).to(self.dtype)
        return arrived

    def __repr__(self) -> str:
        return f"Pending(shape={list(self.shape)}, dtype={self.dtype}, {'done' if self._waited else 'in flight'})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pending cannot be copied or pickled; use the tensor from its .wait()")


_OVER_RANKS: dict[str, Callable[[Tensor, int], Tensor]] = {"max": torch.amax, "min": torch.amin, "prod": torch.prod}


def adopt(tensor: Tensor, work: "dist.Work | None" = None) -> Pending:
    """A `Pending` for a collective that torch started.

    Pass the tensor being filled and the `Work` from `async_op=True`, or an `AsyncCollectiveTensor` alone. Any other
    tensor with no `work` is taken to be ready.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"adopt(tensor, work) needs the tensor being filled first, not {type(tensor).__name__}")
    if work is not None and not hasattr(work, "wait"):
        raise TypeError(f"work must be what a call with async_op=True returned, not {type(work).__name__}")
    if work is not None and torch.compiler.is_compiling():  # The graph has broken already, at async_op=True.
        pending: Pending = torch.compiler.disable(adopt)(tensor, work)
        return pending
    if work is not None or (not torch.compiler.is_compiling() and is_async_tensor(tensor)):
        return Pending(launch_adopted(tensor, work), tensor.shape, tensor.dtype)
    ready = Pending(tensor, tensor.shape, tensor.dtype)
    ready._waited = True
    return ready

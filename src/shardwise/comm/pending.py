"""`Pending`, the result of a collective that may still be running, and `adopt`, which makes one for torch's."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import is_async_tensor
from shardwise.comm.autograd import arrive, launch_adopted


class Pending:
    """The result of a collective that may still be running. Call `wait()` to get the tensor.

    `shape`, `dtype`, `device` and `requires_grad` describe the result, and never wait. A `Pending` can be passed to and
    returned from `torch.compile`d code, but cannot be copied or pickled.
    """

    def __init__(self, ticket: Tensor, shape: Sequence[int], dtype: torch.dtype, last_step: str = "", dim: int = 0):
        """Only the functions of `sw.comm` and `sw.embedding` make these.

        `shape` is that of the tensor that arrives, and `last_step` says how that becomes the result:

        - "": it is the result already.
        - "concatenate": its first dimension, which has an entry for each rank, is joined along `dim`.
        - "max", "min" or "prod": that dimension is reduced.
        - "divide": it is divided by `dim`, which then holds the number of ranks.
        """
        self._tensor = ticket  # The result takes the ticket's place after the wait.
        self._waited = False
        self._arriving_shape = tuple(shape)
        self._last_step, self._dim = last_step, dim
        self.dtype = dtype

    @property
    def shape(self) -> torch.Size:
        shape, dim = self._arriving_shape, self._dim
        if self._last_step == "concatenate":
            return torch.Size((*shape[1 : dim + 1], shape[0] * shape[dim + 1], *shape[dim + 2 :]))
        return torch.Size(shape[1:] if self._last_step in _LOCAL_REDUCTIONS else shape)

    @property
    def device(self) -> torch.device:
        return self._tensor.device

    @property
    def requires_grad(self) -> bool:
        return self._tensor.requires_grad

    def wait(self) -> Tensor:
        """Wait for the collective, and return its result.

        Later calls return the same tensor, so the gradients of all its uses are summed before they are sent back.
        """
        if not self._waited:
            if self._tensor.requires_grad and not torch.is_grad_enabled():
                # The grad mode at the start decides whether there is a gradient, and not that at the first wait.
                with torch.enable_grad():
                    self._tensor = self._arrive()
            else:
                self._tensor = self._arrive()
            self._waited = True
        return self._tensor

    def _arrive(self) -> Tensor:
        """Wait for the tensor, and apply the last step to it."""
        arrived = arrive(self._tensor, self._arriving_shape, self.dtype)
        if self._last_step == "concatenate":
            return arrived.movedim(0, self._dim).flatten(self._dim, self._dim + 1)
        if self._last_step == "divide":
            return arrived / self._dim
        if self._last_step in _LOCAL_REDUCTIONS:
            return _LOCAL_REDUCTIONS[self._last_step](arrived, 0).to(self.dtype)
        return arrived

    def __repr__(self) -> str:
        return f"Pending(shape={list(self.shape)}, dtype={self.dtype}, {'done' if self._waited else 'in flight'})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pending cannot be copied or pickled; use the tensor from its .wait()")


_LOCAL_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "max": torch.amax,
    "min": torch.amin,
    "prod": torch.prod,
}


def adopt(tensor: Tensor, work: "dist.Work | None" = None) -> Pending:
    """Return a `Pending` for a collective that torch.distributed has started.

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

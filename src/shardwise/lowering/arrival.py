"""The wait node for an input that is still in flight when the program starts."""

from collections.abc import Callable

import torch
from torch import Tensor

_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define("await_input(Tensor ticket, int[] shape, ScalarType dtype, Device device) -> Tensor")


def ticket_for(wait: Callable[[], Tensor]) -> Tensor:
    ticket = torch.zeros(1, device="cpu")
    ticket.untyped_storage().__dict__["wait"] = wait
    return ticket


def _arrive(ticket: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    # A copy, because the program may reuse this memory while the caller still holds the waited tensor.
    arrived: Tensor = ticket.untyped_storage().__dict__["wait"]()
    return arrived.detach().clone(memory_format=torch.contiguous_format)


def _fake_arrive(ticket: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


_library.impl("await_input", _arrive, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::await_input", _fake_arrive, lib=_library)

arrive = torch.ops.shardwise.await_input.default

"""Private names for an autograd function that stands for a whole module."""

from typing import Any

import torch


def stamp_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Changes when the tensor is written to in place, and when `become` gives it other contents."""
    return tensor._cdata, 0 if tensor.is_inference() else tensor._version


def take_saved_tensors(ctx: Any) -> list[torch.Tensor]:
    """In backward. Unless the graph is retained, the list then holds the only references to them."""
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return saved


def run_after(node: Any, other: Any) -> None:
    """When both are ready, autograd runs `other` first."""
    node._set_sequence_nr(max(min(node._sequence_nr(), other._sequence_nr() - 1), 0))

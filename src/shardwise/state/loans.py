"""Whole copies of sharded tensors, for code that reads or writes raw memory while every rank is running it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import after_backward_pass, backward_pass

_current = threading.local()
_loans: dict[int, tuple[Any, Tensor]] = {}  # Each root with its whole copy, by the id of its memory.


@contextmanager
def lending() -> Iterator[None]:
    """For a block that all ranks run alike. A pointer that it takes is good until the block ends."""
    was_lending, _current.is_lending = getattr(_current, "is_lending", False), True
    try:
        yield
    finally:
        _current.is_lending = was_lending
        if not was_lending:
            _end_loans()


def all_ranks_run_this() -> bool:
    return getattr(_current, "is_lending", False) or backward_pass() is not None


def borrow(tensor: Any) -> Tensor:
    """A plain tensor with a sharded one's values. What is written to either shows in the other."""
    root = tensor.root
    if not _loans and not getattr(_current, "is_lending", False):
        after_backward_pass(_end_loans)
    if root.memory_id() not in _loans:
        with torch.no_grad():
            _loans[root.memory_id()] = root, root.whole("a read of a tensor's memory, which every rank must make")
    plain: Tensor = tensor.seen_in(_loans[root.memory_id()][1].detach())
    return plain


def has_loans() -> bool:
    return bool(_loans)


@contextmanager
def using_shards(writes: bool, tensors: list[Any] | None = None) -> Iterator[None]:
    """Around work on the shards of these sharded tensors, or of any, which must agree with their copies."""
    keys = _loans.keys() if tensors is None else [tensor.root.memory_id() for tensor in tensors]
    loans = [_loans[key] for key in dict.fromkeys(keys) if key in _loans]
    for root, whole in loans:
        root.assign(whole)
    yield
    if writes:
        for root, whole in loans:
            whole.copy_(root.whole("a write to a tensor whose memory is in use"))


def _end_loans() -> None:
    while _loans:
        _, (root, whole) = _loans.popitem()
        root.assign(whole)

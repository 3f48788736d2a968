"""Whole copies of sharded tensors, for code that reads or writes raw memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import after_backward_pass, backward_pass
from shardwise.tensor.ledger import ledger
from shardwise.tensor.recipes import digest_of_values


@dataclass
class _Loan:
    root: Any
    whole: Tensor
    digest: (
        bytes  # Of its values when they last agreed with the shards. A write through a pointer leaves no other sign.
    )


_current = threading.local()
_loans: dict[int, _Loan] = {}  # By the id of the root's memory.


@contextmanager
def lending() -> Iterator[None]:
    """A pointer that this block takes is good until it ends. Any other is good until the next section begins."""
    was_lending, _current.is_lending = is_lending(), True
    try:
        yield
    finally:
        _current.is_lending = was_lending
        if not was_lending:
            end_loans()


def is_lending() -> bool:
    return getattr(_current, "is_lending", False)


def borrow(tensor: Any) -> Tensor:
    """A plain tensor with a sharded one's values. What is written to either shows in the other."""
    root = tensor.root
    if not _loans and not is_lending() and backward_pass() is not None:
        after_backward_pass(end_loans)
    if root.memory_id() not in _loans:
        with torch.no_grad():
            whole = root.whole("a read of a tensor's memory")
        _loans[root.memory_id()] = _Loan(root.alias(), whole, digest_of_values(whole))
    plain: Tensor = tensor.seen_in(_loans[root.memory_id()].whole.detach())
    return plain


def has_loans() -> bool:
    return bool(_loans)


def write_back(tensors: list[Any] | None = None) -> list[_Loan]:
    """Bring the shards of these sharded tensors, or of all, up to date with their copies."""
    keys = list(_loans) if tensors is None else [tensor.root.memory_id() for tensor in tensors]
    loans = [_loans[key] for key in dict.fromkeys(keys) if key in _loans]
    for loan in loans:
        if (digest := digest_of_values(loan.whole)) != loan.digest:
            loan.digest = digest
            with torch.no_grad():
                loan.root.assign(loan.whole)
    return loans


@contextmanager
def using_shards(writes: bool, tensors: list[Any] | None = None) -> Iterator[None]:
    """Around work on the shards of these sharded tensors, or of any, which must agree with their copies."""
    loans = write_back(tensors)
    yield
    for loan in loans if writes else ():
        loan.digest = digest_of_values(loan.whole.copy_(loan.root.whole("a write to a tensor whose memory is in use")))


def end_loans() -> None:
    write_back()
    _loans.clear()


ledger.before_section = lambda: None if is_lending() else end_loans()

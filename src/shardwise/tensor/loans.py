"""Lends whole copies of sharded tensors to code that reads or writes raw memory, such as `numpy()` and `data_ptr()`.

A *loan* is such a copy. While it lasts, the copy and the shards are kept in step: before the shards are used, changes
to the copy are written back to them, and after they are written to, the copy is refreshed.
"""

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
    root: Any  # The `Root` that holds the shards. That class cannot be imported here.
    whole: Tensor
    # Of the copy's values when they last agreed with the shards. A write through a pointer leaves no other sign.
    digest: bytes


_current = threading.local()
_loans: dict[int, _Loan] = {}  # By the id of the root's memory.


@contextmanager
def lending() -> Iterator[None]:
    """Keep all loans valid until this block ends. Outside such a block, they end when the next section begins."""
    was_lending = is_lending()
    _current.is_lending = True
    try:
        yield
    finally:
        _current.is_lending = was_lending
        if not was_lending:
            end_loans()


def is_lending() -> bool:
    """Whether this thread is inside a `lending` block."""
    return getattr(_current, "is_lending", False)


def borrow(tensor: Any) -> Tensor:
    """Return a plain tensor with a sharded one's values. While the loan lasts, writes to either show in the other."""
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
    """Bring the shards of these sharded tensors, or of all, up to date with their copies. Return their loans."""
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
    """Keep loans in step around a block that uses the shards of these sharded tensors, or with None of any."""
    loans = write_back(tensors)
    yield
    if writes:
        for loan in loans:
            loan.whole.copy_(loan.root.whole("a write to a tensor whose memory is in use"))
            loan.digest = digest_of_values(loan.whole)


def end_loans() -> None:
    """Write all copies back to their shards, and drop them."""
    write_back()
    _loans.clear()


def _end_loans_unless_lending() -> None:
    if not is_lending():
        end_loans()


ledger.before_section = _end_loans_unless_lending

"""Operators of our own that a graph may hold, beside ATen's."""

import itertools
import weakref
from contextlib import AbstractContextManager
from typing import ClassVar

import torch

_library = torch.library.Library("shardwise", "FRAGMENT")

_library.define("strided(Tensor flat, SymInt[] size, SymInt[] stride, SymInt offset) -> Tensor")
_library.define(
    "read(Tensor numbers) -> ()"
)  # Gives Python a vector of float64, int64 or bool, once the graph has run.
# `index_put` in the memory of `tensor`, which nothing may read afterwards. Only lowering makes it.
_library.define("patch(Tensor tensor, Tensor[] places, Tensor values, bool adds) -> Tensor")
_library.define("check(Tensor faults, str error, str message) -> ()")
# A loop's pass joins its term to `total`, an input. A declared write would be put off to the end of the graph, and all
# terms be held until then. So the schema hides it, and the empty result is there to keep the call.
_library.define("fold(Tensor total, Tensor term, str how) -> Tensor", tags=(torch.Tag.flexible_layout,))
# An operator on each rank's own tensors, which are stacked along a first dimension. Lowering replaces it.
_library.define("per_rank(Tensor[] operands, str call) -> Tensor[]")
# These call the `Supplier` whose number is in the ticket. `hand_over` must be done with the tensor when it returns.
_library.define("supply(Tensor ticket, int index, SymInt[] shape, ScalarType dtype, Device device) -> Tensor")
_library.define("hand_over(Tensor ticket, Tensor tensor) -> Tensor")
# Runs the operator that `call` describes, such as attention with dropout, with the generators as at that draw.
_library.define("drawing(Tensor ticket, int index, Tensor[] operands, str call) -> Tensor[]")
NEVER_KEPT = -1  # As an index: backward asks for that tensor again, whatever the budget.


class Supplier:
    """Python that a running graph calls, for tensors that are made only when they are needed."""

    _numbers = itertools.count()
    by_number: ClassVar["weakref.WeakValueDictionary[int, Supplier]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.by_number[number := next(self._numbers)] = self
        with torch.inference_mode(False):
            self.ticket = torch.tensor([number], device="cpu")

    def supply(self, index: int) -> torch.Tensor:
        """A fresh, contiguous tensor. It may be asked for again."""
        raise NotImplementedError

    def drawing(self, index: int) -> AbstractContextManager[None]:
        """For a block that makes that draw itself. It may be entered again."""
        raise NotImplementedError

    def receive(self, tensor: torch.Tensor) -> None:
        raise NotImplementedError


def _supply(ticket: torch.Tensor, index: int, *_: object) -> torch.Tensor:
    return Supplier.by_number[int(ticket)].supply(index)


def _hand_over(ticket: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    Supplier.by_number[int(ticket)].receive(tensor)
    return torch.empty_like(ticket)


def _fake_supply(_: object, index: int, shape: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _strided(flat: torch.Tensor, size: list[int], stride: list[int], offset: int) -> torch.Tensor:
    """`as_strided` on a vector's values, wherever they lie in memory."""
    return flat.clone().as_strided(size, stride, offset).clone(memory_format=torch.contiguous_format)


def _check(faults: torch.Tensor, error: str, message: str) -> None:
    """Fail the step if `faults`, a count, is not zero. The lowering merges all checks into one."""
    if faults.item():
        raise ERRORS[error](message)


def fold_into(total: torch.Tensor, term: torch.Tensor, how: str) -> torch.Tensor:
    if how == "same":
        total.copy_(term)
    else:
        getattr(torch, {"sum": "add", "max": "maximum", "min": "minimum"}[how])(total, term, out=total)
    return total.new_empty(0)


ERRORS: dict[str, type[Exception]] = {
    error.__name__: error for error in (IndexError, RuntimeError, ValueError, torch.linalg.LinAlgError)
}

_library.impl("strided", _strided, "CompositeExplicitAutograd")
_library.impl("check", _check, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::strided", lambda flat, size, *_: flat.new_empty(size), lib=_library)
_library.impl("fold", fold_into, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::fold", lambda total, *_: total.new_empty(0), lib=_library)
torch.library.register_fake("shardwise::read", lambda _: None, lib=_library)
torch.library.register_fake("shardwise::check", lambda *_: None, lib=_library)
_library.impl("supply", _supply, "CompositeExplicitAutograd")
_library.impl("hand_over", _hand_over, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::supply", _fake_supply, lib=_library)
torch.library.register_fake("shardwise::hand_over", lambda ticket, _: torch.empty_like(ticket), lib=_library)

per_rank = torch.ops.shardwise.per_rank.default
supply = torch.ops.shardwise.supply.default
drawing = torch.ops.shardwise.drawing.default
hand_over = torch.ops.shardwise.hand_over.default
strided = torch.ops.shardwise.strided.default
patch = torch.ops.shardwise.patch.default
fold = torch.ops.shardwise.fold.default
check = torch.ops.shardwise.check.default
read = torch.ops.shardwise.read.default

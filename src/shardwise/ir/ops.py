"""Operators of our own that a graph may hold, beside ATen's. Those that stand for fused kernels are in `kernels/`."""

import itertools
import weakref
from contextlib import AbstractContextManager
from typing import ClassVar

import torch

_library = torch.library.Library("shardwise", "FRAGMENT")

# `as_strided` on a vector's elements, wherever the vector itself lies in memory.
_library.define("strided(Tensor flat, SymInt[] size, SymInt[] stride, SymInt offset) -> Tensor")

# Marks a vector of float64, int64 or bool that Python reads once the graph has run.
_library.define("read(Tensor numbers) -> ()")

# `index_put` in the memory of `tensor`, which nothing may read afterwards. Only lowering makes it.
_library.define("patch(Tensor tensor, Tensor[] places, Tensor values, bool adds) -> Tensor")

# Fails the step with the error of this name in `ERRORS`, if the count `faults` is not zero.
_library.define("check(Tensor faults, str error, str message) -> ()")

# Accumulates one iteration's `term` into `total`, an input of the loop's body. A declared write would be put off to the
# end of the graph, and all terms be held until then. So the schema hides it, and the empty result keeps the call alive.
_library.define("fold(Tensor total, Tensor term, str how) -> Tensor", tags=(torch.Tag.flexible_layout,))

# Runs an operator on each rank's own tensors, which are stacked along a first dimension. Lowering replaces it.
_library.define("per_rank(Tensor[] operands, str call) -> Tensor[]")

# The next three call the `Supplier` whose number is in `ticket`. This one asks it for a tensor.
_library.define("supply(Tensor ticket, int index, SymInt[] shape, ScalarType dtype, Device device) -> Tensor")

# Gives the supplier a tensor. The supplier must be done with it when the call returns.
_library.define("hand_over(Tensor ticket, Tensor tensor) -> Tensor")

# Runs the operator that `call` describes, such as attention with dropout, with the generators as at draw `index`.
_library.define("drawing(Tensor ticket, int index, Tensor[] operands, str call) -> Tensor[]")

NEVER_KEPT = -1  # As the index of `supply`: backward asks for that tensor again, whatever the memory budget.


class Supplier:
    """Python code that a running graph calls, for tensors that are made only when they are needed.

    A graph cannot hold a Python object. So it takes the supplier's `ticket` as an input: a tensor with its number.
    """

    _numbers = itertools.count()
    by_number: ClassVar["weakref.WeakValueDictionary[int, Supplier]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        number = next(self._numbers)
        self.by_number[number] = self
        with torch.inference_mode(False):
            self.ticket = torch.tensor([number], device="cpu")

    def supply(self, index: int) -> torch.Tensor:
        """Return a new, contiguous tensor. The graph may ask for the same index again."""
        raise NotImplementedError

    def drawing(self, index: int) -> AbstractContextManager[None]:
        """Set the random generators for a block that makes draw `index` itself. The graph may enter it again."""
        raise NotImplementedError

    def receive(self, tensor: torch.Tensor) -> None:
        """Take a tensor from the graph, whose memory may be reused as soon as this returns."""
        raise NotImplementedError


def _supply(ticket: torch.Tensor, index: int, *_: object) -> torch.Tensor:
    return Supplier.by_number[int(ticket)].supply(index)


def _hand_over(ticket: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    Supplier.by_number[int(ticket)].receive(tensor)
    return torch.empty_like(ticket)


def _fake_supply(_: object, index: int, shape: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _strided(flat: torch.Tensor, size: list[int], stride: list[int], offset: int) -> torch.Tensor:
    return flat.clone().as_strided(size, stride, offset).clone(memory_format=torch.contiguous_format)


def _check(faults: torch.Tensor, error: str, message: str) -> None:
    """Raise if the count `faults` is not zero. This runs only outside a program, since lowering merges all checks."""
    if faults.item():
        raise ERRORS[error](message)


def fold_into(total: torch.Tensor, term: torch.Tensor, how: str) -> torch.Tensor:
    """Combine `term` with `total` in place. `how` is "sum", "max", "min", or "same" to overwrite it."""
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

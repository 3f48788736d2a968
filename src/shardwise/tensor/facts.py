"""What this process knows about each live tensor, beyond what the tensor itself holds.

Most of these tensors are the user's plain tensors. The facts are kept in a table, and not in attributes, so that they
are never copied or pickled with a tensor. They follow its identity: they stay when its contents are replaced in place,
and go when it is freed. Each group of fields is maintained by the module that its comment names.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdRef

from shardwise.ir.layout.layout import Shape


class Region(NamedTuple):
    """The box of a larger tensor that a plain tensor holds on this rank. See `regions.py`."""

    shape: Shape  # Of the whole tensor.
    offset: Shape
    size: Shape
    row_holders: tuple[int, ...] = ()  # If the columns are split: the ranks that hold some of each row.

    def leading(self, dims: int) -> "Region":
        """The region of a tensor that has only the first `dims` dimensions, such as one number for each row."""
        return Region(self.shape[:dims], self.offset[:dims], self.size[:dims])

    def cut(self, whole: Tensor) -> Tensor:
        """Return this region of the whole tensor: a view, or a copy if the tensor is sparse."""
        for dim, (start, size) in enumerate(zip(self.offset, self.size, strict=True)):
            whole = whole.narrow_copy(dim, start, size) if whole.is_sparse else whole.narrow(dim, start, size)
        return whole


@dataclass(slots=True, eq=False)
class TensorFacts:
    """Everything that is known about one tensor. The defaults say that nothing is."""

    # place.py: a plain tensor is known to be equal on all ranks for as long as it has this shape and this version.
    agreed_shape: Shape | None = None
    agreed_version: int | None = None  # With None, writes do not end the agreement.

    # replicas.py: for the parameters and buffers of compiled programs. Other tensors have no `synced_version`.
    synced_version: int | None = None  # Its version counter when the ranks last held the same values.
    serial: int | None = None  # A parameter's number, which is the same on all ranks.

    # applied_gradients.py: for a gradient that an optimizer has applied, or that a checkpoint has restored.
    is_tracked_gradient: bool = False
    applied_stamp: tuple[int, int] | None = None  # Its `stamp_of` when applied. None if the loop may add to it.

    # regions.py: for one rank's part of an embedding table, or of its optimizer state.
    region: Region | None = None

    # runtime/arguments/forms.py: no later plan may split it, since autograd graphs and eager optimizers refer to it.
    is_kept_whole: bool = False


# By the id of the tensor. Steps look here for each parameter, and a `WeakIdKeyDictionary` is much slower to search.
_table: dict[int, tuple[WeakIdRef, TensorFacts]] = {}


def find_facts(tensor: Tensor) -> TensorFacts | None:
    """Return the tensor's record, or None if it has none. Use this to read facts."""
    entry = _table.get(id(tensor))
    return None if entry is None else entry[1]


def ensure_facts(tensor: Tensor) -> TensorFacts:
    """Return the tensor's record, which is created if need be. Use this only to write facts.

    A record holds a weak reference to its tensor, and `torch.utils.swap_tensors` refuses a tensor that has one.
    """
    key = id(tensor)
    entry = _table.get(key)
    if entry is None:
        # Python calls this before the id can be reused. It passes the dead reference, which `pop` takes as its default.
        forget = partial(_table.pop, key)
        entry = _table.setdefault(key, (WeakIdRef(tensor, forget), TensorFacts()))
    return entry[1]


def all_facts() -> list[tuple[Tensor, TensorFacts]]:
    """Return every live tensor that has a record, with that record."""
    entries = _table.copy().values()  # A tensor may be freed during the loop.
    return [(tensor, facts) for reference, facts in entries if (tensor := reference()) is not None]

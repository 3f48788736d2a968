"""Runs ordinary initialisation code on tensors of which each rank keeps only a share: its shard, or all of a small one.

Every rank runs the same code with the same random numbers. A tensor is whole while that code works on it, and is cut
down to the rank's share when the code moves on to another. So the values are those of one device, on any mesh.

The code sees `OnDemand` tensors. Each has a `Draft`, which holds either its whole values or its share. A `WorkingSet`
decides when a draft is cut down.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.subclass import has_views, new_wrapper, no_torch_function
from shardwise._torch.tracing import mark_like, schema_of
from shardwise.comm import ops
from shardwise.comm.job import Job
from shardwise.source import user_line
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.sharded import replace_contents
from shardwise.tensor.shards import dense_strides
from shardwise.tensor.unplanned import SMALL, share_of, unplanned_placement
from shardwise.trees import leaves, map_leaves

_UNSET_BYTE = 0xA5  # In every byte of an integer that nothing has written. Floats are NaN.
_PIECES = 8  # A tensor is broadcast in this many pieces, so that it is never held twice.


class WorkingSet:
    """Tracks the large drafts that are whole at the moment, and cuts them down when another is needed.

    Without `may_split`, a rank's share of each tensor is all of it.
    """

    def __init__(self, job: Job, device: torch.device, may_split: bool = True, follows_rank_0: bool = False) -> None:
        self.job = job
        self.device = device  # For the values of meta tensors.
        self.may_split = may_split
        # Whether rank 0's values are sent to the others. Code with a generator of its own draws others on each rank.
        self.follows_rank_0 = follows_rank_0
        self.used: set[int] = set()  # The serials of the drafts that were read or written since this was cleared.
        self.serials = itertools.count()
        self._whole_drafts: list[Draft] = []

    def share_of(self, whole: Tensor, serial: int) -> Tensor:
        """Return what this rank keeps of a tensor. `serial` is the number of its draft, which the ranks compare."""
        if not self.may_split:
            return whole
        if self.follows_rank_0 and unplanned_placement(tuple(whole.shape), self.job.size):
            name = f"the initialising of tensor {serial}, which every rank must do in the same order"
            spec = ops.collective_spec("broadcast", (self.job.everyone,), source=user_line(), name=name)
            for piece in whole.detach().chunk(_PIECES):
                piece.copy_(ops.exchange([piece], spec)[0])
        return share_of(whole, self.job)

    def add(self, draft: "Draft", needed: list["Draft"]) -> None:
        """Make room for a draft that is about to become whole, by cutting down the others.

        Those in `needed`, which the present operator uses, stay whole. So do those of which the code holds a view.
        """
        if draft.shape.numel() >= SMALL:
            for other in self._whole_drafts:
                if other not in needed and other.whole is not None and not has_views(other.whole):
                    other.cut_to_share()
            self._whole_drafts = [*(other for other in self._whole_drafts if other.whole is not None), draft]


class Draft:
    """The values of one tensor that is being initialised: whole while it is in use, and otherwise this rank's share.

    With an `original`, the tensor has values already. Code can read them, but what it writes is thrown away.
    """

    def __init__(self, like: Tensor, working_set: WorkingSet, original: Tensor | None = None) -> None:
        self.shape, self.dtype = like.shape, like.dtype
        self.working_set = working_set
        self.strides = None if original is None else dense_strides(original)  # Constructors fill contiguous tensors.
        self.device = working_set.device if like.is_meta else like.device
        self.serial = next(working_set.serials)
        self.whole: Tensor | None = None
        self.is_set = False  # Whether every element had been written when it was last cut down.
        self._share = original
        self._is_scratch = original is not None  # Whether writes are thrown away.

    def make_whole(self, needed: list["Draft"]) -> Tensor:
        """Return the whole values, gathering or allocating them if need be. The `needed` drafts stay whole too."""
        self.working_set.used.add(self.serial)
        if self.whole is None:
            self.working_set.add(self, needed)
            if self._share is None:
                self.whole = _unset_tensor(self.shape, self.dtype, self.device)
            elif is_split(self._share):
                self.whole = whole(self._share)
            elif self._is_scratch:
                self.whole = self._share.detach().clone()
            else:
                self.whole = self._share
            if not self._is_scratch:
                self._share = None
        return self.whole

    def assign(self, values: Tensor) -> None:
        """Take `values` as the whole tensor, as an assignment to `.data` does."""
        self.shape, self.dtype, self.device = values.shape, values.dtype, values.device
        self.strides = values.stride()
        self.working_set.used.add(self.serial)
        if self.whole is None:
            self.working_set.add(self, [])
        self.whole = values

    def cut_to_share(self) -> Tensor | None:
        """Drop the whole values and return this rank's share, or None if nothing has touched the tensor."""
        if self.whole is not None and not self._is_scratch:
            self.is_set = _is_fully_written(self.whole)
            self._share = self.working_set.share_of(self.whole, self.serial)
        self.whole = None
        return self._share


class OnDemand(Tensor):
    """A tensor that makes its draft whole for any operator that uses it. Results and views are plain tensors."""

    draft: Draft

    @staticmethod
    def __new__(cls: Any, draft: Draft) -> "OnDemand":
        like = torch.empty(0, dtype=draft.dtype, device=draft.device)
        tensor: OnDemand = new_wrapper(cls, tuple(draft.shape), like, draft.strides)
        tensor.draft = draft
        return tensor

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        needed = [leaf.draft for leaf in leaves((args, kwargs)) if isinstance(leaf, OnDemand)]
        plain_args, plain_kwargs = map_leaves((args, kwargs), OnDemand, lambda tensor: tensor.draft.make_whole(needed))
        result = op(*plain_args, **plain_kwargs)
        target = kwargs.get("out", args[0]) if schema_of(op).is_mutating else None
        return target if isinstance(target, OnDemand) and result is target.draft.whole else result

    @property
    def data(self) -> Tensor:
        return self.draft.make_whole([]).detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # `module.to` assigns even if it has nothing to change.
            self.draft.assign(value.detach())
            replace_contents(self, type(self)(self.draft))

    def tolist(self) -> Any:
        return self.data.tolist()


def on_demand_like(like: Tensor, draft: Draft) -> OnDemand:
    """Make an `OnDemand` tensor that can take the place of `like` in a module."""
    tensor = OnDemand(draft)
    tensor.requires_grad_(like.requires_grad)
    mark_like(tensor, like)
    if like.is_meta:  # Initialisers read marks such as `_no_reinit`. But no meta tensor is initialised already.
        vars(tensor).update({key: x for key, x in vars(like).items() if key not in ("draft", "_is_hf_initialized")})
    return tensor


def _unset_tensor(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a tensor filled with a mark, so that `_is_fully_written` can find elements that nothing wrote."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.full(shape, torch.nan, dtype=dtype, device=device)
    raw = torch.full([shape.numel() * dtype.itemsize], _UNSET_BYTE, dtype=torch.uint8, device=device)
    return raw.view(dtype).view(shape).detach()


def _is_fully_written(values: Tensor) -> bool:
    if values.is_floating_point() or values.is_complex():
        return not values.isnan().any()
    marked = values.reshape(-1, 1).view(torch.uint8).eq(_UNSET_BYTE).all(1)
    if values.dtype in (torch.uint8, torch.int8):  # The mark is a common value here, so it counts only if all have it.
        return not (marked.any() and marked.all())
    return not marked.any()

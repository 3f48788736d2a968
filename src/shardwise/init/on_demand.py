"""Running ordinary initialisation code on tensors of which each rank keeps only a share.

Every rank runs the same code with the same random numbers. A tensor is whole while that code works on it, and is cut
down to the rank's share when the code moves on. So the values are one device's, on any mesh.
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
_PIECES = 8  # A tensor is broadcast in this many, so that it is never held twice.


class Workbench:
    """The tensors that are whole at the moment."""

    def __init__(self, job: Job, device: torch.device, may_split: bool = True, follows_rank_0: bool = False) -> None:
        self.job, self.device, self.may_split = job, device, may_split
        # Whether rank 0's values are sent to the others. Code that has a generator of its own gives each rank others.
        self.follows_rank_0 = follows_rank_0
        self.used: set[int] = set()  # The serials of the drafts that were read or written since this was cleared.
        self.serials = itertools.count()
        self._open: list[Draft] = []

    def share_of(self, whole: Tensor, serial: int) -> Tensor:
        """What this rank keeps of a tensor. `serial` is that of its draft."""
        if not self.may_split:
            return whole
        if self.follows_rank_0 and unplanned_placement(tuple(whole.shape), self.job.size):
            name = f"the initialising of tensor {serial}, which every rank must do in the same order"
            spec = ops.transfer_spec("broadcast", (self.job.everyone,), source=user_line(), name=name)
            for piece in whole.detach().chunk(_PIECES):
                piece.copy_(ops.exchange([piece], spec)[0])
        return share_of(whole, self.job)

    def add(self, draft: "Draft", needed: list["Draft"]) -> None:
        if draft.shape.numel() >= SMALL:
            for other in self._open:
                if other not in needed and other.whole is not None and not has_views(other.whole):
                    other.put_away()
            self._open = [*(other for other in self._open if other.whole is not None), draft]


class Draft:
    """The values of one tensor that is being initialised. With an `original`, writes to it are thrown away."""

    def __init__(self, like: Tensor, bench: Workbench, original: Tensor | None = None) -> None:
        self.shape, self.dtype, self.bench = like.shape, like.dtype, bench
        self.strides = None if original is None else dense_strides(original)  # Constructors fill contiguous tensors.
        self.device = bench.device if like.is_meta else like.device
        self.serial = next(bench.serials)
        self.whole: Tensor | None = None
        self.is_set = False  # Whether every element had been written when it was last put away.
        self._share, self._is_scratch = original, original is not None

    def opened(self, needed: list["Draft"]) -> Tensor:
        self.bench.used.add(self.serial)
        if self.whole is None:
            self.bench.add(self, needed)
            if self._share is None:
                self.whole = _unset(self.shape, self.dtype, self.device)
            elif is_split(self._share):
                self.whole = whole(self._share)
            else:
                self.whole = self._share.detach().clone() if self._is_scratch else self._share
            self._share = self._share if self._is_scratch else None
        return self.whole

    def assign(self, values: Tensor) -> None:
        self.shape, self.dtype, self.device = values.shape, values.dtype, values.device
        self.strides = values.stride()
        self.bench.used.add(self.serial)
        if self.whole is None:
            self.bench.add(self, [])
        self.whole = values

    def put_away(self) -> Tensor | None:
        """This rank's share, or None if nothing has touched the tensor."""
        if self.whole is not None and not self._is_scratch:
            self.is_set = _is_set(self.whole)
            self._share = self.bench.share_of(self.whole, self.serial)
        self.whole = None
        return self._share


class OnDemand(Tensor):
    """Behaves as the whole tensor in any operator. Results and views are plain tensors."""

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
        plain_args, plain_kwargs = map_leaves((args, kwargs), OnDemand, lambda tensor: tensor.draft.opened(needed))
        result = op(*plain_args, **plain_kwargs)
        target = kwargs.get("out", args[0]) if schema_of(op).is_mutating else None
        return target if isinstance(target, OnDemand) and result is target.draft.whole else result

    @property
    def data(self) -> Tensor:
        return self.draft.opened([]).detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:  # `module.to` assigns even if it has nothing to change.
            self.draft.assign(value.detach())
            replace_contents(self, type(self)(self.draft))

    def tolist(self) -> Any:
        return self.data.tolist()


def stand_in(like: Tensor, draft: Draft) -> OnDemand:
    tensor = OnDemand(draft)
    tensor.requires_grad_(like.requires_grad)
    mark_like(tensor, like)
    if like.is_meta:  # Initialisers read marks such as `_no_reinit`. But no meta tensor is initialised already.
        vars(tensor).update({key: x for key, x in vars(like).items() if key not in ("draft", "_is_hf_initialized")})
    return tensor


def _unset(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.full(shape, torch.nan, dtype=dtype, device=device)
    raw = torch.full([shape.numel() * dtype.itemsize], _UNSET_BYTE, dtype=torch.uint8, device=device)
    return raw.view(dtype).view(shape).detach()


def _is_set(values: Tensor) -> bool:
    if values.is_floating_point() or values.is_complex():
        return not values.isnan().any()
    marked = values.reshape(-1, 1).view(torch.uint8).eq(_UNSET_BYTE).all(1)
    is_byte = values.dtype in (torch.uint8, torch.int8)  # Then the mark is no rare value.
    return not (marked.any() and (marked.all() or not is_byte))

"""Plain tensors that are one rank's box of a larger one, as an embedding table's weight is.

They stay plain so that torch's optimizers and sparse kernels take them. What they are part of is noted beside them.
"""

from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch.subclass import new_wrapper
from shardwise.errors import Error
from shardwise.ir.layout.layout import Shape
from shardwise.tensor.base import DistributedTensorBase

aten = torch.ops.aten


class Region(NamedTuple):
    shape: Shape  # Of the whole.
    offset: Shape
    size: Shape
    row_holders: tuple[int, ...] = ()  # If the columns are split: the ranks that hold some of each row.

    def leading(self, dims: int) -> "Region":
        """The region of a tensor that has only the first `dims` dimensions, such as one number for each row."""
        return Region(self.shape[:dims], self.offset[:dims], self.size[:dims])

    def cut(self, whole: Tensor) -> Tensor:
        """A view of this region, or of a sparse tensor a copy."""
        for dim, (start, size) in enumerate(zip(self.offset, self.size, strict=True)):
            whole = whole.narrow_copy(dim, start, size) if whole.is_sparse else whole.narrow(dim, start, size)
        return whole


_regions = WeakIdKeyDictionary()
_outlining: "WeakSet[torch.optim.Optimizer]" = WeakSet()


def mark_region(tensor: Tensor, region: Region) -> Tensor:
    _regions[tensor] = region
    return tensor


def region_of(tensor: object) -> Region | None:
    if not isinstance(tensor, Tensor):
        return None
    if tensor.is_sparse and tensor not in _regions:
        return next((region for owner, region in _regions.items() if owner.is_leaf and owner.grad is tensor), None)
    region: Region | None = _regions.get(tensor)
    return region


def mark_state(optimizer: torch.optim.Optimizer) -> None:
    """State with the leading dimensions of a parameter's box is a box too. State that came whole is cut to size.

    From then on the optimizer's `state_dict` gives each box as an `Outline`, so that it is not saved as the whole.
    """
    for group in optimizer.param_groups if _regions else ():
        for parameter in group["params"]:
            if (region := _regions.get(parameter)) is None:
                continue
            if optimizer not in _outlining:
                _outlining.add(optimizer)
                optimizer.register_state_dict_pre_hook(mark_state)
                optimizer.register_state_dict_post_hook(_outline_state)
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim:
                    part = region.leading(value.ndim)
                    if isinstance(value, Outline):
                        if value.region != part:
                            raise Error(
                                f"the optimizer's {key!r} was loaded from another rank or placement. Load the result "
                                "of sw.gather instead, or use sw.save and sw.load."
                            )
                        state[key] = held_part(value)
                    elif value.shape == part.size:
                        mark_region(value, part)
                    elif value.shape == part.shape:
                        state[key] = mark_region(part.cut(value).clone(), part)


def _outline_state(_: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    # The inner dicts are the optimizer's own, so they are replaced and not changed.
    for index, state in state_dict["state"].items():
        state_dict["state"][index] = {key: outlined(value) for key, value in state.items()}


class Outline(DistributedTensorBase):
    """Has the whole tensor's shape, and holds one rank's box of it in `local`. It is only for saving and gathering."""

    local: Tensor
    region: Region

    @staticmethod
    def __new__(cls: Any, local: Tensor, region: Region) -> "Outline":
        tensor: Outline = new_wrapper(cls, region.shape, local)
        tensor.local, tensor.region = local, region
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op not in (aten.detach.default, aten.clone.default, aten._to_copy.default):
            raise cls.refusal("this")
        return Outline(op(args[0].local.detach(), *args[1:], **kwargs or {}), args[0].region)

    @staticmethod
    def refusal(what: str) -> Error:
        return Error(
            f"{what} needs the whole of an embedding table that is split over ranks. On every rank, call sw.gather for "
            "whole tensors, or sw.save for a checkpoint."
        )

    def boxes(self) -> list[tuple[Shape, Tensor]]:
        return [(self.region.offset, self.local.detach())] if self.local.numel() else []

    def __repr__(self) -> str:  # type: ignore[override]
        shape, offset, size, _ = map(list, self.region)
        return f"Outline(shape={shape}, dtype={self.dtype}, of which this rank holds {size} at {offset})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def outlined(value: Any) -> Any:
    """A rank's box as the whole that it belongs to. Anything else stays as it is."""
    region = region_of(value)
    return value if region is None else Outline(value, region)


def held_part(value: object) -> Any:
    """The reverse of `outlined`."""
    return mark_region(value.local, value.region) if isinstance(value, Outline) else value

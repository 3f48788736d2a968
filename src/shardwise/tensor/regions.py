"""Plain tensors that are one rank's box of a larger tensor, as the weight of a sharded embedding table is.

They stay plain so that torch's optimizers and sparse kernels take them. Which box of which whole each one holds, its
`LoopRegion`, is recorded in `facts.py`. For saving and gathering, such a tensor is wrapped in an `SignatureOutline`,
which has the shape of the whole.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from shardwise._torch.subclass import new_wrapper
from shardwise.errors import Error
from shardwise.ir.layout.layout import Shape
from shardwise.tensor.base import DistributedTensorBase
from shardwise.tensor.facts import Region as Region
from shardwise.tensor.facts import all_facts, ensure_facts, find_facts

aten = torch.ops.aten


_any_region_marked = False  # Lets programs without embedding tables skip the searches below.
_hooked_optimizers: "WeakSet[torch.optim.Optimizer]" = WeakSet()


def mark_region(tensor: Tensor, region: Region) -> Tensor:
    """Record that the tensor holds this region of a larger one, and return the tensor."""
    global _any_region_marked
    _any_region_marked = True
    ensure_facts(tensor).region = region
    return tensor


def region_of(tensor: object) -> Region | None:
    """Return the region that a tensor holds, if any. A sparse gradient has that of its parameter."""
    if not _any_region_marked or not isinstance(tensor, Tensor):
        return None
    region = _marked_region(tensor)
    if region is None and tensor.is_sparse:
        for owner, facts in all_facts():
            if facts.region is not None and owner.is_leaf and owner.grad is tensor:
                return facts.region
    return region


def _marked_region(tensor: Tensor) -> Region | None:
    facts = find_facts(tensor)
    return None if facts is None else facts.region


def mark_optimizer_regions(optimizer: torch.optim.Optimizer) -> None:
    """Mark the regions of the optimizer's state, for each parameter that holds a region.

    From then on the optimizer's `state_dict` gives each such tensor as an `SignatureOutline`, so that it is not saved
    as if it were the whole.
    """
    if not _any_region_marked:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            region = _marked_region(parameter)
            if region is None:
                continue
            if optimizer not in _hooked_optimizers:
                _hooked_optimizers.add(optimizer)
                optimizer.register_state_dict_pre_hook(mark_optimizer_regions)
                optimizer.register_state_dict_post_hook(_outline_state)
            _mark_parameter_state(optimizer.state.get(parameter, {}), region)


def _mark_parameter_state(state: dict[str, Any], region: Region) -> None:
    """Mark the state that has the leading dimensions of the parameter's box. Cut state that was loaded whole."""
    for key, value in state.items():
        if not isinstance(value, Tensor) or not value.ndim:
            continue
        part = region.leading(value.ndim)
        if isinstance(value, RegionTensor):
            if value.region != part:
                raise Error(
                    f"the optimizer's {key!r} was loaded from another rank or placement. Load the result "
                    "of sw.gather instead, or use sw.save and sw.load."
                )
            state[key] = unwrap_region(value)
        elif value.shape == part.size:
            mark_region(value, part)
        elif value.shape == part.shape:
            state[key] = mark_region(part.cut(value).clone(), part)


def _outline_state(_: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Wrap each tensor of an optimizer's `state_dict` that holds a region in an `SignatureOutline`."""
    # The inner dicts are the optimizer's own, so they are replaced and not changed.
    for index, state in state_dict["state"].items():
        state_dict["state"][index] = {key: wrap_region(value) for key, value in state.items()}


class RegionTensor(DistributedTensorBase):
    """Has the shape of the whole tensor, and holds this rank's box in `local`. It is only for saving and gathering."""

    local: Tensor
    region: Region

    @staticmethod
    def __new__(cls: Any, local: Tensor, region: Region) -> "RegionTensor":
        tensor: RegionTensor = new_wrapper(cls, region.shape, local)
        tensor.local, tensor.region = local, region
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op not in (aten.detach.default, aten.clone.default, aten._to_copy.default):
            raise cls.refusal("this")
        return RegionTensor(op(args[0].local.detach(), *args[1:], **kwargs or {}), args[0].region)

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
        return f"{type(self).__name__}(shape={shape}, dtype={self.dtype}, of which this rank holds {size} at {offset})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def wrap_region(value: Any) -> Any:
    """Wrap a tensor that holds a region in an `SignatureOutline`. Return anything else as it is."""
    region = region_of(value)
    return value if region is None else RegionTensor(value, region)


def unwrap_region(value: object) -> Any:
    """Unwrap an `SignatureOutline` to the plain tensor that this rank holds. Return anything else as it is."""
    return mark_region(value.local, value.region) if isinstance(value, RegionTensor) else value

"""The tensor that a parameter, gradient or piece of optimizer state becomes when it is split."""

from typing import Any

from torch import Tensor

from shardwise._torch.subclass import become, new_wrapper, no_torch_function
from shardwise._torch.tracing import mark_like
from shardwise.errors import Error
from shardwise.layout.layout import Shape
from shardwise.layout.text import format_layout
from shardwise.state.shards import Placement


class ShardedTensor(Tensor):
    """Has the whole tensor's shape, and holds one rank's part of it in `local`.

    What works on it in eager code is in `eager_ops`. All else raises.
    """

    local: Tensor
    placement: Placement
    rank: int
    is_provisional: bool = False  # Split only to save memory until a plan says how. It does not bind the planner.
    changes = 0  # How often any live tensor's memory was replaced. Whoever caches `local` watches this.

    @staticmethod
    def __new__(cls: Any, local: Tensor, shape: Shape, placement: Placement, rank: int) -> "ShardedTensor":
        tensor: ShardedTensor = new_wrapper(cls, shape, local)
        tensor.local, tensor.placement, tensor.rank = local, placement, rank
        return tensor

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from shardwise.state.eager_ops import run  # It gathers, and so imports this module.

        return run(op, args, kwargs or {})

    def _with_local(self, local: Tensor) -> "ShardedTensor":
        result = ShardedTensor(local, tuple(self.shape), self.placement, self.rank)
        result.is_provisional = self.is_provisional
        return result

    def _refusal(self, what: str) -> Error:
        return Error(
            f"{what} the whole of a tensor that is split over ranks: {self!r}. Do this inside a function that "
            "sw.compile has compiled, or, on every rank, call sw.gather for whole tensors or enter "
            "`with sw.gathered(model):`."
        )

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        replace_contents(self, value.detach())

    def __repr__(self) -> str:  # type: ignore[override]
        mesh, layout = self.placement
        text = format_layout(layout, tuple(self.shape), mesh)
        return f"ShardedTensor(shape={list(self.shape)}, dtype={self.dtype}, layout={text!r}, mesh={mesh})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        copy = self._with_local(self.local.clone())
        copy.requires_grad_(self.requires_grad)
        mark_like(copy, self)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self._refusal("Saving or pickling needs")

    def tolist(self) -> Any:
        raise self._refusal("tolist() needs")

    def numpy(self, *, force: bool = False) -> Any:
        raise self._refusal("numpy() needs")

    def untyped_storage(self) -> Any:
        raise self._refusal("Code that reads memory directly, as safetensors and save_pretrained do, needs")

    storage = data_ptr = untyped_storage

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise self._refusal("DLPack needs")


def placement_of(tensor: Any) -> Placement | None:
    return tensor.placement if type(tensor) is ShardedTensor else None


def planned_placement(tensor: Any) -> Placement | None:
    """The placement that later plans must keep."""
    return tensor.placement if type(tensor) is ShardedTensor and not tensor.is_provisional else None


def replace_contents(tensor: Tensor, contents: Tensor) -> None:
    """Make a live tensor hold `contents`, sharded or plain, so that modules and optimizers that refer to it see it."""
    for name in ("local", "placement", "rank", "is_provisional") if isinstance(tensor, ShardedTensor) else ():
        vars(tensor).pop(name, None)
    if tensor.grad is not None and (tensor.grad.dtype, tensor.grad.device) != (contents.dtype, contents.device):
        tensor.grad.data = tensor.grad.to(contents.device, contents.dtype)
    become(tensor, contents)
    ShardedTensor.changes += 1

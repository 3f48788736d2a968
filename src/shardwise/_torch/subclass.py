"""Tensors that have a shape but no memory, and changing what a live tensor object is."""

from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=torch.Tensor)

no_torch_function: Any = torch._C._disabled_torch_function_impl


def new_wrapper(kind: type[T], shape: tuple[int, ...], like: torch.Tensor) -> T:
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `tensor` the class and contents of `other`, keeping its identity, attributes, gradient and hooks.

    `torch.utils.swap_tensors` refuses a parameter that any earlier eager result still refers to.
    """
    is_parameter, grad = isinstance(tensor, torch.nn.Parameter), tensor.grad
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    other.requires_grad_(tensor.requires_grad)
    kind = torch.nn.Parameter if is_parameter and type(other) is torch.Tensor else type(other)
    tensor.__class__, other.__class__ = kind, tensor.__class__
    vars(tensor).update(vars(other))
    vars(other).clear()
    if is_parameter and kind is not torch.nn.Parameter:
        tensor._is_param = True
    torch._C._swap_tensor_impl(tensor, other)
    tensor.grad = grad
    if before is not None:
        tensor._backward_hooks = before
    if after is not None:
        tensor._post_accumulate_grad_hooks = after


def local_part(dtensor: Any) -> torch.Tensor:
    """A DTensor's own piece, without the view that `to_local` takes of it."""
    return dtensor._local_tensor


def has_views(tensor: torch.Tensor) -> bool:
    """Whether any other live tensor shares this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # The tensor is one user, and `storage` another.

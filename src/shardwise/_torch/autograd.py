"""Private names of the autograd engine."""

import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import Node

OWN_HOOK: Any = "shardwise"  # Its key among a tensor's hooks.


version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def stamp_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Changes when the tensor is written to in place, and when `become` gives it other contents."""
    return tensor._cdata, 0 if tensor.is_inference() else tensor._version


def take_saved_tensors(ctx: Any) -> list[torch.Tensor]:
    """In backward. Unless the graph is retained, the list then holds the only references to them."""
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return saved


def run_after(node: Any, other: Any) -> None:
    """When both are ready, autograd runs `other` first."""
    node._set_sequence_nr(max(min(node._sequence_nr(), other._sequence_nr() - 1), 0))


def backward_pass() -> int | None:
    """The number of the backward pass that this thread is in."""
    number: int = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_backward_pass(callback: Callable[[], None]) -> None:
    """The pass holds the callback, and drops it uncalled if it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_transformed() -> bool:
    """Whether this runs under forward-mode differentiation, or a transform of `torch.func`."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def no_gradient_yet(like: torch.Tensor) -> torch.Tensor:
    """Zeros that take no memory and no time, and that stay recognisable until something is added to them."""
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def is_no_gradient(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def own_hook(tensor: torch.Tensor) -> Any:
    return (tensor._backward_hooks or {}).get(OWN_HOOK)


def has_users_hooks(tensor: torch.Tensor) -> bool:
    return bool((tensor._backward_hooks or {}).keys() - {OWN_HOOK} or tensor._post_accumulate_grad_hooks)


def set_own_hook(tensor: torch.Tensor, hook: Callable[[Any], Any]) -> None:
    """A hook on the tensor's gradient that runs before the user's, whose handles go on working."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
    hooks = tensor._backward_hooks
    others = dict(hooks)
    hooks.clear()  # The engine ignores `move_to_end`.
    hooks.update({OWN_HOOK: torch.utils.hooks.unserializable_hook(hook), **others})


def is_node_of(node: Node, function: type[torch.autograd.Function]) -> bool:
    return isinstance(node, function._backward_cls)

"""Making wrapper subclasses, which have a shape but no memory, and changing the class of an existing tensor."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import _foreach_supported_types as _optimizers_foreach_types
from torch.utils import _foreach_utils
from torch.utils._mode_utils import no_dispatch

from shardwise._torch.ownership import storage_users

T = TypeVar("T", bound=torch.Tensor)

no_torch_function: Any = torch._C._disabled_torch_function_impl

set_attributes = torch._utils._set_obj_state

_library = torch.library.Library("aten", "IMPL")


def overrides_functions(kind: Any) -> bool:
    """Whether torch would now call this class's `__torch_function__`. Inside that method it usually would not."""
    return kind.__torch_function__ is not no_torch_function and torch._C._is_torch_function_enabled()


def new_wrapper(kind: type[T], shape: Sequence[int], like: torch.Tensor, strides: Sequence[int] | None = None) -> T:
    """Make an instance of a wrapper subclass, with the dtype and device of `like`."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=like.dtype, device=like.device)


def new_view_wrapper(kind: type[T], meta: torch.Tensor, of: torch.Tensor) -> T:
    """Make a wrapper that is a view of `of`, with the sizes, strides and dtype of `meta`.

    Autograd gives it the version counter of `of`, if that has one.
    """
    with torch.inference_mode(of.is_inference()):
        wrapper = torch.Tensor._make_wrapper_subclass(
            kind, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=of.device
        )
    # Torch resolves these flags before it calls a subclass, and ignores them inside that call.
    torch._C._set_conj(wrapper, meta.is_conj())
    torch._C._set_neg(wrapper, meta.is_neg())
    return wrapper


def reshape_wrapper(op: Any, wrapper: torch.Tensor, *args: Any) -> None:
    """Let an operator such as `t_` change a wrapper's own sizes and strides."""
    with no_dispatch():
        op(wrapper, *args)


def allow_foreach_kernels(kind: type[torch.Tensor]) -> None:
    """Let clipping and optimizers choose `foreach` kernels for this class wherever they would for plain tensors."""
    for kinds in (_foreach_utils._foreach_supported_types, _optimizers_foreach_types):
        kinds.append(kind)


def lend_memory(memory_for: Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]) -> None:
    """Make `a.data = b` work for a wrapper subclass `b`, by pointing `a` at `memory_for(a, b)`.

    That must be a plain tensor with the strides of `b`, or None to leave the assignment alone. The assignment never
    reaches the subclass, and would copy its null pointer. But it first calls one operator, so that is where we step in.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, source: torch.Tensor) -> Any:
        if (memory := memory_for(tensor, source)) is not None:
            with no_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
                torch.ops.aten.set_.source_Tensor(source, memory)
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, source)

    _library.impl(op, kernel, "PythonTLSSnapshot")  # A key that only subclasses and modes have.


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `tensor` the class and contents of `other`, keeping its identity, attributes and hooks.

    `torch.utils.swap_tensors` refuses a parameter that any earlier eager result still refers to.
    """
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    other.requires_grad_(tensor.requires_grad)
    if not has_history(tensor) and tensor.grad_dtype != tensor.dtype:
        other.grad_dtype = tensor.grad_dtype
    kind = torch.nn.Parameter if is_parameter and type(other) is torch.Tensor else type(other)
    tensor.__class__, other.__class__ = kind, tensor.__class__
    vars(tensor).update(vars(other))
    vars(other).clear()
    if is_parameter and kind is not torch.nn.Parameter:
        tensor._is_param = True
    torch._C._swap_tensor_impl(tensor, other)
    if before is not None:
        tensor._backward_hooks = before
    if after is not None:
        tensor._post_accumulate_grad_hooks = after


def has_history(tensor: torch.Tensor) -> bool:
    """Whether the tensor is not a leaf, or is a view of one that requires grad.

    `is_leaf` alone raises for some such views.
    """
    return (tensor._base is not None and tensor._base.requires_grad) or not tensor.is_leaf


def passes_gradients_to(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether autograd takes `view` for a view of `base`, so that its gradient reaches `base`."""
    if view._base is not base or not base.requires_grad:
        return False
    engine: Any = torch._C._autograd
    return engine._get_creation_meta(view) not in (engine.CreationMeta.NO_GRAD_MODE, engine.CreationMeta.INFERENCE_MODE)


def local_part(dtensor: Any) -> torch.Tensor:
    """Return a DTensor's local tensor itself, where `to_local` would take a view of it."""
    return dtensor._local_tensor


def has_views(tensor: torch.Tensor) -> bool:
    """Whether any other live tensor shares this one's memory."""
    return storage_users(tensor) > 1


def is_held_by_torch(tensor: Any) -> bool:
    """Whether C++ code refers to the tensor, as a parameter does to its gradient."""
    return bool(tensor._use_count() > 1)

"""Fake tensors, dispatch modes and operator schemas."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
    "enable_python_dispatcher",
]


class Parameter(NamedTuple):
    name: str
    type: str
    is_written: bool
    is_out: bool
    keyword_only: bool
    default: Any


class Schema(NamedTuple):
    namespace: str
    name: str
    parameters: tuple[Parameter, ...]
    returns: tuple[str, ...]
    is_view: bool
    is_mutating: bool


@cache
def schema_of(op: OpOverload) -> Schema:
    raw = op._schema
    parameters = tuple(
        Parameter(
            a.name,
            str(a.type),
            a.alias_info is not None and a.alias_info.is_write,
            a.is_out,
            a.kwarg_only,
            a.default_value,
        )
        for a in raw.arguments
    )
    is_view = any(r.alias_info is not None and not r.alias_info.is_write for r in raw.returns)
    namespace, name = raw.name.split("::")
    returns = tuple(str(r.type) for r in raw.returns)
    return Schema(namespace, name, parameters, returns, is_view, any(p.is_written for p in parameters))


def overloads_of(op: Any) -> list[OpOverload]:
    """The operator itself, or all overloads of a packet such as `torch.ops.aten.add`, or those of a `custom_op`."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverload):
        return [op]
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    raise TypeError(f"expected an operator from torch.ops or torch.library.custom_op, got {op!r}")


@cache
def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's definition of `op` in terms of simpler operators."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a tensor is fake, or is `torch.vmap`'s or `torch.func.grad`'s wrapper of one."""
    return isinstance(tensor, FakeTensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def forget_constant(fake: Any) -> None:
    """The fake mode follows the values of small constants. Make it drop this one and its views."""
    if fake.constant is not None:
        fake.fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)


PARAMETER_MARK = "_is_param"


def mark_like(tensor: torch.Tensor, original: torch.Tensor) -> None:
    """Make an instance of a tensor subclass pass `isinstance(x, nn.Parameter)` if `original` does."""
    if isinstance(original, torch.nn.Parameter):
        setattr(tensor, PARAMETER_MARK, True)


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Compute on real tensors in the middle of a trace."""
    with (
        _disable_current_modes(),
        unset_fake_temporarily(),
        torch._C.DisableTorchFunction(),
        temporarily_clear_interpreter_stack(),
    ):
        yield


@contextmanager
def compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries take their traceable paths."""
    session = getattr(torch.compiler, "_compile_session_context", None)
    if session is not None:
        with session():
            yield
        return
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def run_backward(roots: tuple[Any, ...], seeds: tuple[Any, ...], retain: bool, create: bool, inputs: Any) -> None:
    """`torch.autograd.backward`, without the call to `__torch_function__` that would switch the current mode off."""
    seeds = torch.autograd._make_grads(roots, seeds, is_grads_batched=False)
    torch.autograd.graph._engine_run_backward(
        roots, seeds, retain, create, inputs, allow_unreachable=True, accumulate_grad=True
    )


# The hooks from `register_hook` and from `register_post_accumulate_grad_hook`: each a dict, or None.
tensor_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

# The entries of a module's `__dict__` that hold named things, and those that cannot affect a step.
MODULE_PARAMETERS, MODULE_BUFFERS, MODULE_CHILDREN = "_parameters", "_buffers", "_modules"
MODULE_CONTENTS = (MODULE_PARAMETERS, MODULE_BUFFERS, MODULE_CHILDREN, "_non_persistent_buffers_set")
GLOBAL_MODULE_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
)
MODULE_BOOKKEEPING = frozenset(
    name
    for name in vars(torch.nn.Module())
    if "state_dict" in name or name.endswith(("_with_kwargs", "_always_called", "_set"))
)

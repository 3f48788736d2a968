"""What tracing needs of torch: fake tensors, dispatch modes, operators' schemas, hooks and modules' private dicts."""

import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import ModuleType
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
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise._torch.patching import replaced_attribute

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

_META = torch.device("meta")


class Parameter(NamedTuple):
    """One parameter in an operator's schema."""

    name: str
    type: str
    is_written: bool
    is_out: bool
    keyword_only: bool
    default: Any


class Schema(NamedTuple):
    """An operator's signature, and whether it returns a view or writes to an argument."""

    namespace: str
    name: str
    parameters: tuple[Parameter, ...]
    returns: tuple[str, ...]
    is_view: bool
    is_mutating: bool


@cache
def schema_of(op: OpOverload) -> Schema:
    """Return an operator's schema as plain Python values, which are much quicker to read than torch's."""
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


def overloads_of(op: object) -> list[OpOverload]:
    """Return all overloads of a packet such as `torch.ops.aten.add` or of a `custom_op`, or one overload itself."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverload):
        return [op]
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    raise TypeError(f"expected an operator from torch.ops or torch.library.custom_op, got {op!r}")


@cache
def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Return torch's definition of `op` in terms of simpler operators, or None if it has none."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def new_fake_mode(shape_env: Any = None) -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False, shape_env=shape_env)


class UncompiledDispatchMode(TorchDispatchMode):
    """A dispatch mode that is never entered under Dynamo. Torch would otherwise switch Dynamo off at each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def device_of(fake: FakeTensor) -> torch.device:
    """Return what the fake mode would for `prim.device`, without the way through the dispatcher."""
    return _META if fake.fake_mode.in_kernel_invocation else fake.fake_device


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a tensor is fake, or is `torch.vmap`'s or `torch.func.grad`'s wrapper of one."""
    return isinstance(tensor, FakeTensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def forget_constant(fake: Any) -> None:
    """Make the fake mode forget the values of this tensor and its views. It follows those of small constants."""
    if fake.constant is not None:
        fake.fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)


without_torch_functions = torch._C.DisableTorchFunction
PARAMETER_MARK = "_is_param"
GROUPED_MM = torch._grouped_mm
# What GradScaler asks of an optimizer, and its two kernels.
SCALES_BY_ITSELF = "_step_supports_amp_scaling"
UNSCALE, UPDATE_SCALE = torch._amp_foreach_non_finite_check_and_unscale_, torch._amp_update_scale_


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


class _InThisThread:
    """Stands for torch's flag `is_compiling`, which all threads share, but is true only in the tracing thread."""

    def __init__(self, is_told: Callable[[], bool]) -> None:
        self.thread: int | None = threading.get_ident()
        self._is_told = is_told

    def __bool__(self) -> bool:
        return threading.get_ident() == self.thread and self._is_told()

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __hash__(self) -> int:
        return hash(bool(self))

    def __index__(self) -> int:
        return int(bool(self))

    def __or__(self, other: bool) -> bool:
        return bool(self) | other

    def __and__(self, other: bool) -> bool:
        return bool(self) & other

    __ror__, __rand__ = __or__, __and__


@contextmanager
def compiling(is_told: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true in this thread, for code for which `is_told()` is true.

    Other code is not shown that tensors are fake either, so it takes the paths that it takes in eager PyTorch.
    """
    with _hiding_fakes(is_told), _cond_as_a_branch(), _flagged(is_told):
        yield


@contextmanager
def _hiding_fakes(is_told: Callable[[], bool]) -> Iterator[None]:
    """Make `isinstance(x, torch._subclasses.FakeTensor)` false for code that is not told of the trace."""
    thread = threading.get_ident()

    def attribute(module: ModuleType, name: str) -> Any:
        if name != "FakeTensor":
            return kind.__getattribute__(module, name)
        is_import = sys._getframe(1).f_code.co_name == "<module>"  # It would keep what it gets.
        return FakeTensor if threading.get_ident() != thread or is_import or is_told() else _Nothing

    package, kind = torch._subclasses, type(torch._subclasses)
    # Not a property: from Python 3.14 on, code that has run often would read the module's dict and miss that.
    package.__class__ = type("module", (kind,), {"__getattribute__": attribute})
    try:
        yield
    finally:
        package.__class__ = kind


class _Nothing:
    """A class with no instances, which `_hiding_fakes` hands out in place of `FakeTensor`."""


@contextmanager
def showing_tolist(mode: object) -> Iterator[None]:
    """Let the torch function mode `mode` see calls of `tolist` on fake tensors.

    A fake tensor's own `tolist` reads each element by itself, so no mode would see the whole call.
    """

    def tolist(fake: torch.Tensor) -> Any:
        is_seen = mode in torch.overrides._get_current_function_mode_stack()
        return torch.Tensor.tolist(fake) if is_seen else one_by_one(fake)

    one_by_one: Any = FakeTensor.tolist
    with replaced_attribute(FakeTensor, "tolist", tolist):
        yield


def _cond(pred, true_fn, false_fn, operands=()):  # type: ignore[no-untyped-def]
    return true_fn(*operands) if pred else false_fn(*operands)


@contextmanager
def _cond_as_a_branch() -> Iterator[None]:
    """Make `torch.cond` a plain `if`. It would otherwise compile its two functions, even in eager code."""
    code, torch.cond.__code__ = torch.cond.__code__, _cond.__code__
    try:
        yield
    finally:
        torch.cond.__code__ = code


@contextmanager
def _flagged(is_told: Callable[[], bool]) -> Iterator[None]:
    """Make `is_compiling()` return an `_InThisThread`, whose truth is worked out in the code that tests it."""
    settings, flag = vars(torch.compiler), _InThisThread(is_told)
    # Newer releases keep a flag for each thread.
    has_threads = not isinstance(settings.get("_is_compiling_flag"), (bool, _InThisThread))
    before: Any = settings.get(name := "_IS_KEY_IN_TLS" if has_threads else "_is_compiling_flag")

    def is_set(key: str) -> object:
        return flag if key == settings["_IS_COMPILING"] and flag.thread == threading.get_ident() else before(key)

    with settings["_compile_session_context"]() if has_threads else nullcontext():
        settings[name] = ours = is_set if has_threads else flag
        try:
            yield
        finally:
            flag.thread = None
            if settings[name] is ours:
                settings[name] = before


class _SharedFake(FakeTensor):
    """A fake tensor in a place that other threads can see, such as a module. To them it is the real tensor."""

    _tracing_thread: int
    _real: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = args[:1] if args and type(args[0]) is cls else tree_leaves((args, kwargs))
        first = next((leaf for leaf in given if type(leaf) is cls), None)
        if first is not None and first._tracing_thread != threading.get_ident():
            args, kwargs = tree_map_only(cls, lambda fake: fake._real(), (args, kwargs))
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            returned = function(*args, **kwargs)
        if function is torch.Tensor.detach and first is not None:  # nn.Parameter wants it to keep its class.
            real = first._real
            share_with_threads(returned, lambda: real().detach())
        return returned


def share_with_threads(fake: torch.Tensor, real: Callable[[], torch.Tensor]) -> None:
    """Make `fake` act as the tensor that `real` returns, in every thread but this one."""
    vars(fake).update(_tracing_thread=threading.get_ident(), _real=real)
    fake.__class__ = _SharedFake


def attributes_set_on(fake: torch.Tensor) -> dict[str, Any]:
    """Return the attributes that other code has set on a fake tensor."""
    return {key: value for key, value in vars(fake).items() if key[0] != "_" and key not in _FAKE_FIELDS}


_FAKE_FIELDS = {*inspect.get_annotations(FakeTensor), *vars(FakeTensor)}

_SWITCHES = (
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_math_sdp_allow_fp16_bf16_reduction,
    torch._C._get_cudnn_enabled,
    torch._C._get_mkldnn_enabled,
    torch._C._get_deterministic_algorithms,
    torch.backends.mha.get_fastpath_enabled,
)


# The full names of some of torch's C functions, and how others begin.
GENERATOR_SETTERS = [f"torch._C.{name}" for name in ("manual_seed", "seed", "set_state", "set_offset")]
SETTING_GETTERS = ("torch._C._get_", "torch._C.get_", "torch.get_")
# Reading a flag of `torch.backends` calls one of these.
FLAG_READERS: list[Any] = [torch.backends.ContextProp.__get__, torch.backends.cuda.cuBLASModule.__getattr__]


def global_switches() -> list[object]:
    """Return torch's default device, and the settings by which it chooses among kernels."""
    device = torch.get_default_device() if torch._C._len_torch_function_stack() else None
    return [device, *[read() for read in _SWITCHES]]


def run_backward(roots: tuple[Any, ...], seeds: tuple[Any, ...], retain: bool, create: bool, inputs: object) -> None:
    """`torch.autograd.backward`, without the call to `__torch_function__` that would switch the current mode off."""
    seeds = torch.autograd._make_grads(roots, seeds, is_grads_batched=False)
    torch.autograd.graph._engine_run_backward(
        roots, seeds, retain, create, inputs, allow_unreachable=True, accumulate_grad=True
    )


# The hooks from `register_hook` and from `register_post_accumulate_grad_hook`: each a dict, or None.
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
tensor_hooks = operator.attrgetter(*_HOOKS)
autograd_settings = operator.attrgetter(*_HOOKS, "grad_dtype")  # Only a leaf has the last.


def share_hooks(original: torch.Tensor, substitute: torch.Tensor) -> None:
    """Give `substitute` the very dicts of gradient hooks that `original` has, so that a handle removes from both."""
    for name in _HOOKS:
        if (hooks := getattr(original, name)) is not None:
            setattr(substitute, name, hooks)


# The entries of a module's `__dict__` that hold named things, and those that cannot affect a step.
MODULE_PARAMETERS, MODULE_BUFFERS, MODULE_CHILDREN = "_parameters", "_buffers", "_modules"
MODULE_CONTENTS = (MODULE_PARAMETERS, MODULE_BUFFERS, MODULE_CHILDREN, "_non_persistent_buffers_set")
GLOBAL_MODULE_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
)
MODULE_HOOKS = frozenset(name for name in vars(torch.nn.Module()) if "hooks" in name)
MODULE_BOOKKEEPING = frozenset(
    name
    for name in vars(torch.nn.Module())
    if "state_dict" in name or name.endswith(("_with_kwargs", "_always_called", "_set"))
) | {"_compiled_call_impl"}

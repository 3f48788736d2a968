"""Taking over the calls of modules, through the slot that `nn.Module.compile` uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.nn import Module

from shardwise._torch.patching import patch_for_process

CALL_SLOT = "_compiled_call_impl"

Call = Callable[..., Any]

# A trace takes `vars(module)` for a read of every attribute. It does not see this.
_attributes_of: Callable[[Module], dict[str, Any]] = vars(Module)["__dict__"].__get__


def call_past_overrides(module: Any) -> Call:
    """Return what `nn.Module.__call__` runs: the hooks and `forward`, without a subclass's own `__call__`."""
    call: Call = module._call_impl
    return call


@cache
def redirect_calls(call_for: Callable[[Module], Call | None]) -> None:
    """From now on, calling any module first asks `call_for` what to run in its place. None leaves the call alone."""

    def get(module: Module) -> Call | None:
        if torch.compiler.is_dynamo_compiling():  # It would break its graph at every module.
            return vars(module).get(CALL_SLOT)
        return call_for(module) or _attributes_of(module).get(CALL_SLOT)

    def assign(module: Module, call: Call | None) -> None:
        vars(module)[CALL_SLOT] = call

    patch_for_process(Module, CALL_SLOT, property(get, assign))


def refresh_cached_weights(module: Module) -> None:
    """Tell a module that its parameters have been replaced.

    A recurrent layer keeps a list of them, which would keep the old ones alive.
    """
    if isinstance(module, torch.nn.RNNBase):
        module._update_flat_weights()


def without_function_mode(mode: object) -> AbstractContextManager[Any]:
    """Return a context that takes a torch function mode off the stack, if it is the innermost one."""
    if torch.overrides._get_current_function_mode() is not mode:
        return nullcontext()
    popped: AbstractContextManager[Any] = torch.overrides._pop_mode_temporarily()
    return popped


class OwnCall:
    """The function that `take_over_calls` puts in a module's slot. A copy or a pickle of the module gets None there."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()


def take_over_calls(module: Module, call: Call) -> None:
    """Make calling this module run `call`, unless `redirect_calls` sends the call elsewhere."""
    vars(module)[CALL_SLOT] = OwnCall(call)


def is_taken_over(module: Module) -> bool:
    """Whether `take_over_calls` has been applied to this module."""
    return type(vars(module).get(CALL_SLOT)) is OwnCall


def forward_hooks(module: Module) -> dict[int, Call]:
    """Return the module's own dict of forward hooks."""
    return module._forward_hooks


def is_being_recorded() -> bool:
    """Whether a tracer, an exporter or a counter of operators watches this thread, and so must see each operator."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0

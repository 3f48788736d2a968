"""Intercepting the calls of modules that untraceable Python makes, so that each can be compiled.

`nn.Module`'s call is redirected for the whole process, but the redirection acts only in a thread that is inside
`calls_going_to`, or in a backward that runs such a module again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakMethod

from torch import nn

from shardwise._torch.autograd import backward_pass, is_transformed
from shardwise._torch.modules import redirect_calls
from shardwise.frontend.call import runs_uncompiled


class Caller(Protocol):
    """The object that is running the Python, and that takes its calls of modules."""

    entered: object  # A module that is about to be called, and is known to need its Python.

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any: ...


class _CurrentCaller(threading.local):
    caller: Caller | None = None


_current = _CurrentCaller()
_in_backward: "WeakKeyDictionary[nn.Module, WeakMethod[Any]]" = WeakKeyDictionary()


@contextmanager
def calls_going_to(caller: Caller | None) -> Iterator[None]:
    """In this block and thread, `caller` takes each call of a module that has parameters. None turns that off."""
    redirect_calls(_call_for)
    before = _current.caller
    _current.caller = caller
    try:
        yield
    finally:
        _current.caller = before


def send_calls_in_backward(module: nn.Module, method: Callable[..., Any]) -> None:
    """Have `method` take the calls of `module` that are made during backward.

    A checkpointed block calls its modules again there, perhaps after the `calls_going_to` block has ended.
    """
    _in_backward[module] = WeakMethod(method)


def is_descending() -> bool:
    """Whether this thread is running Python around compiled modules."""
    return _current.caller is not None


def _call_for(module: nn.Module) -> Callable[..., Any] | None:
    """Return what to run instead of the module's own call, if anything. This runs at every call of any module."""
    caller = _current.caller
    if caller is None and (backward_pass() is None or module not in _in_backward):
        return None
    if runs_uncompiled() or is_transformed() or "__wrapped__" in vars(module):
        return None
    if caller is None:
        method = _in_backward[module]()
        return None if method is None else partial(method, module)
    if caller.entered is not module and next(module.parameters(), None) is None:  # There is nothing to shard.
        return None
    return partial(caller.call_module, module)

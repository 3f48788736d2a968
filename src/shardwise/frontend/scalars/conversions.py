"""Keeping scalars traced through `float`, `int`, `min`, `max` and `math`, which would insist on plain numbers.

While a step is traced, the globals of the code that runs have our replacements for those functions, and for `len`,
`range`, `type`, `print` and `warnings.warn`. For values that are not traced, they do what the originals do. Neither
`builtins` nor any bytecode is changed, and other threads still get the originals.
"""

import builtins
import math
import operator
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any

import torch

from shardwise._torch.symbols import PLAIN_TYPES, SYMBOLIC
from shardwise._torch.tracing import FakeTensor, is_traced
from shardwise.frontend.effects.mutations import AppendOnlyProxy
from shardwise.frontend.guards.bytecode import called_globals, is_looped_over
from shardwise.frontend.guards.observer import Observer
from shardwise.frontend.scalars.program import MATH
from shardwise.frontend.scalars.traced import StepCounter, TracedScalar, TracedScalarFactory
from shardwise.source import is_user_file

Function = Callable[..., Any]
Replacements = dict[Any, Function]  # By the original function.

# This code of torch's gets the replacements for numbers too.
_IN_TORCH = tuple(package.__path__[0] + os.sep for package in (torch.nn, torch.optim, torch.amp))
_NUMERIC_FUNCTIONS = float, int, *MATH, math.floor, math.ceil, math.trunc


class ReplacedGlobal:
    """The value that a global has during a trace, in place of a function or of a module such as `math`.

    It passes calls and attribute lookups from the tracing thread to the replacements, and all others to the original.
    """

    def __init__(self, original: Any, replacements: Replacements) -> None:
        self.original = original
        self._replacements = replacements
        self._thread = threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == self._thread and self.original in self._replacements:
            return self._replacements[self.original](*args, **kwargs)
        return self.original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.original, name)
        if threading.get_ident() == self._thread and type(found) is BuiltinFunctionType:
            return self._replacements.get(found, found)
        return found


class CallOnlyKey(str):
    """A key among some globals that hides a built-in name, but only where the tracing thread loads it to call it.

    So `isinstance(x, float)`, `dtype=float` and all other threads still find the real class. The dict's lookup calls
    `__eq__`, which looks at the instruction that is asking.
    """

    thread: int

    def __eq__(self, other: object) -> bool:
        if threading.get_ident() != self.thread or not str.__eq__(self, other):
            return False
        frame = sys._getframe(1)
        return called_globals(frame.f_code).get(frame.f_lasti) == other

    __hash__ = str.__hash__


@contextmanager
def replacing_builtins(observer: Observer, numbers: TracedScalarFactory, further: Replacements) -> Iterator[None]:
    """In the block, put the replacements into the globals of each piece of code just before it runs.

    `further` has more replacements, which only code outside torch gets.
    """
    for_torch: Replacements = {function: partial(_convert, numbers, function) for function in _NUMERIC_FUNCTIONS}
    for_torch[min] = partial(_min_or_max, min, operator.lt)
    for_torch[max] = partial(_min_or_max, max, operator.gt)
    for_users: Replacements = {**for_torch, len: _len, range: _range, type: _type, **further}
    done: set[tuple[int, str]] = set()

    def prepare(frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if is_user_file(code.co_filename):
            replacements = for_users
        elif code.co_filename.startswith(_IN_TORCH):
            replacements = for_torch
        else:
            return
        for name in code.co_names:
            value = scope.get(name, vars(builtins).get(name))
            is_replaced = isinstance(value, (type, BuiltinFunctionType, FunctionType)) and value in replacements
            if (is_replaced or value is math or value is warnings) and (id(scope), name) not in done:
                done.add((id(scope), name))
                undo.enter_context(_replacing_global(scope, name, value, replacements))

    with ExitStack() as undo, observer.also_telling(prepare):
        # If the step has stored a `ReplacedGlobal`, then that acts as the original from here on.
        undo.callback(for_torch.clear)
        undo.callback(for_users.clear)
        yield


@contextmanager
def _replacing_global(scope: dict[str, Any], name: str, original: object, replacements: Replacements) -> Iterator[None]:
    replaced = ReplacedGlobal(original, replacements)
    if name not in scope:  # It is a built-in.
        key = CallOnlyKey(name)
        key.thread = threading.get_ident()
        scope[key] = replaced
        try:
            yield
        finally:
            del scope[key]
    elif isinstance(original, type):
        yield  # A global such as `dtype = float` must stay the class.
    else:
        scope[name] = replaced
        try:
            yield
        finally:
            if scope.get(name) is replaced:
                scope[name] = original


def _convert(numbers: TracedScalarFactory, function: Function, *args: Any, **kwargs: Any) -> Any:
    """Replaces `float`, `int` and the functions of `math`. If any argument is traced, the call is recorded."""
    if function is int and len(args) == 1 and type(args[0]) is torch.SymInt:
        return args[0]
    if kwargs:
        return function(*args, **kwargs)
    operands = [numbers.from_symbolic_size(_item_if_traced(value)) for value in args]
    traced = next((x for x in operands if type(x) is TracedScalar), None)
    if traced is None or not all(isinstance(x, (int, float)) for x in operands):
        return function(*operands)
    return traced.applied(function, *operands)


def _item_if_traced(value: Any) -> Any:
    """Return the one element of a traced tensor as a scalar. Any other value is returned as it is."""
    is_traced_tensor = isinstance(value, torch.Tensor) and (type(value) is StepCounter or is_traced(value))
    return value.item() if is_traced_tensor and value.numel() == 1 else value


def _min_or_max(function: Function, is_better: Function, *args: Any, **kwargs: Any) -> Any:
    """Replaces `min` and `max`. A choice between traced scalars is recorded, so that it is no branch."""

    def better(best: Any, other: Any) -> Any:
        traced = next((x for x in (best, other) if type(x) is TracedScalar), None)
        if traced is not None and _type(best) is _type(other):  # Otherwise the result's type depends on the values.
            return traced.applied(function, best, other)
        return other if is_better(other, best) else best

    if kwargs or not args:
        return function(*args, **kwargs)
    items = list(args[0]) if len(args) == 1 else args
    if not items:
        return function(items)  # This raises the usual error.
    return reduce(better, items)


def _len(value: Any) -> Any:
    """Replaces `len`, which would turn a tensor's variable size into a plain int."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _range(*args: Any, **kwargs: Any) -> range:
    """Replaces `range`, so that a loop over chunks of a variable size depends only on how many chunks there are."""
    is_by_chunks = [type(arg) for arg in args] == [int, torch.SymInt, int] and args[2] > 1 and not kwargs
    if not is_by_chunks or not is_looped_over(sys._getframe(2)):  # Frame 1 is `ReplacedGlobal.__call__`.
        return range(*args, **kwargs)
    start, stop, step = args
    end = start
    while end < stop:  # Each comparison only bounds the size.
        end += step
    return range(start, end, step)


def _type(*args: Any, **kwargs: Any) -> Any:
    """Replaces `type`. For a trace's substitute, such as a fake tensor, it gives the class that eager code sees."""
    if len(args) != 1:
        return type(*args, **kwargs)
    value = args[0]
    kind = type(value)
    if issubclass(kind, (FakeTensor, StepCounter)):
        return torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor
    if kind in SYMBOLIC:
        return PLAIN_TYPES[kind]
    return value.__class__ if kind in (TracedScalar, AppendOnlyProxy) else kind

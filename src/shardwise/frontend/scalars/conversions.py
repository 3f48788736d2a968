"""Keeping numbers live through `float`, `int`, `min`, `max` and `math`, which would insist on plain ones.

While a step is traced, the globals of the code that runs have our versions of those functions, and of `len`, `range`,
`type`, `print` and `warnings.warn`. For ordinary values they do what the originals do.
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
from types import FrameType, FunctionType
from typing import Any

import torch

from shardwise._torch.symbols import PLAIN_TYPES, SYMBOLIC
from shardwise._torch.tracing import FakeTensor, is_traced
from shardwise.frontend.effects.mutations import Appending
from shardwise.frontend.guards.bytecode import called_globals, is_looped_over
from shardwise.frontend.guards.observer import Observer
from shardwise.frontend.scalars.program import MATH, ROUNDINGS
from shardwise.frontend.scalars.traced import Counter, Numbers, TracedScalar
from shardwise.source import is_user_file

Function = Callable[..., Any]

_IN_TORCH = tuple(package.__path__[0] + os.sep for package in (torch.nn, torch.optim, torch.amp))


class Version:
    """Stands among some globals for a function, or for a module with such functions. Other threads get the original."""

    def __init__(self, original: Any, versions: dict[Any, Function]) -> None:
        vars(self).update(original=original, _versions=versions, _thread=threading.get_ident())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_tracing = threading.get_ident() == self._thread and self.original in self._versions
        return (self._versions[self.original] if is_tracing else self.original)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.original, name)
        is_replaced = threading.get_ident() == self._thread and type(found) is type(len) and found in self._versions
        return self._versions[found] if is_replaced else found


class WhenCalled(str):
    """A key among some globals that hides a built-in name, but only where the tracing thread loads it to call it.

    So `isinstance(x, float)`, `dtype=float` and all other threads still find the real class.
    """

    thread: int

    def __eq__(self, other: object) -> bool:
        if threading.get_ident() != self.thread or not str.__eq__(self, other):
            return False
        frame = sys._getframe(1)
        return called_globals(frame.f_code).get(frame.f_lasti) == other

    __hash__ = str.__hash__


@contextmanager
def converting(observer: Observer, numbers: Numbers, further: dict[Any, Function]) -> Iterator[None]:
    """`further` has more versions, by their originals, for code outside torch."""
    of_numbers = {function: partial(_convert, numbers, function) for function in (float, int, *MATH, *ROUNDINGS[1:])}
    of_numbers |= {min: partial(_choose, min, operator.lt), max: partial(_choose, max, operator.gt)}
    for_users = {**of_numbers, len: _length, range: _range, type: _type, **further}
    done: set[tuple[int, str]] = set()

    def prepare(frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if not is_user_file(code.co_filename) and not code.co_filename.startswith(_IN_TORCH):
            return
        versions: dict[Any, Any] = for_users if is_user_file(code.co_filename) else of_numbers
        for name in code.co_names:
            value = scope.get(name, vars(builtins).get(name))
            is_function = isinstance(value, (type, type(len), FunctionType)) and value in versions
            if (is_function or value is math or value is warnings) and (id(scope), name) not in done:
                done.add((id(scope), name))
                undo.enter_context(_replaced(scope, name, value, versions))

    with ExitStack() as undo, observer.telling(prepare):
        undo.callback(of_numbers.clear)  # A version that the step has stored is the original from then on.
        undo.callback(for_users.clear)
        yield


@contextmanager
def _replaced(scope: dict[str, Any], name: str, original: Any, versions: dict[Any, Function]) -> Iterator[None]:
    version = Version(original, versions)
    if name not in scope:
        key = WhenCalled(name)
        key.thread = threading.get_ident()
        scope[key] = version
        try:
            yield
        finally:
            del scope[key]
    elif isinstance(original, type):
        yield  # Such as `dtype = float`, which must stay the class.
    else:
        scope[name] = version
        try:
            yield
        finally:
            if scope.get(name) is version:
                scope[name] = original


def _convert(numbers: Numbers, function: Function, *args: Any, **kwargs: Any) -> Any:
    if function is int and len(args) == 1 and type(args[0]) is torch.SymInt:
        return args[0]
    operands = args if kwargs else [numbers.of_size(_number_in(value)) for value in args]
    live = next((x for x in operands if type(x) is TracedScalar), None)
    if live is None or kwargs or not all(isinstance(x, (int, float)) for x in operands):
        return function(*operands, **kwargs)
    return live.applied(function, *operands)


def _number_in(value: Any) -> Any:
    """A traced tensor's one number, or else the value itself."""
    is_read = isinstance(value, torch.Tensor) and (type(value) is Counter or is_traced(value))
    return value.item() if is_read and value.numel() == 1 else value


def _choose(function: Function, is_better: Function, *args: Any, **kwargs: Any) -> Any:
    def better(best: Any, other: Any) -> Any:
        live = next((x for x in (best, other) if type(x) is TracedScalar), None)
        if live is not None and _type(best) is _type(other):  # Otherwise the result's type depends on the values.
            return live.applied(function, best, other)
        return other if is_better(other, best) else best

    if kwargs or not args:
        return function(*args, **kwargs)
    items = list(args[0]) if len(args) == 1 else args
    return reduce(better, items) if items else function(items)


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _range(*args: Any, **kwargs: Any) -> range:
    """A loop over chunks of a variable size depends only on how many there are, and not on the size itself."""
    is_by_chunks = [type(arg) for arg in args] == [int, torch.SymInt, int] and args[2] > 1 and not kwargs
    if not is_by_chunks or not is_looped_over(sys._getframe(2)):
        return range(*args, **kwargs)
    start, stop, step = args
    end = start
    while end < stop:
        end += step
    return range(start, end, step)


def _type(*args: Any, **kwargs: Any) -> Any:
    """The class that a stand-in's value has in eager code."""
    if len(args) != 1:
        return type(*args, **kwargs)
    kind = type(value := args[0])
    if issubclass(kind, (FakeTensor, Counter)):
        return torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor
    if kind in SYMBOLIC:
        return PLAIN_TYPES[kind]
    return value.__class__ if kind in (TracedScalar, Appending) else kind

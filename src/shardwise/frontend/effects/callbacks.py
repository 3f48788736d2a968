"""`sw.callback`: calls that a step only notes while it is traced, and that are made after each of its runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from shardwise.frontend.effects.mutations import AppendOnlyProxy
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.trace.results import Build, Rebuilder, holds_traced
from shardwise.source import is_user_file

Defer = Callable[[Callable[..., object], tuple[Any, ...], dict[str, Any]], None]  # Takes a function, args and kwargs.

_current = threading.local()


def callback(fn: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    """Call `fn` once for each call of the compiled step, after it has succeeded, on every rank, and in order.

    It gets whole, detached tensors and plain numbers, as they were at this line. Outside a step it is called at once.
    """
    if not callable(fn):
        raise TypeError(f"sw.callback takes a function and then its arguments, not {type(fn).__name__}")
    defer = getattr(_current, "defer", None)
    if defer is None:
        fn(*args, **kwargs)
    else:
        defer(fn, args, kwargs)


@contextmanager
def deferring_callbacks(defer: Defer) -> Iterator[None]:
    """In the block, make `sw.callback` in this thread hand its call to `defer`, instead of making it."""
    _current.defer = defer
    try:
        yield
    finally:
        _current.defer = None


class CallRebuilder(Rebuilder):
    """Makes the `Build` for a deferred call, which puts a run's real tensors into its function and its arguments.

    A later call of the step may have other objects in the same places. So an object of the signature is taken from that
    call's signature, which the builds expect as the last item of `numbers`. `is_lasting` says whether a list or a
    function exists outside the step, and so must be passed as itself and not as a copy.
    """

    def __init__(self, signature: Signature, is_lasting: Callable[[object], bool], *args: Any) -> None:
        super().__init__(*args)
        self._is_lasting = is_lasting
        self._places = {id(item): place for place, item in enumerate(signature.objects)}

    def build_for(self, value: Any) -> Build:
        kind: type | None = type(value)
        if kind is AppendOnlyProxy:
            value, kind = value.real, None  # The real list is never copied.
        place = self._places.get(id(value))
        if place is not None:
            self._traced_leaves += 1
            return lambda outputs, numbers: numbers[-1].objects[place]
        if isinstance(value, torch.Tensor):
            return super().build_for(value)
        if kind in (MethodType, BuiltinMethodType) and not isinstance(value.__self__, (ModuleType, type(None))):
            owner = self.build_for(value.__self__)
            if kind is MethodType and type(value.__self__) is not AppendOnlyProxy:
                return lambda *results: MethodType(value.__func__, owner(*results))
            return lambda *results: getattr(owner(*results), value.__name__)
        if kind is partial:
            parts = self.build_for((value.func, value.args, value.keywords))
            return lambda *results: _partial(*parts(*results))
        if not self._may_need_rebuilding(value, kind):
            return lambda outputs, numbers: value
        if kind is FunctionType and id(value) not in self._open:
            self._open.add(id(value))
            try:
                return self._build_function(value)
            finally:
                self._open.remove(id(value))
        return super().build_for(value)

    def _may_need_rebuilding(self, value: Any, kind: type | None) -> bool:
        """Whether a value is a container or a function that the step has made, or holds something traced."""
        if kind is tuple:
            return True
        is_users_function = kind is FunctionType and is_user_file(value.__code__.co_filename)
        if (kind in (list, dict, set) or is_users_function) and not self._is_lasting(value):
            return True
        return holds_traced(value, self._places.__contains__)

    def _build_function(self, function: FunctionType) -> Build:
        """Rebuild a function that the step has made, if its closure or its defaults hold any of the step's values."""
        before = self._traced_leaves
        cells = list(map(self._build_cell, function.__closure__ or ()))
        defaults = self.build_for((function.__defaults__, function.__kwdefaults__))
        if self._traced_leaves == before:
            return lambda outputs, numbers: function
        code, scope = function.__code__, function.__globals__

        def build(*results: Any) -> FunctionType:
            made = FunctionType(code, scope, closure=tuple(cell(*results) for cell in cells))
            made.__defaults__, made.__kwdefaults__ = defaults(*results)
            return made

        return build

    def _build_cell(self, cell: CellType) -> Build:
        if id(cell) in self._places:
            return self.build_for(cell)
        if cell == CellType():  # It is empty.
            return lambda outputs, numbers: cell
        before = self._traced_leaves
        contents = self.build_for(cell.cell_contents)
        if self._traced_leaves == before:
            return lambda outputs, numbers: cell
        return lambda *results: CellType(contents(*results))


def _partial(function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return partial(function, *args, **kwargs)

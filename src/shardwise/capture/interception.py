"""Keeping numbers live through `float`, `int`, `len`, `min`, `max` and `math`, which insist on plain ones.

A function that passes a live number to one of them is noted. From then on, while a step is traced, it has a copy of its
code in which those names lead to versions that take live numbers too. For all other values they are the originals.
"""

import builtins
import dis
import gc
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, reduce
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch

from shardwise._torch.tracing import is_traced
from shardwise.capture.arithmetic import MATH, ROUNDINGS
from shardwise.capture.bytecode import is_calling, own_instructions
from shardwise.capture.live import Counter, Live
from shardwise.capture.selection import Selection
from shardwise.source import is_user_file

_IN_TORCH = tuple(package.__path__[0] + os.sep for package in (torch.nn, torch.optim, torch.amp))
_FLAG_BITS = int(sys.version_info >= (3, 11))  # Of LOAD_GLOBAL's argument. The flag says that a call follows.

_noted = weakref.WeakSet[FunctionType]()
_originals: dict[int, tuple[CodeType, CodeType]] = {}  # By the id of a copy, which is kept too.


def note(frame: FrameType, reached: Callable[[], list[object]]) -> bool:
    """Whether this frame's call may go better in the next trace. Its function may be among what the step `reached`."""
    code = frame.f_code
    if not (is_user_file(code.co_filename) or code.co_filename.startswith(_IN_TORCH)) or id(code) in _originals:
        return False
    if not is_calling(frame) or _copy_for(code, frame.f_globals) is code:
        return False
    codes, outer = [code], frame.f_back
    while outer is not None:  # A comprehension's function is made anew by the code around it.
        codes += [outer.f_code] * any(constant is codes[-1] for constant in outer.f_code.co_consts)
        outer = outer.f_back
    candidates = (
        x for x in [*reached(), *gc.get_referrers(*codes)] if type(x) is FunctionType
    )  # That misses frozen ones.
    functions = {function for function in candidates if any(function.__code__ is own for own in codes)} - set(_noted)
    _noted.update(functions)
    return bool(functions)


@contextmanager
def intercepting() -> Iterator[None]:
    codes = {function: function.__code__ for function in _noted}
    try:
        for function, code in codes.items():
            function.__code__ = _copy_for(code, function.__globals__)
        yield
    finally:
        for function in codes:
            function.__code__ = original(function.__code__)


def original(code: CodeType) -> CodeType:
    return _originals.get(id(code), (code,))[0]


def _copy_for(code: CodeType, scope: dict[str, Any]) -> CodeType:
    def alias(name: str) -> str | None:
        return _ALIASES.get(id(scope.get(name, vars(builtins).get(name))))

    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in code.co_consts:
            yield from names(inner) if type(inner) is CodeType else ()

    return _copy(code, id(code), frozenset((name, alias(name)) for name in names(code) if alias(name)))


@lru_cache(maxsize=4096)
def _copy(code: CodeType, identity: int, aliases: frozenset[tuple[str, str]]) -> CodeType:
    """Instructions keep their places, so line numbers hold."""
    content, names, ops = bytearray(code.co_code), list(code.co_names), own_instructions(code)
    for place, op in enumerate(ops):
        alias = dict(aliases).get(op.argval) if op.opname == "LOAD_GLOBAL" else None
        if alias is not None and (alias == _ALIASES[id(math)] or _is_called(ops, place)):
            names += [alias] * (alias not in names)
            assert op.arg is not None
            if (argument := names.index(alias) << _FLAG_BITS | op.arg & _FLAG_BITS) >> 8 == op.arg >> 8:
                content[op.offset + 1] = argument & 0xFF
    constants = [_copy(x, id(x), aliases) if type(x) is CodeType else x for x in code.co_consts]
    if content == code.co_code and all(new is old for new, old in zip(constants, code.co_consts, strict=True)):
        return code
    copy = code.replace(co_code=bytes(content), co_names=tuple(names), co_consts=tuple(constants))
    _originals[id(copy)] = code, copy
    return copy


def _is_called(ops: list[dis.Instruction], place: int) -> bool:
    """As opposed to being passed on, as in `dtype=float`."""
    if _FLAG_BITS:
        return bool((ops[place].arg or 0) & 1) and ops[place + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD")
    above = 0
    for op in ops[place + 1 :]:
        if op.opname == "CALL_FUNCTION" and op.arg == above:
            return True
        if (above := above + dis.stack_effect(op.opcode, op.arg, jump=False)) <= 0:
            break
    return False


def _number(value: Any) -> Any:
    """A traced tensor's, or else the value itself."""
    is_read = isinstance(value, torch.Tensor) and (type(value) in (Counter, Selection) or is_traced(value))
    return value.item() if is_read and value.numel() == 1 else value


def _keeping_live(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        numbers = args if kwargs else tuple(map(_number, args))
        live = next((x for x in numbers if type(x) is Live), None)
        if live is None or kwargs or not all(isinstance(x, (int, float)) for x in numbers):
            return function(*numbers, **kwargs)
        return live.applied(function, *numbers)

    return call


def _choosing(function: Callable[..., Any], is_better: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def better(best: Any, other: Any) -> Any:
        live = next((x for x in (best, other) if type(x) is Live), None)
        tensors = [x for x in (best, other) if isinstance(x, torch.Tensor)]
        if live is not None and all(isinstance(x, (int, float)) for x in (best, other)):
            return live.applied(function, best, other)
        if tensors and all(type(x) is not Counter and is_traced(x) and not x.ndim for x in tensors) and _optimizes():
            return torch.where(is_better(other, best), other, best)
        return function(best, other)

    def call(*args: Any, **kwargs: Any) -> Any:
        items = list(args[0]) if len(args) == 1 and not kwargs else args
        return reduce(better, items) if items and not kwargs else function(*(args if kwargs else [items]), **kwargs)

    return call


def _optimizes() -> bool:
    """An optimizer takes such a maximum for each parameter, and does not care whether it gets a float or a tensor."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not torch.is_grad_enabled():
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
            return True
        frame = frame.f_back
    return False


def _length(value: Any) -> Any:
    return value.shape[0] if type(value) is Selection else len(value)


_VERSIONS: dict[Any, Any] = {function: _keeping_live(function) for function in (float, int, *MATH, *ROUNDINGS[1:])}
_VERSIONS |= {min: _choosing(min, lambda x, y: x < y), max: _choosing(max, lambda x, y: x > y), len: _length}
_VERSIONS[math] = SimpleNamespace(**{name: _VERSIONS.get(x, x) for name, x in vars(math).items() if name[0] != "_"})
# No source can spell these names.
_ALIASES = {id(plain): f"<live {plain.__name__}>" for plain in _VERSIONS}
vars(builtins).update({_ALIASES[id(plain)]: version for plain, version in _VERSIONS.items()})

"""Stopping a traced step before it acts on the world outside, or reads what no guard can follow, such as the clock.

A call of a function that is written in C must be known to be harmless. Audit events show what such functions do in
turn. Only prints and warnings can be put off, and repeated at every call.
"""

import gc
import importlib
import linecache
import logging
import os
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any

import torch

from shardwise._torch.symbols import SYMBOLIC
from shardwise._torch.tracing import GENERATOR_SETTERS, SETTING_GETTERS
from shardwise.frontend.guards.bytecode import is_in_try, uses_of
from shardwise.frontend.guards.observer import Watch
from shardwise.frontend.guards.reads import Reads
from shardwise.frontend.scalars.traced import TracedScalar
from shardwise.frontend.trace.randomness import DRAWS
from shardwise.frontend.trace.results import holds_traced
from shardwise.frontend.trace.swap import CACHED_FUNCTION
from shardwise.ir.recorder import Untraceable
from shardwise.source import calling_frame, is_standard_file, is_user_file

# The packages whose C functions only compute, and the exceptions among those.
_HARMLESS_PACKAGES = {
    *("abc", "array", "ast", "binascii", "bisect", "blake2", "builtins", "cmath", "codecs", "collections"),
    *("contextvars", "decimal", "functools", "gc", "hashlib", "heapq", "imp", "itertools", "json", "math", "numpy"),
    *("operator", "re", "sre", "string", "struct", "sys", "thread", "torch", "typing", "unicodedata", "weakref"),
}
_HARMLESS = {"_pickle.dumps", "_pickle.loads", "posix.fspath", "posix.getpid", "posix._path_normpath"}
_HARMFUL = {"builtins.input", "builtins.print", "sys.exit", *GENERATOR_SETTERS}
_METHODS_IN_C = (MethodDescriptorType, ClassMethodDescriptorType, BuiltinFunctionType)
_AUDITED: tuple[str, ...] = (
    "open",
    "os.",
    "mmap.",
    "socket.",
    "sqlite3.",
    "subprocess.",
    "ctypes.",
    "fcntl.",
    "signal.",
    "syslog.",
)
_AUDITED += ("sys.setprofile",)
# These would have changed something before they came to such a call, or never come to one.
_ACTING: list[Any] = [
    *(
        logging.Logger._log,
        logging.Logger.handle,
        queue.Queue.put,
        queue.Queue.get,
        threading.Thread.start,
        threading.Thread.join,
    ),
    *(threading.Event.set, threading.Event.clear, threading.Event.wait, threading.Condition.wait),
    *(threading.Condition.notify, torch.save, torch.load, torch.cuda.memory_stats, torch.cuda.Event.record),
]
# What these read or write is the interpreter's own business.
_BOOKKEEPING = (os.path.dirname(importlib.__file__), "<frozen importlib", warnings.__file__, linecache.__file__)
# While a profiler hides the calls of C functions, code that has one of these names is taken to call it.
_SUSPECT_NAMES = {"write", "flush", "read", "readline", "send", "put", "time", "perf_counter", "monotonic", "now"}


class SideEffects:
    """`has_guessed` says whether the trace may be on a path that the call does not take. `defer` notes a call."""

    def __init__(
        self, reads: Reads, has_guessed: Callable[[], bool], defer: Callable[..., None], caches_to_undo: list[Any]
    ) -> None:
        self._reads, self._observer, self._has_guessed, self._defer = reads, reads.observer, has_guessed, defer
        # Memoised functions that have assigned something. If that is undone, they must not remember that they ran.
        self.caches_to_undo = caches_to_undo
        self._streams, self._filters = (sys.stdout, sys.stderr), vars(warnings)["filters"]
        self.deferred: dict[Any, Callable[..., Any]] = {print: self._print, warnings.warn: self._warn}

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Enter it before the observer begins."""
        observer, was_collecting = self._observer, gc.isenabled()
        observer.on_builtin, observer.on_error = self._check_builtin, _check_error
        for function in _ACTING:
            observer.watch(function.__code__, Watch(partial(self._stop_caller, function.__qualname__)))
        observer.watch(torch.utils.swap_tensors.__code__, Watch(_check_swap))
        _listeners[threading.get_ident()] = self._check_event
        _add_audit_hook()
        gc.disable()  # The finalisers of other code's garbage would run in the step's name.
        try:
            with observer.telling(self._check_code):
                yield
        finally:
            if was_collecting:
                gc.enable()
            del _listeners[threading.get_ident()]

    def _check_builtin(self, frame: FrameType, function: Any) -> None:
        name, is_harmless = _classified(function)
        if not is_harmless:
            self._stop(name, frame)
        elif name.startswith(SETTING_GETTERS) and is_user_file(frame.f_code.co_filename):
            self._reads.guard_setting(name, function)

    def _check_event(self, event: str) -> None:
        if not self._observer.is_active:
            return
        if event == "sys.setprofile":  # Python also removes our hook once that has raised, but the step may run on.
            raise Untraceable("it starts or stops a Python profiler, which hides what it does. Profile the call.")
        self._stop(event, sys._getframe(2))

    def _check_code(self, frame: FrameType) -> None:
        uses = uses_of(frame.f_code) if is_user_file(frame.f_code.co_filename) else None
        if uses is not None and (uses.assigned or uses.assigns_items) and (memoised := _memoised_around(frame)):
            self.caches_to_undo.append(memoised)
        if not self._observer.sees_builtins and is_user_file(frame.f_code.co_filename):
            for name in sorted(_SUSPECT_NAMES.intersection(frame.f_code.co_names)):
                self._stop(name, frame)

    def _stop_caller(self, name: str, frame: FrameType) -> None:
        self._stop(name, frame.f_back)

    def _stop(self, name: str, frame: Any) -> None:
        """Raise, if the step's own code is about to make that call, by itself or through Python's library."""
        is_log = name.startswith("Logger.")
        while frame is not None and is_standard_file(frame.f_code.co_filename):
            if frame.f_code.co_filename.startswith(_BOOKKEEPING):
                return
            is_log |= frame.f_code is logging.Logger._log.__code__
            frame = frame.f_back
        if frame is None or not is_user_file(frame.f_code.co_filename):
            return
        if _is_memoised(frame) and (is_log or not self._has_guessed()):
            return  # It happens once in eager code too, as with transformers' `warning_once`.
        if name.startswith(("_random.", "numpy.random.")):
            reason = DRAWS
        else:
            action = "writes to a log" if is_log else f"calls {name}"
            reason = f"it {action}, which a graph cannot repeat. Pass that work to sw.callback, or do it outside."
        raise Untraceable(reason, f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def _print(self, *args: Any, **kwargs: Any) -> None:
        if _is_memoised(calling_frame()) and not self._has_guessed():
            return print(*args, **kwargs)
        if (sys.stdout, sys.stderr) != self._streams or kwargs.get("file") not in (None, *self._streams):
            raise Untraceable("it prints to a file. Pass that work to sw.callback, or do it outside.")
        to_stderr = kwargs.pop("file", None) is sys.stderr
        texts = [arg if holds_traced(arg) else str(arg) for arg in args]  # Those may have changed after the run.
        return self._defer(_print, (to_stderr, *texts), kwargs, "print")

    def _warn(self, message: Any, category: Any = None, stacklevel: int = 1, *_: Any, **__: Any) -> None:
        frame = calling_frame()
        is_immediate = _is_memoised(frame) or vars(warnings)["filters"] is not self._filters  # The step catches it.
        for _level in range(stacklevel - 1):
            frame = frame.f_back or frame
        category = type(message) if isinstance(message, Warning) else category or UserWarning
        where = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
        if is_immediate:
            _warn(str(message), category, *where)
        else:
            self._defer(_warn, (str(message), category, *where), {}, "print")


def _print(to_stderr: bool, /, *args: Any, **kwargs: Any) -> None:
    print(*args, **kwargs, file=sys.stderr if to_stderr else sys.stdout)


def _warn(message: str, category: type[Warning], filename: str, line: int, module: str) -> None:
    registry = vars(sys.modules[module]).setdefault("__warningregistry__", {}) if module in sys.modules else None
    warnings.warn_explicit(message, category, filename, line, module, registry)


def _check_swap(frame: FrameType) -> None:
    """`module.to(...)` swaps a stand-in with its converted copy, which would leave the real tensor as it is."""
    first, second = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
    is_alias = first.untyped_storage() is second.untyped_storage() and first.stride() == second.stride()
    if not is_alias or (first.dtype, first.shape) != (second.dtype, second.shape):
        raise Untraceable("it converts a module's tensors, as module.to(...) does. Do that before the call.")


def _check_error(frame: FrameType, error: BaseException) -> None:
    """C code refuses a number's stand-in with a TypeError, which the step must not take for one of its own."""
    if isinstance(error, TypeError) and is_in_try(frame):
        innermost = error.__traceback__
        while innermost is not None and innermost.tb_next is not None:
            innermost = innermost.tb_next
        held = (innermost.tb_frame if innermost else frame).f_locals.values()
        kinds = TracedScalar, *SYMBOLIC
        if any(kind.__name__ in str(error) for kind in kinds) or any(type(value) in kinds for value in held):
            reason = f"it catches an error that a traced number may have caused: {error}"
            # Making one is enough to end the trace.
            Untraceable(reason, f"{frame.f_code.co_filename}:{frame.f_lineno}")


def _classified(function: Any) -> tuple[str, bool]:
    owner = getattr(function, "__self__", None)
    if function.__module__ or owner is None or isinstance(owner, ModuleType):
        return _by_module(function.__module__ or "builtins", function.__name__)
    return _by_class(owner if isinstance(owner, type) else type(owner), function.__name__)


@cache
def _by_class(kind: type, name: str) -> tuple[str, bool]:
    definers = (base for base in kind.__mro__ if type(vars(base).get(name)) in _METHODS_IN_C)
    definer = next(definers, type)
    return _by_module(definer.__module__, name)


@cache
def _by_module(module: str, name: str) -> tuple[str, bool]:
    """A C function's full name, and whether it only computes."""
    full, package = f"{module}.{name}", module.partition(".")[0].lstrip("_")
    is_harmless = package in _HARMLESS_PACKAGES and full not in _HARMFUL and not module.startswith("numpy.random")
    return full, is_harmless or full in _HARMLESS


def _is_memoised(frame: FrameType) -> bool:
    return _memoised_around(frame) is not None


def _memoised_around(frame: FrameType | None) -> Any:
    """The function under `functools.cache` that this runs inside, if its next call will find its result there."""
    while frame is not None and frame.f_globals.get("__name__") != "shardwise.frontend.trace.tracer":
        found = frame.f_globals.get(frame.f_code.co_name)
        if type(found) is FunctionType:  # The trace may have wrapped it.
            found = vars(found).get("memoised")
        if type(found) is CACHED_FUNCTION and getattr(found.__wrapped__, "__code__", None) is frame.f_code:
            is_kept = found.cache_parameters()["maxsize"] != 0 and not holds_traced(list(frame.f_locals.values()))
            return found if is_kept else None
        frame = frame.f_back
    return None


_listeners: dict[int, Callable[[str], None]] = {}  # By thread.


class _AuditEvents:
    """Each event is looked up as an attribute. Python can never remove an audit hook, and raises events for every
    `id()`, so those of no interest become real attributes, and then run no Python code."""

    def __getattr__(self, event: str) -> None:
        if not event.startswith(_AUDITED):
            setattr(self, event, None)
        elif (listener := _listeners.get(threading.get_ident())) is not None:
            listener(event)


@cache
def _add_audit_hook() -> None:
    sys.addaudithook(partial(getattr, _AuditEvents()))

"""Stopping a traced step before it acts on the world outside, or reads what no guard can follow, such as the clock.

A call of a function that is written in C must be known to be harmless. Audit events show what such functions do in
turn. Only prints and warnings can be put off, and repeated at every call. Anything else ends the trace before it
happens, so the step can then run as Python with nothing done twice.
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
from shardwise.frontend.guards.reads import ReadTracker
from shardwise.frontend.scalars.traced import TracedScalar
from shardwise.frontend.trace.randomness import DRAWS_IN_PYTHON
from shardwise.frontend.trace.results import holds_traced
from shardwise.frontend.trace.swap import CACHED_FUNCTION
from shardwise.ir.recorder import Untraceable
from shardwise.source import calling_frame, is_standard_file, is_user_file

# The packages whose C functions only compute.
_HARMLESS_PACKAGES = {
    *("abc", "array", "ast", "binascii", "bisect", "blake2", "builtins", "cmath", "codecs", "collections"),
    *("contextvars", "decimal", "functools", "gc", "hashlib", "heapq", "imp", "itertools", "json", "math", "numpy"),
    *("operator", "re", "sre", "string", "struct", "sys", "thread", "torch", "typing", "unicodedata", "weakref"),
}
# Harmless functions of other packages, and the exceptions within those above.
_HARMLESS = {"_pickle.dumps", "_pickle.loads", "posix.fspath", "posix.getpid", "posix._path_normpath"}
_HARMFUL = {"builtins.input", "builtins.print", "sys.exit", *GENERATOR_SETTERS}
_METHODS_IN_C = (MethodDescriptorType, ClassMethodDescriptorType, BuiltinFunctionType)
# An audit event that begins with one of these stops the trace.
_AUDITED = (
    *("open", "os.", "mmap.", "socket.", "sqlite3.", "subprocess.", "ctypes.", "fcntl.", "signal.", "syslog."),
    "sys.setprofile",
)
# Python functions that are stopped on entry. They would act before their first harmful C call, or make none.
_STOPPED_ON_ENTRY: list[Any] = [
    *(logging.Logger._log, logging.Logger.handle, queue.Queue.put, queue.Queue.get),
    *(threading.Thread.start, threading.Thread.join),
    *(threading.Event.set, threading.Event.clear, threading.Event.wait, threading.Condition.wait),
    *(threading.Condition.notify, torch.save, torch.load, torch.cuda.memory_stats, torch.cuda.Event.record),
]
# What the code in these files reads or writes is the interpreter's own business.
_BOOKKEEPING = (os.path.dirname(importlib.__file__), "<frozen importlib", warnings.__file__, linecache.__file__)
# While a profiler hides the calls of C functions, code that has one of these names is taken to call it.
_SUSPECT_NAMES = {"write", "flush", "read", "readline", "send", "put", "time", "perf_counter", "monotonic", "now"}


class SideEffects:
    """Watches one run of a step for side effects: it defers prints and warnings, and stops at all others.

    Args:
        has_guessed: Says whether the trace may be on a path that the call does not take.
        defer: Notes a call, to be made after each run.
        caches_to_undo: Gets each function under `functools.cache` that may have assigned something. If the assignment
            is undone, the function must not remember that it ran.
    """

    def __init__(
        self, reads: ReadTracker, has_guessed: Callable[[], bool], defer: Callable[..., None], caches_to_undo: list[Any]
    ) -> None:
        self._reads = reads
        self._observer = reads.observer
        self._has_guessed = has_guessed
        self._defer = defer
        self._caches_to_undo = caches_to_undo
        # To tell whether the step redirects its output, or catches its warnings.
        self._streams = sys.stdout, sys.stderr
        self._filters = vars(warnings)["filters"]
        # The replacements that `scalars/conversions.py` is to install, by their originals.
        self.deferred: dict[Any, Callable[..., Any]] = {print: self._print, warnings.warn: self._warn}

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """In the block, a side effect in this thread raises `Untraceable`. Enter it before the observer begins."""
        observer = self._observer
        was_collecting = gc.isenabled()
        observer.on_builtin = self._check_builtin
        observer.on_error = _check_error
        for function in _STOPPED_ON_ENTRY:
            observer.watch(function.__code__, Watch(partial(self._stop_caller, function.__qualname__)))
        observer.watch(torch.utils.swap_tensors.__code__, Watch(_check_swap))
        _listeners[threading.get_ident()] = self._check_event
        _add_audit_hook()
        gc.disable()  # The finalisers of other code's garbage would run in the step's name.
        try:
            with observer.also_telling(self._check_code):
                yield
        finally:
            if was_collecting:
                gc.enable()
            del _listeners[threading.get_ident()]

    def _check_builtin(self, frame: FrameType, function: Any) -> None:
        """Check a C function that is about to be called. One that reads a setting of torch's gets a guard."""
        name, is_harmless = _classify(function)
        if not is_harmless:
            self._stop(name, frame)
        elif name.startswith(SETTING_GETTERS) and is_user_file(frame.f_code.co_filename):
            self._reads.process_state.guard_getter(name, function)

    def _check_event(self, event: str) -> None:
        """Check an audit event. Frame 2 has caused it, since frame 1 is `_AuditEvents.__getattr__`."""
        if not self._observer.is_active:
            return
        if event == "sys.setprofile":  # Python also removes our hook once that has raised, but the step may run on.
            raise Untraceable("it starts or stops a Python profiler, which hides what it does. Profile the call.")
        self._stop(event, sys._getframe(2))

    def _check_code(self, frame: FrameType) -> None:
        """Check a piece of code before its first run."""
        code = frame.f_code
        if not is_user_file(code.co_filename):
            return
        uses = uses_of(code)
        if (uses.assigned or uses.assigns_items) and (memoised := _memoised_around(frame)):
            self._caches_to_undo.append(memoised)
        if not self._observer.sees_builtins:
            for name in sorted(_SUSPECT_NAMES.intersection(code.co_names)):
                self._stop(name, frame)

    def _stop_caller(self, name: str, frame: FrameType) -> None:
        self._stop(name, frame.f_back)

    def _stop(self, name: str, frame: FrameType | None) -> None:
        """Raise if it is the user's code that is about to call `name`, by itself or through Python's library."""
        is_log = name.startswith("Logger.")
        while frame is not None and is_standard_file(frame.f_code.co_filename):
            if frame.f_code.co_filename.startswith(_BOOKKEEPING):
                return
            if frame.f_code is logging.Logger._log.__code__:
                is_log = True
            frame = frame.f_back
        if frame is None or not is_user_file(frame.f_code.co_filename):
            return
        if _is_memoised(frame) and (is_log or not self._has_guessed()):
            return  # Let it happen: it happens only once in eager code too, as with transformers' `warning_once`.
        if name.startswith(("_random.", "numpy.random.")):
            reason = DRAWS_IN_PYTHON
        else:
            action = "writes to a log" if is_log else f"calls {name}"
            reason = f"it {action}, which a graph cannot repeat. Pass that work to sw.callback, or do it outside."
        raise Untraceable(reason, f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def _print(self, *args: Any, **kwargs: Any) -> None:
        """Replaces `print`."""
        if _is_memoised(calling_frame()) and not self._has_guessed():
            return print(*args, **kwargs)
        if (sys.stdout, sys.stderr) != self._streams or kwargs.get("file") not in (None, *self._streams):
            raise Untraceable("it prints to a file. Pass that work to sw.callback, or do it outside.")
        to_stderr = kwargs.pop("file", None) is sys.stderr
        # What holds nothing traced is turned into text now, since it may have changed by the end of the run.
        texts = [arg if holds_traced(arg) else str(arg) for arg in args]
        return self._defer(_print, (to_stderr, *texts), kwargs, "print")

    def _warn(self, message: Any, category: Any = None, stacklevel: int = 1, *_: Any, **__: Any) -> None:
        """Replaces `warnings.warn`. A warning is not deferred if it is given only once, or if the step catches it."""
        frame = calling_frame()
        is_immediate = _is_memoised(frame) or vars(warnings)["filters"] is not self._filters
        for _level in range(stacklevel - 1):
            frame = frame.f_back or frame
        if isinstance(message, Warning):
            category = type(message)
        elif category is None:
            category = UserWarning
        where = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
        if is_immediate:
            _warn(str(message), category, *where)
        else:
            self._defer(_warn, (str(message), category, *where), {}, "print")


def _print(to_stderr: bool, /, *args: Any, **kwargs: Any) -> None:
    print(*args, **kwargs, file=sys.stderr if to_stderr else sys.stdout)


def _warn(message: str, category: type[Warning], filename: str, line: int, module: str) -> None:
    """Give a warning as if from that line, with the module's own record of those that it has shown."""
    registry = None
    if module in sys.modules:
        registry = vars(sys.modules[module]).setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, filename, line, module, registry)


def _check_swap(frame: FrameType) -> None:
    """Stop `torch.utils.swap_tensors`, unless it changes nothing.

    `module.to(...)` would swap a fake tensor with its converted copy, and leave the real tensor as it is.
    """
    first, second = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
    is_alias = first.untyped_storage() is second.untyped_storage() and first.stride() == second.stride()
    if not is_alias or (first.dtype, first.shape) != (second.dtype, second.shape):
        raise Untraceable("it converts a module's tensors, as module.to(...) does. Do that before the call.")


def _check_error(frame: FrameType, error: BaseException) -> None:
    """End the trace if the step may catch a TypeError that only the tracing has caused.

    C code refuses a traced scalar or a symbolic size in that way, which the step must not take for its own error.
    """
    if not (isinstance(error, TypeError) and is_in_try(frame)):
        return
    innermost = error.__traceback__
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    held = (innermost.tb_frame if innermost else frame).f_locals.values()
    kinds = TracedScalar, *SYMBOLIC
    if any(kind.__name__ in str(error) for kind in kinds) or any(type(value) in kinds for value in held):
        reason = f"it catches an error that a traced number may have caused: {error}"
        # Creating the exception is enough to end the trace. It need not be raised.
        Untraceable(reason, f"{frame.f_code.co_filename}:{frame.f_lineno}")


def _classify(function: Any) -> tuple[str, bool]:
    """Return the full name of a C function or method, and whether it only computes."""
    owner = getattr(function, "__self__", None)
    if function.__module__ or owner is None or isinstance(owner, ModuleType):
        return _classify_function(function.__module__ or "builtins", function.__name__)
    return _classify_method(owner if isinstance(owner, type) else type(owner), function.__name__)


@cache
def _classify_method(kind: type, name: str) -> tuple[str, bool]:
    """Classify a method by the module of the C class that defines it."""
    definers = (base for base in kind.__mro__ if type(vars(base).get(name)) in _METHODS_IN_C)
    definer = next(definers, type)
    return _classify_function(definer.__module__, name)


@cache
def _classify_function(module: str, name: str) -> tuple[str, bool]:
    full = f"{module}.{name}"
    package = module.partition(".")[0].lstrip("_")
    is_harmless = package in _HARMLESS_PACKAGES and full not in _HARMFUL and not module.startswith("numpy.random")
    return full, is_harmless or full in _HARMLESS


def _is_memoised(frame: FrameType) -> bool:
    return _memoised_around(frame) is not None


def _memoised_around(frame: FrameType | None) -> Any:
    """Return the function under `functools.cache` that a frame runs inside, if the cache will keep this result."""
    while frame is not None and frame.f_globals.get("__name__") != "shardwise.frontend.trace.tracer":
        found = frame.f_globals.get(frame.f_code.co_name)
        if type(found) is FunctionType:  # The trace may have wrapped it.
            found = vars(found).get("memoised")
        if type(found) is CACHED_FUNCTION and getattr(found.__wrapped__, "__code__", None) is frame.f_code:
            is_kept = found.cache_parameters()["maxsize"] != 0 and not holds_traced(list(frame.f_locals.values()))
            return found if is_kept else None
        frame = frame.f_back
    return None


_listeners: dict[int, Callable[[str], None]] = {}  # What gets the audit events of each thread that is tracing.


class _AuditEvents:
    """The audit hook is `getattr` on an instance of this class, so each event is looked up as an attribute.

    Python can never remove an audit hook, and raises an event even for every `id()`. So an event of no interest becomes
    a real attribute, and from then on runs no Python code.
    """

    def __getattr__(self, event: str) -> None:
        if not event.startswith(_AUDITED):
            setattr(self, event, None)
        elif (listener := _listeners.get(threading.get_ident())) is not None:
            listener(event)


@cache
def _add_audit_hook() -> None:
    sys.addaudithook(partial(getattr, _AuditEvents()))

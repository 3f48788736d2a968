"""Seeing which Python code runs in this thread, beside whatever debugger, profiler or coverage tool is at work.

Python has three kinds of hook for that, and there is a class here for each. They run at every function call of a trace,
so they share the observer's tables directly, and do as little as they can for code that was seen before.
"""

import importlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType
from typing import Any, NamedTuple

from shardwise.ir.recorder import Untraceable
from shardwise.source import is_standard_file, is_user_file

# What these run is no part of the step: a module's first import, and the handlers of a record that torch has logged.
_UNOBSERVED = vars(importlib)["_bootstrap"]._find_and_load.__code__, logging.Logger.callHandlers.__code__
_UNOBSERVED_IDS = frozenset(map(id, _UNOBSERVED))
_FREE_TOOLS = (4, 3, 5, 2, 1, 0)  # The tool ids of sys.monitoring to try. 4 and 3 are reserved for no kind of tool.
_WRITTEN_IN_C = (BuiltinFunctionType, MethodDescriptorType)


class Watch(NamedTuple):
    """What to do at every call of one function. `on_call` gets its frame, and `on_return` its result."""

    on_call: Callable[[FrameType], object] | None = None
    on_return: Callable[[Any], object] | None = None


class Observer:
    """Calls `on_code` with the frame of each piece of code, just before its first run. Imports do not count.

    If `sees_builtins`, then `on_builtin` is called just before each call of a function that is written in C. `on_error`
    is called for each exception that reaches the user's code, unless a debugger is in the way.
    """

    def __init__(self, on_code: Callable[[FrameType], object] | None = None) -> None:
        self._on_code = [] if on_code is None else [on_code]
        self.on_builtin: Callable[[FrameType, Any], object] = lambda frame, function: None
        self.on_error: Callable[[FrameType, BaseException], object] = lambda frame, error: None
        self._seen: dict[int, CodeType] = {}  # By id, since hashing code is slow.
        self._watches = {id(code): (code, Watch()) for code in _UNOBSERVED}
        self._scopes: dict[int, object] = {}  # By id, the globals of the code that ran, except torch's and ours.
        self._hook: _InterpreterHook | None = None
        self._unobserved_depth = 0  # How many calls of `_UNOBSERVED` code are running.
        self._pauses = 0
        self._error: BaseException | None = None  # What one of the callbacks has raised.

    def watch(self, code: CodeType, watch: Watch) -> None:
        """Report every call of this code to `watch`, and not to `on_code`. Call this before `observing`."""
        self._watches[id(code)] = code, watch

    @contextmanager
    def also_telling(self, on_code: Callable[[FrameType], object]) -> Iterator[None]:
        """Add a second `on_code` for the block. Code that has run before the block is reported once more."""
        self._seen.clear()
        self._on_code.append(on_code)
        try:
            yield
        finally:
            self._on_code.remove(on_code)

    @property
    def is_active(self) -> bool:
        """Whether what runs now is the observed code's own doing."""
        return self._hook is not None and not self._unobserved_depth and not self._pauses

    @property
    def sees_builtins(self) -> bool:
        """Whether the hook in use reports the calls of C functions."""
        return not isinstance(self._hook, _TraceHook)

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Observe this thread in the block, with the best hook that is free."""
        hook: _InterpreterHook
        if hasattr(sys, "monitoring"):
            hook = _MonitoringHook(self)
        elif sys.getprofile() is None:
            hook = _ProfileHook(self)
        else:
            hook = _TraceHook(self)
        self._hook = hook
        try:
            yield
        finally:
            self._hook = None
            was_intact = hook.remove()
        if self._error is not None:  # The step caught it.
            raise self._error
        if not was_intact:
            raise Untraceable("it starts or stops a Python profiler, which hides what it reads. Profile the call.")

    @property
    def paused(self) -> AbstractContextManager[None]:
        """A context in which nothing is observed.

        It is for torch's work on one operator, which is most of a trace's time and none of the step's own code.
        """
        return _Pause(self)

    def _called(self, frame: FrameType) -> None:
        """Handle the start of code that is watched, or has not been seen yet."""
        code = frame.f_code
        if id(code) in _UNOBSERVED_IDS:
            self._unobserved_depth += 1
        if self._unobserved_depth or self._pauses:
            return
        if is_user_file(code.co_filename) or is_standard_file(code.co_filename):
            self._scopes[id(frame.f_globals)] = frame.f_globals
        try:
            if id(code) in self._watches:
                _, watch = self._watches[id(code)]
                if watch.on_call is not None:
                    watch.on_call(frame)
            else:
                self._seen[id(code)] = code
                for on_code in self._on_code:
                    on_code(frame)
        except BaseException as error:
            self._error = error
            raise

    def _returned(self, code: CodeType, value: object) -> None:
        """Handle the end of code that is watched."""
        if id(code) in _UNOBSERVED_IDS:
            self._unobserved_depth -= 1
        elif not self._unobserved_depth and not self._pauses:
            _, watch = self._watches[id(code)]
            if watch.on_return is not None:
                watch.on_return(value)


class _Pause:
    """The context that `Observer.paused` gives. One object may be entered many times, also inside itself."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def __enter__(self) -> None:
        self._observer._pauses += 1
        if self._observer._pauses == 1 and self._observer._hook is not None:
            self._observer._hook.pause()

    def __exit__(self, *error: object) -> None:
        if self._observer._pauses == 1 and self._observer._hook is not None:
            self._observer._hook.resume()
        self._observer._pauses -= 1


class _InterpreterHook:
    """One way to get events from the interpreter. Creating an instance installs it."""

    def pause(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def remove(self) -> bool:
        """Uninstall the hook, and return whether it was in place all along."""
        raise NotImplementedError


class _MonitoringHook(_InterpreterHook):
    """Uses `sys.monitoring`, which has separate events for each tool. It exists from Python 3.12 on.

    Its events come from all threads. They are slow to switch off and on, so a pause only ignores them.
    """

    def __init__(self, observer: Observer) -> None:
        self._monitoring = monitoring = vars(sys)["monitoring"]
        self._tool = tool = next(tool for tool in _FREE_TOOLS if monitoring.get_tool(tool) is None)
        seen, watches = observer._seen, observer._watches
        thread = threading.get_ident()
        events = monitoring.events
        self._codes = [code for code, _ in watches.values()]  # Those that have events of their own.

        def started(code: CodeType, offset: int) -> None:
            if not observer._pauses and id(code) not in seen and threading.get_ident() == thread:
                observer._called(sys._getframe(1))
                if id(code) in seen and id(sys._getframe(1).f_globals) in observer._scopes:
                    self._codes.append(code)
                    monitoring.set_local_events(tool, code, events.CALL)

        def calling(code: CodeType, offset: int, function: object, first: object) -> None:
            if type(function) in _WRITTEN_IN_C and observer.is_active and threading.get_ident() == thread:
                is_unbound = type(function) is MethodDescriptorType and isinstance(first, function.__objclass__)
                observer.on_builtin(sys._getframe(1), function.__get__(first) if is_unbound else function)  # type: ignore[attr-defined]

        def raised(code: CodeType, offset: int, error: BaseException) -> None:
            if observer.is_active and threading.get_ident() == thread and is_user_file(code.co_filename):
                observer.on_error(sys._getframe(1), error)

        def ended(code: CodeType, offset: int, value: object) -> None:
            if id(code) in watches and not observer._pauses and threading.get_ident() == thread:
                observer._returned(code, value)

        self._callbacks = {events.PY_START: started, events.PY_RETURN: ended, events.PY_UNWIND: ended}
        self._callbacks |= {events.CALL: calling, events.RAISE: raised}
        monitoring.use_tool_id(tool, "shardwise")
        for event, callback in self._callbacks.items():
            monitoring.register_callback(tool, event, callback)
        for code in self._codes:
            monitoring.set_local_events(tool, code, events.PY_RETURN)
        monitoring.set_events(tool, events.PY_START | events.PY_UNWIND | events.RAISE)

    def remove(self) -> bool:
        self._monitoring.set_events(self._tool, 0)
        for code in self._codes:
            self._monitoring.set_local_events(self._tool, code, 0)
        for event in self._callbacks:
            self._monitoring.register_callback(self._tool, event, None)
        self._monitoring.free_tool_id(self._tool)
        return True


class _ProfileHook(_InterpreterHook):
    """Uses `sys.setprofile`. Before Python 3.12 that is the first choice, since debuggers and coverage use `settrace`.

    A profile function hears of no exceptions, so `settrace` is used for those if it is free.
    """

    def __init__(self, observer: Observer) -> None:
        seen, watches, scopes = observer._seen, observer._watches, observer._scopes

        def hook(frame: FrameType, event: str, value: object) -> None:
            if event == "call":
                if id(frame.f_code) not in seen:
                    observer._called(frame)
            elif event == "c_call":
                if id(frame.f_globals) in scopes and not observer._unobserved_depth and not observer._pauses:
                    observer.on_builtin(frame, value)
            elif event == "return" and id(frame.f_code) in watches:
                observer._returned(frame.f_code, value)

        def in_frame(frame: FrameType, event: str, value: Any) -> Any:
            if event == "exception" and observer.is_active and is_user_file(frame.f_code.co_filename):
                observer.on_error(frame, value[1])
            return in_frame

        def for_errors(frame: FrameType, event: str, value: object) -> Any:
            if id(frame.f_globals) not in scopes and id(frame.f_code) in seen:
                return None
            frame.f_trace_lines = False
            return in_frame

        self._function = hook
        self._is_intact = True
        self._for_errors = for_errors if sys.gettrace() is None else None
        self.resume()

    def pause(self) -> None:
        if sys.getprofile() is not self._function:
            self._is_intact = False
        if self._is_intact:
            sys.setprofile(None)
        if self._for_errors is not None and sys.gettrace() is self._for_errors:
            sys.settrace(None)

    def resume(self) -> None:
        if self._for_errors is not None and sys.gettrace() is None:
            sys.settrace(self._for_errors)
        if self._is_intact:
            sys.setprofile(self._function)

    def remove(self) -> bool:
        self.pause()
        return self._is_intact


class _TraceHook(_InterpreterHook):
    """Uses `sys.settrace`, for when a profiler is running. It cannot see the calls of C functions.

    A profiler that is written in C could not be put back afterwards. A debugger can, and still gets its events.
    """

    def __init__(self, observer: Observer) -> None:
        seen, watches, earlier = observer._seen, observer._watches, sys.gettrace()

        def until_return(frame: FrameType, event: str, value: object) -> Any:
            if event == "return":
                observer._returned(frame.f_code, value)
            return until_return

        def hook(frame: FrameType, event: Any, value: object) -> Any:
            if id(frame.f_code) not in seen:
                observer._called(frame)
            if id(frame.f_code) in watches:
                return until_return
            if earlier is None:
                return None
            local = earlier(frame, event, value)
            sys.settrace(hook)  # Coverage puts itself back whenever it is called.
            return local

        self._function = hook
        self._earlier = earlier
        sys.settrace(hook)

    def remove(self) -> bool:
        is_intact = sys.gettrace() is self._function
        if is_intact:
            sys.settrace(self._earlier)
        return is_intact

"""Seeing each attribute that is read, set or deleted on the instances of some classes, for the length of a trace.

The classes get a `__getattribute__`, a `__setattr__` and a `__delattr__` that tell a listener, and then do the usual.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

ACCESSORS = ("__getattribute__", "__setattr__", "__delattr__")

# Takes the object, the attribute's name, which of the ACCESSORS was used, and the code that used it.
AccessListener = Callable[[object, str, str, CodeType], None]

_IMMUTABLE_TYPE = 1 << 8  # A flag in `type.__flags__`.
_lock = threading.Lock()  # Threads may trace at the same time.
_listeners: list[AccessListener] = []
_users: Counter[type] = Counter()  # How many traces need the hooks of each class.


def can_hook(kind: type) -> bool:
    """Whether hooks can be put on a class, and would see every access."""
    # A metaclass may control assignments to its classes, as those of ctypes and pybind11 do.
    if kind.__flags__ & _IMMUTABLE_TYPE or type(kind).__setattr__ is not type.__setattr__:
        return False
    if any(name in vars(kind) and not is_hook(vars(kind)[name]) for name in ACCESSORS):
        return False
    # A base's own `__getattribute__` may read one name when it is asked for another.
    readers = (vars(base).get("__getattribute__") for base in kind.__mro__[:-1])
    return all(reader is None or is_hook(reader) for reader in readers)


def is_hook(value: object) -> bool:
    """Whether a class's member is one of our hooks."""
    return type(value) is FunctionType and value.__code__ is _HOOK_CODE


@contextmanager
def listening(kinds: Iterable[type], listener: AccessListener) -> Iterator[None]:
    """Tell `listener` of each access, from any thread, before it happens. `can_hook` must hold for all `kinds`."""
    kinds = set(kinds)
    with _lock:
        _listeners.append(listener)
        for kind in kinds:
            _users[kind] += 1
            for name in ACCESSORS:
                setattr(kind, name, _make_hook(kind, name))
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            for kind in kinds:
                _users[kind] -= 1
                if not _users[kind]:
                    del _users[kind]
                    for name in ACCESSORS:
                        type.__delattr__(kind, name)


def _make_hook(kind: Any, accessor: str) -> Callable[..., Any]:
    def hook(self: object, name: str, *value: object) -> Any:
        caller = sys._getframe(1).f_code
        if caller is not _HOOK_CODE:  # Otherwise a subclass's hook has reported it already.
            for listener in tuple(_listeners):
                listener(self, name, accessor, caller)
        return getattr(super(kind, self), accessor)(name, *value)

    return hook


_HOOK_CODE = _make_hook(object, "").__code__  # All hooks share it.

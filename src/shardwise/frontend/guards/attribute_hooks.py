"""Seeing each attribute that is read, set or deleted on the instances of some classes, for the length of a trace."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

ACCESSORS = ("__getattribute__", "__setattr__", "__delattr__")

Listener = Callable[[object, str, str, CodeType], None]  # Takes the object, the name, the accessor and who called it.

_IMMUTABLE_TYPE = 1 << 8
_lock = threading.Lock()  # Threads may trace at the same time.
_listeners: list[Listener] = []
_users: Counter[type] = Counter()


def can_hook(kind: type) -> bool:
    """Whether hooks would see every access. A class's own `__getattribute__` may read one name for another."""
    if (
        kind.__flags__ & _IMMUTABLE_TYPE or type(kind).__setattr__ is not type.__setattr__
    ):  # As for ctypes and pybind11.
        return False
    if any(name in vars(kind) and not is_hook(vars(kind)[name]) for name in ACCESSORS):
        return False
    readers = (vars(base).get("__getattribute__") for base in kind.__mro__[:-1])
    return all(reader is None or is_hook(reader) for reader in readers)


def is_hook(value: object) -> bool:
    return type(value) is type(_hook) and value.__code__ is _HOOK_CODE


@contextmanager
def listening(kinds: Iterable[type], listener: Listener) -> Iterator[None]:
    """Tell `listener` of each access, from any thread, before it happens. `can_hook` must hold for all `kinds`."""
    kinds = set(kinds)
    with _lock:
        _listeners.append(listener)
        for kind in kinds:
            _users[kind] += 1
            for name in ACCESSORS:
                setattr(kind, name, _hook(kind, name))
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


def _hook(kind: Any, accessor: str) -> Callable[..., Any]:
    def hook(self: object, name: str, *value: object) -> Any:
        caller = sys._getframe(1).f_code
        if caller is not _HOOK_CODE:  # A subclass's hook has reported it.
            for listener in tuple(_listeners):
                listener(self, name, accessor, caller)
        return getattr(super(kind, self), accessor)(name, *value)

    return hook


_HOOK_CODE = _hook(object, "").__code__

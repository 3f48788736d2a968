"""Arguments whose values are in another process."""

import copy
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from shardwise.capture.walk import MAX_ITEMS

_DEEPEST = 8


class RemoteArgument:
    """Base of the objects that stand, among a step's arguments, for the result of their `fetch`."""

    __slots__ = ()

    def fetch(self) -> "Future[Any]":
        raise NotImplementedError


def with_remote_values(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments, with each remote one, also within lists, tuples and dicts, replaced by its value."""
    if not RemoteArgument.__subclasses__():
        return args, kwargs
    futures: dict[RemoteArgument, Future[Any]] = {}
    _replaced((args, kwargs), lambda argument: futures.setdefault(argument, futures.get(argument) or argument.fetch()))
    return _replaced((args, kwargs), lambda argument: futures[argument].result()) if futures else (args, kwargs)


def _replaced(value: Any, replace: Callable[[RemoteArgument], object], depth: int = 0) -> Any:
    """Containers that hold nothing to replace stay the same objects."""
    if isinstance(value, RemoteArgument):
        return replace(value)
    if not isinstance(value, (list, tuple, dict)) or len(value) > MAX_ITEMS or depth > _DEEPEST:
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    changed = {key: new for key, old in items if (new := _replaced(old, replace, depth + 1)) is not old}
    if not changed:
        return value
    result: Any = list(value) if isinstance(value, tuple) else copy.copy(value)
    for key, new in changed.items():
        result[key] = new
    return getattr(type(value), "_make", type(value))(result) if isinstance(value, tuple) else result

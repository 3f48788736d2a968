"""Arguments whose values are in another process."""

import copy
from concurrent.futures import Future
from typing import Any

from shardwise.capture.walk import MAX_ITEMS

_DEEPEST = 8


class Promised:
    """Base of the objects that stand, among a step's arguments, for the result of their `fetch`."""

    __slots__ = ()

    def fetch(self) -> "Future[Any]":
        raise NotImplementedError


def with_promised_values(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments, with each `Promised` among them or in their lists, tuples and dicts replaced by its value."""
    if not Promised.__subclasses__():
        return args, kwargs
    futures: dict[Promised, Future[Any]] = {}
    _replaced((args, kwargs), lambda promised: futures.setdefault(promised, futures.get(promised) or promised.fetch()))
    return _replaced((args, kwargs), lambda promised: futures[promised].result()) if futures else (args, kwargs)


def _replaced(value: Any, replace: Any, depth: int = 0) -> Any:
    """Containers that hold nothing to replace stay the same objects."""
    if isinstance(value, Promised):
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

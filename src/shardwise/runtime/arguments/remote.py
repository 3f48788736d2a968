"""Arguments whose values are in another process."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from shardwise.frontend.guards.walk import MAX_ITEMS
from shardwise.trees import is_container, map_tree


class RemoteArgument:
    """Base of the objects that stand, among a step's arguments, for the result of their `fetch`."""

    __slots__ = ()

    def fetch(self) -> "Future[Any]":
        raise NotImplementedError


def with_remote_values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, with each remote one, also within lists, tuples and dicts, replaced by its value."""
    if not RemoteArgument.__subclasses__():
        return args, kwargs
    futures: dict[RemoteArgument, Future[Any]] = {}

    def replaced(replace: Callable[[RemoteArgument], object]) -> Any:
        return map_tree(
            (args, kwargs),
            lambda _, leaf: replace(leaf) if isinstance(leaf, RemoteArgument) else leaf,
            lambda value: is_container(value) and len(value) <= MAX_ITEMS,
            shares=True,
        )

    replaced(lambda argument: futures.setdefault(argument, futures.get(argument) or argument.fetch()))
    return replaced(lambda argument: futures[argument].result()) if futures else (args, kwargs)

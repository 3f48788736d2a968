"""Arguments whose values are in another process, such as remote references. They are fetched before a call."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from shardwise.frontend.guards.kinds import MAX_ITEMS
from shardwise.trees import is_container, map_tree


class RemoteArgument:
    """Base class of objects that a step receives as the result of their `fetch`, rather than as themselves."""

    __slots__ = ()

    def fetch(self) -> "Future[Any]":
        """Start to fetch the value."""
        raise NotImplementedError


def with_remote_values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Replace each remote argument with its value, also within lists, tuples and dicts."""
    if not RemoteArgument.__subclasses__():  # `shardwise.remote` has not been imported.
        return args, kwargs
    futures: dict[RemoteArgument, Future[Any]] = {}

    def replaced(replace: Callable[[RemoteArgument], object]) -> Any:
        return map_tree(
            (args, kwargs),
            lambda _, leaf: replace(leaf) if isinstance(leaf, RemoteArgument) else leaf,
            lambda value: is_container(value) and len(value) <= MAX_ITEMS,
            shares=True,
        )

    def start_fetching(argument: RemoteArgument) -> RemoteArgument:
        if argument not in futures:
            futures[argument] = argument.fetch()
        return argument

    replaced(start_fetching)  # All fetches start before the first is waited for.
    if not futures:
        return args, kwargs
    return replaced(lambda argument: futures[argument].result())

"""Walks and maps trees: nested lists, tuples and dicts."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

KeyPath = tuple[Any, ...]  # The keys and indices that lead from the root of a tree to a value.
Change = Callable[[KeyPath, Any], Any]  # Takes a leaf's path and the leaf, and returns its replacement.

_CONTAINERS = (list, tuple, dict)


def is_container(value: object) -> bool:
    return isinstance(value, _CONTAINERS)


def entries_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """Return a mapping's items with their keys, or a sequence's with their indices."""
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def maker_of(kind: type) -> Callable[[list[Any]], Any]:
    """Return the function that makes a sequence of this class from a list of items. It works for named tuples too."""
    return getattr(kind, "_make", kind)


def rebuilt(container: object, items: list[Any]) -> Any:
    """Return a container of the same class, and with the same keys, that holds `items` instead."""
    if not isinstance(container, Mapping):
        return maker_of(type(container))(items)
    result: Any = copy.copy(container)
    for key, item in zip(list(container), items, strict=True):
        result[key] = item
    return result


def map_tree(
    tree: object,
    change: Change,
    is_branch: Callable[[Any], bool] = is_container,
    path: KeyPath = (),
    *,
    shares: bool = False,
) -> Any:
    """Return a copy of the tree with `change` applied to each leaf. Containers keep their classes.

    A container that is met again inside itself counts as a leaf. With `shares`, a container in which nothing has
    changed is returned itself, and not copied.
    """
    return _mapped(tree, change, is_branch, path, shares, ())


def _mapped(
    value: object,
    change: Change,
    is_branch: Callable[[Any], bool],
    path: KeyPath,
    shares: bool,
    within: tuple[int, ...],
) -> Any:
    """The recursion of `map_tree`. `within` has the ids of the enclosing containers.

    It is not a closure, since one that calls itself would keep the leaves alive until the next garbage collection.
    """
    if id(value) in within or not is_branch(value):
        return change(path, value)
    pairs = [
        (item, _mapped(item, change, is_branch, (*path, key), shares, (*within, id(value))))
        for key, item in entries_of(value)
    ]
    if shares and all(old is new for old, new in pairs):
        return value
    return rebuilt(value, [new for _, new in pairs])


# Operators' arguments are walked at every node of every graph, so the functions below are built for speed.
# They keep no paths and expect no cycles.


def leaves(tree: object) -> Iterator[Any]:
    """Yield every value in the tree that is not a container, in order."""
    if isinstance(tree, _CONTAINERS):
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, _CONTAINERS):
                yield from leaves(item)
            else:
                yield item
    else:
        yield tree


def instances_in(container: Any, kind: type) -> list[Any]:
    """List the instances of `kind` in a container, at any depth."""
    found = []
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += instances_in(item, kind)
    return found


def map_leaves(tree: object, kind: type | tuple[type, ...], convert: Callable[[Any], Any]) -> Any:
    """Return a copy of the tree with `convert` applied to every instance of `kind`.

    Lists and dicts come back as plain ones. A subclass of tuple, such as a named tuple, is not looked into.
    """
    if isinstance(tree, kind):
        return convert(tree)
    if (is_tuple := type(tree) is tuple) or isinstance(tree, list):
        items = []
        for item in tree:
            if isinstance(item, kind):
                items.append(convert(item))
            else:
                items.append(map_leaves(item, kind, convert) if isinstance(item, _CONTAINERS) else item)
        return tuple(items) if is_tuple else items
    if isinstance(tree, dict):
        return {name: map_leaves(item, kind, convert) for name, item in tree.items()} if tree else {}
    return tree

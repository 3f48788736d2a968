"""Walking nested lists, tuples and dicts."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

KeyPath = tuple[Any, ...]
Change = Callable[[KeyPath, Any], Any]

_CONTAINERS = (list, tuple, dict)


def is_container(value: object) -> bool:
    return isinstance(value, _CONTAINERS)


def entries_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """A mapping's items by key, or a sequence's by index."""
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def maker_of(kind: type) -> Callable[[list[Any]], Any]:
    """What makes a sequence of this class, a named tuple too, from a list of items."""
    return getattr(kind, "_make", kind)


def rebuilt(container: object, items: list[Any]) -> Any:
    """A container of the same class, and with the same keys, around other items."""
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
    """A copy with each leaf changed. A branch within itself is a leaf. If it `shares`, unchanged ones are kept."""
    return _mapped(tree, change, is_branch, path, shares, ())


def _mapped(
    value: object,
    change: Change,
    is_branch: Callable[[Any], bool],
    path: KeyPath,
    shares: bool,
    within: tuple[int, ...],
) -> Any:
    """Not a closure, since one that calls itself would keep the leaves alive until the next collection."""
    if id(value) in within or not is_branch(value):
        return change(path, value)
    pairs = [
        (item, _mapped(item, change, is_branch, (*path, key), shares, (*within, id(value))))
        for key, item in entries_of(value)
    ]
    return value if shares and all(old is new for old, new in pairs) else rebuilt(value, [new for _, new in pairs])


# Operators' arguments are walked at every node of every graph, so these keep no paths and expect no cycles.


def leaves(tree: object) -> Iterator[Any]:
    if isinstance(tree, _CONTAINERS):
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, _CONTAINERS):
                yield from leaves(item)
            else:
                yield item
    else:
        yield tree


def instances_in(container: Any, kind: type) -> list[Any]:
    found = []
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += instances_in(item, kind)
    return found


def map_leaves(tree: object, kind: type | tuple[type, ...], convert: Callable[[Any], Any]) -> Any:
    """A copy of plain containers, with `convert` applied to every instance of `kind`."""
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

"""Walking nested state, and naming each leaf with a flat key as torch.distributed.checkpoint does."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise import trees
from shardwise.io.stored import StoredTensor
from shardwise.trees import KeyPath as KeyPath

TENSORS = (torch.Tensor, StoredTensor)


def key_of(path: KeyPath) -> str:
    """Return the flat key of a path, such as "optimizer.state.0.step"."""
    return ".".join(map(str, path))


def map_tree(tree: object, path: KeyPath, change: Callable[[KeyPath, Any], Any]) -> Any:
    """Return a copy of the tree with `change` applied to each leaf. Every leaf's path starts with `path`.

    A list or tuple that holds no tensor and no dict counts as one leaf.
    """
    return _map(tree, path, change, _is_branch)


def fill_tree(outline: object, path: KeyPath, leaf_at: Callable[[KeyPath], Any]) -> Any:
    """Rebuild a tree from the outline that `map_tree` made by putting None in place of each leaf.

    Any list that was a leaf has become None too, so every list in the outline is a branch.
    """
    return _map(outline, path, lambda path, _: leaf_at(path), lambda value: value is not None)


def _map(tree: Any, path: KeyPath, change: Callable[[KeyPath, Any], Any], is_branch: Callable[[Any], bool]) -> Any:
    def with_text_keys(keys: KeyPath, leaf: object) -> Any:
        """Call `change` with the leaf's path as torch writes it: ints for a list's items, text for a dict's."""
        named, branch = list(path), tree
        for key in keys:
            named.append(str(key) if isinstance(branch, dict) else key)
            branch = branch[key]
        return change(tuple(named), leaf)

    return trees.map_tree(tree, with_text_keys, is_branch)


def leaves_of(tree: object, name: str) -> dict[str, Any]:
    """Return the tree's leaves by their flat keys, which start with `name`."""
    found: dict[str, Any] = {}

    def note(path: KeyPath, leaf: object) -> None:
        if (key := key_of(path)) in found:
            raise ValueError(f"two entries would both have the key {key!r}. Rename one of them.")
        found[key] = leaf

    map_tree(tree, (name,), note)
    return found


def tensors_of(tree: object, name: str) -> dict[str, Any]:
    """Like `leaves_of`, but only the tensors, both live and stored."""
    return {key: leaf for key, leaf in leaves_of(tree, name).items() if isinstance(leaf, TENSORS)}


def _is_branch(value: object) -> bool:
    if isinstance(value, TENSORS):
        return False
    if isinstance(value, (list, tuple)):
        return any(isinstance(item, TENSORS) or _is_branch(item) for item in value)
    return isinstance(value, dict)

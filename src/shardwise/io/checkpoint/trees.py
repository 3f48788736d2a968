"""Nested state as flat keys, named as torch.distributed.checkpoint names them."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise import trees
from shardwise.io.stored import StoredTensor
from shardwise.trees import KeyPath as KeyPath

TENSORS = (torch.Tensor, StoredTensor)


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def map_tree(tree: object, path: KeyPath, change: Callable[[KeyPath, Any], Any]) -> Any:
    """A copy with each leaf changed. A list or tuple that holds no tensor and no dict is one leaf."""
    return _map(tree, path, change, _is_branch)


def fill_tree(outline: object, path: KeyPath, leaf_at: Callable[[KeyPath], Any]) -> Any:
    """The reverse of a `map_tree` that left None for each leaf. So here every list is a branch."""
    return _map(outline, path, lambda path, _: leaf_at(path), lambda value: value is not None)


def _map(tree: Any, path: KeyPath, change: Callable[[KeyPath, Any], Any], is_branch: Callable[[Any], bool]) -> Any:
    def with_text_keys(keys: KeyPath, leaf: object) -> Any:
        """torch names a list's items by number, and a dict's by text."""
        named, branch = list(path), tree
        for key in keys:
            named.append(str(key) if isinstance(branch, dict) else key)
            branch = branch[key]
        return change(tuple(named), leaf)

    return trees.map_tree(tree, with_text_keys, is_branch)


def leaves_of(tree: object, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def note(path: KeyPath, leaf: object) -> None:
        if (key := key_of(path)) in found:
            raise ValueError(f"two entries would both have the key {key!r}. Rename one of them.")
        found[key] = leaf

    map_tree(tree, (name,), note)
    return found


def tensors_of(tree: object, name: str) -> dict[str, Any]:
    return {key: leaf for key, leaf in leaves_of(tree, name).items() if isinstance(leaf, TENSORS)}


def _is_branch(value: object) -> bool:
    if isinstance(value, TENSORS):
        return False
    if isinstance(value, (list, tuple)):
        return any(isinstance(item, TENSORS) or _is_branch(item) for item in value)
    return isinstance(value, dict)

"""Takes snapshots of several tensors at once, such that tensors that overlap in memory still do when restored.

That keeps weights tied that are separate tensors over one storage, such as a parameter and its transpose. It applies to
tensors that have no gaps between their elements and no autograd history. Any other tensor travels on its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.remote.tensors import restore, snapshot

_ALIGNMENT = 16  # The size of the widest dtype, so that shared bytes can be viewed as any.


class TensorAlias(NamedTuple):
    """Takes the place of a tensor's snapshot, and says where the tensor lies in a snapshot of shared bytes."""

    shared: int  # The index of that snapshot.
    start: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def share_storage(tensors: Sequence[Tensor]) -> bool:
    """Return whether any two of these tensors have the same storage."""
    return len(tensors) > 1 and len({tensor.untyped_storage().data_ptr() for tensor in tensors}) < len(tensors)


def snapshot_all(tensors: Sequence[Tensor]) -> list[Any]:
    """Return a snapshot or a `TensorAlias` for each tensor, followed by the snapshots that the aliases refer to."""
    aliases: dict[int, TensorAlias] = {}
    shared: list[Any] = []
    groups = _overlapping_groups(tensors) if share_storage(tensors) else []
    for group in groups:
        first = tensors[group[0]]
        start = _start_of(first) - _start_of(first) % _ALIGNMENT
        end = max(_start_of(tensors[index]) + tensors[index].nbytes for index in group)
        for index in group:
            tensor = tensors[index]
            aliases[index] = TensorAlias(
                shared=len(tensors) + len(shared),
                start=_start_of(tensor) - start,
                nbytes=tensor.nbytes,
                dtype=tensor.dtype,
                shape=tuple(tensor.shape),
                strides=tensor.stride(),
            )
        memory = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
        shared.append(snapshot(memory[start:end]))
    return [aliases.get(index) or snapshot(tensor) for index, tensor in enumerate(tensors)] + shared


def restore_one(snapshots: Sequence[Any], index: int, restored: dict[int, Tensor]) -> Tensor:
    """Restore the tensor at `index` in the result of `snapshot_all`. `restored` keeps shared bytes between calls."""
    alias = snapshots[index]
    if not isinstance(alias, TensorAlias):
        return restore(*alias)
    if alias.shared not in restored:
        restored[alias.shared] = restore(*snapshots[alias.shared])
    elements = restored[alias.shared][alias.start : alias.start + alias.nbytes].view(alias.dtype)
    return elements.as_strided(alias.shape, alias.strides).detach()


def _overlapping_groups(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Return the indices of each group of two or more tensors that overlap, ordered by their addresses."""
    candidates = [index for index, tensor in enumerate(tensors) if _can_share(tensor)]
    candidates.sort(key=lambda index: (_storage_of(tensors[index]), _start_of(tensors[index])))
    groups: list[list[int]] = []
    storage, end = None, 0
    for index in candidates:
        tensor = tensors[index]
        if _storage_of(tensor) != storage or _start_of(tensor) >= end:
            groups.append([])
            storage, end = _storage_of(tensor), 0
        groups[-1].append(index)
        end = max(end, _start_of(tensor) + tensor.nbytes)
    return [group for group in groups if len(group) > 1]


def _can_share(tensor: Tensor) -> bool:
    """Return whether the tensor has no autograd history, and its elements fill one stretch of memory."""
    if tensor.grad_fn is not None or not tensor.data_ptr() or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def _storage_of(tensor: Tensor) -> tuple[str, int, int]:
    storage = tensor.untyped_storage()
    return str(tensor.device), storage.data_ptr(), storage.nbytes()


def _start_of(tensor: Tensor) -> int:
    """Return the tensor's offset within its storage, in bytes."""
    return int(tensor.storage_offset()) * tensor.element_size()

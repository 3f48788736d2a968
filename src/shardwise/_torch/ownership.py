"""Finding out what else can reach a tensor's memory: views, autograd graphs and NumPy arrays."""

import gc
import sys
from typing import Any

import torch


def owns_its_memory(tensor: Any) -> bool:
    """Whether nothing but this Python object holds the tensor or its memory: no view, graph, `.grad` or array."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor._use_count() != 1:
        return False
    return bool(tensor.untyped_storage().resizable()) and storage_users(tensor) == 1


def storage_id(tensor: Any) -> int | None:
    """Return a number that all tensors on one storage share, or None unless it is a plain, strided tensor."""
    if not isinstance(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunction():
        if not torch._C._has_storage(tensor) or tensor.is_nested or tensor.is_quantized:
            return None
        return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]


def storage_users(tensor: Any) -> int:
    """Count the tensors on this one's storage, including itself and those that only C++ holds."""
    if storage_id(tensor) is None:
        return 1
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # `storage` is a user too.


def tensors_on_storages(groups: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Find all Python tensors that share memory with the given ones. Each group has the known tensors of one storage.

    Storages that have no further users are left out. Torch keeps no list of a storage's tensors, so this asks the
    garbage collector, which takes tens of milliseconds.
    """
    users = {storage_id(group[0]): count for group in groups if (count := storage_users(group[0])) > len(group)}
    if not users:
        return []
    kinds = {torch.Tensor, torch.nn.Parameter, *(type(tensor) for group in groups for tensor in group)}

    def search() -> list[torch.Tensor]:
        return [each for each in gc.get_referrers(*kinds) if type(each) in kinds and storage_id(each) in users]

    found = search()
    if len(found) < sum(users.values()) and gc.get_freeze_count():
        gc.unfreeze()  # It hides objects from the search. Freezing again would keep today's garbage for ever.
        found = search()
    return found


def held_by_arrays(groups: dict[int, list[Any]], known: set[int]) -> set[int]:
    """Return the ids of the tensors in `groups` that a NumPy array holds. Those in `known` are not considered.

    `numpy()` forbids resizing the storage, and makes a tensor for the array to hold. The garbage collector cannot see
    arrays. So that tensor is one that no container, no frame and no C++ code is seen to hold.
    """
    suspects = tuple(
        tensor
        for group in groups.values()
        if storage_id(group[0]) is not None and not group[0].untyped_storage().resizable()
        for tensor in group
        if id(tensor) not in known and tensor._use_count() == 1
    )
    if not suspects:
        return set()
    unseen, ours = set(map(id, suspects)), {id(suspects), *map(id, groups.values())}
    for holder in gc.get_referrers(*suspects):
        if id(holder) not in ours:
            unseen.difference_update(map(id, gc.get_referents(holder)))
    if not unseen:
        return unseen
    for innermost in sys._current_frames().values():
        frame: Any = innermost
        while frame is not None:
            unseen.difference_update(map(id, list(frame.f_locals.values())))
            frame = frame.f_back
    return unseen

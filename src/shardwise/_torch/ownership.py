"""Who else can reach a tensor's memory."""

from typing import Any

import torch


def owns_its_memory(tensor: Any) -> bool:
    """Whether nothing but this Python object holds the tensor or its memory: no view, graph, `.grad` or array."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor._use_count() != 1:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2  # The tensor's, and `storage`.

"""Tensors whose values `torch.save` fetches only when it writes them, one at a time."""

from collections import OrderedDict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor


class LateStorage(torch.UntypedStorage):
    """It is on the meta device, so `torch.save` asks for `cpu()` just before it writes the bytes."""

    read: Callable[[], Tensor]

    def cpu(self) -> Any:
        return self.read().untyped_storage()


def _no_hooks() -> dict[int, Any]:
    return OrderedDict()


def can_be_saved_late(tensor: Tensor, pickling_frame: FrameType) -> bool:
    """Any other caller of `__reduce_ex__`, such as `copy.copy`, would take a late storage for a meta one."""
    is_saving = pickling_frame.f_code is torch.serialization._save.__code__
    return is_saving and tensor.dtype in torch.storage._dtype_to_storage_type_map()


def late_storage(nbytes: int, read: Callable[[], Tensor]) -> LateStorage:
    storage = LateStorage(nbytes, device="meta")
    storage.read = read
    return storage


def reduced_late(tensor: Tensor, storage: LateStorage, attributes: dict[str, Any]) -> Any:
    """What `__reduce_ex__` gives for a dense CPU tensor like this one."""
    if isinstance(tensor, torch.nn.Parameter):
        parts = tensor.detach(), tensor.requires_grad, _no_hooks()
        if attributes:
            return torch._utils._rebuild_parameter_with_state, (*parts, attributes)
        return torch._utils._rebuild_parameter, parts
    typed: Any = torch.storage.TypedStorage(wrap_storage=storage, dtype=tensor.dtype, _internal=True)
    typed._fake_device = torch.device("cpu")  # The device that the file names.
    arguments = typed, 0, tuple(tensor.shape), tensor.stride(), tensor.requires_grad, _no_hooks()
    if attributes:
        return torch._tensor._rebuild_from_type_v2, (torch._utils._rebuild_tensor_v2, Tensor, arguments, attributes)
    return torch._utils._rebuild_tensor_v2, arguments

"""Letting `torch.save` fetch a sharded tensor's values only when it writes them, so that one is whole at a time."""

from collections import OrderedDict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor


class LateStorage(torch.UntypedStorage):
    """A storage that calls `read` for its bytes.

    It is on the meta device, so `torch.save` calls its `cpu()` just before it writes them.
    """

    read: Callable[[], Tensor]

    def cpu(self) -> Any:
        return self.read().untyped_storage()


def _no_hooks() -> dict[int, Any]:
    return OrderedDict()


def can_be_saved_late(tensor: Tensor, pickling_frame: FrameType) -> bool:
    """Whether the frame that is pickling this tensor is `torch.save`'s own.

    Any other caller of `__reduce_ex__`, such as `copy.copy`, would take a `LateStorage` for a meta storage.
    """
    is_saving = pickling_frame.f_code is torch.serialization._save.__code__
    return is_saving and tensor.dtype in torch.storage._dtype_to_storage_type_map()


def late_storage(nbytes: int, read: Callable[[], Tensor]) -> LateStorage:
    """Make a storage of this size whose bytes are those of the tensor that `read` returns."""
    storage = LateStorage(nbytes, device="meta")
    storage.read = read
    return storage


def reduced_late(tensor: Tensor, storage: LateStorage, attributes: dict[str, Any]) -> Any:
    """Return what `__reduce_ex__` would for a dense CPU tensor like this one, with its values in `storage`."""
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

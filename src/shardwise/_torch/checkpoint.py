"""Private names of torch.distributed.checkpoint, which is slow to import, and of the pickles that torch writes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

# The functions that a pickle calls for a tensor. `torch.load(weights_only=True)` lets any file call them too.
TENSOR_MAKERS: dict[str, Callable[..., Any]] = {
    f"{function.__module__}.{function.__name__}": function
    for function in (
        torch._utils._rebuild_tensor,
        torch._utils._rebuild_tensor_v2,
        torch._utils._rebuild_tensor_v3,
        torch._utils._rebuild_parameter,
        torch._utils._rebuild_qtensor,
        torch._utils._rebuild_sparse_tensor,
        torch._utils._rebuild_nested_tensor,
        torch._utils._rebuild_meta_tensor_no_storage,
        torch._utils._rebuild_wrapper_subclass,
        torch.serialization._get_layout,
    )
}
# What devices without storages, such as XLA, write. Its arguments begin with a tensor on the CPU.
TENSOR_MAKERS["torch._utils._rebuild_device_tensor_from_cpu_tensor"] = lambda tensor, dtype, *_: tensor.to(dtype)
# These two set attributes of the file's choice, so the unpickler does their work itself.
TENSOR_WITH_STATE = "torch._tensor._rebuild_from_type_v2"  # Takes a maker, a class, the maker's arguments, a state.
PARAMETER_WITH_STATE = "torch._utils._rebuild_parameter_with_state"  # Takes data, requires_grad, hooks, a state.

# All that `.metadata` is made of, but for dtypes, sizes and paths.
METADATA_CLASSES: tuple[type, ...] = (
    *(metadata.Metadata, metadata.StorageMeta, metadata.MetadataIndex, _StorageInfo, metadata.BytesStorageMetadata),
    *(metadata.TensorStorageMetadata, metadata.TensorProperties, metadata.ChunkStorageMetadata),
)
METADATA_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING": metadata._MEM_FORMAT_ENCODING,
}


def storage_info(file: str, offset: int, length: int) -> Any:
    """Make the entry of `.metadata` that says where a record is: `relative_path`, `offset` and `length`."""
    return _StorageInfo(file, offset, length)


def dtype_of_storage_class(name: str) -> torch.dtype:
    """Return the dtype of a storage class such as `FloatStorage`, which is how a pickle names it."""
    if name == "UntypedStorage":
        return torch.uint8
    dtype: torch.dtype = torch.storage._get_dtype_from_pickle_storage_type(name)
    return dtype


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    """Wrap a storage in the form that the functions in `TENSOR_MAKERS` take."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def validate_sparse_tensors() -> None:
    """Check the sparse tensors that unpickling has made. Torch keeps them alive until this is called."""
    torch._utils._validate_loaded_sparse_tensors()

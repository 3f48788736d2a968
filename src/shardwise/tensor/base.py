"""The base class of tensors that have a whole tensor's shape, while this rank holds only some boxes of it.

A box is a rectangular part of the whole tensor.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.subclass import lend_memory, no_torch_function
from shardwise.errors import Error
from shardwise.ir.layout.layout import Shape

_READS_MEMORY = "Code that reads memory directly, as safetensors and save_pretrained do,"


class DistributedTensorBase(Tensor):
    """A tensor subclass with no memory of its own, which guards the methods that expose memory.

    Code that reads raw memory gets an error, unless a subclass overrides `raw` to give it a plain tensor. The class
    also has the methods by which `torch.distributed.checkpoint` saves and loads a split tensor.
    """

    __torch_function__ = no_torch_function

    def refusal(self, what: str) -> Error:
        """Return the error for code that needs the whole tensor and cannot have it. `what` names that code."""
        raise NotImplementedError

    def boxes(self) -> list[tuple[Shape, Tensor]]:
        """Return each box that this rank holds, as its offset in the whole tensor and a view of its memory."""
        raise NotImplementedError

    def memory(self) -> Tensor:
        """Return a plain copy with the same strides, for when this tensor is assigned to a plain tensor's `.data`."""
        raise self.refusal("Assigning to another tensor's .data")

    def raw(self, what: str) -> Tensor:
        """Return a plain tensor to use in place of this one, in code that reads memory. `what` names that code."""
        raise self.refusal(what)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.raw("Saving or pickling").__reduce_ex__(protocol)

    def tolist(self) -> Any:
        raise self.refusal("tolist()")

    def numpy(self, *, force: bool = False) -> Any:
        return self.raw("numpy()").numpy(force=force)

    def untyped_storage(self) -> Any:
        return self.raw(_READS_MEMORY).untyped_storage()

    storage = untyped_storage

    def data_ptr(self) -> Any:
        # Torch's asynchronous checkpoints recognise a tensor like this by its null pointer. Others would follow it.
        is_torchs = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.")
        return 0 if is_torchs else self.raw(_READS_MEMORY).data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.raw("DLPack").__dlpack__(*args, **kwargs)

    # What torch.distributed.checkpoint asks of a split tensor. That package is slow to import.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(offset), box.shape) for offset, box in self.boxes()]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return dict(self.boxes())[tuple(index.offset)]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]


@lend_memory
def _memory_for(tensor: Tensor, source: Tensor) -> Tensor | None:
    """Give the memory for `tensor.data = source`, if that assigns one of our tensors to a plain one."""
    if isinstance(source, DistributedTensorBase) and not isinstance(tensor, DistributedTensorBase):
        return source.memory()
    return None

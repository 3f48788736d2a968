"""What one rank holds of any kind of tensor, as boxes: rectangular parts of the whole.

Checkpoints know nothing else about how a tensor is split.
"""

from typing import Any

from torch import Tensor

from shardwise.errors import Error
from shardwise.ir.layout.layout import Shape
from shardwise.tensor.base import DistributedTensorBase
from shardwise.tensor.dtensors import is_dtensor


def is_whole(tensor: Tensor) -> bool:
    """Whether this rank holds all of the tensor. Every kind of split tensor has the method that this looks for."""
    return not hasattr(tensor, "__create_chunk_list__")


def boxes_of(tensor: Any) -> list[tuple[Shape, Tensor]]:
    """Return each box that this rank holds, as its offset in the whole tensor and a view of its memory.

    There may be none, and none is empty. Other libraries' split tensors, such as DTensors, take part through the two
    methods that `torch.distributed.checkpoint` asks them for.
    """
    if isinstance(tensor, DistributedTensorBase):
        boxes = tensor.boxes()
    elif hasattr(tensor, "__create_chunk_list__"):
        from torch.distributed.checkpoint.metadata import MetadataIndex

        if is_dtensor(tensor) and any(entry.is_partial() for entry in tensor.placements):
            raise Error(f"a DTensor placed as {tensor.placements} holds a partial sum. Redistribute it first.")
        boxes = [
            (tuple(chunk.offsets), tensor.__get_tensor_shard__(MetadataIndex("", chunk.offsets, index)).detach())
            for index, chunk in enumerate(tensor.__create_chunk_list__())
        ]
    else:
        boxes = [((0,) * tensor.ndim, tensor.detach())]
    return [(offset, view) for offset, view in boxes if view.numel()]

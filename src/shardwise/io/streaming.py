"""Writing a sharded state dict to a safetensors file, with only one tensor gathered at a time."""

from collections.abc import Hashable, Mapping
from pathlib import Path

from torch import Tensor

from shardwise.io.safetensors import SafetensorsWriter
from shardwise.quantised.parts import payload_of
from shardwise.tensor.gather import gather, is_split
from shardwise.tensor.sharded import ShardedTensor


def stream_state_dict(state: Mapping[str, Tensor], path: Path) -> None:
    """Write the file from this rank alone. Of tied tensors only the first is written, as Accelerate does."""
    first_keys: dict[Hashable, str] = {}
    for key, tensor in state.items():
        first_keys.setdefault(memory_key(tensor), key)
    tensors = {key: state[key] for key in first_keys.values()}
    writer = SafetensorsWriter({path: tensors}, has_state_dict_keys=True)
    writer.start()
    for key, tensor in tensors.items():
        writer.write({key: gather(tensor)})
    writer.finish()


def memory_key(tensor: Tensor) -> Hashable:
    """Return a value that is equal for two tensors only if they are tied, that is, are one view of the same memory."""
    tensor = payload_of(tensor)
    if type(tensor) is ShardedTensor:
        return tensor.memory_id()
    if is_split(tensor) or not tensor.numel():  # These have no address that tells them apart.
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride()

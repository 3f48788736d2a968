"""Takes a snapshot of a dense tensor's memory that can be pickled, and restores a tensor from one."""

import ctypes
from pickle import PickleBuffer
from typing import Any

import torch
from torch import Tensor

from shardwise.remote.buffers import new_buffer

LARGE_BYTES = 2**16  # Data of at least this size travels outside the pickle, in ZeroMQ frames of its own.
# Small tensors are copied through ctypes, which keeps the GIL. Torch would release it, and it is slow to get back.
_Memory: Any = ctypes.c_char * LARGE_BYTES
_CPU = torch.device("cpu")
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def is_dense(tensor: Tensor) -> bool:
    """Return whether `snapshot` can take this tensor: whether it is a plain strided tensor or parameter with data."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def snapshot(tensor: Tensor) -> tuple[Any, ...]:
    """Copy a tensor's data, and return the arguments for `restore`.

    Of a view, only its own elements are copied, in the order that they have in memory.
    """
    size = tensor.nbytes
    device = None if tensor.is_cpu else tensor.device.type
    dtype, shape = _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
    if size >= LARGE_BYTES:
        data = PickleBuffer(new_buffer(size))
        strides = torch.empty_like(tensor, device="meta").stride()
        restore(data, dtype, shape, strides, None).copy_(tensor.detach())
        return data, dtype, shape, strides, device
    if device or not (tensor.is_contiguous() and tensor.data_ptr()) or tensor.is_conj() or tensor.is_neg():
        tensor = torch.empty_like(tensor, device=_CPU).copy_(tensor.detach())
    return _Memory.from_address(tensor.data_ptr())[:size], dtype, shape, tensor.stride(), device


def restore(data: object, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], device: str | None) -> Tensor:
    """Return the tensor that a snapshot describes.

    An accelerator's tensor goes to this process's current device of that kind, or stays on the CPU if there is none.
    """
    if isinstance(data, bytes):
        tensor = torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device=_CPU)
        _Memory.from_address(tensor.data_ptr()).raw = data
    else:
        tensor = torch.frombuffer(data, dtype=_DTYPES[dtype]).as_strided(shape, strides).detach()
    return tensor.to(device) if device and torch.get_device_module(device).is_available() else tensor

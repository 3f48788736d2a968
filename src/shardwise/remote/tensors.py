"""A snapshot of a dense tensor's memory, and a tensor from one."""

import ctypes
from pickle import PickleBuffer
from typing import Any

import numpy as np
import torch
from torch import Tensor

LARGE_BYTES = 2**16  # From here on, data travels in a frame of its own.
_KEPT_IN_FRAME_BYTES = 2**20
# A frame arrives 8 bytes off the alignment that kernels need, behind ZeroMQ's own header.
_LEAD_BYTES, _ALIGNMENT = 8, 16
_CPU = torch.device("cpu")
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def is_dense(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def snapshot(tensor: Tensor) -> tuple[Any, ...]:
    """The arguments of `restore`. A view gives only its own elements, in the order that they have in memory."""
    plain, size = tensor, tensor.nbytes
    if not tensor.is_contiguous() or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        plain = torch.empty_like(tensor, device=_CPU).copy_(tensor.detach())
    if size and not plain.data_ptr():  # Such as the zeros that autograd makes without memory.
        plain = plain.detach().clone()
    data: bytes | PickleBuffer
    if size < LARGE_BYTES:
        data = ctypes.string_at(plain.data_ptr(), size)
    else:
        memory = np.empty(_LEAD_BYTES + size, np.uint8)  # NumPy asks for huge pages, which fill much faster.
        memory[:_LEAD_BYTES] = 0
        ctypes.memmove(memory.ctypes.data + _LEAD_BYTES, plain.data_ptr(), size)
        data = PickleBuffer(memory.data)
    device = None if tensor.is_cpu else tensor.device.type
    return data, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), plain.stride(), device


def restore(data: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], device: str | None) -> Tensor:
    """An accelerator's tensor goes to this process's current device of that kind, or stays on the CPU without one."""
    if isinstance(data, bytes):
        tensor = torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device=_CPU)
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    else:
        flat = torch.frombuffer(data, dtype=_DTYPES[dtype], offset=_LEAD_BYTES)
        if flat.nbytes < _KEPT_IN_FRAME_BYTES or flat.data_ptr() % _ALIGNMENT:
            flat = flat.clone()
        tensor = flat.as_strided(shape, strides).detach()
    return tensor.to(device) if device and torch.get_device_module(device).is_available() else tensor

"""Finding the tensors in a safetensors file. The `safetensors` package would map the file and copy each slice."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import FormatError
from shardwise.state.stored import Extent, Piece, StoredTensor

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors by name. Only its header is read; `read_into` then reads a rank's own boxes."""
    try:
        size = path.stat().st_size
        with open(path, "rb") as file:
            first = file.read(8)
            length = int.from_bytes(first, "little")
            text = file.read(length) if length <= MAX_HEADER_BYTES else b""
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}.") from error
    if first == b"version ":
        raise FormatError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if len(first) < 8 or size < 8 + length <= MAX_HEADER_BYTES:
        raise FormatError(f"{path} is cut short: it ends within its header. Copy or download it again.")
    try:
        entries = json.loads(text).items()
        return {name: _stored(path, size, 8 + length, name, entry) for name, entry in entries if name != "__metadata__"}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FormatError(f"{path} is not a safetensors file, or its header is damaged ({error}).") from error


def _stored(path: Path, size: int, data_start: int, name: str, entry: dict[str, Any]) -> StoredTensor:
    if entry["dtype"] not in DTYPES:
        raise FormatError(f"{name} in {path} has the dtype {entry['dtype']}, which shardwise cannot read.")
    shape, dtype, (start, end) = tuple(entry["shape"]), DTYPES[entry["dtype"]], entry["data_offsets"]
    are_counts = all(type(number) is int and number >= 0 for number in (*shape, start, end))
    if not are_counts or end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the bytes of {name} do not suit its shape")
    if data_start + end > size:
        raise FormatError(f"{path} is cut short: it ends before {name} does. Copy or download it again.")
    return StoredTensor(name, shape, dtype, [Piece((0,) * len(shape), shape, lambda: Extent(path, data_start + start))])

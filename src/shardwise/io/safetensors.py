"""Reading and writing safetensors files in parts.

The `safetensors` package would map a file and copy each slice to read it, and needs all tensors at once to write one.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import FormatError
from shardwise.io.stored import Extent, Piece, StoredTensor, memory_of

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
# A header that we write has spaces after its colons if the file holds a `state_dict()` as it is in memory. Transformers
# writes none. That tells a reader not to apply transformers' conversions, some of which keep a tensor's name and shape.
_STATE_DICT_HEADER = b'{"__metadata__": {"format": "pt"}, '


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


def file_of(tensor: StoredTensor) -> Path:
    """The file of a tensor that `open_safetensors` found."""
    return tensor.pieces[0].find().path


def has_state_dict_keys(tensors: dict[str, StoredTensor]) -> bool:
    """Whether shardwise wrote these from a `state_dict()` as it was, without converting to a published format."""
    files = set(map(file_of, tensors.values()))
    if len(files) != 1:
        return False
    with open(files.pop(), "rb") as file:
        file.seek(8)
        return file.read(len(_STATE_DICT_HEADER)) == _STATE_DICT_HEADER


class SafetensorsWriter:
    """Writes files whose tensors arrive in any order. `files` gives each file's keys, with their shapes and dtypes."""

    def __init__(
        self,
        files: dict[Path, dict[str, torch.Tensor]],
        has_state_dict_keys: bool = False,
        metadata: Mapping[str, str] = {},
    ) -> None:
        self._headers: dict[Path, bytes] = {}
        self._unwritten: dict[str, tuple[Path, int, torch.Size, torch.dtype]] = {}
        dtype_names = {dtype: name for name, dtype in DTYPES.items()}
        for path, tensors in files.items():
            header: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
            end = 0
            for key in sorted(tensors, key=lambda key: -tensors[key].element_size()):  # So that all are aligned.
                tensor = tensors[key]
                if tensor.dtype not in dtype_names:
                    raise FormatError(f"{key} is {tensor.dtype}, which safetensors cannot hold. Use sw.save.")
                start, end = end, end + tensor.numel() * tensor.element_size()
                header[key] = {"dtype": dtype_names[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
            text = json.dumps(header, separators=(", ", ": ") if has_state_dict_keys else (",", ":")).encode()
            text += b" " * (-len(text) % 8)
            self._headers[path] = len(text).to_bytes(8, "little") + text
            for key, tensor in tensors.items():
                position = len(self._headers[path]) + header[key]["data_offsets"][0]
                self._unwritten[key] = path, position, tensor.shape, tensor.dtype

    def start(self) -> None:
        for path, header in self._headers.items():
            path.write_bytes(header)

    def write(self, tensors: dict[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            path, position, shape, dtype = self._unwritten.pop(key)
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                raise FormatError(f"{key} is {tensor.dtype}{list(tensor.shape)}, not {dtype}{list(shape)} as declared.")
            if tensor.numel():
                dense = tensor.cpu().resolve_conj().contiguous()
                with open(path, "r+b") as file:
                    file.seek(position)
                    file.write(memory_of(dense))

    def finish(self) -> None:
        if self._unwritten:
            raise FormatError(f"{next(iter(self._unwritten))} was declared, but never written.")
        for path in self._headers:
            with open(path, "r+b") as file:
                os.fsync(file.fileno())

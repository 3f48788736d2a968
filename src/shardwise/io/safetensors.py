"""Reading and writing safetensors files, one part at a time.

A file has three parts: the length of its header in 8 bytes, the header as JSON, and the tensors' bytes. The header
gives each tensor's dtype, shape and place, and may have a dict of strings under "__metadata__".

The `safetensors` package would map a file and copy each slice to read it, and needs all tensors at once to write one.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.errors import FormatError
from shardwise.io.stored import FileExtent, Piece, StoredTensor, memory_of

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
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH_BYTES = 8
_METADATA = "__metadata__"
# A header that we write has spaces after its colons if the file holds a `state_dict()` as it is in memory. Transformers
# writes none. That tells a reader not to apply transformers' conversions, some of which keep a tensor's name and shape.
_STATE_DICT_HEADER = b'{"__metadata__": {"format": "pt"}, '


class Header(NamedTuple):
    """The start of a file, taken as a safetensors header. It is not checked, so the caller can say what is wrong."""

    length: int  # The number of bytes of JSON that the file claims to have.
    text: bytes  # As many of those bytes as it has. Empty if `length` is beyond the format's limit.
    file_size: int

    @property
    def data_start(self) -> int:
        """The position in the file from which the tensors' `data_offsets` count."""
        return _LENGTH_BYTES + self.length

    @property
    def is_cut_short(self) -> bool:
        """Whether the file ends before the header does."""
        return self.file_size < _LENGTH_BYTES or len(self.text) < self.length <= MAX_HEADER_BYTES

    @property
    def is_git_lfs_pointer(self) -> bool:
        """Whether the file begins like the small text file that Git LFS leaves in place of a large one."""
        return self.length == int.from_bytes(b"version ", "little")

    def entries(self) -> dict[str, dict[str, Any]]:
        """Parse the text, and return each tensor's "dtype", "shape" and "data_offsets". Raises one of `DAMAGE`."""
        return {name: entry for name, entry in json.loads(self.text).items() if name != _METADATA}

    def expected_file_size(self) -> int:
        """The size that the file has if it is complete. Raises one of `DAMAGE`."""
        end: int = max((entry["data_offsets"][1] for entry in self.entries().values()), default=0)
        return self.data_start + end


# What parsing a damaged header, or using its entries, may raise.
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def read_header(path: str | os.PathLike[str]) -> Header:
    """Read the header of a file that may be damaged, or no safetensors file at all. Raises only `OSError`."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        text = file.read(length) if length <= MAX_HEADER_BYTES else b""
        return Header(length, text, os.fstat(file.fileno()).st_size)


def encode_header(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str] = {}, has_state_dict_keys: bool = False
) -> tuple[bytes, dict[str, int]]:
    """Return the bytes with which a file of these tensors begins, and the position in it of each tensor's bytes.

    Only the shapes and dtypes are used, so the tensors may be sharded or on the meta device.
    """
    entries: dict[str, Any] = {_METADATA: {**metadata, "format": "pt"}}
    end = 0
    for key in sorted(tensors, key=lambda key: -tensors[key].element_size()):  # Widest first, so that all are aligned.
        tensor = tensors[key]
        if tensor.dtype not in _DTYPE_NAMES:
            raise FormatError(f"{key} is {tensor.dtype}, which safetensors cannot hold. Use sw.save.")
        start = end
        end += tensor.numel() * tensor.element_size()
        entries[key] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(", ", ": ") if has_state_dict_keys else (",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {key: len(header) + entries[key]["data_offsets"][0] for key in tensors}


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Return the file's tensors by name. Only its header is read; `read_into` later reads a rank's own shards."""
    try:
        header = read_header(path)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}.") from error
    if header.is_git_lfs_pointer:
        raise FormatError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if header.is_cut_short:
        raise FormatError(f"{path} is cut short: it ends within its header. Copy or download it again.")
    try:
        return {name: _stored_tensor(path, header, name, entry) for name, entry in header.entries().items()}
    except DAMAGE as error:
        raise FormatError(f"{path} is not a safetensors file, or its header is damaged ({error}).") from error


def _stored_tensor(path: Path, header: Header, name: str, entry: dict[str, Any]) -> StoredTensor:
    if entry["dtype"] not in DTYPES:
        raise FormatError(f"{name} in {path} has the dtype {entry['dtype']}, which shardwise cannot read.")
    shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]
    start, end = entry["data_offsets"]
    are_counts = all(type(number) is int and number >= 0 for number in (*shape, start, end))
    if not are_counts or end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the bytes of {name} do not suit its shape")
    if header.data_start + end > header.file_size:
        raise FormatError(f"{path} is cut short: it ends before {name} does. Copy or download it again.")
    extent = FileExtent(path, header.data_start + start)
    return StoredTensor(name, shape, dtype, [Piece((0,) * len(shape), shape, lambda: extent)])


def file_of(tensor: StoredTensor) -> Path:
    """The file of a tensor that `open_safetensors` found."""
    return tensor.pieces[0].find().path


def has_state_dict_keys(tensors: dict[str, StoredTensor]) -> bool:
    """Whether shardwise wrote these from a `state_dict()` as it was, without converting to a published format."""
    files = set(map(file_of, tensors.values()))
    return len(files) == 1 and read_header(files.pop()).text.startswith(_STATE_DICT_HEADER)


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] = {}) -> None:
    """Write unsharded tensors that are all at hand to one file, and flush it to the disk."""
    writer = SafetensorsWriter({path: tensors}, metadata=metadata)
    writer.start()
    writer.write(tensors)
    writer.finish()


class SafetensorsWriter:
    """Writes files whose tensors arrive in any order. Call `start`, then `write` as often as needed, then `finish`.

    `files` declares what each file will hold. Only the shapes and dtypes of its tensors are used.
    """

    def __init__(
        self,
        files: Mapping[Path, Mapping[str, Tensor]],
        has_state_dict_keys: bool = False,
        metadata: Mapping[str, str] = {},
    ) -> None:
        self._headers: dict[Path, bytes] = {}
        self._unwritten: dict[str, tuple[Path, int, torch.Size, torch.dtype]] = {}
        for path, tensors in files.items():
            self._headers[path], positions = encode_header(tensors, metadata, has_state_dict_keys)
            for key, tensor in tensors.items():
                self._unwritten[key] = path, positions[key], tensor.shape, tensor.dtype

    def start(self) -> None:
        """Create the files, each with only its header."""
        for path, header in self._headers.items():
            path.write_bytes(header)

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Write some of the declared tensors, each to its place in its file."""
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
        """Check that every declared tensor has been written, and flush the files to the disk."""
        if self._unwritten:
            raise FormatError(f"{next(iter(self._unwritten))} was declared, but never written.")
        for path in self._headers:
            with open(path, "r+b") as file:
                os.fsync(file.fileno())

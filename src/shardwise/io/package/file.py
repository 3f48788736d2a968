"""A package on disk: one safetensors file, with whole tensors under their names and the program as byte tensors.

Every later release must be able to read the weights, so `read_weights` relies only on what version 1 wrote.
"""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardwise.errors import FormatError
from shardwise.ir.layout.sizes import Size

# Of the program: its description, the operators that its code calls, and their arguments. Version 2 adds variable
# sizes and numbers that steps read or store; 3 adds loops, experts and attention by position; 4 adds transfers that are
# one call. A package is written as the first that can hold it.
FORMAT_VERSION, FIXED_SIZES_VERSION = 4, 1
_VERSION_OF_KEY = {"unknowns": 2, "limits": 3, "exchanges": 4}  # In the manifest.
MAX_HEADER_BYTES = 10**8  # The safetensors format's own limit.

_VERSION_KEY = "shardwise_package"
_OWN = "shardwise/"
_MANIFEST = "program.json"
_AGAIN = "Copy or export it again."

PathLike = str | os.PathLike[str]


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of a CPU tensor's bytes, in row-major order."""
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def write_package(
    path: Path,
    tensors: Mapping[str, Tensor],
    keys: Mapping[str, str],
    files: Mapping[str, bytes],
    manifest: dict[str, Any],
) -> None:
    """`tensors` are dense, separate and on the CPU. `keys` gives the tensor's name for each key of the state dict."""
    files = {**files, _MANIFEST: json.dumps(manifest, default=_plain, separators=(",", ":")).encode()}
    entries = dict(tensors)
    for name, content in files.items():
        entries[_OWN + name] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    version = max([FIXED_SIZES_VERSION, *(_VERSION_OF_KEY.get(key, 0) for key in manifest)])
    metadata = {
        "format": "pt",
        _VERSION_KEY: str(version),
        "weights": json.dumps(keys),
        "checksums": json.dumps({name: checksum(tensor) for name, tensor in entries.items()}),
    }
    ordinary = path.with_name("ordinary")
    ordinary.touch()
    save_file(entries, path, metadata)
    shutil.copymode(ordinary, path)  # safetensors makes files that only their owner can read.
    with path.open("rb") as written:
        os.fsync(written.fileno())


def _plain(number: Any) -> Any:
    return str(number) if type(number) is Size else number.item()


class PackageFile:
    """An open package. Its tensors are views of the mapped file, so only the parts that are used get read."""

    def __init__(self, name: str, mapped: Any) -> None:
        self.name, self._mapped = name, mapped
        metadata = mapped.metadata()
        self.version = int(metadata[_VERSION_KEY])
        self.keys: dict[str, str] = json.loads(metadata["weights"])
        self._checksums: dict[str, int] = json.loads(metadata["checksums"])
        self.identity = hashlib.sha256(metadata["checksums"].encode()).hexdigest()[:16]

    def unverified(self, name: str) -> Tensor:
        tensor: Tensor = self._mapped.get_tensor(name)
        return tensor

    def verify(self, name: str, tensor: Tensor, expected: int | None = None) -> Tensor:
        """`expected` is the checksum of a part of the entry, if `tensor` is only that."""
        if checksum(tensor) != (self._checksums.get(name) if expected is None else expected):
            raise FormatError(f"{self.name} is damaged: {name} does not match its checksum. {_AGAIN}")
        return tensor

    def tensor(self, name: str) -> Tensor:
        return self.verify(name, self.unverified(name).clone())

    def content(self, name: str) -> bytes:
        """One of the `files` that the package was written with."""
        is_there = _OWN + name in self._checksums
        if not is_there:
            raise FormatError(f"{self.name} lacks {name}, so it cannot run. sw.read_weights still reads its weights.")
        return self.verify(_OWN + name, self.unverified(_OWN + name)).numpy().tobytes()

    def manifest(self) -> Any:
        if not 1 <= self.version <= FORMAT_VERSION:
            remedy = "Upgrade shardwise" if self.version > FORMAT_VERSION else "Export it again"
            raise FormatError(
                f"{self.name} has format version {self.version}, and this shardwise runs up to {FORMAT_VERSION}. "
                f"{remedy}; sw.read_weights still reads its weights."
            )
        return json.loads(self.content(_MANIFEST))


@contextmanager
def open_package(path: PathLike) -> Iterator[PackageFile]:
    name = os.fspath(path)
    _refuse_unless_whole(name)
    try:
        with safe_open(name, "pt") as mapped:
            try:
                package = PackageFile(name, mapped)
            except (ValueError, LookupError, TypeError) as error:
                raise FormatError(f"{name} is damaged: its header cannot be read ({error}). {_AGAIN}") from None
            yield package
    except SafetensorError as error:
        raise FormatError(f"{name} is damaged ({error}). {_AGAIN}") from None


def is_package(path: PathLike) -> bool:
    """Whether a file begins as a package does. It may still be truncated or damaged."""
    return os.path.isfile(path) and _VERSION_KEY.encode() in _header(path)[1]


def read_weights(path: PathLike, module: str | None = None) -> dict[str, Tensor]:
    """The whole weights in a package, on the CPU. Needs no job, runs none of its code, and opens any release's files.

    The keys are those of the loaded program's `state_dict()`, less its optimizers. With `module`, an argument's name,
    the result is what that module's `load_state_dict` takes.
    """
    with open_package(path) as package:
        prefix = f"{module}." if module else ""
        keys = {key.removeprefix(prefix): name for key, name in package.keys.items() if key.startswith(prefix)}
        if module and not keys:
            held = ", ".join(list(dict.fromkeys(key.split(".")[0] for key in package.keys))[:8]) or "nothing"
            raise ValueError(f"{package.name} has no module {module!r}; the names of its weights begin with {held}")
        tensors = {name: package.tensor(name) for name in dict.fromkeys(keys.values())}
        return {key: tensors[name] for key, name in keys.items()}


def _header(path: PathLike) -> tuple[int, bytes]:
    """The length that a safetensors header claims, and as much of it as there is."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return length, file.read(length) if length <= MAX_HEADER_BYTES else b""


def _refuse_unless_whole(name: str) -> None:
    if os.path.exists(name) and not os.path.isfile(name):
        raise FormatError(f"{name} is not a file, and a package is one file. Pass the path that .export was given.")
    (length, header), size = _header(name), os.path.getsize(name)
    if size <= 8 or (len(header) < length <= MAX_HEADER_BYTES and header.startswith(b"{")):
        raise FormatError(f"{name} is truncated: it ends inside its header, after {size:,} bytes. {_AGAIN}")
    if _VERSION_KEY.encode() not in header:
        raise FormatError(f"{name} is not a shardwise package. {_what_it_is(name)}")
    try:
        ends = [entry["data_offsets"][1] for key, entry in json.loads(header).items() if key != "__metadata__"]
        expected = 8 + length + max(ends, default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"{name} is damaged: its header cannot be read. {_AGAIN}") from None
    if size != expected:
        fault = "truncated" if size < expected else "damaged"
        raise FormatError(f"{name} is {fault}: it has {size:,} bytes, where it should have {expected:,}. {_AGAIN}")


def _what_it_is(name: str) -> str:
    with open(name, "rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run git lfs pull."
    if start.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")):
        return "It is an archive: unpack it, if it holds a file that .export wrote."
    return "Pass a file that .export wrote."

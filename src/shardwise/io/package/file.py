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
from shardwise.io.safetensors import DAMAGE, Header, read_header
from shardwise.ir.layout.sizes import Size

# The version of the program: its description, the operators that its code calls, and their arguments. A program runs
# only if it has this version. The weights are stored alike in all versions.
FORMAT_VERSION = 5

_VERSION_KEY = "shardwise_package"
_PROGRAM_PREFIX = "shardwise/"  # Of the names of the byte tensors that hold the program.
_MANIFEST = "program.json"
_DAMAGE_REMEDY = "Copy or export it again."
_ARCHIVE_MAGIC = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")  # gzip, zip, zstd, xz, bzip2.

PathLike = str | os.PathLike[str]


def checksum(tensor: Tensor) -> int:
    """Return the CRC-32 of a CPU tensor's bytes, in row-major order."""
    if tensor.numel() == 0:
        return 0
    return zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def write_package(
    path: Path,
    tensors: Mapping[str, Tensor],
    keys: Mapping[str, str],
    files: Mapping[str, bytes],
    manifest: dict[str, Any],
) -> None:
    """Write a package, and flush it to the disk. `path` must be in a scratch folder, since a file is left beside it.

    Args:
        tensors: The state and the graphs' constants. They are contiguous, on the CPU, and share no memory.
        keys: For each key of the state dict, the name of its tensor.
        files: The native libraries and their descriptions, by name.
        manifest: The description of the program, which is stored as JSON.
    """
    files = {**files, _MANIFEST: json.dumps(manifest, default=_number_to_json, separators=(",", ":")).encode()}
    entries = dict(tensors)
    for name, content in files.items():
        entries[_PROGRAM_PREFIX + name] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    metadata = {
        "format": "pt",
        _VERSION_KEY: str(FORMAT_VERSION),
        "weights": json.dumps(keys),
        "checksums": json.dumps({name: checksum(tensor) for name, tensor in entries.items()}),
    }
    # safetensors makes files that only their owner can read. A new empty file shows the mode that the umask gives.
    with_default_mode = path.with_name("default_mode")
    with_default_mode.touch()
    save_file(entries, path, metadata)
    shutil.copymode(with_default_mode, path)
    with path.open("rb") as written:
        os.fsync(written.fileno())


def _number_to_json(number: Any) -> Any:
    """Encode what the json module cannot: a symbolic size as text, and a NumPy number or a tensor as its value."""
    return str(number) if type(number) is Size else number.item()


class PackageFile:
    """An open package. Its tensors are views of the mapped file, so only the parts that are used get read."""

    def __init__(self, name: str, mapped: Any) -> None:
        self.name = name
        self._mapped = mapped
        metadata = mapped.metadata()
        self.version = int(metadata[_VERSION_KEY])
        self.keys: dict[str, str] = json.loads(metadata["weights"])  # From the state dict's keys to tensors' names.
        self._checksums: dict[str, int] = json.loads(metadata["checksums"])
        # A digest of the whole content, by which ranks make sure that they have loaded the same package.
        self.identity = hashlib.sha256(metadata["checksums"].encode()).hexdigest()[:16]

    def unverified(self, name: str) -> Tensor:
        """Return a view of a tensor in the file, without reading it or comparing its checksum."""
        tensor: Tensor = self._mapped.get_tensor(name)
        return tensor

    def verify(self, name: str, tensor: Tensor, expected: int | None = None) -> Tensor:
        """Return `tensor` if it matches the checksum of entry `name`. For a shard, pass its checksum as `expected`."""
        if expected is None:
            expected = self._checksums.get(name)
        if checksum(tensor) != expected:
            raise FormatError(f"{self.name} is damaged: {name} does not match its checksum. {_DAMAGE_REMEDY}")
        return tensor

    def tensor(self, name: str) -> Tensor:
        """Return a verified copy of a whole tensor."""
        return self.verify(name, self.unverified(name).clone())

    def content(self, name: str) -> bytes:
        """Return the verified bytes of one of the `files` that the package was written with."""
        entry = _PROGRAM_PREFIX + name
        if entry not in self._checksums:
            raise FormatError(f"{self.name} lacks {name}, so it cannot run. sw.read_weights still reads its weights.")
        return self.verify(entry, self.unverified(entry)).numpy().tobytes()

    def manifest(self) -> dict[str, Any]:
        """Return the description of the program, or raise if it is in another version of the format."""
        if self.version != FORMAT_VERSION:
            remedy = "Upgrade shardwise" if self.version > FORMAT_VERSION else "Export it again"
            raise FormatError(
                f"{self.name} has format version {self.version}, and this shardwise runs only version "
                f"{FORMAT_VERSION}. {remedy}; sw.read_weights still reads its weights."
            )
        return json.loads(self.content(_MANIFEST))


@contextmanager
def open_package(path: PathLike) -> Iterator[PackageFile]:
    """Open a package of any version. Raises `FormatError` for a file that is none, or is truncated or damaged."""
    name = os.fspath(path)
    _check_header(name)
    try:
        with safe_open(name, "pt") as mapped:
            try:
                package = PackageFile(name, mapped)
            except DAMAGE as error:
                raise FormatError(f"{name} is damaged: its header cannot be read ({error}). {_DAMAGE_REMEDY}") from None
            yield package
    except SafetensorError as error:
        raise FormatError(f"{name} is damaged ({error}). {_DAMAGE_REMEDY}") from None


def is_package(path: PathLike) -> bool:
    """Whether a file begins as a package does. It may still be truncated or damaged."""
    return os.path.isfile(path) and _VERSION_KEY.encode() in read_header(path).text


def read_weights(path: PathLike, module: str | None = None) -> dict[str, Tensor]:
    """Return the whole weights in a package, on the CPU.

    It needs no job, runs none of the package's code, and opens the files of any release.

    The keys are those of the loaded program's `state_dict()`, less its optimizers. With `module`, an argument's name,
    the result is what that module's `load_state_dict` takes.
    """
    with open_package(path) as package:
        prefix = f"{module}." if module else ""
        keys = {key.removeprefix(prefix): name for key, name in package.keys.items() if key.startswith(prefix)}
        if module and not keys:
            modules = list(dict.fromkeys(key.split(".")[0] for key in package.keys))
            held = ", ".join(modules[:8]) or "nothing"
            raise ValueError(f"{package.name} has no module {module!r}; the names of its weights begin with {held}")
        tensors = {name: package.tensor(name) for name in dict.fromkeys(keys.values())}
        return {key: tensors[name] for key, name in keys.items()}


def _check_header(name: str) -> None:
    """Raise unless the file has a package's header, and the length that this header promises."""
    if os.path.exists(name) and not os.path.isfile(name):
        raise FormatError(f"{name} is not a file, and a package is one file. Pass the path that .export was given.")
    header = read_header(name)
    size = header.file_size
    # A file of another kind may claim a long header too. It counts as truncated only if it could be the start of one.
    if size <= 8 or (header.is_cut_short and header.text.startswith(b"{")):
        raise FormatError(f"{name} is truncated: it ends inside its header, after {size:,} bytes. {_DAMAGE_REMEDY}")
    if _VERSION_KEY.encode() not in header.text:
        raise FormatError(f"{name} is not a shardwise package. {_advice_for_other_file(name, header)}")
    try:
        expected = header.expected_file_size()
    except DAMAGE:
        raise FormatError(f"{name} is damaged: its header cannot be read. {_DAMAGE_REMEDY}") from None
    if size != expected:
        fault = "truncated" if size < expected else "damaged"
        raise FormatError(
            f"{name} is {fault}: it has {size:,} bytes, where it should have {expected:,}. {_DAMAGE_REMEDY}"
        )


def _advice_for_other_file(name: str, header: Header) -> str:
    """Say what to do about a file that is no package, judging by its first bytes."""
    if header.is_git_lfs_pointer:
        return "It is a Git LFS pointer: run git lfs pull."
    with open(name, "rb") as file:
        start = file.read(8)
    if start.startswith(_ARCHIVE_MAGIC):
        return "It is an archive: unpack it, if it holds a file that .export wrote."
    return "Pass a file that .export wrote."

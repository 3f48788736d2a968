"""Reading a checkpoint folder.

Each leaf of the saved state has a key, such as "model.0.weight", whose first part is the keyword that the user gave. A
key has one record, or for a tensor one for each chunk. A record is what `torch.save` writes, within a `.distcp` file,
and `.metadata` lists them all.

Our own keys begin with `shardwise.`. A folder that torch wrote has none of them.
"""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from shardwise.errors import FormatError
from shardwise.io.checkpoint.metadata import covers_exactly, parse_metadata, require_no_gaps
from shardwise.io.checkpoint.objects import PLAIN
from shardwise.io.checkpoint.pickles.archives import read_archive
from shardwise.io.checkpoint.pickles.names import Refused
from shardwise.io.checkpoint.pickles.unpickler import is_plain_data
from shardwise.io.checkpoint.trees import KeyPath, fill_tree, key_of
from shardwise.io.stored import Checksum, FileExtent, Piece, StoredTensor

FORMAT_VERSION = 3
METADATA = ".metadata"
OUR_KEYWORD = "shardwise"
VERSION_KEY, CONTENTS_KEY, RANKS_KEY = f"{OUR_KEYWORD}.version", f"{OUR_KEYWORD}.contents", f"{OUR_KEYWORD}.ranks"
RANDOM_KEYS = {
    "torch": f"{OUR_KEYWORD}.random_state",
    "python": f"{OUR_KEYWORD}.python_random_state",
    "numpy": f"{OUR_KEYWORD}.numpy_random_state",
}
GRADIENTS = (
    OUR_KEYWORD,
    "gradients",
)  # A gradient's path goes on with its optimizer's keyword and its parameter's index.
BY_RANK = (OUR_KEYWORD, "by_rank")  # This path goes on with a rank, and a key whose value there differs from rank 0's.

Index = tuple[str, tuple[int, ...] | None]  # Identifies a record: its key, and for a tensor the chunk's offset.

_DIRECTORY_BYTES = 2048  # More than the directory that ends a tensor's record.
_ZIP_ENTRY = struct.Struct("<16xIII14xI")  # The CRC, both sizes, and the offset of the header.
_ZIP_HEADER = struct.Struct("<26xHH")  # The lengths of the two fields that come between it and the data.


class Folder:
    """A checkpoint that is open for reading. Creating it reads only `.metadata`."""

    def __init__(self, path: Path) -> None:
        self.path, self._metadata = path, path / METADATA
        self._finders: dict[tuple[str, int], Callable[[], FileExtent]] = {}
        with _reading(self._metadata, "the list of contents"):
            metadata, self._has_checksum = parse_metadata(self._metadata.read_bytes())
            self._entries = dict(metadata.state_dict_metadata)
            self._records: dict[Index, Any] = {
                (index.fqn, index.offset): record for index, record in metadata.storage_data.items()
            }
            self.save_id = str(getattr(getattr(metadata, "storage_meta", None), "save_id", None))
            self._file_ends: dict[str, int] = {}
            for record in self._records.values():
                end = max(self._file_ends.get(record.relative_path, 0), record.offset + record.length)
                self._file_ends[record.relative_path] = end
            self._paths = metadata.planner_data or {key: tuple(key.split(".", 1)) for key in self._entries}
        self._rank_prefix = ""
        self.rank_count: int | None = None  # The size of the job that saved, if the folder records it.
        self.differing: dict[str, list[str]] = {}  # By keyword, the keys that were not the same on all of its ranks.

    @property
    def files(self) -> set[str]:
        """The names of the files that hold the records."""
        return set(self._file_ends)

    def check_files(self) -> None:
        """Raise `FormatError` if a file is missing or too short for its records."""
        sizes = {}
        for name, end in self._file_ends.items():
            with _reading(self._metadata, "a file's name"):
                file = self.path / name
            with _reading(file, "its size"):
                sizes[name] = size = file.stat().st_size
            if size < end:
                raise FormatError(f"{file} is cut short: it has {size} of {end} bytes. Copy it again.")
        if VERSION_KEY in self._entries and not self._has_checksum:
            with _reading(self._metadata, "the list of contents"):
                require_no_gaps(self._records.values(), sizes)

    def open_for(self, rank: int, ranks: int) -> dict[str, dict[str, Any]]:
        """Choose whose values are read from now on, and return a description of what was saved under each keyword.

        The values are those of `rank` if the job that saved also had `ranks` ranks, and otherwise rank 0's. A
        description has the "tree" of the state, with None for each leaf. If shardwise wrote the folder, it also has the
        "kind" of the object, and more.
        """
        if VERSION_KEY not in self._entries:
            with _reading(self._metadata, "the list of contents"):
                return {name: {"tree": tree} for name, tree in _tree_from_paths(list(self._paths.values())).items()}
        if (version := self._value(VERSION_KEY, instances=False)) not in range(1, FORMAT_VERSION + 1):
            raise FormatError(
                f"{self.path} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
                "Upgrade shardwise."
            )
        if version > 1:
            saved = self._value(RANKS_KEY, instances=False)
            self.rank_count, self.differing = saved["count"], saved["differing"]
            self._rank_prefix = key_of((*BY_RANK, rank, "")) if ranks == self.rank_count else ""
        contents = self._value(self._key_for_rank(CONTENTS_KEY))
        with _reading(self._metadata, CONTENTS_KEY):
            _require_plain_contents(contents)
        return contents

    def random_states(self) -> dict[str, list[Any]]:
        """Return each generator's state on each rank that saved, or just one state if they were all alike."""
        return {name: self._value(key, instances=False) for name, key in RANDOM_KEYS.items() if key in self._entries}

    def state(self, name: str, tree: object) -> Any:
        """Return the state under a keyword. Plain values are read, but each tensor is only a `StoredTensor`."""
        return fill_tree(tree, (name,), lambda path: self.leaf(key_of(path)))

    def plain_keywords(self, contents: dict[str, dict[str, Any]]) -> list[str]:
        """Return the keywords of the plain values that hold no tensor on any rank."""
        with_tensors = set()
        for key, entry in self._entries.items():
            if isinstance(entry, TensorStorageMetadata):
                path = self._paths[key]
                is_by_rank = path[: len(BY_RANK)] == BY_RANK
                with_tensors.add(path[len(BY_RANK) + 1] if is_by_rank else path[0])
        return [name for name, content in contents.items() if content.get("kind") == PLAIN and name not in with_tensors]

    def leaf(self, name: str) -> Any:
        """Return the plain value or the `StoredTensor` that has this key."""
        key = self._key_for_rank(name)
        with _reading(self._metadata, key):
            entry = self._entries[key]
            if not isinstance(entry, TensorStorageMetadata):
                return self._value(key)
            chunks = [chunk for chunk in entry.chunks if chunk.sizes.numel()]
            if entry.size.numel() and not covers_exactly(chunks, entry.size):
                raise ValueError("its chunks do not cover it")
            pieces = [self._piece(key, chunk, entry.properties.dtype) for chunk in chunks]
            return StoredTensor(name, tuple(entry.size), entry.properties.dtype, pieces)

    def _key_for_rank(self, key: str) -> str:
        """Return the key of the chosen rank's value. That is `key` itself unless the value differed from rank 0's."""
        return self._rank_prefix + key if self._rank_prefix + key in self._entries else key

    def _value(self, key: str, instances: bool = True) -> Any:
        """Unpickle a plain value. Without `instances`, it may not contain instances of the user's classes."""
        with self._record((key, None)) as record:
            return read_archive(record, instances=instances)

    def _piece(self, key: str, chunk: Any, dtype: torch.dtype) -> Piece:
        index = key, tuple(chunk.offsets)
        where = self._records[index]
        own = cache(partial(self._extent, index, chunk.sizes, dtype))
        find = self._finders.setdefault((where.relative_path, where.offset), own)  # So tied keys get equal pieces.
        return Piece(tuple(chunk.offsets), tuple(chunk.sizes), find)

    def _extent(self, index: Index, shape: torch.Size, dtype: torch.dtype) -> FileExtent:
        """Find where the elements of a chunk are within its record, and check that their number is right."""
        strides, skipped, length = None, 0, shape.numel() * dtype.itemsize
        with self._record(index) as record:
            if VERSION_KEY not in self._entries:  # Torch keeps a tensor's strides; we write in row-major order.
                found = read_archive(record, values=False)
                if not issubclass(type(found), torch.Tensor):
                    raise ValueError("it holds no tensor")
                strides, skipped = found.stride(), found.storage_offset() * dtype.itemsize
                if (found.shape, found.dtype) != (shape, dtype):
                    raise ValueError(f"it does not hold {dtype}{list(shape)}")
                length = found.untyped_storage().nbytes()
            start, short_length, crc = _payload_of(record)
            if short_length != min(length, 2**32 - 1):
                raise ValueError(f"it does not hold {dtype}{list(shape)}")
        checksum = Checksum(start, length, crc) if crc else None  # Torch can be told to write none.
        return FileExtent(record.path, start + skipped, strides, checksum)

    @contextmanager
    def _record(self, index: Index) -> Iterator[Any]:
        """Open a record as a file of its own."""
        with _reading(self._metadata, index[0]):
            where = self._records[index]
        path = self.path / where.relative_path
        if getattr(where, "transform_descriptors", None):
            raise FormatError(f"{path} was written through a stream extension, such as compression. Save it without.")
        with _reading(path, index[0]), open(path, "rb") as file:
            yield _Window(path, file, where.offset, where.length)


class _Window(io.RawIOBase):
    """A range of the bytes of a file, which can be read as if it were a whole file."""

    def __init__(self, path: Path, file: io.BufferedReader, start: int, length: int) -> None:
        self.path, self.start, self._file, self._length = path, start, file, length
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell() - self.start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self.tell()
        elif whence == io.SEEK_END:
            offset += self._length
        return self._file.seek(self.start + max(offset, 0)) - self.start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(self._length - self.tell(), 0)])


def _payload_of(record: _Window) -> tuple[int, int, int]:
    """Return where a tensor's bytes start in the file, how many they are (at most 2**32 - 1), and their CRC.

    This reads just one entry of the zip directory. `zipfile` would parse all, which takes as long as reading a few
    megabytes.
    """
    record.seek(-_DIRECTORY_BYTES, io.SEEK_END)
    tail = record.read(_DIRECTORY_BYTES)
    crc, _, length, header = _ZIP_ENTRY.unpack_from(tail, tail.rindex(b"archive/data/0") - _ZIP_ENTRY.size)
    record.seek(header)
    name_length, extra_length = _ZIP_HEADER.unpack(record.read(_ZIP_HEADER.size))
    return record.start + header + _ZIP_HEADER.size + name_length + extra_length, length, crc


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    """Turn any exception in the block into a `FormatError` that says what could not be read from `path`, and why."""
    try:
        yield
    except FormatError:
        raise
    except Refused as error:
        raise FormatError(f"{what} in {path} is not loaded: {error}.") from None
    except FileNotFoundError as error:
        raise FormatError(f"{path} is missing. Copy the whole folder, or load another checkpoint.") from error
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}.") from error
    except (ImportError, AttributeError) as error:
        raise FormatError(
            f"cannot read {what} in {path}: it is damaged, or needs code that is missing ({error})."
        ) from error
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise FormatError(f"{path} is damaged or cut short: {what} cannot be read ({cause}).") from error


def _require_plain_contents(contents: Any) -> None:
    """Raise `ValueError` if our own description of the saved objects holds anything but plain data.

    Only the trees and the tensors' attributes come from the user. A load computes with the rest, so no code may hide
    there.
    """
    parts = []
    for name, content in dict.items(contents):
        parts += [name, *(part for key, part in dict.items(content) if key not in ("tree", "traits"))]
        for traits in dict.values(content.get("traits", {})):
            parts += [part for key, part in dict.items(traits) if key != "attributes"]
            parts.append(list(dict.keys(traits.get("attributes", {}))))
    if not is_plain_data(parts):
        raise ValueError("it holds objects where only numbers and text belong")


def _tree_from_paths(paths: list[KeyPath], depth: int = 0) -> Any:
    """Rebuild the tree that torch flattened into these paths, with None for each leaf.

    Torch writes a list's indices as ints, and turns a dict's int keys into text.
    """
    if not paths:
        return {}
    if len(paths[0]) == depth:
        return None
    groups: dict[Any, list[KeyPath]] = {}
    for path in paths:
        groups.setdefault(path[depth], []).append(path)
    if all(type(key) is int for key in groups):
        return [_tree_from_paths(groups.get(index, []), depth + 1) for index in range(max(groups) + 1)]
    return {_int_if_numeric(key) if depth else key: _tree_from_paths(group, depth + 1) for key, group in groups.items()}


def _int_if_numeric(key: str) -> int | str:
    return int(key) if key.isdecimal() and str(int(key)) == key else key

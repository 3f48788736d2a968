"""Reading a checkpoint folder.

`.metadata` lists each key's records, and each record is what `torch.save` writes, within a `.distcp` file. Our own
keys begin with `shardwise.`; a folder that torch wrote has none of them.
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
from shardwise.io.checkpoint.metadata import make_up, parse_metadata, require_no_gaps
from shardwise.io.checkpoint.objects import PLAIN
from shardwise.io.checkpoint.pickles.archives import read_archive
from shardwise.io.checkpoint.pickles.names import Refused
from shardwise.io.checkpoint.pickles.unpickler import is_plain_data
from shardwise.io.checkpoint.trees import KeyPath, fill_tree, key_of
from shardwise.io.stored import Checksum, Extent, Piece, StoredTensor

FORMAT_VERSION = 3
METADATA = ".metadata"
OWN = "shardwise"
VERSION_KEY, CONTENTS_KEY, RANKS_KEY = f"{OWN}.version", f"{OWN}.contents", f"{OWN}.ranks"
RANDOM_KEYS = {
    "torch": f"{OWN}.random_state",
    "python": f"{OWN}.python_random_state",
    "numpy": f"{OWN}.numpy_random_state",
}
GRADIENTS = (OWN, "gradients")  # Then an optimizer's keyword, and the index of a parameter.
BY_RANK = (OWN, "by_rank")  # Then a rank's number, and a key whose value it has otherwise than rank 0.

Index = tuple[str, tuple[int, ...] | None]  # Of a record: its key, and for a tensor the offset of the chunk.

_DIRECTORY_BYTES = 2048  # More than the directory that ends a tensor's record.
_ZIP_ENTRY = struct.Struct("<16xIII14xI")  # The CRC, both sizes, and the offset of the header.
_ZIP_HEADER = struct.Struct("<26xHH")  # The lengths of the two fields that come between it and the data.


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self._metadata = path, path / METADATA
        self._finders: dict[tuple[str, int], Callable[[], Extent]] = {}
        with _reading(self._metadata, "the list of contents"):
            metadata, self._has_checksum = parse_metadata(self._metadata.read_bytes())
            self._entries = dict(metadata.state_dict_metadata)
            self._records: dict[Index, Any] = {
                (index.fqn, index.offset): record for index, record in metadata.storage_data.items()
            }
            self.save_id = str(getattr(getattr(metadata, "storage_meta", None), "save_id", None))
            self._ends: dict[str, int] = {}
            for record in self._records.values():
                end = max(self._ends.get(record.relative_path, 0), record.offset + record.length)
                self._ends[record.relative_path] = end
            self._paths = metadata.planner_data or {key: tuple(key.split(".", 1)) for key in self._entries}
        self._own_prefix = ""
        self.rank_count: int | None = None  # Of the job that saved, if the folder says.
        self.differing: dict[str, list[str]] = {}  # By keyword, the keys that were not the same on all of its ranks.

    @property
    def files(self) -> set[str]:
        return set(self._ends)

    def check_files(self) -> None:
        sizes = {}
        for name, end in self._ends.items():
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
        """By keyword: the `tree` of its state, with None for each leaf; and if we wrote it, its `kind`.

        From now on the values are this rank's own, if as many ranks saved, and otherwise rank 0's.
        """
        if VERSION_KEY not in self._entries:
            with _reading(self._metadata, "the list of contents"):
                return {name: {"tree": tree} for name, tree in _nested(list(self._paths.values())).items()}
        if (version := self._value(VERSION_KEY, instances=False)) not in range(1, FORMAT_VERSION + 1):
            raise FormatError(
                f"{self.path} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
                "Upgrade shardwise."
            )
        if version > 1:
            saved = self._value(RANKS_KEY, instances=False)
            self.rank_count, self.differing = saved["count"], saved["differing"]
            self._own_prefix = key_of((*BY_RANK, rank, "")) if ranks == self.rank_count else ""
        contents = self._value(self._own(CONTENTS_KEY))
        with _reading(self._metadata, CONTENTS_KEY):
            _require_our_own(contents)
        return contents

    def random_states(self) -> dict[str, list[Any]]:
        """For each generator, the state of each rank that saved, or just one if they were all alike."""
        return {name: self._value(key, instances=False) for name, key in RANDOM_KEYS.items() if key in self._entries}

    def state(self, name: str, tree: object) -> Any:
        """Plain values are read. Tensors are only found."""
        return fill_tree(tree, (name,), lambda path: self.leaf(key_of(path)))

    def plain_keywords(self, contents: dict[str, dict[str, Any]]) -> list[str]:
        """Those of plain values that hold no tensor on any rank."""
        paths = (self._paths[key] for key, entry in self._entries.items() if isinstance(entry, TensorStorageMetadata))
        with_tensors = {path[len(BY_RANK) + 1] if path[: len(BY_RANK)] == BY_RANK else path[0] for path in paths}
        return [name for name, content in contents.items() if content.get("kind") == PLAIN and name not in with_tensors]

    def leaf(self, name: str) -> Any:
        key = self._own(name)
        with _reading(self._metadata, key):
            entry = self._entries[key]
            if not isinstance(entry, TensorStorageMetadata):
                return self._value(key)
            chunks = [chunk for chunk in entry.chunks if chunk.sizes.numel()]
            if entry.size.numel() and not make_up(chunks, entry.size):
                raise ValueError("its chunks do not cover it")
            pieces = [self._piece(key, chunk, entry.properties.dtype) for chunk in chunks]
            return StoredTensor(name, tuple(entry.size), entry.properties.dtype, pieces)

    def _own(self, key: str) -> str:
        return self._own_prefix + key if self._own_prefix + key in self._entries else key

    def _value(self, key: str, instances: bool = True) -> Any:
        with self._record((key, None)) as record:
            return read_archive(record, instances=instances)

    def _piece(self, key: str, chunk: Any, dtype: torch.dtype) -> Piece:
        index = key, tuple(chunk.offsets)
        where = self._records[index]
        own = cache(partial(self._extent, index, chunk.sizes, dtype))
        find = self._finders.setdefault((where.relative_path, where.offset), own)  # So tied keys get equal pieces.
        return Piece(tuple(chunk.offsets), tuple(chunk.sizes), find)

    def _extent(self, index: Index, shape: torch.Size, dtype: torch.dtype) -> Extent:
        strides, skipped, length = None, 0, shape.numel() * dtype.itemsize
        with self._record(index) as record:
            if VERSION_KEY not in self._entries:  # Torch keeps a tensor's strides; we write in row-major order.
                found = read_archive(record, values=False)
                if not issubclass(type(found), torch.Tensor):
                    raise ValueError("it holds no tensor")
                strides, skipped = found.stride(), found.storage_offset() * dtype.itemsize
                length = found.untyped_storage().nbytes() if (found.shape, found.dtype) == (shape, dtype) else -1
            start, short_length, crc = _payload_of(record)
            if short_length != min(length, 2**32 - 1):
                raise ValueError(f"it does not hold {dtype}{list(shape)}")
        checksum = Checksum(start, length, crc) if crc else None  # Torch can be told to write none.
        return Extent(record.path, start + skipped, strides, checksum)

    @contextmanager
    def _record(self, index: Index) -> Iterator[Any]:
        with _reading(self._metadata, index[0]):
            where = self._records[index]
        path = self.path / where.relative_path
        if getattr(where, "transform_descriptors", None):
            raise FormatError(f"{path} was written through a stream extension, such as compression. Save it without.")
        with _reading(path, index[0]), open(path, "rb") as file:
            yield _Window(path, file, where.offset, where.length)


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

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
        origin = self.tell() if whence == io.SEEK_CUR else self._length if whence == io.SEEK_END else 0
        return self._file.seek(self.start + max(origin + offset, 0)) - self.start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(self._length - self.tell(), 0)])


def _payload_of(record: _Window) -> tuple[int, int, int]:
    """Where in the file a tensor's bytes start, their number up to 32 bits, and their CRC, from the zip's directory.

    `zipfile` would parse every entry, which takes as long as reading a few megabytes.
    """
    record.seek(-_DIRECTORY_BYTES, io.SEEK_END)
    tail = record.read(_DIRECTORY_BYTES)
    crc, _, length, header = _ZIP_ENTRY.unpack_from(tail, tail.rindex(b"archive/data/0") - _ZIP_ENTRY.size)
    record.seek(header)
    return (
        record.start + header + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(record.read(_ZIP_HEADER.size))),
        length,
        crc,
    )


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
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


def _require_our_own(contents: Any) -> None:
    """Only the trees and tensors' attributes are the user's. A load works with the rest, so that must be plain data."""
    parts = []
    for name, content in dict.items(contents):
        parts += [name, *(part for key, part in dict.items(content) if key not in ("tree", "traits"))]
        for traits in dict.values(content.get("traits", {})):
            parts += [part for key, part in dict.items(traits) if key != "attributes"]
            parts.append(list(dict.keys(traits.get("attributes", {}))))
    if not is_plain_data(parts):
        raise ValueError("it holds objects where only numbers and text belong")


def _nested(paths: list[KeyPath], depth: int = 0) -> Any:
    """The tree that torch flattened. It wrote ints in lists' paths, and made text of the ints that keyed dicts."""
    if not paths or len(paths[0]) == depth:
        return None if paths else {}
    groups: dict[Any, list[KeyPath]] = {}
    for path in paths:
        groups.setdefault(path[depth], []).append(path)
    if all(type(key) is int for key in groups):
        return [_nested(groups.get(index, []), depth + 1) for index in range(max(groups) + 1)]
    return {_number_if_one(key) if depth else key: _nested(group, depth + 1) for key, group in groups.items()}


def _number_if_one(key: str) -> int | str:
    return int(key) if key.isdecimal() and str(int(key)) == key else key

"""The `.metadata` file: torch's pickled list of contents, and after it a checksum, which torch's reader never reaches.

Torch's own folders and those of format version 1 have no checksum. There, damage shows as a list that contradicts
itself.
"""

import io
import pickle
import pickletools
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import pairwise, product
from pathlib import PurePath
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, ChunkStorageMetadata, Metadata

from shardwise._torch.checkpoint import METADATA_CLASSES, METADATA_FUNCTIONS
from shardwise.io.checkpoint.pickles.names import Refused, allowed_by_user, current_name, name_of
from shardwise.io.checkpoint.pickles.plain_data import TYPES, constant
from shardwise.io.checkpoint.trees import key_of

_CRC_MARKER = b"shardwise crc32 "
_CRC_BYTES = 4


def metadata_bytes(metadata: Metadata) -> bytes:
    """Return the contents of a `.metadata` file: the pickle, a marker and the checksum of both."""
    data = pickle.dumps(metadata, protocol=4) + _CRC_MARKER
    return data + zlib.crc32(data).to_bytes(_CRC_BYTES, "little")


def parse_metadata(data: bytes) -> tuple[Metadata, bool]:
    """Return the list of contents, and whether it had a checksum. Damaged data may raise any exception."""
    body, crc = data[:-_CRC_BYTES], int.from_bytes(data[-_CRC_BYTES:], "little")
    if body.endswith(_CRC_MARKER):
        if zlib.crc32(body) != crc:
            raise ValueError("its bytes do not match their checksum")
        return _MetadataUnpickler(data).load(), True
    if not data:
        raise EOFError("it is empty")
    # Unpickling would allocate whatever a damaged length or index asks for, gigabytes included.
    for opcode, argument, place in pickletools.genops(io.BytesIO(data)):
        if opcode.name.endswith("PUT") and argument > place:  # type: ignore[operator]
            raise ValueError("it is not a pickle")
    metadata = _MetadataUnpickler(data).load()
    _require_consistent(metadata)
    return metadata, False


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles only the classes and functions that torch's list of contents consists of.

    A large job has millions of records, so this is the fast unpickler in C, which lets us check only the names. A
    pickle may set attributes on whatever it names, so it is given subclasses and functions that are made for it alone.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._known: dict[str, Any] = {"torch.Size": torch.Size, "collections.OrderedDict": OrderedDict}
        for cls in METADATA_CLASSES:
            self._known[name_of(cls)] = type(cls.__name__, (cls,), {})
        for name, function in METADATA_FUNCTIONS.items():
            self._known[name] = _private_copy(function)
        for name, cls in TYPES.items():
            if issubclass(cls, PurePath):  # The path that the checkpoint was saved to, which nothing reads.
                self._known[name] = _private_copy(str)

    def find_class(self, module: str, qualname: str) -> Any:
        module, qualname = current_name(module, qualname)
        name = f"{module}.{qualname}"
        found = self._known.get(name) or constant(module, qualname) or allowed_by_user().get(name)
        if found is None:
            raise Refused(name, "is no part of a list of contents")
        return found


def _private_copy(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """Wrap a function of one argument, so that a pickle can set attributes only on the wrapper."""
    return lambda first="", *_: function(first)


def _require_consistent(metadata: Any) -> None:
    """Raise `ValueError` if the list contradicts itself. Without a checksum, that is how damage shows."""
    entries, paths, records = metadata.state_dict_metadata, metadata.planner_data, metadata.storage_data
    if paths and (paths.keys() != entries.keys() or any(key_of(path) != key for key, path in paths.items())):
        raise ValueError("its keys and their paths disagree")
    if not {index.fqn for index in records} <= entries.keys():
        raise ValueError("it has a record for no key")
    for key, entry in entries.items():
        if not isinstance(entry, BytesStorageMetadata) and not isinstance(entry.properties.dtype, torch.dtype):
            raise ValueError(f"its entry for {key} describes no tensor")
    for record in records.values():
        if (type(record.relative_path), type(record.offset), type(record.length)) != (str, int, int):
            raise ValueError("a record has no valid file, offset and length")
    places = {(index.fqn, record.relative_path, record.offset) for index, record in records.items()}
    if len(places) < len(records):
        raise ValueError("two chunks of a tensor have one record")


def covers_exactly(chunks: list[ChunkStorageMetadata], shape: torch.Size) -> bool:
    """Whether the chunks hold each element of a tensor of this shape exactly once.

    Give the corners of each box alternating signs. The chunks tile the tensor if their corners add up to the tensor's
    own. Only the dimensions that are split matter.
    """
    split_dims = [
        dim for dim, size in enumerate(shape) if any((c.offsets[dim], c.sizes[dim]) != (0, size) for c in chunks)
    ]
    corners: Counter[tuple[int, ...]] = Counter()
    boxes = [(1, chunk.offsets, chunk.sizes) for chunk in chunks]
    whole = (-1, (0,) * len(shape), shape)  # With the opposite sign, so that everything should cancel.
    for sign, offsets, sizes in [whole, *boxes]:
        for far in product((0, 1), repeat=len(split_dims)):  # For each dimension, whether the corner is at its far end.
            corner = tuple(offsets[dim] + is_far * sizes[dim] for dim, is_far in zip(split_dims, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values()) and all(len(c.offsets) == len(c.sizes) == len(shape) for c in chunks)


def require_no_gaps(records: Any, sizes: dict[str, int]) -> None:
    """Raise `ValueError` unless the records fill the files, whose sizes are given by name.

    Our files hold nothing but records. So a gap means that a damaged record points at another's bytes.
    """
    spans = {(record.relative_path, record.offset, record.offset + record.length) for record in records}
    spans |= {(name, at, at) for name, size in sizes.items() for at in (0, size)}
    for (name, _, end), (next_name, start, _) in pairwise(sorted(spans)):
        if name == next_name and start != end:
            raise ValueError(f"its records do not make up {name}")

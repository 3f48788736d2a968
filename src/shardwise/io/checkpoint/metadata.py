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

_SEAL = b"shardwise crc32 "
_CRC_BYTES = 4


def metadata_bytes(metadata: Metadata) -> bytes:
    data = pickle.dumps(metadata, protocol=4) + _SEAL
    return data + zlib.crc32(data).to_bytes(_CRC_BYTES, "little")


def parse_metadata(data: bytes) -> tuple[Metadata, bool]:
    """The list, and whether a checksum vouches for it. Damage may raise anything."""
    body, crc = data[:-_CRC_BYTES], int.from_bytes(data[-_CRC_BYTES:], "little")
    if body.endswith(_SEAL):
        if zlib.crc32(body) != crc:
            raise ValueError("its bytes do not match their checksum")
        return _Unpickler(data).load(), True
    if not data:
        raise EOFError("it is empty")
    # Unpickling would allocate whatever a damaged length or index asks for, gigabytes included.
    for opcode, argument, place in pickletools.genops(io.BytesIO(data)):
        if opcode.name.endswith("PUT") and argument > place:  # type: ignore[operator]
            raise ValueError("it is not a pickle")
    metadata = _Unpickler(data).load()
    _require_consistent(metadata)
    return metadata, False


class _Unpickler(pickle.Unpickler):
    """Makes only torch's own records. A large job has millions, so this is the unpickler in C, which checks only names.

    A pickle may set attributes on whatever it names. So it gets subclasses and functions that are made for it alone.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._known: dict[str, Any] = {"torch.Size": torch.Size, "collections.OrderedDict": OrderedDict}
        for cls in METADATA_CLASSES:
            self._known[name_of(cls)] = type(cls.__name__, (cls,), {})
        for name, function in METADATA_FUNCTIONS.items():
            self._known[name] = _private_copy(function)
        for name, cls in TYPES.items():
            if issubclass(cls, PurePath):  # Where it was first saved, which nothing reads.
                self._known[name] = _private_copy(str)

    def find_class(self, module: str, qualname: str) -> Any:
        module, qualname = current_name(module, qualname)
        name = f"{module}.{qualname}"
        found = self._known.get(name) or constant(module, qualname) or allowed_by_user().get(name)
        if found is None:
            raise Refused(name, "is no part of a list of contents")
        return found


def _private_copy(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda first="", *_: function(first)


def _require_consistent(metadata: Any) -> None:
    entries, paths, records = metadata.state_dict_metadata, metadata.planner_data, metadata.storage_data
    if paths and (paths.keys() != entries.keys() or any(key_of(path) != key for key, path in paths.items())):
        raise ValueError("its keys and their paths disagree")
    if not {index.fqn for index in records} <= entries.keys():
        raise ValueError("it has a record for no key")
    for key, entry in entries.items():
        if not isinstance(entry, BytesStorageMetadata) and not isinstance(entry.properties.dtype, torch.dtype):
            raise ValueError(f"its entry for {key} describes no tensor")
    if any(
        (type(each.relative_path), type(each.offset), type(each.length)) != (str, int, int) for each in records.values()
    ):
        raise ValueError("a record lies nowhere")
    places = {(index.fqn, record.relative_path, record.offset) for index, record in records.items()}
    if len(places) < len(records):
        raise ValueError("two chunks of a tensor have one record")


def make_up(chunks: list[ChunkStorageMetadata], shape: torch.Size) -> bool:
    """Whether the chunks hold each element once. Then their corners, counted with signs, cancel to the whole's."""
    cut = [dim for dim, size in enumerate(shape) if any((c.offsets[dim], c.sizes[dim]) != (0, size) for c in chunks)]
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, offsets, sizes in [(-1, (0,) * len(shape), shape), *((1, c.offsets, c.sizes) for c in chunks)]:
        for far in product((0, 1), repeat=len(cut)):
            corner = tuple(offsets[dim] + is_far * sizes[dim] for dim, is_far in zip(cut, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values()) and all(len(c.offsets) == len(c.sizes) == len(shape) for c in chunks)


def require_no_gaps(records: Any, sizes: dict[str, int]) -> None:
    """Our files hold nothing but records. So a gap means that a record now points at another's bytes."""
    spans = {(record.relative_path, record.offset, record.offset + record.length) for record in records}
    spans |= {(name, at, at) for name, size in sizes.items() for at in (0, size)}
    for (name, _, end), (next_name, start, _) in pairwise(sorted(spans)):
        if name == next_name and start != end:
            raise ValueError(f"its records do not make up {name}")

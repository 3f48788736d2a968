"""Opening what `torch.save` wrote: a zip archive with a pickle, and a member for each tensor's storage.

`torch.load` cannot do it with an unpickler of ours, since it hands an archive that looks like TorchScript to
`torch.jit.load` first.
"""

import io
import sys
import zipfile
from typing import IO, Any

import torch

from shardwise._torch.checkpoint import dtype_of_storage_class, typed_storage, validate_sparse_tensors
from shardwise.io.checkpoint.pickles import unpickler
from shardwise.io.checkpoint.pickles.names import Named, Refused, allowed_by_user


def read_archive(file: IO[bytes], *, instances: bool = True, values: bool = True) -> Any:
    """Return the object in an archive, or raise `Refused`. For `instances`, see `unpickler.loads`.

    Tensors are on the CPU, or if `values` is false, on the meta device.
    """
    with zipfile.ZipFile(file) as archive:
        return _ArchiveReader(archive, values).read(allowed_by_user(), instances)


def refusal_of(data: bytes) -> Refused | None:
    """Return the reason why `read_archive` would refuse what we have just pickled, or None.

    Nothing that the user has allowed is run for this, so the search ends at the first such class or function.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _ArchiveReader(archive, values=True).read({}, instances=True)
    except Refused as refusal:
        return None if refusal.name in allowed_by_user() else refusal
    except Exception:  # This only gives advice, and must never cost a save.
        return None
    return None


class _ArchiveReader:
    """Unpickles one archive, and reads its storages when the pickle asks for them."""

    def __init__(self, archive: zipfile.ZipFile, values: bool) -> None:
        self._archive, self._reads_values = archive, values
        self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        self._storages: dict[str, torch.UntypedStorage] = {}

    def read(self, allowed: dict[str, Any], instances: bool) -> Any:
        if "byteorder" in self._members and self._bytes_of("byteorder") != sys.byteorder.encode():
            raise ValueError("it was written on a machine with another byte order")
        try:
            return unpickler.loads(self._bytes_of("data.pkl"), self._storage, allowed, instances)
        finally:
            validate_sparse_tensors()

    def _bytes_of(self, name: str) -> bytes:
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed, which torch.save never does")
        if not member.CRC:  # Torch can be told to write no checksums. With None, `zipfile` checks none.
            member.CRC = None  # type: ignore[assignment]
        return self._archive.read(member)

    def _storage(self, description: tuple[Any, ...]) -> object:
        """Return the storage that a persistent id in the pickle describes."""
        _, cls, key, _, count = description
        dtype = dtype_of_storage_class(cls.qualname if type(cls) is Named else cls.__name__)
        if key not in self._storages:
            size = self._members[f"data/{key}"].file_size
            if size != count * dtype.itemsize:
                raise ValueError(f"a storage has {size} bytes for {count} elements of {dtype}")
            memory = torch.empty(size, dtype=torch.uint8, device="cpu" if self._reads_values else "meta")
            if self._reads_values and size:
                memory.copy_(torch.frombuffer(bytearray(self._bytes_of(f"data/{key}")), dtype=torch.uint8))
            self._storages[key] = memory.untyped_storage()
        return typed_storage(self._storages[key], dtype)

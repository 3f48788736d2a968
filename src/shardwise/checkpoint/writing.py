"""Replacing a checkpoint atomically.

The ranks write files under new names, beside the old ones. Then one rename puts the new `.metadata` in place, and
only after that are the old files removed. So at every moment the folder holds one whole checkpoint.
"""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from shardwise._torch.checkpoint import storage_info
from shardwise.checkpoint.folder import METADATA, Folder
from shardwise.checkpoint.metadata import metadata_bytes
from shardwise.checkpoint.visibility import settled
from shardwise.comm.exchanges import Exchanges
from shardwise.comm.rendezvous import name_ranks
from shardwise.errors import Error, FormatError

_CHECKPOINT_FILE = re.compile(r"__\d+_[0-9a-f]+\.distcp|\.metadata\.[0-9a-f]+\.tmp")


class WriteError(Error, OSError):
    """The file system refused a save."""


class Version:
    """A checkpoint that is being written."""

    def __init__(self, folder: Path, name: str, rank: int) -> None:
        self.folder, self.name = folder, name
        self.draft = folder / f"{METADATA}.{name}.tmp"
        self.own_file = folder / f"__{rank}_{name}.distcp"

    def write(self, items: dict[Any, Tensor | bytes]) -> dict[Any, Any]:
        """Where each item went."""
        records = {}
        with _writing(self.folder), _durable(self.own_file) as file:
            for name, item in items.items():
                start = file.tell()
                if isinstance(item, bytes):
                    file.write(item)
                else:
                    _save_tensor(item, file)
                records[name] = storage_info(self.own_file.name, start, file.tell() - start)
        return records

    def publish(self, metadata: Any) -> None:
        with _writing(self.folder):
            with _durable(self.draft) as file:
                file.write(metadata_bytes(metadata))
            _sync_names(self.folder)
            self.draft.replace(self.folder / METADATA)
        _sync_names(self.folder)
        _remove_all_but({record.relative_path for record in metadata.storage_data.values()}, self.folder)


@contextmanager
def new_version(folder: Path, job: Exchanges) -> Iterator[Version]:
    """If the block fails before `publish`, what was written is removed."""
    name, is_new = job.share(lambda: _begin(folder))
    version = Version(folder, name, job.rank)
    try:
        if blind := [rank for rank, sees in enumerate(settled(folder, version.draft.exists, job)) if not sees]:
            raise WriteError(
                f"the folder that rank 0 saves to is not the one that {name_ranks(blind)} would save to, {folder}. "
                "Give every rank the same path, on a file system that all of them share."
            )
        yield version
    except BaseException:
        # Only rank 0 knows whether it has published. What other ranks write after this, the next save removes.
        with suppress(OSError):
            if job.rank == 0 and version.draft.exists():
                for file in (*folder.glob(f"__*_{name}.distcp"), version.draft):
                    file.unlink()
                if is_new:
                    folder.rmdir()
        raise


def _begin(folder: Path) -> tuple[str, bool]:
    is_new = not folder.exists()
    if not is_new and not folder.is_dir():
        raise WriteError(f"cannot save to {folder}: it is a file, and a checkpoint is a folder. Choose another path.")
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FormatError):  # Make room: a save that was killed may have left files.
            _remove_all_but(Folder(folder).files if (folder / METADATA).exists() else set(), folder)
        version = Version(folder, uuid.uuid4().hex[:16], 0)
        version.draft.touch()
    return version.name, is_new


def _save_tensor(box: Tensor, file: BinaryIO) -> None:
    box = box.cpu().resolve_conj().resolve_neg()
    if not box.is_contiguous() or box.untyped_storage().nbytes() != box.nbytes:  # torch.save writes the whole storage.
        box = box.clone(memory_format=torch.contiguous_format)
    try:
        torch.save(box, file)
    except RuntimeError as error:  # Closing the archive fails too, which hides why the write did.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # Some file systems cannot, and then need not.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_all_but(kept: set[str], folder: Path) -> None:
    for file in folder.iterdir():
        if file.name not in kept and _CHECKPOINT_FILE.fullmatch(file.name):
            with suppress(OSError):
                file.unlink()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"cannot save to {folder}: {error.strerror or error}. An earlier checkpoint there is still whole."
        raise WriteError(error.errno, reason) from error

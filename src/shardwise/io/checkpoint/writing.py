"""Replacing a checkpoint atomically.

The ranks write files under new names, beside the old ones. Then one rename puts the new `.metadata` in place, and
only after that are the old files removed. So at every moment the folder holds one whole checkpoint.

That holds if several jobs save at once too, and needs no lock, which not every shared file system has. A save makes its
draft of `.metadata` before any other file, and can publish only by renaming that very file. Whoever wants to remove
a save's files removes its draft first, and then looks at `.metadata`: by then that save has published, or never will.
"""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

import torch
from torch import Tensor

from shardwise._torch.checkpoint import storage_info
from shardwise.comm.exchanges import Exchanges
from shardwise.comm.rendezvous import name_ranks
from shardwise.errors import Error, FormatError
from shardwise.io.checkpoint.folder import METADATA, Folder
from shardwise.io.checkpoint.metadata import metadata_bytes
from shardwise.io.checkpoint.visibility import wait_visible

_CHECKPOINT_FILE = re.compile(r"__\d+_([0-9a-f]+)\.distcp|\.metadata\.([0-9a-f]+)\.tmp")  # A group has the save's name.


class WriteError(Error, OSError):
    """The file system refused a save."""


class NewCheckpoint:
    """A checkpoint that is being written. Its files have the save's random `name` in theirs."""

    def __init__(self, folder: Path, name: str, rank: int) -> None:
        self.folder, self.name = folder, name
        self.draft = folder / f"{METADATA}.{name}.tmp"
        self.own_file = folder / f"__{rank}_{name}.distcp"

    def write(self, items: dict[Any, Tensor | bytes]) -> dict[Any, Any]:
        """Write this rank's file, and return the record that says where each item is in it."""
        records = {}
        with _writing(self.folder), _durable(self.own_file, "wb") as file:
            for name, item in items.items():
                start = file.tell()
                if isinstance(item, bytes):
                    file.write(item)
                else:
                    _save_tensor(item, file)
                records[name] = storage_info(self.own_file.name, start, file.tell() - start)
        return records

    def publish(self, metadata: Any) -> None:
        """Make this the folder's checkpoint, and remove older files. Rank 0 calls it once all ranks have written."""
        data = metadata_bytes(metadata)
        with _writing(self.folder):
            try:
                with _durable(self.draft, "r+b") as file:  # This mode fails if the draft has been removed.
                    file.write(data)
                _sync_names(self.folder)
                self.draft.replace(self.folder / METADATA)
            except FileNotFoundError:
                raise _overtaken_error(self.folder) from None
        _sync_names(self.folder)
        _remove_unpublished(self.folder, known={data: {each.relative_path for each in metadata.storage_data.values()}})


@contextmanager
def begin_save(folder: Path, job: Exchanges) -> Iterator[NewCheckpoint]:
    """Begin a save, once every rank can see the folder. If the block fails before `publish`, its files are removed."""
    name, is_new = job.share(lambda: _begin(folder))
    checkpoint = NewCheckpoint(folder, name, job.rank)
    try:
        sees_draft = wait_visible(folder, checkpoint.draft.exists, job)
        if blind := [rank for rank, sees in enumerate(sees_draft) if not sees]:
            if 0 in blind:
                raise _overtaken_error(folder)
            raise WriteError(
                f"the folder that rank 0 saves to is not the one that {name_ranks(blind)} would save to, {folder}. "
                "Give every rank the same path, on a file system that all of them share."
            )
        yield checkpoint
    except BaseException:
        # Other ranks may still be writing. The next save removes what they leave.
        with suppress(OSError):
            if job.rank == 0:
                _remove_unpublished(folder, only=name)
                if is_new:
                    folder.rmdir()
        raise


def _begin(folder: Path) -> tuple[str, bool]:
    """Create the folder and the draft of `.metadata`. Return the save's name, and whether the folder is new."""
    is_new = not folder.exists()
    if not is_new and not folder.is_dir():
        raise WriteError(f"cannot save to {folder}: it is a file, and a checkpoint is a folder. Choose another path.")
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _remove_unpublished(folder)  # Make room: a save that was killed may have left files.
        checkpoint = NewCheckpoint(folder, uuid.uuid4().hex[:16], 0)
        checkpoint.draft.touch()
    return checkpoint.name, is_new


def _save_tensor(box: Tensor, file: BinaryIO) -> None:
    box = box.cpu().resolve_conj().resolve_neg()
    if not box.is_contiguous() or box.untyped_storage().nbytes() != box.nbytes:  # torch.save writes the whole storage.
        box = box.clone(memory_format=torch.contiguous_format)
    try:
        torch.save(box, file)
    except RuntimeError as error:  # Closing the archive fails too, which hides why the write did.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


@contextmanager
def _durable(path: Path, mode: Literal["wb", "r+b"]) -> Iterator[BinaryIO]:
    """Open a file, and flush it to the disk at the end of the block."""
    with open(path, mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _sync_names(folder: Path) -> None:
    """Flush the folder's list of names to the disk, so that new and renamed files survive a crash."""
    with suppress(OSError):  # Some file systems cannot, and then need not.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_unpublished(folder: Path, only: str | None = None, known: dict[bytes, set[str]] | None = None) -> None:
    """Remove the files of every save but the published one, or `only` those of the save with that name.

    `known` has the files that belong to a `.metadata` with certain bytes, which saves parsing it.
    """
    saves: dict[str, list[Path]] = {}
    for file in folder.iterdir():
        if match := _CHECKPOINT_FILE.fullmatch(file.name):
            saves.setdefault(match[1] or match[2], []).append(file)
    ended = []  # The files of the saves whose drafts are gone, so that they can no longer publish.
    for name, files in saves.items():
        if only in (None, name):
            with suppress(OSError):
                NewCheckpoint(folder, name, 0).draft.unlink(missing_ok=True)
                ended += files
    try:
        kept = (known or {}).get((folder / METADATA).read_bytes()) or Folder(folder).files
    except FileNotFoundError:
        kept = set()
    except (OSError, FormatError):  # Then any file might be needed.
        return
    for file in ended:
        if file.name not in kept:
            with suppress(OSError):
                file.unlink()


def _overtaken_error(folder: Path) -> WriteError:
    """Return the error for a save whose draft someone else has removed."""
    return WriteError(
        f"cannot save to {folder}: another job has begun to save there, or this save's files were removed. Give each "
        "job a folder of its own. A checkpoint that is there is still whole."
    )


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `WriteError`."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        reason = f"cannot save to {folder}: {error.strerror or error}. An earlier checkpoint there is still whole."
        raise WriteError(error.errno, reason) from error

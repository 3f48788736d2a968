"""Saving a folder of files that several ranks write, so that a save that is cut off is never taken for a complete one.

The files go to a hidden staging folder first. If the target does not exist, one rename makes the staging folder the
target. If it does, one rename makes it the target's subfolder `.finished`, and the files then move up one by one.
Whoever finds a `.finished` later can complete that move.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from shardwise.comm.job import joined_job
from shardwise.errors import FormatError
from shardwise.tensor.alone import all_ranks_are_here

_UNFINISHED, _FINISHED = ".unfinished", ".finished"
# A rank waits for the others to come and save too for as long as it would before it read this much: a few seconds.
_PATIENCE_BYTES = 2**28


@contextmanager
def staged_folder(folder: Path, staging_parent: Path, moves_files: bool, may_save_alone: bool) -> Iterator[Path]:
    """Yield the folder to write to, and then move its files to `folder`. `extend.saving_atomically` has the details."""
    job = joined_job()
    is_together = job is not None and job.size > 1 and all_ranks_are_here(("a save", folder), _PATIENCE_BYTES)
    if not is_together and not may_save_alone:
        yield folder
        return

    def wait_for_all() -> None:
        if job is not None and is_together:
            job.collect(lambda: None)

    beside = staging_parent / f".{folder.name}{_UNFINISHED}"
    staged = folder / _UNFINISHED if folder.exists() else beside
    wait_for_all()
    if moves_files:
        finish_moving(folder)
        for leftover in (staged, beside):
            shutil.rmtree(leftover, ignore_errors=True)
    wait_for_all()
    with job.busy() if job is not None else nullcontext():
        yield staged
    wait_for_all()
    if moves_files:
        _publish(staged, folder)
    wait_for_all()


def _publish(staged: Path, folder: Path) -> None:
    """Mark the save as complete with one rename, and then move its files into place."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # Another machine that shares the disk has done it.
        try:
            staged.rename(folder)
        except OSError:  # The folder has files already.
            staged.rename(folder / _FINISHED)
    finish_moving(folder)


def finish_moving(folder: Path) -> None:
    """Move any files in the folder's `.finished` into place. It is safe to repeat, and to run on several ranks."""
    if folder.name.endswith(_UNFINISHED):
        raise FormatError(f"the saving of {folder} was cut off. Delete it, and resume from an earlier one.")
    finished = folder / _FINISHED
    for root, _, names in os.walk(finished):
        target = folder / Path(root).relative_to(finished)
        target.mkdir(exist_ok=True)
        for name in names:
            with suppress(FileNotFoundError):  # Another rank has moved it.
                os.replace(Path(root, name), target / name)
    shutil.rmtree(finished, ignore_errors=True)

"""Replacing a file safely, and the temporary folders in which native code is built and loaded."""

import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwise.errors import Error

STAGING_PREFIX = ".shardwise-"  # Of the folder in which `replace_file` writes.
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORBIDDEN = (errno.EACCES, errno.EROFS)


class FolderError(Error, OSError):
    """A temporary folder is full, or may not be used."""


def replace_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Write a file so that no reader sees part of it, and a failure leaves the old one."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=STAGING_PREFIX) as folder:
            Path(folder, "new").touch(mode)
            Path(folder, "new").write_bytes(content)
            os.replace(Path(folder, "new"), path)
    except OSError as error:  # It names no file, or the temporary one. Name the user's instead.
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """Give a temporary folder for building or loading native code. Raise `FolderError` if it is unfit for that."""
    with (
        explaining_folders(),
        tempfile.TemporaryDirectory(prefix="shardwise-", dir=parent, ignore_cleanup_errors=True) as folder,
    ):
        try:
            yield Path(folder)
        except Exception as error:
            # This is how the loader fails on a file system that is mounted with `noexec`.
            if sys.platform == "linux" and os.statvfs(folder).f_flag & os.ST_NOEXEC and "map segment" in str(error):
                raise PermissionError(errno.EACCES, "it does not allow execution") from error
            raise


@contextmanager
def explaining_folders() -> Iterator[None]:
    """Turn a failure that comes from a full or forbidden temporary folder into a `FolderError` that names the folder.

    Inductor and the C++ compiler use such folders too, and their own errors name none.
    """
    try:
        yield
    except Exception as error:
        folders = {"TMPDIR": tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"}
        if (own := os.environ.get("TORCHINDUCTOR_CACHE_DIR")) and not own.startswith(folders["TMPDIR"]):
            folders["TORCHINDUCTOR_CACHE_DIR"] = own
        if isinstance(error, FolderError) or (fault := _find_folder_error(error)) is None:
            raise
        if fault.filename and not str(fault.filename).startswith(tuple(folders.values())):
            raise
        raise FolderError(
            fault.errno,
            f"shardwise cannot build or load kernels in the temporary folder {' or '.join(folders.values())}: "
            f"{fault.strerror}. Set {' and '.join(folders)} to a writable folder that has room and allows execution.",
        ) from error


def _find_folder_error(error: BaseException) -> OSError | None:
    """Search an exception and its causes for a sign of a full or forbidden folder, and return that as an `OSError`."""
    if isinstance(error, OSError) and (error.errno in _FULL + _FORBIDDEN or "temporary directory" in str(error)):
        return error
    for number in _FULL:  # The compiler's failure arrives as its text.
        if os.strerror(number) in str(error):
            return OSError(number, os.strerror(number))
    cause = error.__cause__ or error.__context__
    return _find_folder_error(cause) if cause else None

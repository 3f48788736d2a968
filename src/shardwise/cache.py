"""The folder in which measurements, plans and generated code are kept between runs, and temporary ones."""

import errno
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from shardwise.errors import Error

T = TypeVar("T")

_SEAL_BYTES = 16
_FULL, _FORBIDDEN = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), (errno.EACCES, errno.EROFS)


class FolderError(Error, OSError):
    """A temporary folder is full, or may not be used."""


def entry(kind: str, *key: object) -> Path:
    """The file for `key`, whose parts must have a stable `repr`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwise"
    folder = Path(os.environ.get("SHARDWISE_CACHE") or default).expanduser()
    return folder / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def read(path: Path) -> bytes | None:
    """An entry's content, or None if it is missing or damaged."""
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    content = sealed[_SEAL_BYTES:]
    return content if sealed[:_SEAL_BYTES] == _seal(content) else None


def write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, _seal(content) + content)
    except OSError as error:
        warnings.warn(
            f"shardwise cannot write its cache ({error.strerror}: {path.parent.parent}), so every run plans and "
            "compiles afresh. Set SHARDWISE_CACHE to a writable folder.",
            stacklevel=1,
        )


def made_once(path: Path, make: Callable[[], bytes], patience: float) -> bytes:
    """An entry's content. Of the processes that miss it, one makes it, and the others wait up to `patience` seconds."""
    if (content := read(path)) is not None:
        return content
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # A folder that is read-only or has no locks, or a timeout.
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=patience))
        if (content := read(path)) is None:
            write(path, content := make())
    return content


def make_unclaimed(
    makers: Mapping[Path, Callable[[], T]], finish: Callable[[dict[Path, T]], dict[Path, bytes]]
) -> None:
    """Begin those entries that no other process has made or is making, one by one, and `finish` them together."""
    begun: dict[Path, T] = {}
    with ExitStack() as held:
        for path, make in makers.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(path.with_suffix(".lock"), timeout=0))
            except (OSError, NotImplementedError):  # It is another's, or `made_once` must do without the folder.
                continue
            if not path.exists():
                begun[path] = make()
        for path, content in finish(begun).items() if begun else ():
            write(path, content)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file so that no reader sees part of it, and a failure leaves the old one."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".shardwise-") as folder:
            Path(folder, "new").write_bytes(content)
            os.replace(Path(folder, "new"), path)
    except OSError as error:  # It names no file, or one that the user never heard of.
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """For building or loading native code."""
    with (
        explaining_folders(),
        tempfile.TemporaryDirectory(prefix="shardwise-", dir=parent, ignore_cleanup_errors=True) as folder,
    ):
        try:
            yield Path(folder)
        except Exception as error:
            if sys.platform == "linux" and os.statvfs(folder).f_flag & os.ST_NOEXEC and "map segment" in str(error):
                raise PermissionError(errno.EACCES, "it does not allow execution") from error
            raise


@contextmanager
def explaining_folders() -> Iterator[None]:
    """Say so if a failure comes from a temporary folder. Inductor and the compiler use those too, and name none."""
    try:
        yield
    except Exception as error:
        folders = {"TMPDIR": tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"}
        if (own := os.environ.get("TORCHINDUCTOR_CACHE_DIR")) and not own.startswith(folders["TMPDIR"]):
            folders["TORCHINDUCTOR_CACHE_DIR"] = own
        if isinstance(error, FolderError) or (fault := _folder_fault(error)) is None:
            raise
        if fault.filename and not str(fault.filename).startswith(tuple(folders.values())):
            raise
        raise FolderError(
            fault.errno,
            f"shardwise cannot build or load kernels in the temporary folder {' or '.join(folders.values())}: "
            f"{fault.strerror}. Set {' and '.join(folders)} to a writable folder that has room and allows execution.",
        ) from error


def _folder_fault(error: BaseException) -> OSError | None:
    if isinstance(error, OSError) and (error.errno in _FULL + _FORBIDDEN or "temporary directory" in str(error)):
        return error
    for number in _FULL:  # The compiler's failure arrives as its text.
        if os.strerror(number) in str(error):
            return OSError(number, os.strerror(number))
    return _folder_fault(cause) if (cause := error.__cause__ or error.__context__) else None


@cache
def code_version() -> str:
    """Changes with any change to shardwise itself, so that no entry outlives the code that made it."""
    digest = hashlib.sha256()
    for source in sorted(path for pattern in ("*.py", "*.h") for path in Path(__file__).parent.rglob(pattern)):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _seal(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_SEAL_BYTES).digest()

"""The folder in which measurements, plans and generated code are kept between runs.

An entry is one file, named by a hash of its key. It starts with a checksum, so that a damaged one counts as missing.
Many processes may use the folder at once. When it outgrows its limit, the least recently used entries are deleted.
"""

import hashlib
import os
import re
import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from filelock import FileLock

from shardwise.folders import STAGING_PREFIX, replace_file
from shardwise.units import parse_bytes

T = TypeVar("T")

# The cache's subfolders. Nothing else is ever deleted, since SHARDWISE_CACHE may name a folder that has other uses.
KINDS = (
    "hardware",  # Measurements.
    "plans",
    "kernels",  # The code that was generated for a graph. The key includes shardwise's own source.
    "libraries",  # Native code, keyed by its C++ alone.
    "index",  # Which library holds each of Inductor's kernels.
    "products",  # Our own C++ kernels, likewise keyed by their text.
)
MEASUREMENTS = "hardware"

_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")
_CHECKSUM_BYTES = 16
_DEFAULT_LIMIT = "10GiB"
_TRIMMED_SHARE = 0.9  # Of the limit. Trimming leaves some room, so that the next write need not trim again.
_WRITERS = 16  # How many processes may be filling that room at once.
_ABANDONED_SECONDS = 3600  # A temporary folder or unused lock of this age was left by a process that is gone.

# By folder and limit: how many bytes this process may write before it looks at the folder's size again.
_allowance: dict[tuple[Path, int], int] = {}


class CacheEntry(NamedTuple):
    """One file in the cache. `last_used` is its modification time, which `read` updates."""

    path: Path
    size: int
    last_used: float


def folder() -> Path:
    """Return the cache's folder: SHARDWISE_CACHE, or else `shardwise` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwise"
    return Path(os.environ.get("SHARDWISE_CACHE") or default).expanduser()


def limit() -> int:
    """Return the number of bytes that the cache may hold, which SHARDWISE_CACHE_LIMIT sets."""
    try:
        return parse_bytes(os.environ.get("SHARDWISE_CACHE_LIMIT") or _DEFAULT_LIMIT) or 0
    except ValueError as error:
        raise ValueError(f"SHARDWISE_CACHE_LIMIT: {error}") from None


def entry(kind: str, *key: object) -> Path:
    """Return the path of the entry for `key`, whose parts must have a stable `repr`. `kind` is one of `KINDS`."""
    assert kind in KINDS
    return folder() / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def read(path: Path, counts_as_use: bool = True) -> bytes | None:
    """Return an entry's content, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if counts_as_use:
        with suppress(OSError):  # A cache that is read-only still serves.
            os.utime(path)  # Many file systems do not keep the time of the last read.
    content = stored[_CHECKSUM_BYTES:]
    return content if stored[:_CHECKSUM_BYTES] == _checksum(content) else None


def write(path: Path, content: bytes) -> None:
    """Store an entry, and drop the least recently used ones if the cache has outgrown its limit."""
    max_bytes = limit()
    size = _CHECKSUM_BYTES + len(content)
    try:
        _make_folder_of(path)
        if size <= max_bytes:  # A larger entry would push out everything else, and then be dropped itself.
            replace_file(path, _checksum(content) + content, mode=0o644)
    except OSError as error:
        warnings.warn(
            f"shardwise cannot write its cache ({error.strerror}: {path.parent.parent}), so every run plans and "
            "compiles afresh. Set SHARDWISE_CACHE to a writable folder.",
            stacklevel=1,
        )
    key = folder(), max_bytes
    _allowance[key] = _allowance.get(key, 0) - size
    if _allowance[key] < 0:
        _allowance[key] = (max_bytes - _trim(max_bytes)) // _WRITERS


def read_or_make(path: Path, make: Callable[[], bytes], patience: float) -> bytes:
    """Return an entry's content, and make and store it first if it is missing.

    Of the processes that miss it at once, one makes it. The others wait up to `patience` seconds for that one, and then
    make it themselves.
    """
    if (content := read(path)) is not None:
        return content
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # A folder that is read-only or has no locks, or a timeout.
            _make_folder_of(path)
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=patience))
        if (content := read(path)) is None:
            content = make()
            write(path, content)
    return content


def make_unclaimed(
    makers: Mapping[Path, Callable[[], T]], finish: Callable[[dict[Path, T]], dict[Path, bytes]]
) -> None:
    """Make those entries that no other process has made or is making, so that processes share the work.

    Each entry's maker begins it, under the entry's lock. Then one call of `finish` turns all the makers' results into
    contents.
    """
    begun: dict[Path, T] = {}
    with ExitStack() as held:
        for path, make in makers.items():
            try:
                _make_folder_of(path)
                held.enter_context(FileLock(path.with_suffix(".lock"), timeout=0))
            except (OSError, NotImplementedError):  # Another process has it, or the folder cannot be used.
                continue
            if not path.exists():
                begun[path] = make()
        if begun:
            for path, content in finish(begun).items():
                write(path, content)


def entries() -> list[CacheEntry]:
    """List all entries in the cache."""
    found = []
    for path in _paths():
        if _ENTRY_NAME.fullmatch(path.name):
            with suppress(OSError):  # Another process has just dropped it.
                status = path.stat()
                found.append(CacheEntry(path, status.st_size, status.st_mtime))
    return found


def clear() -> None:
    """Delete every entry. Jobs that are running make what they need again."""
    for each in entries():
        each.path.unlink(missing_ok=True)
    _remove_leftovers(older_than=0)


@cache
def code_version() -> str:
    """Return a hash of shardwise's own source. As part of a key, it keeps other versions from using the entry."""
    digest = hashlib.sha256()
    for source in sorted(path for pattern in ("*.py", "*.h") for path in Path(__file__).parent.rglob(pattern)):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _trim(max_bytes: int) -> int:
    """Drop entries if they take more than `max_bytes`, and return the size of those that remain."""
    found = entries()
    size = sum(each.size for each in found)
    if size <= max_bytes:
        return size
    # Measurements go last. They are tiny, and a resumed run needs them to get the plan that it had.
    for each in sorted(found, key=lambda each: (each.path.parent.name == MEASUREMENTS, each.last_used)):
        if size <= _TRIMMED_SHARE * max_bytes:
            break
        with suppress(OSError):
            each.path.unlink(missing_ok=True)
            size -= each.size
    _remove_leftovers(older_than=_ABANDONED_SECONDS)
    return size


def _remove_leftovers(older_than: float) -> None:
    """Remove the locks of entries that are gone, and what killed processes left half written."""
    now = time.time()
    for path in _paths():
        is_lock = path.suffix == ".lock" and _ENTRY_NAME.fullmatch(path.stem)
        with suppress(OSError):
            age = now - path.stat().st_mtime
            if path.name.startswith(STAGING_PREFIX) and age > _ABANDONED_SECONDS:
                shutil.rmtree(path)
            elif is_lock and age >= older_than and not path.with_suffix("").exists():
                path.unlink()


def _paths() -> Iterator[Path]:
    """Yield every path in the cache's subfolders, locks and temporary folders included."""
    for kind in KINDS:
        with suppress(OSError):
            yield from list((folder() / kind).iterdir())


def _make_folder_of(path: Path) -> None:
    """Create an entry's folders. Entries hold native code, so only the owner may write there, whatever the umask."""
    for each in (path.parent.parent, path.parent):
        each.mkdir(mode=0o755, parents=True, exist_ok=True)


def _checksum(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_CHECKSUM_BYTES).digest()

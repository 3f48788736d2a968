"""The folder in which measurements, plans and generated code are kept between runs."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

_SEAL_BYTES = 16


def entry(kind: str, *key: Any) -> Path:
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


def replace_file(path: Path, content: bytes) -> None:
    """Write a file so that no reader sees part of it, and a failure leaves the old one."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".shardwise-") as folder:
        Path(folder, "new").write_bytes(content)
        os.replace(Path(folder, "new"), path)


@cache
def code_version() -> str:
    """Changes with any change to shardwise itself, so that no entry outlives the code that made it."""
    digest = hashlib.sha256()
    for source in sorted(path for pattern in ("*.py", "*.h") for path in Path(__file__).parent.rglob(pattern)):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _seal(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_SEAL_BYTES).digest()

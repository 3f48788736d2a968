"""Checks the file paths that users give."""

import os
import re
from pathlib import Path

from shardwise.errors import Error

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # `Path` keeps only one of the two slashes.


def local_path(path: str | os.PathLike[str], reads: bool = False) -> Path:
    """Return the path with `~` expanded, and raise if it is a URL.

    If the caller only `reads`, a path that looks like a URL is accepted when it exists locally.
    """
    text = os.fspath(path)
    if _URL.match(text) and not (reads and os.path.exists(text)):
        raise Error(
            f"{text} is a URL, and shardwise reads and writes only files. Give a path on a file system that all ranks "
            "share, and copy to or from the URL with another tool."
        )
    return Path(text).expanduser()

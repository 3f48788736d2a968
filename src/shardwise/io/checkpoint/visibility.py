"""Waiting until all ranks see the same files.

A network file system caches that a name was absent, so a file that one rank has made may appear late on another.
"""

import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from shardwise.comm.exchanges import Exchanges

T = TypeVar("T", bound=Hashable)

SECONDS_TO_APPEAR = 65.0  # By default, NFS caches what it knows of a folder for up to 60 seconds.
_SECONDS_UNDER_OTHER_PATHS = 2.0  # If the ranks were given different paths, they are probably different folders.


def wait_visible(folder: Path, look: Callable[[], T], ranks: Exchanges) -> list[T]:
    """Call `look` on every rank until all get the same result or time runs out, and return each rank's last result."""
    began = time.monotonic()
    while True:
        found = ranks.collect(lambda: (look(), os.path.abspath(folder), time.monotonic() - began))
        views, paths, waited = zip(*found, strict=True)
        patience = SECONDS_TO_APPEAR if len(set(paths)) == 1 else _SECONDS_UNDER_OTHER_PATHS
        if len(set(views)) == 1 or waited[0] > patience:
            return list(views)
        time.sleep(min(0.05 + waited[0] / 10, 1))
        for known in reversed([folder, *folder.absolute().parents[:2]]):
            with suppress(OSError):
                os.scandir(known).close()  # Opening a folder makes NFS ask the server about it.

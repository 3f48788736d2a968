"""Waiting until all ranks see the same files. A network file system remembers that a name was absent."""

import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from shardwise.comm.exchanges import Exchanges

T = TypeVar("T", bound=Hashable)

SECONDS_TO_APPEAR = 65.0  # NFS keeps what it knows of a folder for up to 60, unless it is mounted otherwise.
_SECONDS_UNDER_OTHER_PATHS = 2.0  # Then they are probably other folders.


def settled(folder: Path, look: Callable[[], T], ranks: Exchanges) -> list[T]:
    """What `look` gives on each rank, once that is the same on all, or is not going to be."""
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

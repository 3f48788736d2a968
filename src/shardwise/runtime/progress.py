"""Telling the user, on rank 0, what a long first call is doing."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

QUIET_SECONDS = 2.0
_REMINDER_SECONDS = 30.0


@contextmanager
def stage(activity: str) -> Iterator[None]:
    """Says nothing unless the stage turns out to be long."""
    if os.environ.get("SHARDWISE_QUIET", "") not in ("", "0") or (dist.is_initialized() and dist.get_rank()):
        yield
        return
    began, ended, announced = time.monotonic(), threading.Event(), threading.Event()

    def report() -> None:
        while not ended.wait(_REMINDER_SECONDS if announced.is_set() else QUIET_SECONDS):
            _say(f"still {activity} ({time.monotonic() - began:.0f} s)" if announced.is_set() else f"{activity} ...")
            announced.set()

    reporter = threading.Thread(target=report, name="shardwise progress", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()
    if announced.is_set():
        _say(f"{activity} took {time.monotonic() - began:.1f} s")


def _say(text: str) -> None:
    print(f"shardwise: {text}", file=sys.stderr, flush=True)

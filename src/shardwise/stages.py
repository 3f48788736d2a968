"""The stages of a long first call: telling the user of them, on rank 0."""

import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from shardwise._torch.profiler import named
from shardwise.comm import interrupts

QUIET_SECONDS = 2.0
_REMINDER_SECONDS = 30.0


@contextmanager
def stage(activity: str) -> Iterator[None]:
    """A part of a first call."""
    with interrupts.allowed(), named(activity), _fewer_collections(), _announced(activity):
        yield


def is_rank_0() -> bool:
    """Without joining a job."""
    return dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Graphs are many small objects that stay alive, and the collector would double the time spent on them."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 200_000), 2, 16)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def _announced(activity: str) -> Iterator[None]:
    """Says nothing unless the stage turns out to be long."""
    if os.environ.get("SHARDWISE_QUIET", "") not in ("", "0") or not is_rank_0():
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

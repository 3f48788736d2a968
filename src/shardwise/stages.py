"""Marks the stages of a first call, such as tracing and planning, and reports the long ones on rank 0."""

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

QUIET_SECONDS = 2.0  # A shorter stage is not reported.
_REMINDER_SECONDS = 30.0


@contextmanager
def stage(activity: str) -> Iterator[None]:
    """Run a block as one stage, which `activity` names in progress messages and in the profiler.

    During it, Ctrl-C is allowed and the garbage collector runs less often.
    """
    with interrupts.allowed(), named(activity), fewer_collections(), _announced(activity):
        yield


def is_rank_0() -> bool:
    """Whether this process is rank 0. Asking does not join a job."""
    return dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Make garbage collection rare during the block.

    Graphs are many small objects that stay alive, and the collector would double the time spent on them.
    """
    thresholds = gc.get_threshold()
    youngest = max(thresholds[0], 200_000) if thresholds[0] else 0  # Zero means that collection is off.
    gc.set_threshold(youngest, 2, 16)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def _announced(activity: str) -> Iterator[None]:
    """Print the activity on rank 0 if the block turns out to be long, then reminders, and at the end its time."""
    if os.environ.get("SHARDWISE_QUIET", "") not in ("", "0") or not is_rank_0():
        yield
        return
    began = time.monotonic()
    ended, announced = threading.Event(), threading.Event()

    def report() -> None:
        while not ended.wait(_REMINDER_SECONDS if announced.is_set() else QUIET_SECONDS):
            if announced.is_set():
                _say(f"still {activity} ({time.monotonic() - began:.0f} s)")
            else:
                _say(f"{activity} ...")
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

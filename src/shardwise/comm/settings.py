"""The environment variables that the communication layer reads, and the cores it may use."""

import math
import os


def stall_seconds() -> float:
    """Return how long a rank waits for another before it reports a stall: `SHARDWISE_TIMEOUT`, or 600 seconds."""
    text = os.environ.get("SHARDWISE_TIMEOUT") or "600"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"SHARDWISE_TIMEOUT must be a positive number of seconds, not {text!r}")
    return min(seconds, 1e8)  # So that "inf" fits a timedelta.


def chosen_transport() -> str:
    """Return the transport for CPU tensors that `SHARDWISE_TRANSPORT` asks for."""
    choice = os.environ.get("SHARDWISE_TRANSPORT") or "auto"
    if choice not in ("auto", "tcp", "c10d"):
        raise ValueError(f"SHARDWISE_TRANSPORT must be 'auto', 'tcp' or 'c10d', not {choice!r}")
    return choice


def allowed_cores() -> list[int]:
    """Return the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def within_quota(cores: int) -> int:
    """Return how many of that many cores the container's CPU limit lets us keep busy."""
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, quota // period))

"""`sw.spawn`, which runs a function on several ranks of this machine, and the processes behind it.

Each rank is a new Python process that runs `rank_main.serve`, and takes its tasks from a pipe.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import torch.distributed as dist

from shardwise.comm.launch import loopback_store
from shardwise.comm.pickling import pickle_task
from shardwise.comm.remote_error import RemoteError
from shardwise.comm.rendezvous import LOOPBACK_INTERFACE
from shardwise.comm.settings import allowed_cores, chosen_transport, stall_seconds, within_quota
from shardwise.errors import RankError

T = TypeVar("T")

_TICK_SECONDS = 0.1
# After one rank fails, the others get this long to notice and to run their own handlers.
_GRACE_SECONDS = 1.5
_EXIT_SECONDS = 30.0
# This shell leads the ranks' Unix process group, and kills the group when its standard input closes. So the ranks end
# even if the caller is killed.
_SENTINEL = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]
_BOOTSTRAP = """\
import sys
from multiprocessing.connection import Connection
caller = Connection(int(sys.argv[1]))
sys.path[:], sys.argv[:] = caller.recv()
from shardwise.comm.rank_main import serve
serve(caller)
"""


def spawn(fn: Callable[..., T], ranks: int, *args: object) -> list[T]:
    """Run `fn(*args)` in `ranks` new processes on this machine, and return their results in rank order.

    The processes form a job, with torch.distributed initialised. `fn` may be a lambda or come from a notebook. If a
    rank raises an exception, it is raised here, with the rank's traceback as its cause.
    """
    if not callable(fn):
        raise TypeError(f"spawn(fn, ranks, *args) needs a function first, not {fn!r}")
    task = pickle_task(fn, args)
    with LocalRanks(ranks) as local:
        return local.run(task, last=True)


class LocalRanks:
    """Processes that form a job on this machine and run tasks in turn. They end with `close`, or with this process."""

    def __init__(self, ranks: int) -> None:
        if isinstance(ranks, bool) or not isinstance(ranks, int) or ranks < 1:
            raise ValueError(f"ranks must be a positive integer, not {ranks!r}")
        # These raise for a bad setting, which is better reported once here than by every rank.
        stall_seconds()
        chosen_transport()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._store: dist.Store | None = None
        self._sentinel = subprocess.Popen(_SENTINEL, stdin=subprocess.PIPE, preexec_fn=os.setpgrp)
        try:
            self._store = store = loopback_store()
            environment = _rank_environment(ranks, store.port)
            for rank in range(ranks):
                self._launch({**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)})
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "LocalRanks":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def run(self, task: bytes, *, last: bool = False, timeout: float = float("inf")) -> list[Any]:
        """Run a task from `pickle_task` on every rank, and return their results.

        After the `last` task, or after an error, the ranks take no more tasks, and only `close` may be called.
        """
        self.start(task, last=last)
        results, failures = self._wait_for_outcomes(timeout)
        if failures:
            raise _root_cause(failures)
        if last:
            self.wait_for_exit(_EXIT_SECONDS)
        return [pickle.loads(results[rank]) for rank in range(len(self._pipes))]

    def start(self, task: bytes, *, last: bool) -> None:
        """Send a task to every rank, and do not wait for it."""
        for pipe in self._pipes:
            with suppress(OSError):  # A dead rank is reported with the outcomes.
                pipe.send((task, last))

    def raise_failure(self) -> None:
        """Raise as `run` does, if a task from `start` has failed. Call this only while no rank should have returned."""
        if any(pipe.poll() for pipe in self._pipes):
            raise _root_cause(self._wait_for_outcomes(_GRACE_SECONDS)[1])

    def wait_for_exit(self, seconds: float) -> None:
        """Give the ranks that long to flush their files, run their exit handlers and end."""
        deadline = time.monotonic() + seconds
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))

    def end(self, rank: int) -> str | None:
        """Kill one rank. If it was dead already, return a description of how it ended."""
        process = self._processes[rank]
        with suppress(subprocess.TimeoutExpired):
            process.wait(5 * _TICK_SECONDS)  # A dying process closes its connections first.
            return _describe_exit(process)
        process.kill()
        return None

    def close(self) -> None:
        """Kill the ranks, and any processes that they have started in their Unix process group."""
        if self._sentinel.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._sentinel.pid, signal.SIGKILL)
        for process in self._processes:
            process.kill()  # In case it left the group.
            process.wait()
        if self._sentinel.returncode is None:
            self._sentinel.communicate()
        for pipe in self._pipes:
            pipe.close()
        self._store = None

    def _launch(self, environment: dict[str, str]) -> None:
        ours, theirs = Pipe()
        group = self._sentinel.pid
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                preexec_fn=lambda: os.setpgid(0, group),
            )
        self._processes.append(process)
        self._pipes.append(ours)
        ours.send((sys.path, sys.argv))

    def _wait_for_outcomes(self, timeout: float) -> tuple[dict[int, bytes], list[RemoteError | str]]:
        """Wait for the current task. Return the pickled results by rank, and the failures in the order they happened.

        A failure is a rank's exception, or a sentence about a rank that died or is stopped.
        """
        results: dict[int, bytes] = {}
        failures: list[RemoteError | str] = []
        running = dict(enumerate(self._pipes))
        stopped_seconds = dict.fromkeys(running, 0.0)
        deadline = time.monotonic() + timeout
        while running and time.monotonic() < deadline:
            wait(list(running.values()), _TICK_SECONDS)
            deaths: list[str] = []
            errors: list[RemoteError] = []
            for rank, pipe in list(running.items()):
                process = self._processes[rank]
                stopped_seconds[rank] = stopped_seconds[rank] + _TICK_SECONDS if _is_stopped(process) else 0.0
                if process.poll() is not None or pipe.poll():
                    outcome = _receive(pipe)
                    if isinstance(outcome, bytes):
                        results[rank] = outcome
                    elif outcome is None:
                        deaths.append(f"rank {rank} {_describe_exit(process)}")
                    else:
                        errors.append(outcome)
                elif stopped_seconds[rank] > stall_seconds() + _GRACE_SECONDS:
                    deaths.append(f"rank {rank} has been stopped for over {stall_seconds():g} s (SHARDWISE_TIMEOUT)")
                else:
                    continue
                del running[rank]
            errors.sort(key=lambda error: error.time)
            failures += [*deaths, *errors]
            if failures:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if running and not failures:
            raise TimeoutError(f"ranks {sorted(running)} did not finish within {timeout:g} s")
        return results, failures


def _rank_environment(ranks: int, port: int) -> dict[str, str]:
    threads = max(1, within_quota(len(allowed_cores())) // ranks)
    return {
        "OMP_NUM_THREADS": str(threads),
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # As under torchrun, the launcher serves the store.
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    }


def _receive(pipe: Connection) -> bytes | RemoteError | None:
    """Return a rank's pickled result or its error, or None if it has sent neither."""
    with suppress(EOFError, OSError):
        if pipe.poll():
            outcome: bytes | RemoteError = pipe.recv()
            return outcome
    return None


def _is_stopped(process: "subprocess.Popen[bytes]") -> bool:
    """Return whether a signal such as SIGSTOP has suspended the process."""
    with suppress(ChildProcessError, AttributeError):  # It has been reaped, or this system has no waitid.
        return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def _describe_exit(process: "subprocess.Popen[bytes]") -> str:
    try:
        code = process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        return "closed its connection to the caller"
    if code >= 0:
        return f"exited with code {code} before it returned"
    return f"was killed by {signal.Signals(-code).name}" + (" (out of memory?)" if -code == signal.SIGKILL else "")


def _root_cause(failures: list[RemoteError | str]) -> BaseException:
    """Return the exception for the first failure. If that is a death, add what a rank that noticed it was doing."""
    first, *later = [failure if isinstance(failure, str) else failure.rebuild() for failure in failures]
    if not isinstance(first, str):
        return first
    reports = [error for error in later if isinstance(error, RankError)]
    death = RankError("\n".join([first, *map(str, reports[:1])]))
    death.__cause__ = reports[0].__cause__ if reports else None
    return death

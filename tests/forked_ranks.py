"""Starting ranks by forking a process that has imported torch already. A new one would take seconds to import it."""

import ctypes
import importlib
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from unittest import mock

from quick_imports import lasting_imports

_IMPORTED = ["shardwise.comm.rank_main", "shardwise.io.checkpoint", "torch._inductor.compile_fx", "pytest"]
_IMPORTED += [
    "transformers.models.llama.modeling_llama"
]  # A rank imports its test's module, and many of those need it.
_PR_SET_CHILD_SUBREAPER = 36


class Templates:
    """Rank 0 has a template of its own, so that ranks still differ in what a process draws, such as its hashes."""

    def __init__(self):
        self._started, self._modules = [], []

    def preload(self, *modules):
        """Ranks that start from now on have these modules too, which each template imports only once."""
        self._modules += modules

    @contextmanager
    def forking(self):
        """In this block `sw.spawn`, clusters and pools fork their ranks."""
        from shardwise.comm.spawn import LocalRanks

        with mock.patch.object(LocalRanks, "_launch", lambda *args: self._launch(*args)):
            yield

    def close(self):
        for process, pipe in self._started:
            pipe.close()
            process.kill()
            process.wait()

    def _launch(self, local, environment):
        self._started = self._started or [_start_template() for _ in range(2)]
        process, template = self._started[environment["RANK"] != "0"]
        ours, theirs = Pipe()
        with theirs, _adopting_orphans():
            template.send((environment, sys.path, sys.argv, os.getcwd(), local._sentinel.pid, self._modules))
            for descriptor in (theirs.fileno(), 1, 2):
                send_handle(template, descriptor, process.pid)
            local._processes.append(_Child(template.recv()))
        local._pipes.append(ours)


def _start_template():
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-u", __file__, str(theirs.fileno())]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}  # Threads do not survive a fork.
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]), ours


@contextmanager
def _adopting_orphans():
    """So a rank is this process's child, as one that it had started would be."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class _Child:
    """What `LocalRanks` uses of a `Popen`."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self):
        with suppress(ChildProcessError):  # Another thread was first.
            if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began >= timeout:
                raise subprocess.TimeoutExpired("a rank", timeout)
            time.sleep(0.005)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def _import(modules):
    if missing := [name for name in modules if name not in sys.modules]:
        with lasting_imports():
            for name in missing:
                with suppress(ImportError):  # The tests that need it are skipped.
                    importlib.import_module(name)


def _fork_on_request(caller):
    """Returns in each new rank, with its request."""
    while True:
        try:
            *request, group, modules = caller.recv()
        except EOFError:
            os._exit(0)
        descriptors = [recv_handle(caller) for _ in range(3)]
        _import(modules)
        reader, writer = Pipe(duplex=False)
        if (parent := os.fork()) == 0:
            if (rank := os.fork()) == 0:
                caller.close()
                return *request, descriptors
            os.setpgid(rank, group)
            writer.send(rank)
            os._exit(0)
        writer.close()
        os.waitpid(parent, 0)
        caller.send(reader.recv())
        for descriptor in descriptors:
            os.close(descriptor)


def _become_a_rank(environment, path, argv, folder, descriptors):
    import numpy
    import torch

    from shardwise.comm.rank_main import serve
    from shardwise.comm.transports import engine

    engine._SPIN_SECONDS = 2e-5  # The other worker's tests need the cores.
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:], sys.argv[:] = path, argv
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(descriptors[stream], stream)
        os.close(descriptors[stream])
    torch.seed(), numpy.random.seed()
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    serve(Connection(descriptors[0]))


if __name__ == "__main__":
    _import(_IMPORTED)
    _become_a_rank(*_fork_on_request(Connection(int(sys.argv[1]))))

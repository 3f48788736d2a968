"""Starting a script with torchrun or with `shardwise run`."""

import os
import subprocess
import sys

LAUNCHERS = {"torchrun": ["torch.distributed.run"], "shardwise": ["shardwise", "run"]}


def launch(launcher, *arguments, ranks=2, folder=None, **variables):
    """The finished process. With `ranks=None`, no flag says how to start them."""
    placing = [] if ranks is None else ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    command = [sys.executable, "-m", *LAUNCHERS[launcher], *placing, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
    return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=280)


def succeeds(*arguments, **options):
    process = launch(*arguments, **options)
    assert process.returncode == 0, process.stderr[-6000:]
    return process

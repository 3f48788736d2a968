"""Real launchers, in network namespaces of the test's own. Too slow for the quick suite: `make test-clusters`."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from shaped_link import ip

pytestmark = [pytest.mark.skipif(not os.environ.get("CLUSTERS"), reason="make test-clusters"), pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
INTERFACE = "cluster0"


@contextmanager
def machines(count):
    """On one switch, with no route to anything else. Machine i has the address 10.78.0.(i + 1)."""
    switch, *names = (f"shardwise-{os.getpid()}-{name}" for name in ("switch", *range(count)))
    with ExitStack() as cleanup:
        for name in (switch, *names):
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for index, name in enumerate(names):
            ip("-n", switch, "link", "add", f"port{index}", "type", "veth", "peer", "name", INTERFACE, "netns", name)
            ip("-n", switch, "link", "set", f"port{index}", "master", "bridge0", "up")
            ip("-n", name, "address", "add", f"10.78.0.{index + 1}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                ip("-n", name, "link", "set", interface, "up")
        yield names


@contextmanager
def running(machine, *arguments, **variables):
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("tests", "benchmarks"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "PYTHONPATH": paths} | variables
    command = ["ip", "netns", "exec", machine, sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_16_ranks_on_four_nodes_resume_when_torchrun_restarts_them(tmp_path):
    with machines(4) as names, ExitStack() as stack:
        torchrun = ["-m", "torch.distributed.run", "--nnodes=4", "--nproc-per-node=4", "--max-restarts=3"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.78.0.1:29400"]
        script = Path(__file__).with_name("train_with_a_crash.py"), tmp_path / "run"
        nodes = []
        for index, name in enumerate(names):
            own = f"--local-addr=10.78.0.{index + 1}", f"--rdzv-conf=is_host={index == 0}"
            nodes.append(stack.enter_context(running(name, *torchrun, *own, *script)))
        printed = "".join(node.communicate(timeout=800)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0] * 4 and "resumed at 2 with 3 rows" in printed


def test_the_ray_example_gives_one_workers_losses_and_resumes(tmp_path):
    def losses(folder, workers, steps):
        arguments = "--output", tmp_path / folder, "--workers", workers, "--steps", steps, "--backend", "eager"
        with running(name, ROOT / "examples" / "ray_train.py", *arguments, RAY_USAGE_STATS_ENABLED="0") as example:
            printed = example.communicate(timeout=280)[0]
        assert example.returncode == 0
        return [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", printed)]

    with machines(1) as (name,):
        ip("-n", name, "route", "add", "default", "dev", INTERFACE)  # Ray finds its own address by the routes.
        resumed, alone = losses("two", 2, 3) + losses("two", 2, 5), losses("one", 1, 5)
    assert len(alone) == 5 and resumed == pytest.approx(alone, abs=1e-4)

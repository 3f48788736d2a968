"""Two ranks in two network namespaces, joined by a rate-limited link. Needs root, and iproute2.

python benchmarks/shaped_link.py [--rate 1gbit] script.py [arguments]

runs the script as both ranks of a job, with torchrun's environment. To shardwise they are two machines.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

INTERFACE = "shaped0"
ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def ip(*arguments):
    try:
        subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        sys.exit(f"The shaped link needs root and iproute2. `ip {' '.join(arguments)}` failed: {reason}")


@contextmanager
def shaped_link(rate="1gbit"):
    """Yields the names of the two namespaces. They have no route to anything but each other.

    After a pause, 256 KiB pass at once. A rate such as "1gbit/16kb" allows only that much.
    """
    rate, _, burst = rate.partition("/")
    names = [f"shardwise-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                ip("-n", name, "link", "set", interface, "up")
            shape = f"tc qdisc add dev {INTERFACE} root tbf rate {rate} burst {burst or '256kb'} latency 50ms"
            ip("netns", "exec", name, *shape.split())
        yield names


def run_in(namespaces, arguments, environment=(), port=29500):
    """Runs `python *arguments` as both ranks, one thread each by default. Returns the first failing exit code, or 0."""
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": INTERFACE}
    job |= {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": str(port)}
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **dict(environment), **job}
    with ExitStack() as cleanup:
        ranks = []
        for rank, name in enumerate(namespaces):
            command = ["ip", "netns", "exec", name, sys.executable, *arguments]
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env={**environment, "RANK": str(rank)})))
            cleanup.callback(ranks[-1].kill)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
        return next((code for code in codes if code), 0)


def run_across_link(arguments, rate="1gbit"):
    with shaped_link(rate) as namespaces:
        return run_in(namespaces, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", default="1gbit", help="in each direction, as tc writes it")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    sys.exit(run_across_link([options.script, *options.arguments], options.rate))

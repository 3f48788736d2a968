"""Seconds from the end of `import torch` to the end of the first step, in new processes under torchrun.

That covers importing the rest, joining the job, and building the model. If lengths vary it covers a second step
too, after which nothing more is compiled. Cold runs begin with empty caches.

The workload `trl` is the unchanged SFT script of sft.py. It is timed from the start of torchrun
to the end of its third step.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch  # noqa: F401

IMPORTED = time.perf_counter()
NAMES = ["DDP, eager", "DDP, compiled", "shardwise"]


def first_step(name, workload):
    import torch.distributed as dist
    from steps import WORKLOADS
    from systems import SYSTEMS, varies

    dist.init_process_group("gloo")
    step = next(system for system in SYSTEMS if system.name == name).build(WORKLOADS[workload])
    for _ in range(1 + varies(WORKLOADS[workload])):
        step()
    dist.barrier()
    if dist.get_rank() == 0:
        print(time.perf_counter() - IMPORTED, flush=True)
    dist.destroy_process_group()


def three_trl_steps(name):
    import sft
    import torch.distributed as dist

    dist.init_process_group("gloo")
    step = next(system for system in sft.SYSTEMS if system.name == name).build(sft.Tuning(lora=False))
    step()
    step()
    dist.barrier()
    if dist.get_rank() == 0:
        print(time.time() - float(os.environ["LAUNCHED_AT"]), flush=True)
    dist.barrier()
    os._exit(0)  # The trainer's thread is still waiting to take a fourth.


def cold_and_warm(name, workload):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps precompiled headers in the temporary folder, whatever its cache's.
        caches = dict.fromkeys(("SHARDWISE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
        environment = os.environ | caches | {"OMP_NUM_THREADS": "1"}
        command = [*launch, __file__, workload, "--as-rank-of", name]

        def seconds():
            output = subprocess.check_output(command, env=environment | {"LAUNCHED_AT": str(time.time())})
            return float(output.split()[-1])

        return [seconds(), seconds()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["wide"])
    parser.add_argument("--systems", nargs="+")
    parser.add_argument("--as-rank-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank_of and options.workloads == ["trl"]:
        three_trl_steps(options.as_rank_of)
    elif options.as_rank_of:
        first_step(options.as_rank_of, options.workloads[0])
    else:
        from contest import print_table

        for each in options.workloads:
            names = options.systems or (["DDP", "shardwise run"] if each == "trl" else NAMES)
            rows = [[name, *(f"{seconds:.1f}" for seconds in cold_and_warm(name, each))] for name in names]
            print_table(each, ["System", "Cold, s", "Warm, s"], rows)

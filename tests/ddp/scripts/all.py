"""Runs the named scripts in turn, since starting ranks takes longer than they do."""

import runpy
import sys

import torch.distributed as dist

for name in sys.argv[1:]:
    runpy.run_module(name, run_name="__main__")
    dist.barrier()
dist.destroy_process_group()

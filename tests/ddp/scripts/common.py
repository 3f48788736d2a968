"""What these scripts share. None of them knows of shardwise."""

import os
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist


def start():
    """Gives the rank and the number of ranks. Each rank has a seed of its own."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(dist.get_rank())
    return dist.get_rank(), dist.get_world_size()


def path_of(name):
    return Path(os.environ["RESULTS"], name)


def report(name, *models, **values):
    """Each rank saves what it has seen, and the classes of its parameters."""
    kinds = [type(parameter).__name__ for model in models for parameter in model.parameters()]
    torch.save(values | {"kinds": kinds}, path_of(f"{name}.rank{dist.get_rank()}.pt"))

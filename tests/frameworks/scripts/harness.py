"""What these scripts share. They were written for DDP, and know nothing of shardwise but how to describe a model."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from frameworks.tiny import tokenizer

CASES = {}
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "dataloader_pin_memory": False}
QUIET |= {"learning_rate": 0.01, "adam_epsilon": 1e-4, "max_grad_norm": 0.5, "bf16": False, "save_strategy": "no"}
QUIET |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}


def case(function):
    """It runs in a folder of its own, and gives what is to be compared."""
    CASES[function.__name__] = function
    return function


def saved(model, folder):
    """With a tokenizer, for all ranks to load by name."""
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    dist.barrier()
    return folder


def logs_of(trainer):
    """With the weights that it has ended with."""
    logs = [
        {key: float(value) for key, value in log.items() if "second" not in key and "time" not in key}
        for log in trainer.state.log_history
    ]
    assert len(logs) > 1
    return {"logs": logs, "weights": trainer.model.state_dict(), **described(trainer.model_wrapped)}


def described(wrapper):
    """What differs between the launchers."""
    if "SHARDWISE_RUN" not in os.environ:
        return {"kinds": None}
    stats = vars(sys.modules["shardwise"].stats(wrapper))
    return {"kinds": stats | {"parameters": [type(parameter).__name__ for parameter in wrapper.parameters()]}}


def main():
    root = Path.cwd()
    dist.init_process_group("gloo")
    for name in sys.argv[1:] or CASES:
        (root / name).mkdir(exist_ok=True)
        os.chdir(root / name)
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        torch.manual_seed(0)
        torch.save(CASES[name](), f"rank{dist.get_rank()}.pt")
        dist.barrier()
    dist.destroy_process_group()

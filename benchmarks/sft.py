"""TRL's SFTTrainer and GRPOTrainer on SmolLM2-135M under DDP, FSDP2 and `shardwise run`; and the memory of loading.

The samples are the paragraphs of `pydoc_data.topics`, cut at 128 tokens. Systems take turns, a few steps at a time, and
see the same global batches. Accelerate has no FSDP for CPUs, so there `fully_shard` is applied by hand.
"""

import argparse
import ctypes
import os
import queue
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from contest import contest, print_table, print_times
from systems import System, device_mesh

import shardwise as sw
from shardwise.cli import rank as launcher

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Tuning:
    lora: bool
    is_grpo: bool = False


def as_launched():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)


def with_fsdp2(kind):
    from torch.distributed.fsdp import fully_shard

    class Trainer(kind):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            shard = partial(fully_shard, mesh=device_mesh(), reshard_after_forward=False)
            for block in (module for module in self.model.modules() if type(module).__name__.endswith("DecoderLayer")):
                shard(block)
            shard(self.model)
            self.model._is_accelerate_prepared = True  # So that it gets no DDP.

    return Trainer


def count_vowels(completions, **_):
    return [float(sum(map(text.count, "aeiou"))) for text in completions]


def build(workload, make):
    """The trainer runs in a thread, and takes one step each time that it is asked to."""
    import datasets
    import peft
    import transformers
    import trl

    began, asked, losses = time.perf_counter(), threading.Semaphore(0), queue.Queue()

    class Pacing(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            losses.put(logs["loss"])
            asked.acquire()

    as_launched()
    datasets.disable_progress_bars()
    paragraphs = [
        " ".join(words) for text in topics.values() for part in text.split("\n\n") if len(words := part.split()) > 7
    ]
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "ddp_find_unused_parameters": False}
    settings |= {"per_device_train_batch_size": 2, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"output_dir": tempfile.gettempdir(), "disable_tqdm": True, "report_to": "none"}
    torch.manual_seed(0)
    adapter = peft.LoraConfig(target_modules="all-linear") if workload.lora else None
    common = {"peft_config": adapter, "callbacks": [Pacing()]}
    if workload.is_grpo:
        data = datasets.Dataset.from_dict({"prompt": [" ".join(text.split()[:8]) for text in paragraphs]})
        lengths = {"max_completion_length": 32, "generation_kwargs": {"min_new_tokens": 32}}
        config = trl.GRPOConfig(**settings | {"per_device_train_batch_size": 4}, num_generations=4, **lengths)
        trainer = make(trl.GRPOTrainer)(NAME, count_vowels, config, data, **common)
    else:
        data = datasets.Dataset.from_dict({"text": paragraphs})
        trainer = make(trl.SFTTrainer)(NAME, trl.SFTConfig(**settings, max_length=128), train_dataset=data, **common)
    trainer.remove_callback(transformers.PrinterCallback)

    def train():
        try:
            trainer.train()
        except BaseException as error:
            losses.put(error)

    def step():
        asked.release()
        return finished()

    def finished():
        if isinstance(loss := losses.get(), BaseException):
            raise loss
        return torch.tensor(loss)

    threading.Thread(target=train, daemon=True).start()
    finished()
    if dist.get_rank() == 0:
        print(f"{make.__name__}: {time.perf_counter() - began:.0f} s to load and take the first step", flush=True)
    return step


def ddp(kind):
    return kind


def with_distributed_config(kind):
    """Transformers' own FSDP2, for a model that it loads."""
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    def make(name, *args, **kwargs):
        config = DistributedConfig(fsdp_size=dist.get_world_size())
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, distributed_config=config)
        return kind(model, *args, **kwargs)

    return make


def shardwise_run(kind):
    """The trainer as it is, in a process that is set up as `shardwise run` does it."""
    launcher.prepare()
    return kind


SYSTEMS = [
    System("DDP", partial(build, make=ddp)),
    System("FSDP2", partial(build, make=with_fsdp2)),
    System("distributed_config", partial(build, make=with_distributed_config)),
    System("shardwise run", partial(build, make=shardwise_run), is_peer=False),
]


def loading_and_saving(workload):
    """Prints the peak of each, beside the model's size."""
    held, peak = (ctypes.c_long.in_dll(ctypes.CDLL(None), name) for name in ("tensor_bytes", "peak_tensor_bytes"))
    peak.value = held.value
    model = sw.hf.from_pretrained(NAME)
    sizes = [sum(p.numel() * p.element_size() for p in model.parameters()), held.value, peak.value]
    with tempfile.TemporaryDirectory() as folder:
        peak.value = held.value
        sw.hf.save_pretrained(model, folder)
    if dist.get_rank() == 0:
        row = [f"{size / 2**20:.0f}" for size in (*sizes, peak.value)]
        print_table("MiB of tensors on rank 0 of 4", ["The model", "Share", "Peak in loading", "Peak in saving"], [row])
    return partial(torch.zeros, ())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "full", "lora"], help="of memory, full, lora and grpo")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--systems", nargs="*", default=[""], help="the starts of their names")
    options = parser.parse_args()
    for part in options.parts:
        with contest(Tuning(lora=part == "lora", is_grpo=part == "grpo")) as turns:
            chosen = [system for system in SYSTEMS if system.name.startswith(tuple(options.systems))]
            for system in [System("memory", loading_and_saving, ranks=4)] if part == "memory" else chosen:
                turns.enter(replace(system, agrees=part != "grpo"))  # Rounding may change a token that is sampled.
            for contender in turns.contenders * options.rounds * (part != "memory"):
                contender.run(1 if part == "grpo" else 4, as_mean=True)
        if part != "memory":
            print_times(part, turns.contenders)

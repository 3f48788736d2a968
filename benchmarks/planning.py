"""Time the planning of Llama-3 on H100 nodes, and compare its prediction with those for pinned layouts.

Nothing is trained: step times here are the cost model's predictions.
"""

import argparse
import os
import resource
import tempfile
import time
from unittest import mock

import torch
import transformers
from contest import print_table
from pinned import pins_for

import shardwise as sw
from shardwise.cli.language_model import train_step
from shardwise.compiler.planning import Planner

LLAMAS = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
RANKS = {"8B": 64, "70B": 512}
SEQ = 2048


def step_arguments(size, layers=None):
    config = transformers.LlamaConfig(**LLAMAS[size], vocab_size=128256, num_key_value_heads=8, use_cache=False)
    config.num_hidden_layers = layers or config.num_hidden_layers
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        return model, torch.optim.AdamW(model.parameters()), torch.zeros(RANKS[size], SEQ, dtype=torch.int64)


def planned(name, arguments, mesh, **options):
    choose, searching = Planner.choose, []

    def timed_choose(*choose_arguments):
        searching.append(time.perf_counter())
        return choose(*choose_arguments)

    began = time.perf_counter()
    with mock.patch.object(Planner, "choose", timed_choose):
        plan = sw.compile(train_step, mesh, hardware="h100", **options).plan(*arguments)
    ended, resident = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    figures = plan.seconds * 1e3, plan.peak_bytes / 2**30, ended - began, ended - searching[0], resident
    return [name, str(plan.mesh), *(f"{figure:.1f}" for figure in figures)]


def rows(size, cases):
    ranks, arguments = RANKS[size], step_arguments(size)
    names = [*(name for name, _ in arguments[0].named_parameters("model")), "tokens"]
    if "choice" in cases:
        yield planned("the planner's choice", arguments, ranks)
    if "pins" in cases:
        yield planned("pinned: FSDP", arguments, sw.Mesh(ranks), pins=pins_for(names, "S0"))
        yield planned(
            "pinned: FSDP and tensor parallel", arguments, sw.Mesh(ranks // 8, 8), pins=pins_for(names, "S0", True)
        )
    if "axes" in cases:
        yield planned("three axes", arguments, sw.Mesh(ranks // 16, 2, 8))
    for layers in (8, 80) if "layers" in cases else ():
        yield planned(f"{layers} layers", step_arguments(size, layers), ranks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=list(LLAMAS))
    parser.add_argument("--cases", nargs="+", choices=["choice", "pins", "axes", "layers"], default=["choice", "pins"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["SHARDWISE_CACHE"]:
        print_table(
            f"Llama-3 {options.size}, one sequence of {SEQ} tokens a rank",
            [
                "Plan",
                "Mesh",
                "Predicted ms",
                "Predicted GiB",
                "Planning, s",
                "After capture, s",
                "Planner's GiB so far",
            ],
            list(rows(options.size, options.cases)),
        )

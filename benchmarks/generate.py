"""Tokens a second from `generate`: one process with both cores, transformers' tensor parallelism, FSDP2 and shardwise.

Greedy, from prompts of 16 tokens, whose time is included. FSDP2 makes only a few tokens, since it is so slow.
"""

import argparse
import os
import statistics
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from contest import contest, print_table
from limit import machine_speeds
from sft import as_launched
from systems import System, device_mesh

import shardwise as sw

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
PROMPT, TOKENS, FEW_TOKENS = 16, 64, 4


@dataclass(frozen=True)
class Generating:
    model: str
    rows: int


def loaded(workload, **options):
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS[workload.model], dtype=torch.float32, **options)


def generating(model, workload, count=TOKENS, rows=slice(None), **options):
    ids = torch.randint(100, 5000, (workload.rows, PROMPT), generator=torch.Generator().manual_seed(0))[rows]
    options |= {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, PROMPT:].float()


def one_process(workload, is_compiled):
    import transformers

    torch.set_num_threads(2)
    if not is_compiled:
        return generating(loaded(workload), workload)
    settings = transformers.CompileConfig(mode="default")
    settings._compile_all_devices = True
    return generating(loaded(workload), workload, cache_implementation="static", compile_config=settings)


def tensor_parallel(workload):
    """Its own plan, less the attention, since two ranks cannot divide three key heads. It has none for GPT-2."""
    from transformers import LlamaConfig
    from transformers.distributed import DistributedConfig

    as_launched()
    LlamaConfig.base_model_tp_plan = {key: x for key, x in LlamaConfig.base_model_tp_plan.items() if "mlp" in key}
    return generating(loaded(workload, distributed_config=DistributedConfig(tp_size=2)), workload)


def fsdp2(workload):
    from torch.distributed.fsdp import fully_shard

    model = loaded(workload)
    for block in (module for module in model.modules() if type(module).__name__.endswith(("DecoderLayer", "Block"))):
        fully_shard(block, mesh=device_mesh())
    fully_shard(model, mesh=device_mesh())
    return generating(model, workload, FEW_TOKENS, slice(dist.get_rank() % workload.rows, None, 2))


def shardwise(workload):
    return generating(sw.compile(loaded(workload), fullgraph=True), workload)


BOTH_CORES = {"ranks": 1, "environment": {"OMP_NUM_THREADS": "2"}}
SYSTEMS = {
    "eager": System("One process, eager", partial(one_process, is_compiled=False), **BOTH_CORES),
    "compiled": System(
        "One process, compiled with a static cache", partial(one_process, is_compiled=True), **BOTH_CORES
    ),
    "tp": System("transformers' tensor parallelism", tensor_parallel, takes=lambda work: work.model == "smollm2"),
    "fsdp2": System("FSDP2", fsdp2, agrees=False),
    "shardwise": System("shardwise", shardwise, is_peer=False),
}


def measure(workload, systems, rounds):
    with contest(workload) as turns:
        for system in filter(lambda system: system.takes(workload), systems):
            turns.enter(system)
        for contender in turns.contenders * rounds:
            contender.run(1)
    rows = []
    for each in turns.contenders:
        tokens = workload.rows * (TOKENS if each.system.agrees else FEW_TOKENS)
        low, middle, high = (f"{rate:.1f}" for rate in statistics.quantiles(tokens / time for time in each.times))
        rows.append([each.system.name, middle, f"{low} to {high}", f"{each.peak / 2**20:.0f}"])
    weights = sum(weight.nbytes for weight in loaded(workload).parameters())
    rows.append(
        ["The limit set by reading the weights", f"{workload.rows * machine_speeds()[1] / weights:.1f}", "", ""]
    )
    headings = ["System", "Tokens a second", "Middle half", "Peak tensors a rank, MiB"]
    print_table(f"{workload.model}, {workload.rows} rows. The tokens of the first row agree.", headings, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--systems", nargs="+", default=list(SYSTEMS), choices=list(SYSTEMS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["SHARDWISE_QUIET"] = "1"
    for name in options.models:
        for rows in options.rows:
            measure(Generating(name, rows), [SYSTEMS[key] for key in options.systems], options.rounds)

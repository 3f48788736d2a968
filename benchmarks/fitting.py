"""What does not fit as it is written: large logits, a large batch, experts and long sequences."""

import argparse
import os
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from contest import contest, print_table, print_times
from library_models import LanguageModel
from systems import System, WithLoss, ddp, fsdp2, new_model, ours, own_rows
from torch import nn
from workloads import WORKLOADS

import shardwise as sw
from shardwise.cli.language_model import train_step

TIMES_TOO_LARGE = 8


def logits(options):
    """Each system ends before the next begins, since together they would take over 24 GiB."""
    chunker = System("DDP, compiled with auto_chunker", partial(ddp, compiled=True))

    def measured(system):
        (contender := turns.enter(system)).run(options.rounds or 2)
        contender.stop()
        return contender

    with contest(LanguageModel(4, 1024), checked_steps=1) as turns:
        free = measured(ours("shardwise"))
        print(measured(ours("shardwise, with half of that as memory=", memory=free.peak // 2)).plan)
        measured(replace(chunker, environment={"TORCHINDUCTOR_AUTO_CHUNKER": "1"}))
    print_times("SmolLM2-135M, 4 x 1,024", turns.contenders)


def accumulating_ddp(workload):
    module = nn.parallel.DistributedDataParallel(WithLoss(new_model(workload), workload), gradient_as_bucket_view=True)
    forward, optimizer = torch.compile(module), torch.optim.AdamW(module.parameters(), fused=True)
    parts = own_rows(workload)[0]["tokens"].chunk(TIMES_TOO_LARGE)

    def step():
        total = 0
        for part in parts:
            with nullcontext() if part is parts[-1] else module.no_sync():
                (loss := forward(tokens=part) / len(parts)).backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def accumulating_shardwise(workload):
    @sw.compile
    def backward(model, tokens):
        (loss := workload.result(model, tokens) / TIMES_TOO_LARGE).backward()
        return loss.detach()

    @sw.compile
    def update(optimizer):
        optimizer.step()
        optimizer.zero_grad()

    model, parts = new_model(workload), workload.new_batch()["tokens"].chunk(TIMES_TOO_LARGE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return lambda: (sum(backward(model, part) for part in parts), update(optimizer))[0]


def batch(options):
    with contest(replace(WORKLOADS["long"], batch=WORKLOADS["long"].batch * TIMES_TOO_LARGE)) as turns:
        by_hand = turns.enter(System("DDP, compiled, accumulating by hand", accumulating_ddp))
        turns.enter(System("shardwise, accumulating by hand", accumulating_shardwise))
        by_hand.run(1)
        whole = turns.enter(ours("shardwise, with DDP's peak as memory=", memory=by_hand.peak))
        turns.run(options.rounds or 3)
    print(whole.plan)
    print_times(f"long, {TIMES_TOO_LARGE} times over", turns.contenders)


def experts(options):
    for link in (None, "1gbit"):
        with contest(LanguageModel(4, 128, has_experts=True), link) as turns:
            turns.enter(System("FSDP2, eager", partial(fsdp2, compiled=False)))
            turns.enter(System("DDP, eager", partial(ddp, compiled=False)))
            chosen = turns.enter(ours("shardwise"))
            turns.run(options.rounds or 3)
        print(chosen.plan)
        print_times(f"Experts{', across the link' * bool(link)}", turns.contenders)


def predicted(options):
    import transformers

    moe = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    moe |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    llama = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    cases = {
        "Qwen3-30B-A3B, 32 x 4,096": (transformers.Qwen3MoeConfig(**moe, norm_topk_prob=True), 32, 4096),
        "Llama 3.1 8B, 1 x 131,072": (transformers.LlamaConfig(**llama, max_position_embeddings=2**17), 1, 2**17),
    }
    rows = []
    for name, (config, *shape) in cases.items():
        config.use_cache = False
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            arguments = model, torch.optim.AdamW(model.parameters()), torch.zeros(shape, dtype=torch.int64)
        began = time.perf_counter()
        plan = sw.compile(train_step, 32, hardware="h100").plan(*arguments)
        seconds = time.perf_counter() - began
        alone = sw.compile(train_step, 1, hardware="h100", memory=2**50).plan(*arguments)
        print(plan)
        figures = (
            f"{plan.seconds * 1e3:.0f}",
            f"{plan.waiting_seconds / plan.seconds:.0%}",
            f"{32 * plan.flops / alone.flops:.2f}x",
        )
        rows.append([name, str(plan.mesh), *figures, f"{plan.peak_bytes / 2**30:.1f}", f"{seconds:.0f}"])
    headings = ["Model", "Mesh", "ms", "Waiting", "Arithmetic, of an even share", "GiB", "Planning, s"]
    print_table("Predictions for 32 ranks of h100", headings, rows)


PARTS = {part.__name__: part for part in (logits, batch, experts, predicted)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int)
    arguments = parser.parse_args()
    os.environ["SHARDWISE_QUIET"] = "1"
    for part in arguments.parts:
        PARTS[part](arguments)

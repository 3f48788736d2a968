"""Compare the GPU presets' predictions with published training runs. docs/clusters.md gives their sources.

Each is a Llama with float32 weights and AdamW, under bfloat16 autocast. The plan is the planner's own, for the run's
number of GPUs and global batch.
"""

import argparse
from typing import NamedTuple

import torch
import transformers
from contest import print_table

import shardwise as sw


class Run(NamedTuple):
    model: str
    preset: str
    ranks: int
    rows: int  # For each rank.
    tokens_a_second: int  # Likewise.
    is_fitted: bool = False


# Width, the MLP's width, layers, heads, key heads, vocabulary; and the length of a row.
MODELS = {
    "Llama 3.1 8B": (4096, 14336, 32, 32, 8, 128256, 8192),
    "Llama 2 7B": (4096, 11008, 32, 32, 32, 32000, 4096),
    "Llama 2 13B": (5120, 13824, 40, 40, 40, 32000, 4096),
}
RUNS = [
    Run("Llama 3.1 8B", "h100", 8, 2, 6667, is_fitted=True),
    Run("Llama 3.1 8B", "h100", 128, 2, 6514),
    Run("Llama 3.1 8B", "a100", 64, 1, 2973, is_fitted=True),
    Run("Llama 2 7B", "a100", 128, 2, 3760),
    Run("Llama 2 13B", "a100", 128, 1, 1700),
]


def train_step(model, optimizer, tokens):
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def predicted_tokens_a_second(run, mesh=None):
    *sizes, length = MODELS[run.model]
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    config = transformers.LlamaConfig(**dict(zip(names.split(), sizes, strict=True)), use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
        tokens = torch.zeros(run.ranks * run.rows, length, dtype=torch.int64)
    step = sw.compile(train_step, mesh or run.ranks, hardware=run.preset)
    return run.rows * length / step.plan(model, torch.optim.AdamW(model.parameters()), tokens).seconds


def row(run):
    predicted, published = predicted_tokens_a_second(run), run.tokens_a_second
    figures = f"{published:,}", f"{predicted:,.0f}", f"{predicted / published - 1:+.0%}"
    return [
        run.model,
        f"{run.ranks} x {run.preset}",
        str(run.rows),
        *figures,
        "fitted" if run.is_fitted else "not fitted",
    ]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    columns = ["Model", "GPUs", "Rows a GPU", "Published", "Predicted", "Error", "Preset"]
    print_table("Tokens a second for each GPU", columns, list(map(row, RUNS)))

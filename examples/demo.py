"""Train a small language model on two local ranks, on the text of Python's own reference manual."""

import argparse
import copy
import statistics
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw

WIDTH, HEADS, LAYERS, BATCH, LENGTH = 512, 8, 2, 4, 48


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        heads = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.mlp_norm(x))))


class ByteModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.position)))


def train_step(model, optimizer, tokens):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def timed(step, *args):
    began = time.perf_counter()
    loss = step(*args).item()
    return loss, time.perf_counter() - began


def train(steps, backend):
    """Every rank runs this. Rank 0 also trains a plain copy of the model, in turn, to compare with."""
    is_first = torch.distributed.get_rank() == 0
    text = torch.frombuffer(bytearray(" ".join(" ".join(topics.values()).split()).encode()), dtype=torch.uint8).long()
    torch.manual_seed(0)
    model = ByteModel()
    plain_model = copy.deepcopy(model)
    optimizer, plain_optimizer = (torch.optim.AdamW(m.parameters(), 5e-4, fused=True) for m in (model, plain_model))

    step = sw.compile(train_step, backend=backend)

    times, plain_times = [], []
    for index in range(steps):
        tokens = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        loss, seconds = timed(step, model, optimizer, tokens)
        if is_first:
            plain_loss, plain_seconds = timed(train_step, plain_model, plain_optimizer, tokens)
            times.append(seconds)
            plain_times.append(plain_seconds)
            if index == 0:
                print(step.plan(model, optimizer, tokens), "\n\nstep   loss on two ranks   loss on one", flush=True)
            if index % 10 == 0 or index == steps - 1:
                print(f"{index:4}   {loss:17.4f}   {plain_loss:11.4f}", flush=True)
    if is_first:
        two, one = statistics.median(times), statistics.median(plain_times)
        print(f"\nA step takes {two * 1e3:.0f} ms on two ranks and {one * 1e3:.0f} ms on one, in eager PyTorch", end="")
        print(f" with as many threads as each of the two has: {one / two:.2f}x the speed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=81)
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    arguments = parser.parse_args()
    sw.spawn(train, 2, arguments.steps, arguments.backend)

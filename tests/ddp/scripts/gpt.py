"""A GPT with tied weights, dropout, accumulation under no_sync, and evaluation and sampling on rank 0."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from common import path_of, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places, self.drop = nn.Embedding(17, 16), nn.Embedding(8, 16), nn.Dropout(0.1)
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.head = nn.Linear(16, 17, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, targets=None):
        x = self.drop(self.embed(ids) + self.places(torch.arange(ids.shape[1]))) / 4
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 * self.training, is_causal=True)
        logits = self.head(x + self.out(mixed.transpose(1, 2).flatten(2)))
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batch():
    tokens = torch.randint(17, (3, 7))
    return tokens[:, :-1], tokens[:, 1:]


rank, _ = start()
model = DDP(GPT())
optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3), []
for step in range(4):
    if step % 2 and rank == 0:
        model.eval()
        with torch.no_grad():
            losses.append(model(*batch())[1].item())
        model.train()
        torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}, path_of("gpt.pt"))
    for micro in range(2):
        with nullcontext() if micro else model.no_sync():
            losses.append((loss := model(*batch())[1] / 2).item())
            loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
text = torch.zeros(1, 1, dtype=torch.long)
with torch.no_grad():
    for _ in range(4 * (rank == 0)):
        text = torch.cat([text, torch.multinomial(model.module.eval()(text)[0][:, -1].softmax(1), 1)], 1)
report("gpt", model, losses=losses, text=text)

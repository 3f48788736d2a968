"""A top-k layer of experts, in the forms that people write."""

import torch
import torch.nn.functional as F
from torch import nn


class TopK(nn.Module):
    def __init__(self, form, width=8, hidden=16, experts=5, k=2):
        super().__init__()
        self.form, self.k, self.router = form, k, nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(self.k)
        return x + getattr(self, f"by_{self.form}")(x, weights, ids)

    def by_einsum(self, x, weights, ids):
        hidden = gated(torch.einsum("ti,tkio->tko", x, self.up[ids]))
        return torch.einsum("tko,tk->to", torch.einsum("tki,tkio->tko", hidden, self.down[ids]), weights)

    def by_matmul(self, x, weights, ids):
        hidden = gated(x[:, None, None] @ self.up[ids])
        return ((hidden @ self.down[ids]).squeeze(2) * weights[..., None]).sum(1)

    def by_sorting(self, x, weights, ids):
        ids, order = ids.flatten(), ids.flatten().argsort()
        tokens = torch.arange(x.shape[0], device=x.device).repeat_interleave(self.k)[order]
        ends = F.one_hot(ids, len(self.up)).sum(0).cumsum(0).int()
        rows = grouped(gated(grouped(x[tokens], self.up, ends)), self.down, ends)
        return torch.zeros_like(x).index_add(0, tokens, rows * weights.flatten()[order, None])

    def by_masking(self, x, weights, ids):
        shares = (F.one_hot(ids, len(self.up)) * weights[..., None]).sum(1)
        return torch.einsum("eto,te->to", gated(x @ self.up) @ self.down, shares)


def gated(x):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def grouped(rows, weights, ends):
    """Torch can trace its own only in bfloat16."""
    import transformers.integrations.moe  # noqa: F401

    product = torch._grouped_mm if rows.dtype == torch.bfloat16 else torch.ops.transformers.grouped_mm_fallback
    return product(rows, weights, ends)

"""Attention within sequences that are packed into rows or padded, by torch's own FlashAttention kernel.

The kernel wants the sequences side by side, with their bounds. The number of sequences depends on the data, so this
operator finds the bounds itself, from a rank's own rows. Its tensors are [batch, positions, heads, features]. The
tensors in `marks` say where the sequences are, in the way that `kind` names:

- "bounds": the cumulative lengths of the queries' and the keys' sequences, for a batch of one row;
- "positions": position ids for a batch of one row. A sequence starts wherever the id has its smallest value;
- "mask": [batch, positions], true for the tokens of each row's one sequence. Other queries give zeros.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

_SETTINGS = "Tensor[] marks, str kind, bool is_causal, int[] window, float? scale"
_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define(f"varlen_attention(Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor)")
_library.define(
    "varlen_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)


class _Packing(NamedTuple):
    """How to put a batch's tokens in the order that the kernel wants, and back."""

    bounds: tuple[Tensor, Tensor]  # The cumulative lengths of the queries' sequences, and of the keys'.
    order: Tensor | None = None  # For a mask: the indices of the real tokens, and then those of the padding.
    mask: Tensor | None = None

    def pack(self, rows: Tensor) -> Tensor:
        """Turn [batch, positions, ...] into [tokens, ...], with any padding last."""
        tokens = rows.flatten(0, 1)
        return tokens.contiguous() if self.order is None else tokens[self.order]

    def unpack(self, tokens: Tensor, like: Tensor) -> Tensor:
        """Reverse `pack`, with zeros for the padding, where the kernel may leave anything."""
        if self.order is not None and self.mask is not None:
            tokens = torch.empty_like(tokens).index_copy_(0, self.order, tokens)
            tokens = torch.where(self.mask.view(-1, *[1] * (tokens.ndim - 1)), tokens, 0)
        return tokens.unflatten(0, like.shape[:2]).contiguous()


def _find_packing(marks: list[Tensor], kind: str) -> _Packing:
    if kind == "bounds":
        return _Packing((marks[0].int(), marks[1].int()))
    if kind == "positions":  # The only kind that waits for the device.
        positions = marks[0].flatten()
        starts = (positions == positions.min()).nonzero().flatten().int()
        bounds = torch.constant_pad_nd(starts, (0, 1), len(positions))
        return _Packing((bounds, bounds))
    (mask,) = marks
    bounds = torch.constant_pad_nd(mask.sum(1).cumsum(0), (1, 0)).int()
    return _Packing((bounds, bounds), (~mask).flatten().to(torch.uint8).argsort(stable=True), mask.contiguous())


def _options(window: list[int], scale: float | None) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": window[0], "window_size_right": window[1]}


def _forward(
    query: Tensor, key: Tensor, value: Tensor, marks: list[Tensor], kind: str, is_causal: bool, *options: Any
) -> tuple[Tensor, Tensor]:
    packing = _find_packing(marks, kind)
    # The kernel only needs a bound on the longest sequence, and a row's length costs no wait for the device.
    lengths = query.shape[1], key.shape[1]
    out, logsumexp, *_ = aten._flash_attention_forward(
        *map(packing.pack, (query, key, value)), *packing.bounds, *lengths, 0.0, is_causal, False, **_options(*options)
    )
    return packing.unpack(out, query), packing.unpack(logsumexp.T, query)


def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    marks, kind, is_causal, *options = settings
    packing = _find_packing(marks, kind)
    lengths = query.shape[1], key.shape[1]
    tensors = [*map(packing.pack, (grad, query, key, value, out)), packing.pack(logsumexp).T.contiguous()]
    no_seeds = [query.new_zeros(shape, dtype=torch.int64).view(torch.uint64) for shape in ([2], [])]
    grads = aten._flash_attention_backward(
        *tensors, *packing.bounds, *lengths, 0.0, is_causal, *no_seeds, **_options(*options)
    )
    return tuple(packing.unpack(tokens, like) for tokens, like in zip(grads, (query, key, value), strict=True))


def _fake_forward(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=torch.float32)


def _fake_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))


_library.impl("varlen_attention", _forward, "CompositeExplicitAutograd")
_library.impl("varlen_attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::varlen_attention", _fake_forward, lib=_library)
torch.library.register_fake("shardwise::varlen_attention_backward", _fake_backward, lib=_library)
varlen_attention = torch.ops.shardwise.varlen_attention.default
varlen_attention_backward = torch.ops.shardwise.varlen_attention_backward.default


class VarlenAttention(torch.autograd.Function):
    """`varlen_attention` with autograd. As in torch's own, the logsumexp has no gradient."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, marks: list[Tensor], *settings: Any) -> Any:
        out, logsumexp = varlen_attention(query, key, value, marks, *settings)
        ctx.save_for_backward(query, key, value, out, logsumexp, *marks)
        ctx.settings = settings
        ctx.mark_non_differentiable(logsumexp)
        return out, logsumexp

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: object) -> Any:
        saved = ctx.saved_tensors
        grads = varlen_attention_backward(grad, *saved[:5], list(saved[5:]), *ctx.settings)
        return *grads, None, *[None] * len(ctx.settings)

"""`flex_attention` as an operator that a plan can split by batch and by head.

The argument `text` is JSON with the call's settings and the traced `score_mod` and `mask_mod`. `captured` has the
tensors that those two read, and `blocks` the tables of the `BlockMask`. `rows` and `heads` have the index of each row
and query head in the whole call, so that the two functions get the same arguments on any rank.

Backward runs the forward again, since torch's own backward kernel has no public entry.
"""

import json
import operator
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import recording_in_a_kernel
from shardwise._torch.inductor import has_triton
from shardwise.ir.call_text import decode_arguments, operator_named

_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor rows, Tensor heads, Tensor[] blocks, Tensor[] captured"
_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define(f"flex_attention({_OPERANDS}, str text) -> (Tensor, Tensor)")
# It gives the gradients of the query, the key, the value, and those of `captured` whose indices are in `learnt`.
_library.define(f"flex_attention_backward(Tensor[] grads, {_OPERANDS}, str text, int[] learnt) -> Tensor[]")


class _Attention:
    """The attention that one `text` describes, as a callable. It is fused on a GPU that has Triton."""

    def __init__(self, text: str) -> None:
        self.settings = settings = json.loads(text)
        self.score_mod, self.mask_mod = (
            _rebuild_function(settings["score_mod"]),
            _rebuild_function(settings["mask_mod"]),
        )
        # Dynamo limits the compilations of each code object, so every text gets one of its own.
        self.fused = torch.compile(FunctionType(_fused.__code__.replace(), globals()), fullgraph=True)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        if not (query.is_cuda and has_triton()):
            return _unfused(self, query, key, value, *others)
        with torch.compiler.set_stance("default"):  # The caller may be ignoring the user's own `torch.compile`.
            out, logsumexp = self.fused(self, query, key, value, *others)
        return out, logsumexp


_attention_for = cache(_Attention)


def _rebuild_function(description: dict[str, Any]) -> Callable[..., Tensor]:
    """Rebuild a traced `score_mod` or `mask_mod`. It takes its usual arguments, and then the captured tensors."""
    graph = torch.fx.Graph()
    values: list[Any] = [graph.placeholder(f"input_{place}") for place in range(description["inputs"])]
    for name, arguments in description["calls"]:
        args, kwargs = decode_arguments(arguments, values)
        if isinstance(device := kwargs.get("device"), torch.device) and device.type != "cpu":
            # The text does not say which GPU this rank has.
            kwargs["device"] = graph.call_function(getattr, (values[0], "device"))
        if name == "aten.index.Tensor":  # Only in this spelling does flex_attention find the gradient of the table.
            values.append(graph.call_function(operator.getitem, (args[0], tuple(args[1]))))
        else:
            values.append(graph.call_function(operator_named(name), tuple(args), kwargs))
    graph.output(values[description["result"]])
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def _with_global_indices(attention: _Attention, rows: Tensor, heads: Tensor, captured: list[Tensor]) -> tuple[Any, Any]:
    """Make a `score_mod` and a `mask_mod` for this rank's rows and heads, which pass on their indices in the whole."""

    def score_mod(score: Tensor, row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return attention.score_mod(score, rows[row], heads[head], query_index, key_index, *captured)

    def mask_mod(row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return attention.mask_mod(rows[row], heads[head], query_index, key_index, *captured)

    return score_mod, mask_mod


def _fused(attention: _Attention, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    """Call torch's `flex_attention`. This function is run only through `torch.compile`."""
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

    rows, heads, blocks, captured = others
    settings = attention.settings
    score_mod, mask_mod = _with_global_indices(attention, rows, heads, captured)
    tables: list[Any] = [None if place is None else blocks[place] for place in settings["blocks"]]
    arguments: list[Any] = [(query.shape[2], key.shape[2]), *tables, tuple(settings["block_size"]), mask_mod]
    mask = BlockMask(*arguments)
    options = {"kernel_options": settings["kernel_options"], "return_aux": AuxRequest(lse=True)}
    out, extra = flex_attention(query, key, value, score_mod, mask, settings["scale"], True, **options)
    return out, extra.lse


def _unfused(attention: _Attention, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Compute the same with plain operators, and with all scores in memory."""
    rows, heads, blocks, captured = others
    settings = attention.settings
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (x.to(wide).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.to(wide) @ key.mT * settings["scale"]
    places = [rows, heads, *(torch.arange(size, device=query.device, dtype=rows.dtype) for size in scores.shape[2:])]

    def score_mod(*given: Tensor) -> Tensor:
        return attention.score_mod(*given, *captured)

    def mask_mod(*given: Tensor) -> Tensor:
        return attention.mask_mod(*given, *captured)

    on_scores: Any = score_mod
    on_indices: Any = mask_mod
    for dim in reversed(range(4)):
        in_dims = tuple(0 if other == dim else None for other in range(4))
        on_scores, on_indices = torch.vmap(on_scores, (0, *in_dims)), torch.vmap(on_indices, in_dims)
    in_partial_block, in_full_block = (_in_blocks(blocks, settings, first, places) for first in (0, 2))
    scores = on_scores(scores, *places).to(wide)
    is_visible = in_full_block | (in_partial_block & on_indices(*places))
    scores = scores.masked_fill(~is_visible, -torch.inf)
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    out = scores.softmax(-1).masked_fill(is_empty, 0) @ value
    return out.to(query.dtype), scores.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf)


def _in_blocks(blocks: list[Tensor], settings: dict[str, Any], first: int, places: list[Tensor]) -> Tensor:
    """For each score, whether its block is listed by the mask's tables `first` (counts) and `first + 1` (indices)."""
    if settings["blocks"][first] is None:
        return torch.zeros((), dtype=torch.bool, device=places[0].device)
    counts, indices = (blocks[place] for place in settings["blocks"][first : first + 2])
    query_blocks, key_blocks = (x.long() // size for x, size in zip(places[2:], settings["block_size"], strict=True))
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    every_block = torch.arange(-(-len(key_blocks) // settings["block_size"][1]), device=indices.device)
    table = (is_listed[..., None] & (indices[..., None] == every_block)).any(-2)
    return table[..., query_blocks, :][..., key_blocks]


def _forward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *tensors, text = others
    with torch.no_grad():
        out, logsumexp = _attention_for(text)(query, key, value, *tensors)
    return out.contiguous(), logsumexp.contiguous()


def _backward(grads: list[Tensor], query: Tensor, key: Tensor, value: Tensor, *others: Any) -> list[Tensor]:
    rows, heads, blocks, captured, text, learnt = others
    with recording_in_a_kernel():
        captured = [x.detach().requires_grad_(place in learnt) for place, x in enumerate(captured)]
        inputs = [x.detach().requires_grad_() for x in (query, key, value)]
        results = _attention_for(text)(*inputs, rows, heads, blocks, captured)
        wanted = [*inputs, *(captured[place] for place in learnt)]
        found = torch.autograd.grad(results, wanted, grads, materialize_grads=True)
    return [grad.contiguous() for grad in found]


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*query.shape[:3], value.shape[3]), query.new_empty(query.shape[:3], dtype=wide)


def _fake_backward(grads: list[Tensor], query: Tensor, key: Tensor, value: Tensor, *others: Any) -> list[Tensor]:
    *_, captured, _, learnt = others
    return [x.new_empty(x.shape) for x in (query, key, value, *(captured[place] for place in learnt))]


_library.impl("flex_attention", _forward, "CompositeExplicitAutograd")
_library.impl("flex_attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::flex_attention", _fake_forward, lib=_library)
torch.library.register_fake("shardwise::flex_attention_backward", _fake_backward, lib=_library)
flex_attention = torch.ops.shardwise.flex_attention.default
flex_attention_backward = torch.ops.shardwise.flex_attention_backward.default


class FlexAttention(torch.autograd.Function):
    """The operator with autograd. It takes text, blocks, query, key, value, rows, heads, and each captured tensor."""

    @staticmethod
    def forward(ctx: Any, text: str, blocks: list[Tensor], *tensors: Tensor) -> Any:
        ctx.text, ctx.blocks = text, blocks
        ctx.save_for_backward(*tensors)
        return flex_attention(*tensors[:5], blocks, list(tensors[5:]), text)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = ctx.saved_tensors
        captured, is_learnt = list(saved[5:]), ctx.needs_input_grad[7:]
        learnt = [place for place, needed in enumerate(is_learnt) if needed]
        found = flex_attention_backward(list(grads), *saved[:5], ctx.blocks, captured, ctx.text, learnt)
        captured_grads = dict(zip(learnt, found[3:], strict=True))
        return None, None, *found[:3], None, None, *map(captured_grads.get, range(len(captured)))

"""Rules and rewrites for operators that only move elements: views, slices, joins and padding."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.symbols import traced
from shardwise.compiler.rules.rule import LETTERS, WHOLE, Rule, aligned, equation, letters, replace_at, rewrite, rule
from shardwise.compiler.rules.shard import Shard
from shardwise.ir.graph import Value
from shardwise.ir.layout.sizes import gcd
from shardwise.ir.views import slice_bounds

aten = torch.ops.aten


def _movement_rule(operands: list[str], result: str, **options: Any) -> Rule:
    """Make the rule of an operator that only moves elements. It is linear, and padding does it no harm."""
    return Rule(equation(operands, [result]), linear=True, fill=None, **options)


@rule(aten.reshape.default)
def _reshape(tensor: Value, shape: list[int]) -> Rule:
    """Find the factors that the two shapes share, so that a split can pass through with no communication.

    Each dimension spans an interval, from the product of the sizes before it to that product times its own size. Where
    a dimension of each shape overlap in a whole multiple, that is a factor. So reshaping [6, 4] to [2, 3, 4] gives
    `(ab_)(c_)->(a_)(b_)(c_)`. The `_` takes whatever is left of a dimension.
    """
    if 0 in shape:
        return _movement_rule([WHOLE * tensor.ndim], WHOLE * len(shape))
    source_names, result_names = [""] * tensor.ndim, [""] * len(shape)
    sizes: dict[str, int] = {}
    result_intervals = _intervals(shape)
    for i, (source_start, source_stop) in enumerate(_intervals(tensor.shape)):
        for j, (result_start, result_stop) in enumerate(result_intervals):
            start, stop = max(source_start, result_start), gcd(source_stop, result_stop)
            # In both dimensions, a new factor must begin just where those found so far end.
            source_reached = source_start * _product(source_names[i], sizes)
            result_reached = result_start * _product(result_names[j], sizes)
            if source_reached == start and result_reached == start and stop != start and stop % start == 0:
                name = LETTERS[len(sizes)]
                sizes[name] = stop // start
                source_names[i] += name
                result_names[j] += name
    before = "".join(f"({names}{WHOLE})" for names in source_names)
    after = "".join(f"({names}{WHOLE})" for names in result_names)
    return _movement_rule([before], after, sizes=sizes, local=lambda shard, tensor, _: tensor.reshape(shard.shape))


def _intervals(shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each dimension, return the product of the sizes before it, and the product that includes its own."""
    return list(itertools.pairwise([1, *itertools.accumulate(shape, operator.mul)]))


def _product(names: str, sizes: dict[str, int]) -> int:
    return math.prod(sizes[name] for name in names)


@rule(aten.permute.default)
def _permute(tensor: Value, order: list[int]) -> Rule:
    return _movement_rule([letters(tensor.ndim)], "".join(LETTERS[dim] for dim in order))


@rule(aten.expand.default)
def _expand(tensor: Value, shape: list[int]) -> Rule:
    term = letters(len(shape))
    return _movement_rule([aligned(term, tensor.ndim)], term, local=lambda shard, tensor, _: tensor.expand(shard.shape))


def _block_term(ndim: int, dim: int, *lengths: int) -> tuple[str, int]:
    """Make a term whose dimension `dim` is a row of blocks, in which only the position within a block, `Z`, splits.

    Return it with the size of a block, which is the greatest that divides all of `lengths`.
    """
    return replace_at(letters(ndim), dim, f"({WHOLE}Z)"), gcd(*lengths) or 1


@rule(aten.slice.Tensor, aten.slice_scatter.default)
def _slice(tensor: Value, *args: Any) -> Rule:
    """A slice of whole blocks keeps a split of every block, which is how a fused QKV product splits by head."""
    *written, dim, start, stop, step = args
    limit = 0 if step == 1 else 1  # Any block size divides 0. With a step, blocks of 1 keep the dimension whole.
    term, block = _block_term(tensor.ndim, dim, tensor.shape[dim], start, stop, limit)

    def local(shard: Shard, *args: Any) -> Any:
        bounds = (traced(bound // block) * shard.size("Z", block) for bound in (start, stop))
        return (aten.slice_scatter if written else aten.slice)(*args[:-3], *bounds, args[-1])

    return _movement_rule([term] * (1 + len(written)), term, sizes={"Z": block}, local=local)


@rewrite(aten.slice_scatter.default)
def _slice_scatter(
    tensor: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """Put the bounds in the plain form that the rule expects."""
    return aten.slice_scatter(tensor, source, dim % tensor.ndim, *slice_bounds(tensor.shape[dim], start, end, step))


@rewrite(aten.slice_backward.default)
def _slice_backward(grad: Tensor, shape: list[int], dim: int, start: int, end: int, step: int) -> Tensor:
    """Write it as padding, or as a scatter into zeros if the slice has a step."""
    if step != 1:
        return _slice_scatter(grad.new_zeros(shape), grad, dim, start, end, step)
    before = slice_bounds(shape[dim], start, end, step)[0]
    widths = [0, 0] * (grad.ndim - 1 - dim % grad.ndim) + [before, shape[dim] - before - grad.shape[dim]]
    return torch.constant_pad_nd(grad, widths)


@rule(aten.constant_pad_nd.default)
def _pad(tensor: Value, widths: list[int], value: Any = 0) -> Rule:
    """As for a slice, each dimension is seen as blocks that divide both its size and its padding."""
    dims = letters(tensor.ndim)
    pairs = {dims[-1 - i]: widths[2 * i : 2 * i + 2] for i in range(len(widths) // 2)}
    sizes = {name: gcd(size, *pairs.get(name, ())) or 1 for name, size in zip(dims, tensor.shape, strict=True)}
    term = "".join(f"({WHOLE}{name})" for name in dims)

    def local(shard: Shard, tensor: Tensor, *_: object) -> Tensor:
        local_widths = []
        for name, pair in pairs.items():
            local_widths += [traced(width // sizes[name]) * shard.size(name, sizes[name]) for width in pair]
        return torch.constant_pad_nd(tensor, local_widths, traced(value))

    return Rule(f"{term}->{term}", sizes=sizes, linear=value == 0, fill=None, local=local)


@rewrite(aten.cat.default)
def _cat_in_one_dtype(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Convert the tensors to the result's dtype first, and leave out the empty ones."""
    dtype = torch.cat(tensors, dim).dtype
    kept = [tensor.to(dtype) for tensor in tensors if tensor.numel()]
    return kept[0] if len(kept) == 1 else torch.cat(kept or tensors, dim)


@rule(aten.cat.default)
def _cat(tensors: list[Value], dim: int = 0) -> Rule | None:
    if not tensors[0].numel():
        return None
    term, block = _block_term(tensors[0].ndim, dim, *(tensor.shape[dim] for tensor in tensors))
    return _movement_rule([term] * len(tensors), term, sizes={"Z": block})


@rewrite(aten.stack.default)
def _stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@rule(aten.select.int)
def _select(tensor: Value, dim: int, index: int) -> Rule:
    term = letters(tensor.ndim)
    return _movement_rule([replace_at(term, dim, WHOLE)], replace_at(term, dim, ""))


@rule(aten.select_scatter.default)
def _select_scatter(tensor: Value, source: Value, dim: int, index: int) -> Rule:
    term = replace_at(letters(tensor.ndim), dim, WHOLE)
    return _movement_rule([term, term.replace(WHOLE, "")], term)


@rewrite(aten.select_backward.default)
def _select_backward(grad: Tensor, shape: list[int], dim: int, index: int) -> Tensor:
    return _slice_backward(grad.unsqueeze(dim % len(shape)), shape, dim, index, shape[dim], 1)


@rewrite(aten.repeat.default)
def _repeat(tensor: Tensor, counts: list[int]) -> Tensor:
    """Write it as an expansion between two reshapes."""
    sizes = [1] * (len(counts) - tensor.ndim) + list(tensor.shape)
    pairs = list(zip(counts, sizes, strict=True))
    spread = tensor.reshape([n for size in sizes for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs])


@rewrite(torch.ops.prims.broadcast_in_dim.default)
def _broadcast(tensor: Tensor, shape: list[int], dims: list[int]) -> Tensor:
    sizes = dict(zip(dims, tensor.shape, strict=True))
    return tensor.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)


@rule(aten.view_as_real.default)
def _as_real(tensor: Value) -> Rule:
    return _movement_rule([letters(tensor.ndim)], letters(tensor.ndim) + WHOLE)


@rule(aten.view_as_complex.default)
def _as_complex(tensor: Value) -> Rule:
    return _movement_rule([letters(tensor.ndim - 1) + WHOLE], letters(tensor.ndim - 1))


@rule(aten.unfold.default)
def _unfold(tensor: Value, dim: int, *_: object) -> Rule:
    term = replace_at(letters(tensor.ndim), dim, WHOLE)
    return _movement_rule([term], term + WHOLE)


@rule(aten.diagonal.default)
def _diagonal(tensor: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Rule:
    term = replace_at(letters(tensor.ndim), (dim1, dim2), WHOLE)
    return _movement_rule([term], term.replace(WHOLE, "") + WHOLE)


@rule(aten.diagonal_scatter.default)
def _diagonal_scatter(tensor: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Rule:
    term = replace_at(letters(tensor.ndim), (dim1, dim2), WHOLE)
    return _movement_rule([term, term.replace(WHOLE, "") + WHOLE], term)


@rewrite(aten.diagonal_backward.default)
def _diagonal_backward(grad: Tensor, shape: list[int], *diagonal: int) -> Tensor:
    return grad.new_zeros(shape).diagonal_scatter(grad, *diagonal)


@rule(aten.view.dtype)
def _reinterpret(tensor: Value, dtype: torch.dtype) -> Rule:
    term = letters(tensor.ndim)
    term = term if dtype.itemsize == tensor.dtype.itemsize else replace_at(term, -1, WHOLE)
    return Rule(f"{term}->{term}", fill=None)

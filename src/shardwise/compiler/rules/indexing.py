"""Operators that look up or write elements by index.

Each is first rewritten to check its indices and clamp them, so that a bad one fails the step on every rank alike,
and so that padding, whatever it holds, is a harmless index.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import decomposition_of
from shardwise.compiler.rules.pointwise import require
from shardwise.compiler.rules.rule import (
    LETTERS,
    WHOLE,
    Rule,
    aligned,
    equation,
    letters,
    node_rule,
    replace_at,
    rewrite,
    rule,
)
from shardwise.compiler.rules.shard import Shard
from shardwise.ir.functional import named_overloads
from shardwise.ir.graph import Node, Value

aten = torch.ops.aten


def _checked(index: Tensor, size: int, what: str, may_be_negative: bool = False) -> Tensor:
    low = -size if may_be_negative else 0
    what += f" of size {size}" if type(size) is int else ""
    require((index >= low) & (index < size), IndexError, f"an index is out of range for {what}")
    return index.clamp(low, size - 1 if size else 0)


def _length(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.ndim else 1


def _zero_unless(here: Tensor, tensor: Tensor) -> Tensor:
    return torch.where(here, tensor, tensor.new_zeros(()))


@rewrite(aten.embedding.default)
def _checked_embedding(table: Tensor, ids: Tensor, *_: object) -> Any:
    return aten.embedding(table, _checked(ids, table.shape[0], "an embedding table"))


@rule(aten.embedding.default)
def _embedding(table: Value, ids: Value, *_: object) -> Rule:
    def local(shard: Shard, table: Tensor, ids: Tensor, *_: object) -> Any:
        if not shard.is_split("V"):
            return aten.embedding(table, ids)
        rows, here = shard.locate("V", ids)
        return _zero_unless(here[..., None], aten.embedding(table, rows))

    term = letters(ids.ndim)
    return Rule(f"VD,{term}->{term}D", local=local, fill=None, lookup="V")


@rewrite(aten.embedding_dense_backward.default)
def _plain_embedding_backward(grad: Tensor, ids: Tensor, rows: int, padding_id: int, by_frequency: bool) -> Any:
    ids = ids.clamp(0, rows - 1)
    if by_frequency:
        counts = aten.embedding_dense_backward(grad.new_ones(*ids.shape, 1), ids, rows, -1, False)
        grad = grad / aten.embedding(counts, ids)
    if padding_id >= 0:
        grad = _zero_unless((ids != padding_id)[..., None], grad)
    return aten.embedding_dense_backward(grad, ids, rows, -1, False)


@rule(aten.embedding_dense_backward.default)
def _embedding_backward(grad: Value, ids: Value, *_: object) -> Rule:
    def local(shard: Shard, grad: Tensor, ids: Tensor, *_: object) -> Any:
        if shard.is_split("V"):
            ids, here = shard.locate("V", ids)
            grad = _zero_unless(here[..., None], grad)
        return aten.embedding_dense_backward(grad, ids, shard.shape[0], -1, False)

    term = letters(ids.ndim)
    return Rule(f"{term}D,{term}->VD", local=local, fill=None)


@node_rule(
    *named_overloads("_embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward")
)
def _bags(node: Node) -> Rule:
    """Where each bag ends is data, so only the columns split. Every matrix here has them; no vector does."""
    return Rule(
        equation(*([f"{WHOLE}d" if v.ndim == 2 else "*" for v in side] for side in (node.operands, node.values)))
    )


@rule(aten._embedding_bag_per_sample_weights_backward.default)
def _bag_weights_backward(*_: object) -> Rule:
    return Rule("_d,_d,_,_,_->_")


@rewrite(aten.take.default)
def _take(tensor: Tensor, index: Tensor) -> Any:
    return aten.index(tensor.reshape(-1), [index]) if tensor.numel() else NotImplemented


@rewrite(aten.put.default)
def _put(tensor: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return tensor.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).reshape(tensor.shape)


@rewrite(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(tensor: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Unlike its relatives, it takes negative indices."""
    size = _length(tensor, dim)
    chosen = tensor.new_zeros(size, dtype=torch.bool).index_put(
        (index.reshape(-1),), tensor.new_ones((), dtype=torch.bool)
    )
    along = [size if d == dim % tensor.ndim else 1 for d in range(tensor.ndim)]
    return tensor.masked_fill(chosen.reshape(along), value)


def _checks_its_places(op: Any) -> None:
    @rewrite(op)
    def checked(tensor: Tensor, places: Tensor, size: list[int], *options: Any) -> Any:
        return decomposition_of(op)(tensor, _checked(places, math.prod(size), "an output"), size, *options)  # type: ignore[misc]


_checks_its_places(aten.max_unpool2d.default)
_checks_its_places(aten.max_unpool3d.default)


def _checks_its_index(op: Any) -> None:
    @rewrite(op)
    def checked(tensor: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
        return op(tensor, dim, _checked(index, _length(tensor, dim), "a dimension"), *args, **kwargs)


_SCATTERS = (
    *(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce),
    *(aten.scatter_add.default, aten.scatter_reduce.two),
)
_SLICE_WRITES = (aten.index_add.default, aten.index_copy.default, aten.index_reduce.default)
for _op in (aten.gather.default, aten.index_select.default, *_SCATTERS, *_SLICE_WRITES):
    _checks_its_index(_op)


def _lookup(op: Any, terms: list[str], spread: tuple[int, ...] | None = None) -> Rule:
    """The rule of `op(tensor, dim, index)`, which looks up in V. `spread` shapes the index like the result."""

    def local(shard: Shard, tensor: Tensor, dim: int, index: Tensor, **_: object) -> Any:
        if not shard.is_split("V"):
            return op(tensor, dim, index)
        index, here = shard.locate("V", index)
        return _zero_unless(here if spread is None else here.reshape(spread), op(tensor, dim, index))

    return Rule(equation(terms[:2], terms[2:]), local=local, fill=None, lookup="V")


def _matching(dim: int, *tensors: Value) -> str:
    """A term in which `dim` is whole, and so is any dimension whose size differs between the tensors."""
    shapes = [tensor.shape for tensor in tensors]
    differing = [d for d, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return replace_at(letters(len(shapes[0])), [dim, *differing], WHOLE)


@rule(aten.gather.default)
def _gather(tensor: Value, dim: int, index: Value, **_: object) -> Rule | None:
    if tensor.ndim != index.ndim or not tensor.ndim:
        return None
    term = _matching(dim, tensor, index)
    picked = replace_at(term, dim, "I")
    return _lookup(aten.gather, [replace_at(term, dim, "V"), picked, picked])


@rule(aten.index_select.default)
def _index_select(tensor: Value, dim: int, index: Value) -> Rule | None:
    if not tensor.ndim:
        return None
    term = letters(tensor.ndim)
    terms = [replace_at(term, dim, "V"), "I" * index.ndim, replace_at(term, dim, "I")]
    return _lookup(aten.index_select, terms, (-1, *[1] * (tensor.ndim - 1 - dim % tensor.ndim)))


@node_rule(*_SCATTERS)
def _scatter(node: Node) -> Rule | None:
    if len({operand.ndim for operand in node.operands}) > 1:
        return None
    term = _matching(node.args[1], *node.operands)
    return Rule(equation([term] * len(node.operands), [term]), fill=None)


@node_rule(*_SLICE_WRITES)
def _write_slices(node: Node) -> Rule | None:
    tensor, index, source = node.operands
    if tensor.ndim != source.ndim:
        return None
    term = _matching(node.args[1], tensor, source)
    return Rule(equation([term, WHOLE * index.ndim, term], [term]), fill=None)


def _checked_indices(tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    used = [(index, size) for index, size in zip(indices, tensor.shape, strict=False) if index is not None]
    selects_nothing = any(index.numel() == 0 for index, _ in used)
    selects_empty_slices = tensor.numel() == 0 and all(size != 0 for _, size in used)
    if selects_nothing or selects_empty_slices:  # Eager checks an index only as it copies an element.
        return indices
    return [
        None if index is None else _checked(index.to(tensor.device), size, "a dimension", may_be_negative=True)
        for index, size in zip(indices, tensor.shape, strict=False)
    ]


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _check_masks(tensor: Tensor, indices: list[Any]) -> None:
    """Torch's fake kernel does not compare shapes, and `torch.where` would broadcast a mask's dimension of size 1."""
    dim = 0
    for index in indices:
        if not _is_mask(index):
            dim += 1
            continue
        if index.shape != tensor.shape[dim : dim + index.ndim]:
            raise IndexError(
                f"a mask of shape {list(index.shape)} does not match the tensor of shape {list(tensor.shape)} that it "
                f"indexes, from dimension {dim} on"
            )
        dim += index.ndim


@rewrite(aten.index.Tensor, aten._unsafe_index.Tensor)
def _checked_index(tensor: Tensor, indices: list[Tensor | None]) -> Any:
    return aten.index(tensor, _checked_indices(tensor, indices))


@rewrite(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def _checked_index_put(tensor: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, *_: object) -> Any:
    if not any(map(_is_mask, indices)):
        return aten.index_put(tensor, _checked_indices(tensor, indices), values, accumulate)
    _check_masks(tensor, indices)
    if values.numel() != 1 or any(index is not None for index in indices[:-1]):
        return NotImplemented
    mask = indices[-1].bool()
    mask = mask.reshape(*mask.shape, *[1] * (tensor.ndim - len(indices) + 1 - mask.ndim))
    values = values.reshape(()).to(tensor.device)
    return torch.where(mask, tensor + values if accumulate else values, tensor)


def _advanced(tensor: Value, indices: list[Value | None], split_indices: bool) -> tuple[str, list[str], str]:
    """Terms for `tensor[indices]`: the tensor's, each index's, and the selection's."""
    used = [dim for dim, index in enumerate(indices) if index is not None]
    ndims = [index.ndim for index in indices if index is not None]
    term = replace_at(letters(tensor.ndim), used, WHOLE)
    picked = LETTERS[26 : 26 + max(ndims)] if split_indices else WHOLE * max(ndims)
    at = used[0] if used == list(range(used[0], used[-1] + 1)) else 0  # Indices that stand apart move to the front.
    rest = term.replace(WHOLE, "")
    return term, [aligned(picked, ndim) for ndim in ndims], rest[:at] + picked + rest[at:]


@rule(aten.index.Tensor)
def _index(tensor: Value, indices: list[Value | None]) -> Rule:
    term, index_terms, selection = _advanced(tensor, indices, split_indices=True)
    return Rule(equation([term, *index_terms], [selection]), fill=None)


@rule(aten.index_put.default)
def _index_put(tensor: Value, indices: list[Value | None], values: Value, *_: object) -> Rule | None:
    if any(map(_is_mask, indices)):
        return None
    term, index_terms, selection = _advanced(tensor, indices, split_indices=False)
    if values.ndim > len(selection):
        return None
    return Rule(equation([term, *index_terms, aligned(selection, values.ndim)], [term]), fill=None)

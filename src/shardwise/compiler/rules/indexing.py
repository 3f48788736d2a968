"""Rules and rewrites for operators that look up or write elements by index.

Each is first rewritten to check its indices and clamp them. So a bad index fails the step on every rank alike, and
padding, whatever it holds, is a harmless index.

In the equations, `V` is the dimension that is looked up in, such as a vocabulary. If it is split, each rank gives zeros
for the elements that it does not hold, so the result is a partial sum.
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
    equation_for,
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


def _check_and_clamp(index: Tensor, size: int, what: str, may_be_negative: bool = False) -> Tensor:
    """Make the step fail if an index is out of range, and return the indices clamped into range."""
    low = -size if may_be_negative else 0
    if type(size) is int:  # A symbolic size cannot go into the message.
        what += f" of size {size}"
    require((index >= low) & (index < size), IndexError, f"an index is out of range for {what}")
    return index.clamp(low, size - 1 if size else 0)


def _length(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.ndim else 1


def _zero_unless(here: Tensor, tensor: Tensor) -> Tensor:
    return torch.where(here, tensor, tensor.new_zeros(()))


@rewrite(aten.embedding.default)
def _checked_embedding(table: Tensor, ids: Tensor, *_: object) -> Any:
    return aten.embedding(table, _check_and_clamp(ids, table.shape[0], "an embedding table"))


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
    """Apply `scale_grad_by_freq` and `padding_idx` to the gradient first, so that the rule need not know of them."""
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
    """Where each bag ends depends on data, so only the embedding's columns split. Every matrix has those columns."""
    return Rule(equation_for(node, lambda value: f"{WHOLE}d" if value.ndim == 2 else "*"))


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
    """Fill through a mask. Unlike the other `index_*` operators, this one accepts negative indices."""
    size = _length(tensor, dim)
    chosen = tensor.new_zeros(size, dtype=torch.bool).index_put(
        (index.reshape(-1),), tensor.new_ones((), dtype=torch.bool)
    )
    along = [size if d == dim % tensor.ndim else 1 for d in range(tensor.ndim)]
    return tensor.masked_fill(chosen.reshape(along), value)


def _register_unpool_check(op: Any) -> None:
    """Rewrite `max_unpool` into torch's decomposition of it, with its indices checked."""

    @rewrite(op)
    def checked(tensor: Tensor, places: Tensor, size: list[int], *options: Any) -> Any:
        return decomposition_of(op)(tensor, _check_and_clamp(places, math.prod(size), "an output"), size, *options)  # type: ignore[misc]


_register_unpool_check(aten.max_unpool2d.default)
_register_unpool_check(aten.max_unpool3d.default)


def _register_index_check(op: Any) -> None:
    """Rewrite an operator of the form `op(tensor, dim, index, ...)` to check its indices."""

    @rewrite(op)
    def checked(tensor: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
        return op(tensor, dim, _check_and_clamp(index, _length(tensor, dim), "a dimension"), *args, **kwargs)


_SCATTERS = (
    *(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce),
    *(aten.scatter_add.default, aten.scatter_reduce.two),
)
_SLICE_WRITES = (aten.index_add.default, aten.index_copy.default, aten.index_reduce.default)
for _op in (aten.gather.default, aten.index_select.default, *_SCATTERS, *_SLICE_WRITES):
    _register_index_check(_op)


def _lookup_rule(op: Any, terms: list[str], index_shape: tuple[int, ...] | None = None) -> Rule:
    """Make the rule of `op(tensor, dim, index)` from the terms of the tensor, the index and the result.

    If the index does not broadcast against the result as it is, `index_shape` is a shape in which it does.
    """

    def local(shard: Shard, tensor: Tensor, dim: int, index: Tensor, **_: object) -> Any:
        if not shard.is_split("V"):
            return op(tensor, dim, index)
        index, here = shard.locate("V", index)
        return _zero_unless(here if index_shape is None else here.reshape(index_shape), op(tensor, dim, index))

    return Rule(equation(terms[:2], terms[2:]), local=local, fill=None, lookup="V")


def _shared_term(dim: int, *tensors: Value) -> str:
    """Make a term in which `dim` is whole, and so is any dimension whose size differs between the tensors."""
    shapes = [tensor.shape for tensor in tensors]
    differing = [d for d, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return replace_at(letters(len(shapes[0])), [dim, *differing], WHOLE)


@rule(aten.gather.default)
def _gather(tensor: Value, dim: int, index: Value, **_: object) -> Rule | None:
    if tensor.ndim != index.ndim or not tensor.ndim:
        return None
    term = _shared_term(dim, tensor, index)
    picked = replace_at(term, dim, "I")
    return _lookup_rule(aten.gather, [replace_at(term, dim, "V"), picked, picked])


@rule(aten.index_select.default)
def _index_select(tensor: Value, dim: int, index: Value) -> Rule | None:
    if not tensor.ndim:
        return None
    term = letters(tensor.ndim)
    terms = [replace_at(term, dim, "V"), "I" * index.ndim, replace_at(term, dim, "I")]
    return _lookup_rule(aten.index_select, terms, (-1, *[1] * (tensor.ndim - 1 - dim % tensor.ndim)))


@node_rule(*_SCATTERS)
def _scatter(node: Node) -> Rule | None:
    if len({operand.ndim for operand in node.operands}) > 1:
        return None
    term = _shared_term(node.args[1], *node.operands)
    return Rule(equation([term] * len(node.operands), [term]), fill=None)


@node_rule(*_SLICE_WRITES)
def _write_slices(node: Node) -> Rule | None:
    tensor, index, source = node.operands
    if tensor.ndim != source.ndim:
        return None
    term = _shared_term(node.args[1], tensor, source)
    return Rule(equation([term, WHOLE * index.ndim, term], [term]), fill=None)


def _checked_indices(tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    """Check and clamp the indices of `tensor[indices]`, wherever eager PyTorch would check them."""
    used = [(index, size) for index, size in zip(indices, tensor.shape, strict=False) if index is not None]
    selects_nothing = any(index.numel() == 0 for index, _ in used)
    selects_empty_slices = tensor.numel() == 0 and all(size != 0 for _, size in used)
    if selects_nothing or selects_empty_slices:  # Eager checks an index only as it copies an element.
        return indices
    return [
        None if index is None else _check_and_clamp(index.to(tensor.device), size, "a dimension", may_be_negative=True)
        for index, size in zip(indices, tensor.shape, strict=False)
    ]


def _is_mask(index: Tensor | Value | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _check_masks(tensor: Tensor, indices: list[Any]) -> None:
    """Raise if a mask's shape is not that of the dimensions which it indexes.

    Torch's fake kernel does not compare them, and `torch.where` would broadcast a mask's dimension of size 1.
    """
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
    """Check the indices. Writing one number through a mask becomes `torch.where`, which can be split."""
    if not any(map(_is_mask, indices)):
        return aten.index_put(tensor, _checked_indices(tensor, indices), values, accumulate)
    _check_masks(tensor, indices)
    if values.numel() != 1 or any(index is not None for index in indices[:-1]):
        return NotImplemented
    mask = indices[-1].bool()
    mask = mask.reshape(*mask.shape, *[1] * (tensor.ndim - len(indices) + 1 - mask.ndim))
    values = values.reshape(()).to(tensor.device)
    return torch.where(mask, tensor + values if accumulate else values, tensor)


def _advanced_index_terms(
    tensor: Value, indices: list[Value | None], split_indices: bool
) -> tuple[str, list[str], str]:
    """Return the terms for `tensor[indices]`: that of the tensor, those of the indices, and that of the selection.

    The indexed dimensions stay whole. The indices' own dimensions may be split if `split_indices` is true.
    """
    used = [dim for dim, index in enumerate(indices) if index is not None]
    ndims = [index.ndim for index in indices if index is not None]
    term = replace_at(letters(tensor.ndim), used, WHOLE)
    picked = LETTERS[26 : 26 + max(ndims)] if split_indices else WHOLE * max(ndims)
    at = used[0] if used == list(range(used[0], used[-1] + 1)) else 0  # Indices that stand apart move to the front.
    rest = term.replace(WHOLE, "")
    return term, [aligned(picked, ndim) for ndim in ndims], rest[:at] + picked + rest[at:]


@rule(aten.index.Tensor)
def _index(tensor: Value, indices: list[Value | None]) -> Rule:
    term, index_terms, selection = _advanced_index_terms(tensor, indices, split_indices=True)
    return Rule(equation([term, *index_terms], [selection]), fill=None)


@rule(aten.index_put.default)
def _index_put(tensor: Value, indices: list[Value | None], values: Value, *_: object) -> Rule | None:
    if any(map(_is_mask, indices)):
        return None
    term, index_terms, selection = _advanced_index_terms(tensor, indices, split_indices=False)
    if values.ndim > len(selection):
        return None
    return Rule(equation([term, *index_terms, aligned(selection, values.ndim)], [term]), fill=None)

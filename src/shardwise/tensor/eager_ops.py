"""Operators on sharded tensors in eager code: the ways that need no whole tensor. All others go to `fallback`.

Element-wise operators run on the shards, reductions to one number exchange a number, and views are only noted.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import backward_pass
from shardwise._torch.subclass import reshape_wrapper
from shardwise._torch.tracing import schema_of
from shardwise.ir.functional import named_overloads
from shardwise.tensor import alone, blockwise, foreach, gradients, loans, reductions
from shardwise.tensor.elementwise import is_element_wise, lines_up, on_shards, run_on_shards
from shardwise.tensor.fallback import run_collective, run_gathered, written_by
from shardwise.tensor.ledger import ledger
from shardwise.tensor.sharded import Sharded, ShardedTensor, ShardedView, forget_shard, note_aliased
from shardwise.trees import instances_in, leaves

aten = torch.ops.aten

_FILLED_ALIKE = named_overloads("zeros_like ones_like full_like empty_like")
_ALIASES = named_overloads("detach alias")
_EMPTY = named_overloads("new_empty new_empty_strided")
_READ_NO_VALUES = _EMPTY | _FILLED_ALIKE | named_overloads("new_zeros new_ones new_full")


def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if ledger.in_section and not loans.has_loans():
        return _run(op, args, kwargs)
    is_looked_at = loans.has_loans() and not schema_of(op).is_view
    lent = instances_in((args, kwargs), Sharded) if is_looked_at else []
    with ledger.between_sections(), loans.using_shards(schema_of(op).is_mutating, lent):
        result = _run(op, args, kwargs)
    if op is aten.copy_.default and not loans.has_loans():
        alone.settle_large_writes()
    return result


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in _ALIASES and type(args[0]) is ShardedTensor:
        return args[0].alias()
    # In inference mode, operators such as `reshape` and `linear` arrive here unbroken.
    if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    schema = schema_of(op)
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    first = next(tensor for tensor in tensors if isinstance(tensor, Sharded))
    for tensor in tensors if torch.is_grad_enabled() else ():
        is_trained = type(tensor) is ShardedTensor and tensor.requires_grad and tensor.is_leaf
        if is_trained and (tensor.serial is not None or not ledger.has_replicas):  # type: ignore[attr-defined]
            gradients.watch(tensor)
    if foreach.takes_lists(op):
        return foreach.run(op, args, kwargs)
    is_by_element = is_element_wise(op) or (op in _FILLED_ALIKE and not _terms_differ())
    if is_by_element and type(first) is ShardedTensor and lines_up(first, tensors, written_by(op, args, kwargs)):
        return run_on_shards(op, args, kwargs, first)
    if op is aten.index_put_.default and type(args[0]) is ShardedTensor and _fills_under_a_mask(*args):
        return run(aten.masked_fill_.Tensor, (args[0], args[1][0], args[2]), {})
    if op is aten.is_pinned.default:
        return type(root := first.root) is ShardedTensor and root.local.is_pinned()
    if "c10d" in schema.namespace:
        return run_collective(op, args, kwargs)
    if torch.Tag.inplace_view in op.tags and type(args[0]) in (ShardedTensor, ShardedView):
        return _reshape_in_place(op, *args)
    if schema.is_view:
        return _views(op, args, kwargs)
    if op in _READ_NO_VALUES:
        return _made_like(op, args, kwargs)
    if blockwise.update_on_shards(op, args, kwargs):
        return None
    result = reductions.reduced(op, args, kwargs)
    return run_gathered(op, args, kwargs) if result is NotImplemented else result


Sharded.run_operator = run


def _terms_differ() -> bool:
    """Whether plain tensors may be this rank's terms of a gradient."""
    return (gradients.has_local_losses() or ledger.has_replicas) and backward_pass() is not None


def _fills_under_a_mask(tensor: Tensor, indices: list[Any], value: Tensor, accumulate: bool = False) -> bool:
    """Whether these arguments of `index_put_` are those of `tensor[mask] = number`, which Rprop's step has."""
    if len(indices) != 1 or indices[0] is None or accumulate:
        return False
    return indices[0].dtype == torch.bool and indices[0].shape == tensor.shape and not value.ndim


def _views(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    parent, *rest = args

    def step(tensor: Tensor, index: int | None = None) -> Any:
        result = op(tensor, *rest, **kwargs)
        return result if index is None else result[index]

    found = step(parent.meta())
    if isinstance(found, Tensor):
        return ShardedView(parent, step, found)
    return [ShardedView(parent, partial(step, index=index), meta) for index, meta in enumerate(found)]


def _reshape_in_place(op: Any, tensor: Any, *args: Any) -> Tensor:
    """After `t_` or the like, the tensor is a view of what it was."""
    if schema_of(op).name.startswith(("resize", "set")):
        raise tensor.refusal(str(op))

    def step(whole: Tensor) -> Any:
        return op(whole.detach(), *args)

    view = ShardedView(tensor, step, step(tensor.meta()))
    reshape_wrapper(op, tensor, *args)
    forget_shard(tensor)
    tensor.__class__ = ShardedView
    vars(tensor).update(vars(view))
    note_aliased(tensor)
    return tensor


def _made_like(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    like, *rest = args
    options = kwargs | {"device": kwargs.get("device") or like.device}
    if op in _EMPTY and type(like) is ShardedTensor and like.shape == tuple(rest[0]) and not _terms_differ():
        strides = op(like.meta(), *rest).stride()
        return on_shards(
            [(op, args, kwargs)],
            lambda: [[like.with_local(like.local.new_empty(like.local.shape, **options), strides)]],
        )[0][0]
    made: Tensor = op(like.meta(), *rest, **options)
    return made

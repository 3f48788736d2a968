"""Chooses how to run each operator that eager code applies to a sharded tensor.

Where it can, it avoids making a tensor whole: element-wise operators run on the shards, reductions to one number
exchange one number for each rank, and views are only recorded. All other operators go to `gathered_ops.py`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import backward_pass
from shardwise._torch.subclass import reshape_wrapper
from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.ir.functional import named_overloads
from shardwise.tensor import alone, blockwise, foreach, gradients, loans, reductions
from shardwise.tensor.elementwise import is_element_wise, lines_up, on_shards, run_on_shards
from shardwise.tensor.gathered_ops import run_collective, run_gathered, written_by
from shardwise.tensor.ledger import ledger
from shardwise.tensor.sharded import Sharded, ShardedTensor, ShardedView, forget_shard, note_aliased
from shardwise.trees import instances_in, leaves

aten = torch.ops.aten

_FILL_LIKE = named_overloads("zeros_like ones_like full_like empty_like")
_ALIASES = named_overloads("detach alias")
_EMPTY = named_overloads("new_empty new_empty_strided")
_READ_NO_VALUES = _EMPTY | _FILL_LIKE | named_overloads("new_zeros new_ones new_full")


def run(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator that has sharded operands. This is what `Sharded.__torch_dispatch__` calls."""
    if ledger.in_section and not loans.has_loans():
        return _run(op, args, kwargs)
    # Operands whose memory is on loan must agree with their whole copies. A view reads no values.
    operands = []
    if loans.has_loans() and not schema_of(op).is_view:
        operands = instances_in((args, kwargs), Sharded)
    with ledger.between_sections(), loans.using_shards(schema_of(op).is_mutating, operands):
        result = _run(op, args, kwargs)
    if op is aten.copy_.default and not loans.has_loans():
        alone.publish_large_writes()
    return result


def _run(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in _ALIASES and type(args[0]) is ShardedTensor:
        return args[0].alias()
    # In inference mode, operators such as `reshape` and `linear` arrive here without having been decomposed.
    if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    schema = schema_of(op)
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    first = next(tensor for tensor in tensors if isinstance(tensor, Sharded))
    if torch.is_grad_enabled():
        _watch_gradients(tensors)
    if foreach.takes_lists(op):
        return foreach.run(op, args, kwargs)
    is_by_element = is_element_wise(op) or (op in _FILL_LIKE and not _gradients_differ_by_rank())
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
        return _create_like(op, args, kwargs)
    if blockwise.update_on_shards(op, args, kwargs):
        return None
    result = reductions.reduced(op, args, kwargs)
    return run_gathered(op, args, kwargs) if result is NotImplemented else result


Sharded.run_operator = run


def _watch_gradients(tensors: list[Tensor]) -> None:
    """Hook the sharded leaves among these, so that their gradients get sharded. Under DDP, only parameters."""
    for tensor in tensors:
        if type(tensor) is not ShardedTensor or not tensor.requires_grad or not tensor.is_leaf:
            continue
        if tensor.serial is not None or not ledger.has_replicas:
            gradients.watch(tensor)


def _gradients_differ_by_rank() -> bool:
    """Whether a backward pass is running in which a plain tensor may be only this rank's term of a gradient."""
    return (gradients.has_local_losses() or ledger.has_replicas) and backward_pass() is not None


def _fills_under_a_mask(tensor: Tensor, indices: list[Any], value: Tensor, accumulate: bool = False) -> bool:
    """Whether these arguments of `index_put_` are those of `tensor[mask] = number`, which Rprop's step has."""
    if len(indices) != 1 or indices[0] is None or accumulate:
        return False
    return indices[0].dtype == torch.bool and indices[0].shape == tensor.shape and not value.ndim


def _views(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the results of a view operator as `ShardedView`s. Their shapes are found on the meta device."""
    parent, *rest = args

    def step(tensor: Tensor, index: int | None = None) -> Any:
        result = op(tensor, *rest, **kwargs)
        return result if index is None else result[index]

    found = step(parent.meta())
    if isinstance(found, Tensor):
        return ShardedView(parent, step, found)
    return [ShardedView(parent, partial(step, index=index), meta) for index, meta in enumerate(found)]


def _reshape_in_place(op: OpOverload, tensor: Any, *args: Any) -> Tensor:
    """Run an operator such as `t_`, which turns the tensor into a `ShardedView` of what it was."""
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


def _create_like(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Run an operator such as `new_zeros`, which reads none of its operand's values.

    The result is plain, except that an empty tensor with a `ShardedTensor`'s shape is sharded like it.
    """
    like, *rest = args
    options = kwargs | {"device": kwargs.get("device") or like.device}
    is_empty_twin = op in _EMPTY and type(like) is ShardedTensor and like.shape == tuple(rest[0])
    if is_empty_twin and not _gradients_differ_by_rank():
        strides = op(like.meta(), *rest).stride()

        def create() -> list[list[Tensor]]:
            return [[like.with_local(like.local.new_empty(like.local.shape, **options), strides)]]

        sharded: Tensor = on_shards([(op, args, kwargs)], create)[0][0]
        return sharded
    plain: Tensor = op(like.meta(), *rest, **options)
    return plain

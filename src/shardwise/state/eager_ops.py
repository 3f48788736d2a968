"""Operators on sharded tensors in eager code: the ways that need no whole tensor. All others go to `fallback`.

Element-wise operators run on the shards, reductions to one number exchange a number, and views are only noted.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import backward_pass
from shardwise._torch.subclass import reshape_wrapper
from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.graph.functional import named_overloads
from shardwise.state import gradients, reductions
from shardwise.state.fallback import run_gathered, written_by
from shardwise.state.sharded import Sharded, ShardedTensor, ShardedView, forget_shard
from shardwise.state.shards import take_shard
from shardwise.trees import leaves, map_leaves

aten = torch.ops.aten

_FILLED_ALIKE = named_overloads("zeros_like ones_like full_like empty_like")
_COPIES = named_overloads("clone _to_copy copy_ zero_ fill_")
_ALIASES = named_overloads("detach alias")
_EMPTY = named_overloads("new_empty new_empty_strided")
_READ_NO_VALUES = _EMPTY | _FILLED_ALIKE | named_overloads("new_zeros new_ones new_full")
_LIST_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}
_FUSED_OPTIMIZERS = ("_fused_adam", "_fused_sgd", "_fused_adagrad")


def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in _ALIASES and type(args[0]) is ShardedTensor:
        return args[0].alias()
    # In inference mode, operators such as `reshape` and `linear` arrive here unbroken.
    if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    schema = schema_of(op)
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    first = next(tensor for tensor in tensors if isinstance(tensor, Sharded))
    for tensor in tensors if torch.is_grad_enabled() else ():
        if type(tensor) is ShardedTensor and tensor.requires_grad and tensor.is_leaf:
            gradients.watch(tensor)
    is_element_wise = torch.Tag.pointwise in op.tags or op in _COPIES or (op in _FILLED_ALIKE and not _terms_differ())
    if is_element_wise and type(first) is ShardedTensor and _lines_up(first, tensors, written_by(op, args, kwargs)):
        return _run_on_shards(op, args, kwargs, first)
    if schema.name.startswith(("_foreach_", *_FUSED_OPTIMIZERS)) and schema.name not in _LIST_REDUCTIONS:
        return _run_over_lists(op, args, kwargs)
    if op is aten.is_pinned.default:
        return first.root.local.is_pinned()
    if "c10d" in schema.namespace:
        raise first.refusal(f"The collective {op}")
    if torch.Tag.inplace_view in op.tags and type(args[0]) in (ShardedTensor, ShardedView):
        return _reshape_in_place(op, *args)
    if schema.is_view:
        return _views(op, args, kwargs)
    if op in _READ_NO_VALUES:
        return _made_like(op, args, kwargs)
    result = reductions.reduced(op, args, kwargs)
    return run_gathered(op, args, kwargs) if result is NotImplemented else result


Sharded.run_operator = run


def _terms_differ() -> bool:
    """Whether plain tensors may be this rank's terms of a gradient."""
    return gradients.has_local_losses() and backward_pass() is not None


def _lines_up(leader: ShardedTensor, tensors: list[Tensor], written: list[Tensor]) -> bool:
    """Whether an element-wise operator may run on the shards."""
    for tensor in tensors:
        if type(tensor) is ShardedTensor:
            fits = tensor.shape == leader.shape and tensor.placement == leader.placement
        elif isinstance(tensor, Sharded) or tensor.layout != torch.strided:
            fits = False
        else:
            fits = not tensor.ndim or torch.broadcast_shapes(tensor.shape, leader.shape) == leader.shape
            fits = fits and (bool(written) or _is_alike_on_all_ranks(tensor))
        if not fits:
            return False
    return all(type(target) is ShardedTensor for target in written)


def _is_alike_on_all_ranks(plain: Tensor) -> bool:
    """A split result takes a part from each rank, so it must not depend on a rank's own data."""
    if backward_pass() is not None:
        return not gradients.has_local_losses()
    return not plain.ndim and not plain.requires_grad


def _matching_part(leader: ShardedTensor | None, tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensor.local
    if leader is None or not tensor.ndim:
        return tensor
    return take_shard(tensor.expand(leader.shape), leader.placement, leader.rank, 1)


def _run_on_shards(op: OpOverload, args: object, kwargs: dict[str, Any], leader: ShardedTensor) -> Any:
    local_args, local_kwargs = map_leaves((args, kwargs), Tensor, partial(_matching_part, leader))
    memory_format = local_kwargs.pop("memory_format", None)  # It is the whole's. A shard is always contiguous.
    result = op(*local_args, **local_kwargs)
    if schema_of(op).is_mutating:
        written = written_by(op, args, kwargs)
        return tuple(written) if len(written) > 1 else written[0]
    strides = memory_format and torch.empty_like(leader.meta(), memory_format=memory_format).stride()
    return map_leaves(result, Tensor, lambda local: leader.with_local(local, strides))


def _is_tensor_list(argument: object) -> bool:
    return isinstance(argument, (list, tuple)) and bool(argument) and isinstance(argument[0], Tensor)


def _run_over_lists(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = [*args, *kwargs.values()]
    rows = list(zip(*filter(_is_tensor_list, given), strict=True))
    written = set(map(id, written_by(op, args, kwargs)))
    leaders: list[Any] = [next((x for x in row if isinstance(x, Sharded)), None) for row in rows]
    lines_up = not any(isinstance(argument, Sharded) for argument in given) and all(
        type(leader) is ShardedTensor and _lines_up(leader, list(row), [x for x in row if id(x) in written])
        for leader, row in zip(leaders, rows, strict=True)
        if leader is not None
    )

    def call(change: Callable[[Any], Any]) -> Any:
        return op(*map(change, args), **{name: change(argument) for name, argument in kwargs.items()})

    if lines_up:
        results = call(lambda x: list(map(_matching_part, leaders, x)) if _is_tensor_list(x) else x)
        return results and [x if y is None else y.with_local(x) for y, x in zip(leaders, results, strict=True)]
    if len(rows) == 1 or any(isinstance(argument, Tensor) and argument.ndim for argument in given):
        return run_gathered(op, args, kwargs)
    # A row at a time, so that a whole model is never gathered at once.
    results = [call(partial(_row_of, index)) for index in range(len(rows))]
    return results[0] and [result for (result,) in results]


def _row_of(index: int, argument: object) -> Any:
    return argument[index : index + 1] if isinstance(argument, (list, tuple)) else argument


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
    return tensor


def _made_like(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    like, *rest = args
    options = kwargs | {"device": kwargs.get("device") or like.device}
    if op in _EMPTY and type(like) is ShardedTensor and like.shape == tuple(rest[0]) and not _terms_differ():
        strides = op(like.meta(), *rest).stride()
        return like.with_local(like.local.new_empty(like.local.shape, **options), strides)
    made: Tensor = op(like.meta(), *rest, **options)
    return made

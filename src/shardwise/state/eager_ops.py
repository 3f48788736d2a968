"""Operators on sharded tensors in eager code, as the user's own optimizer and gradient clipping run them.

Element-wise ones run on the shards. Reductions to one number are collectives. Inside an optimizer's step, any other
operator runs on gathered copies. Everything else is refused, since one rank alone may have called it.
"""

import traceback
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch.tracing import schema_of
from shardwise.comm import ops
from shardwise.comm.job import current_job
from shardwise.errors import Error
from shardwise.graph.functional import named_overloads
from shardwise.graph.ir import leaves, map_leaves
from shardwise.layout.mesh import rank_groups
from shardwise.source import user_line
from shardwise.state.gather import whole
from shardwise.state.place import follow_parameters
from shardwise.state.regions import mark_state
from shardwise.state.sharded import ShardedTensor
from shardwise.state.shards import take_shard

aten = torch.ops.aten

_ELEMENT_WISE = named_overloads("clone _to_copy copy_ zero_ fill_ zeros_like ones_like full_like empty_like")
_ALIASES = named_overloads("detach alias")
_REDUCTIONS = {
    "sum",
    "mean",
    "max",
    "min",
    "amax",
    "amin",
    "any",
    "all",
    "norm",
    "linalg_vector_norm",
    "linalg__powsum",
}
_LIST_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum", "_amp_foreach_non_finite_check_and_unscale_"}
_FUSED_OPTIMIZERS = ("_fused_adam", "_fused_sgd", "_fused_adagrad")

# By shard: the gathered copy that views were taken of in this step, which may be written through, and its place.
_viewed = WeakIdKeyDictionary()


def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = schema_of(op).name
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    first = next(tensor for tensor in tensors if isinstance(tensor, ShardedTensor))
    if op in _ALIASES:
        return first._with_local(first.local)
    if not (_viewed and any(isinstance(x, ShardedTensor) and x.local in _viewed for x in tensors)):
        if (torch.Tag.pointwise in op.tags or op in _ELEMENT_WISE) and _lines_up(
            first, tensors, _targets(op, args, kwargs)
        ):
            local_args, local_kwargs = map_leaves((args, kwargs), Tensor, lambda x: _matching_part(first, x))
            result = op(*local_args, **local_kwargs)
            return (
                kwargs.get("out", args[0])
                if schema_of(op).is_mutating
                else map_leaves(result, Tensor, first._with_local)
            )
        if op is aten.linalg_vector_norm.default and len(args) < 3 and kwargs.keys() <= {"dtype"}:
            return _norms([first], *args[1:], **kwargs)[0]
        if op is aten._foreach_norm.Scalar:
            return _norms(*args, **kwargs)
        is_over_lists = name.startswith(("_foreach_", *_FUSED_OPTIMIZERS)) and name not in _LIST_REDUCTIONS
        if is_over_lists and (leaders := _list_leaders(op, args, kwargs)):
            return _run_over_lists(op, args, kwargs, leaders)
    is_whole_reduction = (
        name in _REDUCTIONS and len(tensors) == 1 and not any(type(arg) is list and arg for arg in args)
    )
    if is_whole_reduction or name in _LIST_REDUCTIONS or _inside_optimizer_step():
        return _run_gathered(op, args, kwargs)
    raise first._refusal(f"{op} needs")


@cache
def serve_optimizers() -> None:
    """From now on, every optimizer's eager `step` gets its state laid out, and its writes through views kept."""

    def enter(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            follow_parameters(optimizer)
            mark_state(optimizer)

    def leave(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            mark_state(optimizer)
            write_back()
            _viewed.clear()

    register_optimizer_step_pre_hook(enter)
    register_optimizer_step_post_hook(leave)


def write_back() -> None:
    """Bring shards up to date with what may have been written through views."""
    for local, (copy, placement, rank) in _viewed.items() if _viewed else ():
        local.copy_(take_shard(copy, placement, rank))


def _inside_optimizer_step() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "step")
    return any(isinstance(frame.f_locals.get("self"), torch.optim.Optimizer) for frame in frames)


def _targets(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator writes to."""
    schema = schema_of(op)
    if not schema.is_mutating:
        return []
    given = dict(zip((parameter.name for parameter in schema.parameters), args, strict=False)) | kwargs
    return [given[parameter.name] for parameter in schema.parameters if parameter.is_written]


def _lines_up(leader: ShardedTensor, tensors: list[Tensor], targets: list[Tensor]) -> bool:
    return all(isinstance(target, ShardedTensor) for target in targets) and all(
        (tensor.shape, tensor.placement) == (leader.shape, leader.placement)
        if isinstance(tensor, ShardedTensor)
        else not tensor.ndim or torch.broadcast_shapes(tensor.shape, leader.shape) == leader.shape
        for tensor in tensors
    )


def _matching_part(leader: ShardedTensor | None, tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensor.local
    if leader is None or not tensor.ndim:
        return tensor
    return take_shard(tensor.expand(leader.shape), leader.placement, leader.rank, 1)


def _is_tensor_list(argument: Any) -> bool:
    return isinstance(argument, (list, tuple)) and bool(argument) and isinstance(argument[0], Tensor)


def _list_leaders(op: Any, args: Any, kwargs: dict[str, Any]) -> list[ShardedTensor | None] | None:
    """For each place in the lists, a sharded tensor there, if any. None unless all there line up with it."""
    rows = list(zip(*filter(_is_tensor_list, [*args, *kwargs.values()]), strict=True))
    written = [target for target in _targets(op, args, kwargs) if _is_tensor_list(target)]
    leaders = [next((tensor for tensor in row if isinstance(tensor, ShardedTensor)), None) for row in rows]
    for place, (leader, row) in enumerate(zip(leaders, rows, strict=True)):
        if leader is not None and not _lines_up(leader, list(row), [target[place] for target in written]):
            return None
    return leaders


def _run_over_lists(op: Any, args: Any, kwargs: dict[str, Any], leaders: list[ShardedTensor | None]) -> Any:
    def local(argument: Any) -> Any:
        return list(map(_matching_part, leaders, argument)) if _is_tensor_list(argument) else argument

    results = op(*map(local, args), **{name: local(argument) for name, argument in kwargs.items()})
    if results is None:
        return None
    return [x if leader is None else leader._with_local(x) for leader, x in zip(leaders, results, strict=True)]


def _norms(tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Each rank gives the norm of its part, in one transfer for all the tensors."""

    def joined(norms: Tensor) -> Tensor:
        return norms.sum() if ord == 0 else torch.linalg.vector_norm(norms, ord)

    def own_norm(tensor: ShardedTensor) -> Tensor:
        mesh, layout = tensor.placement
        parts = [tensor.local[box.in_shard] for box in layout.boxes(tuple(tensor.shape), mesh, tensor.rank)]
        is_first_copy = tensor.rank in rank_groups(mesh, layout.used_axes)[0]
        wide = torch.promote_types(dtype or tensor.dtype, torch.float32)
        if parts and is_first_copy:
            return joined(torch.stack([torch.linalg.vector_norm(part, ord, dtype=wide) for part in parts]))
        return torch.full((), torch.inf if ord < 0 else 0, dtype=wide.to_real(), device=tensor.device)

    job = current_job()
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor) and tensor.placement.mesh.size != job.size:
            raise Error(f"the norm of {tensor!r} needs all of its ranks, but this job has {job.size}")
    own = [own_norm(tensor) for tensor in tensors if isinstance(tensor, ShardedTensor)]
    name = "the norm of a sharded tensor, which every rank must take (or else use sw.gather)"
    spec = ops.transfer_spec("all_gather", (job.everyone,), source=user_line(), name=name)
    everyones = iter(ops.finish(ops.begin(own, spec)))
    return [
        joined(next(everyones)).to((dtype or tensor.dtype).to_real())
        if isinstance(tensor, ShardedTensor)
        else torch.linalg.vector_norm(tensor, ord, dtype=dtype)
        for tensor in tensors
    ]


def _run_gathered(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    copies: dict[int, Tensor] = {}

    def gathered(tensor: ShardedTensor) -> Tensor:
        if id(tensor.local) not in copies:
            copies[id(tensor.local)] = _viewed[tensor.local][0] if tensor.local in _viewed else whole(tensor)
        return copies[id(tensor.local)]

    whole_args, whole_kwargs = map_leaves((args, kwargs), ShardedTensor, gathered)
    result = op(*whole_args, **whole_kwargs)
    if schema_of(op).is_view:
        serve_optimizers()
        _viewed[args[0].local] = whole_args[0], args[0].placement, args[0].rank
    targets = _targets(op, args, kwargs)
    for target in leaves(targets):
        if isinstance(target, ShardedTensor):
            target.local.copy_(take_shard(gathered(target), target.placement, target.rank))
    return targets[0] if targets and isinstance(result, Tensor) else result

"""Element-wise operators in eager code. If their operands are split alike, each rank runs them on its own shards."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import backward_pass
from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.ir.functional import named_overloads
from shardwise.tensor import alone, gradients
from shardwise.tensor.gathered_ops import written_by
from shardwise.tensor.ledger import ledger, section
from shardwise.tensor.sharded import Sharded, ShardedTensor
from shardwise.tensor.shards import take_shard
from shardwise.trees import instances_in, map_leaves

# These are element-wise too, but torch gives them no `pointwise` tag.
_UNTAGGED = named_overloads(
    "clone _to_copy copy_ zero_ fill_ masked_fill masked_fill_ abs_ copysign_ gelu_ eq_ ne_ ge_ gt_ le_ lt_"
)
_LARGE_BYTES = 2**20  # For a smaller write, copying the shard costs less than finding out whether that is needed.


def is_element_wise(op: OpOverload) -> bool:
    # `equal` has the tag too, but gives one answer for all elements.
    return (torch.Tag.pointwise in op.tags and op is not torch.ops.aten.equal.default) or op in _UNTAGGED


def lines_up(leader: ShardedTensor, tensors: list[Tensor], written: list[Tensor]) -> bool:
    """Whether an element-wise operator can run on the shards. `leader` is its first sharded operand.

    The other sharded operands must have the leader's shape and placement, plain ones must broadcast to its shape, and
    the operator may write only to sharded tensors.
    """
    for tensor in tensors:
        if type(tensor) is ShardedTensor:
            fits = tensor is leader or (tensor.shape == leader.shape and tensor.placement == leader.placement)
        elif isinstance(tensor, Sharded) or tensor.layout != torch.strided:
            fits = False
        else:
            fits = not tensor.ndim or torch.broadcast_shapes(tensor.shape, leader.shape) == leader.shape
            fits = fits and (bool(written) or _is_alike_on_all_ranks(tensor))
        if not fits:
            return False
    return all(type(target) is ShardedTensor for target in written)


def _is_alike_on_all_ranks(plain: Tensor) -> bool:
    """Whether a plain operand can be assumed to be equal on all ranks.

    A new sharded result takes a part from each rank, so it must not depend on a rank's own data.
    """
    if backward_pass() is not None:
        return not gradients.has_local_losses() and not ledger.has_replicas
    return not plain.ndim and not plain.requires_grad


def matching_part(leader: ShardedTensor | None, tensor: Tensor) -> Tensor:
    """Return the elements of an operand that go with this rank's shard of `leader`."""
    if type(tensor) is ShardedTensor:
        return tensor.local
    if leader is None or not tensor.ndim:
        return tensor
    return take_shard(tensor.expand(leader.shape), leader.placement, leader.rank, padding=1)


def run_on_shards(op: OpOverload, args: object, kwargs: dict[str, Any], leader: ShardedTensor) -> Any:
    """Run an element-wise operator whose operands line up. Its results are sharded like `leader`."""

    def run() -> list[list[Tensor]]:
        local_args, local_kwargs = map_leaves((args, kwargs), Tensor, partial(matching_part, leader))
        memory_format = local_kwargs.pop("memory_format", None)  # Of the whole. A shard is always contiguous.
        result = op(*local_args, **local_kwargs)
        if schema_of(op).is_mutating:
            return [written_by(op, args, kwargs)]
        strides = None
        if memory_format is not None:
            strides = torch.empty_like(leader.meta(), memory_format=memory_format).stride()
        return [[leader.with_local(local, strides) for local in instances_in([result], Tensor)]]

    (results,) = on_shards([(op, args, kwargs)], run)
    return tuple(results) if len(results) > 1 else results[0]


def on_shards(calls: Iterable[tuple[Any, Any, dict[str, Any]]], run: Callable[[], list[list[Any]]]) -> list[list[Any]]:
    """Call `run`, which makes these operator calls on this rank's shards and returns the results of each.

    Outside a section, the other ranks may not make the same calls, so the results get recipes. A large write first asks
    whether all ranks are making it. If so, it runs in a section, which saves copying the old shards.
    """
    if ledger.in_section:
        return run()
    calls = list(calls)
    written = [tensor for call in calls for tensor in written_by(*call) if type(tensor) is ShardedTensor]
    nbytes = sum(tensor.nbytes for tensor in written)
    if nbytes >= _LARGE_BYTES and alone.all_ranks_are_here(alone.describe(calls), nbytes):
        with section("an eager write to sharded tensors"):
            return run()
    recorded = [alone.RecordedCall(*call, written_by) for call in calls]
    with ledger.making_known_tensors():
        results = run()
    for call, own in zip(recorded, results, strict=True):
        call.note_results(own)
    return results

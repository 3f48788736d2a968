"""Moves live state into the layouts that a program wants, starting from rank 0's values.

A tensor is *agreed* once the ranks are known to hold the same values of it, or consistent shards. A plain tensor that
is not agreed is overwritten with rank 0's values when it is placed, as DDP does with its parameters. A placement of
None means that the tensor is whole on every rank.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from shardwise._torch.autograd import version_of
from shardwise.comm import ops
from shardwise.comm.job import Job
from shardwise.errors import CaptureError, RankError
from shardwise.quantised.parts import known_payloads
from shardwise.source import user_line
from shardwise.tensor.aliases import moving
from shardwise.tensor.facts import ensure_facts, find_facts
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.ledger import section
from shardwise.tensor.quantised import split_replacements
from shardwise.tensor.regions import region_of
from shardwise.tensor.sharded import ShardedTensor, ShardedView, gradients_kept, placement_of
from shardwise.tensor.shards import Placement, dense_strides, take_shard

_BROADCAST_BYTES = 2**25  # Bounds the extra memory while a model is being sharded.


def mark_agreed(tensor: Tensor) -> None:
    """Record that a plain tensor is the same on every rank. This holds until it is resized."""
    facts = ensure_facts(tensor)
    facts.agreed_shape = None if is_split(tensor) else tensor.shape
    facts.agreed_version = None


def agreed_until_written(tensor: Tensor) -> None:
    """Make the next write to a plain tensor end its agreement, so that the ranks then compare it again.

    This is for an argument that every rank keeps whole between calls. Eager code may write other values on each rank.
    """
    if not is_split(tensor) and not tensor.is_inference():
        ensure_facts(tensor).agreed_version = version_of(tensor)


def is_agreed(tensor: Tensor) -> bool:
    """Whether `place` would have nothing to do for this tensor, if it is in the right layout already."""
    if isinstance(tensor, ShardedTensor):
        return not tensor.is_unplanned
    facts = find_facts(tensor)
    if facts is None:
        return False
    if facts.agreed_version is not None and facts.agreed_version != version_of(tensor):
        return False
    return facts.agreed_shape == tensor.shape


def is_placed(tensor: Tensor, placement: Placement | None) -> bool:
    """Whether the tensor already has this placement."""
    if placement is None:
        return not is_split(tensor)
    return placement == placement_of(tensor)


def place(wanted: list[tuple[Tensor, Placement | None]], job: Job) -> None:
    """Give each tensor its wanted placement, in place and with its aliases. Every rank passes the same list."""
    if any(region_of(tensor) for tensor, _ in wanted):
        raise CaptureError(
            "a compiled function uses the weight of a sharded embedding table, of which each rank has another part. "
            "Look ids up and step the tables' optimizer outside it, and pass the Pending in with sw.from_local."
        )
    if known_payloads:
        split_replacements()
    tensors = [tensor for tensor, _ in wanted]
    with section("the sharding of state", job), torch.inference_mode(False), torch.no_grad(), gradients_kept(tensors):
        for tensor in tensors:
            if type(tensor) is ShardedView:
                _make_whole(tensor)
        to_move = {id(tensor): tensor for tensor, placement in wanted if not is_placed(tensor, placement)}
        with moving(to_move.values()) as mover:
            if not all(map(is_split, to_move.values())):
                job.collect(partial(_refuse_numpy_aliases, mover.seen_by_arrays))
            for batch in _batches(tensors):
                broadcast_from_rank_0([x for x in tensors[batch] if not is_agreed(x) and not is_split(x)], job)
                for tensor, placement in wanted[batch]:
                    if id(tensor) in to_move and not is_placed(tensor, placement):
                        mover.move(tensor, moved(tensor, placement, job))
                    elif isinstance(tensor, ShardedTensor):
                        tensor.is_unplanned = False
                    mark_agreed(tensor)


def _make_whole(view: ShardedView) -> None:
    """Turn a view into a plain tensor, by gathering the tensor that it views. A program cannot take such a view."""
    root = view.root
    if type(root) is not ShardedTensor:
        raise CaptureError(
            f"a compiled function has {view!r} as state, but tensors that lie inside it have been split. Give it, or "
            "them, memory of their own with clone(), or pin them to 'R'."
        )
    with moving([root]) as mover:
        mover.move(root, whole(root))


def _refuse_numpy_aliases(tensors: list[Tensor]) -> None:
    """Raise if there are any of these tensors, whose memory a NumPy array shares."""
    if tensors:
        raise CaptureError(
            f"a NumPy array shares the memory of a {tensors[0].dtype} tensor of shape {list(tensors[0].shape)}, which "
            f"the call at {user_line()} would split over the ranks. The array would keep the old values. Take a copy "
            "with .numpy().copy(), or delete the array before the call. No state was changed."
        )


def moved(tensor: Tensor, placement: Placement | None, job: Job) -> Tensor:
    """Return the tensor's values in another placement. A plain tensor that is to stay whole is returned itself."""
    contents = whole(tensor) if is_split(tensor) else tensor
    if placement is None:
        return contents
    shard = take_shard(contents, placement, job.rank)
    return ShardedTensor(shard, tuple(tensor.shape), placement, job.rank, dense_strides(tensor))


def broadcast_from_rank_0(tensors: list[Tensor], job: Job) -> None:
    """Overwrite plain tensors with rank 0's values of them. Every rank must call this."""
    if job.size == 1:
        return
    for batch in _batches(tensors):
        spec = ops.collective_spec("broadcast", (job.everyone,), source=user_line(), name="the sharding of state")
        for tensor, first in zip(tensors[batch], ops.finish(ops.begin(tensors[batch], spec)), strict=True):
            if job.rank and not torch.equal(tensor, first):
                _unexpanded(tensor.data).copy_(_unexpanded(first, like=tensor))


def refuse_unequal(arguments: dict[str, Tensor], job: Job) -> None:
    """Raise `RankError` unless each of these arguments has the same values on every rank.

    This runs before arguments, such as a key-value cache, become state. To take rank 0's values, as is done for
    parameters, would hide that each rank had brought its own data.
    """
    spec = ops.collective_spec("broadcast", (job.everyone,), source=user_line(), name="the sharding of an argument")
    for name, tensor in arguments.items():
        if job.size > 1 and not is_split(tensor) and not is_agreed(tensor):
            own = tensor.detach().reshape(-1).view(torch.uint8)
            is_equal = job.collect(partial(torch.equal, own, ops.finish(ops.begin([own], spec))[0]))
            if not all(is_equal):
                raise RankError(
                    f"{name} holds different data on rank {is_equal.index(False)} than on rank 0, in {user_line()}. "
                    "Every rank must pass the same values; make a new cache with torch.zeros. No state was changed."
                )
            mark_agreed(tensor)


def _unexpanded(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Return a view with only the first element of each dimension along which `like`, or the tensor, is expanded.

    An expanded buffer cannot be written to, but its one copy of the data can.
    """
    strides = tensor.stride() if like is None else like.stride()
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]


def _batches(tensors: list[Tensor]) -> Iterator[slice]:
    """Divide the list into runs of tensors on one device, each of about `_BROADCAST_BYTES`."""
    start, size = 0, 0
    for index, tensor in enumerate(tensors):
        if size > _BROADCAST_BYTES or tensors[start].device != tensor.device:
            yield slice(start, index)
            start, size = index, 0
        size += tensor.numel() * tensor.element_size()
    if tensors:
        yield slice(start, None)

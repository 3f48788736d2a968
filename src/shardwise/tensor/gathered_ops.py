"""The general way to run an eager operator on sharded tensors: gather the operands, and run it on whole copies.

What the operator wrote is then copied back to the shards. In a section, if all operands were sharded, a result with an
operand's shape is sharded like that operand.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import backward_pass
from shardwise._torch.distributed import wait_for_work
from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.source import user_line
from shardwise.tensor import alone, loans
from shardwise.tensor.ledger import ledger, section
from shardwise.tensor.sharded import Root, Sharded, ShardedTensor, ShardedView
from shardwise.trees import leaves, map_leaves

# The user is warned once eager operators have gathered this many bytes, or this many tensors.
COSTLY_BYTES = 2**26
COSTLY_COUNT = 1000

_STATISTICS = ("running_mean", "running_var")  # Batch norm writes to these, though its schema does not say so.


class GatherCost:
    """Counts what this process has gathered for eager operators, and warns once if that becomes costly."""

    bytes = count = 0
    has_warned = False

    @classmethod
    def add(cls, tensor: Tensor) -> None:
        cls.bytes += tensor.nbytes
        cls.count += 1
        if not cls.has_warned and not ledger.has_replicas and (cls.bytes >= COSTLY_BYTES or cls.count >= COSTLY_COUNT):
            cls.has_warned = True
            place = user_line() or "?:0"
            filename, _, line = place.rpartition(":")
            message = (
                f"eager code has gathered sharded tensors {cls.count:,} times, {cls.bytes / 2**20:,.0f} MiB in all, "
                f"most recently at {place}. That is right but slow. Move it into a function that sw.compile has "
                "compiled, or gather once, with `with sw.gathered(model):`."
            )
            warnings.warn_explicit(message, UserWarning, filename, int(line))


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that this call of the operator writes to."""
    schema = schema_of(op)
    if not schema.is_mutating and not schema.name.endswith("batch_norm"):
        return []
    given = dict(zip((parameter.name for parameter in schema.parameters), args, strict=False)) | kwargs
    names = [p.name for p in schema.parameters if p.is_written or (p.name in _STATISTICS and given.get("training"))]
    return [leaf for leaf in leaves([given.get(name) for name in names]) if leaf is not None]


def run_gathered(op: OpOverload, args: object, kwargs: dict[str, Any]) -> Any:
    """Run an operator on whole copies of its sharded operands.

    If it writes to a sharded tensor or draws random numbers, the ranks could get different values. So it runs in a
    section, which every rank must enter, and rank 0's values count. There are two exceptions: under DDP each rank's
    values are its own, and a write to a tensor that only this rank may have involves no other rank.
    """
    written = [tensor.root for tensor in written_by(op, args, kwargs) if isinstance(tensor, Sharded)]
    is_shared = any(type(root) is not ShardedTensor or not alone.may_be_private(root) for root in written)
    if ledger.has_replicas or not (is_shared or torch.Tag.nondeterministic_seeded in op.tags):
        return _run_gathered(op, args, kwargs)
    with section(f"eager {op}, which every rank must run"):
        return _run_gathered(op, args, kwargs)


def run_collective(op: OpOverload, args: object, kwargs: dict[str, Any]) -> Any:
    """Run one of torch's collectives, such as a broadcast of weights, on whole copies, and wait for it at once."""
    with loans.lending():
        result = op(*map_leaves(args, Sharded, loans.borrow), **kwargs)
        wait_for_work(result)
    return result


def _run_gathered(op: OpOverload, args: object, kwargs: dict[str, Any]) -> Any:
    purpose = f"the gathering for eager {op}"
    roots: dict[int, tuple[Root, Tensor]] = {}  # By memory, so that aliases stay aliases.
    originals: dict[int, Tensor] = {}  # The sharded operands, by the ids of their whole copies.
    written = [x.root.memory_id() for x in written_by(op, args, kwargs) if isinstance(x, Sharded)]

    def gathered(tensor: Sharded) -> Tensor:
        root = tensor.root
        if root.memory_id() not in roots:
            # A step that fell back to Python has warned already, and a backward pass was counted in its forward.
            if not loans.is_lending() and backward_pass() is None:
                GatherCost.add(root)
            is_only_read = type(tensor) is ShardedView and not written
            whole = _whole_of_viewed(root, purpose) if is_only_read else root.whole(purpose)
            roots[root.memory_id()] = root, whole
        copy = tensor.seen_in(roots[root.memory_id()][1].detach())
        originals[id(copy)] = tensor
        return copy

    whole_args, whole_kwargs = map_leaves((args, kwargs), Sharded, gathered)
    result = op(*whole_args, **whole_kwargs)
    has_plain = any(isinstance(x, Tensor) and not isinstance(x, Sharded) for x in leaves((args, kwargs)))
    may_differ = has_plain or torch.Tag.nondeterministic_seeded in op.tags

    def agreed(root: Root, whole: Tensor) -> Tensor:
        if may_differ and ledger.in_section:
            return whole.copy_(root.from_rank_0(whole, purpose))
        return whole

    for key in dict.fromkeys(written):
        root, whole = roots[key]
        root.assign(agreed(root, whole))

    def returned(tensor: Tensor) -> Tensor:
        if id(tensor) in originals or has_plain or tensor.layout != torch.strided or tensor.is_quantized:
            return originals.get(id(tensor), tensor)
        like = next((x for x in originals.values() if type(x) is ShardedTensor and x.shape == tensor.shape), None)
        if like is None or not ledger.in_section:
            return tensor
        return like.cut(agreed(like, tensor))

    return map_leaves(result, Tensor, returned)


def _whole_of_viewed(root: Root, purpose: str) -> Tensor:
    """Gather the root of a view that is only read.

    Under DDP the latest one is kept until the next section, since a loop over slices of a weight would otherwise gather
    the weight for each slice.
    """
    is_served = ledger.has_replicas and not ledger.in_section and type(root) is ShardedTensor
    if not is_served or not (recipe := alone.recipe_of(root)).is_readable:
        return root.whole(purpose)
    if (key := (recipe.digest, root.stride())) not in ledger.viewed:
        ledger.viewed.clear()
        ledger.viewed[key] = root.whole(purpose)
    return ledger.viewed[key]

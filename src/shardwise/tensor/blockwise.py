"""Runs the update operators of bitsandbytes' optimizers on shards, in eager code.

Their 8-bit state has one scale for each block of consecutive elements. So each rank can update its own shard only if
that consists of whole blocks. Otherwise the operands are gathered, as for any other operator.
"""

import math
from typing import Any

from torch import Tensor

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.ir.layout.layout import Layout, Split
from shardwise.quantised.bitsandbytes import STATE_BLOCK, UPDATE_8_BIT, UPDATE_32_BIT
from shardwise.tensor.ledger import ledger
from shardwise.tensor.place import is_placed, place
from shardwise.tensor.sharded import ShardedTensor, placement_of
from shardwise.tensor.shards import Placement, is_padded
from shardwise.trees import map_leaves


def update_on_shards(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Run the operator if it is one of these updates and can run on the shards. Return whether it has run."""
    if schema_of(op).namespace != "bitsandbytes" or str(op) not in (UPDATE_8_BIT, UPDATE_32_BIT):
        return False
    given = dict(zip((parameter.name for parameter in schema_of(op).parameters), args, strict=False)) | kwargs
    weight = given["p"]
    if type(weight) is not ShardedTensor or not ledger.in_section or given.get("max_unorm"):
        return False
    operands = [given[name] for name in ("p", "g", "state1", "state2") if given[name] is not None]
    if not all(x.shape == weight.shape and placement_of(x) == weight.placement and x.is_contiguous() for x in operands):
        return False
    if str(op) == UPDATE_8_BIT:
        if (scales_placement := _placement_of_scales(weight)) is None:
            return False
        scales = [given[name] for name in ("absmax1", "absmax2") if given[name] is not None]
        if not all(is_placed(x, scales_placement) for x in scales):
            place([(x, scales_placement) for x in scales], weight.job())
    local_args, local_kwargs = map_leaves((args, kwargs), ShardedTensor, lambda tensor: tensor.local)
    op(*local_args, **local_kwargs)
    return True


def _placement_of_scales(weight: Tensor) -> Placement | None:
    """Return the placement that gives each rank the scales of its shard, or None if the split cuts through a block."""
    placement, shape = placement_of(weight), tuple(weight.shape)
    if placement is None or len(placement.layout.splits) > 1 or is_padded(placement, shape):
        return None
    (split,) = placement.layout.splits
    blocks, rest = divmod(split.inner * math.prod(shape[split.dim + 1 :]), STATE_BLOCK)
    if rest:
        return None
    outer = math.prod(shape[: split.dim]) * split.outer
    return Placement(placement.mesh, Layout((Split(0, outer, blocks, split.axes),)))

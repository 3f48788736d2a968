"""Turns sharded tensors into plain ones on one rank alone, when the other ranks do not have the same values.

The ledger calls such a tensor *private*. It arises when only some ranks run an eager operator (see `ledger.py`).
"""

import gc
from collections import defaultdict
from typing import Any

import torch

from shardwise._torch.subclass import has_history, is_held_by_torch
from shardwise.tensor import alone
from shardwise.tensor.aliases import moving
from shardwise.tensor.ledger import ShardEntry, ledger
from shardwise.tensor.recipes import ConstantRecipe
from shardwise.tensor.sharded import ShardedTensor, aliased, gradients_kept


def make_plain(entries: list[ShardEntry]) -> None:
    """Read the whole value of each entry alone, and make every sharded tensor that holds its shard a plain tensor."""
    # An entry knows only the tensors that operators have made or written to. A published shard may have other
    # holders, which takes a search of all objects. That is seldom needed.
    candidates: list[Any]
    if any(entry.key is not None for entry in entries):
        candidates = gc.get_objects()
    else:
        candidates = [holder() for entry in entries for holder in entry.holders]
        candidates += aliased()
    holders: dict[int, dict[int, ShardedTensor]] = defaultdict(dict)
    for tensor in candidates:
        if type(tensor) is ShardedTensor and "local" in vars(tensor):
            holders[id(tensor.local)][id(tensor)] = tensor
    del candidates
    groups = [(entry, list(holders[id(entry.local())].values())) for entry in entries]
    groups = [(entry, tensors) for entry, tensors in groups if tensors]
    # A parameter leads, so that its gradient and its hooks stay with it.
    leaders = [max(tensors, key=lambda tensor: isinstance(tensor, torch.nn.Parameter)) for _, tensors in groups]
    owners = _owners_of_gradients([tensor for _, tensors in groups for tensor in tensors])
    with torch.inference_mode(False), torch.no_grad(), gradients_kept(owners), moving(leaders) as mover:
        for (entry, _), leader in zip(groups, leaders, strict=True):
            whole = alone.read_whole(leader)
            entry.recipe = ConstantRecipe(whole)  # For an autograd graph that has saved the sharded tensor.
            mover.move(leader, whole)


def _owners_of_gradients(tensors: list[ShardedTensor]) -> list[torch.Tensor]:
    """Find the tensors whose `.grad` is one of these. Unless it is set again, it goes on showing the old contents."""
    held = {id(tensor) for tensor in tensors if is_held_by_torch(tensor)}
    everything = gc.get_objects() if held else []
    leaves = (x for x in everything if issubclass(type(x), torch.Tensor) and not has_history(x))
    return [leaf for leaf in leaves if id(leaf.grad) in held]


ledger.make_plain = make_plain

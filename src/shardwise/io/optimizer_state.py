"""Loading an optimizer's ordinary, unsharded `state_dict` with no rank holding all of it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.quantised.parts import is_composite, map_parts
from shardwise.tensor.ledger import section
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import take_shard
from shardwise.trees import map_leaves


def shard_saved_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the state dict in which each tensor is sharded like its parameter. Every rank calls this.

    It has the signature of a pre-hook of `load_state_dict`. If the tensors are views of a mapped file, a rank reads
    only its own shards.
    """
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    by_number = dict(zip(numbers, parameters, strict=False))  # `load_state_dict` reports it if the counts differ.
    state = {}
    with section("the loading of an optimizer"):
        for number, values in saved["state"].items():
            state[number] = map_leaves(values, Tensor, partial(_shard_like, parameter=by_number.get(number)))
    return saved | {"state": state}


def _shard_like(value: Tensor, parameter: Tensor | None) -> Tensor:
    """Shard `value` like the parameter, or copy it if the parameter is not sharded or has another shape."""
    if is_composite(value):
        return map_parts(value, partial(_shard_like, parameter=parameter))
    if type(parameter) is not ShardedTensor or type(value) is not Tensor or value.shape != parameter.shape:
        return value.clone()  # The mapped file may be replaced later.
    return parameter.with_local(take_shard(value, parameter.placement, parameter.rank).to(parameter.device))

"""Loading an optimizer's ordinary `state_dict` with no rank holding all of it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.quantised.parts import is_composite, map_parts
from shardwise.tensor.ledger import section
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import take_shard
from shardwise.trees import map_leaves


def has_sharded_parameters(optimizer: Any) -> bool:
    return any(type(x) is ShardedTensor for group in optimizer.param_groups for x in group["params"])


@contextmanager
def loading_only_shares(optimizers: Iterable[Any]) -> Iterator[None]:
    """Every rank enters this. These optimizers then take only their shares of a state, which may be a mapped file."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            plain = getattr(optimizer, "optimizer", optimizer)  # Within Accelerate's wrapper.
            stack.enter_context(plain.register_load_state_dict_pre_hook(_cut))
        yield


def _cut(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    parameters = dict(zip(numbers, (x for group in optimizer.param_groups for x in group["params"]), strict=False))

    def own(value: Tensor, parameter: object) -> Tensor:
        if is_composite(value):
            return map_parts(value, lambda part: own(part, parameter))
        if type(parameter) is not ShardedTensor or type(value) is not Tensor or value.shape != parameter.shape:
            return value.clone()  # The file may be replaced later.
        return parameter.with_local(take_shard(value, parameter.placement, parameter.rank).to(parameter.device))

    with section("the loading of an optimizer"):
        state = {
            number: map_leaves(values, Tensor, partial(own, parameter=parameters.get(number)))
            for number, values in saved["state"].items()
        }
    return saved | {"state": state}

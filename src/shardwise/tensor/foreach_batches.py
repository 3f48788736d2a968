"""Makes torch's optimizers update sharded CPU tensors a list at a time.

On a CPU they take one tensor at a time unless told otherwise. For sharded tensors that is slow, since every operator
passes through Python. `foreach=True` avoids that, but needs temporaries as large as all the parameters, for which a
plan leaves no room. So the step gets `foreach=True`, and parameter groups that are cut into small batches.
"""

import inspect
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from torch import Tensor, optim

from shardwise.tensor.sharded import ShardedTensor
from shardwise.trees import leaves

BATCH_BYTES = 2**21  # Of this rank's parameters. A larger parameter is a batch by itself.

# These update each element on its own, so the way that parameters are grouped cannot change the result.
_ELEMENT_WISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
_STEPS = {inspect.unwrap(kind.step) for kind in _ELEMENT_WISE}


def in_batches(optimizer: optim.Optimizer) -> optim.Optimizer:
    """Return the object on which to run `step`: the optimizer, or a twin that shares its state and has smaller groups.

    The optimizer itself is not changed, so its hooks, its scheduler and its `state_dict` see the user's own groups.
    """
    if inspect.unwrap(type(optimizer).step) not in _STEPS or not any(map(_wants_batches, optimizer.param_groups)):
        return optimizer
    groups: list[Any] = []
    for group in optimizer.param_groups:
        if _wants_batches(group):  # Not copies: a hook or a closure may still change a setting for this step.
            groups += [ChainMap({"params": batch, "foreach": True}, group) for batch in _batches(group["params"])]
        else:
            groups.append(group)
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups)
    return twin


def _wants_batches(group: dict[str, Any]) -> bool:
    """Whether a group has sharded CPU tensors, and the user has left the choice of kernels open."""
    if group.get("foreach") is not None or group.get("fused") is not None or group.get("differentiable"):
        return False
    # Nesterov's `foreach` step adds the momentum into `.grad`, which the CPU's default leaves alone.
    if group.get("nesterov"):
        return False
    settings = [value for name, value in group.items() if name not in ("params", "param_names")]
    if any(isinstance(setting, Tensor) for setting in leaves(settings)):  # Some `foreach` steps refuse a tensor `lr`.
        return False
    return any(type(parameter) is ShardedTensor and parameter.is_cpu for parameter in group["params"])


def _batches(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Divide the parameters into runs of which this rank holds at most `BATCH_BYTES`."""
    batch: list[Tensor] = []
    total = 0
    for parameter in parameters:
        held = parameter.local if type(parameter) is ShardedTensor else parameter
        size = held.numel() * held.element_size()
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(parameter)
        total += size
    yield batch

"""What our Trainer and Accelerator both need to load an optimizer's state."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from torch.optim import Optimizer

from shardwise import extend

# Checkpoints of earlier releases of shardwise have a subfolder of this name, in the format of `sw.save`.
SHARDED_STATE = "sharded_state"


def has_sharded_parameters(optimizer: Optimizer) -> bool:
    return any(extend.is_sharded(parameter) for group in optimizer.param_groups for parameter in group["params"])


def loading_only_shards(optimizers: Iterable[Optimizer]) -> AbstractContextManager[None]:
    """Like `extend.loading_optimizer_shards`, for optimizers that Accelerate may have wrapped."""
    return extend.loading_optimizer_shards([getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers])

"""Stops torch's DDP and `GradScaler` from treating one rank's part of a table as a replica of the whole."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardwise._torch.grad_scaler import after_overflow_check
from shardwise.comm.collectives import all_reduce
from shardwise.embedding.weights import TableWeight
from shardwise.errors import Error
from shardwise.tensor.regions import region_of


@cache
def guard_tables() -> None:
    """Install hooks, once, so that DDP refuses tables, and a `GradScaler` steps or skips them on all ranks alike."""
    register_module_module_registration_hook(_refuse_ddp)
    after_overflow_check(_share_overflow)


def _refuse_ddp(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """Raise if DDP is about to wrap a table.

    DDP registers its submodule before it broadcasts rank 0's parameters, so nothing has been overwritten yet.
    """
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or child is None or parent.process_group.size() == 1:
        return
    for name, module in child.named_modules():
        if isinstance(module, TableWeight) and f"{name}.weight" not in parent.parameters_to_ignore:
            raise Error(
                f"DistributedDataParallel cannot wrap {name}, a sharded embedding table: it would overwrite each "
                "rank's part with rank 0's. Wrap only the dense submodules. The tables exchange their own gradients."
            )


def _share_overflow(optimizer: torch.optim.Optimizer, flags: list[Tensor]) -> None:
    """Set a `GradScaler`'s overflow flags on all ranks if they are set on any.

    A scaler sees only this rank's rows. If it alone skipped a step, the ranks' scales would differ from then on.
    """
    if any(region_of(parameter) for group in optimizer.param_groups for parameter in group["params"]):
        overflowed = torch.tensor(any(flag.item() for flag in flags), device="cpu")
        if all_reduce(overflowed).wait():
            for flag in flags:
                flag.fill_(1)

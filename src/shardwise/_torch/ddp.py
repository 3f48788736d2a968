"""Private names of torch's DistributedDataParallel."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable
from torch.distributed.utils import _to_kwargs

from shardwise._torch.patching import patch_for_process

TorchDDP = torch.nn.parallel.distributed.DistributedDataParallel  # `shardwise run` replaces that name later.
ARGUMENTS = inspect.signature(TorchDDP.__init__)

_BROADCAST_BYTES = 250 * 2**20


def replace_torchs_class(ours: type) -> None:
    """From now on, torch's names for `DistributedDataParallel` give this class."""
    for module in (torch.nn.parallel, torch.nn.parallel.distributed):
        patch_for_process(module, "DistributedDataParallel", ours)


def names_to_ignore(module: nn.Module) -> set[str]:
    """Return the names of the parameters and buffers that the module asks DDP to leave alone."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def broadcast(tensors: list[Tensor], rank: int) -> None:
    """Broadcast tensors from `rank` in place, unseen by autograd.

    It makes the same collectives as DDP does, since a script may pair them with calls of its own.
    """
    everyone: Any = dist.group.WORLD
    dist._broadcast_coalesced(everyone, [tensor.data for tensor in tensors], _BROADCAST_BYTES, rank)


def moved_to(device: torch.device, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Move a call's arguments to a device, as DDP does when it has `device_ids`."""
    all_args, all_kwargs = _to_kwargs(args, kwargs, device, False)
    return (all_args[0], all_kwargs[0]) if all_args else (args, kwargs)


def is_joining(wrapper: Joinable) -> bool:
    """Whether the wrapper is inside a `Join` block, in which ranks may run out of inputs."""
    return bool(wrapper._join_config.enable)


class WithoutReducer:
    """The private methods of DDP that libraries call, for a wrapper that has no reducer and so no buckets."""

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        pass

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        self.register_comm_hook(None, comm_hook_type)  # type: ignore[attr-defined]

    def _register_buffer_comm_hook(self, state: object, hook: Any, *args: Any, **kwargs: Any) -> None:
        self.register_comm_hook(state, hook)  # type: ignore[attr-defined]

    def _register_fused_optim(self, optim: type, *args: Any, **kwargs: Any) -> None:
        self.register_comm_hook(None, optim)  # type: ignore[attr-defined]


class Reducer:
    """Stands for DDP's reducer, which Lightning prepares by hand when a training step calls backward itself."""

    def __init__(self, arm: Callable[[], object]) -> None:
        self._arm = arm

    def prepare_for_backward(self, outputs: object) -> None:
        self._arm()

    def _rebuild_buckets(self) -> bool:
        return False

"""Private names of torch.distributed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import Node
from torch.distributed.distributed_c10d import _get_default_store
from torch.utils._python_dispatch import _disable_current_modes


def default_store() -> dist.Store:
    """Return the key-value store of the default process group."""
    return _get_default_store()


def new_gloo_backend(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """Open gloo connections of our own on this address. No process group knows about them."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
    options._timeout = timeout
    options._threads = 1
    return gloo(store, rank, size, options)


def is_async_tensor(x: object) -> bool:
    """Whether `x` is the `AsyncCollectiveTensor` that torch's functional collectives return."""
    module = sys.modules.get("torch.distributed._functional_collectives")  # Slow to import, and else there is none.
    return module is not None and isinstance(x, module.AsyncCollectiveTensor)


def is_collective_node(node: Node) -> bool:
    """Whether an autograd node is that of one of torch's functional collectives."""
    return "torch.distributed._functional_collectives" in sys.modules and node.name() in _collective_nodes()


@cache
def _collective_nodes() -> set[str]:
    """Return the names of the backward nodes of torch's functional collectives.

    They are found by calling each on the meta device, since some are written in C++ and have no class to compare with.
    """
    newer, older = torch.ops._c10d_functional, torch.ops._c10d_functional_autograd
    with outside_tracing(), torch.inference_mode(False), torch.enable_grad():
        x = torch.empty(1, device="meta", requires_grad=True)
        results = [
            newer.wait_tensor(x),
            newer.all_reduce(x, "sum", ""),
            *newer.all_reduce_coalesced([x], "sum", ""),
            *newer.all_gather_into_tensor_coalesced([x], 1, ""),
            *newer.reduce_scatter_tensor_coalesced([x], "sum", 1, ""),
        ]
        for ops in (newer, older):
            results += [ops.all_gather_into_tensor(x, 1, ""), ops.reduce_scatter_tensor(x, "sum", 1, "")]
            results.append(ops.all_to_all_single(x, [1], [1], ""))
    return {result.grad_fn.name() for result in results if result.grad_fn is not None}


def wait_for_async_tensor(x: Any) -> torch.Tensor:
    """Wait for an `AsyncCollectiveTensor` and return its plain tensor. Return any other tensor as it is."""
    result: torch.Tensor = x.trigger_wait() if is_async_tensor(x) else x
    return result


def wraps_other_tensors(x: torch.Tensor) -> bool:
    """Whether `x` is a subclass, such as DTensor, whose own memory is not its value."""
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Make real tensors inside this block, whatever fake or tracing mode is on."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def running_ddp() -> torch.nn.Module | None:
    """Return the DistributedDataParallel whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def wait_for_work(result: object) -> None:
    """Wait for the handles or tensors that one of torch's collective operators has returned."""
    for part in result if isinstance(result, (tuple, list)) else [result]:
        if isinstance(part, torch.ScriptObject):
            dist.Work.unbox(part).wait()
        elif isinstance(part, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(part)


def hang_up_gloo() -> None:
    """Close the default group's connections, as the end of the process would. gloo does so when a wait times out."""
    everyone: Any = dist.group.WORLD
    nothing, peer = torch.empty(1, device="cpu"), (dist.get_rank() + 1) % dist.get_world_size()
    with suppress(RuntimeError):
        everyone.recv([nothing], peer, 2**30).wait(timedelta(milliseconds=1))

"""Private names of torch.distributed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store
from torch.utils._python_dispatch import _disable_current_modes


def default_store() -> dist.Store:
    """The store of the default process group."""
    return _get_default_store()


def new_gloo_backend(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """gloo connections of our own, on this address, that no process group knows about."""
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


def wait_for_async_tensor(x: Any) -> torch.Tensor:
    """The plain tensor inside an `AsyncCollectiveTensor`, once it is ready. Any other tensor is returned as it is."""
    result: torch.Tensor = x.trigger_wait() if is_async_tensor(x) else x
    return result


def wraps_other_tensors(x: torch.Tensor) -> bool:
    """Whether `x` is a subclass, such as DTensor, whose own memory is not its value."""
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Tensors made in this block are real, whatever fake or tracing mode is on."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield

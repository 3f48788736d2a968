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


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Tensors made in this block are real, whatever fake or tracing mode is on."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield

"""What `torch.cuda` and `torch.distributed` say and do for the imitated devices."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from hostcuda import native

visible = [0, 1, 2, 3]  # The machine's cards that this process sees. Tests may change it.

on_host = torch.ops.hostcuda.on_host


def _index(device=None):
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    return native.current_device() if index is None else index


def _exchange_device(index):
    before = native.current_device()
    native.set_device(index if index >= 0 else before)
    return before


def _properties(device=None):
    """An H100's, as far as Inductor asks."""
    return SimpleNamespace(
        name="imitated",
        uuid=f"card-{visible[_index(device)]}",
        major=9,
        minor=0,
        total_memory=2**33,
        multi_processor_count=132,
        regs_per_multiprocessor=2**16,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        L2_cache_size=2**25,
        shared_memory_per_block=48 * 2**10,
        shared_memory_per_block_optin=227 * 2**10,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        clock_rate=1_980_000,
        gcnArchName="",
    )


def _cloned(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _through_the_host(collective):
    def run(*args, **kwargs):
        return collective(*tree_map_only(torch.Tensor, on_host, args), **kwargs)

    return run


vars(torch.cuda).update(
    init=lambda: None,
    _lazy_init=lambda: None,
    is_available=lambda: True,
    is_bf16_supported=lambda *args, **kwargs: True,
    is_current_stream_capturing=lambda: False,
    device_count=lambda: len(visible),
    current_device=lambda: native.current_device(),
    set_device=lambda device: native.set_device(_index(device)),
    _exchange_device=_exchange_device,
    _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo wants each to be another function.
    synchronize=lambda device=None: None,
    get_device_properties=_properties,
    get_device_name=lambda device=None: "imitated",
    get_device_capability=lambda device=None: (9, 0),
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
)
torch.UntypedStorage.clone = _cloned
torch.accelerator.synchronize = lambda device=None: None
torch.accelerator.current_stream = torch.Stream
# So that recurrent layers try to flatten their weights, as they do with cuDNN.
torch.backends.cudnn.is_acceptable = lambda tensor: torch.compiler.is_compiling()
for _name in (
    "all_reduce",
    "all_gather_single",
    "all_gather",
    "reduce_scatter_single",
    "all_to_all_single",
    "broadcast",
    "reduce",
):
    setattr(dist, _name, _through_the_host(getattr(dist, _name)))

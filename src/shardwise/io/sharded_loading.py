"""Letting another library load a model, while each rank keeps only its shard of each weight that the library sets.

A script may load its model before it starts its process group, and we must leave that to the script. So nothing here
needs a job.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from shardwise._torch.distributed import default_store
from shardwise.comm.job import job_size
from shardwise.comm.launch import launch
from shardwise.comm.rendezvous import wait_until
from shardwise.quantised.bitsandbytes import wrap
from shardwise.quantised.parts import is_composite, prepare_layer
from shardwise.tensor.aliases import overlapping
from shardwise.tensor.quantised import keep_share, split_replacements
from shardwise.tensor.recipes import digest_of

T = TypeVar("T")

_WAIT_SECONDS = 60  # How long a rank waits for the others to load the same model, before it takes it to be its own.

_times_loaded = Counter[str]()  # By key. A rank's nth load of a model is paired with the other ranks' nth.


def shard_while_loading(
    load: Callable[[], T], is_loaded: Callable[[nn.Parameter], bool] | None, should_shard: Callable[[int], bool]
) -> T:
    """Call `load`, which returns a model or a tuple that starts with one, and shard the model's weights.

    With `is_loaded`, the library must build the model on the meta device and then assign one parameter at a time, as
    transformers does. Each parameter that `is_loaded` accepts is sharded as it is assigned. Without `is_loaded`, the
    weights are sharded when `load` returns, before they can go to a GPU.

    `should_shard` is called at most once, with the model's size in bytes. If it returns False, the model stays whole.
    """
    sharder = _Sharder(is_loaded, should_shard)
    with nn.modules.module.register_module_parameter_registration_hook(sharder.on_registration):
        loaded = load()
    model = model_in(loaded)
    if is_loaded is None:
        sharder.shard_model(model)
    if sharder.is_sharding and any(map(is_composite, model.parameters())):
        for layer in model.modules():
            prepare_layer(layer)
        split_replacements()
    return loaded


def model_in(loaded: Any) -> nn.Module:
    """The model in what a loading function returned, which may be a tuple that starts with it."""
    model: nn.Module = loaded[0] if isinstance(loaded, tuple) else loaded
    return model


class _Sharder:
    """Shards the parameters of one model. It decides whether to do so when the first one is ready."""

    def __init__(self, is_loaded: Callable[[nn.Parameter], bool] | None, should_shard: Callable[[int], bool]) -> None:
        self._is_loaded, self._should_shard = is_loaded, should_shard
        self._thread = threading.get_ident()
        self._meta_bytes: dict[tuple[nn.Module, str], int] = {}  # The size of each parameter that was built on meta.
        self.is_sharding: bool | None = None  # None until it is decided.

    def on_registration(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        """Torch calls this whenever any thread assigns a parameter to any module."""
        if threading.get_ident() != self._thread or parameter is None or self._is_loaded is None:
            return
        if parameter.is_meta:
            self._meta_bytes[module, name] = parameter.nbytes
        elif self._is_loaded(parameter) or is_composite(parameter):  # Any other, such as a new head, has no values yet.
            self._shard(parameter, module, sum(self._meta_bytes.values()))

    def shard_model(self, model: nn.Module) -> None:
        """Shard a model that is loaded already. Parameters that overlap in memory stay whole."""
        parameters = list(model.parameters())
        model_bytes = sum(parameter.nbytes for parameter in parameters)
        aliased = set(map(id, overlapping(parameters)))
        for layer in model.modules():
            for parameter in layer.parameters(recurse=False):
                if id(parameter) not in aliased and not parameter.is_meta:
                    self._shard(parameter, layer, model_bytes)

    def _shard(self, parameter: nn.Parameter, layer: nn.Module, model_bytes: int) -> None:
        if self.is_sharding is None:
            self.is_sharding = self._should_shard(model_bytes)
        if not self.is_sharding:
            return
        wrap(parameter, layer)
        if is_composite(parameter) or (type(parameter) is nn.Parameter and parameter.is_floating_point()):
            keep_share(parameter, _rank(), job_size())


def all_ranks_load(key: str) -> bool:
    """Wait for the other ranks, and return whether all of them call this with the same key in time.

    All ranks that call it get the same answer, since the first to stop waiting stores its answer for the rest.
    """
    store = _store()
    if store is None:
        return False
    _times_loaded[key] += 1
    answer = f"shardwise/loading/{digest_of(key, _times_loaded[key]).hex()}"
    store.set(f"{answer}/{_rank()}", "")
    arrivals = [f"{answer}/{rank}" for rank in range(job_size())]
    have_come = wait_until(lambda: store.check([answer]) or store.check(arrivals), _WAIT_SECONDS)
    return bytes(store.compare_set(answer, "", "together" if have_come else "alone")) == b"together"


def _rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    found = launch()
    if found is None or found.rank is None:
        return 0
    return found.rank


def _store() -> dist.Store | None:
    """The process group's store, or before there is a group, the store of torchrun's agent if it has one."""
    if dist.is_initialized():
        return default_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))

"""Letting a library's own `from_pretrained` run, while each rank keeps only its share of each weight that it sets."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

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

IS_INITIALISED = "_is_hf_initialized"  # Transformers' initialisers skip the modules and tensors that have this mark.

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # Otherwise transformers' threads read all weights ahead.
_SECONDS = 60  # That a rank waits for the others to load the same, before it takes the model to be its own.

_meetings = Counter[str]()


def load_in_shares(load: Callable[[], Any], is_wanted: Callable[[int], bool], cuts_early: bool = True) -> Any:
    """Gives what `load` does: a model, or a tuple that starts with one. `is_wanted` is asked once, with its bytes.

    With `cuts_early`, the library builds the model on the meta device and then sets one parameter at a time, as
    transformers does. Otherwise the weights are cut at the end, before they can go to a GPU.
    """
    thread, sizes, decision = threading.get_ident(), dict[object, int](), list[bool]()

    def cut(parameter: nn.Parameter, layer: nn.Module, nbytes: int) -> None:
        if not decision:
            decision.append(is_wanted(nbytes))
        if not decision[0]:
            return
        wrap(parameter, layer)
        if is_composite(parameter) or (type(parameter) is nn.Parameter and parameter.is_floating_point()):
            keep_share(parameter, _rank(), job_size())

    def on_registration(module: nn.Module, name: str, parameter: Any) -> None:
        if threading.get_ident() != thread or parameter is None:
            return
        if parameter.is_meta:
            sizes[module, name] = parameter.nbytes
        # Any other, such as a new head, has yet to be drawn.
        elif cuts_early and (getattr(parameter, IS_INITIALISED, False) or is_composite(parameter)):
            cut(parameter, module, sum(sizes.values()))

    with _reading_one_at_a_time(), nn.modules.module.register_module_parameter_registration_hook(on_registration):
        loaded = load()
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if not cuts_early:
        parameters = list(model.parameters())
        nbytes, shared = sum(each.nbytes for each in parameters), set(map(id, overlapping(parameters)))
        for layer in model.modules():
            for parameter in layer.parameters(recurse=False):
                if id(parameter) not in shared and not parameter.is_meta:
                    cut(parameter, layer, nbytes)
    if any(decision) and any(map(is_composite, model.parameters())):
        for layer in model.modules():
            prepare_layer(layer)
        split_replacements()
    return loaded


def all_ranks_load(what: str) -> bool:
    """Whether they all come here with the same text. It needs no job, and all that come get the same answer."""
    if (store := _store()) is None:
        return False
    _meetings[what] += 1
    key = f"shardwise/loading/{digest_of(what, _meetings[what]).hex()}"
    store.set(f"{key}/{_rank()}", "")
    everyone = [f"{key}/{rank}" for rank in range(job_size())]
    have_come = wait_until(lambda: store.check([key]) or store.check(everyone), _SECONDS)
    return bytes(store.compare_set(key, "", "together" if have_come else "alone")) == b"together"


def _rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    return (found.rank or 0) if (found := launch()) else 0


def _store() -> dist.Store | None:
    """A script may load its model before it starts its process group, which we must leave to it."""
    if dist.is_initialized():
        return default_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


@contextmanager
def _reading_one_at_a_time() -> Iterator[None]:
    before, os.environ[_ONE_AT_A_TIME] = os.environ.get(_ONE_AT_A_TIME), "1"
    try:
        yield
    finally:
        del os.environ[_ONE_AT_A_TIME]
        if before is not None:
            os.environ[_ONE_AT_A_TIME] = before

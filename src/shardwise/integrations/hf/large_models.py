"""`from_pretrained` and `save_pretrained` in the libraries' own classes, for models that no rank can hold.

For any other model, both do just what the library does.
"""

import inspect
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch.distributed as dist

from shardwise.comm.job import current_job, job_size
from shardwise.integrations.hf.in_shares import all_ranks_load, load_in_shares
from shardwise.integrations.hf.saving import can_stream, has_added_adapter, save_configs, write_pretrained
from shardwise.quantised.parts import payload_of, weights_of
from shardwise.runtime.budget import own_budget
from shardwise.runtime.ddp.weights import is_too_large_to_hold
from shardwise.runtime.ddp.wrapper import launched, shard_without_training
from shardwise.tensor.gather import is_split
from shardwise.units import parse_bytes

_SHARE_OF_THE_BUDGET = 0.25  # A model that takes more could not train under DDP with Adam.
_SELECTS_WEIGHTS = ("revision", "subfolder", "variant", "gguf_file", "dtype", "torch_dtype")
_STREAMED = ("self", "save_directory", "is_main_process", "state_dict", "max_shard_size", "kwargs")


class _Current(threading.local):
    options: Mapping[str, Any] | None = None  # Of the adapter that wants every model loaded in shares.
    is_loading = False


_current = _Current()


@contextmanager
def loading_in_shares(options: Mapping[str, Any]) -> Iterator[None]:
    """In this block, a model that all ranks load is sharded, whatever its size."""
    before, _current.options = _current.options, options
    try:
        yield
    finally:
        _current.options = before


@cache
def take_over_loading(base: Any, cuts_early: bool, when_large: bool) -> None:
    """`base` is a library's base class of models. Only with `when_large` does it act outside `loading_in_shares`."""
    original = base.from_pretrained.__func__

    @wraps(original)
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        load, options = partial(original, cls, *args, **kwargs), _current.options
        name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        if name is None or job_size() == 1 or _current.is_loading or (options is None and not when_large):
            return load()
        what = repr((cls.__name__, os.fspath(name), [kwargs.get(key) for key in _SELECTS_WEIGHTS]))

        def is_wanted(nbytes: int) -> bool:
            return (options is not None or nbytes > _SHARE_OF_THE_BUDGET * _budget()) and all_ranks_load(what)

        _current.is_loading = True
        try:
            loaded = load_in_shares(load, is_wanted, cuts_early)
        finally:
            _current.is_loading = False
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if dist.is_initialized() and any(map(is_split, weights_of(model))):
            # It may yet move to a GPU, so the budget of the device that it is on now would mislead.
            memory = (options or {}).get("memory") or min(current_job().collect(_budget))
            shard_without_training(model, {**(options or {}), "memory": memory})
        return loaded

    base.from_pretrained = classmethod(from_pretrained)


@cache
def take_over_saving(base: Any) -> None:
    """`base` is transformers' base class of models."""
    original = base.save_pretrained
    signature = inspect.signature(original)

    @wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(self, *args, **kwargs)
        chosen = [name for name, value in bound.arguments.items() if value != signature.parameters[name].default]
        bound.apply_defaults()
        given = bound.arguments
        state = given["state_dict"]
        is_ordinary = can_stream(self) and not has_added_adapter(self)
        is_large = is_too_large_to_hold(self.parameters()) and (
            state is None or any(is_split(payload_of(x)) for x in state.values())
        )
        if not (is_ordinary and is_large and set(chosen) <= set(_STREAMED)):
            return original(self, *args, **kwargs)
        if _is_the_writer(self, partial(original, self, is_main_process=given["is_main_process"])):
            write_pretrained(self, Path(given["save_directory"]), given["max_shard_size"], state)
        return None

    base.save_pretrained = save_pretrained


def _is_the_writer(model: Any, save: Callable[..., None]) -> bool:
    """Which ranks write is the library's own choice."""
    with tempfile.TemporaryDirectory() as folder:
        save_configs(model, folder, save)
        return bool(os.listdir(folder))


def _budget() -> int:
    return parse_bytes(launched.options.get("memory")) or own_budget(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

"""Patches to the libraries' own `from_pretrained` and `save_pretrained`, for models that no rank can hold.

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

from torch import nn

from shardwise import extend
from shardwise.integrations.hf.saving import can_stream, has_added_adapter, save_configs, write_pretrained

IS_INITIALISED = "_is_hf_initialized"  # Transformers' initialisers skip the modules and tensors that have this mark.

_NO_READING_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"  # A variable of the environment.
# The options of `from_pretrained` that decide which weights are loaded.
_SELECTS_WEIGHTS = ("revision", "subfolder", "variant", "gguf_file", "dtype", "torch_dtype")
# The arguments of `save_pretrained` that a streamed save can honour.
_STREAMED = ("self", "save_directory", "is_main_process", "state_dict", "max_shard_size", "kwargs")


class _ThreadState(threading.local):
    options: Mapping[str, Any] | None = None  # Those of the enclosing `sharding_every_model`, if there is one.
    is_loading = False  # Whether a patched `from_pretrained` is running. It may call another, for a part of the model.


_thread = _ThreadState()


@contextmanager
def sharding_every_model(options: Mapping[str, Any]) -> Iterator[None]:
    """In this block, a model that all ranks load is sharded whatever its size. `options` are `sw.compile`'s."""
    before, _thread.options = _thread.options, options
    try:
        yield
    finally:
        _thread.options = before


def is_loaded(parameter: nn.Parameter) -> bool:
    """Whether transformers has read this parameter's values from a file."""
    return bool(getattr(parameter, IS_INITIALISED, False))


@contextmanager
def reading_one_at_a_time() -> Iterator[None]:
    """In this block, transformers reads each weight when it needs it. Otherwise its threads read all of them ahead."""
    before = os.environ.get(_NO_READING_AHEAD)
    os.environ[_NO_READING_AHEAD] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_READING_AHEAD]
        if before is not None:
            os.environ[_NO_READING_AHEAD] = before


@cache
def patch_from_pretrained(base: Any, is_transformers: bool, shards_large_models: bool) -> None:
    """Make `from_pretrained` shard the models that it loads, in a library's base class of models.

    It does so inside `sharding_every_model`, and with `shards_large_models` for large models anywhere. Transformers'
    weights are sharded one by one as they are read. Another library's are sharded once the model is loaded.
    """
    original = base.from_pretrained.__func__

    @wraps(original)
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        load = partial(original, cls, *args, **kwargs)
        name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        options = _thread.options
        may_shard = shards_large_models or options is not None
        if name is None or extend.world_size() == 1 or _thread.is_loading or not may_shard:
            return load()
        key = repr((cls.__name__, os.fspath(name), [kwargs.get(option) for option in _SELECTS_WEIGHTS]))
        _thread.is_loading = True
        try:
            with reading_one_at_a_time():
                return extend.load_maybe_sharded(
                    load,
                    is_loaded if is_transformers else None,
                    key=key,
                    only_if_large=options is None,
                    **(options or {}),
                )
        finally:
            _thread.is_loading = False

    base.from_pretrained = classmethod(from_pretrained)


@cache
def patch_save_pretrained(base: Any) -> None:
    """Make `save_pretrained` write a large model one tensor at a time. `base` is transformers' base class of models."""
    original = base.save_pretrained
    signature = inspect.signature(original)

    @wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(self, *args, **kwargs)
        chosen = [name for name, value in bound.arguments.items() if value != signature.parameters[name].default]
        bound.apply_defaults()
        given = bound.arguments
        state = given["state_dict"]
        is_streamable = can_stream(self) and not has_added_adapter(self) and set(chosen) <= set(_STREAMED)
        has_shards = state is None or any(map(extend.is_sharded, state.values()))
        if not (is_streamable and has_shards and extend.is_too_large_to_gather(self)):
            return original(self, *args, **kwargs)
        if _is_the_writer(self, partial(original, self, is_main_process=given["is_main_process"])):
            write_pretrained(self, Path(given["save_directory"]), given["max_shard_size"], state)
        return None

    base.save_pretrained = save_pretrained


def _is_the_writer(model: Any, save: Callable[..., None]) -> bool:
    """Whether the library would write from this rank. We find out by letting it save only the configs."""
    with tempfile.TemporaryDirectory() as folder:
        save_configs(model, folder, save)
        return bool(os.listdir(folder))

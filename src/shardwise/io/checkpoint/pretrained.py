"""Hugging Face folders: finding their safetensors files, and matching their tensors with a module's."""

import json
import re
import warnings
from collections.abc import Collection, Container
from pathlib import Path
from typing import Any

import torch

from shardwise.comm.job import Job
from shardwise.errors import FormatError
from shardwise.init.adapters import Adapter, adapters_of
from shardwise.io.checkpoint.conversions import Weights, convert_weights, is_transformers_model
from shardwise.io.checkpoint.matching import Matcher, format_keys
from shardwise.io.checkpoint.objects import module_state
from shardwise.io.safetensors import MAX_HEADER_BYTES, file_of, has_state_dict_keys, open_safetensors
from shardwise.io.stored import StoredTensor
from shardwise.tensor.boxes import is_whole
from shardwise.tensor.place import mark_agreed
from shardwise.tensor.sharded import replace_contents

_INDEX = ".safetensors.index.json"
# What PEFT inserts into the keys of the modules that it wraps.
_PEFT_WRAPPER = re.compile(r"(?<![^.])(base_layer|original_module)\.")
# Buffers that older releases of transformers saved, and that models no longer load.
_STALE_BUFFERS = (r"rotary_emb\.inv_freq$", r"position_ids$", r"attn\.(masked_)?bias$")
_PACKAGE_PROGRAM = r"^shardwise/"  # The entries of an exported package that are no weights.


def open_weights(location: Path) -> Weights:
    """Return the stored tensors of a folder, of an index or of one safetensors file, by key."""
    file = _main_file(location) if location.is_dir() else location
    if not file.name.endswith(".json"):
        return open_safetensors(file)
    try:
        with open(file, "rb") as index:
            weight_map = json.loads(index.read(MAX_HEADER_BYTES))["weight_map"]
        shards = {name: open_safetensors(file.parent / name) for name in dict.fromkeys(weight_map.values())}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise FormatError(f"{file} is not a readable safetensors index ({type(error).__name__}: {error}).") from error
    if absent := [key for key, name in weight_map.items() if key not in shards[name]]:
        raise FormatError(
            f"{file} says that {absent[0]} is in {weight_map[absent[0]]}, but it is not. Download both again."
        )
    return {key: shards[name][key] for key, name in weight_map.items()}


def _main_file(folder: Path) -> Path:
    """Return the folder's index, or its only safetensors file. Otherwise raise an error that says what it has."""
    try:
        names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("._"))  # Those are macOS's.
    except OSError as error:
        raise FormatError(f"cannot read {folder}: {error.strerror}.") from error
    for usual in ("model.safetensors", f"model{_INDEX}"):
        if usual in names:
            return folder / usual
    found = [name for name in names if name.endswith(_INDEX)]
    if not found:
        found = [name for name in names if name.endswith(".safetensors")]
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise FormatError(
            f"{folder} has {format_keys(found)}, and no model{_INDEX} to choose. Pass the path of one file."
        )
    if any(name.endswith(".distcp") for name in names):
        cause = "its .metadata file is missing. The save did not finish, or a copy left out this hidden file"
    elif any(name.endswith((".bin", ".pt", ".pth")) for name in names):
        cause = "its weights are pickled, not safetensors. Open them with from_pretrained and call save_pretrained"
    else:
        cause = "it has no .metadata file and no safetensors file"
    raise FormatError(f"there is no checkpoint at {folder}: {cause}.")


def meta_weights(location: Path, model: torch.nn.Module | None) -> dict[str, torch.Tensor]:
    """Return the stored tensors without their values, under the keys that transformers would expect for `model`."""
    stored = open_weights(location)
    # The order matters: if the config names no dtype, transformers takes that of the first float in the first file.
    keys = sorted(stored, key=lambda key: (file_of(stored[key]), key))
    tensors = {key: torch.empty(stored[key].shape, dtype=stored[key].dtype, device="meta") for key in keys}
    if model is not None and is_transformers_model(model) and has_state_dict_keys(stored):
        from transformers.core_model_loading import revert_weight_conversion

        own = {key: tensors.pop(key) for key in model.state_dict() if key in tensors}
        tensors |= revert_weight_conversion(model, own)  # type: ignore[arg-type]
    return tensors


def fill_model(
    model: torch.nn.Module, location: Path, skip: Collection[str], key_mapping: dict[str, str] | None, job: Job
) -> set[str]:
    """Read this rank's shard of each tensor that both the model and the files have. Return the keys that they lack."""
    live, stored = module_state(model), open_weights(location)
    if is_transformers_model(model):
        stored = convert_weights(model, live, stored, key_mapping)
    found = {key: stored[key] for key in live if key in stored and key not in skip}

    matcher = Matcher(str(location), job)
    state = matcher.match("model", model, live | found, {})
    for fill in matcher.fills.values():
        fill.sources[0].read_into(fill.target)
        tensor = fill.target
        if fill.replaces is not None:
            replace_contents(fill.replaces, fill.target)
            tensor = fill.replaces
        if is_whole(tensor):
            mark_agreed(tensor)
    if extra_state := {key: state[key] for key in found if key.endswith("_extra_state")}:
        model.load_state_dict(extra_state, strict=False)
    return live.keys() - stored.keys()


def state_for(module: torch.nn.Module, stored: Weights, location: Path) -> dict[str, Any]:
    """Return the module's state dict, with a stored tensor in place of each tensor that the files fill.

    If the module has PEFT's adapters and the files have none, only the base model is filled.
    """
    state, adapters = module_state(module), list(adapters_of(module))
    adapter_ids = {id(tensor) for adapter in adapters for tensor in adapter.tensors}
    if not adapters or any(key in stored for key, value in state.items() if id(value) in adapter_ids):
        return _with_stored(module, state, stored, location)
    if any(adapter.initialise is None or _is_stale_after_a_load(adapter) for adapter in adapters):
        raise FormatError(
            f"{location} holds only the base model's weights, and the first values of this kind of adapter depend on "
            "them, or can only be made by PEFT. Load the base model with sw.load first, and then call get_peft_model."
        )
    base: Any = module.get_base_model() if hasattr(type(module), "get_base_model") else module  # type: ignore[operator]
    own = {key: value for key, value in module_state(base).items() if id(value) not in adapter_ids}
    live = {_PEFT_WRAPPER.sub("", key): value for key, value in own.items()}
    # A module that PEFT trains in full may be a new head, which the files lack.
    optional = {_PEFT_WRAPPER.sub("", key) for key in own if ".original_module." in f".{key}"}
    found = _with_stored(base, live, stored, location, optional)
    by_id = {id(live[key]): value for key, value in found.items() if isinstance(value, StoredTensor)}
    return {key: by_id.get(id(value), value) for key, value in state.items()}


def _is_stale_after_a_load(adapter: Adapter) -> bool:
    """Whether the adapter has first values that were computed from base weights that the load replaces."""
    return adapter.reads_base and not all(tensor.is_meta for tensor in adapter.tensors)


def _with_stored(
    module: torch.nn.Module, live: dict[str, Any], stored: Weights, location: Path, optional: Container[str] = ()
) -> dict[str, Any]:
    """Replace the tensors in `live` by stored ones, and check that the files suit the module.

    A key that the files lack is an error, unless it is `optional` or is never saved. A key that the module lacks gives
    a warning, or an error if it shows that the files have more layers.
    """
    named = convert_weights(module, live, stored) if is_transformers_model(module) else stored
    tied = {id(tensor): named[key] for key, tensor in live.items() if key in named}
    state = {key: named.get(key) or tied.get(id(value), value) for key, value in live.items()}
    prefix = getattr(module, "base_model_prefix", "")
    never_saved = getattr(module, "_keys_to_ignore_on_save", None) or ()
    unfilled = [key for key, value in state.items() if isinstance(value, torch.Tensor)]
    if lacking := [key for key in unfilled if key not in optional and key not in never_saved]:
        is_head = prefix in dict(module.named_children()) and not any(key.startswith(f"{prefix}.") for key in lacking)
        remedy = "Check the model's config."
        if is_head:
            remedy = f"To train a new head, load into model.{prefix}, or use sw.hf.from_pretrained."
        raise FormatError(f"{location} does not fit: it lacks {format_keys(lacking)}. {remedy}")

    ignored = [*_STALE_BUFFERS, _PACKAGE_PROGRAM, *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())]
    unused = [key for key in named if key not in live and not any(re.search(pattern, key) for pattern in ignored)]
    layers = {_layer_pattern(key, prefix) for key in live}
    if extra_layers := [key for key in unused if _layer_pattern(key, prefix) in layers]:
        raise FormatError(
            f"{location} does not fit: it has more layers, with {format_keys(extra_layers)}. Check the config."
        )
    if unused:
        warnings.warn(f"{location} has {format_keys(unused)}, which the model does not use.", stacklevel=1)
    return state


def _layer_pattern(key: str, prefix: str) -> str:
    """Return the key without the base model's prefix, and with "*" for each layer's number."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", key.removeprefix(f"{prefix}."))

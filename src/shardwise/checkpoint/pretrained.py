"""Hugging Face folders: finding their safetensors files, and naming their tensors as a model does."""

import json
import re
import warnings
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.matching import listed
from shardwise.checkpoint.objects import module_state
from shardwise.errors import FormatError
from shardwise.state.adapters import Adapter, adapters_of
from shardwise.state.safetensors import MAX_HEADER_BYTES, open_safetensors
from shardwise.state.stored import StoredTensor

Weights = dict[str, StoredTensor]

_INDEX = ".safetensors.index.json"
_PEFT_WRAPPER = re.compile(r"(?<![^.])(base_layer|original_module)\.")
_STALE_BUFFERS = (r"rotary_emb\.inv_freq$", r"position_ids$", r"attn\.(masked_)?bias$")  # Older releases saved them.


def open_weights(location: Path) -> Weights:
    """The tensors of a folder, of an index or of one file."""
    file = _main_file(location) if location.is_dir() else location
    if not file.name.endswith(".json"):
        return open_safetensors(file)
    try:
        with open(file, "rb") as index:
            homes = json.loads(index.read(MAX_HEADER_BYTES))["weight_map"]
        shards = {name: open_safetensors(file.parent / name) for name in dict.fromkeys(homes.values())}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise FormatError(f"{file} is not a readable safetensors index ({type(error).__name__}: {error}).") from error
    if absent := [key for key, name in homes.items() if key not in shards[name]]:
        raise FormatError(f"{file} says that {absent[0]} is in {homes[absent[0]]}, but it is not. Download both again.")
    return {key: shards[name][key] for key, name in homes.items()}


def _main_file(folder: Path) -> Path:
    try:
        names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("._"))  # Those are macOS's.
    except OSError as error:
        raise FormatError(f"cannot read {folder}: {error.strerror}.") from error
    usual = [name for name in ("model.safetensors", f"model{_INDEX}") if name in names]
    found = usual[:1] or [n for n in names if n.endswith(_INDEX)] or [n for n in names if n.endswith(".safetensors")]
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise FormatError(f"{folder} has {listed(found)}, and no model{_INDEX} to choose. Pass the path of one file.")
    if any(name.endswith(".distcp") for name in names):
        cause = "its .metadata file is missing. The save did not finish, or a copy left out this hidden file"
    elif any(name.endswith((".bin", ".pt", ".pth")) for name in names):
        cause = "its weights are pickled, not safetensors. Open them with from_pretrained and call save_pretrained"
    else:
        cause = "it has no .metadata file and no safetensors file"
    raise FormatError(f"there is no checkpoint at {folder}: {cause}.")


def state_for(module: torch.nn.Module, stored: Weights, location: Path) -> dict[str, Any]:
    """The module's state, with a stored tensor for each of its own. PEFT's adapters stay, if the files have none."""
    state, adapters = module_state(module), list(adapters_of(module))
    added = {id(tensor) for adapter in adapters for tensor in adapter.tensors}
    if not adapters or any(key in stored for key, value in state.items() if id(value) in added):
        return _with_stored(module, state, stored, location)
    if any(adapter.initialise is None or _is_stale_after_a_load(adapter) for adapter in adapters):
        raise FormatError(
            f"{location} holds only the base model's weights, and the first values of this kind of adapter depend on "
            "them, or can only be made by PEFT. Load the base model with sw.load first, and then call get_peft_model."
        )
    base: Any = module.get_base_model() if hasattr(type(module), "get_base_model") else module  # type: ignore[operator]
    own = {key: value for key, value in module_state(base).items() if id(value) not in added}
    live = {_PEFT_WRAPPER.sub("", key): value for key, value in own.items()}
    # A module that is trained whole may be a new head.
    optional = {_PEFT_WRAPPER.sub("", key) for key in own if ".original_module." in f".{key}"}
    found = _with_stored(base, live, stored, location, optional)
    by_id = {id(live[key]): value for key, value in found.items() if isinstance(value, StoredTensor)}
    return {key: by_id.get(id(value), value) for key, value in state.items()}


def _is_stale_after_a_load(adapter: Adapter) -> bool:
    return adapter.reads_base and not all(tensor.is_meta for tensor in adapter.tensors)


def _with_stored(
    module: torch.nn.Module, live: dict[str, Any], stored: Weights, location: Path, optional: Container[str] = ()
) -> dict[str, Any]:
    named = _renamed(module, live, stored, location)
    tied = {id(tensor): named[key] for key, tensor in live.items() if key in named}
    state = {key: named.get(key) or tied.get(id(value), value) for key, value in live.items()}
    prefix = getattr(module, "base_model_prefix", "")
    if lacking := [key for key, value in state.items() if isinstance(value, torch.Tensor) and key not in optional]:
        is_head = prefix in dict(module.named_children()) and not any(key.startswith(f"{prefix}.") for key in lacking)
        remedy = f"To train a new head, load into model.{prefix}." if is_head else "Check the model's config."
        raise FormatError(f"{location} does not fit: it lacks {listed(lacking)}. {remedy}")

    ignored = [*_STALE_BUFFERS, *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())]
    unused = [key for key in named if key not in live and not any(re.search(pattern, key) for pattern in ignored)]
    layers = {_any_layer(key, prefix) for key in live}
    if deeper := [key for key in unused if _any_layer(key, prefix) in layers]:
        raise FormatError(f"{location} does not fit: it has more layers, with {listed(deeper)}. Check the config.")
    if unused:
        warnings.warn(f"{location} has {listed(unused)}, which the model does not use.", stacklevel=1)
    return state


def _any_layer(key: str, prefix: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", key.removeprefix(f"{prefix}."))


def _renamed(module: Any, live: dict[str, Any], stored: Weights, location: Path) -> Weights:
    """Transformers renames some models' tensors as it loads them, and joins others, such as experts."""
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        return stored
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms: list[Any] = get_model_conversion_mapping(module)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    prefix = module.base_model_prefix
    named: Weights = {}
    parts: dict[str, dict[str, list[StoredTensor]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, live)
        if name not in live:
            name, pattern = loading.rename_source_key(key, [], [], prefix, live)
        if pattern is None:
            named[name] = stored[key]
        else:
            parts.setdefault(name, {}).setdefault(pattern, []).append(stored[key])
    for name, by_pattern in parts.items():
        converter = next(each for each in converters if set(by_pattern) <= set(each.source_patterns))
        groups = [by_pattern[pattern] for pattern in converter.source_patterns if pattern in by_pattern]
        for operation in converter.operations:
            if type(operation) is loading.MergeModulelist:
                groups = [[_joined([_with_dim(t, operation.dim) for t in group], operation.dim)] for group in groups]
            elif type(operation) is loading.Concatenate:
                groups = [[_joined([tensor for group in groups for tensor in group], operation.dim)]]
            else:
                raise FormatError(
                    f"{name} must be converted from what {location} has, by {type(operation).__name__}, which "
                    "shardwise cannot do. Open it once with from_pretrained, and write it with sw.save."
                )
        named[name] = groups[0][0]
    return named


def _with_dim(tensor: StoredTensor, dim: int) -> StoredTensor:
    """As `unsqueeze`."""
    dim %= len(tensor.shape) + 1

    def put(numbers: tuple[int, ...], new: int) -> tuple[int, ...]:
        return (*numbers[:dim], new, *numbers[dim:])

    pieces = [piece._replace(offset=put(piece.offset, 0), shape=put(piece.shape, 1)) for piece in tensor.pieces]
    return tensor._replace(shape=put(tensor.shape, 1), pieces=pieces)


def _joined(tensors: list[StoredTensor], dim: int) -> StoredTensor:
    """As `torch.cat`."""
    first, length = tensors[0], 0
    dim %= len(first.shape)

    def moved(numbers: tuple[int, ...], new: int) -> tuple[int, ...]:
        return (*numbers[:dim], new, *numbers[dim + 1 :])

    pieces = []
    for tensor in tensors:
        if (moved(tensor.shape, 0), tensor.dtype) != (moved(first.shape, 0), first.dtype):
            raise FormatError(f"{tensor.name} and {first.name} are parts of one tensor, but differ in shape or dtype.")
        pieces += [piece._replace(offset=moved(piece.offset, piece.offset[dim] + length)) for piece in tensor.pieces]
        length += tensor.shape[dim]
    return first._replace(shape=moved(first.shape, length), pieces=pieces)

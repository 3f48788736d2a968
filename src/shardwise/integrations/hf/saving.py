"""Writing a Hugging Face folder, with no rank holding the whole model.

One rank reads a tensor at a time, and writes every file into a hidden folder. They move into place once all are whole.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shardwise import extend
from shardwise.tensor.gather import gather

State = Mapping[str, Tensor]

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def save_pretrained(model: Any, folder: str | os.PathLike[str], *, max_shard_size: int | str = "50GB") -> None:
    """Write what `model.save_pretrained(folder)` would; for a PEFT model, that is its adapter.

    Every rank calls it, and rank 0 writes, a tensor at a time. If it fails, the folder keeps its old weights.
    """

    def write() -> None:
        write_pretrained(_unwrap(model), Path(folder), max_shard_size)

    extend.run_on_rank_0(write, "sw.hf.save_pretrained")


def write_pretrained(model: Any, folder: Path, max_shard_size: int | str, state: State | None = None) -> None:
    """Do what `save_pretrained` does, from this rank alone. `state` is by default the model's state dict."""
    with _staging(folder) as staged:
        if is_peft(model) or has_added_adapter(model):
            if (folder / "README.md").exists():  # PEFT updates the model card that it finds.
                shutil.copy(folder / "README.md", staged)
            model.save_pretrained(staged)
            return
        if not can_stream(model):
            model.save_pretrained(staged, max_shard_size=max_shard_size)
            return
        save_configs(model, staged)
        state = dict(model.state_dict() if state is None else state)
        if _has_base_named(model, "PreTrainedModel"):
            with _without_quantizer_conversions(model):
                _write_published_format(model, state, staged, max_shard_size)
        else:
            extend.save_state_dict(state, staged / WEIGHTS)


def can_stream(model: Any) -> bool:
    """Whether the model's weights can be written one tensor at a time.

    That is false only for a model that is quantised in a format that we do not support, and such a model is never
    sharded.
    """
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer is None or (quantizer.is_serializable() and any(map(extend.is_quantised, model.parameters())))


def save_configs(model: Any, folder: str | Path, save: Callable[..., None] | None = None) -> None:
    """Write all that `save_pretrained` writes besides the weights: the configs, and the code if it is custom."""
    if hasattr(model, "save_pretrained"):
        # A quantizer would put the weights back.
        with _without_quantizer_conversions(model), _with_attribute(model, "hf_quantizer", None):
            (save or model.save_pretrained)(folder, state_dict={})


def write_weights(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write the model's `state_dict()` to one file, with no config and no conversions, by this rank alone."""
    with _staging(Path(folder)) as staged:
        extend.save_state_dict(_unwrap(model).state_dict(), staged / WEIGHTS)


def _unwrap(model: Any) -> Any:
    """Return the model inside any wrappers that DDP or `sw.compile` have put around it."""
    while True:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif "__wrapped__" in vars(model):
            model = vars(model)["__wrapped__"]
        else:
            return model


def _has_base_named(model: object, name: str) -> bool:
    """Like `isinstance`, for a class whose library may not be installed."""
    return any(kind.__name__ == name for kind in type(model).__mro__)


def is_peft(model: object) -> bool:
    return _has_base_named(model, "PeftModel")


def has_added_adapter(model: object) -> bool:
    """Whether the model got an adapter from transformers' own `add_adapter` or `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def _without_quantizer_conversions(model: Any) -> AbstractContextManager[None]:
    """Hide from the model the weight conversions that its quantizer added when it was loaded.

    They have no reverse, and need none, since the state dict has the same entries as a quantised folder.
    """
    quantizer, used = getattr(model, "hf_quantizer", None), getattr(model, "_weight_conversions", None)
    if quantizer is None or not used:
        return nullcontext()

    def steps_of(conversion: Any) -> list[type]:
        return list(map(type, getattr(conversion, "operations", ())))

    own = [steps for conversion in quantizer.get_weight_conversions() if (steps := steps_of(conversion))]
    return _with_attribute(model, "_weight_conversions", [each for each in used if steps_of(each) not in own])


@contextmanager
def _with_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute of `owner` another value for the length of the block."""
    attributes = vars(owner)
    was_set, before = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if was_set:
            attributes[name] = before
        else:
            del attributes[name]


def _write_published_format(model: Any, state: dict[str, Tensor], staged: Path, max_shard_size: int | str) -> None:
    """Write the weights as transformers would, by undoing the conversions that it makes as it loads.

    They are undone twice: on meta tensors, to get the files' headers, and then on the real values, one group at a time.
    """
    from transformers.core_model_loading import revert_weight_conversion

    state, metadata = _unpack_quantised(model, _state_to_save(model, state))
    metas = {key: _meta_like(tensor) for key, tensor in state.items()}
    published = revert_weight_conversion(model, metas.copy())
    split = _split_into_files(published, max_shard_size)
    files = {staged / name: {key: published[key] for key in keys} for name, keys in split.filename_to_tensors.items()}

    def values() -> Iterator[dict[str, Tensor]]:
        for keys in _conversion_groups(model, list(state)):
            yield revert_weight_conversion(model, gather({key: state.pop(key) for key in keys}))
        # The rest are at most renamed. One renaming may depend on another, so the names come from the whole model's.
        new_names = {id(meta): name for name, meta in published.items()}
        for key, tensor in state.items():
            yield {new_names[id(metas[key])]: gather(tensor)}

    extend.write_safetensors(files, values(), metadata)
    if split.is_sharded:
        totals = {"total_parameters": model.num_parameters(), **split.metadata}
        text = json.dumps({"metadata": totals, "weight_map": split.tensor_to_filename}, indent=2, sort_keys=True)
        (staged / INDEX).write_text(text + "\n", encoding="utf-8")


def _unpack_quantised(model: Any, state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Let the model's quantizer, if it has one, take quantised tensors apart. Return its metadata too."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None:
        return state, {}
    # It refuses any subclass but a quantised one, so it is shown meta tensors in place of the plain sharded ones.
    hidden = {key for key, tensor in state.items() if extend.is_sharded(tensor) and not extend.is_quantised(tensor)}
    shown = {key: _meta_like(tensor) if key in hidden else tensor for key, tensor in state.items()}
    unpacked, metadata = quantizer.get_state_dict_and_metadata(SimpleNamespace(state_dict=shown.copy))
    if unpacked is None:
        return state, metadata
    return {key: state[key] if key in hidden else tensor for key, tensor in unpacked.items()}, metadata


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _state_to_save(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the state without the keys that the model never saves, or that loading will tie to another again.

    A weight that was tied by hand is saved under each of its names.
    """
    left_out = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    for key, source in getattr(model, "all_tied_weights_keys", {}).items():
        if key != source and {key, source} <= state.keys() and extend.are_tied(state[key], state[source]):
            left_out.add(key)
    return {key: tensor for key, tensor in state.items() if key not in left_out}


def _conversion_groups(model: Any, keys: list[str]) -> list[list[str]]:
    """Return the keys of the tensors that saving converts. Those that one converter takes together form a group."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms = getattr(model, "_weight_conversions", None)  # Those that loading used.
    if transforms is None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
    converters: list[Any] = [each.reverse_transform() for each in transforms[::-1] if isinstance(each, WeightConverter)]
    groups: dict[str, list[str]] = {}
    for key in keys:
        name, pattern = rename_source_key(key, [], converters)
        if pattern is not None:
            groups.setdefault(name, []).append(key)
    return list(groups.values())


def _split_into_files(tensors: dict[str, Tensor], max_shard_size: int | str) -> Any:
    """Divide the tensors among files as transformers does.

    The hub's own function for torch does not see which meta tensors share their memory, so this uses its generic one.
    """
    from huggingface_hub import split_state_dict_into_shards_factory

    return split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.untyped_storage().nbytes(),
        get_storage_id=lambda tensor: tensor.untyped_storage(),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Yield an empty hidden folder. If the block succeeds, its files replace those of `folder`."""
    staged = folder / ".saving"
    shutil.rmtree(staged, ignore_errors=True)  # A save that was killed has left it.
    staged.mkdir(parents=True)
    try:
        yield staged
        _move_into_place(staged, folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _move_into_place(staged: Path, folder: Path) -> None:
    """Move the staged files to `folder`. The weights go first, so that if they fail, the old config stays too."""
    old_shards = sorted(path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name))
    if (staged / INDEX).exists():
        _swap_shards(staged, folder, old_shards)
    elif (staged / WEIGHTS).exists():
        os.replace(staged / WEIGHTS, folder / WEIGHTS)  # Once this file exists, readers ignore any index.
        for name in (INDEX, *old_shards):
            (folder / name).unlink(missing_ok=True)
    for path in [path for path in staged.rglob("*") if path.is_file()]:
        target = folder / path.relative_to(staged)
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, target)


def _swap_shards(staged: Path, folder: Path, old_shards: list[str]) -> None:
    """Replace the old weight files with new ones that have an index, so that a reader never sees a mix of the two.

    The old index leaves first, and the new one arrives last. If a move fails, the others are undone. If the process is
    killed among them, the old files are in `.replaced`.
    """
    replaced = folder / ".replaced"
    replaced.mkdir(exist_ok=True)
    new_shards = sorted(path.name for path in staged.iterdir() if _SHARD.fullmatch(path.name))
    moves = [(folder / name, replaced / name) for name in (INDEX, *old_shards, WEIGHTS) if (folder / name).exists()]
    moves += [(staged / name, folder / name) for name in (*new_shards, INDEX)]
    with ExitStack() as undo:
        for source, target in moves:
            os.replace(source, target)
            undo.callback(os.replace, target, source)
        undo.pop_all()
    shutil.rmtree(replaced)

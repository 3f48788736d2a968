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

from shardwise._torch.ddp import TorchDDP
from shardwise.comm.job import current_job
from shardwise.frontend.trace.swap import lent_attributes
from shardwise.io.checkpoint.conversions import is_transformers_model
from shardwise.io.safetensors import SafetensorsWriter
from shardwise.quantised.parts import is_composite, payload_of
from shardwise.tensor.gather import gather, is_split
from shardwise.tensor.ledger import section
from shardwise.tensor.sharded import ShardedTensor

State = Mapping[str, Tensor]

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def save_pretrained(model: Any, folder: str | os.PathLike[str], *, max_shard_size: int | str = "50GB") -> None:
    """Write what `model.save_pretrained(folder)` would; for a PEFT model, that is its adapter.

    Every rank calls it, and rank 0 writes, a tensor at a time. If it fails, the folder keeps its old weights.
    """
    job = current_job()
    section("sw.hf.save_pretrained", job).close()  # From now on one rank can read whatever the ranks have made.

    def write() -> None:
        with job.busy():
            write_pretrained(unwrapped(model), Path(folder), max_shard_size)

    job.share(write)


def write_pretrained(model: Any, folder: Path, max_shard_size: int | str, state: State | None = None) -> None:
    """As `save_pretrained`, by this rank alone. `state` is by default the model's."""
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
        if is_transformers_model(model):
            with _without_the_quantizers_conversions(model):
                _write_published_format(model, state, staged, max_shard_size)
        else:
            write_state(state, staged / WEIGHTS)


def can_stream(model: Any) -> bool:
    """Whether its weights can be written a tensor at a time. Other libraries' quantised models are never sharded."""
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer is None or (quantizer.is_serializable() and any(map(is_composite, model.parameters())))


def save_configs(model: Any, folder: str | Path, save: Callable[..., None] | None = None) -> None:
    """All that `save_pretrained` writes besides the weights: the configs, and the code if it is custom."""
    if hasattr(model, "save_pretrained"):
        # A quantizer would put the weights back.
        with _without_the_quantizers_conversions(model), lent_attributes(model, {"hf_quantizer": None}):
            (save or model.save_pretrained)(folder, state_dict={})


def write_weights(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write the model's `state_dict()` to one file, with no config and no conversions, by this rank alone."""
    with _staging(Path(folder)) as staged:
        write_state(unwrapped(model).state_dict(), staged / WEIGHTS)


def write_state(state: State, path: Path) -> None:
    """To a safetensors file, a tensor at a time. Of tied tensors only the first is written, as Accelerate does."""
    first_key: dict[object, str] = {}
    for key, tensor in state.items():
        first_key.setdefault(_memory_of(tensor), key)
    tensors = {key: state[key] for key in first_key.values()}
    writer = SafetensorsWriter({path: tensors}, has_state_dict_keys=True)
    writer.start()
    for key, tensor in tensors.items():
        writer.write({key: gather(tensor)})
    writer.finish()


def unwrapped(model: Any) -> Any:
    while isinstance(model, TorchDDP) or "__wrapped__" in vars(model):
        model = model.module if isinstance(model, TorchDDP) else vars(model)["__wrapped__"]
    return model


def is_peft(model: object) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def has_added_adapter(model: object) -> bool:
    """Whether it got an adapter from transformers' own `add_adapter` or `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def _without_the_quantizers_conversions(model: Any) -> AbstractContextManager[None]:
    """Those that read a quantised folder have no reverse, and need none: the state has the folder's entries."""
    quantizer, used = getattr(model, "hf_quantizer", None), getattr(model, "_weight_conversions", None)
    if quantizer is None or not used:
        return nullcontext()

    def steps_of(conversion: Any) -> list[type]:
        return list(map(type, getattr(conversion, "operations", ())))

    own = [steps for conversion in quantizer.get_weight_conversions() if (steps := steps_of(conversion))]
    return lent_attributes(model, {"_weight_conversions": [each for each in used if steps_of(each) not in own]})


def _memory_of(tensor: Tensor) -> object:
    """Equal for tied tensors."""
    tensor = payload_of(tensor)
    if type(tensor) is ShardedTensor:
        return tensor.memory_id()
    return id(tensor) if is_split(tensor) or not tensor.numel() else (tensor.data_ptr(), tensor.shape, tensor.stride())


def _write_published_format(model: Any, state: dict[str, Tensor], staged: Path, max_shard_size: int | str) -> None:
    """Undo the conversions that transformers makes as it loads: on meta tensors for the headers, and then for real."""
    from transformers.core_model_loading import revert_weight_conversion

    state, metadata = _state_to_save(model, state), {}
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
        # It takes quantised tensors apart, and refuses any other subclass, such as a sharded one.
        shown = {key: _outline_of(x) if is_split(x) else x for key, x in state.items()}
        flat, metadata = quantizer.get_state_dict_and_metadata(SimpleNamespace(state_dict=shown.copy))
        if flat is not None:
            state = {key: state[key] if is_split(state.get(key)) else x for key, x in flat.items()}
    outlines = {key: _outline_of(tensor) for key, tensor in state.items()}
    published = revert_weight_conversion(model, outlines.copy())
    split = _split_into_files(published, max_shard_size)
    files = {staged / name: {key: published[key] for key in keys} for name, keys in split.filename_to_tensors.items()}
    writer = SafetensorsWriter(files, metadata=metadata)
    writer.start()
    for keys in _conversion_groups(model, list(state)):
        writer.write(revert_weight_conversion(model, gather({key: state.pop(key) for key in keys})))
    # The rest are at most renamed. One renaming may depend on another, so the names are those of the whole model's.
    new_names = {id(outline): name for name, outline in published.items()}
    for key, tensor in state.items():
        writer.write({new_names[id(outlines[key])]: gather(tensor)})
    writer.finish()

    if split.is_sharded:
        totals = {"total_parameters": model.num_parameters(), **split.metadata}
        text = json.dumps({"metadata": totals, "weight_map": split.tensor_to_filename}, indent=2, sort_keys=True)
        (staged / INDEX).write_text(text + "\n", encoding="utf-8")


def _outline_of(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _state_to_save(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A weight is left out only if loading will tie it again. One that was tied by hand is saved under each name."""
    left_out = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    for key, source in getattr(model, "all_tied_weights_keys", {}).items():
        if key != source and {key, source} <= state.keys() and _memory_of(state[key]) == _memory_of(state[source]):
            left_out.add(key)
    return {key: tensor for key, tensor in state.items() if key not in left_out}


def _conversion_groups(model: Any, keys: list[str]) -> list[list[str]]:
    """The keys of the tensors that saving converts. Those that one converter takes together form a group."""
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
    """As transformers does it. The hub's function for torch does not see which meta tensors share their memory."""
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
    """An empty folder. If the block succeeds, its files replace those of `folder`."""
    staged = folder / ".saving"
    shutil.rmtree(staged, ignore_errors=True)  # A save that was killed has left it.
    staged.mkdir(parents=True)
    try:
        yield staged
        _move_into_place(staged, folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _move_into_place(staged: Path, folder: Path) -> None:
    """The weights go first, so that a failure there leaves the old config with the old weights."""
    old_shards = sorted(path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name))
    if (staged / INDEX).exists():
        _swap_shards(staged, folder, old_shards)
    elif (staged / WEIGHTS).exists():
        os.replace(staged / WEIGHTS, folder / WEIGHTS)  # From now on, readers ignore any index.
        for name in (INDEX, *old_shards):
            (folder / name).unlink(missing_ok=True)
    for path in [path for path in staged.rglob("*") if path.is_file()]:
        target = folder / path.relative_to(staged)
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, target)


def _swap_shards(staged: Path, folder: Path, old_shards: list[str]) -> None:
    """No moment shows a mix of old and new shards: the old index leaves first, and the new one arrives last.

    If a move fails, the others are undone. If the process is killed among them, the old files are in `.replaced`.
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

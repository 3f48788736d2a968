"""Reading and writing Hugging Face folders, with no rank holding the whole model."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed as dist

from shardwise.checkpoint import load
from shardwise.comm.devices import device
from shardwise.comm.job import current_job
from shardwise.state.gather import gather
from shardwise.state.safetensors import DTYPES

WEIGHTS = "model.safetensors"
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")


def from_pretrained(name: str | os.PathLike[str], cls: Any = None, **options: Any) -> Any:
    """As `cls.from_pretrained`, but each rank reads only its share. Every rank calls it.

    `cls` is by default the class that the model's config names. `options` are the config's, or `dtype`, which is
    float32 by default, or the hub's: `revision`, `cache_dir`, `token` and `local_files_only`.
    """
    import transformers
    from huggingface_hub import snapshot_download

    hub, dtype = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}, options.pop("dtype", torch.float32)
    trusts = {"trust_remote_code": options.pop("trust_remote_code", False)}
    config, unknown = transformers.AutoConfig.from_pretrained(
        name, return_unused_kwargs=True, **trusts, **hub, **options
    )
    if unknown := {key: value for key, value in unknown.items() if value is not None and key != "name_or_path"}:
        raise ValueError(f"a model that is loaded in shares cannot take {', '.join(unknown)}. Remove that.")
    dtype = config.dtype if dtype in ("auto", None) else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    cls = cls or getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    with torch.device("meta"):
        is_auto = hasattr(cls, "from_config")
        model = cls.from_config(config, dtype=dtype, **trusts) if is_auto else cls(config).to(dtype)
    with suppress(OSError):  # Not every model has one.
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    folder = name if os.path.isdir(name) else snapshot_download(str(name), allow_patterns="model*.safetensors*", **hub)
    with device():
        load(folder, model=model)
    return model.eval()


def save_pretrained(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write a folder that `from_pretrained` opens, a tensor at a time; for a PEFT model, its adapter.

    Every rank calls it, and rank 0 writes.
    """
    model, folder, job = unwrapped(model), Path(folder), current_job()
    job.share(lambda: folder.mkdir(parents=True, exist_ok=True))
    if is_peft(model):
        from peft import get_peft_model_state_dict

        state = model.state_dict()
        saved = {id(x) for name in model.peft_config for x in get_peft_model_state_dict(model, state, name).values()}
        state |= gather({key: tensor for key, tensor in state.items() if id(tensor) in saved})
        job.share(lambda: model.save_pretrained(folder, state_dict=state))
        return
    with _new_weights(model, folder):
        if hasattr(model, "save_pretrained"):
            job.share(lambda: model.save_pretrained(folder, state_dict={}))  # Its config, and its code if it is custom.


def save_weights(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    current_job().share(lambda: Path(folder).mkdir(parents=True, exist_ok=True))
    with _new_weights(unwrapped(model), Path(folder)):
        pass


def unwrapped(model: Any) -> Any:
    while "__wrapped__" in vars(model):
        model = vars(model)["__wrapped__"]
    return model


def is_peft(model: object) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


@contextmanager
def _new_weights(model: Any, folder: Path) -> Iterator[None]:
    """They take the old ones' place once the block has run."""
    job, tensors, new = current_job(), _distinct_tensors(model), folder / f".{WEIGHTS}.new"
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    names, end = {dtype: name for name, dtype in DTYPES.items()}, 0
    for key, tensor in tensors.items():
        span = end, (end := end + tensor.numel() * tensor.element_size())
        header[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def appending(write: Callable[[BinaryIO], object], mode: str = "ab") -> None:
        def run() -> None:
            with open(new, mode) as file:
                write(file)  # type: ignore[arg-type]

        job.share(run)

    try:
        appending(lambda file: file.write(len(text).to_bytes(8, "little") + text), "wb")
        for tensor in tensors.values():
            appending(partial(_write, gather(tensor)))
        appending(lambda file: os.fsync(file.fileno()))
        yield
        job.share(lambda: _put_in_place(new, folder))
    finally:
        if not dist.is_initialized() or dist.get_rank() == 0:
            new.unlink(missing_ok=True)


def _write(tensor: torch.Tensor, file: BinaryIO) -> None:
    file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)


def _put_in_place(new: Path, folder: Path) -> None:
    os.replace(new, folder / WEIGHTS)
    (folder / f"{WEIGHTS}.index.json").unlink(missing_ok=True)


def _distinct_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Of tied ones, that to which the others are tied. The widest types come first, so that all are aligned."""
    state, tied = model.state_dict(keep_vars=True), getattr(model, "all_tied_weights_keys", None) or {}
    first: dict[int, str] = {}
    for key in sorted(state, key=tied.__contains__):
        first.setdefault(id(state[key]), key)
    return {key: state[key] for key in sorted(first.values(), key=lambda key: -state[key].element_size())}

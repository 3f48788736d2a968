"""Tools for adapting a training library to shardwise. `sw.hf` and `sw.lightning` use nothing else that is not public.

An adapter puts `sw.DistributedDataParallel` in place of torch's wrapper, and that is enough to train. Most of this
module is for what remains: loading and saving a model that no single rank can hold.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.comm.devices import device
from shardwise.comm.job import current_job, job_size
from shardwise.init.materialize import fill_by_calling, fill_modules
from shardwise.init.on_demand import WorkingSet
from shardwise.io import staging
from shardwise.io.checkpoint import pretrained
from shardwise.io.optimizer_state import shard_saved_state
from shardwise.io.safetensors import SafetensorsWriter
from shardwise.io.sharded_loading import all_ranks_load, model_in, shard_while_loading
from shardwise.io.streaming import memory_key, stream_state_dict
from shardwise.quantised.parts import is_composite, payload_of, weights_of
from shardwise.runtime.budget import estimate_own_budget
from shardwise.runtime.ddp.weights import is_too_large_to_hold
from shardwise.runtime.ddp.wrapper import (
    DistributedDataParallel,
    checked_keywords,
    launch_options,
    layers_of,
    shard_without_training,
)
from shardwise.tensor.agreement import agree_on
from shardwise.tensor.gather import is_split
from shardwise.tensor.ledger import section
from shardwise.tensor.random_state import rank_0s_random_numbers
from shardwise.tensor.sharded import Sharded
from shardwise.units import parse_bytes

__all__ = [
    "are_tied",
    "check_options",
    "compiled_modules",
    "finish_saving",
    "in_lockstep",
    "initialise_missing",
    "is_quantised",
    "is_sharded",
    "is_too_large_to_gather",
    "load_maybe_sharded",
    "load_sharded",
    "load_weights",
    "loading_optimizer_shards",
    "peek_weights",
    "run_on_every_rank",
    "run_on_rank_0",
    "save_state_dict",
    "saving_atomically",
    "shard_for_inference",
    "world_size",
    "write_safetensors",
]

_T = TypeVar("_T")
_PathLike = str | os.PathLike[str]

_LARGE_FRACTION = 0.25  # A model that takes more of a rank's memory than this could not train under DDP with Adam.


# Wrapping models.


def check_options(options: Mapping[str, Any], caller: str) -> dict[str, Any]:
    """Check keywords that will later go to `sw.DistributedDataParallel`, and return a copy of them.

    Call it where the user passes them, so that a mistake is reported there. They are the keywords of `sw.compile`,
    except `outputs`. Any other raises a `TypeError` that names `caller`.
    """
    return checked_keywords(options, caller)


def shard_for_inference(module: nn.Module, **options: Any) -> None:
    """Shard a module that no wrapper will train, such as a reference model, in place. Every rank calls it.

    The module's calls without gradients are then compiled. `options` are those that `check_options` accepts, but `plan`
    and pins that match no parameter are ignored. A module that a wrapper trains already is left alone.
    """
    shard_without_training(module, options)


def compiled_modules(wrapper: DistributedDataParallel) -> dict[str, Any]:
    """Return something to pass to `sw.stats` for each module that the wrapper has compiled so far, by its name."""
    return layers_of(wrapper)


# Working with the other ranks.


def world_size() -> int:
    """Return the number of ranks that were started. It needs no process group, starts none, and sends nothing."""
    return job_size()


def run_on_every_rank(function: Callable[[], _T]) -> list[_T]:
    """Call `function` on every rank, and give each the list of all results, which must be picklable.

    Every rank calls it. If `function` raises on any rank, this raises on all, so that none is left waiting. It may take
    any time without being reported as a stall.
    """
    return current_job().collect(function)


def run_on_rank_0(function: Callable[[], _T], name: str) -> _T:
    """Call `function` on rank 0 while the others wait, and give every rank its result or its exception.

    Every rank calls it. `function` may read any sharded tensor, and may take any time. If another rank is doing
    something else, the error calls this operation by `name`.
    """
    job = current_job()
    section(name, job).close()  # After this, one rank can read whatever the ranks have made so far.

    def run() -> _T:
        with job.busy():
            return function()

    return job.share(run)


@contextmanager
def in_lockstep(name: str) -> Iterator[None]:
    """Declare a block that every rank runs, with the same operations on sharded tensors in the same order.

    Outside such a block, shardwise has to allow for a rank that acts alone. Inside it, operations may use collectives
    straight away. Blocks may be nested. If another rank is doing something else, the error calls this block by `name`.
    """
    with section(name, current_job()):
        yield


# Asking about tensors.


def is_sharded(tensor: Tensor) -> bool:
    """Whether shardwise has split this tensor over the ranks. For a quantised tensor, its packed values count."""
    return isinstance(payload_of(tensor), Sharded)


def is_quantised(tensor: Tensor) -> bool:
    """Whether shardwise stores this tensor as packed values and scales, as it does torchao's and bitsandbytes'."""
    return is_composite(tensor)


def are_tied(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are one view of the same memory. Unlike comparing `data_ptr()`, it gathers nothing."""
    return memory_key(first) == memory_key(second)


def is_too_large_to_gather(module: nn.Module) -> bool:
    """Whether the module has sharded parameters, and a rank is not known to have room for all of them whole.

    If this is false, a library's own code can save and load the module.
    """
    return is_too_large_to_hold(module.parameters())


# Saving.


def save_state_dict(state: Mapping[str, Tensor], path: _PathLike) -> None:
    """Write a module's state dict to a safetensors file, gathering one tensor at a time. Only one rank calls it.

    Of tied tensors, only the first is written. `sw.load` and `load_weights` read the file.
    """
    stream_state_dict(state, Path(path))


def write_safetensors(
    files: Mapping[Path, Mapping[str, Tensor]],
    values: Iterable[Mapping[str, Tensor]],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write safetensors files from tensors that are made a few at a time. Only one rank calls it.

    `files` declares the keys of each file, with tensors of which only the shapes and dtypes are used, so they may be on
    the meta device. `values` yields dicts of whole tensors, such as `sw.gather` returns, and must give each declared
    key once, in any order. `metadata` goes into every file's header.
    """
    writer = SafetensorsWriter(files, metadata=metadata or {})
    writer.start()
    for tensors in values:
        writer.write(tensors)
        del tensors  # Free them before the next ones are made.
    writer.finish()


@contextmanager
def saving_atomically(
    folder: _PathLike, *, moves_files: bool, may_save_alone: bool, staging_parent: _PathLike | None = None
) -> Iterator[Path]:
    """Yield a hidden folder for the ranks to create and write to. Its files move to `folder` once all have finished.

    So a save that is cut off leaves the old files, or no folder. Call `finish_saving` before you read the folder.

    Args:
        folder: Where the files belong. It may exist.
        moves_files: Whether this rank moves them. Pass True on one rank of each machine, whether or not machines share
            their disks.
        may_save_alone: Whether this rank's files make a complete save. It matters if the other ranks do not enter the
            block within a few seconds: such a rank then goes on without them, and any other gets `folder` itself.
        staging_parent: Where the hidden folder is if `folder` does not exist yet. By default it is beside `folder`.
    """
    folder = Path(folder)
    parent = folder.parent if staging_parent is None else Path(staging_parent)
    with staging.staged_folder(folder, parent, moves_files, may_save_alone) as staged:
        yield staged


def finish_saving(folder: _PathLike) -> None:
    """Complete a `saving_atomically` that was cut off while it moved its files. Any number of ranks may call it.

    Raises `FormatError` if `folder` is itself the hidden folder of a save that never finished.
    """
    staging.finish_moving(Path(folder))


# Loading with the library's own code.


def load_sharded(load: Callable[[], _T], is_loaded: Callable[[nn.Parameter], bool] | None = None) -> _T:
    """Call a library's function that loads a model, and keep only this rank's shard of each weight.

    Every rank calls it. `load` returns a model, or a tuple that starts with one, and this returns the same. Weights
    that it draws at random follow rank 0's seed.

    If the library builds the model on the meta device and then assigns one parameter at a time, pass `is_loaded`. It
    says whether a parameter that is being assigned has its final values, and each that has is sharded at once. Without
    it, the weights are sharded when `load` returns, so the whole model must fit in main memory.
    """
    with rank_0s_random_numbers(current_job(), device()):
        return shard_while_loading(load, is_loaded, should_shard=lambda nbytes: True)


def load_maybe_sharded(
    load: Callable[[], _T],
    is_loaded: Callable[[nn.Parameter], bool] | None = None,
    *,
    key: str,
    only_if_large: bool = False,
    **options: Any,
) -> _T:
    """Like `load_sharded`, for a loading function that a script may call on only some ranks, or before it has a group.

    The model is sharded only if all ranks call this with the same `key`, which names the weights, within a minute. With
    `only_if_large` it must also take over a quarter of a rank's memory. Each rank draws its own random numbers. If
    there is a process group, a model that was sharded then goes to `shard_for_inference`, with `options`.
    """
    if job_size() == 1:
        return load()

    def should_shard(nbytes: int) -> bool:
        if only_if_large and nbytes <= _LARGE_FRACTION * _memory_budget():
            return False
        return all_ranks_load(key)

    loaded = shard_while_loading(load, is_loaded, should_shard)
    model = model_in(loaded)
    if dist.is_initialized() and any(map(is_split, weights_of(model))):
        if not options.get("memory"):
            # The model may yet move to a GPU, so the budget of the device that it is on now would mislead.
            options["memory"] = min(current_job().collect(_memory_budget))
        shard_without_training(model, options)
    return loaded


def _memory_budget() -> int:
    """The bytes that this rank may use: the `--memory` of `shardwise run`, or an estimate that needs no other rank."""
    return parse_bytes(launch_options.options.get("memory")) or estimate_own_budget(
        int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    )


@contextmanager
def loading_optimizer_shards(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[None]:
    """In this block, the optimizers' `load_state_dict` keeps only this rank's shards of an unsharded state dict.

    Every rank must load the same state. Open it with `torch.load(path, "cpu", mmap=True)`, and no rank holds it all.
    """
    with ExitStack() as hooks:
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(shard_saved_state))
        yield


# Loading straight from safetensors files.


def peek_weights(path: _PathLike, model: nn.Module | None = None) -> dict[str, Tensor]:
    """Return a meta tensor for each tensor in a safetensors file, index or folder, ordered by file and then by key.

    Only headers are read. If `model` is a transformers model, keys that `save_state_dict` wrote from such a model are
    converted to those that transformers publishes, which are what its `from_pretrained` expects.
    """
    return pretrained.meta_weights(Path(path), model)


def load_weights(
    model: nn.Module, path: _PathLike, *, skip: Collection[str] = (), key_mapping: dict[str, str] | None = None
) -> set[str]:
    """Fill a model from a safetensors file, index or folder, and return the keys of its state that the files lack.

    Every rank calls it, and reads only its shards. Tensors on the meta device are sharded and move to `sw.device()`.
    Unlike `sw.load`, it accepts files with missing or surplus keys, initialises nothing, and does not load the keys in
    `skip`. For a transformers model, the library's conversions are applied, with its option `key_mapping`.
    """
    job = current_job()
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    facts = {key: f"{tensor.dtype}{list(tensor.shape)}" for key, tensor in tensors.items()}
    missing: set[str] = set()
    with section("the loading of weights", job), torch.inference_mode(False), torch.no_grad():
        agree_on(facts, "what to load", job)
        with device():
            job.collect(lambda: missing.update(pretrained.fill_model(model, Path(path), skip, key_mapping, job)))
    return missing


def initialise_missing(model: nn.Module, initialise: Callable[[], object] | None = None) -> None:
    """Give values to the model's tensors that are still on the meta device, such as those that a load has left.

    Every rank calls it. The values follow rank 0's seed, and each rank keeps its shard on `sw.device()`. `initialise`
    is a function that writes to the model's tensors in place. By default each module's own initialiser runs, as in
    `sw.materialize`. But here a tensor that is not set completely stays on the meta device, and is no error.
    """
    if initialise is None:
        fill_modules({"model": model}, device(), must_fill_all=False)
        return
    job = current_job()
    with (
        section("the initialising of a model", job),
        torch.inference_mode(False),
        torch.no_grad(),
        job.busy(),
        rank_0s_random_numbers(job, device()),
    ):
        fill_by_calling(lambda _: initialise(), model, WorkingSet(job, device()))

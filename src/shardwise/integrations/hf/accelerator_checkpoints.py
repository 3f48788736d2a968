"""What Accelerate needs to resume after a save was cut off, and to save and resume a large model."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from shardwise.comm.job import joined_job
from shardwise.errors import FormatError
from shardwise.integrations.hf.optimizer_state import has_sharded_parameters, loading_only_shares
from shardwise.integrations.hf.saving import is_peft, write_state, write_weights
from shardwise.integrations.hf.trainer_checkpoints import SHARDED_STATE
from shardwise.io.checkpoint import load
from shardwise.runtime.ddp.weights import is_too_large_to_hold
from shardwise.tensor.alone import all_ranks_are_here

_UNFINISHED, _FINISHED = ".unfinished", ".finished"
_PATIENCE_BYTES = 2**28  # A few seconds, for the other ranks to come and save too.


class AcceleratorCheckpoints:
    """Goes before `accelerate.Accelerator` among a class's bases. The files stay the library's own."""

    project_configuration: Any
    is_main_process: bool
    is_local_main_process: bool
    _models: list[Any]
    _optimizers: list[Any]

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **options: Any) -> Any:
        """Scripts resume from the last folder that they find, so it appears only once it is whole."""
        project = self.project_configuration
        is_numbered = project.automatic_checkpoint_naming
        if is_numbered:
            output_dir = Path(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
            if output_dir.exists():  # Accelerate says what to do.
                return super().save_state(None, safe_serialization, **options)  # type: ignore[misc]
        folder = Path(output_dir)
        with ExitStack() as stack:
            # Accelerate takes anything among numbered checkpoints for one of them.
            staged = stack.enter_context(self._staging(folder, folder.parent.parent if is_numbered else folder.parent))
            if safe_serialization and self._has_large_model():
                stack.enter_context(self.register_save_state_pre_hook(self._write_weights))  # type: ignore[attr-defined]
            stack.callback(setattr, project, "automatic_checkpoint_naming", is_numbered)
            project.automatic_checkpoint_naming = False
            super().save_state(str(staged), safe_serialization, **options)  # type: ignore[misc]
        if is_numbered and project.total_limit is not None and self.is_main_process:
            numbered = sorted(folder.parent.iterdir(), key=lambda path: int(re.findall(r"\d+", path.name)[0]))
            for old in numbered[: -max(project.total_limit, 1)]:
                shutil.rmtree(old)
        return folder

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        if input_dir is not None:
            _finish_moving(Path(input_dir).expanduser())
        with ExitStack() as stack:
            if any(map(has_sharded_parameters, self._optimizers)):
                stack.enter_context(loading_only_shares(self._optimizers))
                load_kwargs = {"mmap": True, **(load_kwargs or {})}
                options.setdefault("map_location", "cpu")

            def before_loading(models: list[Any], folder: str) -> None:
                if Path(folder, SHARDED_STATE).is_dir() and not Path(folder, "optimizer.bin").exists():
                    stack.enter_context(self._loading_sharded_state(Path(folder, SHARDED_STATE), models))
                elif self._has_large_model() and options.keys() <= {"map_location"}:
                    _read_weights(models, Path(folder))

            stack.enter_context(self.register_load_state_pre_hook(before_loading))  # type: ignore[attr-defined]
            super().load_state(input_dir, load_kwargs, **options)  # type: ignore[misc]

    def save_model(self, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if args or kwargs or not is_too_large_to_hold(model.parameters()):
            super().save_model(model, save_directory, *args, **kwargs)  # type: ignore[misc]
        elif self._writes():
            write_weights(model, save_directory)

    def _writes(self) -> bool:
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process

    def _has_large_model(self) -> bool:
        return any(is_too_large_to_hold(model.parameters()) for model in self._models)

    def _write_weights(self, models: list[Any], weights: list[Any], folder: str) -> None:
        """The last of the hooks. Safetensors would need all of a file's tensors at once."""
        for number, state in enumerate(weights if self._writes() else ()):
            write_state(state, _weights_file(Path(folder), number))
        weights.clear()

    @contextmanager
    def _staging(self, folder: Path, parent: Path) -> Iterator[Path]:
        """Gives a hidden folder, whose files go to `folder` at the end. One rank may save alone."""
        job = joined_job()
        is_together = job is not None and job.size > 1 and all_ranks_are_here(("save_state", folder), _PATIENCE_BYTES)
        if not is_together and not self._writes():  # It has only its random state to write.
            yield folder
            return

        def wait_for_all() -> None:
            if job is not None and is_together:
                job.collect(bool)

        staged = folder / _UNFINISHED if folder.exists() else parent / f".{folder.name}{_UNFINISHED}"
        is_in_charge = self.is_local_main_process  # Machines may or may not share the disk.
        wait_for_all()
        if is_in_charge:
            _finish_moving(folder)
            for old in (staged, parent / f".{folder.name}{_UNFINISHED}"):
                shutil.rmtree(old, ignore_errors=True)
        wait_for_all()
        with job.busy() if job is not None else nullcontext():
            yield staged
        wait_for_all()
        if is_in_charge:
            _publish(staged, folder)
        wait_for_all()

    @contextmanager
    def _loading_sharded_state(self, path: Path, models: list[Any]) -> Iterator[None]:
        """Release 45a2c64 kept models and optimizers there; of a PEFT model, only what trains."""
        objects = {f"model_{i}": _Trained(model) if is_peft(model) else model for i, model in enumerate(self._models)}
        objects |= {f"optimizer_{i}": optimizer.optimizer for i, optimizer in enumerate(self._optimizers)}
        load(path, **objects)
        models.clear()
        optimizers = self._optimizers.copy()
        self._optimizers.clear()  # Accelerate has taken this very list.
        try:
            yield
        finally:
            self._optimizers[:] = optimizers


class _Trained(torch.nn.ParameterDict):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__({name.replace(".", "/"): p for name, p in model.named_parameters() if p.requires_grad})


def _weights_file(folder: Path, number: int) -> Path:
    return folder / (f"model_{number}.safetensors" if number else "model.safetensors")


def _read_weights(models: list[Any], folder: Path) -> None:
    """Accelerate would find tied weights by their memory, which makes them whole. It loads what stays in the list."""
    files = [_weights_file(folder, number) for number in range(len(models))]
    if not all(map(Path.is_file, files)):
        return
    for model, file in zip(models, files, strict=True):
        stored, live = load_file(file), model.state_dict(keep_vars=True)
        by_tensor = {id(live[key]): tensor for key, tensor in stored.items() if key in live}
        tied = {key: by_tensor[id(tensor)] for key, tensor in live.items() if id(tensor) in by_tensor}
        model.load_state_dict(tied | stored)
    models.clear()


def _publish(staged: Path, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # Another machine has done it.
        try:
            staged.rename(folder)
        except OSError:  # The folder has files already.
            staged.rename(folder / _FINISHED)
    _finish_moving(folder)


def _finish_moving(folder: Path) -> None:
    """A save into a folder that exists is whole before its files replace the old, so this can be done again."""
    if folder.name.endswith(_UNFINISHED):
        raise FormatError(f"the saving of {folder} was cut off. Delete it, and resume from an earlier one.")
    finished = folder / _FINISHED
    for root, _, names in os.walk(finished):
        target = folder / Path(root).relative_to(finished)
        target.mkdir(exist_ok=True)
        for name in names:
            with suppress(FileNotFoundError):  # Another rank has moved it.
                os.replace(Path(root, name), target / name)
    shutil.rmtree(finished, ignore_errors=True)

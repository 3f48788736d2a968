"""What Accelerate needs to resume after a save was cut off, and to save and resume a large model."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from shardwise import extend
from shardwise.integrations.hf.optimizers import SHARDED_STATE, has_sharded_parameters, loading_only_shards
from shardwise.integrations.hf.saving import is_peft, write_weights
from shardwise.io.checkpoint import load


class AcceleratorCheckpoints:
    """A mixin that comes before `accelerate.Accelerator` in a class's bases. The files keep Accelerate's format."""

    project_configuration: Any
    is_main_process: bool
    is_local_main_process: bool
    _models: list[Any]
    _optimizers: list[Any]

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **options: Any) -> Any:
        """Save as Accelerate does, but stream large models, and let the folder appear only once it is complete.

        That matters because scripts resume from the last folder that they find.
        """
        project = self.project_configuration
        is_numbered = project.automatic_checkpoint_naming
        if is_numbered:
            output_dir = Path(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
            if output_dir.exists():  # Let Accelerate raise its own error.
                return super().save_state(None, safe_serialization, **options)  # type: ignore[misc]
        folder = Path(output_dir)
        saving = extend.saving_atomically(
            folder,
            moves_files=self.is_local_main_process,
            may_save_alone=self._is_writer(),  # Any other rank has only its random state to write.
            # Accelerate would take anything in the folder of numbered checkpoints for one of them.
            staging_parent=folder.parent.parent if is_numbered else folder.parent,
        )
        with saving as staged, ExitStack() as stack:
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
        """Load as Accelerate does, but without gathering sharded optimizers or large models."""
        if input_dir is not None:
            extend.finish_saving(Path(input_dir).expanduser())
        with ExitStack() as stack:
            if any(map(has_sharded_parameters, self._optimizers)):
                stack.enter_context(loading_only_shards(self._optimizers))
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
        """Save as Accelerate does, but stream a large model if no option is given."""
        if args or kwargs or not extend.is_too_large_to_gather(model):
            super().save_model(model, save_directory, *args, **kwargs)  # type: ignore[misc]
        elif self._is_writer():
            write_weights(model, save_directory)

    def _is_writer(self) -> bool:
        """Whether Accelerate would write the weights from this rank."""
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process

    def _has_large_model(self) -> bool:
        return any(extend.is_too_large_to_gather(model) for model in self._models)

    def _write_weights(self, models: list[Any], weights: list[Any], folder: str) -> None:
        """Stream the state dicts to their files, and empty the list so that Accelerate writes none of them.

        It runs as the last pre-hook of `save_state`. The safetensors package would need all of a file's tensors at
        once.
        """
        if self._is_writer():
            for number, state in enumerate(weights):
                extend.save_state_dict(state, _weights_file(Path(folder), number))
        weights.clear()

    @contextmanager
    def _loading_sharded_state(self, path: Path, models: list[Any]) -> Iterator[None]:
        """Load models and optimizers from an earlier release's `SHARDED_STATE`, and hide them from Accelerate.

        Of a PEFT model, that folder holds only the parameters that train.
        """
        objects = {}
        for number, model in enumerate(self._models):
            objects[f"model_{number}"] = _TrainableParameters(model) if is_peft(model) else model
        for number, optimizer in enumerate(self._optimizers):
            objects[f"optimizer_{number}"] = optimizer.optimizer
        load(path, **objects)
        models.clear()
        optimizers = self._optimizers.copy()
        self._optimizers.clear()  # In place, since Accelerate already holds this list.
        try:
            yield
        finally:
            self._optimizers[:] = optimizers


class _TrainableParameters(torch.nn.ParameterDict):
    """A model's trainable parameters, under the keys that they have in `SHARDED_STATE`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__({name.replace(".", "/"): p for name, p in model.named_parameters() if p.requires_grad})


def _weights_file(folder: Path, number: int) -> Path:
    return folder / (f"model_{number}.safetensors" if number else "model.safetensors")


def _read_weights(models: list[Any], folder: Path) -> None:
    """Load the models from their safetensors files, and empty the list so that Accelerate loads none of them.

    Accelerate would find tied weights by their addresses, and asking for those gathers them. If a file is missing, this
    does nothing.
    """
    files = [_weights_file(folder, number) for number in range(len(models))]
    if not all(map(Path.is_file, files)):
        return
    for model, file in zip(models, files, strict=True):
        stored, live = load_file(file), model.state_dict(keep_vars=True)
        by_tensor = {id(live[key]): tensor for key, tensor in stored.items() if key in live}
        tied = {key: by_tensor[id(tensor)] for key, tensor in live.items() if id(tensor) in by_tensor}
        model.load_state_dict(tied | stored)
    models.clear()

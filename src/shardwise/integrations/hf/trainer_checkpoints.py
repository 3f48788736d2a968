"""What transformers' Trainer needs to resume after a save was cut off, and to save and resume a large model."""

import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import FormatError
from shardwise.integrations.hf.optimizer_state import has_sharded_parameters, loading_only_shares
from shardwise.integrations.hf.saving import write_weights
from shardwise.io.checkpoint import load
from shardwise.runtime.ddp.weights import is_too_large_to_hold

SHARDED_STATE = "sharded_state"  # The folder in which release 45a2c64 kept optimizers, in the format of `sw.save`.
_PROGRESS = "trainer_state.json"  # Trainer writes it last.
_NAME = re.compile(r"checkpoint-(\d+)")


class TrainerCheckpoints:
    """Goes just before `transformers.Trainer` among a class's bases. The files stay the library's own."""

    args: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    state: Any

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True and (found := _checkpoints_in(Path(self.args.output_dir))):
            resume_from_checkpoint = str(found[-1])
        if resume_from_checkpoint and resume_from_checkpoint is not True:
            resume_from_checkpoint = _whole_in_place_of(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save:  # An earlier run's checkpoint of this step is whole no longer.
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")  # type: ignore[attr-defined]
            (folder / _PROGRESS).unlink(missing_ok=True)
        super()._save_checkpoint(model, trial, *args, **kwargs)  # type: ignore[misc]

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        is_plain_module = state_dict is None and not hasattr(self.model, "save_pretrained")
        is_streamed = is_plain_module and is_too_large_to_hold(self.model.parameters())
        super()._save(output_dir, {} if is_streamed else state_dict)  # type: ignore[misc]
        if is_streamed and self.args.should_save:
            write_weights(self.model, output_dir or self.args.output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        optimizer_file, scheduler_file = Path(checkpoint, "optimizer.pt"), Path(checkpoint, "scheduler.pt")
        if not optimizer_file.is_file() and Path(checkpoint, SHARDED_STATE).is_dir():
            load(Path(checkpoint, SHARDED_STATE), optimizer=self.optimizer.optimizer, scheduler=self.lr_scheduler)
        elif optimizer_file.is_file() and scheduler_file.is_file() and has_sharded_parameters(self.optimizer):
            with loading_only_shares([self.optimizer]):  # Trainer would bring all of it to the device.
                self.optimizer.load_state_dict(torch.load(optimizer_file, "cpu", weights_only=True, mmap=True))
            self.lr_scheduler.load_state_dict(torch.load(scheduler_file, weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]


def _checkpoints_in(folder: Path) -> list[Path]:
    """In order of their steps."""
    steps = {path: match for path in folder.glob("checkpoint-*") if (match := _NAME.fullmatch(path.name))}
    return sorted(filter(Path.is_dir, steps), key=lambda path: int(steps[path][1]))


def _whole_in_place_of(checkpoint: Any) -> Any:
    """Scripts often find the last folder themselves. If that was cut off, it stands for the last whole one."""
    from accelerate.utils import gather_object

    found = _checkpoints_in(Path(checkpoint).parent)
    own = found[-1:] == [Path(checkpoint)], {path.name for path in found if _is_whole(path)}
    are_last, whole = zip(*gather_object([own]), strict=True)  # Each machine may have a disk of its own.
    common = set.intersection(*whole)
    if not all(are_last) or Path(checkpoint).name in common:
        return checkpoint
    if not (earlier := [path for path in found if path.name in common]):
        raise FormatError(f"the saving of {checkpoint} was cut off, and there is no earlier one. Delete that folder.")
    warnings.warn(f"the saving of {checkpoint} was cut off, so training resumes from {earlier[-1]}.", stacklevel=3)
    return str(earlier[-1])


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / _PROGRESS).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return all(map(zipfile.is_zipfile, checkpoint.glob("rng_state*.pth")))  # Other ranks write these.

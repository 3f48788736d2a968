"""What transformers' Trainer needs to resume after a save was cut off, and to save and resume a large model."""

import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from shardwise import extend
from shardwise.errors import FormatError
from shardwise.integrations.hf.optimizers import SHARDED_STATE, has_sharded_parameters, loading_only_shards
from shardwise.integrations.hf.saving import write_weights
from shardwise.io.checkpoint import load

_PROGRESS = "trainer_state.json"  # Trainer writes it last.
_FOLDER_NAME = re.compile(r"checkpoint-(\d+)")


class TrainerCheckpoints:
    """A mixin that comes just before `transformers.Trainer` in a class's bases. The files keep Trainer's format."""

    args: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    state: Any

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as Trainer does, but skip the last checkpoint if its saving was cut off."""
        if resume_from_checkpoint is True and (found := _checkpoints_in(Path(self.args.output_dir))):
            resume_from_checkpoint = str(found[-1])
        if resume_from_checkpoint and resume_from_checkpoint is not True:
            resume_from_checkpoint = _last_complete_if_cut_off(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save:  # If an earlier run saved this step, mark it incomplete while it is overwritten.
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")  # type: ignore[attr-defined]
            (folder / _PROGRESS).unlink(missing_ok=True)
        super()._save_checkpoint(model, trial, *args, **kwargs)  # type: ignore[misc]

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Stream the weights of a large plain module. A model with `save_pretrained` streams its own."""
        is_plain_module = state_dict is None and not hasattr(self.model, "save_pretrained")
        is_streamed = is_plain_module and extend.is_too_large_to_gather(self.model)
        super()._save(output_dir, {} if is_streamed else state_dict)  # type: ignore[misc]
        if is_streamed and self.args.should_save:
            write_weights(self.model, output_dir or self.args.output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Load only this rank's shards of the optimizer's state, if its parameters are sharded."""
        if checkpoint is None:
            return
        optimizer_file, scheduler_file = Path(checkpoint, "optimizer.pt"), Path(checkpoint, "scheduler.pt")
        if not optimizer_file.is_file() and Path(checkpoint, SHARDED_STATE).is_dir():
            load(Path(checkpoint, SHARDED_STATE), optimizer=self.optimizer.optimizer, scheduler=self.lr_scheduler)
        elif optimizer_file.is_file() and scheduler_file.is_file() and has_sharded_parameters(self.optimizer):
            with loading_only_shards([self.optimizer]):  # Trainer would bring all of it to the device.
                self.optimizer.load_state_dict(torch.load(optimizer_file, "cpu", weights_only=True, mmap=True))
            self.lr_scheduler.load_state_dict(torch.load(scheduler_file, weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]


def _checkpoints_in(folder: Path) -> list[Path]:
    """Return the checkpoint folders in `folder`, in order of their steps."""
    steps = {path: match for path in folder.glob("checkpoint-*") if (match := _FOLDER_NAME.fullmatch(path.name))}
    return sorted(filter(Path.is_dir, steps), key=lambda path: int(steps[path][1]))


def _last_complete_if_cut_off(checkpoint: Any) -> Any:
    """Return `checkpoint`, unless it is the last one and is incomplete. Then return the last complete one.

    Scripts often find the last folder themselves, and pass its path. Every rank calls this.
    """
    from accelerate.utils import gather_object

    found = _checkpoints_in(Path(checkpoint).parent)
    is_last = found[-1:] == [Path(checkpoint)]
    complete = {path.name for path in found if _is_complete(path)}
    # Each machine may have a disk of its own, so a checkpoint counts only if every rank finds it complete.
    are_last, complete_by_rank = zip(*gather_object([(is_last, complete)]), strict=True)
    common = set.intersection(*complete_by_rank)
    if not all(are_last) or Path(checkpoint).name in common:
        return checkpoint
    earlier = [path for path in found if path.name in common]
    if not earlier:
        raise FormatError(f"the saving of {checkpoint} was cut off, and there is no earlier one. Delete that folder.")
    warnings.warn(f"the saving of {checkpoint} was cut off, so training resumes from {earlier[-1]}.", stacklevel=3)
    return str(earlier[-1])


def _is_complete(checkpoint: Path) -> bool:
    """Whether every rank finished writing this checkpoint."""
    try:
        json.loads((checkpoint / _PROGRESS).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return all(map(zipfile.is_zipfile, checkpoint.glob("rng_state*.pth")))  # Other ranks write these.

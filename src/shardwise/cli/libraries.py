"""What `shardwise run` changes in Hugging Face's libraries, if the script imports them.

They train through the wrapper with no help. These changes are for models that no rank can hold, and for saves that are
cut off. Our own modules are imported only then, since that is slow.
"""

from collections.abc import Callable
from types import ModuleType


def _transformers_models(module: ModuleType) -> None:
    from shardwise.integrations.hf.large_models import take_over_loading, take_over_saving

    take_over_loading(module.PreTrainedModel, cuts_early=True, when_large=True)
    take_over_saving(module.PreTrainedModel)


def _diffusers_models(module: ModuleType) -> None:
    from shardwise.integrations.hf.large_models import take_over_loading

    take_over_loading(module.ModelMixin, cuts_early=False, when_large=True)


def _trainer(module: ModuleType) -> None:
    from shardwise.integrations.hf.mixing import with_mixin
    from shardwise.integrations.hf.trainer_checkpoints import TrainerCheckpoints

    vars(module)["Trainer"] = with_mixin(module.Trainer, TrainerCheckpoints)


def _accelerator(module: ModuleType) -> None:
    from shardwise.integrations.hf.accelerator_checkpoints import AcceleratorCheckpoints
    from shardwise.integrations.hf.mixing import with_mixin

    vars(module)["Accelerator"] = with_mixin(module.Accelerator, AcceleratorCheckpoints)


CHANGES: dict[str, Callable[[ModuleType], None]] = {
    "transformers.modeling_utils": _transformers_models,
    "diffusers.models.modeling_utils": _diffusers_models,
    "transformers.trainer": _trainer,
    "accelerate.accelerator": _accelerator,
}

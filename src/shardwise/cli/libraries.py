"""The patches that `shardwise run` applies to Hugging Face's libraries, if the script imports them.

Those libraries train through our DDP wrapper with no help. The patches are for models that no rank can hold, and for
saves that are cut off. Each imports our own adapters only when it is applied, since that is slow.
"""

from collections.abc import Callable
from types import ModuleType


def _patch_transformers_models(module: ModuleType) -> None:
    from shardwise.integrations.hf.large_models import patch_from_pretrained, patch_save_pretrained

    patch_from_pretrained(module.PreTrainedModel, is_transformers=True, shards_large_models=True)
    patch_save_pretrained(module.PreTrainedModel)


def _patch_diffusers_models(module: ModuleType) -> None:
    from shardwise.integrations.hf.large_models import patch_from_pretrained

    patch_from_pretrained(module.ModelMixin, is_transformers=False, shards_large_models=True)


def _patch_trainer(module: ModuleType) -> None:
    from shardwise.integrations.hf.mixins import with_mixin
    from shardwise.integrations.hf.trainer_checkpoints import TrainerCheckpoints

    vars(module)["Trainer"] = with_mixin(module.Trainer, TrainerCheckpoints)


def _patch_accelerator(module: ModuleType) -> None:
    from shardwise.integrations.hf.accelerator_checkpoints import AcceleratorCheckpoints
    from shardwise.integrations.hf.mixins import with_mixin

    vars(module)["Accelerator"] = with_mixin(module.Accelerator, AcceleratorCheckpoints)


# By the name of a module, the function that patches it once it has been imported.
PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "transformers.modeling_utils": _patch_transformers_models,
    "diffusers.models.modeling_utils": _patch_diffusers_models,
    "transformers.trainer": _patch_trainer,
    "accelerate.accelerator": _patch_accelerator,
}

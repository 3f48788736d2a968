"""`sw.hf.Trainer` and `sw.hf.sharded`: a trainer's own DDP path, with our wrapper in place of DDP."""

from typing import Any, ClassVar

import transformers

from shardwise import extend
from shardwise.integrations.hf.accelerator import Accelerator, refuse_conflicts
from shardwise.integrations.hf.large_models import patch_from_pretrained, sharding_every_model
from shardwise.integrations.hf.mixins import with_mixin
from shardwise.integrations.hf.trainer_checkpoints import TrainerCheckpoints

_CONFLICTS = ("fsdp", "deepspeed", "parallelism_config")

_Base: Any = with_mixin(transformers.Trainer, TrainerCheckpoints)


class _ShardedTrainer:
    """A mixin that makes a trainer use our `Accelerator`. It comes before the trainer's own class in the bases."""

    options: ClassVar[dict[str, Any]] = {}
    accelerator: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = next((x for x in (*args, *kwargs.values()) if isinstance(x, transformers.TrainingArguments)), None)
        if found := [f"{name}=" for name in _CONFLICTS if getattr(settings, name, None)]:
            raise ValueError(f"shardwise shards the model itself. Remove {', '.join(found)} from the arguments.")
        patch_from_pretrained(transformers.PreTrainedModel, is_transformers=True, shards_large_models=False)
        with sharding_every_model(self.options):  # TRL loads a model that is given by name, and a reference model.
            super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        refuse_conflicts(self.accelerator)
        self.accelerator.__class__ = Accelerator  # Trainer has no way to be given another.
        self.accelerator.options = self.options


def sharded(cls: type[transformers.Trainer], **options: Any) -> Any:
    """Return a subclass of this trainer that shards its model. `options` are keywords of `sw.compile`."""
    if not (isinstance(cls, type) and issubclass(cls, _Base.__bases__[-1])):
        raise TypeError(f"sharded takes transformers.Trainer or a subclass of it, not {cls!r}")
    options = extend.check_options(options, "sharded")
    if issubclass(cls, _ShardedTrainer):
        return type(cls.__name__, (cls,), {"options": cls.options | options, "__module__": __name__})
    if issubclass(_Base, cls):  # It is Trainer itself.
        bases = [_Base]
    elif issubclass(cls, _Base):  # `shardwise run` has given Trainer the mixin already.
        bases = [cls]
    else:
        bases = [cls, _Base]
    attributes = {"options": {"dynamic": True} | options, "__module__": __name__}
    return type(cls.__name__, (_ShardedTrainer, *bases), attributes)


Trainer = sharded(transformers.Trainer)

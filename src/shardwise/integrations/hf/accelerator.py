"""`sw.hf.Accelerator`: Accelerate's own, with our wrapper in place of DDP."""

from collections.abc import Mapping
from typing import Any

import accelerate
import transformers

from shardwise import extend
from shardwise.errors import Error
from shardwise.integrations.hf.accelerator_checkpoints import AcceleratorCheckpoints
from shardwise.integrations.hf.large_models import patch_save_pretrained
from shardwise.integrations.hf.mixins import with_mixin
from shardwise.integrations.hf.model import Prepared

_Base: Any = with_mixin(accelerate.Accelerator, AcceleratorCheckpoints)


def refuse_conflicts(accelerator: accelerate.Accelerator) -> None:
    """Raise if the accelerator is set up to shard the model itself, or has not joined all of the job's ranks."""
    state = accelerator.state
    conflicts = {
        "FSDP (fsdp_plugin=, or FSDP in the accelerate config)": getattr(state, "fsdp_plugin", None),
        "DeepSpeed (deepspeed_plugin=, or DeepSpeed in the accelerate config)": state.deepspeed_plugin,
        "parallelism_config=": accelerator.parallelism_config,
    }
    if found := [name for name, is_set in conflicts.items() if is_set]:
        raise ValueError(f"shardwise shards the model itself. Remove {' and '.join(found)}.")
    ranks = extend.world_size()
    if state.num_processes != ranks:
        raise Error(
            f"{ranks} ranks were started, but Accelerate has joined {state.num_processes}. Without GPUs, pass "
            "cpu=True to the Accelerator, or use_cpu=True to the training arguments."
        )


class Accelerator(_Base):
    """An `accelerate.Accelerator` that shards and compiles the models that it prepares.

    The results are those that Accelerate gives with DDP. `shardwise` holds keywords of `sw.compile`.
    """

    def __init__(self, *args: Any, shardwise: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if given := [key for key in ("fsdp_plugin", "deepspeed_plugin", "deepspeed_plugins") if kwargs.get(key)]:
            raise ValueError(f"shardwise shards the model itself. Remove {given[0]}=.")
        self.options = extend.check_options(shardwise or {}, "shardwise=")
        super().__init__(*args, **kwargs)
        refuse_conflicts(self)

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        """Wrap a model that trains, and shard any other in place.

        A model is wrapped even in a single process, so that it is compiled and fits in `memory=`.
        """
        if isinstance(model, Prepared):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if "__wrapped__" in vars(model):
            raise Error("this model will be compiled here. Remove sw.compile, and pass its keywords instead.")
        patch_save_pretrained(transformers.PreTrainedModel)
        # In evaluation mode, Accelerate moves the model and sets up autocast, but does not wrap it in DDP.
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        model = self.unwrap_model(model, keep_torch_compile=False)
        parameters = list(model.parameters())
        if not parameters or self.verify_device_map(model):  # Accelerate itself has spread it over devices.
            return model
        if evaluation_mode or not any(parameter.requires_grad for parameter in parameters):
            extend.shard_for_inference(model, **self.options)
            return model
        handler = self.ddp_handler
        device_ids = None if parameters[0].device.type == "cpu" else [parameters[0].device]
        ddp_options = handler.to_kwargs() if handler else {}
        wrapper = Prepared(model, device_ids, **ddp_options, **self.options)
        if handler is not None:
            handler.register_comm_hook(wrapper)
        return wrapper

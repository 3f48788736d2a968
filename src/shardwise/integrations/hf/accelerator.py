"""`sw.hf.Accelerator`: Accelerate's own, with our wrapper in place of DDP."""

from collections.abc import Mapping
from typing import Any

import accelerate
import transformers

from shardwise.comm.job import job_size
from shardwise.errors import Error
from shardwise.integrations.hf.accelerator_checkpoints import AcceleratorCheckpoints
from shardwise.integrations.hf.large_models import take_over_saving
from shardwise.integrations.hf.mixing import with_mixin
from shardwise.integrations.hf.model import Prepared
from shardwise.runtime.ddp.wrapper import checked_keywords, shard_without_training

_Base: Any = with_mixin(accelerate.Accelerator, AcceleratorCheckpoints)


def refuse_conflicts(accelerator: accelerate.Accelerator) -> None:
    state = accelerator.state
    conflicts = {
        "FSDP (fsdp_plugin=, or FSDP in the accelerate config)": getattr(state, "fsdp_plugin", None),
        "DeepSpeed (deepspeed_plugin=, or DeepSpeed in the accelerate config)": state.deepspeed_plugin,
        "parallelism_config=": accelerator.parallelism_config,
    }
    if found := [name for name, is_set in conflicts.items() if is_set]:
        raise ValueError(f"shardwise shards the model itself. Remove {' and '.join(found)}.")
    if state.num_processes != job_size():
        raise Error(
            f"{job_size()} ranks were started, but Accelerate has joined {state.num_processes}. Without GPUs, pass "
            "cpu=True to the Accelerator, or use_cpu=True to the training arguments."
        )


class Accelerator(_Base):
    """`shardwise` holds keywords of `sw.compile`. The answer is the one that Accelerate gives with DDP."""

    def __init__(self, *args: Any, shardwise: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if given := [key for key in ("fsdp_plugin", "deepspeed_plugin", "deepspeed_plugins") if kwargs.get(key)]:
            raise ValueError(f"shardwise shards the model itself. Remove {given[0]}=.")
        self.options = checked_keywords(shardwise or {}, "shardwise=")
        super().__init__(*args, **kwargs)
        refuse_conflicts(self)

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        """It is wrapped in one process too, so that it is compiled and fits in `memory=`."""
        if isinstance(model, Prepared):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if "__wrapped__" in vars(model):
            raise Error("this model will be compiled here. Remove sw.compile, and pass its keywords instead.")
        take_over_saving(transformers.PreTrainedModel)
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        model = self.unwrap_model(model, keep_torch_compile=False)
        parameters = list(model.parameters())
        if not parameters or self.verify_device_map(model):  # Accelerate itself has spread it over devices.
            return model
        if evaluation_mode or not any(parameter.requires_grad for parameter in parameters):
            shard_without_training(model, self.options)
            return model
        handler = self.ddp_handler
        device_ids = None if parameters[0].device.type == "cpu" else [parameters[0].device]
        wrapper = Prepared(model, device_ids, **handler.to_kwargs() if handler else {}, **self.options)
        if handler is not None:
            handler.register_comm_hook(wrapper)
        return wrapper

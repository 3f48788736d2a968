"""The wrapper that our `Accelerator` gives a model."""

from typing import Any

from torch import nn

from shardwise.runtime.ddp.wrapper import DistributedDataParallel


class Prepared(DistributedDataParallel):
    """A `DistributedDataParallel` that also has the attributes of its module.

    In one process, Accelerate would not wrap the model at all, so libraries and their users expect the bare model.
    """

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        super().__init__(module, *args, **kwargs)
        vars(self)["__wrapped__"] = module  # So that `sw.save` and `sw.load` use the module's own names.

    @property
    def compiled(self) -> "Prepared":
        """What to pass to `sw.stats`."""
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
        return getattr(self.module, name)

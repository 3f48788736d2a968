"""`sw.lightning.Strategy`: Lightning's own DDP strategy, with our wrapper in place of DDP."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from shardwise import extend
from shardwise.runtime.ddp.wrapper import DistributedDataParallel


class Strategy(DDPStrategy):
    """Trains a LightningModule sharded and compiled, and otherwise behaves as `DDPStrategy` does.

    `options` are keywords of `sw.compile`. Pins use the names of the LightningModule's parameters.
    """

    strategy_name = "shardwise"

    def __init__(self, *, start_method: Any = "popen", cluster_environment: Any = None, **options: Any) -> None:
        super().__init__(start_method=start_method, cluster_environment=cluster_environment)
        self._options = extend.check_options(options, "Strategy")
        self._wrapper: DistributedDataParallel | None = None

    @property
    def compiled(self) -> dict[str, Any]:
        """The modules that the steps have called, by name. Pass one to `sw.stats`."""
        if self._wrapper is None:
            return {}
        return extend.compiled_modules(self._wrapper)

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        self._wrapper = DistributedDataParallel(model, self.determine_ddp_device_ids(), **self._options)
        return self._wrapper

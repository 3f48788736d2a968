"""`sw.lightning.Strategy`.

Every rank runs the LightningModule's steps as one process would, on the global batches. They run as Python, with
their losses and `self.log`, and the modules that they call are compiled and sharded.
"""

import fnmatch
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import Metric

from shardwise.api import Compiled, CompiledModule, compile
from shardwise.descent.descent import Descent
from shardwise.errors import PlanError
from shardwise.loaders import InTurn
from shardwise.state.gather import gather, is_split
from shardwise.trees import map_tree


class Strategy(DDPStrategy):
    """`options` are keywords of `sw.compile`. Pins have the names of the LightningModule's parameters."""

    strategy_name = "shardwise"

    def __init__(self, *, start_method: Any = "popen", cluster_environment: Any = None, **options: Any) -> None:
        super().__init__(start_method=start_method, cluster_environment=cluster_environment)
        compile(nn.Identity(), outputs="whole", **options)  # So that a wrong keyword is found here.
        self._options = {"optimizer": 2, **options}
        self._descent: Descent | None = None

    @property
    def compiled(self) -> dict[str, Any]:
        """The modules that the steps have called, by name, for `sw.stats` and `.plan`."""
        descent = self._descent
        if descent is None:
            return {}
        return {
            unit.name: CompiledModule(module, Compiled(module, descent.options, (descent, unit)))
            for module, unit in descent.layers.items()
            if module not in descent.functions.values()
        }

    def setup(self, trainer: Any) -> None:
        module: Any = self.lightning_module
        trainer._accelerator_connector.use_distributed_sampler = False  # It would shuffle, and repeat samples.
        self.accelerator.setup(trainer)
        names = list(module.state_dict())
        if unused := [glob for glob in self._options.get("pins") or () if not fnmatch.filter(names, glob)]:
            raise PlanError(f"the pin {unused[0]!r} matches no parameter or buffer of the LightningModule")
        if self._descent is None or self._descent.function is not module:
            self._descent = compile(module, **self._options)._compiled._descent
            self._descent.is_container = _is_container
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        with torch.no_grad():
            for tensor in [*module.parameters(), *module.buffers()]:
                if not is_split(tensor) and not tensor.is_meta:
                    dist.broadcast(tensor.detach(), 0)
        if self.root_device.type == "cuda":
            torch.cuda.set_rng_state(self.broadcast(torch.cuda.get_rng_state()))
        for metric in (each for each in module.modules() if isinstance(each, Metric)):
            metric.distributed_available_fn = bool  # Each rank has seen all the data.
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def process_dataloader(self, dataloader: object) -> object:
        return InTurn(dataloader) if isinstance(dataloader, DataLoader) and self.world_size > 1 else dataloader

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().predict_step, args, kwargs)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """All ranks hold the same values."""
        return tensor

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        count = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(count == self.world_size if all else count)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._on_rank_0(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._on_rank_0(super().optimizer_state(optimizer))

    def _on_rank_0(self, state: dict[str, Any]) -> dict[str, Any]:
        """Whole, in main memory, so that a checkpoint is an ordinary one."""

        def whole(_: object, value: object) -> object:
            gathered = gather(value).cpu() if is_split(value) else value
            return gathered if self.is_global_zero else value

        gathered: dict[str, Any] = map_tree(state, whole)
        return gathered

    def _run(self, step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        assert self._descent is not None
        return self._descent.run_python(step.__name__, step, args, kwargs)


def _is_container(module: nn.Module) -> bool:
    """Whether it is tied to the trainer, which changes at every step."""
    return hasattr(type(module), "training_step") or isinstance(module, Metric)

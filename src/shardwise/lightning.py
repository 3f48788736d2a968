"""`sw.lightning.Strategy`.

Every rank runs the LightningModule's steps as one process would, on the global batches. The modules that it holds are
compiled and sharded, and the rest of a step, such as its loss and `self.log`, is ordinary eager code.
"""

import fnmatch
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import Metric

from shardwise.api import compile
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
        self.compiled: dict[str, Any] = {}  # By the name of the module, for `sw.stats` and `.plan`.

    def setup(self, trainer: Any) -> None:
        module: Any = self.lightning_module
        trainer._accelerator_connector.use_distributed_sampler = False  # It would shuffle, and repeat samples.
        self.accelerator.setup(trainer)
        names = list(module.state_dict())
        if unused := [glob for glob in self._options.get("pins") or () if not fnmatch.filter(names, glob)]:
            raise PlanError(f"the pin {unused[0]!r} matches no parameter or buffer of the LightningModule")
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
        with self._compiled_modules():
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiled_modules():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiled_modules():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiled_modules():
            return super().predict_step(*args, **kwargs)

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

    @contextmanager
    def _compiled_modules(self) -> Iterator[None]:
        """They take the originals' places only during a step, so that hooks and callbacks see the user's own."""
        places = list(_callable_modules(self.lightning_module, ""))
        try:
            for parent, key, name, module in places:
                if name not in self.compiled or self.compiled[name].__wrapped__ is not module:
                    self.compiled[name] = compile(module, **self._options_for(name, module))
                setattr(parent, key, self.compiled[name])
            yield
        finally:
            for parent, key, _, module in places:
                setattr(parent, key, module)

    def _options_for(self, name: str, module: nn.Module) -> dict[str, Any]:
        own, pins = list(module.state_dict()), self._options.get("pins") or {}
        pins = {key: pin for glob, pin in pins.items() for key in own if fnmatch.fnmatchcase(f"{name}.{key}", glob)}
        return self._options | {"pins": pins}


def _callable_modules(parent: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, str, str, nn.Module]]:
    """The outermost that have a forward and parameters, each with its parent, its key there and its whole name."""
    for key, child in list(parent.named_children()):
        if "__wrapped__" in vars(child) or isinstance(child, Metric) or next(child.parameters(), None) is None:
            continue
        is_container = type(child).forward is nn.Module.forward or hasattr(type(child), "training_step")
        yield from _callable_modules(child, f"{prefix}{key}.") if is_container else [(parent, key, prefix + key, child)]

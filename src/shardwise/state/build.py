"""`sw.build_sharded`: running a model's constructor while each rank keeps only its share of the parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from shardwise.comm.job import current_job
from shardwise.state.on_demand import Draft, OnDemand, Workbench, rank_0s_random_numbers
from shardwise.state.provisional import SMALL, default_device
from shardwise.state.sharded import replace_contents


@contextmanager
def build_sharded() -> Iterator[None]:
    """Build a model in this block, on every rank, and no rank ever holds all of it.

    The constructors run for real, with rank 0's random numbers, so the model has exactly the values that it would
    have on one device, whatever code sets them.
    """
    job, device = current_job(), default_device()
    bench = Workbench(job, device)
    adopted: list[Any] = []

    def adopt(parameter: Tensor) -> Tensor:
        draft = Draft(parameter, bench)
        draft.assign(parameter.data)
        replace_contents(parameter, _Building(draft))
        vars(parameter)["adopt"] = adopt
        adopted.append(parameter)
        return parameter

    def on_registration(module: nn.Module, name: str, parameter: object) -> None:
        if type(parameter) is nn.Parameter and not parameter.is_meta and parameter.numel() >= SMALL and job.size > 1:
            adopt(parameter)

    with job.busy(), rank_0s_random_numbers(job, device):
        try:
            with nn.modules.module.register_module_parameter_registration_hook(on_registration):
                yield
        finally:
            for parameter in adopted:
                del vars(parameter)["adopt"]
                replace_contents(parameter, vars(parameter).pop("draft").put_away().detach())


class _Building(OnDemand):
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """As `nn.TransformerEncoder` makes its layers."""
        return vars(self)["adopt"](nn.Parameter(self.data.clone(), self.requires_grad))

"""`sw.build_sharded`: running a model's constructor while each rank keeps only its share of the parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from shardwise.comm.job import current_job
from shardwise.init.on_demand import Draft, OnDemand, Workbench
from shardwise.tensor.aliases import moving
from shardwise.tensor.gather import is_split
from shardwise.tensor.ledger import section
from shardwise.tensor.random_state import rank_0s_random_numbers
from shardwise.tensor.sharded import replace_contents
from shardwise.tensor.unplanned import SMALL, default_device


@contextmanager
def build_sharded() -> Iterator[None]:
    """Build a model in this block, on every rank, and no rank ever holds all of it.

    The constructors run for real, with rank 0's random numbers, so the model has exactly the values that it would
    have on one device, whatever code sets them.
    """
    job, device = current_job(), default_device()
    bench = Workbench(job, device, follows_rank_0=True)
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

    with section("sw.build_sharded", job), job.busy(), rank_0s_random_numbers(job, device):
        try:
            with nn.modules.module.register_module_parameter_registration_hook(on_registration):
                yield
        except BaseException:
            bench.follows_rank_0 = False  # The other ranks may be somewhere else.
            raise
        finally:
            _finish(adopted, bench)


def _finish(parameters: list[Tensor], bench: Workbench) -> None:
    """Make each parameter its share. One that is still whole may have views, which the constructor has kept."""
    still_whole: list[tuple[Tensor, int]] = []
    for parameter in parameters:
        del vars(parameter)["adopt"]
        draft = vars(parameter).pop("draft")
        if draft.whole is None:
            replace_contents(parameter, draft.put_away().detach())
        else:
            replace_contents(parameter, draft.whole.detach())
            draft.whole = None
            still_whole.append((parameter, draft.serial))
    with moving(parameter for parameter, _ in still_whole) as mover:
        for parameter, serial in still_whole:
            if not is_split(parameter) and is_split(share := bench.share_of(parameter.detach(), serial)):
                mover.move(parameter, share)


class _Building(OnDemand):
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """As `nn.TransformerEncoder` makes its layers."""
        return vars(self)["adopt"](nn.Parameter(self.data.clone(), self.requires_grad))

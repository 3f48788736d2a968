"""`sw.build_sharded`, which runs a model's constructor while each rank keeps only its share of the parameters.

Each large parameter becomes an `OnDemand` tensor as a module registers it, and a sharded one at the end.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from shardwise.comm.job import current_job
from shardwise.init.on_demand import Draft, OnDemand, WorkingSet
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
    job = current_job()
    device = default_device()
    working_set = WorkingSet(job, device, follows_rank_0=True)
    adopted: list[Any] = []

    def adopt(parameter: Tensor) -> Tensor:
        """Turn the parameter, in place, into a tensor that is whole only while it is in use."""
        draft = Draft(parameter, working_set)
        draft.assign(parameter.data)
        replace_contents(parameter, _ParameterInProgress(draft))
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
            working_set.follows_rank_0 = False  # The other ranks may be somewhere else.
            raise
        finally:
            _finish(adopted, working_set)


def _finish(parameters: list[Tensor], working_set: WorkingSet) -> None:
    """Replace each parameter's contents with this rank's share.

    One that is still whole may have views that the constructor has kept, so it is moved together with those.
    """
    still_whole: list[tuple[Tensor, int]] = []
    for parameter in parameters:
        del vars(parameter)["adopt"]
        draft: Draft = vars(parameter).pop("draft")
        if draft.whole is None:
            kept = draft.cut_to_share()
            assert kept is not None  # `adopt` has given it values.
            replace_contents(parameter, kept.detach())
        else:
            replace_contents(parameter, draft.whole.detach())
            draft.whole = None
            still_whole.append((parameter, draft.serial))
    with moving(parameter for parameter, _ in still_whole) as mover:
        for parameter, serial in still_whole:
            if not is_split(parameter) and is_split(share := working_set.share_of(parameter.detach(), serial)):
                mover.move(parameter, share)


class _ParameterInProgress(OnDemand):
    """A parameter inside the `build_sharded` block."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Make a copy that is sharded too. `nn.TransformerEncoder`, for one, makes its layers by copying."""
        return vars(self)["adopt"](nn.Parameter(self.data.clone(), self.requires_grad))

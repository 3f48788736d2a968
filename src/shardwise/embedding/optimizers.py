"""Optimizers for tables: row-wise Adagrad, and the update of a table as soon as its gradient has arrived."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from shardwise._torch.grad_scaler import before_scaling
from shardwise.comm.job import current_job
from shardwise.embedding import kernels
from shardwise.embedding.exchange import send_pieces
from shardwise.errors import Error
from shardwise.tensor.regions import region_of


class RowwiseAdagrad(torch.optim.Optimizer):
    """Adagrad with one number of state for each row, in place of one for each element.

    That number is the running sum of the mean of the row's squared gradient. The parameters must be matrices, and their
    gradients may be sparse or dense. Every rank must call `step`, since each row of a table that is split by columns
    has its gradient on several ranks.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        settings = {"lr": lr, "lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        for name, value in settings.items():
            if not value >= 0:
                raise ValueError(f"{name} must be zero or more, not {value!r}")
        super().__init__(params, settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if others := [list(weight.shape) for weight in self.param_groups[-1]["params"] if weight.dim() != 2]:
            self.param_groups.pop()
            raise ValueError(f"RowwiseAdagrad updates tables, not shape {others[0]}. Give that to another optimizer.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state, keeping the sums' precision. Torch would round them to a half-precision table's dtype."""
        super().load_state_dict(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, weight in zip(saved["params"], group["params"], strict=True):
                if index in state_dict["state"]:
                    self.state[weight]["sum"] = state_dict["state"][index]["sum"].to(
                        weight.device, _state_dtype(weight)
                    )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows that have a gradient. Every rank must call it."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        trained = []
        for group in self.param_groups:
            trained += [(weight, group) for weight in group["params"] if weight.grad is not None]
        grads = [_rows_and_values(weight.grad) for weight, _ in trained]
        own = [torch.linalg.vector_norm(values, dim=1, dtype=_state_dtype(values)).square_() for _, values in grads]
        squares = _sum_over_column_shards([weight for weight, _ in trained], own)
        for (weight, group), (rows, values), square in zip(trained, grads, squares, strict=True):
            state, region = self.state[weight], region_of(weight)
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
                state["sum"] = square.new_full(weight.shape[:1], group["initial_accumulator_value"])
            rate = group["lr"] / (1 + state["step"].item() * group["lr_decay"])
            state["step"] += 1
            columns = weight.shape[1] if region is None else region.shape[1]  # Those of the whole table.
            sums = state["sum"].index_select(0, rows).add_(square / columns)
            state["sum"].index_copy_(0, rows, sums)
            scales = -rate / sums.sqrt_().add_(group["eps"])
            weight.index_add_(0, rows, (values * scales[:, None]).to(weight.dtype))
        return loss


def _rows_and_values(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of a gradient's rows, in ascending order, and their values.

    Rows of zeros are kept, since they may not be zeros in other ranks' columns.
    """
    if grad.is_sparse and grad.sparse_dim() == 1:
        grad = grad.coalesce()
        return grad.indices()[0], grad.values()
    return torch.arange(len(grad), device=grad.device), grad.to_dense()


def _state_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _sum_over_column_shards(weights: list[Tensor], sums: list[Tensor]) -> list[Tensor]:
    """For each table that is split by columns, add up its holders' per-row `sums`. Return the others' unchanged.

    All holders of a table have gradients for the same rows. One all-to-all serves all the tables.
    """
    split = {}  # The ranks that hold each table that is split by columns.
    for index, weight in enumerate(weights):
        region = region_of(weight)
        if region is not None and region.row_holders:
            split[index] = region.row_holders
    if not split:
        return sums
    job = current_job()
    # For each rank, the tables of which both it and this rank hold columns.
    shared = [[index for index, ranks in split.items() if rank in ranks and job.rank in ranks] for rank in job.everyone]
    sizes = [[len(sums[index]) for index in indices] for indices in shared]
    pieces = [[sums[index] for index in indices] for indices in shared]
    like = max((sums[index] for index in split), key=Tensor.element_size)
    arrived = send_pieces(pieces, list(map(sum, sizes)), like, "the step of RowwiseAdagrad")()
    totals = [torch.zeros_like(each) if index in split else each for index, each in enumerate(sums)]
    for flat, indices, size in zip(arrived, shared, sizes, strict=True):
        for index, part in zip(indices, flat.split(size), strict=True):
            totals[index] += part
    return totals


class FusedUpdate:
    """Carries out `update_in_backward`. It steps an optimizer on one table at a time, so only one gradient exists."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.follows_scaling = False  # Whether a GradScaler has scaled a loss since this was made.
        _fused_updates().add(self)

    def group_of(self, weight: Tensor) -> dict[str, Any] | None:
        """Return the optimizer's parameter group that has this weight, or None."""
        return next((group for group in self._optimizer.param_groups if id(weight) in map(id, group["params"])), None)

    def __call__(self, weight: Tensor, requests: list[kernels.Bags], grads: list[Tensor]) -> Tensor | None:
        """Update a table from its requests' gradients. If the optimizer lacks it, return its gradient instead."""
        optimizer, group = self._optimizer, self.group_of(weight)
        if group is None:
            return kernels.sparse_gradient(weight, requests, grads)
        if self.follows_scaling:
            raise Error(
                "update_in_backward cannot be used with a GradScaler: it would apply scaled gradients, and could not "
                "skip a step that overflows. No table has changed. Call update_in_backward(None), and "
                "scaler.step(optimizer) after backward; or train in bfloat16, which needs no scaler."
            )
        if type(optimizer) is torch.optim.SGD and not (group["momentum"] or group["weight_decay"] or group["maximize"]):
            kernels.add_to_rows(weight.detach(), requests, grads, -float(group["lr"]))
            return None
        groups, earlier_grad = optimizer.param_groups, weight.grad
        try:
            optimizer.param_groups = [{**group, "params": [weight]}]
            weight.grad = kernels.sparse_gradient(weight, requests, grads)
            optimizer.step()
        finally:
            optimizer.param_groups, weight.grad = groups, earlier_grad
        return None


@cache
def _fused_updates() -> "WeakSet[FusedUpdate]":
    """Return the set of all `FusedUpdate`s. From the first call on, they are told when a `GradScaler` scales a loss."""
    updates: WeakSet[FusedUpdate] = WeakSet()

    def note_scaling() -> None:
        for update in updates:
            update.follows_scaling = True

    before_scaling(note_scaling)
    return updates

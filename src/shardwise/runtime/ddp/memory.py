"""Dividing a rank's memory between a wrapped module's state and the rank's own programs."""

import math

import torch
from torch import Tensor, nn

from shardwise.backends.allocator import keep_freed_memory
from shardwise.comm.devices import device_sharers
from shardwise.comm.job import Job
from shardwise.compiler.options import Options
from shardwise.compiler.search.task import Task
from shardwise.errors import PlanError
from shardwise.ir import ops
from shardwise.quantised.parts import is_composite
from shardwise.runtime.budget import default_budget
from shardwise.runtime.ddp.traffic import Traffic
from shardwise.units import format_bytes, parse_bytes

_BUCKETS_IN_FLIGHT = 5
_FOR_FROZEN_WEIGHTS = 1 / 8  # Frozen weights stay whole if the model takes at most this share of the default budget.
_FOR_PYTHON, _GROWTH = 0.5, 1.5  # As in `fallback/budget.py`.


def total_budget(options: Options, job: Job, device: torch.device) -> int | None:
    """Return a rank's memory budget, from the options or by default. None is no limit. Every rank must call this."""
    if options.memory:
        return options.memory
    if options.hardware:
        return parse_bytes(options.hardware.memory) or None
    return default_budget(job, device, device_sharers(job, device))


def keeps_frozen_weights_whole(parameters: list[nn.Parameter], options: Options, total: int | None) -> bool:
    """Whether to leave frozen weights unsharded. Gathering them is most of the traffic when only an adapter trains.

    A user who gives a budget, or who quantises the model, is short of memory and wants them split.
    """
    if any(map(is_composite, parameters)):
        return False
    nbytes = sum(parameter.nbytes for parameter in parameters)
    return options.memory is None and total is not None and nbytes <= _FOR_FROZEN_WEIGHTS * total


class ReplicaMemory:
    """The budget of one wrapped module, and what its state leaves of that. Make it after sharding the parameters.

    Unless the module `trains`, they need no room for gradients or for an optimizer.
    """

    def __init__(self, parameters: list[Tensor], options: Options, total: int | None, traffic: Traffic, trains: bool):
        self._parameters, self.total, self._trains = parameters, total, trains
        self._optimizer_copies = options.optimizer
        self._whole_bytes = sum(parameter.nbytes for parameter in parameters)
        device = parameters[0].device
        self._in_flight = 0  # The bytes of the buckets that may be travelling.
        if traffic.job.size > 1:
            self._in_flight = min(_BUCKETS_IN_FLIGHT * traffic.bucket_bytes(device), self._whole_bytes // 4)
        self.copied_bytes = 0  # Of the copies of weights that lazy outputs keep.
        self.holds_own_gradients = False  # Whether the rank keeps whole gradients of its own, as under `no_sync`.
        # Whole weights and whole gradients at once must leave half of the memory to the programs.
        self.has_room_for_wholes = self.total is None or 4 * self._whole_bytes <= self._spare()
        if self.total and device.type == "cpu":
            keep_freed_memory(self.total)

    def budgets(self, own: list[Tensor], task: Task, is_frugal: bool) -> list[int | None]:
        """Return the budgets to try for a module with the parameters `own`: its fair share first, and at last all."""
        if self.total is None:
            return [None]
        spare, share = self._for_programs(), self._share(own)
        fetched = [node.values[0] for node in task.graph.nodes if node.op is ops.supply]
        largest = max((value.nbytes for value in [*task.graph.inputs, *task.graph.outputs, *fetched]), default=0)
        if share >= 1:  # It is the whole module.
            budgets = [spare]
        else:  # While a layer runs, it also holds a whole input and output, and their gradients.
            briefly = largest if is_frugal else 4 * largest
            budgets = [share * spare * (1 - _FOR_PYTHON) + briefly + 1]
        while budgets[-1] < spare:
            budgets.append(budgets[-1] * _GROWTH)
        return [max(int(min(budget, spare)), 1) for budget in budgets]

    def reserve_for_copies(self, copied: list[Tensor]) -> None:
        """Reserve room for the copies of these weights that lazy outputs keep."""
        self.copied_bytes = max(self.copied_bytes, sum(getattr(x, "local", x).nbytes for x in copied))

    def for_generating(self) -> int:
        """Return what gradients and optimizer state leave for the weights, a cache and temporaries."""
        return int(self._for_programs()) + sum(getattr(x, "local", x).nbytes for x in self._parameters)

    def room_to_keep(self, own: list[Tensor]) -> float:
        """Return how many bytes the forward of a module with the parameters `own` may keep for its backward."""
        return math.inf if self.total is None else self._share(own) * self._for_programs()

    def check(self, saved: dict[int, int]) -> None:
        """After a forward that has run as Python, raise `PlanError` if it keeps more than the budget allows.

        `saved` has the sizes of what it keeps for backward, by address.
        """
        assert self.total is not None
        for parameter in self._parameters:
            saved.pop(getattr(parameter, "local", parameter).untyped_storage().data_ptr(), None)
        gradients = sum(getattr(x, "local", x).nbytes for x in self._parameters if x.requires_grad and x.grad is None)
        kept = sum(saved.values())
        if kept > self._spare() + gradients:  # Gradients that do not exist yet take no room.
            raise PlanError(
                f"no plan fits in {format_bytes(self.total)}: part of the module runs as Python, and its forward keeps "
                f"{format_bytes(kept)} for backward. Raise memory=, use a smaller batch, or checkpoint activations."
            )

    def _share(self, own: list[Tensor]) -> float:
        """Return a layer's fraction of the module, half by the size of its parameters and half by their number."""
        return (sum(x.nbytes for x in own) / max(self._whole_bytes, 1) + len(own) / len(self._parameters)) / 2

    def _for_programs(self) -> float:
        """Return the bytes that programs may use."""
        own_gradients = self._whole_bytes if self.holds_own_gradients else 0
        return self._spare() - own_gradients - self.copied_bytes

    def _spare(self) -> float:
        """Return the bytes that the parameters, their gradients, the optimizer's state and the buckets leave."""
        assert self.total is not None
        state: float = self._in_flight
        for parameter in self._parameters:
            copies = 2 + self._optimizer_copies if self._trains and parameter.requires_grad else 1
            state += getattr(parameter, "local", parameter).nbytes * copies
        if state >= self.total:
            raise PlanError(
                f"no plan fits in {format_bytes(self.total)}: the parameters, their gradients and the optimizer's "
                f"state take {format_bytes(int(state))} on each rank. Raise memory=, or use more ranks. For an "
                "optimizer with less state than Adam, pass optimizer=."
            )
        return self.total - state

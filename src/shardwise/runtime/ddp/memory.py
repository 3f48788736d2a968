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
_FOR_FROZEN_WEIGHTS = 1 / 8  # Of the default budget.
_FOR_PYTHON, _GROWTH = 0.5, 1.5  # As for layers under `sw.compile`.


def total_budget(options: Options, job: Job, device: torch.device) -> int | None:
    """Every rank calls this."""
    if options.memory or options.hardware:
        return options.memory or (options.hardware and parse_bytes(options.hardware.memory)) or None
    return default_budget(job, device, device_sharers(job, device))


def keeps_frozen_weights_whole(parameters: list[nn.Parameter], options: Options, total: int | None) -> bool:
    """Gathering them is most of the traffic when only an adapter trains.

    A user who gives a budget, or who quantises the model, is short of memory and wants them split.
    """
    if any(map(is_composite, parameters)):
        return False
    nbytes = sum(parameter.nbytes for parameter in parameters)
    return options.memory is None and total is not None and nbytes <= _FOR_FROZEN_WEIGHTS * total


class Memory:
    """For parameters that have been sharded. Unless the module `trains`, they need no gradients and no optimizer."""

    def __init__(self, parameters: list[Tensor], options: Options, total: int | None, traffic: Traffic, trains: bool):
        self._trains, self.copied_bytes = trains, 0
        self._parameters, self._copies, device = parameters, options.optimizer, parameters[0].device
        self.total, bucket_bytes = total, traffic.bucket_bytes(device)
        self._whole = sum(parameter.nbytes for parameter in parameters)
        self._in_flight = min(_BUCKETS_IN_FLIGHT * bucket_bytes, self._whole // 4) * (traffic.job.size > 1)
        self.holds_own_gradients = False  # Whole ones, as under `no_sync`.
        # Whole weights and whole gradients at once must leave half of the memory to the programs.
        self.has_room_for_wholes = self.total is None or 4 * self._whole <= self._spare()
        if self.total and device.type == "cpu":
            keep_freed_memory(self.total)

    def budgets(self, own: list[Tensor], task: Task, is_frugal: bool) -> list[int | None]:
        """To try for the program of a module with those parameters: its fair share first, and at last all there is."""
        if self.total is None:
            return [None]
        spare, share = self._for_programs(), self._share(own)
        fetched = [node.values[0] for node in task.graph.nodes if node.op is ops.supply]
        largest = max((value.nbytes for value in [*task.graph.inputs, *task.graph.outputs, *fetched]), default=0)
        budgets = [spare if share >= 1 else share * spare * (1 - _FOR_PYTHON) + (1 if is_frugal else 4) * largest + 1]
        while budgets[-1] < spare:
            budgets.append(budgets[-1] * _GROWTH)
        return [max(int(min(budget, spare)), 1) for budget in budgets]

    def set_aside(self, copied: list[Tensor]) -> None:
        """For the copies of these weights that lazy outputs keep."""
        self.copied_bytes = max(self.copied_bytes, sum(getattr(x, "local", x).nbytes for x in copied))

    def for_generating(self) -> int:
        """What gradients and the optimizer's state leave to the weights, a cache and temporaries."""
        return int(self._for_programs()) + sum(getattr(x, "local", x).nbytes for x in self._parameters)

    def room_to_keep(self, own: list[Tensor]) -> float:
        return math.inf if self.total is None else self._share(own) * self._for_programs()

    def check(self, saved: dict[int, int]) -> None:
        """After a forward that has run as Python. `saved` has the bytes that it keeps for backward, by address."""
        assert self.total is not None
        for parameter in self._parameters:
            saved.pop(getattr(parameter, "local", parameter).untyped_storage().data_ptr(), None)
        gradients = sum(getattr(x, "local", x).nbytes for x in self._parameters if x.requires_grad and x.grad is None)
        if (kept := sum(saved.values())) > self._spare() + gradients:
            raise PlanError(
                f"no plan fits in {format_bytes(self.total)}: part of the module runs as Python, and its forward keeps "
                f"{format_bytes(kept)} for backward. Raise memory=, use a smaller batch, or checkpoint activations."
            )

    def _share(self, own: list[Tensor]) -> float:
        return (sum(x.nbytes for x in own) / max(self._whole, 1) + len(own) / len(self._parameters)) / 2

    def _for_programs(self) -> float:
        return self._spare() - self._whole * self.holds_own_gradients - self.copied_bytes

    def _spare(self) -> float:
        """What the parameters, their gradients and the optimizer's state leave."""
        assert self.total is not None
        held = ((getattr(x, "local", x).nbytes, self._trains and x.requires_grad) for x in self._parameters)
        state = sum(nbytes * (2 + self._copies if trains else 1) for nbytes, trains in held) + self._in_flight
        if state >= self.total:
            raise PlanError(
                f"no plan fits in {format_bytes(self.total)}: the parameters, their gradients and the optimizer's "
                f"state take {format_bytes(int(state))} on each rank. Raise memory=, or use more ranks. For an "
                "optimizer with less state than Adam, pass optimizer=."
            )
        return self.total - state

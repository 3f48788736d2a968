"""Dividing a rank's memory among the layers of a function that runs as Python.

Each layer is planned on its own, but all layers' state and saved activations must fit together. So the memory that the
state leaves is shared out: half is reserved for the Python between the layers, and each layer gets a *fair share* of
the rest. A layer that does not fit in that is given more, step by step.
"""

import math

from torch import Tensor, nn

from shardwise.backends.allocator import keep_freed_memory
from shardwise.comm.devices import device_sharers
from shardwise.comm.job import Job, job_size
from shardwise.compiler.options import Options
from shardwise.compiler.planning import Planned
from shardwise.compiler.search.task import Task
from shardwise.errors import PlanError
from shardwise.quantised.parts import named_weights
from shardwise.runtime.budget import default_budget
from shardwise.runtime.fallback.state import DescentState
from shardwise.tensor.unplanned import unplanned_placement
from shardwise.units import format_bytes, parse_bytes

_FOR_PYTHON = 0.5  # The share that is reserved, since no plan knows the tensors of the Python between the layers.
_AT_THE_BORDER = 4  # A module holds a whole input and output, and their gradients, only while it runs.
_GROWTH = 1.5  # From one budget that a layer tries to the next.


class Budget:
    """The memory budget of one function that runs as Python, and each layer's part of it."""

    def __init__(self, options: Options, state: DescentState) -> None:
        self._options, self._state = options, state
        self._total, hardware = options.memory, options.hardware
        if options.plan is not None:
            self._total = self._total or options.plan.memory
            hardware = hardware or options.plan.hardware
        if hardware is not None:
            self._total = self._total or parse_bytes(hardware.memory)
        self._is_known = bool(self._total or hardware or not state.is_real)

    def prepare(self, job: Job) -> None:
        """Find the default budget if the options gave none, and set up the allocator. Every rank must call this."""
        if not self._is_known:
            device = self._state.device
            self._total = default_budget(job, device, device_sharers(job, device))
            self._is_known = True
        if self._total and self._state.is_real and self._state.device.type == "cpu":
            keep_freed_memory(self._total)  # Each module's plan knows only its own peak.

    def for_layer(self, module: nn.Module, task: Task, is_frugal: bool) -> list[int | None]:
        """Return the budgets to try for a layer: its fair share first, and at last all that the state leaves.

        Unless `is_frugal`, they include room for the whole tensors that the layer holds only while it runs.
        """
        if not self._total:
            return [None]
        # A gathered weight counts too.
        largest = max((value.nbytes for value in [*task.graph.inputs, *task.graph.outputs]), default=0)
        extra = self._fair_share(module) + (largest if is_frugal else _AT_THE_BORDER * largest) + 1
        spare = self._spare()
        extras = []
        while extra < spare:
            extras.append(extra)
            extra *= _GROWTH
        return [int(self._least_bytes(self._state.parameters_of(module)) + extra) for extra in [*extras, spare]]

    def room_to_keep(self, module: nn.Module) -> float:
        """Return how many bytes the layer's forward may keep for its backward."""
        return self._fair_share(module) / (1 - _FOR_PYTHON) if self._total else math.inf

    def splits(self, module: nn.Module, planned: Planned) -> dict[str, str]:
        """Return layouts for the weights that the plan keeps whole, if they take more than the layer's fair share.

        A plan cannot tell the memory that a layer has only while it runs from the memory that it has for good.
        """
        task, mesh = planned.spec.task, planned.plan.mesh
        parameters = named_weights(module)
        layouts = {}
        excess = 0.0  # The bytes that the plan holds beyond an even split.
        for input, layout in zip(task.inputs, planned.sharding.arriving, strict=True):
            parameter = parameters.get(input.name)
            placement = None if parameter is None else unplanned_placement(tuple(parameter.shape), mesh.size)
            if parameter is not None and placement is not None:
                held = math.prod(layout.local_shape(tuple(parameter.shape))) / parameter.numel()
                excess += parameter.nbytes * self._copies(parameter, with_gradient=True) * (held - 1 / mesh.size)
                if held > 1.25 / mesh.size:  # Which is more than padding explains.
                    layouts[input.name] = f"S{placement.layout.splits[0].dim}"
        return layouts if self._total and excess > self._fair_share(module) else {}

    def check(self, name: str, saved: dict[int, int], outputs: list[Tensor], job: Job) -> None:
        """After a forward that ran as Python, raise `PlanError` if any rank is over budget. Every rank must call this.

        `saved` has the sizes of what the forward keeps for backward, by address.
        """
        assert self._total
        state = 0.0
        for parameter in self._state.parameters:
            local = getattr(parameter, "local", parameter)
            saved.pop(local.untyped_storage().data_ptr(), None)
            state += local.nbytes * self._copies(parameter, with_gradient=False)
        whole = 2 * _bytes([output for output in outputs if output.requires_grad])  # With their gradients.
        needed = max(job.collect(lambda: state + sum(saved.values()) + whole))
        if needed > self._total:
            what = f"{name} runs as Python, and its state, its outputs and what it keeps for backward"
            raise PlanError(self._misfit_message(what, needed))

    def _spare(self) -> float:
        """Return the bytes that are left if all the state is split evenly."""
        assert self._total
        least = self._least_bytes(self._state.parameters)
        if least >= self._total:
            raise PlanError(self._misfit_message("the parameters, their gradients and the optimizer's state", least))
        return self._total - least

    def _fair_share(self, module: nn.Module) -> float:
        """Return a layer's part of the spare memory, half by the size of its parameters and half by their number.

        The number counts because a small layer's activations may be as large as any other's.
        """
        own, every = self._state.parameters_of(module), self._state.parameters
        share = (_bytes(own) / max(_bytes(every), 1) + len(own) / max(len(every), 1)) / 2
        return share * self._spare() * (1 - _FOR_PYTHON)

    def _least_bytes(self, parameters: list[Tensor]) -> float:
        """Return what these parameters, their gradients and their optimizer state take when split evenly."""
        ranks = self._options.ranks(job_size())
        return sum(x.nbytes * self._copies(x, with_gradient=True) for x in parameters) / ranks

    def _copies(self, parameter: Tensor, with_gradient: bool) -> float:
        """Return how many tensors of the parameter's size training holds, counting the parameter itself."""
        if not parameter.requires_grad:
            return 1
        return (2 if with_gradient else 1) + self._state.optimizer_copies

    def _misfit_message(self, what: str, needed: float) -> str:
        assert self._total
        return (
            f"no plan fits in {format_bytes(self._total)}: {what} take {format_bytes(int(needed))} on each rank. Raise "
            "memory=, use more ranks or a smaller batch, or checkpoint activations."
        )


def _bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)

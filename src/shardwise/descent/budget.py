"""Dividing a rank's memory among the modules that descending Python calls."""

from torch import Tensor, nn

from shardwise.comm.devices import device_sharers
from shardwise.comm.job import Job, job_size
from shardwise.compiler.options import Options
from shardwise.descent.state import State
from shardwise.errors import PlanError
from shardwise.graph.ir import Graph
from shardwise.runtime.budget import default_budget
from shardwise.units import format_bytes, parse_bytes

_FOR_PYTHON = 0.5  # Of the memory that the state leaves. No plan knows the tensors of the Python between the modules.
_AT_THE_BORDER = 4  # A module holds a whole input and output, and their gradients, only while it runs.
_GROWTH = 1.5


class Budget:
    def __init__(self, options: Options, state: State) -> None:
        self._options, self._state = options, state
        self._total, hardware = options.memory, options.hardware
        if options.plan is not None:
            self._total, hardware = self._total or options.plan.memory, hardware or options.plan.hardware
        if hardware is not None:
            self._total = self._total or parse_bytes(hardware.memory)
        self._is_known = bool(self._total or hardware or not state.is_real)

    def prepare(self, job: Job) -> None:
        """Every rank calls this. With no budget in the options, it is the rank's share of its machine."""
        if not self._is_known:
            device = self._state.device
            self._total, self._is_known = default_budget(job, device, device_sharers(job, device)), True

    def for_layer(self, module: nn.Module, graph: Graph) -> list[int | None]:
        """The budgets to try for one module: its fair share first, and at last all that the state leaves."""
        if not self._total:
            return [None]
        own, every = self._state.parameters_of(module), self._state.parameters
        spare = self._total - self._least_bytes(every)
        if spare <= 0:
            raise PlanError(
                self._misfit("the parameters, their gradients and the optimizer's state", self._total - spare)
            )
        # Half by size and half by number, since a small layer's activations may be as large as any other's.
        share = (_bytes(own) / max(_bytes(every), 1) + len(own) / max(len(every), 1)) / 2
        largest = max((value.nbytes for value in [*graph.inputs, *graph.outputs]), default=0)
        extra = max(share * spare * (1 - _FOR_PYTHON) + _AT_THE_BORDER * largest, 1)
        extras = []
        while extra < spare:
            extras.append(extra)
            extra *= _GROWTH
        return [int(self._least_bytes(own) + extra) for extra in [*extras, spare]]

    def check(self, name: str, saved: dict[int, int], job: Job) -> None:
        """After a forward, on every rank. `saved` has the bytes that it keeps for backward, by their address."""
        assert self._total
        state = 0.0
        for parameter in self._state.parameters:
            local = getattr(parameter, "local", parameter)
            saved.pop(local.untyped_storage().data_ptr(), None)
            state += local.nbytes * self._copies(parameter, with_gradient=False)
        needed = max(job.collect(lambda: state + sum(saved.values())))
        if needed > self._total:
            raise PlanError(
                self._misfit(f"{name} runs as Python, and its state and what it keeps for backward", needed)
            )

    def _least_bytes(self, parameters: list[Tensor]) -> float:
        ranks = self._options.ranks(job_size())
        return sum(x.nbytes * self._copies(x, with_gradient=True) for x in parameters) / ranks

    def _copies(self, parameter: Tensor, with_gradient: bool) -> float:
        return 1 + with_gradient + self._state.optimizer_copies if parameter.requires_grad else 1

    def _misfit(self, what: str, needed: float) -> str:
        assert self._total
        return (
            f"no plan fits in {format_bytes(self._total)}: {what} take {format_bytes(int(needed))} on each rank. Raise "
            "memory=, use more ranks or a smaller batch, or checkpoint activations."
        )


def _bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)

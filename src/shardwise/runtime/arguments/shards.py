"""The interface that turns the caller's tensors into a program's inputs, and its outputs into the caller's results.

`real.py` implements it for a real rank, and `simulated.py` for a process that plays all ranks.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.compiler.compilation import Compilation
from shardwise.frontend.call import Call
from shardwise.ir.layout.layout import Layout, Shape
from shardwise.ir.layout.sizes import Sizes, at
from shardwise.ir.roles import Role
from shardwise.runtime.arguments.whole import Division
from shardwise.runtime.effects import refuse_shared_memory
from shardwise.tensor.replicas import Replicas
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import strides_in_order


class RunInputs(NamedTuple):
    """The inputs of one run. Each list has an entry for every input of the program."""

    tensors: list[Any]  # As the caller has them. None for an input that is made for the run.
    shards: list[Tensor]  # This rank's part of each.
    dense: list[Tensor]  # Each shard, or a copy of it if the program could not read it as it lies in memory.
    sizes: Sizes


class Shards(ABC):
    """Converts inputs and outputs for all calls of one trace on one set of live state."""

    replicas = Replicas({}, set())  # Tells which parameters and buffers eager code has written to.

    def __init__(self, call: Call, compilation: Compilation) -> None:
        self._spec, self._sharding = compilation.planned.spec, compilation.planned.sharding
        task = self._task = self._spec.task
        self.names = [input.name for input in task.inputs]
        self.indices = {name: index for index, name in enumerate(self.names)}
        self.written = task.graph.written_inputs()
        self._written_data = [index for index in self.written if call.trace.inputs[index].role is Role.DATA]
        tensors = call.inputs()
        # The inputs that the caller does not hold, and those that each call passes anew.
        self.made = [index for index, tensor in enumerate(tensors) if tensor is None]
        self._varying = [index for index, name in enumerate(self.names) if name in call.signature.call.tensors]
        # The tensors that are the same in every call, such as parameters, with None in the other places.
        self.persistent: list[Any] = [
            None if name in call.signature.call.tensors else x for name, x in zip(self.names, tensors, strict=True)
        ]
        self._orders = call.trace.captured.orders

    def accept_caches(self, tensors: list[Any]) -> None:  # noqa: B027
        """After a run, record that the arguments that are state, such as caches, are equal on all ranks."""

    def are_agreed(self, call: Call) -> bool:
        """Whether the ranks are known to pass the same caches."""
        return True

    def refuse_shared_memory(self, call: Call) -> None:
        """Raise `TraceError` if data that the step writes to overlaps another input.

        This runs before each run, since that data may be another tensor at every call.
        """
        if self._written_data:
            tensors = self._tensors_of(call)
            if any(type(tensors[index]) is not ShardedTensor for index in self._written_data):
                refuse_shared_memory(call, tensors)

    def given(self, call: Call) -> RunInputs:
        """Return the inputs with which the program runs this call."""
        return self._cut(call, self._tensors_of(call))

    def _tensors_of(self, call: Call) -> list[Any]:
        tensors = self.persistent.copy()
        for index in self._varying:
            tensors[index] = call.signature.call.tensors[self.names[index]]
        return tensors

    def _output_form(self, index: int, sizes: Sizes) -> tuple[Shape, Layout, Shape | None]:
        """Return an output's shape and layout in one call, and its strides unless it is contiguous."""
        shape, layout = at((self._task.graph.outputs[index].shape, self._sharding.outputs[index]), sizes)
        return shape, layout, strides_in_order(shape, self._orders[index]) if index in self._orders else None

    @abstractmethod
    def _cut(self, call: Call, tensors: list[Any]) -> RunInputs:
        """Take this rank's shard of each of the caller's tensors, and make the inputs that the caller lacks."""

    @abstractmethod
    def write_back(self, given: RunInputs) -> None:
        """Where the program wrote to a copy of an input, write the new values to the caller's tensor."""

    @abstractmethod
    def output(self, index: int, shard: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor:
        """Turn the shard of an output into the tensor that the caller gets. `tensors` are the call's inputs."""

    @abstractmethod
    def new_state(self, index: int, given: RunInputs, strides: Shape | None) -> Tensor:
        """Return the tensor to keep for an input that was made for this run, such as new optimizer state."""

    @abstractmethod
    def gradient_shard(self, output: int, index: int, grad: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor:
        """Turn the gradient that autograd brings to a module's `output` into the program's input at `index`."""

    @abstractmethod
    def whole_input(self, index: int, shard: Tensor, sizes: Sizes) -> Tensor:
        """Return the whole value of an input, from the shard that a run was given for it."""

    def division(self, output: int, tensors: list[Any], sizes: Sizes) -> Division | None:
        """Return how an output's rows are divided among the ranks' callers, or None if each gets all of it."""
        return None

    def gradient_target(self, argument: Any) -> tuple[Tensor, int]:
        """Return the tensor into whose eager history an argument's gradient flows, and what to divide that by."""
        return argument, 1

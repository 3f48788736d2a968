"""The way from the caller's tensors to a program's inputs, and from its outputs back."""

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


class Given(NamedTuple):
    """For each input of a run: the caller's tensor, this rank's shard of it, and that as the program can read it."""

    tensors: list[Any]
    shards: list[Tensor]
    dense: list[Tensor]
    sizes: Sizes


class Shards(ABC):
    """For the calls of one trace on one set of live state."""

    replicas = Replicas({}, set())

    def __init__(self, call: Call, compilation: Compilation) -> None:
        self._spec, self._sharding = compilation.planned.spec, compilation.planned.sharding
        task = self._task = self._spec.task
        self.names = [input.name for input in task.inputs]
        self.indices = {name: index for index, name in enumerate(self.names)}
        self.written = task.graph.written_inputs()
        self._written_data = [index for index in self.written if call.trace.inputs[index].role is Role.DATA]
        tensors = call.inputs()
        self.made = [index for index, tensor in enumerate(tensors) if tensor is None]
        self._varying = [index for index, name in enumerate(self.names) if name in call.signature.call.tensors]
        self.standing: list[Any] = [
            None if name in call.signature.call.tensors else x for name, x in zip(self.names, tensors, strict=True)
        ]
        self._orders = call.trace.captured.orders

    def accept_caches(self, tensors: list[Any]) -> None:  # noqa: B027
        """After a run: the arguments that are state hold the same values on every rank."""

    def are_agreed(self, call: Call) -> bool:
        """Whether the ranks are known to pass the same caches."""
        return True

    def refuse_shared_memory(self, call: Call) -> None:
        """Before each run, since the data that the step writes to may be another tensor at every call."""
        if self._written_data:
            tensors = self._tensors_of(call)
            if any(type(tensors[index]) is not ShardedTensor for index in self._written_data):
                refuse_shared_memory(call, tensors)

    def given(self, call: Call) -> Given:
        return self._cut(call, self._tensors_of(call))

    def _tensors_of(self, call: Call) -> list[Any]:
        tensors = self.standing.copy()
        for index in self._varying:
            tensors[index] = call.signature.call.tensors[self.names[index]]
        return tensors

    def _output_form(self, index: int, sizes: Sizes) -> tuple[Shape, Layout, Shape | None]:
        """An output's shape and layout in one call, and its strides unless it is contiguous."""
        shape, layout = at((self._task.graph.outputs[index].shape, self._sharding.outputs[index]), sizes)
        return shape, layout, strides_in_order(shape, self._orders[index]) if index in self._orders else None

    @abstractmethod
    def _cut(self, call: Call, tensors: list[Any]) -> Given: ...

    @abstractmethod
    def write_back(self, given: Given) -> None:
        """What the program wrote to copies is written to the caller's tensors."""

    @abstractmethod
    def output(self, index: int, shard: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor: ...

    @abstractmethod
    def new_state(self, index: int, given: Given, strides: Shape | None) -> Tensor:
        """For an input that was made for this run, and is kept from now on."""

    @abstractmethod
    def gradient_shard(self, output: int, index: int, grad: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor:
        """The input at `index`, from the gradient that backward brings to a module's `output`."""

    @abstractmethod
    def whole_input(self, index: int, shard: Tensor, sizes: Sizes) -> Tensor:
        """The whole value of an input, from what a run was given for it."""

    def division(self, output: int, tensors: list[Any], sizes: Sizes) -> Division | None:
        """How the ranks' callers divide an output. None if each has all of it."""
        return None

    def gradient_target(self, argument: Any) -> tuple[Tensor, int]:
        """The tensor into whose eager history an argument's gradient flows, and what to divide that gradient by."""
        return argument, 1

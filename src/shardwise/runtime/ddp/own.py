"""A rank's own programs: the wrapped module compiled for one device, fetching each sharded weight just before its use.

They need no agreement with other ranks, which may have other shapes, take other paths, or be doing something else.
`traffic.py` turns their fetches into collectives whenever the other ranks turn out to be there.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise._torch.autograd import has_users_hooks, leaves_that_accumulate
from shardwise.comm.job import Job
from shardwise.compiler.compilation import Compilation
from shardwise.compiler.io_spec import InputForm, IOSpec, io_spec
from shardwise.compiler.options import Options
from shardwise.compiler.pipeline import normalise, normalise_step
from shardwise.compiler.spmd.program import Program
from shardwise.compiler.supplies import with_supplied_draws, with_supplied_weights
from shardwise.errors import CaptureError, TraceError
from shardwise.frontend.call import Args, Call, CallState, Kwargs
from shardwise.frontend.guards.signature import SignatureKey
from shardwise.frontend.paths import PathHistory
from shardwise.frontend.trace.captured import Captured, Target
from shardwise.frontend.trace.trace import Trace
from shardwise.ir import ops
from shardwise.ir.execute import plain_operators
from shardwise.ir.graph import Graph
from shardwise.ir.layout.layout import Shape
from shardwise.ir.layout.sizes import Sizes
from shardwise.ir.roles import Input, Role
from shardwise.runtime.arguments.in_flight import waited
from shardwise.runtime.arguments.parts import Part
from shardwise.runtime.arguments.real import dense_on
from shardwise.runtime.arguments.shards import RunInputs, Shards
from shardwise.runtime.autograd.module import ByOutput, ModuleBinding
from shardwise.runtime.binding import Binding
from shardwise.runtime.ddp.averaging import Averaged, BackwardPass
from shardwise.runtime.ddp.draws import EagerDraws
from shardwise.runtime.ddp.lazy import lazy_output
from shardwise.runtime.ddp.memory import ReplicaMemory
from shardwise.runtime.ddp.traffic import BACKWARD_SECONDS, EVALUATION_SECONDS, FORWARD_SECONDS, Script, Weight
from shardwise.runtime.effects import make_input
from shardwise.runtime.programs import LayerContext, Programs
from shardwise.source import capture_error_message, user_line
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.shards import with_strides

DRAWS = "<draws>"  # The name of the input through which a program asks for random numbers. See `draws.py`.


class ProgramOwner(Averaged, Protocol):
    """What programs need of the `Replica`, which this module cannot import."""

    has_room_for_wholes: bool
    memory: ReplicaMemory

    def weight_of(self, tensor: object) -> Weight | None: ...
    def averages_at_once(self, weight: Weight) -> bool: ...
    def forget_lazy_outputs(self) -> None: ...
    def notice_differences(self) -> bool: ...


class OwnPrograms(Programs):
    """The table of one rank's own programs for a module. It plans for one device, and never moves the state.

    Unless it `may_keep_weights`, a program does not hold a fetched weight from forward to backward.
    """

    shards_state = False

    def __init__(
        self,
        module: torch.nn.Module,
        options: Options,
        layer: LayerContext,
        owner: ProgramOwner,
        may_keep_weights: bool,
    ) -> None:
        super().__init__(module, replace(options, mesh=1, pins={}, plan=None), layer=layer)
        self._owner, self._may_keep_weights = owner, may_keep_weights

    def job(self) -> Job:
        return self._alone

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._traces.draws_per_rank = True

    def forget_lazy_outputs(self) -> None:
        """Drop the traces if they have lazy outputs, so that later ones compute all outputs at once."""
        if self.traces.has_lazy_outputs:
            self._start_afresh()

    def find(self, args: Args, kwargs: Kwargs, job: Job, call_state: CallState) -> Call:
        try:
            call = self.traces.find(args, kwargs, _refuse_parts, self._owner.traffic.job.busy, True, call_state)
        except CaptureError as error:
            # What `sw.compile` refuses outright, such as a collective, has a meaning here if it runs as Python.
            raise error if isinstance(error, TraceError) else TraceError(str(error)) from None
        if lazy := call.trace.captured.lazy:
            self._owner.memory.reserve_for_copies(
                [call.signature.tensor(name) for each in lazy.values() for name in each.state]
            )
        return call

    def compile(self, call: Call, job: Job) -> Compilation:
        with self._owner.traffic.job.busy():
            return super().compile(call, job)

    def binding(self, call: Call, compilation: Compilation, job: Job, token: bytes) -> Binding:
        kind = OwnModuleBinding if compilation.parts else OwnBinding
        return kind(call, compilation, OwnShards(call, compilation, self._owner), job, token)

    def _trace_of(self, name: str, captured: Captured, key: SignatureKey) -> Trace:
        """Normalise the graph, with its random operators replaced by requests for eager's random numbers."""
        if any(effect.target in (Target.GRAD, Target.HISTORY) for effect in captured.effects):
            raise TraceError(
                capture_error_message("its forward sets gradients, as a backward inside it does.", [user_line()])
            )
        if not captured.draws:
            return normalise_step(name, captured, key)
        graph, _, history = normalise(with_supplied_draws(captured.graph, captured.draws))
        return Trace(name, captured, graph, [*captured.inputs, Input(DRAWS, Role.DATA)], key, history=history)

    def _spec(self, call: Call, ranks: int) -> IOSpec:
        """Describe the call for one device, with a graph that fetches sharded weights and gives their gradients."""
        trace, tensors = call.trace, call.inputs()
        written = [trace.inputs[i].name for i in trace.graph.written_inputs() if is_split(tensors[i])]
        if written:
            raise TraceError(
                capture_error_message(f"its forward writes to {written[0]}, which is sharded.", [user_line()])
            )
        persistent = (i for i, input in enumerate(trace.inputs) if input.name not in call.signature.call.tensors)
        fetched = {i for i in persistent if (weight := self._owner.weight_of(tensors[i])) and weight.is_split}
        spec = io_spec(trace, [InputForm()] * len(tensors), call.sizes, self._options, 1, lambda: trace)
        graph = with_supplied_weights(trace.graph, fetched, gradients_of(trace), self._may_keep_weights)
        return spec._replace(task=replace(spec.task, graph=graph, optimizer_copies=0))


def gradients_of(trace: Trace) -> dict[int, int]:
    """For each output that is a gradient from the module's backward, return the index of the input it belongs to."""
    first = trace.captured.first_gradient
    if first is None:
        return {}
    indices = {input.name: index for index, input in enumerate(trace.inputs)}
    outputs = enumerate(trace.captured.outputs[first:], first)
    return {index: indices[output.owner] for index, output in outputs if output.owner}


def _refuse_parts(parts: dict[str, Part]) -> None:
    raise TypeError(
        f"{next(iter(parts))} is marked with sw.from_local. A wrapped module takes each rank's plain tensors."
    )


class PlainShards(Shards):
    """Converts for programs that take the rank's own tensors as they are. Subclasses decide how weights enter."""

    def __init__(self, call: Call, compilation: Compilation, owner: ProgramOwner) -> None:
        super().__init__(call, compilation)
        self.owner = owner
        self._dense = dense_on(self._spec.device)
        self.weights: dict[int, Weight] = {}  # The inputs that are the wrapped module's parameters.
        for index, tensor in enumerate(self.persistent):
            if (weight := owner.weight_of(tensor)) is not None:
                self.weights[index] = weight
        self._shapes = [value.shape for value in compilation.program.graph.inputs]
        self.draws: EagerDraws | None = None  # Of the latest run.
        self._lazy = call.trace.captured.lazy

    def output(self, index: int, shard: Tensor, tensors: list[Any], sizes: Sizes) -> Any:
        found = self._plain_output(index, shard, sizes)
        if (lazy := self._lazy.get(index)) is None:
            return found
        return lazy_output(lazy.recipe, found, [tensors[self.indices[name]] for name in lazy.state], sizes)

    @abstractmethod
    def _plain_output(self, index: int, shard: Tensor, sizes: Sizes) -> Any:
        """Return what the caller gets for an output, or for a lazy one, the tensor that it will be computed from."""

    def _cut(self, call: Call, tensors: list[Any]) -> RunInputs:
        self.draws = EagerDraws(call.trace.captured, call.sizes) if call.trace.captured.draws else None
        with plain_operators():
            shards = [self._shard_of(call, index, tensor) for index, tensor in enumerate(tensors)]
            return RunInputs(tensors, shards, list(map(self._dense, shards)), call.sizes)

    def _shard_of(self, call: Call, index: int, tensor: Any) -> Tensor:
        if tensor is not None:
            return whole(tensor) if is_split(tensor) else waited(tensor)
        if self.names[index] == DRAWS and self.draws is not None:
            return self.draws.ticket
        return make_input(call, index, self._shapes[index], 0)

    def _owner_of(self, output: int) -> int:
        """Return the index of the input whose gradient this output is, or -1."""
        return self.indices.get(self._task.outputs[output].owner or "", -1)

    def write_back(self, given: RunInputs) -> None:
        for index in self.written:
            if given.dense[index] is not given.shards[index]:
                given.shards[index].copy_(given.dense[index])

    def new_state(self, index: int, given: RunInputs, strides: Shape | None) -> Tensor:
        return with_strides(given.shards[index], strides)

    def gradient_target(self, argument: Any) -> tuple[Tensor, int]:
        return waited(argument), 1


class OwnShards(PlainShards):
    """Converts for a rank's own program, which takes a ticket in place of each sharded weight."""

    def __init__(self, call: Call, compilation: Compilation, owner: ProgramOwner) -> None:
        super().__init__(call, compilation, owner)
        # An argument may be a weight too, but another one at each call. It is gathered whole.
        self.fetched = {index: weight for index, weight in self.weights.items() if weight.is_split}
        self.kept: dict[Weight, Tensor] = {}  # The gradients of the latest backward that were not averaged.

    def _shard_of(self, call: Call, index: int, tensor: Any) -> Tensor:
        return self.fetched[index].ticket if index in self.fetched else super()._shard_of(call, index, tensor)

    def _plain_output(self, index: int, shard: Tensor, sizes: Sizes) -> Any:
        weight = self.fetched.get(self._owner_of(index))
        if weight is not None:  # The program has handed this gradient over. Autograd gets it only if it was kept.
            return self.kept.pop(weight, None)
        return with_strides(shard, self._output_form(index, sizes)[2])

    def gradient_shard(self, output: int, index: int, grad: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor:
        return self._dense(whole(grad) if is_split(grad) else waited(grad))

    def whole_input(self, index: int, shard: Tensor, sizes: Sizes) -> Tensor:
        return shard

    def events(self, program: Program, places: Sequence[int]) -> Iterator[tuple[bool, Weight]]:
        """Yield what the program fetches and gives, in order, as `Traffic.script_for` takes it.

        `places` has, for each of the program's inputs, its index among the forward's.
        """
        graph: Graph = program.graph
        weights = {value: self.fetched.get(place) for value, place in zip(graph.inputs, places, strict=False)}
        for node in graph.nodes:
            if node.op in (ops.supply, ops.hand_over) and (weight := weights.get(node.operands[0])) is not None:
                yield node.op is ops.hand_over, weight


class OwnBinding(Binding):
    """Runs a rank's own program, after a meeting at which the ranks compare what they will fetch."""

    shards: OwnShards

    def __init__(self, call: Call, compilation: Compilation, shards: OwnShards, job: Job, token: bytes) -> None:
        super().__init__(call, compilation, shards, job, token)
        self._traffic = shards.owner.traffic
        self._script = self._traffic.script_for(shards.events(compilation.program, range(len(shards.names))))

    def _execute(self, call: Call, given: RunInputs, paths: PathHistory) -> Sequence[Tensor]:
        owner, draws = self.shards.owner, self.shards.draws
        trains = self.compilation.parts is not None
        try:
            self._probe(call, given, paths)
            with self._traffic.job.busy():
                executable = self.compilation.executable  # It may be built only now.
            seconds = FORWARD_SECONDS if trains else EVALUATION_SECONDS
            site = owner.number, trains
            with self._traffic.running(self._script, site, seconds, owner.has_room_for_wholes):
                results: Sequence[Tensor] = executable.run(given.dense.copy(), given.sizes, self._hooks(call))
        except BaseException:
            if draws is not None:
                draws.take_back()
            raise
        if draws is not None:
            draws.finish()
        return results


class OwnModuleBinding(OwnBinding, ModuleBinding):
    """Runs a rank's own forward and backward. The backward has a script of its own, which also averages gradients."""

    def __init__(self, call: Call, compilation: Compilation, shards: OwnShards, job: Job, token: bytes) -> None:
        super().__init__(call, compilation, shards, job, token)
        self._scripts: dict[object, Script] = {}

    def _note_lazy_gradient(self) -> None:
        self.shards.owner.forget_lazy_outputs()

    def _same_draws(self) -> Callable[[], AbstractContextManager[object]]:
        return nullcontext if self.shards.draws is None else self.shards.draws.from_the_start

    def _backward(
        self, saved: list[Tensor], grads: ByOutput, tensors: list[Any], sizes: Sizes
    ) -> tuple[ByOutput, Callable[[], ByOutput]]:
        shards, outputs = self.shards, tuple(grads)
        averaged = frozenset(averaged_at_once(shards.owner, list(shards.fetched.values())))
        if (outputs, averaged) not in self._scripts:
            with self._traffic.job.busy():
                self.compilation.backward(outputs)
            events = shards.events(self.compilation.backward_programs[outputs], self._saved)
            wanted = ((gives, weight) for gives, weight in events if not gives or weight in averaged)
            self._scripts[outputs, averaged] = self._traffic.script_for(wanted)
        run = partial(super()._backward, saved, grads, tensors, sizes)
        seconds = BACKWARD_SECONDS if averaged else FORWARD_SECONDS
        site = shards.owner.number, "backward"
        with self._traffic.running(self._scripts[outputs, averaged], site, seconds) as session:
            found = run()
        shards.kept = session.kept
        return found


def averaged_at_once(owner: ProgramOwner, weights: list[Weight]) -> list[Weight]:
    """Inside an autograd node's backward, return those of its weights whose gradients it may average itself.

    Their gradients skip autograd. So this backward must synchronise and be about to add to their `.grad`, and no hook
    of the user's may be waiting for them. If there are any, the module is noted as reached by this backward.
    """
    accumulating = leaves_that_accumulate() if owner.is_armed else set()
    found = [x for x in weights if id(x.parameter) in accumulating and not has_users_hooks(x.parameter)]
    found = list(filter(owner.averages_at_once, found))
    if found:
        BackwardPass.current().reached[owner] = None
    return found

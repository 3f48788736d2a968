"""One program for all ranks, for a training call in which they turn out to run the same graph on the same shapes.

The planner sees the ranks' graphs stacked along a new first dimension, and so chooses for each tensor among
replicating, sharding and tensor parallelism. If a rank does not come to the backward, the others run their forward
again as Python.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from shardwise._torch.autograd import has_users_hooks, is_in_a_graph
from shardwise.comm.devices import device_sharers
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job
from shardwise.compiler.compilation import Compilation, compile_step
from shardwise.compiler.io_spec import IOSpec
from shardwise.compiler.options import Options
from shardwise.compiler.search.task import Task
from shardwise.compiler.stacking import stack_ranks
from shardwise.errors import PlanError
from shardwise.frontend.call import Call
from shardwise.frontend.paths import PathHistory
from shardwise.frontend.stats import Stats
from shardwise.ir import ops
from shardwise.ir.layout.sizes import Sizes
from shardwise.ir.layout.text import format_layout
from shardwise.ir.roles import Role
from shardwise.runtime.arguments.in_flight import waited
from shardwise.runtime.arguments.shards import RunInputs
from shardwise.runtime.autograd.module import ByOutput, ModuleBinding
from shardwise.runtime.ddp.own import DRAWS, PlainShards, ProgramOwner, averaged_at_once, gradients_of
from shardwise.runtime.ddp.traffic import BACKWARD_SECONDS, FORWARD_SECONDS
from shardwise.runtime.dispatch import prepare_to_run
from shardwise.runtime.measure import job_hardware
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.ledger import section
from shardwise.tensor.place import is_placed, place
from shardwise.tensor.sharded import ShardedTensor, placement_of
from shardwise.tensor.shards import strides_in_order, with_strides

NOT_JOINT = object()  # Returned in place of a result, when each rank must run its own program instead.
_MOST_PROGRAMS = 4  # Further shapes are left to the ranks' own programs, which take any size.


class JointPrograms:
    """The joint programs of one wrapped module. `owner` is its `Replica`.

    `fixed_layouts` has the ids of the parameters whose layouts no plan may change.
    """

    def __init__(self, owner: ProgramOwner, options: Options, stats: Stats, fixed_layouts: set[int]) -> None:
        self._owner, self._options, self._stats = owner, options, stats
        self._fixed_layouts = fixed_layouts
        self._compilations: dict[str, Compilation | None] = {}  # By the trace's fingerprint. None if no plan fits.
        self._binding: tuple[object, JointBinding] | None = None
        self.may_move_weights = True  # Until gradients or optimizer state have their layouts.

    @property
    def latest(self) -> Compilation | None:
        """The program of the current binding, if there is one."""
        return self._binding[1].compilation if self._binding else None

    def could_serve(self, call: Call) -> bool:
        """Whether a joint program could run the call, as far as this rank can tell without the others."""
        trace, owner = call.trace, self._owner
        captured, fingerprint = trace.captured, trace.graph.fingerprint
        if (
            captured.first_gradient is None
            or call.sizes
            or captured.scalar_program.data_dependent
            or captured.replaced_data
        ):
            return False
        if fingerprint in self._compilations:
            if self._compilations[fingerprint] is None:
                return False
        elif len(self._compilations) >= _MOST_PROGRAMS:
            return False
        written = trace.graph.written_inputs()
        for index, (input, tensor) in enumerate(zip(trace.inputs, call.inputs(), strict=True)):
            weight = owner.weight_of(tensor)
            if weight is None:
                if tensor is not None and is_split(tensor):
                    return False
                continue
            if index in written or input.name in call.signature.call.tensors:
                return False
            if tensor.requires_grad and (has_users_hooks(tensor) or not owner.averages_at_once(weight)):
                return False
        return True

    def run(self, call: Call, state: object) -> object:
        """Run the call if all ranks have come with the same one. Returns its result, or `NOT_JOINT`.

        `state` is anything else that the ranks must have alike.
        """
        trace, owner, job = call.trace, self._owner, self._owner.traffic.job
        numbers = [call.numbers[register] for register in trace.captured.registers.values()]
        serials = [weight.serial if (weight := owner.weight_of(x)) else None for x in call.inputs()]
        if not _all_ranks_are_here(owner, (trace.graph.fingerprint, numbers, serials, state), FORWARD_SECONDS):
            return NOT_JOINT
        with section(f"the call of {trace.name}", job) as opened:
            if opened.found_differences and owner.notice_differences():
                return NOT_JOINT
            binding = self._binding_for(call, job)
        if binding is None:
            return NOT_JOINT
        try:
            return binding.run(call, PathHistory())
        except tuple(ops.ERRORS.values()) as error:
            if not hasattr(error, "failed_check_at"):
                raise
        return NOT_JOINT  # A run-time check has failed. With their own programs, only the rank at fault will raise.

    def _binding_for(self, call: Call, job: Job) -> "JointBinding | None":
        """Return a binding for the call, or None if no plan fits or the weights cannot move to the plan's layouts."""
        fingerprint = call.trace.graph.fingerprint
        if fingerprint not in self._compilations:
            self._compilations[fingerprint] = self._compile(call, job)
        compilation = self._compilations[fingerprint]
        key = call.trace, call.signature.persistent, ShardedTensor.changes
        if compilation is None:
            return None
        if self._binding is not None and self._binding[0] == key:
            return self._binding[1]
        wanted = [
            (tensor, placement)
            for index, (tensor, placement) in enumerate(zip(call.inputs(), compilation.placements, strict=True))
            if self._owner.weight_of(tensor) and index not in compilation.idle
        ]
        if not all(is_placed(tensor, placement) for tensor, placement in wanted):
            if not self._may_move([tensor for tensor, _ in wanted], job):
                return None
            place(wanted, job)
        self.may_move_weights = False
        shards = JointShards(call, compilation, self._owner)
        binding = JointBinding(call, compilation, shards, job, token_of(compilation.fingerprint))
        self._binding = (call.trace, call.signature.persistent, ShardedTensor.changes), binding
        return binding

    def _may_move(self, tensors: list[Tensor], job: Job) -> bool:
        """Whether every rank can still give these weights other layouts. Every rank must call this."""
        return all(job.collect(lambda: self.may_move_weights and not any(map(is_in_a_graph, tensors))))

    def _compile(self, call: Call, job: Job) -> Compilation | None:
        """Stack the ranks' graphs and compile the result. Returns None if no plan fits."""
        trace, tensors, options = call.trace, call.inputs(), self._options
        if options.memory:
            options = replace(options, memory=max(options.memory - self._owner.memory.copied_bytes, 1))
        weights = {index: tensor for index, tensor in enumerate(tensors) if self._owner.weight_of(tensor)}
        # These inputs are the same on all ranks. Each of the others gets a first dimension for the rank.
        shared = {*weights, *(index for index, input in enumerate(trace.inputs) if input.role is Role.NUMBER)}
        gradient_inputs = [index for index, input in enumerate(trace.inputs) if input.gradient_of is not None]
        with job.busy():
            graph = stack_ranks(trace.graph, job.size, shared, gradient_inputs, gradients_of(trace))
        inputs = [
            x if index in shared else x._replace(role=Role.DATA, owner=None) for index, x in enumerate(trace.inputs)
        ]
        given = {x.name: "S0" for index, x in enumerate(inputs) if index not in shared and x.gradient_of is None}
        meshes = options.meshes(job.size)
        may_move = self._may_move(list(weights.values()), job)
        staying = {i: x for i, x in weights.items() if not may_move or id(x) in self._fixed_layouts}
        for index, tensor in staying.items():
            given[inputs[index].name] = "R"
            if (placement := placement_of(tensor)) is not None:
                given[inputs[index].name] = format_layout(placement.layout, tuple(tensor.shape), placement.mesh)
                meshes = [placement.mesh]
        # Each output of the forward is split along that dimension, so that a rank gets its own.
        wanted: dict[int, Any] = dict.fromkeys(range(trace.captured.first_gradient or 0), (0, 1, 1))
        task = Task(graph, inputs, trace.captured.outputs, {}, given, wanted, options.reduce_dtype)
        task = replace(task, optimizer_copies=options.optimizer)
        spec = IOSpec(task, meshes, frozenset(), {}, trace.captured.first_gradient)
        measure = partial(job_hardware, job, sharers=device_sharers(job, spec.device))
        try:
            compilation = compile_step(replace(trace, graph=graph, inputs=inputs), spec, options, measure, job)
        except PlanError:  # The ranks' own programs may fit, or else they say why not.
            return None
        prepare_to_run(compilation, job)
        self._stats.plans += 1
        self._stats.programs += 1
        return compilation


def _all_ranks_are_here(owner: ProgramOwner, token: object, seconds: float) -> bool:
    """Wait up to `seconds`, and return whether all ranks have come with the same `token` for this wrapped module."""
    return owner.traffic.all_ranks_run_jointly((owner.number, token), (owner.number, "joint", seconds), seconds)


class JointShards(PlainShards):
    """Converts for a joint program. A rank's shard of a stacked tensor is its own, with a first dimension of size 1."""

    def _shard_of(self, call: Call, index: int, tensor: Any) -> Tensor:
        if index in self.weights:
            return tensor.local if type(tensor) is ShardedTensor else tensor
        shard = super()._shard_of(call, index, tensor)
        return shard.detach()[None] if tensor is not None or self.names[index] == DRAWS else shard

    def _plain_output(self, index: int, shard: Tensor, sizes: Sizes) -> Any:
        weight = self.weights.get(self._owner_of(index))
        if weight is not None:  # This gradient is the ranks' mean already, so it skips autograd.
            weight.add_mean(shard)
            return None
        own = shard[0].detach()
        return with_strides(own, strides_in_order(own.shape, self._orders[index]) if index in self._orders else None)

    def gradient_shard(self, output: int, index: int, grad: Tensor, tensors: list[Any], sizes: Sizes) -> Tensor:
        return self._dense((whole(grad) if is_split(grad) else waited(grad))[None])

    def whole_input(self, index: int, shard: Tensor, sizes: Sizes) -> Tensor:
        return shard[0]


class JointBinding(ModuleBinding):
    """Runs a joint forward. Its backward program runs only if all ranks come to it."""

    shards: JointShards

    def __init__(self, call: Call, compilation: Compilation, shards: JointShards, job: Job, token: bytes) -> None:
        super().__init__(call, compilation, shards, job, token)
        self._runs = 0

    def _execute(self, call: Call, given: RunInputs, paths: PathHistory) -> Sequence[Tensor]:
        draws = self.shards.draws
        try:
            results = super()._execute(call, given, paths)
        except BaseException:
            if draws is not None:
                draws.take_back()
            raise
        if draws is not None:
            draws.finish()
        return results

    def _note_lazy_gradient(self) -> None:
        self.shards.owner.forget_lazy_outputs()

    def _same_draws(self) -> Callable[[], AbstractContextManager[object]]:
        return nullcontext if self.shards.draws is None else self.shards.draws.from_the_start

    def _backward_check(self) -> Callable[[ByOutput], bool]:
        self._runs += 1
        return partial(self._all_ranks_run_backward, self._runs)

    def _all_ranks_run_backward(self, run: int, grads: ByOutput) -> bool:
        """Whether the backward program can run. It gives only mean gradients, so no rank may need its own."""
        owner, weights = self.shards.owner, self.shards.weights
        trained = [weights[index] for index in self._owners.values() if index in weights]
        if len(averaged_at_once(owner, trained)) < len(trained):
            return False
        return _all_ranks_are_here(owner, (self.token, run, list(grads)), BACKWARD_SECONDS)

    def _agree_on_backward(self, outputs: tuple[int, ...], sizes: Sizes) -> None:
        """Do nothing. The ranks have just met, and need no section: the gradients are no sharded tensors yet."""

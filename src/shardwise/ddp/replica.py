"""One rank's side of a wrapped module: each call is compiled, or runs as Python around compiled modules."""

import warnings
import weakref
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import next_node_number, version_of
from shardwise._torch.dynamo import ignoring_torch_compile
from shardwise._torch.modules import call_past_overrides
from shardwise.comm import interrupts
from shardwise.comm.job import Job
from shardwise.compiler.options import Options
from shardwise.ddp import weights
from shardwise.ddp.averaging import Pass, has_own_gradient, hook_of
from shardwise.ddp.joint import NOT_JOINT, JointPrograms
from shardwise.ddp.memory import Memory
from shardwise.ddp.own import OwnPrograms, averaged_at_once
from shardwise.ddp.traffic import BACKWARD_SECONDS, EVALUATION_SECONDS, FORWARD_SECONDS, Traffic, Weight
from shardwise.descent.calls import calls_going_to, send_calls_in_backward
from shardwise.descent.run import Unit, kind_of
from shardwise.descent.saved import bytes_saved, shard_saved_tensors
from shardwise.descent.weights import gathered_weights, write_back_always
from shardwise.errors import TraceError
from shardwise.graph.execute import plain_operators
from shardwise.runtime.effects import refuse_shared_memory
from shardwise.runtime.lock import one_at_a_time
from shardwise.runtime.programs import Compilations, Layer
from shardwise.runtime.stats import Stats
from shardwise.runtime.traces import Args, Attempts, Kwargs, PythonCall
from shardwise.source import levels_to_the_caller, reason_in
from shardwise.state import optimizers, replicas
from shardwise.state.ledger import ledger, section
from shardwise.state.materialize import fill_state
from shardwise.state.recipes import digest_of_values
from shardwise.state.sharded import ShardedTensor
from shardwise.state.shards import take_shard, with_strides
from shardwise.trees import leaves

_traffic = weakref.WeakKeyDictionary[Job, Traffic]()
_replicas = weakref.WeakSet["Replica"]()


class Replica:
    """Every rank makes one. `ignored` names the parameters that stay each rank's own."""

    entered: object = None

    def __init__(self, module: nn.Module, options: Options, job: Job, ignored: set[str]) -> None:
        self.module, self._options = module, options
        if any(tensor.is_meta for tensor in [*module.parameters(), *module.buffers()]):
            fill_state(dict(module.named_modules()), module.parameters())
        named: dict[str, Tensor] = {
            name: x for name, x in module.named_parameters(remove_duplicate=False) if name not in ignored
        }
        with section("the wrapping of a module", job):
            ledger.join(job)
            settled = weights.shard(module, named, options, job)
        if job.size > 1 and job.server is None:
            ledger.start_serving()
        self.traffic, self.number, self.divisor = _traffic.setdefault(job, Traffic(job)), next(job.serials), job.size
        self.parameters = list({id(parameter): parameter for parameter in named.values()}.values())
        self._weights = [weights.adopt(parameter, self.traffic, options, self) for parameter in self.parameters]
        self.trained = [weight for weight in self._weights if weight.parameter.requires_grad]
        self.memory = Memory(self.parameters, options, job, self.traffic.bucket_bytes(self.parameters[0].device))
        self.has_room_for_wholes = self.memory.has_room_for_wholes
        self.is_armed = self.may_differ = False  # Whether the ranks' replicas may, as they can under DDP.
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []  # Those that have stepped its parameters.

        self._names = {layer: name or type(module).__name__ for name, layer in module.named_modules()}
        self._units: dict[nn.Module, Unit] = {}
        self._shared: dict[str, Compilations] = {}
        self._untraced: set[Hashable] = set()
        self._eager: dict[str, str] = {}
        self._stats, self._could_be_joint = Stats(), True
        self.joint = JointPrograms(self, replace(options, memory=self.memory.total, plan=None), self._stats, settled)
        self._written = replicas.Replicas({str(x.serial): x.parameter for x in self._weights if not x.is_split}, set())
        self._splits = [weight.is_split for weight in self._weights]
        _replicas.add(self)
        _watch_optimizers()

    weight_of = staticmethod(weights.weight_of)

    def averages_at_once(self, weight: Weight) -> bool:
        """Whether a program may average this gradient itself."""
        hook = hook_of(weight)
        return hook is not None and self in hook.modules and not has_own_gradient(weight)

    def __call__(self, args: Args, kwargs: Kwargs, synchronises: bool) -> Any:
        if torch.is_grad_enabled():
            # Without room for a rank's own whole gradients, every backward averages them.
            self.is_armed |= synchronises or not self.has_room_for_wholes
            self.memory.holds_own_gradients |= not self.is_armed
        self._stats.calls += 1
        first = next_node_number()
        with calls_going_to(self), ignoring_torch_compile():
            result = self.module(*args, **kwargs)
        if self._eager and torch.is_grad_enabled():
            outputs = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
            for node in filter(None, (output.grad_fn for output in outputs)):
                node.register_prehook(_begin_pass)  # Before a checkpoint's pass, which runs inside this one.
            if self._options.memory:
                self.memory.check(bytes_saved(first, outputs))
        return result

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        send_calls_in_backward(module, self._call_in_backward)
        python, kind = partial(self._run_as_python, module, args, kwargs), (module, kind_of(module, kwargs))
        if kind in self._untraced:
            return python()
        unit = self._unit(module)
        try:
            if module is self.module and (result := self._run_jointly(unit, args, kwargs)) is not NOT_JOINT:
                return result
        except TraceError as error:
            if self._options.fullgraph:
                raise
            failure = error
        else:
            fall_back = partial(self._fall_back, unit.name, kind, python)
            return unit.dispatch(args, kwargs, None if self._options.fullgraph else fall_back)
        return self._fall_back(unit.name, kind, python, failure)

    def notice_differences(self) -> bool:
        """Every rank calls this. Says whether a weight has become each rank's own, since they wrote other values."""
        self.may_differ |= any(was and not x.is_split for was, x in zip(self._splits, self._weights, strict=True))
        return self.may_differ

    def make_whole(self) -> None:
        """Every rank calls this. From then on it is plain DDP's memory, and the replicas may differ."""
        known = [optimizer for reference in self.optimizers if (optimizer := reference()) is not None]
        weights.make_whole(self.parameters, known, self.traffic.job)
        self.may_differ = True

    def stats(self) -> Stats:
        total = deepcopy(self._stats)
        for unit in self._units.values():
            own = unit.programs.stats
            total.traces += own.traces
            total.plans += own.plans
            total.programs += own.programs
            total.reasons += [
                reason if unit.name == self._names[self.module] else f"{unit.name}: {reason}" for reason in own.reasons
            ]
        total.eager = [f"{name}: {reason}" for name, reason in self._eager.items()]
        return total

    def _run_jointly(self, unit: Unit, args: Args, kwargs: Kwargs) -> object:
        programs, job = unit.programs, self.traffic.job
        is_wanted = job.size > 1 and self.is_armed and torch.is_grad_enabled() and not self.memory.holds_own_gradients
        if not is_wanted or not self._could_be_joint or self.notice_differences():
            return NOT_JOINT
        with one_at_a_time, interrupts.held():
            call = programs.find(args, kwargs, programs.job(), attempts := Attempts())
            self._could_be_joint = not call.trace.captured.arithmetic.late
            if not self.joint.could_serve(call):
                return NOT_JOINT
            refuse_shared_memory(call, call.inputs())
            touched = [self.traffic.weights[int(serial)].parameter for serial in self._written.touched()]
            state = [digest_of_values(tensor) for tensor in touched if type(tensor) is not ShardedTensor]
            result = self.joint.run(call._replace(python=PythonCall(programs.traces, args, kwargs)), state)
            if result is not NOT_JOINT:
                programs.traces.remember_call()
                replicas.accept(touched)
                self._splits = [weight.is_split for weight in self._weights]
        for function, own, keywords in attempts.callbacks:
            function(*own, **keywords)
        return result

    def _unit(self, module: nn.Module) -> Unit:
        """Modules that look alike share their programs."""
        if module not in self._units:
            own: list[Tensor] = list(module.parameters())
            shared = self._shared.setdefault(repr((type(module), [(x.shape, x.dtype) for x in own])), Compilations())
            dynamic = self._options.dynamic
            options = replace(
                self._options, dynamic=dynamic if module is self.module or type(dynamic) is bool else None
            )
            layer = Layer(shared, partial(self.memory.budgets, own), partial(self.memory.room_to_keep, own))
            # Only a plan for the whole module knows whether there is room.
            programs = OwnPrograms(module, options, layer, self, module is self.module or self.has_room_for_wholes)
            self._units[module] = Unit(programs, self._names.get(module, type(module).__name__))
        return self._units[module]

    def _fall_back(self, name: str, kind: Hashable, python: Callable[[], Any], error: TraceError) -> Any:
        is_first, is_new = not self._eager, name not in self._eager
        self._eager.setdefault(name, reason := reason_in(str(error)))
        try:
            result = python()
        except BaseException:  # A call that fails in eager too says nothing about the next.
            if is_new:
                del self._eager[name]
            raise
        self._untraced.add(kind)
        if is_first and self.traffic.job.rank == 0:
            message = f"shardwise runs {name} as Python, around compiled modules, because {reason}"
            warnings.warn(
                f"{message}\nThat is right but slower. sw.stats(model).eager lists all that runs so.",
                stacklevel=levels_to_the_caller(),
            )
        return result

    def _run_as_python(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        first = next_node_number()
        with gathered_weights(module, self._fetched, _write_back_if_changed) as gathered:
            result = call_past_overrides(module)(*args, **kwargs)
        if gathered and not self.has_room_for_wholes:
            shard_saved_tensors(first, [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)], gathered, None)
        return result

    def _fetched(self, parameters: list[ShardedTensor]) -> Any:
        if None in map(weights.weight_of, parameters):  # A copy's, such as an average of the weights.
            return [_FetchOther.apply(parameter) for parameter in parameters]
        return _Fetch.apply(self, torch.is_grad_enabled(), *parameters)

    def _call_in_backward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with calls_going_to(self), ignoring_torch_compile():
            return self.call_module(module, *args, **kwargs)


class _Fetch(torch.autograd.Function):
    """Whole copies of the weights of a layer that runs as Python."""

    @staticmethod
    def forward(ctx: Any, replica: Replica, trains: bool, *parameters: ShardedTensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.replica, ctx.weights, traffic = replica, list(map(weights.weight_of, parameters)), replica.traffic
        script, seconds = (
            traffic.script_for((False, x) for x in ctx.weights),
            FORWARD_SECONDS if trains else EVALUATION_SECONDS,
        )
        with (
            plain_operators(),
            traffic.running(script, (id(replica), trains), seconds, replica.has_room_for_wholes) as session,
        ):
            wholes = [with_strides(session.fetch(x), x.parameter.stride()).data for x in ctx.weights]
        ctx.mark_non_differentiable(*(x for x, own in zip(wholes, parameters, strict=True) if not own.requires_grad))
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        replica, traffic = ctx.replica, ctx.replica.traffic
        dense = [x for x, grad in zip(ctx.weights, grads, strict=True) if grad is not None and not grad.is_sparse]
        averaged = [] if torch.is_grad_enabled() else averaged_at_once(replica, dense)
        by_weight = dict(zip(ctx.weights, grads, strict=True))
        script = traffic.script_for((True, weight) for weight in averaged)
        with plain_operators(), traffic.running(script, (id(replica), "backward"), BACKWARD_SECONDS) as session:
            for weight in averaged:
                session.give(weight, by_weight.pop(weight))
        return (
            None,
            None,
            *(
                by_weight.pop(weight, None) if weight not in averaged else session.kept.pop(weight, None)
                for weight in ctx.weights
            ),
        )


class _FetchOther(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: ShardedTensor) -> Tensor:
        return parameter.whole("a layer's weight").data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _write_back_if_changed(parameter: ShardedTensor, whole: Tensor) -> None:
    """A write through `.data` or a pointer shows only in the values."""
    if type(parameter) is not ShardedTensor:
        return
    has_changed = not whole.is_inference() and version_of(whole)
    with torch.no_grad():
        shard = take_shard(whole, parameter.placement, parameter.rank)
        boxes = parameter.placement.layout.boxes(tuple(parameter.shape), parameter.placement.mesh, parameter.rank)
        has_changed = has_changed or not all(torch.equal(shard[x.in_shard], parameter.local[x.in_shard]) for x in boxes)
    if has_changed:
        write_back_always(parameter, whole)


def _begin_pass(grads: object) -> None:
    Pass.current()


@cache
def _watch_optimizers() -> None:
    optimizers.before_steps.append(_before_step)
    optimizers.serve_optimizers()


def _before_step(optimizer: torch.optim.Optimizer) -> None:
    if not ledger.has_replicas:
        return
    # Each rank steps only some parameters of that optimizer, and broadcasts them.
    is_partitioned = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    own = [
        each
        for each in _replicas
        if each.traffic.job is ledger.job and not stepped.isdisjoint(map(id, each.parameters))
    ]
    for replica in sorted(own, key=lambda replica: replica.number):
        replica.joint.may_move_weights = False
        if all(reference() is not optimizer for reference in replica.optimizers):
            replica.optimizers.append(weakref.ref(optimizer))
            if is_partitioned:
                replica.make_whole()
    if weights.settle_gradients(optimizer):
        for replica in own:
            replica.may_differ = True

"""One rank's side of a wrapped module: sharding it, and choosing how each call runs.

A call runs as one program for all ranks if it can (`joint.py`), and otherwise as this rank's own program (`own.py`). If
it cannot be traced, it runs as Python, and each module that it calls gets programs of its own in turn.
"""

import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import is_transformed, next_node_number
from shardwise._torch.dynamo import ignoring_torch_compile, not_compiled
from shardwise._torch.modules import call_past_overrides, is_being_recorded, is_taken_over, take_over_calls
from shardwise.comm import interrupts
from shardwise.comm.job import Job
from shardwise.compiler.options import Options
from shardwise.errors import TraceError
from shardwise.frontend.call import Args, CallState, Kwargs, PythonCall, runs_uncompiled
from shardwise.frontend.stats import Stats
from shardwise.init.materialize import fill_state
from shardwise.quantised.parts import named_weights, weights_of
from shardwise.runtime.ddp import weights
from shardwise.runtime.ddp.averaging import BackwardPass, has_own_gradient, hook_of
from shardwise.runtime.ddp.fetch import fetched_weights
from shardwise.runtime.ddp.hugging_face import HuggingFaceModels
from shardwise.runtime.ddp.joint import NOT_JOINT, JointPrograms
from shardwise.runtime.ddp.memory import ReplicaMemory, keeps_frozen_weights_whole, total_budget
from shardwise.runtime.ddp.own import OwnPrograms
from shardwise.runtime.ddp.traffic import FORWARD_SECONDS, Traffic, Weight
from shardwise.runtime.effects import refuse_shared_memory
from shardwise.runtime.fallback.calls import calls_going_to, is_descending, send_calls_in_backward
from shardwise.runtime.fallback.garbage import Garbage
from shardwise.runtime.fallback.run import CompiledUnit, kind_of
from shardwise.runtime.fallback.saved import bytes_saved, shard_saved_tensors
from shardwise.runtime.lock import one_at_a_time
from shardwise.runtime.programs import Compilations, LayerContext
from shardwise.source import reason_in, user_stacklevel
from shardwise.tensor import alone, optimizers, replicas
from shardwise.tensor.ledger import ledger, section
from shardwise.tensor.recipes import digest_of_values
from shardwise.tensor.sharded import ShardedTensor
from shardwise.trees import leaves

_traffic = weakref.WeakKeyDictionary[Job, Traffic]()
_replicas = weakref.WeakSet["Replica"]()


class Replica:
    """Shards a module and runs its calls on this rank. Every rank must make one.

    `ignored` names the parameters that stay each rank's own. A replica that never `trains` only keeps its module
    sharded, and compiles its calls.
    """

    entered: object = None  # Part of the `Caller` protocol. A replica never sets it.

    def __init__(self, module: nn.Module, options: Options, job: Job, ignored: set[str], trains: bool = True) -> None:
        self.module, self.options = module, options
        prefixes_to_ignore = tuple(f"{name}." for name in ignored)
        if any(tensor.is_meta for tensor in [*module.parameters(), *module.buffers()]):
            fill_state(dict(module.named_modules()), module.parameters())
        # Only a frozen quantised weight is taken apart. Any other needs its gradient averaged.
        named = named_weights(module, remove_duplicate=False, only_frozen=True)
        # An ignored weight's scales are ignored too.
        named = {name: x for name, x in named.items() if not f"{name}.".startswith(prefixes_to_ignore)}
        with section("the wrapping of a module", job):
            ledger.join(job)
            total = total_budget(options, job, next(module.parameters()).device)
            keeps_frozen = trains and keeps_frozen_weights_whole(list(module.parameters()), options, total)
            fixed_layouts = weights.shard(module, named, options, job, keeps_frozen)
        if job.size > 1 and job.server is None:
            ledger.start_serving()
        self.traffic = _traffic.setdefault(job, Traffic(job))
        self.number = next(job.serials)  # The same on all ranks.
        self.divisor = job.size  # What the sum of the ranks' gradients is divided by.
        self.parameters = list({id(parameter): parameter for parameter in named.values()}.values())
        self._weights = [weights.adopt(parameter, self.traffic, options) for parameter in self.parameters]
        self.trained = [weight for weight in self._weights if trains and weight.parameter.requires_grad]
        for weight in self.trained:
            weights.average_for(weight, self)
        self.memory = ReplicaMemory(self.parameters, options, total, self.traffic, trains)
        self.has_room_for_wholes = self.memory.has_room_for_wholes
        for weight in self._weights:
            weight.has_room_for_wholes = self.has_room_for_wholes
        self.is_armed = False  # Whether the next backward that reaches the module averages its gradients.
        self.may_differ = False  # Whether the ranks' weights may have come to differ, as they can under DDP.
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []  # Those that have stepped its parameters.

        self._names = {layer: name or type(module).__name__ for name, layer in module.named_modules()}
        self._units: dict[nn.Module, CompiledUnit] = {}
        self._shared: dict[str, Compilations] = {}  # For each description of a layer.
        self._untraced: set[Hashable] = set()  # The kinds of call that have turned out to need Python.
        self._eager: dict[str, str] = {}  # The name of each module that runs as Python, with the reason.
        self.own_stats = Stats()
        self._could_be_joint = True
        self._has_compared_shapes = False
        self._has_lazy_outputs = True
        self._has_warned = False
        self._was_redirected = False
        self._garbage = Garbage()
        self._first_forward = vars(module).get("forward")
        self._passes_at_forward = -1  # How many backward passes there had been by the latest forward with gradients.
        self.joint = JointPrograms(
            self, replace(options, memory=self.memory.total, plan=None), self.own_stats, fixed_layouts
        )
        self._written = replicas.Replicas({str(x.serial): x.parameter for x in self._weights if not x.is_split}, set())
        self._splits = [weight.is_split for weight in self._weights]
        self._hugging_face = HuggingFaceModels(module, self)
        for layer in module.modules():
            if layer is module or is_taken_over(layer):
                take_over_calls(layer, partial(self._call_directly, layer))
        _replicas.add(self)
        _watch_optimizers()

    weight_of = staticmethod(weights.weight_of)

    def averages_at_once(self, weight: Weight) -> bool:
        """Whether a program may average this weight's gradient itself: `.grad` holds no term of this rank's alone."""
        hook = hook_of(weight)
        return hook is not None and self in hook.modules and not has_own_gradient(weight)

    def __call__(self, args: Args, kwargs: Kwargs, synchronises: bool) -> Any:
        """Call the module. `synchronises` says whether its backward is to average gradients, unlike under `no_sync`."""
        if torch.is_grad_enabled():
            # Without room for a rank's own whole gradients, every backward averages them.
            if synchronises or not self.has_room_for_wholes:
                self.is_armed = True
            if not self.is_armed:
                self.memory.holds_own_gradients = True
            self._passes_at_forward = BackwardPass.count
        first = next_node_number()
        with self._calling():
            result = self.module(*args, **kwargs)
        if self._eager and torch.is_grad_enabled():
            outputs = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
            for output in outputs:
                if output.grad_fn is not None:
                    output.grad_fn.register_prehook(_begin_pass)
            if self.options.memory:
                self.memory.check(bytes_saved(first, outputs))
        return result

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Count a call, and take this thread's calls of modules for the length of the block."""
        self.own_stats.calls += 1
        self._garbage.collect()
        self._hugging_face.drop_repeated_hooks()
        with calls_going_to(self), ignoring_torch_compile():
            yield

    @not_compiled
    def _call_directly(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Take a call that bypasses the wrapper, as libraries make to evaluate. It is compiled if it cannot train."""
        is_plain = runs_uncompiled() or is_descending() or is_transformed() or is_being_recorded()
        is_plain = is_plain or self.traffic.job is not ledger.job or self._hugging_face.is_generating
        if is_plain or (torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters())):
            return call_past_overrides(module)(*args, **kwargs)
        with self._calling():
            return self.call_module(module, *args, **kwargs)

    @property
    def awaits_backward(self) -> bool:
        """Whether no backward has run since the latest forward with gradients."""
        return self._passes_at_forward == BackwardPass.count

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Take a call of the module or of a layer: run the joint program, this rank's own, or else Python."""
        send_calls_in_backward(module, self._call_in_backward)
        python = partial(self._run_as_python, module, args, kwargs)
        kind = module, kind_of(module, kwargs)
        if kind in self._untraced:
            return python()
        if module is self.module and self._is_redirected():
            self._eager.setdefault(self._names[module], "a trainer replaces its forward, to run other methods.")
            return python()
        unit = self._unit(module)
        try:
            if module is self.module and (result := self._run_jointly(unit, args, kwargs)) is not NOT_JOINT:
                return result
        except TraceError as error:
            if self.options.fullgraph:
                raise
            failure = error
        else:
            fall_back = partial(self._fall_back, unit.name, kind, python)
            return unit.dispatch(args, kwargs, None if self.options.fullgraph else fall_back)
        return self._fall_back(unit.name, kind, python, failure)

    def _is_redirected(self) -> bool:
        """Whether a library has put a function in place of `forward`, as Lightning does to run its steps.

        Such a module is tied to its trainer, which changes at every step, so none of its calls is worth a trace.
        """
        forward = vars(self.module).get("forward")
        if type(forward) is FunctionType and forward is not self._first_forward:
            self._was_redirected = True
        return self._was_redirected

    def forget_lazy_outputs(self) -> None:
        """Stop making outputs lazy. The caller has differentiated one, which needs a program that computes it."""
        self._has_lazy_outputs = False
        self._unit(self.module).programs.forget_lazy_outputs()  # type: ignore[attr-defined]

    def digest_of_whole_weights(self) -> list[bytes]:
        """Hash the whole weights that eager code has written to, perhaps with other values on each rank."""
        touched = (self.traffic.weights[int(serial)].parameter for serial in self._written.touched())
        return [digest_of_values(tensor) for tensor in touched if type(tensor) is not ShardedTensor]

    def layers(self) -> dict[str, CompiledUnit]:
        """Return the modules that have programs, by name."""
        return {unit.name: unit for unit in self._units.values()}

    def notice_differences(self) -> bool:
        """Return whether the ranks' weights may differ. Every rank must call this.

        They do if a weight that was sharded has become each rank's own, because the ranks wrote other values to it.
        """
        if any(was_split and not x.is_split for was_split, x in zip(self._splits, self._weights, strict=True)):
            self.may_differ = True
        return self.may_differ

    def make_whole(self) -> None:
        """Give each rank a whole copy of the state, as under plain DDP, so that they may differ. All must call this."""
        known = [optimizer for reference in self.optimizers if (optimizer := reference()) is not None]
        weights.make_whole(self.parameters, known, self.traffic.job)
        self.may_differ = True

    def stats(self) -> Stats:
        """Return the statistics of the joint programs, and of the own programs of the module and all its layers."""
        total = deepcopy(self.own_stats)
        for unit in self._units.values():
            own = unit.programs.stats
            total.traces += own.traces
            total.plans += own.plans
            total.programs += own.programs
            prefix = "" if unit.name == self._names[self.module] else f"{unit.name}: "
            total.reasons += [prefix + reason for reason in own.reasons]
        total.eager = [f"{name}: {reason}" for name, reason in self._eager.items()]
        return total

    def _run_jointly(self, unit: CompiledUnit, args: Args, kwargs: Kwargs) -> object:
        """Run the call as one program for all ranks and return its result, or else return `NOT_JOINT`."""
        programs, job = unit.programs, self.traffic.job
        is_wanted = job.size > 1 and self.is_armed and torch.is_grad_enabled() and not self.memory.holds_own_gradients
        if not is_wanted or not self._could_be_joint or self.notice_differences():
            return NOT_JOINT
        with one_at_a_time, interrupts.held():
            if not self._has_compared_shapes and type(self.options.dynamic) is not bool:
                self._has_compared_shapes = True
                if alone.all_ranks_come(("the first training call", self.number), FORWARD_SECONDS):
                    programs.traces.learn_from_peers(args, kwargs, lambda own: job.collect(lambda: own))
            call_state = CallState()
            call = programs.find(args, kwargs, programs.job(), call_state)
            programs.paths.note_guess(call.trace.captured.scalar_program.path)  # So that the rank's own run finds it.
            self._could_be_joint = not call.trace.captured.scalar_program.data_dependent
            if not self.joint.could_serve(call):
                return NOT_JOINT
            refuse_shared_memory(call, call.inputs())
            touched = [self.traffic.weights[int(serial)].parameter for serial in self._written.touched()]
            state = self.digest_of_whole_weights()
            result = self.joint.run(call._replace(python=PythonCall(programs.traces, args, kwargs)), state)
            if result is not NOT_JOINT:
                programs.traces.remember_call()
                replicas.mark_synced(touched)
                self._splits = [weight.is_split for weight in self._weights]
        for callback, callback_args, callback_kwargs in call_state.callbacks:
            callback(*callback_args, **callback_kwargs)
        return result

    def _unit(self, module: nn.Module) -> CompiledUnit:
        """Return this rank's own programs for the module or a layer. Layers that look alike share their programs."""
        if module not in self._units:
            own = weights_of(module, only_frozen=True)
            shared = self._shared.setdefault(repr((type(module), [(x.shape, x.dtype) for x in own])), Compilations())
            dynamic = self.options.dynamic
            options = replace(self.options, dynamic=dynamic if module is self.module or type(dynamic) is bool else None)
            layer = LayerContext(shared, partial(self.memory.budgets, own), partial(self.memory.room_to_keep, own))
            # Only a plan for the whole module knows whether there is room.
            programs = OwnPrograms(module, options, layer, self, module is self.module or self.has_room_for_wholes)
            programs.traces.has_lazy_outputs = module is self.module and self._has_lazy_outputs
            self._units[module] = CompiledUnit(programs, self._names.get(module, type(module).__name__))
        return self._units[module]

    def _fall_back(self, name: str, kind: Hashable, python: Callable[[], Any], error: TraceError) -> Any:
        """Run `python` after a trace has failed. If that succeeds, remember the reason, and warn the first time."""
        is_first = not self._has_warned
        is_new = name not in self._eager
        reason = reason_in(str(error))
        self._has_warned = True
        self._garbage.exists = True
        self._eager.setdefault(name, reason)
        try:
            result = python()
        except BaseException:  # A call that fails in eager too says nothing about the next.
            if is_new:
                del self._eager[name]
            self._has_warned = not is_first
            raise
        self._untraced.add(kind)
        if is_first and self.traffic.job.rank == 0:
            message = f"shardwise runs {name} as Python, around compiled modules, because {reason}"
            warnings.warn(
                f"{message}\nThat is right but slower. sw.stats(model).eager lists all that runs so.",
                stacklevel=user_stacklevel(),
            )
        return result

    def _run_as_python(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Run a module's own Python on whole weights. If memory is short, backward fetches those again."""
        first = next_node_number()
        with fetched_weights(module, self) as gathered:
            result = call_past_overrides(module)(*args, **kwargs)
        if gathered and not self.has_room_for_wholes:
            shard_saved_tensors(first, [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)], gathered, None)
        return result

    def _call_in_backward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with calls_going_to(self), ignoring_torch_compile():
            return self.call_module(module, *args, **kwargs)


def _begin_pass(grads: object) -> None:
    """A hook that notes the outer backward pass, before a checkpoint can begin one of its own inside it."""
    BackwardPass.current()


@cache
def _watch_optimizers() -> None:
    """Register the two hooks below, which run for every optimizer."""
    optimizers.before_steps.append(_before_step)
    optimizers.before_updates.append(_before_update)
    optimizers.install_optimizer_hooks()


def _before_step(optimizer: torch.optim.Optimizer) -> None:
    """Note which replicas the optimizer steps. Its state follows their layouts, so those can no longer change."""
    # With that optimizer, each rank steps only some parameters and broadcasts them, so it needs them whole.
    is_partitioned = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    for replica in _stepped_by(optimizer):
        replica.joint.may_move_weights = False
        if all(reference() is not optimizer for reference in replica.optimizers):
            replica.optimizers.append(weakref.ref(optimizer))
            if is_partitioned:
                replica.make_whole()


def _before_update(optimizer: torch.optim.Optimizer) -> None:
    """Notice if the optimizer is about to apply gradients that differ between the ranks."""
    if ledger.has_replicas and weights.unshard_if_gradients_differ(optimizer):
        for replica in _stepped_by(optimizer):
            replica.may_differ = True


def _stepped_by(optimizer: torch.optim.Optimizer) -> list[Replica]:
    """Return the replicas whose parameters the optimizer updates, in the same order on every rank."""
    if not ledger.has_replicas:
        return []
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    current = (replica for replica in _replicas if replica.traffic.job is ledger.job)
    own = (replica for replica in current if not stepped.isdisjoint(map(id, replica.parameters)))
    return sorted(own, key=lambda replica: replica.number)

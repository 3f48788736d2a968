"""`sw.DistributedDataParallel`: torch's interface, in front of the `Replica` that does the work.

A call of the wrapped module runs in one of three ways, which `replica.py` chooses from:

- as one program for all ranks, if they train on the same graph and shapes (`joint.py`);
- as a program of this rank's own, which fetches each sharded weight just before it is used (`own.py`);
- as Python around compiled layers, if it cannot be traced (`fetch.py`).

In the last two, `traffic.py` moves the weights and gradients. In all three, `averaging.py` makes each `.grad` the mean
of the ranks' at the end of backward.
"""

import copy
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from shardwise._torch import ddp
from shardwise._torch.dynamo import not_compiled
from shardwise.comm.job import current_job
from shardwise.compiler.options import SEARCH_SECONDS, Options, checked_options
from shardwise.errors import Error
from shardwise.frontend.call import runs_uncompiled
from shardwise.frontend.stats import Stats
from shardwise.quantised.parts import named_weights
from shardwise.runtime.ddp import weights
from shardwise.runtime.ddp.averaging import average
from shardwise.runtime.ddp.replica import Replica
from shardwise.runtime.fallback.run import CompiledUnit
from shardwise.source import user_stacklevel
from shardwise.tensor.gather import is_split
from shardwise.tensor.place import place
from shardwise.trees import leaves

# The keywords of `sw.compile` that the wrapper takes, with their defaults.
_KEYWORDS: dict[str, Any] = {
    "mesh": None,
    "backend": "inductor",
    "memory": None,
    "pins": None,
    "hardware": None,
    "plan": None,
    "search_seconds": SEARCH_SECONDS,
    "reduce_dtype": None,
    "dynamic": None,
    "optimizer": 2,
    "fullgraph": False,
}
# The arguments of torch's wrapper that ours cannot honour, with what to do instead.
_REFUSED = {
    "mixed_precision": "Use torch.autocast, and reduce_dtype= for the type in which gradients travel.",
    "device_mesh": "Leave it out. The planner chooses tensor parallelism by itself, and mesh= fixes the mesh's shape.",
    "delay_all_reduce_named_params": "Leave it out. Gradients are averaged as they come.",
}


@dataclass
class LaunchOptions:
    """The options that `shardwise run` was given, which apply to every module that the script wraps."""

    options: dict[str, Any] = field(default_factory=dict)
    pins: dict[str, str] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)  # The pins that have matched a parameter.
    names: list[str] = field(default_factory=list)  # The names of all wrapped parameters, if there are pins.
    has_wrapped: bool = False


launch_options = LaunchOptions()


class DistributedDataParallel(ddp.WithoutReducer, ddp.TorchDDP):
    """Like torch's wrapper, but the module is compiled, and its parameters, gradients and optimizer state are sharded.

    Each rank gets what the module gives for its own arguments, and gradients are the mean of the ranks'. It takes
    torch's arguments, and all keywords of `sw.compile` except `outputs`. By default, `optimizer` leaves room for one
    like Adam.
    """

    _replica: Replica | None = None  # None in a copy, which belongs to one rank.

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        chosen = _KEYWORDS | launch_options.options | {name: kwargs.pop(name) for name in _KEYWORDS if name in kwargs}
        bound = ddp.ARGUMENTS.bind(self, module, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        launch_options.has_wrapped = True
        group = given["process_group"]
        if group is not None and dist.get_world_size(group) != dist.get_world_size():
            message = (
                "shardwise shards only over all of a job's ranks, so torch's own wrapper serves this process group."
            )
            warnings.warn(message, stacklevel=user_stacklevel())
            self.__class__ = type("DistributedDataParallel", (type(self),), _TORCH_METHODS)
            ddp.TorchDDP.__init__(self, module, *args, **kwargs)
            return
        nn.Module.__init__(self)
        Joinable.__init__(self)
        self.parameters_to_ignore = ddp.names_to_ignore(module)
        _refuse_what_cannot_be_honoured(module, given, chosen["backend"])
        self.module = module
        self._replica = Replica(module, _options_for(module, chosen), current_job(), self.parameters_to_ignore)
        self._take_settings(given)
        if self._replica.traffic.job.size > 1:
            place([(buffer, None) for buffer in module.buffers() if is_split(buffer)], current_job())
            if given["init_sync"] and (given.get("forward_sync_buffers") is not None or self.broadcast_buffers):
                self._broadcast_buffers(0)
        if self.device_type != "cpu":  # Lightning wraps on a stream of its own, and never waits for that.
            torch.accelerator.current_stream(self.device).synchronize()

    def _take_settings(self, given: Mapping[str, Any]) -> None:
        """Set the public attributes of torch's wrapper, which libraries read, from its arguments."""
        self.device = next(self.module.parameters()).device
        self.device_type, ids = self.device.type, given["device_ids"]
        if ids and (self.device_type == "cpu" or len(ids) > 1):
            raise ValueError(
                f"device_ids names one GPU for a module that is on it, but is {ids} for a module on {self.device}"
            )
        devices = [torch.device(self.device_type, x) if type(x) is int else torch.device(x) for x in ids or ()]
        self.device_ids = [device.index for device in devices] or None
        self.output_device = self.device_ids[0] if self.device_ids else None
        synced = [given.get("forward_sync_buffers"), given["broadcast_buffers"], True]
        self.broadcast_buffers = next(choice for choice in synced if choice is not None)
        for name in ("dim", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"):
            setattr(self, name, given[name])
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._divides_by_all_ranks = True

    @property
    def process_group(self) -> Any:
        return vars(self).get("_own_group") or dist.group.WORLD

    @process_group.setter
    def process_group(self, group: Any) -> None:
        vars(self)["_own_group"] = group

    @property
    def reducer(self) -> Any:
        """Takes the place of torch's reducer, through which libraries ask that the next backward synchronise."""
        return vars(self).get("_own_reducer") or ddp.Reducer(lambda: setattr(self._replica, "is_armed", True))

    @reducer.setter
    def reducer(self, reducer: Any) -> None:
        vars(self)["_own_reducer"] = reducer

    @not_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if runs_uncompiled():
            raise Error("a compiled function calls a module that DistributedDataParallel wraps. Use one or the other.")
        if self.device_ids:
            args, kwargs = ddp.moved_to(torch.device(self.device_type, self.device_ids[0]), args, kwargs)
        synchronises = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self._replica is None:
            trains = synchronises and any(parameter.requires_grad for parameter in self.module.parameters())
            return _without_backward(self.module(*args, **kwargs), trains)
        Join.notify_join_context(self)
        if ddp.is_joining(self):
            self._meet_joined_ranks(has_inputs=True, synchronises=synchronises)
        elif self.require_forward_param_sync and self.broadcast_buffers:
            self._broadcast_buffers(0)
        result = self._replica(args, kwargs, synchronises)
        # A forward may itself switch that off, as Lightning's does when it has run backward.
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        return result

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Accept the hook that averages, as the wrapper does anyway. Any other raises an error."""
        name = getattr(hook, "__name__", str(hook))
        if name not in ("allreduce_hook", "BuiltinCommHookType.ALLREDUCE"):
            raise Error(
                f"the communication hook {name} works on DDP's buckets of whole gradients, which shardwise never has. "
                "To send gradients in 16 bits, pass reduce_dtype=torch.bfloat16, or give shardwise run --reduce-dtype "
                "bfloat16. For any other hook, start the script with torchrun."
            )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """Return the hook for torch's `Join`, which lets ranks have different numbers of batches."""
        self._divides_by_all_ranks = kwargs.get("divide_by_initial_world_size", True)
        return _JoinHook(self)

    def _meet_joined_ranks(self, has_inputs: bool, synchronises: bool) -> bool:
        """Inside a `Join`, tell the ranks who still has inputs. Returns whether the coming backward averages.

        Each forward calls this, and so does each rank that has run out of inputs, once for each of the others' steps.
        """
        assert self._replica is not None
        replica, job = self._replica, self._replica.traffic.job
        reports = job.collect(lambda: (synchronises, self.require_forward_param_sync) if has_inputs else None)
        active = [rank for rank, report in enumerate(reports) if report is not None]
        if len(active) < job.size and any(map(is_split, replica.parameters)):
            replica.make_whole()  # A rank that has run out no longer steps its shards.
        if len(active) < job.size:
            replica.may_differ = True
        replica.divisor = job.size if self._divides_by_all_ranks else len(active)
        averages, broadcasts = reports[active[-1]] or (False, False)
        if broadcasts and self.broadcast_buffers:
            self._broadcast_buffers(active[-1])
        return averages

    def _broadcast_buffers(self, rank: int) -> None:
        buffers = [buffer for name, buffer in self.module.named_buffers() if name not in self.parameters_to_ignore]
        if buffers and dist.is_initialized() and dist.get_world_size() > 1:
            ddp.broadcast(buffers, rank)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_replica"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedDataParallel":
        made = memo[id(self)] = object.__new__(type(self))
        made.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return made

    def __copy__(self) -> "DistributedDataParallel":
        made = object.__new__(type(self))
        vars(made).update(vars(self))
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as whichever class has torch's name at loading, so that the file needs no shardwise."""
        settings = self.module, self.device_ids, self.output_device, self.dim, self.broadcast_buffers
        return _ByName("torch.nn.parallel:DistributedDataParallel"), settings


# For a process group that is not the whole job, a subclass puts torch's own versions of these methods back.
_OVERRIDDEN_METHODS = (
    "forward",
    "register_comm_hook",
    "join_hook",
    *(name for name in vars(ddp.WithoutReducer) if name[1] != "_"),
)
_TORCH_METHODS = {name: getattr(ddp.TorchDDP, name) for name in _OVERRIDDEN_METHODS}


def shard_without_training(module: nn.Module, options: Mapping[str, Any]) -> None:
    """Shard a model that no wrapper gets, such as a reference model, and compile its calls without gradients.

    Every rank must call this. Pins that match none of its parameters are ignored.
    """
    if any(map(weights.is_averaged, module.parameters())):  # A wrapper has it.
        return
    chosen = _KEYWORDS | launch_options.options | dict(options) | {"plan": None}
    pins = chosen["pins"] or {}
    matches = weights.pins_of(named_weights(module, remove_duplicate=False), pins)
    chosen["pins"] = {pattern: pins[pattern] for pattern, names in matches.items() if names}
    Replica(module, _options_for(module, chosen), current_job(), set(), trains=False)  # The module keeps it alive.


def checked_keywords(options: Mapping[str, Any], who: str) -> dict[str, Any]:
    """Validate the wrapper's keywords for an adapter that makes it later, so that a mistake is reported early."""
    if unknown := sorted(options.keys() - _KEYWORDS.keys()):
        raise TypeError(f"{who} takes the keywords of sw.compile, but for outputs; got {', '.join(unknown)}")
    checked_options(outputs="whole", **_KEYWORDS | dict(options))
    return dict(options)


def layers_of(wrapper: object) -> dict[str, CompiledUnit]:
    """Return the modules inside a wrapper that have been compiled, by name, for `sw.stats`."""
    replica = getattr(wrapper, "_replica", None)
    return replica.layers() if replica else {}


def stats_of(wrapper: DistributedDataParallel) -> Stats:
    """Return what `sw.stats` shows for a wrapper."""
    return Stats() if wrapper._replica is None else wrapper._replica.stats()


class _JoinHook(JoinHook):
    """The hook for torch's `Join`: what a rank does once it has run out of inputs."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        assert wrapper._replica is not None
        self._wrapper, self._replica = wrapper, wrapper._replica

    def main_hook(self) -> None:
        """Take part in one step of the other ranks, with zeros for gradients."""
        if self._wrapper._meet_joined_ranks(has_inputs=False, synchronises=False):
            average([self._replica], has_joined=True)

    def post_hook(self, is_last_joiner: bool) -> None:
        """When all ranks have finished, give them the state of one that trained to the end."""
        replica, job = self._replica, self._replica.traffic.job
        last = max(rank for rank, is_last in enumerate(job.collect(lambda: is_last_joiner)) if is_last)
        replica.divisor = job.size
        whole = [parameter for parameter in replica.parameters if not is_split(parameter)]
        if job.size > 1 and whole:
            ddp.broadcast(whole, last)
        if self._wrapper.broadcast_buffers:
            self._wrapper._broadcast_buffers(last)


class _ByName:
    """A callable that is pickled as a look-up of `name`, so that loading finds whatever has that name then."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any) -> Any:
        return pkgutil.resolve_name(self._name)(*args)

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self._name,)


def _refuse_what_cannot_be_honoured(module: nn.Module, given: Mapping[str, Any], backend: str) -> None:
    for name, remedy in _REFUSED.items():
        if given.get(name) is not None:
            raise Error(f"sw.DistributedDataParallel cannot honour {name}=. {remedy}")
    if backend == "simulator":
        raise ValueError('a wrapped module needs real ranks, so its backend is "inductor" or "eager"')
    if any("__wrapped__" in vars(layer) for layer in module.modules()):
        raise Error("DistributedDataParallel is given a module that sw.compile has compiled. Use one or the other.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise RuntimeError("a module with lazy parameters cannot be wrapped. Call it once first, to give them shapes.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise RuntimeError("DistributedDataParallel is not needed for a module with no parameter that needs a gradient")


def _options_for(module: nn.Module, chosen: dict[str, Any]) -> Options:
    """Validate the keywords, and add those of the launcher's pins that match this module. Its own pins must match."""
    named = named_weights(module, remove_duplicate=False)
    own = chosen["pins"]
    for pattern, names in weights.pins_of(named, dict(own) if isinstance(own, Mapping) else {}).items():
        if not names:
            raise weights.unmatched(pattern, named)
    matching = {
        pattern: launch_options.pins[pattern]
        for pattern, names in weights.pins_of(named, launch_options.pins).items()
        if names
    }
    launch_options.matched.update(matching)
    if launch_options.pins:
        launch_options.names.extend(named)
    if own is None or isinstance(own, Mapping):  # Anything else is refused next.
        pins = matching | dict(own or {})
        chosen = chosen | {"pins": pins or None}
    return checked_options(outputs="whole", **chosen)


def _without_backward(result: Any, trains: bool) -> Any:
    """Return the result of a copied wrapper. If it `trains`, a backward through that result raises an error."""

    def refuse(grads: object) -> None:
        raise Error(
            "backward has reached a copy of a DistributedDataParallel, which no other rank knows of. To train a copy, "
            "copy the module and wrap that on every rank."
        )

    if trains:
        for output in leaves(result):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(refuse)
    return result

"""`sw.DistributedDataParallel`."""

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
from shardwise.compiler.options import SEARCH_SECONDS, checked_options
from shardwise.errors import Error
from shardwise.frontend.call import runs_plainly
from shardwise.frontend.stats import Stats
from shardwise.quantised.parts import (
    named_weights,
)
from shardwise.runtime.ddp import weights
from shardwise.runtime.ddp.averaging import average
from shardwise.runtime.ddp.replica import Replica
from shardwise.source import levels_to_the_caller
from shardwise.tensor.gather import is_split
from shardwise.tensor.place import place
from shardwise.trees import leaves

_KEYWORDS: dict[str, Any] = {
    "mesh": None,
    "backend": "inductor",
    "memory": None,
    "pins": None,
    "hardware": None,
    "plan": None,
}
_KEYWORDS |= {
    "search_seconds": SEARCH_SECONDS,
    "reduce_dtype": None,
    "dynamic": None,
    "optimizer": 2,
    "fullgraph": False,
}
_REFUSED = {
    "mixed_precision": "Use torch.autocast, and reduce_dtype= for the type in which gradients travel.",
    "device_mesh": "Leave it out. The planner chooses tensor parallelism by itself, and mesh= fixes the mesh's shape.",
    "delay_all_reduce_named_params": "Leave it out. Gradients are averaged as they come.",
}


@dataclass
class Launched:
    """What `shardwise run` has been told, for every module that the script wraps."""

    options: dict[str, Any] = field(default_factory=dict)
    pins: dict[str, str] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)  # The pins that have matched a parameter.
    names: list[str] = field(default_factory=list)  # Of all wrapped parameters.
    has_wrapped: bool = False


launched = Launched()


class DistributedDataParallel(ddp.WithoutReducer, ddp.TorchDDP):
    """Torch's wrapper, with the module compiled and its parameters, gradients and optimizer state sharded.

    Each rank gets what the module gives for its own arguments, and gradients are the mean of the ranks'. It takes
    torch's arguments, and the keywords of `sw.compile` but for `outputs`. `optimizer` is by default one like Adam.
    """

    _replica: Replica | None = None  # None in a copy, which belongs to one rank.

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        chosen = _KEYWORDS | launched.options | {name: kwargs.pop(name) for name in _KEYWORDS if name in kwargs}
        bound = ddp.ARGUMENTS.bind(self, module, *args, **kwargs)
        bound.apply_defaults()
        given, launched.has_wrapped = bound.arguments, True
        group = given["process_group"]
        if group is not None and dist.get_world_size(group) != dist.get_world_size():
            message = (
                "shardwise shards only over all of a job's ranks, so torch's own wrapper serves this process group."
            )
            warnings.warn(message, stacklevel=levels_to_the_caller())
            self.__class__ = type("DistributedDataParallel", (type(self),), _TORCHS_OWN)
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
        self.device = next(self.module.parameters()).device
        self.device_type, ids = self.device.type, given["device_ids"]
        if ids and (self.device_type == "cpu" or len(ids) > 1):
            raise ValueError(
                f"device_ids names one GPU for a module that is on it, but is {ids} for a module on {self.device}"
            )
        self.device_ids = (
            [torch.device(self.device_type, x).index if type(x) is int else torch.device(x).index for x in ids]
            if ids
            else None
        )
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
        return vars(self).get("_own_reducer") or ddp.Reducer(lambda: setattr(self._replica, "is_armed", True))

    @reducer.setter
    def reducer(self, reducer: Any) -> None:
        vars(self)["_own_reducer"] = reducer

    @not_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if runs_plainly():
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
        """Only the hook that averages, as the wrapper does anyway, can be honoured."""
        name = getattr(hook, "__name__", str(hook))
        if name not in ("allreduce_hook", "BuiltinCommHookType.ALLREDUCE"):
            raise Error(
                f"the communication hook {name} works on DDP's buckets of whole gradients, which shardwise never has. "
                "To send gradients in 16 bits, pass reduce_dtype=torch.bfloat16, or give shardwise run --reduce-dtype "
                "bfloat16. For any other hook, start the script with torchrun."
            )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._divides_by_all_ranks = kwargs.get("divide_by_initial_world_size", True)
        return _Joined(self)

    def _meet_joined_ranks(self, has_inputs: bool, synchronises: bool) -> bool:
        """Each forward in a `Join` does this, as does each rank that has run out. Says whether backward averages."""
        assert self._replica is not None
        replica, job = self._replica, self._replica.traffic.job
        reports = job.collect(lambda: (synchronises, self.require_forward_param_sync) if has_inputs else None)
        active = [rank for rank, report in enumerate(reports) if report is not None]
        if len(active) < job.size and any(map(is_split, replica.parameters)):
            replica.make_whole()  # A rank that has run out no longer steps its shards.
        replica.may_differ |= len(active) < job.size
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
        """As whichever class has torch's name when it is loaded, so that the file needs no shardwise."""
        settings = self.module, self.device_ids, self.output_device, self.dim, self.broadcast_buffers
        return _ByName("torch.nn.parallel:DistributedDataParallel"), settings


_OWN_METHODS = (
    "forward",
    "register_comm_hook",
    "join_hook",
    *(name for name in vars(ddp.WithoutReducer) if name[1] != "_"),
)
_TORCHS_OWN = {name: getattr(ddp.TorchDDP, name) for name in _OWN_METHODS}


def shard_without_training(module: nn.Module, options: Mapping[str, Any]) -> None:
    """For a model that no wrapper gets, such as a reference model. Every rank calls this.

    Its calls without gradients are compiled. Of the pins, those that match count.
    """
    if any(map(weights.is_averaged, module.parameters())):  # A wrapper has it.
        return
    chosen = _KEYWORDS | launched.options | dict(options) | {"plan": None}
    pins = chosen["pins"] or {}
    matches = weights.pins_of(named_weights(module, remove_duplicate=False), pins)
    chosen["pins"] = {pattern: pins[pattern] for pattern, names in matches.items() if names}
    Replica(module, _options_for(module, chosen), current_job(), set(), trains=False)  # The module keeps it alive.


def checked_keywords(options: Mapping[str, Any], who: str) -> dict[str, Any]:
    """For an adapter that makes the wrapper later, so that a mistake is found where it was made."""
    if unknown := sorted(options.keys() - _KEYWORDS.keys()):
        raise TypeError(f"{who} takes the keywords of sw.compile, but for outputs; got {', '.join(unknown)}")
    checked_options(outputs="whole", **_KEYWORDS | dict(options))
    return dict(options)


def layers_of(wrapper: object) -> dict[str, Any]:
    """By name, the modules that have been compiled, for `sw.stats`."""
    return replica.layers() if (replica := getattr(wrapper, "_replica", None)) else {}


def stats_of(wrapper: DistributedDataParallel) -> Stats:
    return Stats() if wrapper._replica is None else wrapper._replica.stats()


class _Joined(JoinHook):
    """What a rank does once it has run out of inputs."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        assert wrapper._replica is not None
        self._wrapper, self._replica = wrapper, wrapper._replica

    def main_hook(self) -> None:
        if self._wrapper._meet_joined_ranks(has_inputs=False, synchronises=False):
            average([self._replica], has_joined=True)

    def post_hook(self, is_last_joiner: bool) -> None:
        replica, job = self._replica, self._replica.traffic.job
        last = max(rank for rank, is_last in enumerate(job.collect(lambda: is_last_joiner)) if is_last)
        replica.divisor = job.size
        if job.size > 1 and (whole := [parameter for parameter in replica.parameters if not is_split(parameter)]):
            ddp.broadcast(whole, last)
        if self._wrapper.broadcast_buffers:
            self._wrapper._broadcast_buffers(last)


class _ByName:
    """In a pickle, it stands for the object of that name."""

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


def _options_for(module: nn.Module, chosen: dict[str, Any]) -> Any:
    named = named_weights(module, remove_duplicate=False)
    own = chosen["pins"]
    for pattern, names in weights.pins_of(named, dict(own) if isinstance(own, Mapping) else {}).items():
        if not names:
            raise weights.unmatched(pattern, named)
    matching = {
        pattern: launched.pins[pattern] for pattern, names in weights.pins_of(named, launched.pins).items() if names
    }
    launched.matched.update(matching)
    launched.names += named if launched.pins else ()
    if own is None or isinstance(own, Mapping):  # Anything else is refused next.
        chosen = chosen | {"pins": matching | dict(own or {}) or None}
    return checked_options(outputs="whole", **chosen)


def _without_backward(result: Any, trains: bool) -> Any:
    def refuse(grads: object) -> None:
        raise Error(
            "backward has reached a copy of a DistributedDataParallel, which no other rank knows of. To train a copy, "
            "copy the module and wrap that on every rank."
        )

    for output in leaves(result) if trains else ():
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.grad_fn.register_prehook(refuse)
    return result

"""A wrapped module's parameters: sharding them, and making them whole again if the ranks' values come to differ.

Under DDP each rank has its own copy of the weights, and a script may let those drift apart. Shards cannot represent
that, so such weights go back to being whole on every rank.
"""

import difflib
import fnmatch
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch.autograd import set_own_hook
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job
from shardwise.compiler.options import Options
from shardwise.errors import PlanError
from shardwise.frontend.guards.kinds import why_untraceable
from shardwise.ir.layout.text import parse_layout
from shardwise.quantised.parts import payload_of
from shardwise.runtime.ddp.averaging import Averaged, GradientHook, has_own_gradient, hook_of
from shardwise.runtime.ddp.traffic import Traffic, Weight
from shardwise.tensor.agreement import agree_on
from shardwise.tensor.aliases import overlapping
from shardwise.tensor.ledger import ledger, section
from shardwise.tensor.place import place
from shardwise.tensor.recipes import digest_of_values
from shardwise.tensor.sharded import ShardedTensor, placement_of
from shardwise.tensor.shards import Placement
from shardwise.tensor.unplanned import placement_of_weight

_weights = WeakIdKeyDictionary()
_STEP = token_of("the optimizer's step")


def weight_of(tensor: object) -> Weight | None:
    """Return the tensor's `Weight`, if it is a parameter of a module that was wrapped in the current job."""
    weight: Weight | None = _weights.get(tensor) if isinstance(tensor, Tensor) else None
    return weight if weight is not None and weight.traffic.job is ledger.job else None


def pins_of(named: dict[str, Tensor], pins: dict[str, str]) -> dict[str, list[str]]:
    """Return the names that each pin matches, with or without the wrapper's prefix `module.`."""

    def matches(name: str, pattern: str) -> bool:
        return any(each == pattern or fnmatch.fnmatchcase(each, pattern) for each in (name, f"module.{name}"))

    return {pattern: [name for name in named if matches(name, pattern)] for pattern in pins}


def unmatched(pattern: str, names: Iterable[str]) -> PlanError:
    """Return the error for a pin that matches none of the names."""
    nearest = difflib.get_close_matches(pattern, list(names), n=4, cutoff=0) or ["(there are none)"]
    return PlanError(f"the pin {pattern!r} matches no parameter. The nearest names are {', '.join(nearest)}.")


def shard(module: nn.Module, named: dict[str, Tensor], options: Options, job: Job, keeps_frozen: bool) -> set[int]:
    """Give the parameters rank 0's values, and shard them. Every rank must call this.

    Returns the ids of those whose layouts no later plan may change. With `keeps_frozen`, frozen weights stay whole
    unless they are pinned.
    """
    agree_on({name: f"{x.dtype}{list(x.shape)}" for name, x in named.items()}, "the module to wrap", job)
    sparse = [
        layer.weight
        for layer in module.modules()
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.sparse
    ]
    # The ids of the parameters that must stay whole.
    wholes = {*map(id, sparse), *map(id, overlapping(list(named.values())))}
    wholes |= {id(x) for x in named.values() if why_untraceable(x) or x.is_complex()}
    layouts = {name: options.pins[pattern] for pattern, names in pins_of(named, options.pins).items() for name in names}
    if options.plan:
        layouts |= {name: text for name, text in options.plan.layouts.items() if name in named}
    wanted: dict[int, tuple[Tensor, Placement | None]] = {}
    for name, tensor in named.items():
        if name in layouts and id(tensor) not in wholes:
            wanted[id(tensor)] = tensor, _pinned_placement(name, tensor, layouts[name], options, job)
        elif id(tensor) not in wanted and not why_untraceable(tensor):
            placement = placement_of(tensor) or placement_of_weight(tensor, job.size)
            is_whole = id(tensor) in wholes or (keeps_frozen and not tensor.requires_grad)
            wanted[id(tensor)] = tensor, None if is_whole else placement
    place(list(wanted.values()), job)
    return wholes | {id(named[name]) for name in layouts}


def adopt(parameter: Tensor, traffic: Traffic, options: Options) -> Weight:
    """Return the parameter's `Weight`, making one if need be. Every rank must pass its parameters in the same order."""
    if (weight := weight_of(parameter)) is None:
        weight = _weights[parameter] = Weight(parameter, traffic)
    weight.reduce_dtype = options.reduce_dtype
    return weight


def average_for(weight: Weight, module: Averaged) -> None:
    """Make any backward that reaches this weight count as a backward of that wrapped module."""
    hook = hook_of(weight)
    if hook is None or hook.weight is not weight:
        hook = GradientHook(weight)
        set_own_hook(weight.parameter, hook)
    hook.modules.add(module)


def is_averaged(parameter: Tensor) -> bool:
    """Whether some wrapper averages this parameter's gradients."""
    weight = weight_of(parameter)
    return weight is not None and (hook := hook_of(weight)) is not None and bool(hook.modules)


def is_too_large_to_hold(tensors: Iterable[object]) -> bool:
    """Whether some of the tensors are sharded, and a rank is not known to have room for whole copies."""
    tensors = (payload_of(tensor) if isinstance(tensor, Tensor) else tensor for tensor in tensors)
    found = (weight_of(tensor) for tensor in tensors if type(tensor) is ShardedTensor)
    return any(weight is None or not weight.has_room_for_wholes for weight in found)


def make_whole(parameters: list[Tensor], optimizers: Iterable[torch.optim.Optimizer], job: Job) -> None:
    """Give each rank its own whole copy of the parameters, their gradients and their optimizer state.

    Every rank must call this.
    """
    state = [x for optimizer in optimizers for p in parameters for x in optimizer.state.get(p, {}).values()]
    tensors = [*parameters, *(parameter.grad for parameter in parameters), *state]
    section("the making whole of a module", job).close()
    # Each reads alone, since some ranks may have dropped a gradient that others still have.
    entries = [entry for x in tensors if type(x) is ShardedTensor and (entry := ledger.entry_of(x.local))]
    job.collect(lambda: ledger.make_private(entries))


def unshard_if_gradients_differ(optimizer: torch.optim.Optimizer) -> bool:
    """Before an optimizer's step, make the weights whole whose gradients were never averaged, and differ.

    Returns whether the ranks' weights may be about to differ.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # A copy of a wrapped module, which a rank trains by itself, becomes that rank's own.
    copies = [x for x in parameters if type(x) is ShardedTensor and weight_of(x) is None and type(x.grad) is Tensor]
    ledger.make_private([entry for x in copies if x.serial is None and (entry := ledger.entry_of(x.local))])
    weights = [weight for parameter in parameters if (weight := weight_of(parameter)) is not None]
    own = [weight for weight in weights if has_own_gradient(weight)]
    if not any(weight.is_split for weight in weights):
        return bool(own)
    job = weights[0].traffic.job
    if not any(job.agree(_STEP, lambda: {"this is": "the optimizer's step"}, "the optimizer's step", len(own))):
        return False
    digests = job.collect(lambda: {x.serial: digest_of_values(x.parameter.grad.to_dense()) for x in own})
    differing = [x.parameter for x in weights if len({each.get(x.serial) for each in digests}) > 1]
    if differing:
        make_whole(differing, [optimizer], job)
    return bool(differing)


def _pinned_placement(name: str, tensor: Tensor, text: str, options: Options, job: Job) -> Placement | None:
    mesh = options.meshes(job.size)[0]
    try:
        return Placement.of(mesh, parse_layout(text, tuple(tensor.shape), mesh))
    except ValueError as error:
        raise PlanError(f"the pin {text!r} does not fit {name}: {error}") from None

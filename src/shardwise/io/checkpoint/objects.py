"""The objects that can be saved: how to get their state, and how to give it back.

An object is what the user passes to `sw.save` or `sw.load` under one keyword. It may be anything with `state_dict` and
`load_state_dict`, a generator, or a plain value such as a number, a tensor or a dict.
"""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from shardwise.comm.job import current_job
from shardwise.io.checkpoint.composites import flatten_composites, repack_weights, unflatten_composites, unpack_weights
from shardwise.io.checkpoint.trees import map_tree
from shardwise.quantised.parts import named_parts, prepare_layer, weights_of
from shardwise.tensor.optimizers import fill_meta_state, install_optimizer_hooks
from shardwise.tensor.regions import RegionTensor, mark_optimizer_regions, region_of, unwrap_region, wrap_region
from shardwise.tensor.sharded import ShardedView
from shardwise.tensor.unplanned import share_of

# Two of the kinds that `kind_of` returns. Checkpoints store these strings.
PLAIN, OBJECT = "plain value", "object"
OPTIM_CLASSES = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


def unwrapped(obj: object) -> Any:
    """Return the original of a module that `sw.compile` has wrapped, or any other object itself."""
    return vars(obj).get("__wrapped__", obj) if isinstance(obj, torch.nn.Module) else obj


def has_state(obj: object) -> bool:
    """Whether the object is saved through its state, and not as a plain value."""
    methods = (getattr(obj, name, None) for name in ("state_dict", "load_state_dict"))
    return isinstance(obj, torch.Generator) or (all(map(callable, methods)) and not isinstance(obj, type))


def state_of(obj: object) -> Any:
    """Return the object's state as a checkpoint holds it.

    Every tensor has its whole shape, even where a rank holds only a box of an embedding table.
    """
    for optimizer in optimizers_of(obj).values():
        fill_meta_state(optimizer)
        mark_optimizer_regions(optimizer)
    may_densify = isinstance(obj, torch.optim.SGD)  # A table's momentum is sparse, but SGD can resume from dense.

    def savable(_: object, leaf: object) -> Any:
        leaf = unwrap_region(leaf)
        if may_densify and isinstance(leaf, torch.Tensor) and leaf.is_sparse:
            dense, region = leaf.to_dense(), region_of(leaf)
            return dense if region is None else RegionTensor(dense, region)
        if isinstance(leaf, ShardedView) and has_state(obj):  # A view has no shards of its own, but a copy has.
            return share_of(leaf.whole("a checkpoint"), current_job())
        return wrap_region(leaf)

    return map_tree(_own_state(obj), (), savable)


def _own_state(obj: Any) -> Any:
    if isinstance(obj, torch.nn.Module):
        return unpack_weights(module_state(obj))
    if isinstance(obj, torch.Generator):
        return {"state": obj.get_state()}
    return flatten_composites(obj.state_dict() if has_state(obj) else obj)


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """Return the module's state dict, with the parameters themselves so that ties show.

    If the module has a `state_dict` of its own that lacks `keep_vars`, the tensors are whatever that returns.
    """
    for layer in module.modules():
        prepare_layer(layer)
    options = {}
    with suppress(TypeError):
        inspect.signature(module.state_dict).bind(keep_vars=True)
        options["keep_vars"] = True
    return module.state_dict(**options)  # type: ignore[call-overload]


def common_tensors(obj: object) -> list[torch.Tensor]:
    """Return the object's tensors of which the job has one copy: weights, buffers and optimizer state.

    A compiled call would make these the same on all ranks, so they are not saved for each rank.
    """
    found: list[torch.Tensor] = []

    def add_if_tensor(_: object, leaf: object) -> None:
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)

    if isinstance(obj, torch.nn.Module):
        found += weights_of(obj)
        found += named_parts(obj.named_buffers()).values()
    for optimizer in optimizers_of(obj).values():
        for state in optimizer.state.values():
            map_tree(flatten_composites(state), (), add_if_tensor)
    return found


def set_state(obj: Any, state: Any) -> None:
    """Give the object a state in the form that `state_of` returns. A dict or a list is updated in place."""
    state = map_tree(state, (), lambda _, leaf: unwrap_region(leaf))
    state = repack_weights(state, obj) if isinstance(obj, torch.nn.Module) else unflatten_composites(state)
    if isinstance(obj, torch.optim.SGD):
        install_optimizer_hooks()  # Its next step may need the momentum sparse again.
    if isinstance(obj, torch.Generator):
        obj.set_state(state["state"])
    elif has_state(obj):
        obj.load_state_dict(state)
    elif isinstance(obj, dict):
        obj.update(state)
    elif isinstance(obj, list):
        obj[:] = state


def kind_of(obj: object) -> str:
    """Return the kind of object that a checkpoint records.

    An optimizer or a scheduler goes by its class in torch.optim, since each would silently accept another's state.
    """
    if isinstance(obj, OPTIM_CLASSES):
        own = (kind for kind in type(obj).__mro__ if kind.__module__.startswith("torch.optim"))
        return next((kind for kind in own if kind not in OPTIM_CLASSES), type(obj)).__name__
    if isinstance(obj, torch.nn.Module):
        return "module"
    return OBJECT if has_state(obj) else PLAIN


def optimizers_of(obj: Any) -> dict[tuple[str, ...], torch.optim.Optimizer]:
    """Return the optimizers in an object, by the path of their state within the object's.

    That is the object itself if it is an optimizer, and for a program from `sw.load_program` the ones that it lists.
    """
    if isinstance(obj, torch.optim.Optimizer):
        return {(): obj}
    named = obj.named_state() if hasattr(type(obj), "named_state") else {}
    return {(name,): part for name, part in named.items() if isinstance(part, torch.optim.Optimizer)}


def parameter_shapes(optimizer: torch.optim.Optimizer) -> list[list[list[int]]]:
    """Return the whole shape of each parameter, in a list for each group."""
    return [[list(wrap_region(parameter).shape) for parameter in group["params"]] for group in optimizer.param_groups]


def device_of(leaves: Iterable[Any]) -> torch.device:
    """Return the first GPU that any of the tensors is on, or else the CPU. Its generator is saved with them."""
    devices = (leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))

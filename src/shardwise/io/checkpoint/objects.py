"""The things that can be saved: how to get their state, and how to give it back."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from shardwise.comm.job import current_job
from shardwise.io.checkpoint.composites import flattened, unflattened, with_parts_of_weights, without_parts_of_weights
from shardwise.io.checkpoint.trees import map_tree
from shardwise.quantised.parts import named_parts, prepare_layer, weights_of
from shardwise.tensor.optimizers import fill_meta_state, serve_optimizers
from shardwise.tensor.regions import Outline, held_part, mark_state, outlined, region_of
from shardwise.tensor.sharded import ShardedView
from shardwise.tensor.unplanned import share_of

PLAIN, OBJECT = "plain value", "object"
OF_TORCH_OPTIM = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


def unwrapped(thing: object) -> Any:
    """A compiled module stands for the original."""
    return vars(thing).get("__wrapped__", thing) if isinstance(thing, torch.nn.Module) else thing


def has_state(thing: object) -> bool:
    methods = (getattr(thing, name, None) for name in ("state_dict", "load_state_dict"))
    return isinstance(thing, torch.Generator) or (all(map(callable, methods)) and not isinstance(thing, type))


def state_of(thing: object) -> Any:
    """With whole shapes, also where a rank holds only a box of an embedding table."""
    for optimizer in optimizers_of(thing).values():
        fill_meta_state(optimizer)
        mark_state(optimizer)
    may_densify = isinstance(thing, torch.optim.SGD)  # A table's momentum is sparse, and SGD goes on from a dense one.

    def savable(_: object, leaf: object) -> Any:
        leaf = held_part(leaf)
        if may_densify and isinstance(leaf, torch.Tensor) and leaf.is_sparse:
            return leaf.to_dense() if (region := region_of(leaf)) is None else Outline(leaf.to_dense(), region)
        if isinstance(leaf, ShardedView) and has_state(thing):  # It has no boxes of its own, but a copy has.
            return share_of(leaf.whole("a checkpoint"), current_job())
        return outlined(leaf)

    return map_tree(_own_state(thing), (), savable)


def _own_state(thing: Any) -> Any:
    if isinstance(thing, torch.nn.Module):
        return with_parts_of_weights(module_state(thing))
    if isinstance(thing, torch.Generator):
        return {"state": thing.get_state()}
    return flattened(thing.state_dict() if has_state(thing) else thing)


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """With the tensors themselves, so that ties show, unless its own `state_dict` has no such option."""
    for layer in module.modules():
        prepare_layer(layer)
    options = {}
    with suppress(TypeError):
        inspect.signature(module.state_dict).bind(keep_vars=True)
        options["keep_vars"] = True
    return module.state_dict(**options)  # type: ignore[call-overload]


def common_tensors(thing: object) -> list[torch.Tensor]:
    """Those that a compiled call would make the same on all ranks."""
    found = (
        [*weights_of(thing), *named_parts(thing.named_buffers()).values()] if isinstance(thing, torch.nn.Module) else []
    )
    for optimizer in optimizers_of(thing).values():
        for state in optimizer.state.values():
            map_tree(
                flattened(state), (), lambda _, leaf: found.append(leaf) if isinstance(leaf, torch.Tensor) else None
            )
    return found


def set_state(thing: Any, state: Any) -> None:
    state = map_tree(state, (), lambda _, leaf: held_part(leaf))
    state = without_parts_of_weights(state, thing) if isinstance(thing, torch.nn.Module) else unflattened(state)
    if isinstance(thing, torch.optim.SGD):
        serve_optimizers()  # Its next step may need the momentum sparse again.
    if isinstance(thing, torch.Generator):
        thing.set_state(state["state"])
    elif has_state(thing):
        thing.load_state_dict(state)
    elif isinstance(thing, dict):
        thing.update(state)
    elif isinstance(thing, list):
        thing[:] = state


def kind_of(thing: object) -> str:
    """Optimizers and schedulers go by their class in torch.optim, since each would silently take another's state."""
    if isinstance(thing, OF_TORCH_OPTIM):
        own = (kind for kind in type(thing).__mro__ if kind.__module__.startswith("torch.optim"))
        return next((kind for kind in own if kind not in OF_TORCH_OPTIM), type(thing)).__name__
    return "module" if isinstance(thing, torch.nn.Module) else OBJECT if has_state(thing) else PLAIN


def optimizers_of(thing: Any) -> dict[tuple[str, ...], torch.optim.Optimizer]:
    """By where their state lies within the thing's. A loaded program lists its own."""
    if isinstance(thing, torch.optim.Optimizer):
        return {(): thing}
    named = thing.named_state() if hasattr(type(thing), "named_state") else {}
    return {(name,): part for name, part in named.items() if isinstance(part, torch.optim.Optimizer)}


def parameter_shapes(optimizer: torch.optim.Optimizer) -> list[list[list[int]]]:
    return [[list(outlined(parameter).shape) for parameter in group["params"]] for group in optimizer.param_groups]


def device_of(leaves: Iterable[Any]) -> torch.device:
    """The device whose random numbers belong to this state."""
    devices = (leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))

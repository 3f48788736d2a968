"""Giving values to a model that was built on the meta device, by running its own initialisers."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.tracing import MODULE_BUFFERS, MODULE_PARAMETERS
from shardwise.comm.job import current_job
from shardwise.errors import CaptureError
from shardwise.state.agreement import agree_on
from shardwise.state.on_demand import Draft, OnDemand, Workbench, rank_0s_random_numbers, stand_in
from shardwise.state.provisional import default_device
from shardwise.state.sharded import replace_contents

Initializer = Callable[[nn.Module], Any]


def materialize(
    model: nn.Module, init: Initializer | None = None, *, device: torch.device | str | None = None
) -> nn.Module:
    """Initialise the tensors of `model` that are on the meta device, in place. Each rank keeps only its share.

    The first call of a compiled function does this by itself. The values follow rank 0's `torch.manual_seed`, and are
    the same on every mesh. Every rank must call it.

    Args:
        model: Its modules' `reset_parameters()` run, children first, then `_init_weights(module)` of the nearest
            module around them, as Hugging Face models have, or their `init_weights()`. Tensors with values keep them.
        init: Called last on every module, as by `model.apply`.
        device: Where the tensors go. By default, torch's default device.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"materialize takes a module, not {type(model).__name__}")
    fill_modules({"": model}, default_device() if device is None else torch.device(device), init)
    return model


def fill_state(modules: dict[str, nn.Module], tensors: Iterable[Any]) -> None:
    """Before a compiled call: put its modules' meta tensors on the device of its other tensors."""
    devices = (tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta"))
    fill_modules(modules, next(devices, default_device()))


@dataclass
class _Slot:
    """A place where a module holds a tensor. A tied tensor has several."""

    name: str
    module: nn.Module
    holder: dict[str, Any]
    key: str
    tensor: Tensor


def fill_modules(
    modules: dict[str, nn.Module], device: torch.device, init: Initializer | None = None, *, must_fill_all: bool = True
) -> None:
    """`modules` lists outer ones first. If a tensor stays unset, nothing changes, or else it is left on meta."""
    roots = _roots(modules)
    slots = list(_slots(roots))
    wanted = [slot for slot in slots if slot.tensor.is_meta]
    if not wanted:
        return
    job = current_job()
    facts = {slot.name: f"{slot.tensor.dtype}{list(slot.tensor.shape)} on the meta device" for slot in wanted}
    agree_on(facts, "what to initialise", job)
    with torch.inference_mode(False), torch.no_grad():
        with job.busy(), rank_0s_random_numbers(job, device):
            shares = _run_initializers(roots, slots, Workbench(job, device), init)
        filled: dict[int, tuple[Tensor, Tensor]] = {}
        for slot, share in zip(wanted, shares, strict=True):
            if share is not None:  # Of the modules that share a tensor, the first decides.
                filled.setdefault(id(slot.tensor), (slot.tensor, share))
        if must_fill_all and (unset := [slot for slot in wanted if id(slot.tensor) not in filled]):
            raise CaptureError(_unset_message(unset))
        for tensor, contents in filled.values():
            replace_contents(tensor, contents)


def _run_initializers(
    roots: dict[str, nn.Module], slots: list[_Slot], bench: Workbench, init: Initializer | None
) -> list[Tensor | None]:
    """The share of each slot on meta. The modules hold stand-ins meanwhile, and their own tensors afterwards."""
    drafts = [Draft(slot.tensor, bench, None if slot.tensor.is_meta else slot.tensor) for slot in slots]
    unfilled = {id(slot.module) for slot in slots if slot.tensor.is_meta}
    seen: dict[int, bool] = {}

    def visit(module: nn.Module, from_outside: list[Initializer]) -> bool:
        if id(module) not in seen:
            inherited = _methods(module, ["_init_weights"], module) or from_outside
            seen[id(module)] = any([id(module) in unfilled, *(visit(child, inherited) for child in module.children())])
            if seen[id(module)]:
                for method in _methods(module, ["reset_parameters", "_reset_parameters"]):
                    method()
                for function in inherited:
                    function(module)
                # In Hugging Face models it only repeats the above, and ties weights anew.
                for method in () if hasattr(module, "base_model_prefix") else _methods(module, ["init_weights"]):
                    method()
                if init is not None:
                    init(module)
        return seen[id(module)]

    try:
        for slot, draft in zip(slots, drafts, strict=True):
            slot.holder[slot.key] = stand_in(slot.tensor, draft)
        with bench.device:
            for root in roots.values():
                visit(root, [])
        return [_share_in(slot, bench) for slot in slots if slot.tensor.is_meta]
    finally:
        for slot in slots:
            slot.holder[slot.key] = slot.tensor


def _share_in(slot: _Slot, bench: Workbench) -> Tensor | None:
    """None unless an initialiser wrote all of the tensor, or assigned a new one."""
    held = getattr(slot.module, slot.key, None)
    if not isinstance(held, Tensor) or held.is_meta:
        return None
    if held.shape != slot.tensor.shape:
        raise CaptureError(f"initialising {slot.name} changed its shape, {list(slot.tensor.shape)}. Write into it.")
    if isinstance(held, OnDemand):
        draft = held.draft
    else:
        draft = Draft(held, bench)
        draft.assign(held.detach().clone())
    if not held.numel():
        draft.opened([])
    share = draft.put_away()
    return share.detach().to(slot.tensor.dtype) if share is not None and draft.is_set else None


def _methods(module: nn.Module, names: list[str], *args: Any) -> list[Any]:
    """Those of the module's own class that can be called with `args`. Wrappers forward other attributes."""
    found = []
    for method in (getattr(module, name) for name in names if callable(getattr(type(module), name, None))):
        try:
            inspect.signature(method).bind(*args)
        except TypeError:
            continue
        found.append(method)
    return found


def _roots(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    plain = {name: vars(module).get("__wrapped__", module) for name, module in modules.items()}
    children = {id(child) for module in plain.values() for child in module.children()}
    return {name: module for name, module in plain.items() if id(module) not in children}


def _slots(roots: dict[str, nn.Module]) -> Iterator[_Slot]:
    seen: set[int] = set()
    for prefix, root in roots.items():
        for path, module in root.named_modules(prefix=prefix):
            own = vars(module)
            for holder in (own[MODULE_PARAMETERS], own[MODULE_BUFFERS], own):
                if id(holder) not in seen:  # A compiled module has the original's holders.
                    seen.add(id(holder))
                    for key, value in holder.items():
                        if isinstance(value, Tensor) and value.is_leaf and not nn.parameter.is_lazy(value):
                            yield _Slot(f"{path}.{key}" if path else key, module, holder, key, value)


def _unset_message(unset: list[_Slot]) -> str:
    first, others = unset[0], f", nor {len(unset) - 1} more" if len(unset) > 1 else ""
    return (
        f"{first.name} is on the meta device, and no initialiser sets all of it{others}. Set it in "
        f"{type(first.module).__name__}.reset_parameters(), or with sw.materialize(model, init=...); fill it with "
        "sw.load; or build the model under sw.build_sharded(), which runs its constructor for real."
    )

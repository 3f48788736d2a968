"""Gives values to a model that was built on the meta device, by running its own initialisers.

While they run, the modules hold `OnDemand` tensors (see `on_demand.py`) in place of their own, so that each rank keeps
only its share. The meta device has not kept what the constructors wrote. If no initialiser repeats such a write, the
model would silently differ from one built for real, so it is refused.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import stamp_of
from shardwise._torch.tracing import MODULE_BUFFERS, MODULE_PARAMETERS
from shardwise.comm.job import current_job
from shardwise.errors import CaptureError
from shardwise.init.adapters import Adapter, adapters_of
from shardwise.init.constructors import ConstructorWrite, is_from_library, writes_in_constructor
from shardwise.init.on_demand import Draft, OnDemand, WorkingSet, on_demand_like
from shardwise.tensor.agreement import agree_on
from shardwise.tensor.aliases import moving
from shardwise.tensor.ledger import section
from shardwise.tensor.optimizers import fill_meta_state, install_optimizer_hooks
from shardwise.tensor.random_state import rank_0s_random_numbers
from shardwise.tensor.unplanned import default_device, in_format_of

Initializer = Callable[[nn.Module], Any]

_RESETS = ["reset_parameters", "_reset_parameters"]


def materialize(
    model: nn.Module, init: Initializer | None = None, *, device: torch.device | str | None = None
) -> nn.Module:
    """Initialise the tensors of `model` that are on the meta device, in place. Each rank keeps only its share.

    The first call of a compiled function does this by itself. The values follow rank 0's seeds, and are
    the same on every mesh. Every rank must call it.

    Args:
        model: Its modules' `reset_parameters()` run, children first, then `_init_weights(module)` of the nearest
            module around them, as Hugging Face models have, or their `init_weights()`. Tensors with values keep them.
            PEFT's adapters get the values that PEFT gives them.
        init: Called last on every module, as by `model.apply`.
        device: Where the tensors go. By default, torch's default device.

    Raises:
        CaptureError: A tensor would stay unset, or the constructor wrote to it and no initialiser repeats that.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"materialize takes a module, not {type(model).__name__}")
    fill_modules({"": model}, default_device() if device is None else torch.device(device), init)
    return model


def fill_state(
    modules: dict[str, nn.Module], tensors: Iterable[Any], optimizers: Iterable[torch.optim.Optimizer] = ()
) -> None:
    """Before a compiled call, fill the meta tensors of its modules and optimizers.

    They go to the first accelerator that any of `tensors` is on, or else to the default device.
    """
    devices = (tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta"))
    fill_modules(modules, next(devices, default_device()))
    for optimizer in optimizers:
        fill_meta_state(optimizer)


@dataclass
class _TensorSlot:
    """A place where a module holds a tensor. A tied tensor has several."""

    name: str
    module: nn.Module
    holder: dict[str, Any]
    key: str
    tensor: Tensor


def fill_modules(
    modules: dict[str, nn.Module], device: torch.device, init: Initializer | None = None, *, must_fill_all: bool = True
) -> None:
    """Initialise the meta tensors of these modules, which are given by name with outer ones first.

    If some tensor cannot be given its right values, this raises and changes nothing. Without `must_fill_all`, that
    tensor is left on the meta device instead.
    """
    roots = _roots(modules)
    slots = list(_slots(roots))
    wanted = [slot for slot in slots if slot.tensor.is_meta]
    if not wanted:
        return
    install_optimizer_hooks()  # An optimizer that exists already may have state on the meta device.
    job = current_job()
    facts = {slot.name: f"{slot.tensor.dtype}{list(slot.tensor.shape)} on the meta device" for slot in wanted}
    agree_on(facts, "what to initialise", job)
    adapters = [adapter for root in roots.values() for adapter in adapters_of(root)]
    adapters = [adapter for adapter in adapters if any(tensor.is_meta for tensor in adapter.tensors)]
    adapter_ids = {id(tensor) for adapter in adapters for tensor in adapter.tensors}
    with section("the initialising of a model", job), torch.inference_mode(False), torch.no_grad():
        replay = _Replay(slots, WorkingSet(job, device, follows_rank_0=True), init)
        with job.busy(), rank_0s_random_numbers(job, device):
            replay.run_modules(roots.values(), [slot for slot in wanted if id(slot.tensor) not in adapter_ids])
            if adapters:  # They may read the values of the layers that they adapt.
                replay.run_adapters(adapters, [slot for slot in wanted if id(slot.tensor) in adapter_ids])
        forgotten = replay.forgotten_writes(roots.values(), wanted, adapter_ids)
        if must_fill_all:
            if unset := [slot for slot in wanted if id(slot.tensor) not in replay.shares]:
                raise CaptureError(_unset_message(unset, adapter_ids))
            if forgotten:
                raise CaptureError(_forgotten_message(wanted, forgotten))
        ready = replay.shares.keys() - forgotten.keys()
        filled = {id(slot.tensor): slot.tensor for slot in wanted if id(slot.tensor) in ready}
        with moving(filled.values()) as mover:
            for key, tensor in filled.items():
                mover.move(tensor, replay.shares[key])


def fill_by_calling(write: Callable[[Mapping[int, Tensor]], Any], module: nn.Module, working_set: WorkingSet) -> None:
    """Call `write`, and let it write to the module's meta tensors too. Those that it sets wholly leave that device.

    Meanwhile the module holds `OnDemand` substitutes for them, which `write` is given by the ids of the originals.
    """
    slots = [slot for slot in _slots({"": module}) if slot.tensor.is_meta]
    substitutes = {id(slot.tensor): on_demand_like(slot.tensor, Draft(slot.tensor, working_set)) for slot in slots}
    try:
        for slot in slots:
            slot.holder[slot.key] = substitutes[id(slot.tensor)]
        write(substitutes)
        with moving(slot.tensor for slot in slots) as mover:
            for slot in slots:
                is_kept = isinstance(slot.holder.get(slot.key), OnDemand)  # Else another tensor was assigned.
                if is_kept and slot.tensor.is_meta and (share := _initialised_share(slot, working_set)) is not None:
                    mover.move(slot.tensor, share)
    finally:
        for slot in slots:
            if isinstance(slot.holder.get(slot.key), OnDemand):
                slot.holder[slot.key] = slot.tensor


class _Replay:
    """Runs a model's initialisers on substitutes for its tensors, and collects this rank's share of each result.

    It also counts their writes. A meta tensor's version counter has counted the constructor's, so a comparison shows a
    write that the initialisers did not repeat.
    """

    def __init__(self, slots: list[_TensorSlot], working_set: WorkingSet, init: Initializer | None) -> None:
        self._slots = slots
        self._working_set = working_set
        self._init = init
        # All by the id of a meta tensor.
        self.shares: dict[int, Tensor] = {}
        self._writes: Counter[int] = Counter()
        self._library_writes: Counter[int] = Counter()  # By the initialisers of torch's and transformers' own layers.
        self._used_by_init: set[int] = set()
        self._tensor_ids: dict[int, int] = {}  # By the serial of a draft, the id of its meta tensor.

    def forgotten_writes(
        self, roots: Iterable[nn.Module], wanted: list[_TensorSlot], adapter_ids: set[int]
    ) -> dict[int, str]:
        """Find the tensors that would lack a write of their constructor. Map each id to the write's line, or to ""."""
        tensors = {id(slot.tensor): slot.tensor for slot in wanted if id(slot.tensor) not in self._used_by_init}
        found = {key: "" for key, tensor in tensors.items() if self._missed_a_write(tensor, key in adapter_ids)}
        for module in (module for root in roots for module in root.modules()):
            kind: type = type(module)
            for write in writes_in_constructor(kind, _replayed_names(module)):
                reached = (tensors.keys() & map(id, write.may_reach(module))) - adapter_ids
                # The line may add tensors to those that the counts showed, and it gives those a place to report.
                for key in self._hidden_writes(write, reached, module, tensors) | (reached & found.keys()):
                    found[key] = found.get(key) or write.line
        return found

    def _hidden_writes(
        self, write: ConstructorWrite, reached: set[int], module: nn.Module, tensors: dict[int, Tensor]
    ) -> set[int]:
        """Of the tensors that a constructor's line may have written to, return those whose counts would not show it."""
        if not write.is_counted:
            is_exact = write.target.startswith("self.")  # Otherwise `reached` is a guess, which `init` overrules.
            return reached if is_exact or self._init is None else set()
        # A deep copy of a layer lacks the writes of its constructor, and transformers skips its own initialisers on
        # the meta device. So we write more often than they did, which hides one more write.
        first, _, path = write.target.partition(".")
        child = dict(module.named_children()).get(path.partition(".")[0]) if first == "self" else None
        own = tensors.keys() & map(id, (module if child is None else child).parameters())
        if self._init is not None or not any(_write_count(tensors[key]) < self._library_writes[key] for key in own):
            return set()
        return {key for key in reached if _write_count(tensors[key]) and self._writes[key] == self._library_writes[key]}

    def _missed_a_write(self, tensor: Tensor, is_adapter: bool) -> bool:
        """Whether the counts show that the constructor made a write that the initialisers did not."""
        before, now = _write_count(tensor), self._writes[id(tensor)]
        if is_adapter:  # PEFT may write to an adapter, and then move it to the meta device, which starts a new count.
            return before not in (0, now)
        return before > now

    def run_modules(self, roots: Iterable[nn.Module], wanted: list[_TensorSlot]) -> None:
        """Run the initialisers of each module that has a wanted tensor in or below it, children first."""
        unfilled: dict[int, list[_TensorSlot]] = {}
        for slot in wanted:
            unfilled.setdefault(id(slot.module), []).append(slot)
        has_wanted: dict[int, bool] = {}  # By the id of each module that has been visited.

        def visit(module: nn.Module, from_outside: list[Initializer]) -> bool:
            if id(module) not in has_wanted:
                inherited = _callable_methods(module, ["_init_weights"], module) or from_outside
                in_children = [visit(child, inherited) for child in module.children()]
                has_wanted[id(module)] = id(module) in unfilled or any(in_children)
                if has_wanted[id(module)]:
                    self._initialise(module, inherited, unfilled.get(id(module), []))
            return has_wanted[id(module)]

        with self._substituting(wanted):
            for root in roots:
                visit(root, [])

    def run_adapters(self, adapters: list[Adapter], wanted: list[_TensorSlot]) -> None:
        """Initialise PEFT's adapters as PEFT would, and then apply the user's `init` to their modules."""
        with self._substituting(wanted):
            for adapter in adapters:
                if adapter.initialise is not None:
                    adapter.initialise()
                for module in adapter.modules:
                    self._run_init(module)

    def _initialise(self, module: nn.Module, inherited: list[Initializer], own: list[_TensorSlot]) -> None:
        """Run one module's initialisers. `inherited` has the `_init_weights` of the nearest module that has one."""
        steps: list[tuple[Any, tuple[Any, ...]]] = [(method, ()) for method in _callable_methods(module, _RESETS)]
        steps += [(function, (module,)) for function in inherited]
        if not hasattr(module, "base_model_prefix"):  # In Hugging Face models it repeats the above, and ties anew.
            steps += [(method, ()) for method in _callable_methods(module, ["init_weights"])]
        for function, args in steps:
            held = [(slot, tensor) for slot in own if isinstance(tensor := slot.holder.get(slot.key), Tensor)]
            before = [_write_count(tensor) for _, tensor in held]
            function(*args)
            if is_from_library(function):
                for (slot, tensor), count in zip(held, before, strict=True):
                    self._library_writes[id(slot.tensor)] += _write_count(tensor) - count
        self._run_init(module)

    def _run_init(self, module: nn.Module) -> None:
        """Call the user's `init`. A tensor that it touches counts as right, whatever the constructor did to it."""
        if self._init is not None:
            self._working_set.used.clear()
            self._init(module)
            self._used_by_init.update(
                self._tensor_ids[serial] for serial in self._working_set.used & self._tensor_ids.keys()
            )

    @contextmanager
    def _substituting(self, wanted: list[_TensorSlot]) -> Iterator[None]:
        """Give the modules `OnDemand` substitutes for all their tensors during the block, and their own back after it.

        What the block writes to the `wanted` ones is kept in `shares`.
        """
        try:
            for slot in self._slots:
                values = self.shares.get(id(slot.tensor)) if slot.tensor.is_meta else slot.tensor
                draft = Draft(slot.tensor, self._working_set, values)
                self._tensor_ids[draft.serial] = id(slot.tensor)
                slot.holder[slot.key] = on_demand_like(slot.tensor, draft)
            substitutes = [slot.holder[slot.key] for slot in wanted]
            with self._working_set.device:
                yield
            for slot, own in zip(wanted, substitutes, strict=True):
                is_assigned = slot.holder.get(slot.key) is not own  # Then no earlier write matters.
                self._writes[id(slot.tensor)] += _write_count(slot.tensor if is_assigned else own)
                if is_assigned and self._init is not None:
                    self._used_by_init.add(id(slot.tensor))
                if (share := _initialised_share(slot, self._working_set)) is not None:
                    self.shares.setdefault(id(slot.tensor), share)  # Of the modules that share it, the first decides.
        finally:
            for slot in self._slots:
                slot.holder[slot.key] = slot.tensor


def _write_count(tensor: Tensor) -> int:
    return stamp_of(tensor)[1]


def _initialised_share(slot: _TensorSlot, working_set: WorkingSet) -> Tensor | None:
    """Return this rank's share of what the slot holds, if an initialiser wrote all of it or assigned a new tensor."""
    held = getattr(slot.module, slot.key, None)
    if not isinstance(held, Tensor) or held.is_meta:
        return None
    if held.shape != slot.tensor.shape:
        raise CaptureError(
            f"initialising {slot.name} changed its shape, {list(slot.tensor.shape)}, to {list(held.shape)}. "
            "Write into the tensor in place, or assign one of the same shape."
        )
    if isinstance(held, OnDemand):
        draft = held.draft
    else:
        draft = Draft(held, working_set)
        draft.assign(held.detach().clone())
    if not held.numel():
        draft.make_whole([])  # An empty tensor counts as set, though nothing has touched it.
    share = draft.cut_to_share()
    if share is None or not draft.is_set:
        return None
    return in_format_of(share.detach().to(slot.tensor.dtype), slot.tensor)


def _callable_methods(module: nn.Module, names: list[str], *args: object) -> list[Any]:
    """Return the named methods that the module's own class defines and that can be called with `args`.

    The class is asked, since wrappers forward other attributes to the module inside them.
    """
    found = []
    for method in (getattr(module, name) for name in names if callable(getattr(type(module), name, None))):
        try:
            inspect.signature(method).bind(*args)
        except TypeError:
            continue
        found.append(method)
    return found


def _replayed_names(module: nn.Module) -> frozenset[str]:
    """Name the module's methods that `_Replay` runs."""
    names = [name for name in (*_RESETS, "init_weights") if _callable_methods(module, [name])]
    if _callable_methods(module, ["_init_weights"], module):
        names.append("_init_weights")
    return frozenset(names)


def _roots(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Unwrap compiled modules, and return those that are no child of another."""
    plain = {name: vars(module).get("__wrapped__", module) for name, module in modules.items()}
    children = {id(child) for module in plain.values() for child in module.children()}
    return {name: module for name, module in plain.items() if id(module) not in children}


def _slots(roots: dict[str, nn.Module]) -> Iterator[_TensorSlot]:
    """Yield each place where these modules and their descendants hold a leaf tensor, plain attributes included."""
    seen: set[int] = set()
    for prefix, root in roots.items():
        for path, module in root.named_modules(prefix=prefix):
            own = vars(module)
            for holder in (own[MODULE_PARAMETERS], own[MODULE_BUFFERS], own):
                if id(holder) not in seen:  # A compiled module has the original's holders.
                    seen.add(id(holder))
                    for key, value in holder.items():
                        if isinstance(value, Tensor) and value.is_leaf and not nn.parameter.is_lazy(value):
                            yield _TensorSlot(f"{path}.{key}" if path else key, module, holder, key, value)


def _forgotten_message(slots: list[_TensorSlot], forgotten: dict[int, str]) -> str:
    first = next(slot for slot in slots if id(slot.tensor) in forgotten)
    line = forgotten[id(first.tensor)]
    others = f", as were {len(forgotten) - 1} more" if len(forgotten) > 1 else ""
    where = f", it seems at {line}" if line else ""
    return (
        f"{first.name} was written to on the meta device{where}{others}. That device keeps no values, and no "
        "initialiser repeats the write. Move such code from __init__ into reset_parameters(), or into "
        "sw.materialize(model, init=...); or build the model under sw.build_sharded(), which runs its constructor for "
        "real. Load saved values with sw.load, or after the model has left the meta device."
    )


def _unset_message(unset: list[_TensorSlot], adapter_ids: set[int]) -> str:
    first = unset[0]
    others = f", nor {len(unset) - 1} more" if len(unset) > 1 else ""
    if id(first.tensor) in adapter_ids:
        return (
            f"{first.name} is on the meta device, and only PEFT can initialise this kind of adapter. Fill the base "
            "model first, with sw.load or sw.materialize, and then call get_peft_model without low_cpu_mem_usage."
        )
    return (
        f"{first.name} is on the meta device, and no initialiser sets all of it{others}. Set it in "
        f"{type(first.module).__name__}.reset_parameters(), or with sw.materialize(model, init=...); fill it with "
        "sw.load; or build the model under sw.build_sharded(), which runs its constructor for real."
    )

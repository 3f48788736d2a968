"""Giving values to a model that was built on the meta device, by running its own initialisers."""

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
from shardwise.init.constructors import Write, is_from_library, writes_in_constructor
from shardwise.init.on_demand import Draft, OnDemand, Workbench, stand_in
from shardwise.tensor.agreement import agree_on
from shardwise.tensor.aliases import moving
from shardwise.tensor.ledger import section
from shardwise.tensor.optimizers import fill_meta_state, serve_optimizers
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
    """Before a compiled call: put the meta tensors of its modules and optimizers on the device of its other tensors."""
    devices = (tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta"))
    fill_modules(modules, next(devices, default_device()))
    for optimizer in optimizers:
        fill_meta_state(optimizer)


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
    serve_optimizers()  # One that was made already may have state on the meta device.
    job = current_job()
    facts = {slot.name: f"{slot.tensor.dtype}{list(slot.tensor.shape)} on the meta device" for slot in wanted}
    agree_on(facts, "what to initialise", job)
    adapters = [each for root in roots.values() for each in adapters_of(root) if any(t.is_meta for t in each.tensors)]
    added = {id(tensor) for adapter in adapters for tensor in adapter.tensors}
    with section("the initialising of a model", job), torch.inference_mode(False), torch.no_grad():
        replay = _Replay(slots, Workbench(job, device, follows_rank_0=True), init)
        with job.busy(), rank_0s_random_numbers(job, device):
            replay.run_modules(roots.values(), [slot for slot in wanted if id(slot.tensor) not in added])
            if adapters:  # They may read the values of the layers that they adapt.
                replay.run_adapters(adapters, [slot for slot in wanted if id(slot.tensor) in added])
        forgotten = replay.forgotten_writes(roots.values(), wanted, added)
        if must_fill_all:
            if unset := [slot for slot in wanted if id(slot.tensor) not in replay.shares]:
                raise CaptureError(_unset_message(unset, added))
            if forgotten:
                raise CaptureError(_forgotten_message(wanted, forgotten))
        ready = replay.shares.keys() - forgotten.keys()
        filled = {id(slot.tensor): slot.tensor for slot in wanted if id(slot.tensor) in ready}
        with moving(filled.values()) as mover:
            for key, tensor in filled.items():
                mover.move(tensor, replay.shares[key])


def fill_by(write: Callable[[Mapping[int, Tensor]], Any], module: nn.Module, bench: Workbench) -> None:
    """Call `write`, and let it copy into the module's meta tensors too. Those that it sets wholly leave that device.

    Meanwhile the module holds stand-ins for them, which `write` is given by the ids of the originals.
    """
    slots = [slot for slot in _slots({"": module}) if slot.tensor.is_meta]
    fake_inputs = {id(slot.tensor): stand_in(slot.tensor, Draft(slot.tensor, bench)) for slot in slots}
    try:
        for slot in slots:
            slot.holder[slot.key] = fake_inputs[id(slot.tensor)]
        write(fake_inputs)
        with moving(slot.tensor for slot in slots) as mover:
            for slot in slots:
                is_kept = isinstance(slot.holder.get(slot.key), OnDemand)  # Else another tensor was assigned.
                if is_kept and slot.tensor.is_meta and (share := _share_in(slot, bench)) is not None:
                    mover.move(slot.tensor, share)
    finally:
        for slot in slots:
            if isinstance(slot.holder.get(slot.key), OnDemand):
                slot.holder[slot.key] = slot.tensor


class _Replay:
    """Runs initialisers on stand-ins. The meta device counts the writes that it forgets, which shows any we miss."""

    def __init__(self, slots: list[_Slot], bench: Workbench, init: Initializer | None) -> None:
        self._slots, self._bench, self._init = slots, bench, init
        # All by the id of a meta tensor.
        self.shares: dict[int, Tensor] = {}
        self._writes: Counter[int] = Counter()
        self._library_writes: Counter[int] = Counter()  # By the initialisers of torch's and transformers' own layers.
        self._used_by_init: set[int] = set()
        self._fake_inputs: dict[int, int] = {}  # By the serial of a draft, the id of its meta tensor.

    def forgotten_writes(self, roots: Iterable[nn.Module], wanted: list[_Slot], added: set[int]) -> dict[int, str]:
        """The ids of the tensors that would lack a constructor's write, each with the write's line if that is known."""
        tensors = {id(slot.tensor): slot.tensor for slot in wanted if id(slot.tensor) not in self._used_by_init}
        found = {key: "" for key, tensor in tensors.items() if self._missed_a_write(tensor, key in added)}
        for module in (module for root in roots for module in root.modules()):
            kind: type = type(module)
            for write in writes_in_constructor(kind, _replayed_names(module)):
                reached = (tensors.keys() & map(id, write.may_reach(module))) - added
                for key in self._lacking(write, reached, module, tensors) | (reached & found.keys()):
                    found[key] = found.get(key) or write.line
        return found

    def _lacking(self, write: Write, reached: set[int], module: nn.Module, tensors: dict[int, Tensor]) -> set[int]:
        """Of the tensors that a line of a constructor may have written to, those whose counts would not show it."""
        if not write.is_counted:
            is_exact = write.target.startswith("self.")
            return reached if is_exact or self._init is None else set()  # With `init`, the user has taken charge.
        # A deep copy of a layer lacks the writes of its constructor, and transformers skips its own initialisers on
        # the meta device. So we write more often than they did, which hides one more write.
        first, _, path = write.target.partition(".")
        child = dict(module.named_children()).get(path.partition(".")[0]) if first == "self" else None
        own = tensors.keys() & map(id, (module if child is None else child).parameters())
        if self._init is not None or not any(_writes_to(tensors[key]) < self._library_writes[key] for key in own):
            return set()
        return {key for key in reached if _writes_to(tensors[key]) and self._writes[key] == self._library_writes[key]}

    def _missed_a_write(self, tensor: Tensor, is_adapter: bool) -> bool:
        """PEFT may write to an adapter, and then move it to the meta device, which starts a new count."""
        before, now = _writes_to(tensor), self._writes[id(tensor)]
        return before not in (0, now) if is_adapter else before > now

    def run_modules(self, roots: Iterable[nn.Module], wanted: list[_Slot]) -> None:
        unfilled: dict[int, list[_Slot]] = {}
        for slot in wanted:
            unfilled.setdefault(id(slot.module), []).append(slot)
        seen: dict[int, bool] = {}

        def visit(module: nn.Module, from_outside: list[Initializer]) -> bool:
            if id(module) not in seen:
                inherited = _methods(module, ["_init_weights"], module) or from_outside
                seen[id(module)] = any(
                    [id(module) in unfilled, *(visit(each, inherited) for each in module.children())]
                )
                if seen[id(module)]:
                    self._initialise(module, inherited, unfilled.get(id(module), []))
            return seen[id(module)]

        with self._standing_in(wanted):
            for root in roots:
                visit(root, [])

    def run_adapters(self, adapters: list[Adapter], wanted: list[_Slot]) -> None:
        with self._standing_in(wanted):
            for adapter in adapters:
                if adapter.initialise is not None:
                    adapter.initialise()
                for module in adapter.modules:
                    self._run_init(module)

    def _initialise(self, module: nn.Module, inherited: list[Initializer], own: list[_Slot]) -> None:
        steps: list[tuple[Any, tuple[Any, ...]]] = [(method, ()) for method in _methods(module, _RESETS)]
        steps += [(function, (module,)) for function in inherited]
        if not hasattr(module, "base_model_prefix"):  # In Hugging Face models it repeats the above, and ties anew.
            steps += [(method, ()) for method in _methods(module, ["init_weights"])]
        for function, args in steps:
            held = [(slot, tensor) for slot in own if isinstance(tensor := slot.holder.get(slot.key), Tensor)]
            before = [_writes_to(tensor) for _, tensor in held]
            function(*args)
            for (slot, tensor), count in zip(held, before, strict=True) if is_from_library(function) else ():
                self._library_writes[id(slot.tensor)] += _writes_to(tensor) - count
        self._run_init(module)

    def _run_init(self, module: nn.Module) -> None:
        """The user answers for any tensor that their `init` touches, whatever the constructor did to it."""
        if self._init is not None:
            self._bench.used.clear()
            self._init(module)
            self._used_by_init.update(
                self._fake_inputs[serial] for serial in self._bench.used & self._fake_inputs.keys()
            )

    @contextmanager
    def _standing_in(self, wanted: list[_Slot]) -> Iterator[None]:
        """What the block writes to `wanted` is kept. Afterwards the modules hold their own tensors again."""
        try:
            for slot in self._slots:
                values = self.shares.get(id(slot.tensor)) if slot.tensor.is_meta else slot.tensor
                draft = Draft(slot.tensor, self._bench, values)
                self._fake_inputs[draft.serial] = id(slot.tensor)
                slot.holder[slot.key] = stand_in(slot.tensor, draft)
            fake_inputs = [slot.holder[slot.key] for slot in wanted]
            with self._bench.device:
                yield
            for slot, own in zip(wanted, fake_inputs, strict=True):
                is_assigned = slot.holder.get(slot.key) is not own  # Then no earlier write matters.
                self._writes[id(slot.tensor)] += _writes_to(slot.tensor if is_assigned else own)
                if is_assigned and self._init is not None:
                    self._used_by_init.add(id(slot.tensor))
                if (share := _share_in(slot, self._bench)) is not None:
                    self.shares.setdefault(id(slot.tensor), share)  # Of the modules that share it, the first decides.
        finally:
            for slot in self._slots:
                slot.holder[slot.key] = slot.tensor


def _writes_to(tensor: Tensor) -> int:
    return stamp_of(tensor)[1]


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
    if share is None or not draft.is_set:
        return None
    return in_format_of(share.detach().to(slot.tensor.dtype), slot.tensor)


def _methods(module: nn.Module, names: list[str], *args: object) -> list[Any]:
    """Those of the module's own class that can be called with `args`. Wrappers forward other attributes."""
    found = []
    for method in (getattr(module, name) for name in names if callable(getattr(type(module), name, None))):
        try:
            inspect.signature(method).bind(*args)
        except TypeError:
            continue
        found.append(method)
    return found


def _replayed_names(module: nn.Module) -> frozenset[str]:
    """The module's methods that `_Replay` runs."""
    names = [name for name in (*_RESETS, "init_weights") if _methods(module, [name])]
    return frozenset([*names, "_init_weights"] if _methods(module, ["_init_weights"], module) else names)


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


def _forgotten_message(slots: list[_Slot], forgotten: dict[int, str]) -> str:
    first = next(slot for slot in slots if id(slot.tensor) in forgotten)
    line = forgotten[id(first.tensor)]
    others = f", as were {len(forgotten) - 1} more" if len(forgotten) > 1 else ""
    where = f", it seems at {line}" if line else ""
    return (
        f"{first.name} was written to on the meta device{where}{others}. That device keeps no values, and no "
        "initialiser repeats the write. Move such code from __init__ into reset_parameters(), or into "
        "sw.materialize(model, "
        "init=...); or build the model under sw.build_sharded(), which runs its constructor for real. Load saved "
        "values with sw.load, or after the model has left the meta device."
    )


def _unset_message(unset: list[_Slot], added: set[int]) -> str:
    first, others = unset[0], f", nor {len(unset) - 1} more" if len(unset) > 1 else ""
    if id(first.tensor) in added:
        return (
            f"{first.name} is on the meta device, and only PEFT can initialise this kind of adapter. Fill the base "
            "model first, with sw.load or sw.materialize, and then call get_peft_model without low_cpu_mem_usage."
        )
    return (
        f"{first.name} is on the meta device, and no initialiser sets all of it{others}. Set it in "
        f"{type(first.module).__name__}.reset_parameters(), or with sw.materialize(model, init=...); fill it with "
        "sw.load; or build the model under sw.build_sharded(), which runs its constructor for real."
    )

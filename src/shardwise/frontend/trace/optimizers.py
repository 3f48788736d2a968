"""Tracing an optimizer: for the length of the trace, it has fake tensors and traced scalars as its groups and state.

What the step does to those becomes effects, which are repeated on the real optimizer after every run. A step count is
kept in the scalar program and not in the graph, so a `step` tensor is replaced by a `StepCounter`.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardwise._torch.tracing import SCALES_BY_ITSELF
from shardwise.frontend.guards.namespaces import changed_keys
from shardwise.frontend.guards.signature import counts_in_tensors, is_counter, state_name
from shardwise.frontend.scalars.traced import StepCounter
from shardwise.frontend.trace.captured import Effect, Target
from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.frontend.trace.results import Build, NewCounter
from shardwise.frontend.trace.swap import swapped_attributes
from shardwise.ir.recorder import Untraceable
from shardwise.quantised.parts import is_composite

# Settings that choose a kernel, and do not affect the result. The plain loop is traced, and the back end fuses it.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")


class _ParameterState(dict[Any, Any]):
    """One parameter's optimizer state during a trace. The value of each new entry passes through `on_new_entry`.

    That turns a constant, such as Adam's first `zeros_like`, into an input. So one graph serves the first step too.
    """

    def __init__(self, on_new_entry: Callable[[Hashable, Any], object]) -> None:
        super().__init__()
        self._on_new_entry = on_new_entry
        # For an entry whose absence means the same as a constant: makes the constant, or gives None if it does not.
        self.defaults: dict[Hashable, Callable[[], torch.Tensor | None]] = {}

    def get(self, key: Hashable, default: object = None) -> Any:
        if key not in self and key in self.defaults:
            value = self.defaults[key]()
            if value is not None:
                self[key] = value
        return super().get(key, default)

    def __setitem__(self, key: Hashable, value: object) -> None:
        if key not in self:
            value = self._on_new_entry(key, value)
        super().__setitem__(key, value)


class TracedOptimizer:
    """The fake `param_groups` and `state` of one optimizer, and the means to tell what a step has done to them."""

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, fake_inputs: FakeInputs) -> None:
        self._name = name
        self._optimizer = optimizer
        self._fake_inputs = fake_inputs
        self._groups = [self._fake_group(index, group) for index, group in enumerate(optimizer.param_groups)]
        self._groups_before = [dict(group) for group in self._groups]
        self._state: dict[torch.Tensor, _ParameterState] = {}
        self._state_before: dict[torch.Tensor, dict[Any, Any]] = {}
        # The register that each step count starts in. A wrapper, such as Lightning's, shares its counts with the
        # optimizer in it. Only the one that steps must write them, so an unchanged count is not written.
        self._first_registers: dict[str, int] = {}
        self._new_counters: dict[str, tuple[torch.dtype, torch.device]] = {}  # The `step` tensors that the step makes.
        self.changed_int_settings: list[str] = []  # Their names. `effects` fills this in.
        for group, fake_group in zip(optimizer.param_groups, self._groups, strict=True):
            for parameter in group["params"]:
                if is_composite(parameter):  # It must be frozen, and then the optimizer passes it over.
                    fake_inputs.check_frozen(parameter)
                else:
                    self._add_fake_state(parameter, group, fake_group)

    def swapped_in(self) -> AbstractContextManager[None]:
        """Give the optimizer the fake groups and state for the length of a `with` block."""
        # A fused kernel would take GradScaler's verdict as a tensor. The plain loop leaves the branch to the scaler.
        attributes = {"state": self._state, "param_groups": self._groups, SCALES_BY_ITSELF: False}
        return swapped_attributes(self._optimizer, attributes)

    def effects(self, counters: dict[str, int]) -> Iterator[Effect]:
        """Yield what the step did to the settings and the state.

        A `step` tensor that existed before gets no effect. The register of its new value is put in `counters`.
        """
        yield from self._setting_effects()
        for parameter, state in self._state.items():
            owner = self._fake_inputs.name_of(parameter)
            before = self._state_before[parameter]
            for key in dict.fromkeys([*before, *state]):
                entry = state_name(self._name, owner, key)
                build: Build | None
                if key not in state:
                    build = None
                elif entry in self._new_counters:
                    build = NewCounter(state[key].number.index, *self._new_counters[entry])
                elif key not in before or state[key] is not before[key]:
                    build = self._fake_inputs.build_for(state[key], owner)
                else:
                    if type(state[key]) is StepCounter and state[key].number.index != self._first_registers[entry]:
                        counters[entry] = state[key].number.index
                    continue
                yield Effect(Target.OPTIMIZER_STATE, (self._name, owner), key, build)

    def _setting_effects(self) -> Iterator[Effect]:
        if len(self._groups) != len(self._groups_before):
            raise Untraceable(f"it changes the groups of {self._name}. Do that between calls.")
        for index, (group, before) in enumerate(zip(self._groups, self._groups_before, strict=True)):
            for key in changed_keys(before, group):
                if key == "params":
                    raise Untraceable(f"it changes the parameters of {self._name}. Do that between calls.")
                if type(group.get(key)) is int and key != "lr":
                    self.changed_int_settings.append(f"{self._name}.param_groups.{index}.{key}")
                build = self._fake_inputs.build_for(group[key]) if key in group else None
                yield Effect(Target.OPTIMIZER_SETTING, (self._name, index), key, build)

    def _fake_group(self, index: int, group: dict[str, Any]) -> dict[str, Any]:
        """Copy a parameter group, with fake tensors and traced scalars, and with settings for the plain loop."""

        def convert(name: str, key: str, value: object) -> object:
            if isinstance(value, torch.Tensor):
                return self._fake_inputs.adopt(value)
            if isinstance(value, (tuple, list)):
                return type(value)(convert(f"{name}.{part}", key, item) for part, item in enumerate(value))
            if key in _KERNEL_CHOICES:
                return key == "capturable" and counts_in_tensors(self._optimizer)
            if name in self._fake_inputs.signature.call.numbers:
                return self._fake_inputs.number(name)
            return value

        return {key: convert(f"{self._name}.param_groups.{index}.{key}", key, value) for key, value in group.items()}

    def _add_fake_state(self, parameter: torch.Tensor, group: dict[str, Any], fake_group: dict[str, Any]) -> None:
        """Make the `_ParameterState` of one parameter, from the state that the optimizer has for it so far."""
        fake_inputs = self._fake_inputs
        fake = fake_inputs.adopt(parameter)
        owner = fake_inputs.name_of(fake)

        def on_new_entry(key: Hashable, value: Any) -> Any:
            if type(value) in (int, float):
                return fake_inputs.numbers.apply(type(value), value)
            if not isinstance(value, torch.Tensor) or is_composite(value):
                return value
            fill = fake_inputs.constant_fill(value)
            if fill is None:
                return value
            entry = state_name(self._name, owner, key)
            if is_counter(self._optimizer, key, value):
                # With the real settings, torch would have put the count on the parameter's device.
                on_device = group.get("fused") or group.get("capturable")
                self._new_counters[entry] = (value.dtype, parameter.device if on_device else value.device)
                return StepCounter(fake_inputs.numbers.apply(float, fill), value)
            return fake_inputs.new_state(entry, owner, value, fill)

        state = _ParameterState(on_new_entry)
        if type(self._optimizer).step is torch.optim.SGD.step:
            # SGD starts its momentum as the gradient. Without dampening, that is what a start from zero gives.
            state.defaults["momentum_buffer"] = lambda: torch.zeros_like(fake) if fake_group["dampening"] == 0 else None
        existing: dict[Any, Any] = {}
        for key, value in self._optimizer.state.get(parameter, {}).items():
            entry = state_name(self._name, owner, key)
            scalar_name = fake_inputs.signature.counter_names.get(entry)  # Equal counts share one traced scalar.
            if scalar_name is None:
                existing[key] = fake_inputs.swap.substitute(value)
            else:
                number = fake_inputs.number(scalar_name)
                self._first_registers[entry] = number.index
                existing[key] = StepCounter(number, value) if isinstance(value, torch.Tensor) else number
        state.update(existing)  # `update` does not call `__setitem__`, so these do not count as new.
        self._state[fake] = state
        self._state_before[fake] = existing

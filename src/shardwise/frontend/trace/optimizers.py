"""Lending an optimizer stand-ins for its parameters, settings and state while a step is traced."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardwise._torch.tracing import SCALES_BY_ITSELF
from shardwise.frontend.guards.namespaces import changed_keys
from shardwise.frontend.guards.signature import counts_in_tensors, is_counter, state_name
from shardwise.frontend.scalars.traced import Counter
from shardwise.frontend.trace.captured import Effect, Target
from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.frontend.trace.swap import lent_attributes
from shardwise.ir.recorder import Untraceable
from shardwise.quantised.parts import is_composite

# Settings that choose a kernel, not a result. The plain loop is traced; the back end does the fusing.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")


class _ParameterState(dict[Any, Any]):
    """One parameter's state. An entry that starts as a constant becomes an input, so one graph serves step 1 too."""

    def __init__(self, start: Callable[[Hashable, Any], object]) -> None:
        super().__init__()
        self._start = start
        # Entries for which a constant is as good as absence.
        self.first_read: dict[Hashable, Callable[[], torch.Tensor | None]] = {}

    def get(self, key: Hashable, default: object = None) -> Any:
        if key not in self and key in self.first_read and (value := self.first_read[key]()) is not None:
            self[key] = value
        return super().get(key, default)

    def __setitem__(self, key: Hashable, value: object) -> None:
        super().__setitem__(key, value if key in self else self._start(key, value))


class LentOptimizer:
    def __init__(self, name: str, optimizer: torch.optim.Optimizer, fake_inputs: FakeInputs) -> None:
        self._name, self._optimizer, self._fake_inputs = name, optimizer, fake_inputs
        self._groups = [self._lend_group(index, group) for index, group in enumerate(optimizer.param_groups)]
        self.counts: list[str] = []  # The settings that the step gives other ints.
        self._settings = [dict(group) for group in self._groups]
        self._state: dict[torch.Tensor, _ParameterState] = {}
        self._before: dict[torch.Tensor, dict[Any, Any]] = {}
        # A wrapper, such as Lightning's, shares its counts with the optimizer in it. Only the one that steps writes.
        self._counted_from: dict[str, int] = {}
        self._made_counters: dict[str, tuple[torch.dtype, torch.device]] = {}
        for group, lent in zip(optimizer.param_groups, self._groups, strict=True):
            for parameter in group["params"]:
                if is_composite(parameter):  # If it is frozen, the optimizer passes it over.
                    fake_inputs.refuse_to_train(parameter)
                else:
                    self._lend_state(parameter, group, lent)

    def lent(self) -> AbstractContextManager[None]:
        # A fused kernel would take GradScaler's verdict as a tensor. The plain loop leaves the branch to the scaler.
        lent = {"state": self._state, "param_groups": self._groups, SCALES_BY_ITSELF: False}
        return lent_attributes(self._optimizer, lent)

    def effects(self, counters: dict[str, int]) -> Iterator[Effect]:
        """What the step did to the state. New values of existing step tensors go to `counters`."""
        if len(self._groups) != len(self._settings):
            raise Untraceable(f"it changes the groups of {self._name}. Do that between calls.")
        for index, (group, settings) in enumerate(zip(self._groups, self._settings, strict=True)):
            for key in changed_keys(settings, group):
                if key == "params":
                    raise Untraceable(f"it changes the parameters of {self._name}. Do that between calls.")
                if type(group.get(key)) is int and key != "lr":
                    self.counts.append(f"{self._name}.param_groups.{index}.{key}")
                build = self._fake_inputs.build_for(group[key]) if key in group else None
                yield Effect(Target.OPTIMIZER_SETTING, (self._name, index), key, build)
        for parameter, state in self._state.items():
            owner = self._fake_inputs.name_of(parameter)
            before = self._before[parameter]
            for key in dict.fromkeys([*before, *state]):
                entry, place = state_name(self._name, owner, key), (self._name, owner)
                if key not in state:
                    yield Effect(Target.OPTIMIZER_STATE, place, key, None)
                elif entry in self._made_counters:
                    build = _new_counter(state[key].number.index, *self._made_counters[entry])
                    yield Effect(Target.OPTIMIZER_STATE, place, key, build)
                elif key not in before or state[key] is not before[key]:
                    yield Effect(Target.OPTIMIZER_STATE, place, key, self._fake_inputs.build_for(state[key], owner))
                elif type(state[key]) is Counter and state[key].number.index != self._counted_from[entry]:
                    counters[entry] = state[key].number.index

    def _lend_group(self, index: int, group: dict[str, Any]) -> dict[str, Any]:
        def lend(name: str, key: str, value: object) -> object:
            if isinstance(value, torch.Tensor):
                return self._fake_inputs.adopt(value)
            if isinstance(value, (tuple, list)):
                return type(value)(lend(f"{name}.{part}", key, item) for part, item in enumerate(value))
            if key in _KERNEL_CHOICES:
                return key == "capturable" and counts_in_tensors(self._optimizer)
            return self._fake_inputs.number(name) if name in self._fake_inputs.signature.call.numbers else value

        return {key: lend(f"{self._name}.param_groups.{index}.{key}", key, value) for key, value in group.items()}

    def _lend_state(self, parameter: torch.Tensor, group: dict[str, Any], lent: dict[str, Any]) -> None:
        fake_inputs = self._fake_inputs
        fake = fake_inputs.adopt(parameter)
        owner = fake_inputs.name_of(fake)

        def start(key: Hashable, value: Any) -> Any:
            entry = state_name(self._name, owner, key)
            if type(value) in (int, float):
                return fake_inputs.numbers.apply(type(value), value)
            fill = (
                fake_inputs.constant_fill(value)
                if isinstance(value, torch.Tensor) and not is_composite(value)
                else None
            )
            if fill is None:
                return value
            on_device = group.get("fused") or group.get("capturable")
            if is_counter(self._optimizer, key, value):
                self._made_counters[entry] = (value.dtype, parameter.device if on_device else value.device)
                return Counter(fake_inputs.numbers.apply(float, fill), value)
            return fake_inputs.new_state(entry, owner, value, fill)

        state = _ParameterState(start)
        if type(self._optimizer).step is torch.optim.SGD.step:
            # SGD starts its momentum as the gradient. Without dampening, that is what a start from zero gives.
            state.first_read["momentum_buffer"] = lambda: torch.zeros_like(fake) if lent["dampening"] == 0 else None
        for key, value in self._optimizer.state.get(parameter, {}).items():
            shared = fake_inputs.signature.counter_names.get(state_name(self._name, owner, key))
            if shared is None:
                state.update({key: fake_inputs.swap.substitute(value)})
            else:
                number = fake_inputs.number(shared)
                self._counted_from[state_name(self._name, owner, key)] = number.index
                state.update({key: Counter(number, value) if isinstance(value, torch.Tensor) else number})
        self._state[fake], self._before[fake] = state, dict(state)


def _new_counter(register: int, dtype: torch.dtype, device: torch.device) -> Callable[..., torch.Tensor]:
    return lambda outputs, numbers: torch.tensor(numbers[register], dtype=dtype, device=device)

"""What a step does to tensors besides computing: freezing them, giving them attributes, keeping their gradients.

A graph cannot express that. So each such change becomes a `Setting`, which is applied again after every run.
"""

from collections.abc import Iterator

import torch

from shardwise._torch.tracing import attributes_set_on, tensor_hooks
from shardwise.frontend.guards.kinds import grad_dtype_of
from shardwise.frontend.guards.namespaces import TensorAttributes, changed_keys
from shardwise.frontend.trace.captured import Setting
from shardwise.frontend.trace.fake_inputs import FakeInputs
from shardwise.ir.recorder import Untraceable

RETAINS_GRAD = "retains_grad"  # The attribute of a `Setting` that stands for a call of `retain_grad`.


class TensorSettings:
    """Records the step's changes to `requires_grad` and to tensors' attributes. Create it before tracing."""

    def __init__(self, fake_inputs: FakeInputs) -> None:
        self._fake_inputs = fake_inputs
        signature = fake_inputs.signature
        self._real = {name: tensor for name, tensor in signature.tensors.items() if isinstance(tensor, torch.Tensor)}
        # The attributes of these tensors are namespaces of the signature, so an assignment to one is an effect already.
        self._with_namespace = {
            id(namespace.tensor) for _, namespace in signature.namespaces if isinstance(namespace, TensorAttributes)
        }
        self._settings_before = {name: self._settings_of(name) for name in self._real}
        self._hooks_before = {name: _hook_keys(fake_inputs.fakes[name]) for name in self._real}

    def changes(self, retaining: list[torch.Tensor], ran_backward: bool) -> list[Setting]:
        """Return what the step has set on its inputs and outputs. Call this once all outputs are known.

        `retaining` are the tensors whose `retain_grad` the step called.
        """
        return [*self._changes_to_inputs(set(map(id, retaining))), *self._changes_to_outputs(ran_backward)]

    def _changes_to_inputs(self, retaining: set[int]) -> Iterator[Setting]:
        build_for = self._fake_inputs.build_for
        for name, real in self._real.items():
            fake = self._fake_inputs.fakes[name]
            now = self._settings_of(name)
            if real.is_leaf and _hook_keys(fake) - self._hooks_before[name]:
                raise Untraceable(
                    f"it leaves a new hook on {name}, and would add another at every call. Register it once before "
                    "the call, or remove it within the step."
                )
            if not real.is_leaf and id(fake) in retaining:
                yield Setting(name, RETAINS_GRAD, build_for(True))
            for key in changed_keys(self._settings_before[name], now):
                if key in now:
                    yield Setting(name, key, build_for(now[key]))

    def _changes_to_outputs(self, ran_backward: bool) -> Iterator[Setting]:
        fake_inputs = self._fake_inputs
        inputs = set(map(id, fake_inputs.fakes.values()))
        # A tensor in an attribute becomes one more output, and the loop goes on to that too.
        for index, fake in enumerate(fake_inputs.output_fakes):
            if id(fake) in inputs:
                continue
            attributes = attributes_set_on(fake)
            if fake.retains_grad and not ran_backward:
                raise Untraceable(
                    "it calls retain_grad on a result, whose gradient would come from a backward outside. Compile a "
                    "whole step, with backward() inside it."
                )
            if (fake.is_leaf or fake.retains_grad) and fake.grad is not None:
                attributes["grad"] = fake.grad
            for key, value in attributes.items():
                is_returned = fake_inputs.outputs[index].is_returned
                yield Setting(index, key, fake_inputs.build_for(value, is_returned=is_returned))

    def _settings_of(self, name: str) -> dict[str, object]:
        """Return the present attributes and autograd settings of an input's fake tensor."""
        fake = self._fake_inputs.fakes[name]
        settings = {} if id(self._real[name]) in self._with_namespace else attributes_set_on(fake)
        if fake.is_leaf:  # An operator in place may have given it a history, which ends with the step.
            settings |= {"requires_grad": fake.requires_grad, "grad_dtype": grad_dtype_of(fake)}
        return settings


def _hook_keys(tensor: torch.Tensor) -> set[int]:
    return {key for hooks in tensor_hooks(tensor) if hooks is not None for key in hooks}


def apply_setting(tensor: torch.Tensor, attribute: str, value: object) -> None:
    """Repeat one `Setting` on a real tensor, after a run."""
    if attribute == RETAINS_GRAD:
        tensor.retain_grad()
    elif attribute == "requires_grad" and not value and not tensor.is_leaf:
        tensor.detach_()
    else:
        setattr(tensor, attribute, value)

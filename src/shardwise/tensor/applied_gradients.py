"""Telling the gradients that an optimizer has applied from those that are still adding up.

A loop that calls `zero_grad` at the start of a step holds gradients between steps. A checkpoint leaves those out.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch.autograd import stamp_of
from shardwise.frontend.trace.captured import Captured, Target
from shardwise.ir.roles import Role
from shardwise.tensor.sharded import ShardedTensor

# For a gradient, its stamp when it was applied. None if the loop keeps it from step to step, and so may add to it.
_stamps = WeakIdKeyDictionary()


def note_applied(gradients: Iterable[Tensor | None]) -> None:
    for gradient in gradients:
        if gradient is not None and _may_be_noted(gradient):
            is_kept = gradient in _stamps or gradient.is_inference()
            _stamps[gradient] = None if is_kept else stamp_of(gradient)


def note_kept(gradient: Tensor) -> None:
    if _may_be_noted(gradient):
        _stamps[gradient] = None


def is_spent(gradient: Tensor) -> bool:
    """Whether it is as an optimizer applied it, in a loop that drops its gradients before the next backward."""
    return bool(_stamps.get(gradient) == stamp_of(gradient))


def _may_be_noted(gradient: Tensor) -> bool:
    """`Module.to` swaps the contents of some tensors, such as DTensors, and refuses one that has a weak reference."""
    return type(gradient) in (Tensor, ShardedTensor) and not torch.__future__.get_swap_module_params_on_conversion()


def applied_in(captured: Captured) -> list[str]:
    """The parameters that a step leaves with the very gradient that it has updated the parameters from."""
    graph = captured.graph
    inputs = {input.name: value for input, value in zip(captured.inputs, graph.inputs, strict=True)}
    updated = [input.name for input in captured.inputs if input.role is Role.PARAMETER]
    updated = [name for name in updated if inputs[name] in graph.writes]
    left = {name: graph.writes.get(inputs[f"{name}.grad"]) for name in updated if f"{name}.grad" in inputs}
    for target, place, _, build in captured.effects:
        if target is Target.GRAD and build is not None:
            left[place] = build(graph.outputs, ())
    left = {name: left[name] for name in updated if left.get(name) is not None}
    updates = graph.needed_for(graph.writes[inputs[name]] for name in left)
    read = {operand for node in updates for operand in node.operands}
    return [name for name, gradient in left.items() if gradient in read]


def watch_optimizers() -> None:
    """From now on, note the gradients that each eager step applies."""

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        # Another library's `step` might only count batches, and leave the gradients for later.
        if not torch.compiler.is_compiling() and type(optimizer).step.__module__.startswith("torch.optim."):
            note_applied(parameter.grad for group in optimizer.param_groups for parameter in group["params"])

    register_optimizer_step_post_hook(after_step)

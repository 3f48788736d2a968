"""Tells the gradients that an optimizer has applied from those that are still being accumulated.

A loop that calls `zero_grad` at the start of a step holds gradients between steps. They are *spent*: the loop will drop
them unread, so a checkpoint leaves them out. A gradient that is applied twice shows that the loop keeps it from step to
step and may add to it, so it never counts as spent again.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardwise._torch.autograd import stamp_of
from shardwise.frontend.trace.captured import Captured, Target
from shardwise.ir.roles import Role
from shardwise.tensor.facts import ensure_facts, find_facts
from shardwise.tensor.sharded import ShardedTensor


def note_applied(gradients: Iterable[Tensor | None]) -> None:
    """Record that an optimizer has just applied these gradients."""
    for gradient in gradients:
        if gradient is not None and _can_be_tracked(gradient):
            facts = ensure_facts(gradient)
            is_kept = facts.is_tracked_gradient or gradient.is_inference()
            facts.is_tracked_gradient = True
            facts.applied_stamp = None if is_kept else stamp_of(gradient)


def note_kept(gradient: Tensor) -> None:
    """Record that the loop may still add to this gradient, so that it never counts as spent."""
    if _can_be_tracked(gradient):
        facts = ensure_facts(gradient)
        facts.is_tracked_gradient = True
        facts.applied_stamp = None


def is_spent(gradient: Tensor) -> bool:
    """Whether an optimizer has applied this gradient once, and nothing has written to it since."""
    facts = find_facts(gradient)
    return facts is not None and facts.applied_stamp == stamp_of(gradient)


def _can_be_tracked(gradient: Tensor) -> bool:
    """Whether it is safe to hold a weak reference to the gradient.

    `Module.to` swaps the contents of some tensors, such as DTensors, and refuses one that has a weak reference.
    """
    return type(gradient) in (Tensor, ShardedTensor) and not torch.__future__.get_swap_module_params_on_conversion()


def applied_in(captured: Captured) -> list[str]:
    """Name the parameters whose `.grad`, after a traced step, is the very gradient that the step's updates read."""
    graph = captured.graph
    inputs = {input.name: value for input, value in zip(captured.inputs, graph.inputs, strict=True)}
    parameters = [input.name for input in captured.inputs if input.role is Role.PARAMETER]
    updated = [name for name in parameters if inputs[name] in graph.writes]

    # The step may have written to an existing gradient, or assigned a new one.
    final = {name: graph.writes.get(inputs[f"{name}.grad"]) for name in updated if f"{name}.grad" in inputs}
    for target, place, _, build in captured.effects:
        if target is Target.GRAD and build is not None:
            final[place] = build(graph.outputs, ())
    final = {name: final[name] for name in updated if final.get(name) is not None}

    updates = graph.needed_for(graph.writes[inputs[name]] for name in final)
    read = {operand for node in updates for operand in node.operands}
    return [name for name, gradient in final.items() if gradient in read]


def watch_optimizers() -> None:
    """Register a global hook that records the gradients that each eager step of torch's optimizers applies."""

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        # Another library's `step` might only count batches, and leave the gradients for later.
        if not torch.compiler.is_compiling() and type(optimizer).step.__module__.startswith("torch.optim."):
            note_applied(parameter.grad for group in optimizer.param_groups for parameter in group["params"])

    register_optimizer_step_post_hook(after_step)

"""Joining the outputs of a module's forward program to the caller's autograd graph, through one autograd node."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import is_node_of, stamp_of, take_saved_tensors
from shardwise._torch.dynamo import not_compiled
from shardwise.errors import Error
from shardwise.frontend.guards.signature import Signature
from shardwise.frontend.trace.results import flatten_tensors
from shardwise.ir.execute import plain_operators
from shardwise.runtime.autograd.deferred import DeferredBackward, Gradients
from shardwise.runtime.autograd.incomplete import FedOutput, known_part

# Takes the saved tensors and the gradients of some outputs, by index. Returns the gradient of each source, or None.
RunBackward = Callable[[list[Tensor], dict[int, Tensor]], Gradients]


@dataclass
class Forward:
    """One run of a forward program, with all that its backward needs."""

    outputs: list[Tensor]
    differentiable: list[int]  # Indices into `outputs`.
    sources: list[Tensor]  # The arguments and parameters that get gradients.
    saved: list[Tensor]
    unchanging: dict[str, Tensor]  # The caller's tensors that backward reads, by name.
    backward: RunBackward
    backward_with_graph: RunBackward | None  # Gives gradients that can be differentiated again.
    deferred: DeferredBackward | None = None  # Has further sources, whose gradients `backward` puts off.
    feeding: dict[int, list[int]] = field(default_factory=dict)  # As `feeding_outputs` gives it.


def attached(forward: Forward) -> list[Tensor]:
    """Return the run's outputs, with the differentiable ones joined to the autograd graph."""
    outputs = forward.outputs
    token = forward.deferred.token if forward.deferred else None
    for index, output in zip(
        forward.differentiable, _ModuleFunction.apply(forward, token, *forward.sources), strict=True
    ):
        outputs[index] = output
    for index, feeding in forward.feeding.items():
        outputs[index] = FedOutput.apply(outputs[index], *(outputs[other] for other in feeding))
    return outputs


class _ModuleFunction(torch.autograd.Function):
    """The autograd node of a compiled module. The forward program has run already; backward runs the other one."""

    @staticmethod
    def forward(ctx: Any, run: Forward, token: Tensor | None, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*run.saved)
        ctx.indices, ctx.run_backward = run.differentiable, run.backward
        ctx.backward_with_graph = run.backward_with_graph
        ctx.stamps = [(name, tensor, stamp_of(tensor)) for name, tensor in run.unchanging.items()]
        if run.deferred:
            sources += tuple(run.deferred.sources)
        ctx.identities = [(source, stamp_of(source)[0]) for source in sources if source.is_leaf]
        return tuple(run.outputs[index].detach() for index in run.differentiable)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and ctx.backward_with_graph is None:
            raise Error(
                "a compiled module has no second derivative, which create_graph=True asks for, with fullgraph=True or "
                "with arguments in flight. Compile a whole step, with both backward passes inside it."
            )
        changed = [name for name, tensor, stamp in ctx.stamps if stamp_of(tensor) != stamp]
        if changed or any(stamp_of(source)[0] != identity for source, identity in ctx.identities):
            raise RuntimeError(
                f"{changed[0] if changed else 'a parameter'} has been modified by an inplace operation, or laid out "
                "anew, since the compiled module's forward. Run backward before the optimizer's step, sw.load or "
                "sw.gathered, or else run forward again."
            )
        given = {
            index: grad for index, grad in zip(ctx.indices, map(known_part, grads), strict=True) if grad is not None
        }
        if torch.is_grad_enabled():
            return None, None, *ctx.backward_with_graph(take_saved_tensors(ctx), given)
        with plain_operators():
            return None, None, *ctx.run_backward(take_saved_tensors(ctx), given)


def is_compiled_node(node: Any) -> bool:
    """Whether an autograd node is a compiled module's. What such a node has saved is this rank's own shards."""
    return is_node_of(node, _ModuleFunction)


def backward_from(returned: object, signature: Signature) -> None:
    """Run backward from a made-up loss, which takes the place of the caller's when a module is checked.

    The loss is a sum of the elements of all outputs, with unequal weights.
    """
    outputs, _ = flatten_tensors(returned, signature.persistent.walk.visited)
    roots = [output for output in outputs if output.requires_grad]
    if roots:
        weights = [torch.arange(root.numel(), device=root.device) % 7 - 2.5 for root in roots]
        with plain_operators():
            grads = [weight.reshape(root.shape).to(root.dtype) for weight, root in zip(weights, roots, strict=True)]
            torch.autograd.backward(roots, grads)

"""The reference for `.check`: the plain function, run eagerly on copies of its state.

It draws the random numbers that the compiled step would draw, and leaves the user's objects as they were.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import OpOverload, TorchDispatchMode
from shardwise.frontend.call import Call, running_uncompiled
from shardwise.frontend.guards.kinds import join
from shardwise.frontend.guards.reads import ReadTracker
from shardwise.frontend.guards.signature import Signature, state_name
from shardwise.frontend.guards.writes import WriteTracker
from shardwise.frontend.trace.captured import Target
from shardwise.frontend.trace.randomness import OperatorSeeds
from shardwise.frontend.trace.results import flatten_tensors
from shardwise.frontend.trace.swap import Swap, copy_autograd_settings, swapped_attributes
from shardwise.ir.roles import Role
from shardwise.runtime.effects import without_output
from shardwise.runtime.same_draws import drawing_from
from shardwise.trees import leaves

aten = torch.ops.aten

Outcome = dict[str, Tensor]  # Every tensor that a call returns or leaves behind, by name.


def eager_outcome(call: Call, wholes: list[Tensor]) -> Outcome:
    """Run the call eagerly on copies of `wholes`, its whole inputs. Returns all tensors that it gives or leaves."""
    signature = call.signature
    copies = {}
    key = None
    for input, tensor, whole in zip(call.trace.inputs, call.inputs(), wholes, strict=True):
        if input.role is Role.RANDOM_KEY:
            key = whole
        elif tensor is not None:
            copies[id(tensor)] = copy_of(whole, tensor)

    with ExitStack() as stack:
        for tensor in call.trace.captured.adopted.values():  # These cannot be swapped, only put back.
            stack.callback(tensor.data.copy_, tensor.detach().clone())
        swap = stack.enter_context(on_copies(signature, copies))
        optimizers = signature.persistent.walk.optimizers
        reads, draws = ReadTracker(signature), OperatorSeeds()
        swap.by_step = WriteTracker(signature, reads).by_step
        draws.follow(reads.observer)
        with (
            without_output(call.trace.captured),
            running_uncompiled(),
            _AccurateNorms(),
            drawing_from(key, draws),
            reads.observer.observing(),
        ):
            outcome = named_tensors("the result", call.invoke(), call)

        for name, tensor in signature.tensors.items():
            if name not in signature.owners and name not in signature.persistent.owners:
                copy = outcome[name] = copies[id(tensor)]
                outcome |= named_tensors(f"{name}.grad", copy.grad, call)
                for namespace, optimizer in optimizers.items():
                    for entry, value in optimizer.state.get(copy, {}).items():
                        outcome |= named_tensors(state_name(namespace, name, entry), value, call)
        for target, place, entry, build in call.trace.captured.effects:
            if target is Target.HOLDER and build is not None:
                name, contents = signature.namespaces[place]
                outcome |= named_tensors(f"the new {join(name, entry)}", dict(contents.items()).get(entry), call)
    return outcome


@contextmanager
def on_copies(signature: Signature, copies: dict[int, Tensor], left_alone: Container[int] = ()) -> Iterator[Swap]:
    """In this block, the signature's objects hold `copies` in place of their tensors, whose ids are the keys.

    Of the signature's random generators, only those whose ids are in `left_alone` may be drawn from.
    """
    for owner in signature.owners.values():
        copies[id(signature.tensor(owner))].grad = copies[id(signature.tensor(owner).grad)]
    for count in signature.persistent.counters.values():
        if torch.is_tensor(count):
            copies[id(count)] = count.clone()
    swap = Swap(signature, lambda tensor: copies.setdefault(id(tensor), tensor), signature.call.numbers.__getitem__)
    swap.left_alone = left_alone
    with swap.in_place(), ExitStack() as lent:
        for optimizer in signature.persistent.walk.optimizers.values():
            lent.enter_context(swapped_attributes(optimizer, _copied_state(optimizer, swap)))
        yield swap


def named_tensors(name: str, value: object, call: Call) -> Outcome:
    """Return the tensors in a nested object, under names that are derived from `name`."""
    found = [tensor.detach() for tensor in flatten_tensors(value, call.signature.persistent.walk.visited)[0]]
    return {name if len(found) == 1 else f"tensor {index} of {name}": tensor for index, tensor in enumerate(found)}


def copy_of(whole: Tensor, original: Any) -> Tensor:
    """Return a new leaf with the values of `whole`, which autograd treats as it does `original`."""
    copy = whole.detach().clone()
    if isinstance(original, torch.nn.Parameter):
        copy = torch.nn.Parameter(copy, requires_grad=False)
    copy.requires_grad_(original.requires_grad)
    if isinstance(original, Tensor):
        copy_autograd_settings(original, copy)
    return copy


def _copied_state(optimizer: torch.optim.Optimizer, swap: Swap) -> dict[str, Any]:
    """Return an optimizer's `state` and `param_groups`, with the swap's copies in place of their tensors."""

    def copied(entries: dict[Any, Any]) -> dict[Any, Any]:
        return {k: list(map(swap.substitute, v)) if type(v) is list else swap.substitute(v) for k, v in entries.items()}

    state = defaultdict(dict, {swap.substitute(owner): copied(entries) for owner, entries in optimizer.state.items()})
    return {"state": state, "param_groups": list(map(copied, optimizer.param_groups))}


class _AccurateNorms(TorchDispatchMode):
    """Computes float32 norms on the CPU in float64, so that the reference is not the less accurate of the two.

    Eager's CPU kernel adds a norm's terms one by one, and is 0.3% off for 38 million of them.
    """

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        returned = op(*args, **(kwargs or {}))
        if op in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar):
            for norm, tensor in zip(leaves(returned), leaves(args[0]), strict=True):
                if tensor.is_cpu and norm.dtype == tensor.dtype == torch.float32:
                    norm.copy_(aten.linalg_vector_norm(tensor.double(), *args[1:]))
        return returned

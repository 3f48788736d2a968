"""Running the plain function on copies of its state, with the random numbers that the compiled step would draw."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise._torch.tracing import OpOverload, TorchDispatchMode, schema_of
from shardwise.capture.callbacks import deferring
from shardwise.capture.captured import Target
from shardwise.capture.randomness import Draws
from shardwise.capture.reads import Reads
from shardwise.capture.results import Rebuilder
from shardwise.capture.signature import state_name
from shardwise.capture.swap import Swap, copy_autograd_settings, lent_attributes
from shardwise.capture.walk import Role, join
from shardwise.capture.writes import Writes
from shardwise.graph.functional import pure_form
from shardwise.rules.rule import RANDOM_REWRITES
from shardwise.runtime.traces import Call, running_plainly
from shardwise.trees import leaves

aten = torch.ops.aten

Outcome = dict[str, Tensor]  # Every tensor that a call returns or leaves behind, by name.


def eager_outcome(call: Call, wholes: list[Tensor]) -> Outcome:
    signature, copies, key = call.signature, {}, None
    for input, tensor, whole in zip(call.trace.inputs, call.inputs(), wholes, strict=True):
        if input.role is Role.RANDOM_KEY:
            key = whole
        elif tensor is not None:
            copies[id(tensor)] = _copy(whole, tensor)
    for owner in signature.owners.values():
        copies[id(signature.tensor(owner))].grad = copies[id(signature.tensor(owner).grad)]
    swap = Swap(signature, lambda tensor: copies.setdefault(id(tensor), tensor), signature.call.numbers.__getitem__)
    copies.update(
        {id(count): count.clone() for count in signature.standing.counters.values() if torch.is_tensor(count)}
    )

    with ExitStack() as stack:
        for tensor in call.trace.captured.adopted.values():  # These cannot be swapped, only put back.
            stack.callback(tensor.data.copy_, tensor.detach().clone())
        stack.enter_context(swap.in_place())
        optimizers = signature.standing.walk.optimizers
        for optimizer in optimizers.values():
            stack.enter_context(lent_attributes(optimizer, _copied_state(optimizer, swap)))
        reads, draws = Reads(signature), Draws()
        swap.by_step = Writes(signature, reads).by_step
        draws.follow(reads.observer)
        with ExitStack() as running:
            running.enter_context(reads.observer.observing())
            running.enter_context(running_plainly())
            running.enter_context(deferring(lambda *call: None))
            running.enter_context(_AccurateNorms())
            if key is not None:
                running.enter_context(_OurRandomNumbers(key, draws))
            if key is not None and key.device.type != "cpu":  # Fused kernels draw their own masks.
                running.enter_context(sdpa_kernel(SDPBackend.MATH))
            outcome = named_tensors("the result", call.invoke(), call)

        for name, tensor in signature.tensors.items():
            if name not in signature.owners and name not in signature.standing.owners:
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


def named_tensors(name: str, value: object, call: Call) -> Outcome:
    """The tensors in a nested object."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> int:
        found.append(tensor.detach())
        return 0

    Rebuilder(note, call.signature.standing.walk.visited).build_for(value)
    return {name if len(found) == 1 else f"tensor {index} of {name}": tensor for index, tensor in enumerate(found)}


def _copy(whole: Tensor, original: Any) -> Tensor:
    copy = whole.detach().clone()
    is_parameter = isinstance(original, torch.nn.Parameter)
    copy = (torch.nn.Parameter(copy, False) if is_parameter else copy).requires_grad_(original.requires_grad)
    if isinstance(original, Tensor):
        copy_autograd_settings(original, copy)
    return copy


def _copied_state(optimizer: torch.optim.Optimizer, swap: Swap) -> dict[str, Any]:
    def copied(entries: dict[Any, Any]) -> dict[Any, Any]:
        return {k: list(map(swap.substitute, v)) if type(v) is list else swap.substitute(v) for k, v in entries.items()}

    state = defaultdict(dict, {swap.substitute(owner): copied(entries) for owner, entries in optimizer.state.items()})
    return {"state": state, "param_groups": list(map(copied, optimizer.param_groups))}


class _AccurateNorms(TorchDispatchMode):
    """Eager's CPU kernel adds a norm's terms one by one, and is 0.3% off for 38 million of them."""

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        returned = op(*args, **(kwargs or {}))
        if op in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar):
            for norm, tensor in zip(leaves(returned), leaves(args[0]), strict=True):
                if tensor.is_cpu and norm.dtype == tensor.dtype == torch.float32:
                    norm.copy_(aten.linalg_vector_norm(tensor.double(), *args[1:]))
        return returned


class _OurRandomNumbers(TorchDispatchMode):
    def __init__(self, key: Tensor, draws: Draws) -> None:
        super().__init__()
        self._key, self._draws = key, draws

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        in_place = torch.Tag.nondeterministic_seeded in op.tags and schema_of(op).is_mutating
        rewrite = RANDOM_REWRITES.get(str(pure_form(op) if in_place else op))
        if rewrite is None:
            return op(*args, **kwargs)
        parameters = schema_of(op).parameters
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        targets = [given[parameter.name] for parameter in parameters if parameter.is_written]
        defaults = [p.default for p in parameters[len(args) :] if not p.keyword_only]
        kwargs.pop("out", None)
        drawn = rewrite(self._key ^ self._draws(), *args, *defaults, **kwargs)
        if not targets:
            return drawn
        results = list(leaves(drawn))  # What the operator returns, then what it writes.
        for target, result in zip(targets, results[-len(targets) :], strict=True):
            target.copy_(result)
        return results[0] if len(results) > len(targets) else targets[0]

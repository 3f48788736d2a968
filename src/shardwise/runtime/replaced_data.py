"""Steps that assign to a tensor's `.data`. As in eager code, the tensor's aliases must go on seeing the old values.

The program writes the new values into the old memory, which is quickest. So if anything else holds that memory, its
values are saved before the run and put back after it, and the tensor gets memory of its own.
"""

import torch
from torch import Tensor

from shardwise.errors import TraceError
from shardwise.frontend.call import Call
from shardwise.tensor.aliases import may_have_aliases, memory_id, with_aliases
from shardwise.tensor.geometry import Geometry
from shardwise.tensor.sharded import ShardedTensor


def save_old_values(call: Call) -> list[tuple[Tensor, Tensor]]:
    """Before the run, return each replaced tensor that may have aliases, with a copy of this rank's part of it."""
    replaced = call.trace.captured.replaced_data
    if not replaced:
        return []
    inputs = zip(call.trace.inputs, call.inputs(), strict=True)
    named = [(input.name, tensor) for input, tensor in inputs if input.name in replaced and memory_id(tensor)]
    are_aliased = may_have_aliases([tensor for _, tensor in named])
    shared = [entry for entry, is_aliased in zip(named, are_aliased, strict=True) if is_aliased]
    _refuse_aliases({name: tensor for name, tensor in shared if replaced[name]})
    return [(tensor, _own_part(tensor).clone()) for _, tensor in shared]


def restore_old_values(saved: list[tuple[Tensor, Tensor]]) -> None:
    """After a run that has made its updates, move the new values to new memory and put the old ones back."""
    for tensor, old in saved:
        with torch.inference_mode(tensor.is_inference()):
            new = tensor.detach().clone()
            _own_part(tensor).copy_(old)
            tensor.data = new


def _own_part(tensor: Tensor) -> Tensor:
    return tensor.local if type(tensor) is ShardedTensor else tensor.data


def _refuse_aliases(tensors: dict[str, Tensor]) -> None:
    """Raise `TraceError` if another tensor overlaps one of these, whose old memory the step goes on to use.

    The program does not compute what that memory holds in the end, so an alias could not be given the right values.
    """
    groups = with_aliases(tensors.values())
    for name, tensor in tensors.items():
        others = [other for other in groups.get(memory_id(tensor) or 0, []) if other is not tensor]
        if any(map(Geometry.of(tensor).overlaps, map(Geometry.of, others))):
            raise TraceError(
                f"the step assigns to {name}.data, and also changes that tensor's old memory or gives it to another "
                "tensor. A view or a state_dict() outside shares that memory, and would not see the change. Use "
                "copy_() in place of the assignment, or clone the view. No state was changed."
            )

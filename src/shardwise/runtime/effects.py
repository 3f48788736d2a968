"""What a call does besides running its program.

Before the run, it makes the inputs that the caller does not hold, and refuses inputs that share memory. After the run,
it repeats the step's *effects*: the assignments that its Python made while it was traced, such as `p.grad = None`.
"""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import CaptureError, Error, TraceError
from shardwise.frontend.call import Call
from shardwise.frontend.effects.callbacks import deferring_callbacks
from shardwise.frontend.effects.settings import apply_setting
from shardwise.frontend.guards.counters import write_counts
from shardwise.frontend.trace.captured import Captured, Target
from shardwise.ir.layout.sizes import at
from shardwise.ir.roles import Role
from shardwise.tensor.place import is_placed
from shardwise.tensor.sharded import Sharded
from shardwise.tensor.shards import Placement

# A byte of plain memory is (0, pointer). A byte of a sharded tensor is (the id of its memory, the offset in that).
Address = tuple[int, int]


def make_input(call: Call, index: int, shape: Sequence[int], rank: int) -> Tensor:
    """Make an input that the caller does not hold: a traced scalar, the random key, or new optimizer state."""
    name, role, *_ = call.trace.inputs[index]
    _, dtype, device = call.trace.graph.inputs[index].type
    captured = call.trace.captured
    value: float
    if role is Role.RANDOM_KEY:  # Every rank draws, so that generators which were seeded alike stay alike.
        if call.call_state.key is None:
            call.call_state.key = int(torch.randint(2**62, (), device="cpu"))
        value = call.call_state.key if rank == 0 else 0
    elif role is Role.DATA:  # The gradient of an output, which forward does not read.
        value = 0
    elif role is Role.NUMBER:
        value = call.numbers[captured.registers[name]]
    else:
        value = captured.fills[name]
    return torch.full(at(shape, call.sizes), value, dtype=dtype, device=device)


def finish_call(call: Call, outputs: list[Tensor], made: dict[str, Tensor]) -> tuple[object, list[Any]]:
    """Repeat the step's effects. Returns the step's result, and its callbacks as `(function, args, kwargs)`.

    `made` is the new optimizer state, by name.
    """
    captured, signature, numbers = call.trace.captured, call.signature, call.numbers
    for index in captured.differentiable:
        outputs[index] = _NoBackward.apply(outputs[index].requires_grad_())
    tensors = outputs + [made[name] for name in reversed(captured.fills)]
    if captured.counters:
        counters = [signature.persistent.counters[name] for name in captured.counters]
        write_counts(counters, [numbers[register] for register in captured.counters.values()])
    for place, attribute, setting in captured.settings:
        tensor = outputs[place] if isinstance(place, int) else signature.tensor(place)
        apply_setting(tensor, attribute, setting(tensors, numbers))
    namespaces = signature.namespaces if captured.effects else []
    totals, terms, callbacks = [], [], []
    for target, place, key, build in captured.effects:
        if build is None:
            value = None
        elif target is Target.CALL:
            value = build(tensors, [*numbers, signature])
        else:
            value = build(tensors, numbers)
        if target is Target.CALL:
            callbacks.append(value)
        elif target is Target.GRAD:
            signature.tensor(place).grad = value
        elif target is Target.ADDED_TO_GRAD:
            totals.append(signature.tensor(place).grad)
            terms.append(value)
        elif target is not Target.HISTORY:
            namespace = namespaces[place][1] if target is Target.HOLDER else _optimizer_dict(call, target, *place)
            if build:
                namespace[key] = value
            else:
                del namespace[key]
    if totals:
        with torch.no_grad():
            torch.ops.aten._foreach_add_.List(totals, terms)
        torch.autograd.graph.increment_version(totals)  # That operator does not do it for a sharded tensor.
    return captured.result(tensors, numbers), callbacks


@contextmanager
def without_output(captured: Captured) -> Iterator[None]:
    """Silence a traced function's callbacks, prints and warnings while its Python runs once more.

    They belong to the real call, and must not appear twice.
    """
    kinds = {effect.key for effect in captured.effects if effect.target is Target.CALL}
    with ExitStack() as stack:
        stack.enter_context(deferring_callbacks(lambda *call: None))
        if "print" in kinds:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        yield


def _optimizer_dict(call: Call, target: Target, name: str, part: Any) -> Any:
    """Return the dict that an effect assigns to: the group with the index `part`, or the state of that parameter."""
    optimizer = call.signature.persistent.walk.optimizers[name]
    if target is Target.OPTIMIZER_SETTING:
        return optimizer.param_groups[part]
    return optimizer.state[call.signature.tensor(part)]


class _NoBackward(torch.autograd.Function):
    """Raises an error if backward reaches an output of a compiled function.

    Without it, a loss that mixes the output with other terms would silently lack its gradients.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise Error(
            "backward() reached the output of a compiled function, which keeps no autograd graph. Compile a whole "
            "step, with loss.backward() inside it, or compile an nn.Module, whose outputs are differentiable."
        )


def refuse_shared_memory(call: Call, tensors: list[Any]) -> None:
    """Raise `TraceError` if an input that the step writes to overlaps another. A trace takes them to be separate."""
    names = [input.name for input in call.trace.inputs]
    written = set(call.trace.graph.written_inputs())
    dropped = call.trace.captured.dropped
    spans = {}
    for index, tensor in enumerate(tensors):
        is_known = type(tensor) in (Tensor, torch.nn.Parameter) or isinstance(tensor, Sharded)
        if is_known and tensor.numel() and names[index] not in dropped:
            spans[index] = _span(tensor)
    # Go through the inputs by address. Among the written ones so far (True) and among the rest (False), remember the
    # furthest end and whose it is.
    furthest: dict[bool, tuple[Address, int]] = {}
    for index, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        is_written = index in written
        for other_is_written, (other_end, other) in furthest.items():
            if start < other_end and (is_written or other_is_written):
                raise TraceError(
                    f"{names[index]} and {names[other]} share memory, and the step changes one of them in place. "
                    "Pass a clone of one, or pass the tensor that holds both."
                )
        furthest[is_written] = max(furthest.get(is_written, (end, index)), (end, index))


def _span(tensor: Tensor) -> tuple[Address, Address]:
    """Return the addresses of a tensor's first byte, and of the byte after its last."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if isinstance(tensor, Sharded):
        memory, start = tensor.root.memory_id(), int(tensor.storage_offset()) * tensor.element_size()
    else:
        memory, start = 0, tensor.data_ptr()
    return (memory, start), (memory, start + reach * tensor.element_size())


def refuse_clashing_layouts(call: Call, placements: dict[int, Placement | None]) -> None:
    """After state has been moved, raise `CaptureError` if a tensor did not end up in its planned layout.

    Tensors that share memory move together, so they cannot have different layouts.
    """
    tensors = call.inputs()
    for index, placement in placements.items():
        if not is_placed(tensors[index], placement):
            raise CaptureError(
                f"{call.trace.inputs[index].name} shares memory with another tensor of the step, which the plan lays "
                "out in another way. Tie them by assigning the Parameter itself, clone one, or pin both to 'R'."
            )

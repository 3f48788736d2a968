"""What a call does besides running the program: making its numbers and new state before, and Python's effects after."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import CaptureError, Error, TraceError
from shardwise.frontend.call import Call
from shardwise.frontend.effects.callbacks import deferring
from shardwise.frontend.effects.settings import apply_setting
from shardwise.frontend.guards.counters import write_counts
from shardwise.frontend.trace.captured import Captured, Target
from shardwise.ir.layout.sizes import at
from shardwise.ir.roles import Role
from shardwise.tensor.place import is_placed
from shardwise.tensor.sharded import Sharded
from shardwise.tensor.shards import Placement

Address = tuple[int, int]  # A byte of plain memory is (0, pointer). Each sharded tensor counts from its own start.


def made_input(call: Call, index: int, shape: Sequence[int], rank: int) -> Tensor:
    """An input that the caller does not hold: a live number, the random key, or optimizer state at its first step."""
    name, role, *_ = call.trace.inputs[index]
    _, dtype, device = call.trace.graph.inputs[index].type
    captured = call.trace.captured
    value: float
    if role is Role.RANDOM_KEY:  # Every rank draws, so that generators which were seeded alike stay alike.
        if call.attempts.key is None:
            call.attempts.key = int(torch.randint(2**62, (), device="cpu"))
        value = 0 if rank else call.attempts.key
    elif role is Role.DATA:  # The gradient of an output, which forward does not read.
        value = 0
    else:
        value = call.numbers[captured.registers[name]] if role is Role.NUMBER else captured.fills[name]
    return torch.full(at(shape, call.sizes), value, dtype=dtype, device=device)


def finish_call(call: Call, outputs: list[Tensor], made: dict[str, Tensor]) -> tuple[object, list[Any]]:
    """Make the step's assignments. Gives what it returns, and its callbacks, each with its arguments and keywords.

    `made` is the new optimizer state, by name.
    """
    captured, signature, numbers = call.trace.captured, call.signature, call.numbers
    for index in captured.differentiable:
        outputs[index] = _NoBackward.apply(outputs[index].requires_grad_())
    tensors = outputs + [made[name] for name in reversed(captured.fills)]
    if captured.counters:
        counters = [signature.standing.counters[name] for name in captured.counters]
        write_counts(counters, [numbers[register] for register in captured.counters.values()])
    for place, attribute, setting in captured.settings:
        apply_setting(
            outputs[place] if isinstance(place, int) else signature.tensor(place), attribute, setting(tensors, numbers)
        )
    namespaces = signature.namespaces if captured.effects else []
    totals, terms, callbacks = [], [], []
    for target, place, key, build in captured.effects:
        value = build(tensors, [*numbers, signature] if target is Target.CALL else numbers) if build else None
        if target is Target.CALL:
            callbacks.append(value)
        elif target is Target.GRAD:
            signature.tensor(place).grad = value
        elif target is Target.ADDED_TO_GRAD:
            totals.append(signature.tensor(place).grad)
            terms.append(value)
        elif target is not Target.HISTORY:
            namespace = namespaces[place][1] if target is Target.HOLDER else _of_optimizer(call, target, *place)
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
    """For running a traced function's Python once more. Its callbacks, prints and warnings belong to the real call."""
    kinds = {effect.key for effect in captured.effects if effect.target is Target.CALL}
    with ExitStack() as stack:
        stack.enter_context(deferring(lambda *call: None))
        if "print" in kinds:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        yield


def _of_optimizer(call: Call, target: Target, name: str, part: Any) -> Any:
    optimizer = call.signature.standing.walk.optimizers[name]
    is_setting = target is Target.OPTIMIZER_SETTING
    return optimizer.param_groups[part] if is_setting else optimizer.state[call.signature.tensor(part)]


class _NoBackward(torch.autograd.Function):
    """Without this, a loss that mixes the output with other terms would silently lack its gradients."""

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
    """The trace takes its inputs to be separate, so a write to one must not show in another."""
    names, changed = [input.name for input in call.trace.inputs], set(call.trace.graph.written_inputs())
    spans, dropped = {}, call.trace.captured.dropped
    for index, tensor in enumerate(tensors):
        is_known = type(tensor) in (Tensor, torch.nn.Parameter) or isinstance(tensor, Sharded)
        if is_known and tensor.numel() and names[index] not in dropped:
            spans[index] = _span(tensor)
    furthest: dict[bool, tuple[Address, int]] = {}  # Among written tensors and among the rest: the last end, and whose.
    for index, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        for is_written, (other_end, other) in furthest.items():
            if start < other_end and (is_written or index in changed):
                raise TraceError(
                    f"{names[index]} and {names[other]} share memory, and the step changes one of them in place. "
                    "Pass a clone of one, or pass the tensor that holds both."
                )
        furthest[index in changed] = max(furthest.get(index in changed, (end, index)), (end, index))


def _span(tensor: Tensor) -> tuple[Address, Address]:
    """The addresses of a tensor's first byte, and of the byte after its last."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if isinstance(tensor, Sharded):
        memory, start = tensor.root.memory_id(), int(tensor.storage_offset()) * tensor.element_size()
    else:
        memory, start = 0, tensor.data_ptr()
    return (memory, start), (memory, start + reach * tensor.element_size())


def refuse_clashing_layouts(call: Call, placements: dict[int, Placement | None]) -> None:
    """After state has been moved. Tensors that share memory move together, so they cannot have different layouts."""
    tensors = call.inputs()
    for index, placement in placements.items():
        if not is_placed(tensors[index], placement):
            raise CaptureError(
                f"{call.trace.inputs[index].name} shares memory with another tensor of the step, which the plan lays "
                "out in another way. Tie them by assigning the Parameter itself, clone one, or pin both to 'R'."
            )

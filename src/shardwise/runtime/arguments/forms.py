"""Looking at a call's real tensors, to tell the compiler in what form they come.

A tensor's `InputForm` is what decides, besides its shape and dtype, how it enters a program: whether it is sharded, is
a `from_local` part, is still in flight, or must stay whole.
"""

from dataclasses import replace
from typing import Any

import torch

from shardwise._torch.subclass import has_views
from shardwise.compiler.io_spec import InputForm, IOSpec, io_spec
from shardwise.compiler.options import Options
from shardwise.compiler.pipeline import normalise_step
from shardwise.frontend.call import Call, running_uncompiled
from shardwise.frontend.guards.signature import Pattern, Signature
from shardwise.frontend.scalars.branch_hints import BranchHints
from shardwise.frontend.trace.capture import capture
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.roles import STATE, Role
from shardwise.runtime.arguments.in_flight import is_in_flight
from shardwise.runtime.arguments.parts import Part
from shardwise.tensor.aliases import overlapping
from shardwise.tensor.dtensors import dtensor_placement, is_dtensor
from shardwise.tensor.facts import ensure_facts, find_facts
from shardwise.tensor.gather import is_split
from shardwise.tensor.sharded import ShardedTensor, planned_placement

_PLAIN = InputForm()


def keep_layout(tensor: torch.Tensor) -> None:
    """If this tensor is whole, forbid later plans to split it, since autograd graphs or optimizers refer to it."""
    if not is_split(tensor):
        ensure_facts(tensor).is_kept_whole = True


def form_of(tensor: object) -> InputForm:
    """Return the form that can be told from the tensor alone. This runs for every argument of every call."""
    if type(tensor) is torch.Tensor or tensor is None:
        return _PLAIN
    if type(tensor) is Part:  # Padding a part waits for it. So if any rank pads, no rank's part counts as in flight.
        return InputForm(None, tensor.dim, is_in_flight(tensor.tensor) and not tensor.is_ragged)
    if is_dtensor(tensor):
        placement = dtensor_placement(tensor)
        return InputForm(placement, None, placement is not None and is_in_flight(tensor))
    return InputForm(planned_placement(tensor), None, is_in_flight(tensor))


def input_forms(call: Call) -> list[InputForm]:
    """Return the form of each input of the call's trace, including whether it may be split in place."""
    tensors = call.inputs()
    forms = []
    for tensor in tensors:
        form = form_of(tensor)
        facts = find_facts(tensor)
        is_kept_whole = facts is not None and facts.is_kept_whole
        forms.append(form._replace(stays_whole=is_kept_whole and not form.placement))
    for index in call.trace.graph.written_inputs():
        if call.trace.inputs[index].role in (Role.BUFFER, Role.DATA):
            forms[index] = forms[index]._replace(can_be_split=_owns_its_memory(tensors[index]))
    for index in _state_that_shares_memory(call):
        forms[index] = InputForm(stays_whole=True)
    return forms


def _state_that_shares_memory(call: Call) -> list[int]:
    """Return the indices of used state that overlaps, such as a weight that is another's transpose.

    Only whole tensors can go on sharing memory whatever their shapes.
    """
    graph, tensors = call.trace.graph, call.inputs()
    state = [index for index, input in enumerate(call.trace.inputs) if input.role in STATE]
    if not overlapping([tensors[index] for index in state]):
        return []
    used = {*graph.users(), *graph.outputs, *graph.writes, *graph.writes.values()}
    state = [index for index in state if graph.inputs[index] in used]
    sharing = set(map(id, overlapping([tensors[index] for index in state])))
    return [index for index in state if id(tensors[index]) in sharing]


def _owns_its_memory(tensor: Any) -> bool:
    """Whether the tensor could be sharded in place, with no harm to a view, an autograd graph or a NumPy array."""
    if type(tensor) not in (torch.Tensor, ShardedTensor) or tensor.requires_grad or is_in_flight(tensor):
        return False
    if type(tensor) is ShardedTensor or tensor.is_meta:
        return True
    # A storage that NumPy shares is not resizable.
    return tensor.is_contiguous() and not has_views(tensor) and tensor.untyped_storage().resizable()


def spec_of(call: Call, options: Options, job_size: int) -> IOSpec:
    """Return the compiler's description of a call: the layouts of its inputs, and those wanted for its outputs."""
    return io_spec(call.trace, input_forms(call), call.sizes, options, job_size, lambda: _with_doubled_rows(call))


def _with_doubled_rows(call: Call) -> Trace:
    """Trace the call again, with twice as many rows in each `from_local` part.

    The compiler follows the batch dimension to the outputs, which it cannot do when that has size 1.
    """
    before = [(part, part.counts) for part in call.inputs() if type(part) is Part]
    try:
        for part, counts in before:
            part.counts = [2 * count for count in counts]
        with running_uncompiled():
            hints = BranchHints(likely=[call.trace.captured.scalar_program.path])
            options = call.trace.options._replace(with_backward=False)
            captured = capture(call.invoke, _with_new_shapes(call), "", options, hints).result()
        return normalise_step(call.trace.name, captured)
    finally:
        for part, counts in before:
            part.counts = counts


def _with_new_shapes(call: Call) -> Signature:
    """Return the call's signature, brought up to date with the shapes that its tensors now report."""
    patterns, sizes = dict(call.signature.patterns), dict(call.sizes)
    for name, (shape, strides) in call.signature.patterns.items():
        new_shape: list[int | str] = []
        for symbol, size in zip(shape, call.signature.tensor(name).shape, strict=True):
            if isinstance(symbol, str):
                sizes[symbol] = size
                new_shape.append(symbol)
            else:
                new_shape.append(size)
        patterns[name] = Pattern(tuple(new_shape), strides)
    return replace(call.signature, patterns=patterns, sizes=sizes)

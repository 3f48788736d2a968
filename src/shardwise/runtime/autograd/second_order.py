"""A compiled module's backward under `create_graph=True`.

Autograd cannot differentiate a compiled backward program. So the module's forward runs again as plain Python, with the
same arguments and random numbers, and autograd differentiates that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.job import Job
from shardwise.errors import Error
from shardwise.frontend.call import Call, running_uncompiled
from shardwise.frontend.guards.observer import Observer
from shardwise.frontend.trace.randomness import OperatorSeeds
from shardwise.frontend.trace.results import flatten_tensors
from shardwise.frontend.trace.swap import Swap
from shardwise.runtime.arguments.in_flight import waited
from shardwise.runtime.arguments.parts import Part
from shardwise.runtime.arguments.whole import Division, joined_rows, own_rows
from shardwise.runtime.effects import without_output
from shardwise.runtime.same_draws import drawing_from
from shardwise.source import capture_error_message, user_line
from shardwise.tensor import gradients, loans
from shardwise.tensor.dtensors import is_dtensor
from shardwise.trees import map_tree

_SAMPLES = 4  # About how many positions along each dimension of an output are kept, to compare with the repeat.


def history_of(tensor: Tensor) -> Tensor:
    """Return zeros that take no memory and whose gradient goes to `tensor`, to keep its history but not its values."""
    zeros: Tensor = _HistoryOnly.apply(tensor)
    return zeros


class PythonRepeat:
    """What it takes to run one call of a module again as Python."""

    def __init__(self, call: Call, held: dict[int, Tensor], old_values: dict[str, Tensor], job: Job) -> None:
        """`held` maps the ids of some arguments to their `history_of`, so that their values are not kept alive here.

        `old_values` has the inputs that the forward has written to, as they were before it, by name.
        """
        assert call.python is not None
        self._traces = call.python.traces
        self._captured, self._numbers = call.trace.captured, call.numbers
        self._old_values, self._job = old_values, job
        self._arguments = map_tree(call.python[1:], lambda _, x: held.get(id(x), x), shares=True)
        kind = call.trace.graph.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._samples: dict[int, Tensor] = {}

    def note_outputs(self, outputs: dict[int, Tensor]) -> None:
        """Keep a few values of each output, to tell later whether the module still computes the same."""
        self._samples = {index: _sample(output).clone() for index, output in outputs.items()}

    def gradients(
        self,
        grads: dict[int, Tensor],
        sources: list[Tensor],
        values: dict[int, Tensor],
        key: Tensor | None,
        division_of: Callable[[int], Division | None],
    ) -> list[Tensor | None]:
        """Run the forward again, and return differentiable gradients of `sources`, given `grads` of some outputs.

        `values` maps the id of each `held` tensor to the values of the argument that it replaced. `key` is the call's
        random key, and `division_of` says how an output's rows are divided among the ranks.
        """
        line = user_line()
        aliases: dict[int, Tensor] = {}

        def differentiable(tensor: Tensor) -> Tensor:
            if id(tensor) not in aliases:
                is_held = id(tensor) in values
                aliases[id(tensor)] = tensor + values[id(tensor)] if is_held else _SourceAlias.apply(tensor)
            return aliases[id(tensor)]

        outputs = self._outputs(differentiable, key)
        roots = []
        for index in grads:
            output, division = outputs.get(index), division_of(index)
            if output is not None and division is not None:
                output = own_rows(output, division, self._job)
            if output is None or (index in self._samples and not _is_close(_sample(output), self._samples[index])):
                raise Error(
                    "create_graph=True runs a compiled module's forward again, and that now gives another result. Run "
                    "this backward before you change the module or its arguments, or compile a whole step."
                )
            roots.append(output)
        with loans.lending():
            wanted = list(map(differentiable, sources))
            found = torch.autograd.grad(roots, wanted, list(grads.values()), create_graph=True, allow_unused=True)
        self._traces.on_second_derivative(
            capture_error_message("create_graph=True asks for a second derivative.", [line])
        )
        return list(found)

    def _outputs(self, differentiable: Callable[[Tensor], Tensor], key: Tensor | None) -> dict[int, Tensor]:
        """Run the forward as Python, leaving no trace in the state. Returns its outputs by their index in the graph."""
        signature, invoke = self._traces.read(*self._arguments)
        substitutes: dict[int, Tensor] = {}
        for name, tensor in signature.tensors.items():
            if name in self._old_values:
                substitutes[id(tensor)] = self._old_values[name].clone()
            elif type(tensor) is Part:
                rows = waited(tensor.tensor)
                rows = differentiable(rows) if rows.requires_grad else rows
                substitutes[id(tensor)] = joined_rows(rows, Division(tensor.dim, tensor.counts), self._job)
            else:
                own: Any = differentiable(tensor) if tensor.requires_grad else tensor
                substitutes[id(tensor)] = waited(own.full_tensor()) if is_dtensor(own) else own
        swap = Swap(signature, lambda tensor: substitutes.get(id(tensor), tensor), signature.call.numbers.__getitem__)
        observer, draws = Observer(), OperatorSeeds()
        draws.follow(observer)
        with (
            swap.in_place(),
            without_output(self._captured),
            loans.lending(),
            running_uncompiled(),
            torch.autocast(*self._autocast),
            drawing_from(key, draws),
            observer.observing(),
        ):
            returned = invoke()
        # Build the result around markers too, to learn which of its tensors is which output of the graph.
        lasting = signature.persistent.walk.visited
        markers = [torch.empty(0) for _ in range(len(self._captured.outputs))]
        places = {id(marker): index for index, marker in enumerate(markers)}
        marked, _ = flatten_tensors(self._captured.result(markers, self._numbers), lasting)
        pairs = zip(marked, flatten_tensors(returned, lasting)[0], strict=False)
        return {places[id(marker)]: output for marker, output in pairs if id(marker) in places}


def _sample(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]
    return tensor[tuple(slice(None, None, max(size // _SAMPLES, 1)) for size in tensor.shape)]


def _is_close(new: Tensor, old: Tensor) -> bool:
    """Compare loosely, since only a change of the module is looked for, and products may have been in bfloat16."""
    if new.shape != old.shape or not old.numel():
        return new.shape == old.shape
    scale = float(old.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(new.to(old.dtype), old, rtol=0, atol=0.05 * scale + 1e-6, equal_nan=True)


class _HistoryOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _SourceAlias(torch.autograd.Function):
    """Takes a source's place in the repeated forward, so that the source's hooks run only once.

    Every rank computes the whole of its gradient.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.source = tensor
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor | None:
        return gradients.set_aside_whole_batch_gradient(ctx.source, grad)

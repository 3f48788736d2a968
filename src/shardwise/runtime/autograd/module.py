"""Running a compiled module in the user's own loop: its forward program at once, and its backward from autograd.

The two were traced as one graph. That graph has an input for the gradient of each differentiable output, and an output
for the gradient of each parameter and argument that needs one.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import has_users_hooks
from shardwise._torch.profiler import named
from shardwise.backends.executable import TwoPartRunner, pick_tensors
from shardwise.comm import interrupts
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job
from shardwise.compiler.compilation import Compilation
from shardwise.frontend.call import Call
from shardwise.frontend.paths import PathHistory
from shardwise.ir.execute import plain_operators
from shardwise.ir.layout.sizes import Sizes
from shardwise.ir.roles import Role
from shardwise.runtime.arguments.in_flight import summing_copies
from shardwise.runtime.arguments.shards import RunInputs, Shards
from shardwise.runtime.autograd.attach import Forward, attached
from shardwise.runtime.autograd.deferred import Gradients
from shardwise.runtime.autograd.incomplete import feeding_outputs
from shardwise.runtime.autograd.second_order import PythonRepeat, history_of
from shardwise.runtime.binding import Binding
from shardwise.runtime.lock import one_at_a_time
from shardwise.tensor.gradients import note_local_loss, set_aside_summed_gradient
from shardwise.tensor.ledger import ledger

ByOutput = dict[int, Tensor]  # Tensors by the index of an output of the graph.


class ModuleBinding(Binding):
    """Runs a module's forward program, and gives its outputs an autograd node that runs the backward program."""

    def __init__(self, call: Call, compilation: Compilation, shards: Shards, job: Job, token: bytes) -> None:
        super().__init__(call, compilation, shards, job, token)
        assert compilation.parts is not None
        task = self._spec.task
        # What backward needs, by its place in the forward's inputs followed by its outputs.
        self._saved = compilation.parts.carried
        # For each differentiable output, the input that takes its gradient.
        self._gradient_inputs = {
            x.gradient_of: index for index, x in enumerate(task.inputs) if x.gradient_of is not None
        }
        # For each output that is a gradient, the input that it belongs to.
        self._owners = {
            index: shards.indices[output.owner]
            for index, output in enumerate(task.outputs)
            if output.owner and index not in self._immediate_outputs
        }
        # If an argument is in flight, the arguments' gradients come early, and travel while the rest are computed.
        self._early_gradients = self._leaving or list(self._owners)
        self._late_gradients = sorted(self._owners.keys() - self._early_gradients)
        self._saved_inputs = [place for place in self._saved if place < len(task.inputs)]
        self._data = [index for index, input in enumerate(task.inputs) if input.role is Role.DATA]
        self._feeding = feeding_outputs(call.trace.captured.graph, list(self._gradient_inputs))
        self._lazy = [index for index, lazy in call.trace.captured.lazy.items() if lazy.requires_grad]
        for index in self._lazy:
            for fed in self._gradient_inputs.keys() & call.trace.captured.lazy[index].feeds:
                self._feeding.setdefault(fed, []).append(index)
        # Parameters that the program gives no gradient. They get an edge from its node all the same, so that our hooks
        # on them run only once it is known whether the loss is local. A user's hook would be called with None.
        self._unused_parameters = [
            tensor
            for index, (input, tensor) in enumerate(zip(task.inputs, shards.persistent, strict=True))
            if input.role is Role.PARAMETER and tensor is not None and index not in self._owners.values()
            if self._spec.local_outputs and tensor.requires_grad and not has_users_hooks(tensor)
        ]

    def run(self, call: Call, paths: PathHistory) -> object:
        given = self.shards.given(call)
        tensors, sizes = given.tensors, given.sizes
        early, late = self._early_gradients, self._late_gradients
        deferred = None
        if self._leaving:  # The arguments' gradients travel while those of the state are worked out.
            deferred = self._deferred([tensors[self._owners[output]] for output in late], given)
        deferred_work = deferred.work if deferred else None
        old_values = self._old_values(given) if call.python else {}
        with plain_operators():
            results = self._execute(call, given, paths)
            outputs = self._outputs(given, results)

        def find_targets() -> list[tuple[Tensor, int]]:
            return [self.shards.gradient_target(tensors[self._owners[output]]) for output in early]

        targets = find_targets()
        saved = pick_tensors(self._saved, given.dense, len(given.dense), results)
        count = len(saved)
        # Backward must not keep a whole activation alive if it needs only a shard, so it holds only its history. An
        # activation that is saved as it is needs no check for writes from us, since autograd makes one.
        activations = [index for index in self._data if _is_activation(tensors[index])]
        unchanging = {
            self.shards.names[i]: tensors[i]
            for i in self._saved_inputs
            if isinstance(tensors[i], Tensor) and i not in activations
        }
        tensors = tensors.copy()
        for index in activations:
            tensors[index] = history_of(tensors[index])
        repeat = None  # What it takes to run this forward again as Python.
        if call.python is not None and deferred is None:
            held = {id(given.tensors[index]): tensors[index] for index in activations}
            repeat = PythonRepeat(call, held, old_values, self._job)
            repeat.note_outputs({index: outputs[index] for index in self._gradient_inputs})
            saved += [given.dense[index].data for index in activations]
        key = call.call_state.key if call.trace.is_random else None
        same_draws = self._same_draws()
        can_run_backward = self._backward_check()
        divisors = [divisor for _, divisor in targets]

        def gradients(outputs: list[int], shards: ByOutput) -> list[Tensor | None]:
            grads = {i: self.shards.output(i, shards[i], tensors, sizes) for i in outputs if i in shards}
            return [set_aside_summed_gradient(tensors[self._owners[i]], grads.get(i)) for i in outputs]

        def backward(saved: list[Tensor], grads: ByOutput) -> Gradients:
            """Run the backward program, or if that cannot give these gradients, repeat the forward as Python."""
            has_lazy_gradient = not grads.keys().isdisjoint(self._lazy)
            if has_lazy_gradient:
                self._note_lazy_gradient()
            if has_lazy_gradient or not can_run_backward(grads):
                with torch.enable_grad():
                    return [None if grad is None else grad.detach() for grad in backward_with_graph(saved, grads)]
            if not grads.keys().isdisjoint(self._spec.local_outputs):
                note_local_loss()
            # A device's backward has a thread of its own, for which the thread that holds the lock may be waiting.
            lock = one_at_a_time if self._device.type == "cpu" else nullcontext()
            with lock, interrupts.held(), named("run the backward of", self.compilation.name):
                ready, resume = self._backward(_truncated(saved, count), grads, tensors, sizes)
            if deferred_work is not None:
                deferred_work[:] = [plain_operators()(lambda: gradients(late, resume()))]
            current_divisors = [divisor for _, divisor in find_targets()] if summing_copies.get() else divisors
            return _divided(gradients(early, ready), current_divisors) + [None] * len(self._unused_parameters)

        def backward_with_graph(saved: list[Tensor], grads: ByOutput) -> Gradients:
            """Repeat the forward as Python, and let autograd differentiate that."""
            assert repeat is not None
            pairs = zip(activations, saved[count:], strict=True)
            values = {id(tensors[i]): self.shards.whole_input(i, shard.detach(), sizes) for i, shard in pairs}
            first_key = None if key is None else torch.tensor(self._job.share(lambda: key), device=self._device)
            wanted = [target for target, _ in find_targets()]
            with same_draws():
                found = repeat.gradients(
                    grads, wanted, values, first_key, lambda i: self.shards.division(i, tensors, sizes)
                )
            return _divided(found, divisors) + [None] * len(self._unused_parameters)

        sources = [target for target, _ in targets] + self._unused_parameters
        forward = Forward(
            outputs=outputs,
            differentiable=[*self._gradient_inputs, *self._lazy],
            sources=sources,
            saved=saved,
            unchanging=unchanging,
            backward=backward,
            backward_with_graph=backward_with_graph if repeat else None,
            deferred=deferred,
            feeding=self._feeding,
        )
        return self._finish(call, given, attached(forward))

    def _backward_check(self) -> Callable[[ByOutput], bool]:
        """Return a test of whether this run's backward program can run. If not, the forward is repeated as Python."""
        return lambda grads: True

    def _note_lazy_gradient(self) -> None:
        """Called when a lazy output gets a gradient. No program has that backward, so the forward is repeated."""

    def _same_draws(self) -> Callable[[], AbstractContextManager[object]]:
        """Return a context in which Python draws what the latest forward drew, if its key does not decide that."""
        return nullcontext

    def _old_values(self, given: RunInputs) -> dict[str, Tensor]:
        """Copy the inputs that the forward is about to write to, such as the vectors of a spectral norm."""
        written = ((self.shards.names[index], given.tensors[index]) for index in self.shards.written)
        return {name: tensor.detach().clone() for name, tensor in written if isinstance(tensor, Tensor)}

    def _agree_on_backward(self, outputs: tuple[int, ...], sizes: Sizes) -> None:
        """Check that all ranks are about to run the same backward, with gradients for the same outputs."""
        program = self.token.hex()
        description = {"the outputs that have a gradient": str(list(outputs)), "the program": program}
        shapes = [size for symbol, size in sizes.items() if symbol[0] == "s"]  # Forwards of two sizes may be waiting.
        description["the sizes of its forward"] = str(shapes)
        what = f"the backward of {self.compilation.name}"
        agree = partial(self._job.agree, token_of(program, outputs, shapes), lambda: description, what)
        ledger.enter_for_backward(self._job, what, agree)

    def _backward(
        self, saved: list[Tensor], grads: ByOutput, tensors: list[Any], sizes: Sizes
    ) -> tuple[ByOutput, Callable[[], ByOutput]]:
        """Start the backward program. Returns the gradients' shards that are ready, and a function that gives all."""
        outputs = tuple(grads)
        self._agree_on_backward(outputs, sizes)
        executable, gives = self.compilation.backward(outputs)
        saved += [
            self.shards.gradient_shard(i, self._gradient_inputs[i], grad, tensors, sizes) for i, grad in grads.items()
        ]
        if not isinstance(executable, TwoPartRunner):
            shards = dict(zip(gives, executable.run(saved, sizes), strict=False))
            return shards, lambda: shards

        def by_output(by_place: dict[int, Tensor]) -> ByOutput:
            return {output: by_place[place] for place, output in enumerate(gives) if place in by_place}

        ready, resume = executable.begin(saved, sizes)
        return by_output(ready), lambda: by_output(resume())


def _is_activation(argument: object) -> bool:
    return type(argument) is Tensor and argument.grad_fn is not None


def _divided(grads: list[Tensor | None], divisors: list[int]) -> list[Tensor | None]:
    pairs = zip(grads, divisors, strict=True)
    return [grad if grad is None or divisor == 1 else grad / divisor for grad, divisor in pairs]


def _truncated(saved: list[Tensor], count: int) -> list[Tensor]:
    """Shorten the list in place. A second list would keep alive the tensors that backward frees as it goes."""
    del saved[count:]
    return saved

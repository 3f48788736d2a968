"""A module in the user's own loop: its forward runs now, and its backward when autograd gets there."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from shardwise._torch.autograd import has_users_hooks
from shardwise._torch.profiler import named
from shardwise.backends.executable import Executable, Pausing
from shardwise.capture.walk import STATE, Role
from shardwise.comm import interrupts
from shardwise.comm.job import Job, token_of
from shardwise.graph.execute import plain_operators
from shardwise.lowering.halves import Halves
from shardwise.lowering.program import Program
from shardwise.runtime import parts
from shardwise.runtime.attach import Forward, attached
from shardwise.runtime.binding import Binding, gradient_target, history, row_counts
from shardwise.runtime.border import keep_layout
from shardwise.runtime.in_flight import summing_copies
from shardwise.runtime.incomplete import feeding_outputs
from shardwise.runtime.later import Gradients
from shardwise.runtime.lock import one_at_a_time
from shardwise.runtime.progress import stage
from shardwise.runtime.traces import Call
from shardwise.source import user_line
from shardwise.state.gradients import has_local_losses, note_local_loss, past_the_sum


class Backwards:
    """Which outputs get a gradient is known only in backward, so each combination is compiled when it first occurs."""

    def __init__(
        self, halves: Halves, name: str, leaving: list[int], build: Callable[[Program, list[int]], Executable | Pausing]
    ) -> None:
        self.halves, self.name, self._leaving, self._build = halves, name, leaving, build
        self._built: dict[tuple[int, ...], tuple[Executable | Pausing, list[int]]] = {}

    def from_outputs(self, outputs: tuple[int, ...], job: Job) -> tuple[Executable | Pausing, list[int]]:
        if outputs not in self._built:
            with stage(f"compiling the backward of {self.name}"):
                with job.busy():
                    program, gives = self.halves.backward(outputs)
                urgent = [place for place, output in enumerate(gives) if output in self._leaving]
                self._built[outputs] = self._build(program, urgent), gives
        return self._built[outputs]


class ModuleBinding(Binding):
    def __init__(self, backwards: Backwards, call: Call, *binding: Any) -> None:
        super().__init__(call, *binding)
        task, self._backwards = self._border.task, backwards
        self._brought = {i.gradient_of: index for index, i in enumerate(task.inputs) if i.gradient_of is not None}
        self._gradients = {
            index: self._indices[output.owner]
            for index, output in enumerate(task.outputs)
            if output.owner and index not in self._given_at_once
        }
        self._first = self._leaving or list(self._gradients)
        self._last = sorted(self._gradients.keys() - self._first)
        self._read = [at for at in backwards.halves.saved_places if at < len(task.inputs)]
        self._feeding = feeding_outputs(call.trace.captured.graph, list(self._brought))
        # Their hooks must wait to hear whether the loss is local. The user's own would be called with None.
        self._idle = [
            tensor
            for index, (input, tensor) in enumerate(zip(task.inputs, self._tensors, strict=True))
            if input.role is Role.PARAMETER and tensor is not None and index not in self._gradients.values()
            if self._border.local_outputs and tensor.requires_grad and not has_users_hooks(tensor)
        ]
        for index in self._gradients.values():
            if task.inputs[index].role in STATE and self._tensors[index] is not None:
                keep_layout(self._tensors[index])

    def run(self, call: Call, job: Job) -> Any:
        given, later = self._given(call, job), None
        tensors = given.tensors
        first, last = self._first, self._last
        if self._leaving:  # The arguments' gradients travel while those of the state are worked out.
            later = self._later([tensors[self._gradients[output]] for output in last], given)
        put_off = later.put_off if later else None
        with plain_operators():
            results = self._executable.run(given.dense, user_line)
            outputs = self._outputs(given, results, job)

        def find_targets() -> list[tuple[Tensor, int]]:
            return [gradient_target(tensors[self._gradients[output]], job) for output in first]

        targets = find_targets()
        shares = [share for _, share in targets]

        def gradients(outputs: list[int], shards: dict[int, Tensor]) -> list[Tensor | None]:
            grads = [self._output(i, shards[i], tensors, job) if i in shards else None for i in outputs]
            if not has_local_losses():
                return grads
            return [past_the_sum(tensors[self._gradients[i]], grad) for i, grad in zip(outputs, grads, strict=True)]

        def backward(saved: list[Tensor], grads: dict[int, Tensor]) -> Gradients:
            if not grads.keys().isdisjoint(self._border.local_outputs):
                note_local_loss()
            # A device's backward has a thread of its own, for which the thread that holds the lock may be waiting.
            lock = one_at_a_time if self._device.type == "cpu" else nullcontext()
            with lock, interrupts.held(), named("run the backward of", self._backwards.name):
                ready, resume = self._backward(saved, grads, tensors, job)
            if put_off is not None:
                put_off[:] = [plain_operators()(lambda: gradients(last, resume()))]
            divisors = [share for _, share in find_targets()] if summing_copies.get() else shares
            ordered = zip(gradients(first, ready), divisors, strict=True)
            found = [grad if grad is None or share == 1 else grad / share for grad, share in ordered]
            return found + [None] * len(self._idle)

        border = [*given.dense, *self._executable.program.devices, *results]
        saved: Any = [border[place] for place in self._backwards.halves.saved_places]
        unchanging = {self._names[index]: tensors[index] for index in self._read if isinstance(tensors[index], Tensor)}
        sources = [target for target, _ in targets] + self._idle
        forward = Forward(outputs, list(self._brought), sources, saved, unchanging, backward, later, self._feeding)
        return self._finish(call, given, attached(forward), job, partial(history, job))

    def _backward(
        self, saved: list[Tensor], grads: dict[int, Tensor], tensors: list[Any], job: Job
    ) -> tuple[dict[int, Tensor], Callable[[], dict[int, Tensor]]]:
        """The shards of the gradients that are ready, by output, and what gives them all."""
        outputs, program = tuple(grads), self.token.hex()
        description = {"the outputs that have a gradient": str(list(outputs)), "the program": program}
        job.agree(token_of(program, outputs), lambda: description, f"the backward of {self._backwards.name}")
        executable, gives = self._backwards.from_outputs(outputs, job)
        saved += [self._dense(self._gradient_shard(output, grad, tensors, job)) for output, grad in grads.items()]
        if isinstance(executable, Executable):
            shards = dict(zip(gives, executable.consume(saved, user_line), strict=False))
            return shards, lambda: shards
        ready, resume = executable.begin(saved, user_line)
        shards = {output: ready[place] for place, output in enumerate(gives) if place in ready}
        return shards, lambda: dict(zip(gives, resume(), strict=False))

    def _gradient_shard(self, output: int, grad: Tensor, tensors: list[Any], job: Job) -> Tensor:
        rows = self._border.local_outputs.get(output)
        if rows is None or job.size == 1:
            return self._shard_of(self._brought[output], grad, job)
        shape = self._border.task.graph.outputs[output].shape
        return parts.to_shard(grad, rows.dim, *row_counts(rows, shape, tensors, job), job, rows.outer)

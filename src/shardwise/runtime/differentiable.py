"""A module in the user's own loop: its forward runs now, and its backward when autograd gets there."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from shardwise._torch.profiler import named
from shardwise.backends.executable import Executable, Pausing
from shardwise.capture.walk import STATE
from shardwise.comm.job import Job, token_of
from shardwise.graph.execute import plain_operators
from shardwise.lowering.halves import Halves
from shardwise.lowering.program import Program
from shardwise.runtime import parts
from shardwise.runtime.attach import Forward, attached
from shardwise.runtime.binding import Binding, gradient_target, history, row_counts
from shardwise.runtime.border import keep_layout
from shardwise.runtime.effects import finish_call
from shardwise.runtime.in_flight import summing_copies
from shardwise.runtime.later import Gradients
from shardwise.runtime.progress import stage
from shardwise.runtime.traces import Call
from shardwise.source import user_line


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
    def __init__(self, backwards: Backwards, *binding: Any) -> None:
        super().__init__(*binding)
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
            return [self._output(i, shards[i], tensors, job) if i in shards else None for i in outputs]

        def backward(saved: list[Tensor], grads: dict[int, Tensor]) -> Gradients:
            with named("run the backward of", self._backwards.name):
                ready, resume = self._backward(saved, grads, tensors, job)
            if put_off is not None:
                put_off[:] = [plain_operators()(lambda: gradients(last, resume()))]
            divisors = [share for _, share in find_targets()] if summing_copies.get() else shares
            ordered = zip(gradients(first, ready), divisors, strict=True)
            return [grad if grad is None or share == 1 else grad / share for grad, share in ordered]

        border = [*given.dense, *self._executable.program.devices, *results]
        saved: Any = [border[place] for place in self._backwards.halves.saved_places]
        unchanging = {self._names[index]: tensors[index] for index in self._read if isinstance(tensors[index], Tensor)}
        sources = [target for target, _ in targets]
        outputs = attached(Forward(outputs, list(self._brought), sources, saved, unchanging, backward, later))
        return finish_call(call, outputs, self._new_state(call, given, job), partial(history, job))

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
        return parts.to_shard(grad, rows.dim, *row_counts(rows, shape, tensors, job), job)

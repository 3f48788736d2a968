"""A module in the user's own loop: its forward runs now, and its backward when autograd gets there."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise.backends.executable import Executable
from shardwise.capture.walk import STATE
from shardwise.comm.job import Job, token_of
from shardwise.lowering.halves import Halves
from shardwise.lowering.program import Program
from shardwise.runtime import parts
from shardwise.runtime.attach import Forward, attached
from shardwise.runtime.binding import Binding, gradient_target, row_counts
from shardwise.runtime.border import keep_layout
from shardwise.runtime.progress import stage
from shardwise.source import user_line


class Backwards:
    """Which outputs get a gradient is known only in backward, so each combination is compiled when it first occurs."""

    def __init__(self, halves: Halves, name: str, build: Callable[[Program], Executable]) -> None:
        self.halves, self.name, self._build = halves, name, build
        self._built: dict[tuple[int, ...], tuple[Executable, list[int]]] = {}

    def from_outputs(self, outputs: tuple[int, ...], job: Job) -> tuple[Executable, list[int]]:
        if outputs not in self._built:
            with stage(f"compiling the backward of {self.name}"):
                with job.busy():
                    program, gives = self.halves.backward(outputs)
                self._built[outputs] = self._build(program), gives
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
        self._read = [at for at in backwards.halves.saved_places if at < len(task.inputs)]
        for index in self._gradients.values():
            if task.inputs[index].role in STATE and self._tensors[index] is not None:
                keep_layout(self._tensors[index])

    def _with_history(
        self, outputs: list[Tensor], tensors: list[Any], inputs: list[Tensor], results: Sequence[Tensor], job: Job
    ) -> list[Tensor]:
        targets = [gradient_target(tensors[index], job) for index in self._gradients.values()]
        shares = [share for _, share in targets]

        def backward(saved: list[Tensor], grads: dict[int, Tensor]) -> list[Tensor | None]:
            found = self._backward(saved, grads, tensors, job)
            ordered = zip(map(found.get, self._gradients), shares, strict=True)
            return [grad if grad is None or share == 1 else grad / share for grad, share in ordered]

        border = [*inputs, *self._executable.program.devices, *results]
        saved: Any = [border[place] for place in self._backwards.halves.saved_places]
        unchanging = {self._names[index]: tensors[index] for index in self._read if isinstance(tensors[index], Tensor)}
        return attached(Forward(outputs, list(self._brought), [t for t, _ in targets], saved, unchanging, backward))

    def _backward(
        self, saved: list[Tensor], grads: dict[int, Tensor], tensors: list[Any], job: Job
    ) -> dict[int, Tensor]:
        outputs, program = tuple(grads), self.token.hex()
        description = {"the outputs that have a gradient": str(list(outputs)), "the program": program}
        job.agree(token_of(program, outputs), lambda: description, f"the backward of {self._backwards.name}")
        executable, gives = self._backwards.from_outputs(outputs, job)
        saved += [self._dense(self._gradient_shard(output, grad, tensors, job)) for output, grad in grads.items()]
        results = executable.consume(saved, user_line)
        return {index: self._output(index, shard, tensors, job) for index, shard in zip(gives, results, strict=False)}

    def _gradient_shard(self, output: int, grad: Tensor, tensors: list[Any], job: Job) -> Tensor:
        rows = self._border.local_outputs.get(output)
        if rows is None or job.size == 1:
            return self._shard_of(self._brought[output], grad, job)
        shape = self._border.task.graph.outputs[output].shape
        return parts.to_shard(grad, rows.dim, *row_counts(rows, shape, tensors, job), job)

"""A module in the user's own loop: its forward runs now, and its backward when autograd gets there."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.autograd import has_users_hooks
from shardwise._torch.profiler import named
from shardwise.backends.executable import Pausing, picked
from shardwise.comm import interrupts
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job
from shardwise.compiler.compilation import Compilation
from shardwise.frontend.call import Call
from shardwise.frontend.paths import Paths
from shardwise.ir.execute import plain_operators
from shardwise.ir.layout.sizes import Sizes
from shardwise.ir.roles import Role
from shardwise.runtime.arguments.in_flight import summing_copies
from shardwise.runtime.arguments.shards import Given, Shards
from shardwise.runtime.autograd.attach import Forward, attached
from shardwise.runtime.autograd.deferred import Gradients
from shardwise.runtime.autograd.incomplete import feeding_outputs
from shardwise.runtime.autograd.second_order import Repeat, history_of
from shardwise.runtime.binding import Binding
from shardwise.runtime.lock import one_at_a_time
from shardwise.tensor.gradients import note_local_loss, past_the_sum
from shardwise.tensor.ledger import ledger

ByOutput = dict[int, Tensor]


class ModuleBinding(Binding):
    def __init__(self, call: Call, compilation: Compilation, shards: Shards, job: Job, token: bytes) -> None:
        super().__init__(call, compilation, shards, job, token)
        assert compilation.parts is not None
        task, self._saved = self._spec.task, compilation.parts.carried
        self._brought = {i.gradient_of: index for index, i in enumerate(task.inputs) if i.gradient_of is not None}
        self._owners = {  # For an output that is a gradient, the input whose it is.
            index: shards.indices[output.owner]
            for index, output in enumerate(task.outputs)
            if output.owner and index not in self._given_at_once
        }
        self._first = self._leaving or list(self._owners)
        self._last = sorted(self._owners.keys() - self._first)
        self._read = [place for place in self._saved if place < len(task.inputs)]
        self._data = [index for index, input in enumerate(task.inputs) if input.role is Role.DATA]
        self._feeding = feeding_outputs(call.trace.captured.graph, list(self._brought))
        self._lazy = [index for index, lazy in call.trace.captured.lazy.items() if lazy.requires_grad]
        for index in self._lazy:
            for fed in self._brought.keys() & call.trace.captured.lazy[index].feeds:
                self._feeding.setdefault(fed, []).append(index)
        # Their hooks must wait to hear whether the loss is local. The user's own would be called with None.
        self._idle = [
            tensor
            for index, (input, tensor) in enumerate(zip(task.inputs, shards.standing, strict=True))
            if input.role is Role.PARAMETER and tensor is not None and index not in self._owners.values()
            if self._spec.local_outputs and tensor.requires_grad and not has_users_hooks(tensor)
        ]

    def run(self, call: Call, paths: Paths) -> object:
        given, deferred = self.shards.given(call), None
        tensors, sizes, first, last = given.tensors, given.sizes, self._first, self._last
        if self._leaving:  # The arguments' gradients travel while those of the state are worked out.
            deferred = self._deferred([tensors[self._owners[output]] for output in last], given)
        put_off = deferred.work if deferred else None
        old_values = self._old_values(given) if call.python else {}
        with plain_operators():
            results = self._execute(call, given, paths)
            outputs = self._outputs(given, results)

        def find_targets() -> list[tuple[Tensor, int]]:
            return [self.shards.gradient_target(tensors[self._owners[output]]) for output in first]

        targets = find_targets()
        saved = picked(self._saved, given.dense, len(given.dense), results)
        count = len(saved)
        # Autograd itself watches an activation that is saved as it is. Of any other, only the shard may stay alive.
        activations = [index for index in self._data if _is_activation(tensors[index])]
        unchanging = {
            self.shards.names[i]: tensors[i]
            for i in self._read
            if isinstance(tensors[i], Tensor) and i not in activations
        }
        tensors = tensors.copy()
        for index in activations:
            tensors[index] = history_of(tensors[index])
        repeat = None
        if call.python is not None and deferred is None:
            held = {id(given.tensors[index]): tensors[index] for index in activations}
            repeat = Repeat(call, held, old_values, self._job)
            repeat.note_outputs({index: outputs[index] for index in self._brought})
            saved += [given.dense[index].data for index in activations]
        key, same_draws = call.attempts.key if call.trace.is_random else None, self._same_draws()
        can_run_backward = self._backward_check()
        shares = [share for _, share in targets]

        def gradients(outputs: list[int], shards: ByOutput) -> list[Tensor | None]:
            grads = {i: self.shards.output(i, shards[i], tensors, sizes) for i in outputs if i in shards}
            return [past_the_sum(tensors[self._owners[i]], grads.get(i)) for i in outputs]

        def backward(saved: list[Tensor], grads: ByOutput) -> Gradients:
            if has_lazy_gradient := not grads.keys().isdisjoint(self._lazy):
                self._note_lazy_gradient()
            if has_lazy_gradient or not can_run_backward(grads):
                with torch.enable_grad():
                    return [None if grad is None else grad.detach() for grad in backward_with_graph(saved, grads)]
            if not grads.keys().isdisjoint(self._spec.local_outputs):
                note_local_loss()
            # A device's backward has a thread of its own, for which the thread that holds the lock may be waiting.
            lock = one_at_a_time if self._device.type == "cpu" else nullcontext()
            with lock, interrupts.held(), named("run the backward of", self.compilation.name):
                ready, resume = self._backward(_first(saved, count), grads, tensors, sizes)
            if put_off is not None:
                put_off[:] = [plain_operators()(lambda: gradients(last, resume()))]
            divisors = [share for _, share in find_targets()] if summing_copies.get() else shares
            ordered = zip(gradients(first, ready), divisors, strict=True)
            found = [grad if grad is None or share == 1 else grad / share for grad, share in ordered]
            return found + [None] * len(self._idle)

        def backward_with_graph(saved: list[Tensor], grads: ByOutput) -> Gradients:
            assert repeat is not None
            pairs = zip(activations, saved[count:], strict=True)
            values = {id(tensors[i]): self.shards.whole_input(i, shard.detach(), sizes) for i, shard in pairs}
            first_key = None if key is None else torch.tensor(self._job.share(lambda: key), device=self._device)
            wanted = [target for target, _ in find_targets()]
            with same_draws():
                found = repeat.gradients(
                    grads, wanted, values, first_key, lambda i: self.shards.division(i, tensors, sizes)
                )
            ordered = zip(found, shares, strict=True)
            return [x if x is None or share == 1 else x / share for x, share in ordered] + [None] * len(self._idle)

        sources = [target for target, _ in targets] + self._idle
        ways_back = backward, backward_with_graph if repeat else None
        differentiable = [*self._brought, *self._lazy]
        forward = Forward(outputs, differentiable, sources, saved, unchanging, *ways_back, deferred, self._feeding)
        return self._finish(call, given, attached(forward))

    def _backward_check(self) -> Callable[[ByOutput], bool]:
        """What says later whether this run's backward program can run. If not, the forward runs again as Python."""
        return lambda grads: True

    def _note_lazy_gradient(self) -> None:
        """The program has no backward from a lazy output, so the forward is about to run again as Python."""

    def _same_draws(self) -> Callable[[], AbstractContextManager[object]]:
        """What gives Python the random numbers of the forward that has just run, if its key does not."""
        return nullcontext

    def _old_values(self, given: Given) -> dict[str, Tensor]:
        """Copies of what the forward is about to write to, such as the vectors of a spectral norm."""
        written = ((self.shards.names[index], given.tensors[index]) for index in self.shards.written)
        return {name: tensor.detach().clone() for name, tensor in written if isinstance(tensor, Tensor)}

    def _agree_on_backward(self, outputs: tuple[int, ...], sizes: Sizes) -> None:
        program = self.token.hex()
        description = {"the outputs that have a gradient": str(list(outputs)), "the program": program}
        shapes = [size for symbol, size in sizes.items() if symbol[0] == "s"]  # Two forwards may be waiting.
        description["the sizes of its forward"] = str(shapes)
        what = f"the backward of {self.compilation.name}"
        agree = partial(self._job.agree, token_of(program, outputs, shapes), lambda: description, what)
        ledger.enter_for_backward(self._job, what, agree)

    def _backward(
        self, saved: list[Tensor], grads: ByOutput, tensors: list[Any], sizes: Sizes
    ) -> tuple[ByOutput, Callable[[], ByOutput]]:
        """The shards of the gradients that are ready, and what gives them all."""
        self._agree_on_backward(outputs := tuple(grads), sizes)
        executable, gives = self.compilation.backward(outputs)
        saved += [self.shards.gradient_shard(i, self._brought[i], grad, tensors, sizes) for i, grad in grads.items()]
        if not isinstance(executable, Pausing):
            shards = dict(zip(gives, executable.run(saved, sizes), strict=False))
            return shards, lambda: shards

        def by_output(by_place: dict[int, Tensor]) -> ByOutput:
            return {output: by_place[place] for place, output in enumerate(gives) if place in by_place}

        ready, resume = executable.begin(saved, sizes)
        return by_output(ready), lambda: by_output(resume())


def _is_activation(argument: object) -> bool:
    return type(argument) is Tensor and argument.grad_fn is not None


def _first(saved: list[Tensor], count: int) -> list[Tensor]:
    """The same list, since backward frees each tensor that only this holds."""
    del saved[count:]
    return saved

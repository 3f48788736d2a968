"""Running a compiled program for a call. This is the part of `dispatch.py`'s steps that every repeated call makes.

A *binding* ties a program to one trace and one set of live state, and works out beforehand all that does not change
from call to call. The bindings here run whole steps; `autograd/module.py` has the one for modules.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.executable import Hooks, InputsByIndex, TwoPartRunner
from shardwise.comm.job import Job
from shardwise.compiler.compilation import Compilation
from shardwise.frontend.call import Call
from shardwise.frontend.paths import PathHistory
from shardwise.frontend.trace.captured import Target
from shardwise.ir.execute import plain_operators
from shardwise.ir.roles import STATE
from shardwise.runtime.arguments.in_flight import earlier_waits
from shardwise.runtime.arguments.parts import Part
from shardwise.runtime.arguments.shards import RunInputs, Shards
from shardwise.runtime.autograd.deferred import DeferredBackward
from shardwise.runtime.effects import finish_call
from shardwise.tensor.applied_gradients import applied_in, note_applied
from shardwise.tensor.shards import dense_strides

Roots = list[tuple[Tensor, Tensor]]  # The tensors at which eager backward continues, each with its gradient.


class Binding:
    """A program that is ready to run for the calls of one trace. `token` is what ranks compare before each run."""

    def __init__(self, call: Call, compilation: Compilation, shards: Shards, job: Job, token: bytes) -> None:
        self.compilation, self.shards, self.token = compilation, shards, token
        self.persistent = call.signature.persistent  # The modules and optimizers whose state it is tied to.
        self._job, self._spec = job, compilation.planned.spec
        task, first_gradient = self._spec.task, self._spec.first_gradient
        self._device = self._spec.device
        self._leaving = self._spec.leaving  # The outputs that are wanted early: gradients, for arguments in flight.
        # All outputs but the gradients that a module's backward gives later.
        self._immediate_outputs = range(len(task.outputs) if first_gradient is None else first_gradient)
        self._updates_state = any(call.trace.inputs[index].role in STATE for index in shards.written)
        self._new_state = [index for index in shards.made if shards.names[index] in call.trace.captured.fills]
        self._applied = applied_in(call.trace.captured)
        # Each argument with an eager history that the step's backward reaches, and what builds its gradient.
        self._histories = [
            (shards.indices[place], build)
            for target, place, _, build in call.trace.captured.effects
            if target is Target.HISTORY and build
        ]

    def serves(self, call: Call) -> bool:
        """Whether the binding also fits this call's state and sizes, given that it was made for the call's trace."""
        is_known = self.persistent is call.signature.persistent and self.shards.are_agreed(call)
        return is_known and self.compilation.holds_at(call.sizes)

    def run(self, call: Call, paths: PathHistory) -> object:
        """Run the program and return the call's result. Raises `WrongGuess` if the call takes another path."""
        given = self.shards.given(call)
        with plain_operators():
            outputs = self._outputs(given, self._execute(call, given, paths))
        return self._finish(call, given, outputs)

    def _execute(self, call: Call, given: RunInputs, paths: PathHistory) -> Sequence[Tensor]:
        """Run the program on this rank's shards, and return the shards of its outputs."""
        self._probe(call, given, paths)
        return self.compilation.executable.run(given.dense.copy(), given.sizes, self._hooks(call))

    def _probe(self, call: Call, given: RunInputs, paths: PathHistory) -> None:
        """If the guessed path is doubtful, first run only the cheap work that decides branches.

        A wrong guess then raises `WrongGuess` before the whole program has been run, or even compiled.
        """
        compilation, hooks = self.compilation, self._hooks(call)
        is_unsure = call.trace.captured.scalar_program.decisions and (paths.was_wrong or not compilation.is_built)
        if is_unsure and (probe := compilation.probe) and compilation.probe_runner:
            verify = Hooks(lambda numbers: hooks.verify(probe.spread(numbers)))
            compilation.probe_runner.run(given.dense.copy(), given.sizes, verify)

    def _hooks(self, call: Call) -> Hooks:
        """Return what the program calls before it updates any state, first of all to verify the path."""
        verify = partial(call.trace.captured.scalar_program.verify_path, call.numbers, known=call.call_state.known)
        return Hooks(verify, self._begin_update)

    def _begin_update(self) -> None:
        if self._updates_state:
            self._job.progress.begin_update()

    def _outputs(self, given: RunInputs, results: InputsByIndex) -> list[Tensor]:
        """After the program has run, complete its writes and turn its outputs into tensors for the caller."""
        shards, tensors = self.shards, given.tensors
        if shards.written:
            self._begin_update()
            shards.write_back(given)
            # So that autograd notices, in a graph that saved one of them.
            written = [tensor for index in shards.written if (tensor := tensors[index]) is not None]
            torch.autograd.graph.increment_version([x.tensor if type(x) is Part else x for x in written])
            shards.replicas.accept_writes()
        shards.accept_caches(tensors)
        return [shards.output(index, results[index], tensors, given.sizes) for index in self._immediate_outputs]

    def _finish(self, call: Call, given: RunInputs, outputs: list[Tensor], continues_backward: bool = True) -> object:
        """Keep new state, repeat the step's Python effects, and return what the function returns.

        If `continues_backward`, the gradients of arguments also flow on into their eager history.
        """
        made = {}
        for index in self._new_state:
            name, _, owner, *_ = self._spec.task.inputs[index]
            strides = dense_strides(given.tensors[self.shards.indices[owner]]) if owner else None
            made[name] = self.shards.new_state(index, given, strides)
        returned, callbacks = finish_call(call, outputs, made)
        if self._applied:
            note_applied(call.signature.tensor(name).grad for name in self._applied)
        if continues_backward and self._histories:
            _backward(self._roots(call, given, outputs))
        if self._updates_state:
            self._job.progress.end_update()
        call.call_state.callbacks = callbacks
        return returned

    def _roots(self, call: Call, given: RunInputs, outputs: Any) -> Roots:
        """Pair each argument that has an eager history with its gradient. Only those of `outputs` are read."""
        roots = []
        for index, build in self._histories:
            (tensor, sharers), grad = self.shards.gradient_target(given.tensors[index]), build(outputs, call.numbers)
            roots.append((tensor, grad / sharers if sharers > 1 else grad))
        return roots

    def _deferred(self, sources: list[Tensor], given: RunInputs) -> DeferredBackward:
        """Make the autograd node for work that is to run while the arguments' gradients travel.

        Call it before the program runs. In backward, the node comes after those of the arguments' waits, even on a rank
        that has waited for an argument early.
        """
        arguments = (given.tensors[index] for index in self._spec.in_flight)
        return DeferredBackward(
            sources, self._device, earlier_waits(x.tensor if type(x) is Part else x for x in arguments)
        )


class PausingBinding(Binding):
    """Runs a step whose backward reaches an argument in flight, such as the result of a collective of `sw.comm`.

    The program pauses once that argument's gradient is ready. Eager backward then starts the reverse collective, and
    runs the rest of the program before it waits for it.
    """

    def run(self, call: Call, paths: PathHistory) -> object:
        given, executable = self.shards.given(call), self.compilation.executable
        assert isinstance(executable, TwoPartRunner)
        deferred = self._deferred([], given)
        has_grad = torch.is_grad_enabled()
        returned = []
        with plain_operators():
            ready, resume = executable.begin(given.dense.copy(), given.sizes, self._hooks(call))
            gradients = {i: self.shards.output(i, ready[i], given.tensors, given.sizes) for i in self._leaving}

        def finish() -> tuple[()]:
            with plain_operators():
                outputs = self._outputs(given, resume())
            with torch.set_grad_enabled(has_grad):
                returned.append(self._finish(call, given, outputs, continues_backward=False))
            return ()

        deferred.work.append(finish)
        _backward([*self._roots(call, given, gradients), (deferred.token, deferred.token.detach())])
        return returned.pop()


def _backward(roots: Roots) -> None:
    torch.autograd.backward([tensor for tensor, _ in roots], [grad for _, grad in roots])

"""A program bound to one rank and one back end."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise._torch.profiler import named
from shardwise.backends.eager import Runner, placed_constants
from shardwise.backends.script import Script, script_of
from shardwise.compiler.schedule.split import Paused
from shardwise.compiler.spmd.program import Program
from shardwise.compiler.spmd.runtime_checks import Verify, enforce
from shardwise.ir.graph import Graph
from shardwise.ir.layout.sizes import FIXED, Sizes

# Gives a graph's runner. The flag says that the graph is an update kernel, which must take vectors of any length.
Compiler = Callable[[Graph, bool], Runner]
ByPlace = Sequence[Tensor] | Mapping[int, Tensor]


class Hooks(NamedTuple):
    verify: Verify = len  # Gets the numbers that the run has read. It may raise, and then nothing has changed.
    before_updates: Callable[[], object] = bool


NO_HOOKS = Hooks()


class Runnable(Protocol):
    def run(self, inputs: list[Tensor], sizes: Sizes = FIXED, hooks: Hooks = ...) -> Sequence[Tensor]:
        """From contiguous shards, with autograd and autocast off. It may empty `inputs`, to free each when it can."""


class Executable:
    def __init__(self, program: Program, rank: int, compiler: Compiler, script: Script | None = None) -> None:
        self._program, main, script = program, program.graph, script or script_of(program.graph)
        self.fixed_inputs = [torch.tensor(rank, device=device) for device in program.devices] + placed_constants(main)
        runners = {graph.fingerprint: compiler(graph, any_length) for graph, any_length in graphs_of(program, script)}
        self._main = script.runner(lambda graph: runners[graph.fingerprint])
        self._updates = [(runners[kernel.fingerprint], operands) for kernel, operands in program.updates]
        updated, count = {place for update in program.updates for place in update.operands}, len(main.inputs)
        self._updated_inputs = [place for place in updated if place < count]
        self._kept_inputs = [*self._updated_inputs, *program.patched]
        self._updated_outputs = [(place, place - count) for place in updated if place >= count]

    def run(self, inputs: list[Tensor], sizes: Sizes = FIXED, hooks: Hooks = NO_HOOKS) -> Sequence[Tensor]:
        inputs += self.fixed_inputs
        kept = {place: inputs[place] for place in self._kept_inputs}
        try:
            outputs = self._main(inputs, sizes)
        except BaseException:
            if self._program.undos:  # A cache may hold some of this run's writes, so the state is in mid-update.
                hooks.before_updates()
            raise
        self.commit(kept, outputs, sizes, hooks)
        return outputs

    def commit(self, inputs: ByPlace, outputs: Sequence[Tensor], sizes: Sizes, hooks: Hooks) -> None:
        """Unless the checks pass, nothing stays changed."""
        if (checks := self._program.checks) is not None:
            try:
                enforce(checks, outputs[checks.output], hooks.verify)
            except BaseException:
                for input, places, old in self._program.undos:
                    inputs[input].index_put_(tuple(outputs[place] for place in places), outputs[old])
                raise
        if self._updates:
            # All at once, since each kernel pushes the interpreter out of the caches.
            flat = {place: _flat(inputs[place]) for place in self._updated_inputs}
            flat |= {place: _flat(outputs[index]) for place, index in self._updated_outputs}
            with named("update the state"):
                hooks.before_updates()
                for run, operands in [(run, [flat[place] for place in places]) for run, places in self._updates]:
                    run(operands, sizes)


def graphs_of(program: Program, script: Script) -> list[tuple[Graph, bool]]:
    """What a `Compiler` is given for it, each once."""
    graphs = [(graph, False) for graph in script.graphs()]
    graphs += [(update.kernel, update.takes_any_length) for update in program.updates]
    return list({graph.fingerprint: (graph, any_length) for graph, any_length in graphs}.values())


def _flat(tensor: Tensor) -> Tensor:
    return tensor.view(-1) if tensor.ndim else tensor


def picked(places: list[int], inputs: ByPlace, count: int, outputs: Sequence[Tensor]) -> list[Tensor]:
    """By place in a run's `count` inputs followed by its outputs."""
    return [inputs[place] if place < count else outputs[place - count] for place in places]


class Pausing:
    """A program in two parts, between which the caller starts transfers of its own."""

    def __init__(self, parts: Paused, build: Callable[[Program], Runnable]) -> None:
        self._parts, self._first, self._rest = parts, build(parts.first), build(parts.rest)

    def begin(
        self, inputs: list[Tensor], sizes: Sizes = FIXED, hooks: Hooks = NO_HOOKS
    ) -> tuple[dict[int, Tensor], Callable[[], dict[int, Tensor]]]:
        """The outputs that are ready, by place, and what runs the rest and gives them all."""
        parts, count = self._parts, len(inputs)
        kept = {place: inputs[place] for place in parts.carried if place < count}
        made = self._first.run(inputs, sizes, hooks)
        carried, ready = picked(parts.carried, kept, count, made), dict(zip(parts.early, made, strict=False))
        rest = partial(self._rest.run, carried, sizes, hooks)
        return ready, lambda: ready | dict(zip(parts.late, rest(), strict=False))

    def run(self, inputs: list[Tensor], sizes: Sizes = FIXED, hooks: Hooks = NO_HOOKS) -> Sequence[Tensor]:
        return [output for _, output in sorted(self.begin(inputs, sizes, hooks)[1]().items())]

"""A program that is ready to run on one rank, with one back end.

A run has three stages. The main graph computes, and changes no state except by patches to caches. Then its run-time
checks are read. Only if they pass do the update kernels write the state, so a failed step has changed nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise._torch.profiler import named
from shardwise.backends.eager import Runner, placed_constants
from shardwise.backends.script import Script, script_of
from shardwise.compiler.schedule.split import TwoParts
from shardwise.compiler.spmd.program import Program
from shardwise.compiler.spmd.runtime_checks import Verify, enforce
from shardwise.ir.graph import Graph
from shardwise.ir.layout.sizes import FIXED, Sizes

# Makes a graph's runner. The flag says that the graph is an update kernel, which must take vectors of any length.
Compiler = Callable[[Graph, bool], Runner]
# A run's inputs by index: all of them, or only those that are still needed.
InputsByIndex = Sequence[Tensor] | Mapping[int, Tensor]


def _do_nothing(*_: object) -> None:
    pass


class Hooks(NamedTuple):
    """What the caller wants done between a run's main graph and its updates."""

    # Gets the data-dependent scalars that the run has read. If it raises, no state has changed.
    verify: Verify = _do_nothing
    # Called once the state can no longer be left as it was.
    before_updates: Callable[[], object] = _do_nothing


NO_HOOKS = Hooks()


class Runnable(Protocol):
    """A program as the runtime sees it, whichever back end runs it."""

    def run(self, inputs: list[Tensor], sizes: Sizes = FIXED, hooks: Hooks = ...) -> Sequence[Tensor]:
        """Run on contiguous shards, with autograd and autocast off. It may empty `inputs`, to free each early."""


class Executable:
    """One rank's program, with its main graph and its update kernels compiled."""

    def __init__(self, program: Program, rank: int, compiler: Compiler, script: Script | None = None) -> None:
        self._program = program
        main = program.graph
        script = script or script_of(main)
        # The main graph takes these after the caller's inputs.
        self.fixed_inputs = [torch.tensor(rank, device=device) for device in program.devices] + placed_constants(main)

        runners = {graph.fingerprint: compiler(graph, any_length) for graph, any_length in graphs_of(program, script)}
        self._main = script.runner(lambda graph: runners[graph.fingerprint])
        self._updates = [(runners[kernel.fingerprint], operands) for kernel, operands in program.updates]

        # An update's operands are indices into the main graph's inputs followed by its outputs.
        operands = {place for update in program.updates for place in update.operands}
        input_count = len(main.inputs)
        self._updated_inputs = [place for place in operands if place < input_count]
        self._updated_outputs = [(place, place - input_count) for place in operands if place >= input_count]
        self._kept_inputs = [*self._updated_inputs, *program.patched]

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

    def commit(self, inputs: InputsByIndex, outputs: Sequence[Tensor], sizes: Sizes, hooks: Hooks) -> None:
        """Read the run's checks, and update the state if they pass. If not, undo any patches and raise."""
        if (checks := self._program.checks) is not None:
            try:
                enforce(checks, outputs[checks.output], hooks.verify)
            except BaseException:
                for input, places, old in self._program.undos:
                    inputs[input].index_put_(tuple(outputs[place] for place in places), outputs[old])
                raise
        if self._updates:
            # Prepare all operands first, since each kernel pushes Python's interpreter out of the CPU's caches.
            flat = {place: _flat(inputs[place]) for place in self._updated_inputs}
            flat |= {place: _flat(outputs[index]) for place, index in self._updated_outputs}
            with named("update the state"):
                hooks.before_updates()
                calls = [(run, [flat[place] for place in places]) for run, places in self._updates]
                for run, operands in calls:
                    run(operands, sizes)


def graphs_of(program: Program, script: Script) -> list[tuple[Graph, bool]]:
    """The distinct graphs to compile for a program, each with the flag that a `Compiler` takes."""
    graphs = [(graph, False) for graph in script.graphs()]
    graphs += [(update.kernel, update.takes_any_length) for update in program.updates]
    return list({graph.fingerprint: (graph, any_length) for graph, any_length in graphs}.values())


def _flat(tensor: Tensor) -> Tensor:
    return tensor.view(-1) if tensor.ndim else tensor


def pick_tensors(places: list[int], inputs: InputsByIndex, count: int, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Pick tensors by their indices in a run's `count` inputs followed by its outputs."""
    return [inputs[place] if place < count else outputs[place - count] for place in places]


class TwoPartRunner:
    """Runs a program in two parts, between which the caller can start collectives of its own."""

    def __init__(self, parts: TwoParts, build: Callable[[Program], Runnable]) -> None:
        self._parts = parts
        self._first = build(parts.first)
        self._rest = build(parts.rest)

    def begin(
        self, inputs: list[Tensor], sizes: Sizes = FIXED, hooks: Hooks = NO_HOOKS
    ) -> tuple[dict[int, Tensor], Callable[[], dict[int, Tensor]]]:
        """Run the first part. Return its outputs by index, and a function that runs the rest and returns them all."""
        parts, count = self._parts, len(inputs)
        kept = {place: inputs[place] for place in parts.carried if place < count}
        made = self._first.run(inputs, sizes, hooks)
        carried = pick_tensors(parts.carried, kept, count, made)
        ready = dict(zip(parts.early, made, strict=False))
        rest = partial(self._rest.run, carried, sizes, hooks)
        return ready, lambda: ready | dict(zip(parts.late, rest(), strict=False))

    def run(self, inputs: list[Tensor], sizes: Sizes = FIXED, hooks: Hooks = NO_HOOKS) -> Sequence[Tensor]:
        """Run both parts without a pause."""
        _, run_rest = self.begin(inputs, sizes, hooks)
        return [output for _, output in sorted(run_rest().items())]

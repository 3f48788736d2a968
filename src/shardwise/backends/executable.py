"""A program bound to one rank and one back end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwise._torch.profiler import named
from shardwise.backends.eager import Runner, placed_constants
from shardwise.graph.ir import Graph
from shardwise.lowering.pause import Paused
from shardwise.lowering.program import Program
from shardwise.lowering.verdict import enforce

# Gives a graph's runner. The flag says that the graph is an update kernel, which must take vectors of any length.
Compiler = Callable[[Graph, bool], Runner]


class Executable:
    def __init__(self, program: Program, rank: int, compiler: Compiler) -> None:
        self.program = program
        self.is_updating = False  # Between runs, it says that an exception ended the updates.
        ranks = [torch.tensor(rank, device=device) for device in program.devices]
        self.fixed_inputs = ranks + placed_constants(program.graph)
        main = program.graph
        kernels = {update.kernel.fingerprint: update.kernel for update in program.updates}
        # Ranks that share a cache compile each graph once between them, so they start at different ends.
        graphs = [main, *kernels.values()][:: -1 if rank % 2 else 1]
        runners = {graph: compiler(graph, graph is not main) for graph in graphs}
        self._main = runners[main]
        self._updates = [(runners[kernels[update.kernel.fingerprint]], update.operands) for update in program.updates]
        self._updated = {place for update in program.updates for place in update.operands}

    def run(self, inputs: list[torch.Tensor], call_site: Callable[[], str]) -> Sequence[torch.Tensor]:
        """`inputs` are this rank's contiguous shards. Autograd and autocast must be off."""
        outputs = self._main(inputs + self.fixed_inputs)
        self.commit(inputs, outputs, call_site)
        return outputs

    def consume(self, inputs: list[torch.Tensor], call_site: Callable[[], str]) -> Sequence[torch.Tensor]:
        """`run`, but it may empty `inputs`, and free each tensor after its last use."""
        kept: list[Any] = [tensor if place in self._updated else None for place, tensor in enumerate(inputs)]
        inputs += self.fixed_inputs
        outputs = self._main(inputs)
        self.commit(kept, outputs, call_site)
        return outputs

    def commit(self, inputs: list[torch.Tensor], outputs: Sequence[torch.Tensor], call_site: Callable[[], str]) -> None:
        program = self.program
        if program.verdict is not None:
            enforce(program.verdict, outputs[program.verdict.output], call_site)
        if self._updates:
            border = [*inputs, *self.fixed_inputs[: len(program.devices)], *outputs]
            # All at once, since each kernel pushes the interpreter out of the caches.
            flat = {place: border[place].view(-1) if border[place].ndim else border[place] for place in self._updated}
            with named("update the state"):
                self.is_updating = True
                for run, operands in [(run, [flat[place] for place in places]) for run, places in self._updates]:
                    run(operands)
                self.is_updating = False


class Pausing:
    """A program in two parts, between which the caller starts transfers of its own."""

    def __init__(self, program: Program, parts: Paused, build: Callable[[Program], Executable]) -> None:
        self.program, self._takes, self._gives = program, parts.takes, parts.gives
        self._first, self._rest = build(parts.first), build(parts.rest)

    def begin(
        self, inputs: list[torch.Tensor], call_site: Callable[[], str]
    ) -> tuple[dict[int, torch.Tensor], Callable[[], list[torch.Tensor]]]:
        """The outputs that are ready, by place, and what runs the rest and gives them all. It may empty `inputs`."""
        count = len(inputs)
        kept = {place: inputs[place] for place in self._takes if place < count}
        made = self._first.consume(inputs, call_site)
        taken = [kept[place] if place < count else made[place - count] for place in self._takes]
        ready = {output: made[place] for output, place in enumerate(self._gives) if place < len(made)}
        passed = len(made)

        def resume() -> list[torch.Tensor]:
            rest = self._rest.consume(taken, call_site)
            return [ready[i] if i in ready else rest[place - passed] for i, place in enumerate(self._gives)]

        return ready, resume

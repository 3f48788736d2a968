"""A program bound to one rank and one back end."""

from collections.abc import Callable, Sequence

import torch

from shardwise.backends.eager import Runner, placed_constants
from shardwise.graph.ir import Graph
from shardwise.lowering.program import Program
from shardwise.lowering.verdict import enforce

# Gives a graph's runner. The flag says that the graph is an update kernel, which must take vectors of any length.
Compiler = Callable[[Graph, bool], Runner]


class Executable:
    def __init__(self, program: Program, rank: int, compiler: Compiler) -> None:
        self.program = program
        ranks = [torch.tensor(rank, device=device) for device in program.devices]
        self.fixed_inputs = ranks + placed_constants(program.graph)
        self._main = compiler(program.graph, False)
        kernels = {update.kernel.fingerprint: update.kernel for update in program.updates}
        runners = {fingerprint: compiler(kernel, True) for fingerprint, kernel in kernels.items()}
        self._updates = [(runners[update.kernel.fingerprint], update.operands) for update in program.updates]

    def run(self, inputs: list[torch.Tensor], call_site: Callable[[], str]) -> Sequence[torch.Tensor]:
        """`inputs` are this rank's contiguous shards. Autograd and autocast must be off."""
        outputs = self._main(inputs + self.fixed_inputs)
        self.commit(inputs, outputs, call_site)
        return outputs

    def consume(self, inputs: list[torch.Tensor], call_site: Callable[[], str]) -> Sequence[torch.Tensor]:
        """`run`, for a program with no updates. It may empty `inputs`, and free each tensor after its last use."""
        inputs += self.fixed_inputs
        outputs = self._main(inputs)
        self.commit([], outputs, call_site)
        return outputs

    def commit(self, inputs: list[torch.Tensor], outputs: Sequence[torch.Tensor], call_site: Callable[[], str]) -> None:
        program = self.program
        if program.verdict is not None:
            enforce(program.verdict, outputs[program.verdict.output], call_site)
        if self._updates:
            border = [*inputs, *self.fixed_inputs[: len(program.devices)], *outputs]
            for run, operands in self._updates:
                run([border[place].view(-1) if border[place].ndim else border[place] for place in operands])

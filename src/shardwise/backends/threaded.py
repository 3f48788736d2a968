"""Running Inductor's code for every rank of a program in one process, with a thread for each."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from shardwise.backends import inductor
from shardwise.backends.aliasing import shared_places
from shardwise.backends.cpu.choice import Kernels, fastest_kernels
from shardwise.backends.executable import NO_HOOKS, Executable, Hooks, graphs_of
from shardwise.backends.script import script_of
from shardwise.backends.simulator import received, received_rows
from shardwise.comm.spec import parse_spec
from shardwise.compiler.spmd.program import Program
from shardwise.errors import MismatchError
from shardwise.ir.layout.sizes import FIXED, Sizes

_Ticket = tuple[list[Tensor], str, Sequence[int]]


def run_compiled(
    program: Program, inputs: list[list[Tensor]], sizes: Sizes = FIXED, hooks: Hooks = NO_HOOKS
) -> list[Sequence[Tensor]]:
    """As `simulate`. Results that share memory are a `MismatchError`, since their values would not show it."""
    links, is_inference = _Links(program.mesh.size), torch.is_inference_mode_enabled()
    on_cpu = all(device.type == "cpu" for device in program.devices)
    kernels = fastest_kernels(has_compiler=True) if on_cpu else Kernels(has_compiler=True)
    compiler = functools.partial(inductor.compiler, kernels=kernels, begin=links.begin, finish=links.finish)
    once, script = functools.cache(compiler), script_of(program.graph, shares_layers=True)
    inductor.generate_together(graphs_of(program, script), kernels)
    ranks = [Executable(program, rank, once, script) for rank in range(len(inputs))]

    def run(rank: int) -> Sequence[Tensor]:
        links.own.rank = rank
        try:
            with torch.inference_mode(is_inference), torch.no_grad():
                return ranks[rank].run(inputs[rank].copy(), sizes, hooks)
        except BaseException:
            links.meeting.abort()
            raise

    with ThreadPoolExecutor(len(ranks)) as pool:
        try:
            runs = [pool.submit(run, rank) for rank in range(len(ranks))]
            # The cause comes before the failures of the ranks that waited for it.
            causes = sorted(runs, key=lambda run: isinstance(run.exception(), threading.BrokenBarrierError))
        finally:
            links.meeting.abort()
    for ended in causes:
        ended.result()
    outputs = [ended.result() for ended in runs]
    held = [x.untyped_storage() for own, rank in zip(inputs, ranks, strict=True) for x in own + rank.fixed_inputs]
    for place in shared_places([output for own in outputs for output in own], held):
        value = program.graph.outputs[place % len(program.graph.outputs)]
        line = f" from {value.node.source}" if value.node and value.node.source else ""
        raise MismatchError(f"the result {value}{line} shares memory with an input, a constant or another result")
    return outputs


class _Links:
    """All ranks run the same code, so they meet at each wait. As in the simulator, inputs are read only then."""

    def __init__(self, size: int) -> None:
        self.own, self.meeting = threading.local(), threading.Barrier(size)
        self._given: list[_Ticket] = [([], "", ())] * size

    def begin(self, inputs: list[Tensor], spec: str, splits: Sequence[int] = ()) -> _Ticket:
        return inputs, spec, splits

    def finish(self, ticket: _Ticket) -> list[Tensor]:
        rank, spec = self.own.rank, parse_spec(ticket[1])
        (group,) = (group for group in spec.groups if rank in group)
        self._given[rank] = ticket
        self.meeting.wait()
        tensors, _, splits = zip(*(self._given[member] for member in group), strict=True)
        given, place = zip(*tensors, strict=True), group.index(rank)
        results = [
            received_rows(x, splits, place) if ticket[2] else received(spec.kind, spec.op, x, place) for x in given
        ]
        self.meeting.wait()
        return results

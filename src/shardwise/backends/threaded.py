"""Running Inductor's code for every rank of a program in one process, with a thread for each rank.

This tests the generated code without real ranks. The collectives are the simulator's.
"""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from shardwise.backends import inductor
from shardwise.backends.aliasing import indices_to_copy
from shardwise.backends.cpu.choice import Kernels, fastest_kernels
from shardwise.backends.executable import NO_HOOKS, Executable, Hooks, graphs_of
from shardwise.backends.repeats import CompileCosts
from shardwise.backends.script import script_of
from shardwise.backends.simulator import received, received_rows
from shardwise.comm.spec import parse_spec
from shardwise.compiler.spmd.program import Program
from shardwise.errors import MismatchError
from shardwise.ir.layout.sizes import FIXED, Sizes

_Ticket = tuple[list[Tensor], str, Sequence[int]]  # A collective's inputs, its spec, and any uneven splits.


def run_compiled(
    program: Program, inputs: list[list[Tensor]], sizes: Sizes = FIXED, hooks: Hooks = NO_HOOKS
) -> list[Sequence[Tensor]]:
    """Like `simulate`, with compiled code.

    Raises `MismatchError` if results share memory, since comparing their values would not show that.
    """
    collectives = _ThreadCollectives(program.mesh.size)
    is_inference = torch.is_inference_mode_enabled()
    on_cpu = all(device.type == "cpu" for device in program.devices)
    kernels = fastest_kernels() if on_cpu else Kernels()
    compiler = functools.partial(inductor.compiler, kernels=kernels, begin=collectives.begin, finish=collectives.finish)
    compile_once = functools.cache(compiler)
    script = script_of(program.graph, CompileCosts(ranks=program.mesh.size))
    inductor.generate_together(graphs_of(program, script), kernels)
    ranks = [Executable(program, rank, compile_once, script) for rank in range(len(inputs))]

    def run(rank: int) -> Sequence[Tensor]:
        collectives.this_thread.rank = rank
        try:
            with torch.inference_mode(is_inference), torch.no_grad():
                return ranks[rank].run(inputs[rank].copy(), sizes, hooks)
        except BaseException:
            collectives.barrier.abort()
            raise

    with ThreadPoolExecutor(len(ranks)) as pool:
        try:
            runs = [pool.submit(run, rank) for rank in range(len(ranks))]
            # Raise the error of the rank that failed, and not those of the ranks that were waiting for it.
            causes = sorted(runs, key=lambda run: isinstance(run.exception(), threading.BrokenBarrierError))
        finally:
            collectives.barrier.abort()
    for ended in causes:
        ended.result()
    outputs = [ended.result() for ended in runs]
    held = [x.untyped_storage() for own, rank in zip(inputs, ranks, strict=True) for x in own + rank.fixed_inputs]
    for place in indices_to_copy([output for own in outputs for output in own], held):
        value = program.graph.outputs[place % len(program.graph.outputs)]
        line = f" from {value.node.source}" if value.node and value.node.source else ""
        raise MismatchError(f"the result {value}{line} shares memory with an input, a constant or another result")
    return outputs


class _ThreadCollectives:
    """Collectives among threads. All ranks run the same code, so they can meet at a barrier in each wait.

    As in the simulator, a collective's inputs are read only then.
    """

    def __init__(self, size: int) -> None:
        self.this_thread = threading.local()
        self.barrier = threading.Barrier(size)
        self._given: list[_Ticket] = [([], "", ())] * size

    def begin(self, inputs: list[Tensor], spec: str, splits: Sequence[int] = ()) -> _Ticket:
        return inputs, spec, splits

    def finish(self, ticket: _Ticket) -> list[Tensor]:
        _, spec_text, own_splits = ticket
        rank = self.this_thread.rank
        spec = parse_spec(spec_text)
        (group,) = (group for group in spec.groups if rank in group)
        self._given[rank] = ticket
        self.barrier.wait()
        tensors, _, splits = zip(*(self._given[member] for member in group), strict=True)
        place = group.index(rank)
        results = [
            received_rows(parts, splits, place) if own_splits else received(spec.kind, spec.op, parts, place)
            for parts in zip(*tensors, strict=True)
        ]
        self.barrier.wait()  # No rank may change its inputs while another still reads them.
        return results

"""Running every rank of a program in one process, node by node."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from shardwise.backends.eager import bound_inputs, finish, interpreter
from shardwise.backends.executable import NO_HOOKS, Executable, Hooks
from shardwise.graph.execute import last_uses, run_node, store_results
from shardwise.graph.ir import Node, TensorType, Value
from shardwise.layout.mesh import rank_groups
from shardwise.layout.sizes import FIXED, Sizes, at
from shardwise.lowering.program import START, WAIT, Program, Transfer

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}

Observer = Callable[[Node, list[dict[Value, Tensor]]], None]


class Simulation:
    """All ranks as one `Runnable`. Each tensor has the ranks' shards, stacked."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def run(self, inputs: list[Tensor], sizes: Sizes = FIXED, hooks: Hooks = NO_HOOKS) -> Sequence[Tensor]:
        by_rank = [[shards[rank].clone() for shards in inputs] for rank in range(self._program.mesh.size)]
        outputs = simulate(self._program, by_rank, sizes, hooks)
        for place in self._program.written_inputs():
            inputs[place].copy_(torch.stack([own[place] for own in by_rank]))
        return [torch.stack(shards) for shards in zip(*outputs, strict=True)]


def simulate(
    program: Program,
    inputs: list[list[Tensor]],
    sizes: Sizes = FIXED,
    hooks: Hooks = NO_HOOKS,
    observe: Observer | None = None,
) -> list[Sequence[Tensor]]:
    """Each rank's outputs, from each rank's inputs, which are updated in place.

    A transfer's results do not exist until its wait, and it reads its inputs only then, so a use that comes too
    early fails, and so does an input that is not kept alive.
    """
    graph = program.graph
    ranks = [Executable(program, rank, lambda graph, _: interpreter(graph)) for rank in range(program.mesh.size)]
    tensors = [bound_inputs(graph, own + rank.fixed_inputs) for own, rank in zip(inputs, ranks, strict=True)]
    dying = last_uses(graph)
    for node in graph.nodes:
        if node.op is WAIT:
            start = node.operands[0].node
            assert start is not None
            _deliver(program, program.transfers[start], node, tensors)
        for own in tensors:
            if node.op is START:
                own[node.values[0]] = torch.zeros(1)
            elif node.op is not WAIT:
                run_node(node, own, sizes)
            for value in node.values:
                made, wanted = TensorType.of(own[value]), at(value.type, sizes)
                # A GPU's attention keeps its seeds on the host, unlike its fake kernel.
                assert made == wanted or made[:2] == wanted[:2] == ((), torch.int64), f"{node} gave {made}"
        if observe is not None:
            observe(node, tensors)
        for own in tensors:
            for value in dying[node]:
                del own[value]
    outputs: list[Sequence[Tensor]] = [finish(graph, own) for own in tensors]
    for rank, own_inputs, own_outputs in zip(ranks, inputs, outputs, strict=True):
        rank.commit(own_inputs + rank.fixed_inputs, own_outputs, sizes, hooks)
    return outputs


def _deliver(program: Program, transfer: Transfer, wait: Node, tensors: list[dict[Value, Tensor]]) -> None:
    for group in rank_groups(program.mesh, transfer.axes):
        given = [[tensors[rank][value] for rank in group] for value in wait.args[1]]
        for place, rank in enumerate(group):
            store_results(wait, [received(transfer.kind, transfer.op, parts, place) for parts in given], tensors[rank])


def received(kind: str, op: str, parts: Sequence[Tensor], place: int) -> Tensor:
    """What the member at `place` gets from a collective to which the members gave `parts`."""
    if kind in ("reduce_scatter", "all_to_all"):
        parts = [part[place] for part in parts]
    elif kind == "broadcast":
        parts = parts[:1]
    result = torch.stack(list(parts)) if kind in ("all_gather", "all_to_all") else reduce(_REDUCTIONS[op], parts)
    return result.clone(memory_format=torch.contiguous_format)

"""Running every rank of a program in one process, node by node."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from shardwise.backends.eager import bound_inputs, finish, interpreter
from shardwise.backends.executable import NO_HOOKS, Executable, Hooks
from shardwise.backends.loop_runner import Passes, Run
from shardwise.backends.script import Script, late_length
from shardwise.comm.ops import padded, row_splits
from shardwise.compiler.moe import ops as grouped
from shardwise.compiler.spmd.program import START_ROWS, STARTS, WAITS, Loop, Program
from shardwise.ir.execute import last_uses, run_node, store_results
from shardwise.ir.graph import Node, TensorType, Value
from shardwise.ir.layout.mesh import rank_groups
from shardwise.ir.layout.sizes import FIXED, Sizes, at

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
        return [_stacked(shards) for shards in zip(*outputs, strict=True)]


def _stacked(shards: Sequence[Tensor]) -> Tensor:
    """Ranks' experts have different numbers of rows, and pay no heed to more."""
    return torch.stack([padded(shard, max(map(len, shards))) if shard.ndim else shard for shard in shards])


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
    ranks = [
        Executable(program, rank, lambda graph, _: interpreter(graph), Script([], [], {}, 0))
        for rank in range(program.mesh.size)
    ]
    given = [own + rank.fixed_inputs for own, rank in zip(inputs, ranks, strict=True)]
    outputs = _played(program, given, sizes, observe)
    for rank, own_inputs, own_outputs in zip(ranks, given, outputs, strict=True):
        rank.commit(own_inputs, own_outputs, sizes, hooks)
    return outputs


def _played(
    program: Program, inputs: list[list[Tensor]], sizes: Sizes, observe: Observer | None
) -> list[Sequence[Tensor]]:
    graph = program.graph
    tensors, dying = [bound_inputs(graph, own) for own in inputs], last_uses(graph)
    by_rank = [{**sizes, **_late_sizes(graph.inputs, own)} for own in tensors]
    for node in graph.nodes:
        if node.op in WAITS:
            _deliver(program, node, tensors, by_rank)
        elif isinstance(node.op, Loop):
            _repeat(node, tensors, sizes)
        for own, own_sizes in zip(tensors, by_rank, strict=True):
            if node.op in STARTS:
                own[node.values[0]] = node.op is START_ROWS and row_splits(own[node.operands[1]], node.args[3])  # type: ignore[assignment]
                continue
            if node.op not in WAITS and not isinstance(node.op, Loop):
                run_node(node, own, own_sizes)
            own_sizes |= _late_sizes(node.values, own) if node.op is grouped.arrange else {}
            for value in node.values:
                made, wanted = TensorType.of(own[value]), at(value.type, own_sizes)
                # A GPU's attention keeps its seeds on the host, unlike its fake kernel.
                assert made == wanted or made[:2] == wanted[:2] == ((), torch.int64), f"{node} gave {made}"
        if observe is not None:
            observe(node, tensors)
        for own in tensors:
            for value in dying[node]:
                del own[value]
    return [finish(graph, own, map(Tensor.untyped_storage, held)) for own, held in zip(tensors, inputs, strict=True)]


def _late_sizes(values: list[Value], tensors: dict[Value, Tensor]) -> dict[str, int]:
    return {name: len(tensors[value]) for value in values if (name := late_length(value))}


def _repeat(node: Node, tensors: list[dict[Value, Tensor]], sizes: Sizes) -> None:
    runs = [Run(Passes.of(node), [own[value] for value in node.operands], sizes) for own in tensors]
    for index in range(runs[0].count):
        for run, outputs in zip(
            runs, _played(node.op.body, [run.inputs(index) for run in runs], sizes, None), strict=True
        ):
            run.keep(index, outputs)
    for own, run in zip(tensors, runs, strict=True):
        store_results(node, run.results, own)


def _deliver(program: Program, wait: Node, tensors: list[dict[Value, Tensor]], sizes: list[dict[str, int]]) -> None:
    ticket, *sent = wait.operands
    assert ticket.node is not None
    transfer = program.transfers[ticket.node]
    for group in rank_groups(program.mesh, transfer.axes):
        given = [[tensors[rank][value] for rank in group] for value in sent]
        for place, rank in enumerate(group):
            if transfer.counted:
                rows = received_rows(given[0], [tensors[other][ticket] for other in group], place)  # type: ignore[misc]
                results = [padded(rows, at(wait.values[0].shape[0], sizes[rank]))]
            else:
                results = [received(transfer.kind, transfer.op, parts, place) for parts in given]
            store_results(wait, results, tensors[rank])


def received_rows(parts: Sequence[Tensor], splits: Sequence[Sequence[int]], place: int) -> Tensor:
    """As `received`, for an uneven all-to-all."""
    rows = [part[sum(own[:place]) :][: own[place]] for part, own in zip(parts, splits, strict=True)]
    assert list(map(len, rows)) == list(splits[place][len(parts) :]), "ranks disagree on what they send"
    return torch.cat(rows)


def received(kind: str, op: str, parts: Sequence[Tensor], place: int) -> Tensor:
    """What the member at `place` gets from a collective to which the members gave `parts`."""
    if kind in ("reduce_scatter", "all_to_all"):
        parts = [part[place] for part in parts]
    elif kind == "broadcast":
        parts = parts[:1]
    elif kind == "permute":
        parts = [parts[-1 - place]]
    result = torch.stack(list(parts)) if kind in ("all_gather", "all_to_all") else reduce(_REDUCTIONS[op], parts)
    return result.clone(memory_format=torch.contiguous_format)

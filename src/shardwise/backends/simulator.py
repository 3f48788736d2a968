"""The simulator, which runs every rank of a program in one process, node by node and in lockstep.

It is strict, so that it finds faults of lowering. Each result must have the type that the graph gives it. A collective
reads its inputs and delivers its results only at its wait.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.eager import bound_inputs, finish, interpreter
from shardwise.backends.executable import NO_HOOKS, Executable, Hooks
from shardwise.backends.loop_runner import LoopSpec, LoopState
from shardwise.backends.script import Script, unbacked_length
from shardwise.comm.ops import padded, row_splits
from shardwise.compiler.moe import ops as grouped
from shardwise.compiler.spmd.program import START_ROWS, STARTS, WAITS, Loop, Program
from shardwise.ir.execute import last_uses, run_node, store_results
from shardwise.ir.graph import Node, TensorType, Value
from shardwise.ir.layout.mesh import rank_groups
from shardwise.ir.layout.sizes import FIXED, Sizes, at

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}

# Called after each node, with every rank's live tensors.
Observer = Callable[[Node, list[dict[Value, Tensor]]], None]


class Simulation:
    """All ranks as one `Runnable`. Each of its inputs and outputs has the ranks' shards along a new first dimension."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def run(self, inputs: list[Tensor], sizes: Sizes = FIXED, hooks: Hooks = NO_HOOKS) -> Sequence[Tensor]:
        by_rank = [[shards[rank].clone() for shards in inputs] for rank in range(self._program.mesh.size)]
        outputs = simulate(self._program, by_rank, sizes, hooks)
        for place in self._program.written_inputs():
            inputs[place].copy_(torch.stack([own[place] for own in by_rank]))
        return [_stack_padded(shards) for shards in zip(*outputs, strict=True)]


def _stack_padded(shards: Sequence[Tensor]) -> Tensor:
    """Stack the ranks' shards. Those that hold experts' rows differ in length, and their readers ignore any padding."""
    return torch.stack([padded(shard, max(map(len, shards))) if shard.ndim else shard for shard in shards])


def simulate(
    program: Program,
    inputs: list[list[Tensor]],
    sizes: Sizes = FIXED,
    hooks: Hooks = NO_HOOKS,
    observe: Observer | None = None,
) -> list[Sequence[Tensor]]:
    """Run the program on each rank's inputs, which are updated in place, and return each rank's outputs.

    A collective's results do not exist until its wait, and it reads its inputs only then. So a use that comes too early
    fails, and so does an input that is not kept alive.
    """
    ranks = [  # These only read the checks and make the updates, so their script is empty.
        Executable(program, rank, lambda graph, _: interpreter(graph), Script([], [], {}, 0))
        for rank in range(program.mesh.size)
    ]
    given = [own + rank.fixed_inputs for own, rank in zip(inputs, ranks, strict=True)]
    outputs = _run_main_graph(program, given, sizes, observe)
    for rank, own_inputs, own_outputs in zip(ranks, given, outputs, strict=True):
        rank.commit(own_inputs, own_outputs, sizes, hooks)
    return outputs


def _run_main_graph(
    program: Program, inputs: list[list[Tensor]], sizes: Sizes, observe: Observer | None
) -> list[Sequence[Tensor]]:
    """Run each node on all ranks before the next. `tensors` and `rank_sizes` have an entry for each rank."""
    graph = program.graph
    dying = last_uses(graph)
    tensors = [bound_inputs(graph, own) for own in inputs]
    rank_sizes = [{**sizes, **_unbacked_sizes(graph.inputs, own)} for own in tensors]
    for node in graph.nodes:
        if node.op in STARTS:
            for own in tensors:
                _start(node, own)
        else:
            if node.op in WAITS:
                _deliver(program, node, tensors, rank_sizes)
            elif isinstance(node.op, Loop):
                _run_loop(node, tensors, sizes)
            else:
                for own, own_sizes in zip(tensors, rank_sizes, strict=True):
                    run_node(node, own, own_sizes)
            for own, own_sizes in zip(tensors, rank_sizes, strict=True):
                if node.op is grouped.arrange:
                    own_sizes.update(_unbacked_sizes(node.values, own))
                _assert_result_types(node, own, own_sizes)
        if observe is not None:
            observe(node, tensors)
        for own in tensors:
            for value in dying[node]:
                del own[value]
    return [finish(graph, own, map(Tensor.untyped_storage, held)) for own, held in zip(tensors, inputs, strict=True)]


def _start(start: Node, tensors: dict[Value, Any]) -> None:
    """Make a start's ticket. That of an uneven all-to-all holds the numbers of rows, and any other holds nothing."""
    is_uneven = start.op is START_ROWS
    tensors[start.values[0]] = row_splits(tensors[start.operands[1]], start.args[3]) if is_uneven else None


def _assert_result_types(node: Node, tensors: dict[Value, Tensor], sizes: Sizes) -> None:
    for value in node.values:
        made, wanted = TensorType.of(tensors[value]), at(value.type, sizes)
        # A GPU's attention keeps its seeds on the host, unlike its fake kernel.
        assert made == wanted or made[:2] == wanted[:2] == ((), torch.int64), f"{node} gave {made}"


def _unbacked_sizes(values: list[Value], tensors: dict[Value, Tensor]) -> dict[str, int]:
    """Read the unbacked sizes that are the lengths of these values."""
    return {name: len(tensors[value]) for value in values if (name := unbacked_length(value))}


def _run_loop(node: Node, tensors: list[dict[Value, Tensor]], sizes: Sizes) -> None:
    runs = [LoopState(LoopSpec.of(node), [own[value] for value in node.operands], sizes) for own in tensors]
    for index in range(runs[0].count):
        results = _run_main_graph(node.op.body, [run.inputs(index) for run in runs], sizes, None)
        for run, outputs in zip(runs, results, strict=True):
            run.store(index, outputs)
    for own, run in zip(tensors, runs, strict=True):
        store_results(node, run.results, own)


def _deliver(program: Program, wait: Node, tensors: list[dict[Value, Tensor]], sizes: list[dict[str, int]]) -> None:
    """Carry out the collective that `wait` waits for, in each of its groups of ranks."""
    ticket, *sent = wait.operands
    assert ticket.node is not None
    collective = program.transfers[ticket.node]
    for group in rank_groups(program.mesh, collective.axes):
        given = [[tensors[rank][value] for rank in group] for value in sent]
        for place, rank in enumerate(group):
            if collective.counted:
                rows = received_rows(given[0], [tensors[other][ticket] for other in group], place)  # type: ignore[misc]
                results = [padded(rows, at(wait.values[0].shape[0], sizes[rank]))]
            else:
                results = [received(collective.kind, collective.op, parts, place) for parts in given]
            store_results(wait, results, tensors[rank])


def received_rows(parts: Sequence[Tensor], splits: Sequence[Sequence[int]], place: int) -> Tensor:
    """Like `received`, for an uneven all-to-all. Each member's `splits` are the rows to each member, then from each."""
    rows = [part[sum(own[:place]) :][: own[place]] for part, own in zip(parts, splits, strict=True)]
    assert list(map(len, rows)) == list(splits[place][len(parts) :]), "ranks disagree on what they send"
    return torch.cat(rows)


def received(kind: str, op: str, parts: Sequence[Tensor], place: int) -> Tensor:
    """What the group's member number `place` gets from a collective to which the members gave `parts`."""
    if kind in ("reduce_scatter", "all_to_all"):
        parts = [part[place] for part in parts]
    elif kind == "broadcast":
        parts = parts[:1]
    elif kind == "permute":
        parts = [parts[-1 - place]]
    result = torch.stack(list(parts)) if kind in ("all_gather", "all_to_all") else reduce(_REDUCTIONS[op], parts)
    return result.clone(memory_format=torch.contiguous_format)

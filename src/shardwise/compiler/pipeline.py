"""Every pass of the compiler, in the order in which it runs.

    captured graph     the whole step as one device would run it, from the front end
      NORMALISE        rewrite the graph into operators that have sharding rules
      search           choose a layout for every tensor (`search/search.py`)
      partition        replace each node by one rank's part of it, and the collectives that it needs
      LOWER            tidy that rank's program, and take the updates of state out of it
      fit              recompute, loop over pieces, or overlap products with collectives (`memory/fit.py`)
      SCHEDULE         order the program so that work hides the collectives
    program            `compilation.py` cuts it into forward and backward, and a back end generates its code

The search cannot see a program's peak memory. So `planning.py` may search several times, and `fit` schedules several
candidates for each result. With `SHARDWISE_DUMP` set, the result of every pass that led to the chosen program is
written to a file. To add a pass, write a function and add a line to one of the lists below.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from shardwise.compiler.dump import is_dumping
from shardwise.compiler.memory.fit import Fitted, fit
from shardwise.compiler.memory.loop_search import Batch
from shardwise.compiler.moe import rules as _rules_of_experts  # noqa: F401  Importing them registers them.
from shardwise.compiler.moe.gather import rewrite_gathered_experts
from shardwise.compiler.moe.lowering import dispatch_to_experts, share_expert_ids
from shardwise.compiler.moe.sort import rewrite_sorted_experts
from shardwise.compiler.rules.decompose import decompose
from shardwise.compiler.rules.equal_sizes import rewrite_with_equal_sizes
from shardwise.compiler.rules.factors import Factors, factor_finder
from shardwise.compiler.schedule.order import overlap_collectives
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.search.task import Sharding, Task
from shardwise.compiler.spmd.gpu import batch_updates, sync_replicas
from shardwise.compiler.spmd.in_place import apply_patches, mark_patches
from shardwise.compiler.spmd.lower import partition_graph
from shardwise.compiler.spmd.program import Program
from shardwise.compiler.spmd.scatter_sums import scatter_into_sums
from shardwise.compiler.spmd.updates import split_off_updates
from shardwise.frontend.guards.signature import SignatureKey
from shardwise.frontend.trace.captured import Captured
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.graph import Graph, Node
from shardwise.ir.roles import Input, Role

FactorsOf = Callable[[Node], Factors]  # Gives a node's sharding rule, fitted to its shapes.
Code = TypeVar("Code", Graph, Program)
Context = TypeVar("Context")


@dataclass(frozen=True)
class Pass(Generic[Code, Context]):
    """One rewrite of a graph or program. It returns a new one, or its argument if it has nothing to do."""

    name: str
    run: Callable[[Code, Context], Code]


class LowerContext(NamedTuple):
    """What the passes of `LOWER` are told."""

    task: Task
    sharding: Sharding
    writes_in_place: bool  # False if the program will be cut in two, since a cut would separate a write from its undo.

    @property
    def is_for_gpu(self) -> bool:
        return self.task.graph.device.type != "cpu"


class ScheduleContext(NamedTuple):
    """What the passes of `SCHEDULE` are told."""

    work: Work  # The predicted time of each node.
    reach: float = math.inf  # Across how many heavy operators a collective may be in flight.
    scratch: Collection[int] = ()  # The inputs whose old contents do not matter where the program overwrites them.


def _find_patches(program: Program, context: LowerContext) -> Program:
    if not context.writes_in_place:
        return program
    return replace(program, graph=mark_patches(program.graph))


def _split_off_updates(program: Program, context: LowerContext) -> Program:
    graph, updates = split_off_updates(program.graph)
    return replace(program, graph=graph, updates=updates)


def _sync_replicas(program: Program, context: LowerContext) -> Program:
    return sync_replicas(program, context.task, context.sharding) if context.is_for_gpu else program


def _batch_updates(program: Program, context: LowerContext) -> Program:
    return batch_updates(program) if context.is_for_gpu else program


NORMALISE: list[Pass[Graph, FactorsOf]] = [
    # Replace operators that have no sharding rule, and draw random numbers from a key.
    Pass("decompose", lambda graph, _: decompose(graph)),
    # Turn experts that sort their rows into routed products, which can be split by row or by expert.
    Pass("moe-sort", rewrite_sorted_experts),
    # Do the same for experts that gather one weight for each row.
    Pass("moe-gather", lambda graph, _: rewrite_gathered_experts(graph)),
]

LOWER: list[Pass[Program, LowerContext]] = [
    # Let routed products with equal expert ids share them, so that the rows travel once.
    Pass("moe-share-ids", lambda program, _: replace(program, graph=share_expert_ids(program.graph))),
    # Add an embedding's gradient straight into the tensor that it is summed with.
    Pass("scatter-into-sums", lambda program, _: replace(program, graph=scatter_into_sums(program.graph))),
    # Find the writes to part of an input, such as one position of a cache.
    Pass("find-patches", _find_patches),
    # Move the writes to state into small kernels, which run only after every check has passed.
    Pass("split-off-updates", _split_off_updates),
    # GPUs may round the same work differently, so make replicated results identical.
    Pass("sync-replicas", _sync_replicas),
    # On a GPU, update many tensors with one launch.
    Pass("batch-updates", _batch_updates),
]

SCHEDULE: list[Pass[Program, ScheduleContext]] = [
    # Send rows to their experts' ranks and back, around grouped products.
    Pass("moe-dispatch", lambda program, context: dispatch_to_experts(program, context.work)),
    # Bucket the collectives, split each into a start and a wait, and put work between the two.
    Pass("overlap", lambda program, context: overlap_collectives(program, context.work, context.reach)),
    # Write each patch into its input's own memory, unless later work reads the old contents.
    Pass("apply-patches", lambda program, context: apply_patches(program, context.scratch)),
]


class Normalised(NamedTuple):
    """A graph after the passes of `NORMALISE`."""

    graph: Graph
    has_random_key: bool  # If so, the key is one more input, after the others.
    history: dict[str, Graph]  # Only for a dump: the result of each pass.


def normalise(captured: Graph) -> Normalised:
    """Run the passes that come before the search."""
    factors_of = factor_finder()
    history: dict[str, Graph] = {}

    def run_passes(graph: Graph) -> Graph:
        for each in NORMALISE:
            graph = each.run(graph, factors_of)
            if is_dumping():
                history[each.name] = graph
        return graph

    graph = rewrite_with_equal_sizes(captured, run_passes, factors_of)
    return Normalised(graph, len(graph.inputs) > len(captured.inputs), history)


def normalise_step(name: str, captured: Captured, key: SignatureKey | None = None) -> Trace:
    """Normalise a captured step's graph. `key` is the signature of the calls that the trace may serve."""
    graph, has_random_key, history = normalise(captured.graph)
    inputs = list(captured.inputs)
    if has_random_key:
        inputs.append(Input("<random key>", Role.RANDOM_KEY))
    return Trace(name, captured, graph, inputs, key, history=history)


def lower(
    task: Task,
    sharding: Sharding,
    factors_of: FactorsOf,
    in_flight: frozenset[int] = frozenset(),
    writes_in_place: bool = False,
) -> Program:
    """Make one rank's program from the layouts that the search chose."""
    program = _noted("partition", partition_graph(task, sharding, factors_of, in_flight))
    return _run(LOWER, program, LowerContext(task, sharding, writes_in_place))


def schedule(program: Program, context: ScheduleContext) -> Program:
    """Put a lowered program in its final order."""
    return _run(SCHEDULE, program, context)


def fit_and_schedule(
    lowered: Program, work: Work, fuses: bool, budget: float, batch: Batch, scratch: Collection[int], is_thorough: bool
) -> Fitted:
    """Find the fastest schedule of a lowered program whose peak memory is within `budget` bytes."""

    def schedule_candidate(candidate: Program, reach: float) -> Program:
        return schedule(_noted("fit", candidate), ScheduleContext(work, reach, scratch))

    return fit(lowered, schedule_candidate, work, fuses, budget, batch, is_thorough)


def _run(passes: list[Pass[Program, Context]], program: Program, context: Context) -> Program:
    for each in passes:
        program = _noted(each.name, each.run(program, context))
    return program


def _noted(name: str, program: Program) -> Program:
    """Add a pass's result to the program's history, if it is going to be dumped."""
    if not is_dumping():
        return program
    return replace(program, history=(*program.history, (name, program)))

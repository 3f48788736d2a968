"""Ordering a rank's graph so that its work hides its collectives.

Collectives start early, small ones are merged into buckets, and each wait goes behind work that does not need it. An
operator is heavy if it has FLOPs, as a matrix product does, and otherwise light. Moving a collective holds memory for
longer, so moves are limited to a number of heavy operators, called the reach.
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from shardwise.comm.ops import collective_spec
from shardwise.compiler.schedule.timeline import Timeline
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.program import START, START_ROWS, STARTS, TICKET, WAIT, WAIT_ROWS, CollectiveOp, Program
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.mesh import Axes, Mesh, rank_groups
from shardwise.ir.rewrite import Rewriter

# How many heavy operators a node may be moved past to hide a wait. Moving further holds memory for longer.
REACH = 8
# A large collective gets this many times its predicted time, and at least this many heavy operators, to hide behind.
_SLACK, _LEAST_REACH = 3, 2
_SMALL_BYTES = 2**16  # A collective up to this size holds too little memory to be worth starting late or ending early.


def overlap_collectives(program: Program, work: Work, reach: float) -> Program:
    """Order the program, and replace its collectives with a start and a wait for each bucket.

    No large collective is in flight across more than `reach` heavy operators.
    """
    rewriter = Rewriter(program.graph)
    graph = rewriter.rewrite()  # A copy, since bucketing changes nodes.
    nodes = _hoist_collectives(_sink_readers_of_collectives(graph.nodes, work), graph.outputs, work, reach)
    nodes = _sink_side_work(nodes, work, min(reach, REACH))
    nodes, collectives = _split_into_starts_and_waits(nodes, work, reach)
    graph = replace(graph, nodes=_fill_waits(nodes, collectives, work, min(reach, REACH)))
    graph.verify()
    return program.with_graph(
        graph, rewriter.copied_from, transfers=collectives, unscheduled=program.graph, reach=reach
    )


def order_for_least_memory(program: Program, work: Work) -> Program:
    """Put an unscheduled program in the order that holds least memory: reductions early, and gathers late."""
    nodes = _hoist_collectives(_sink_readers_of_collectives(program.graph.nodes, work), program.graph.outputs, work, 0)
    return replace(program, graph=replace(program.graph, nodes=nodes))


class _Clock:
    """Measures distances between positions in a list of nodes, in compute time and in heavy operators."""

    def __init__(self, nodes: list[Node], work: Work, reach: float) -> None:
        seconds = (0 if isinstance(node.op, CollectiveOp) else work.seconds(node) for node in nodes)
        self.times = [0.0, *itertools.accumulate(seconds)]  # When each node begins, if collectives took no time.
        self._heavy = [index for index, node in enumerate(nodes) if work.flops(node)]
        self._least, self._most = min(_LEAST_REACH, reach), reach

    def before(self, index: int, time: float) -> int:
        """The position at `time`, moved if need be to lie between the least and the most reach before `index`."""
        position = bisect_right(self.times, time) - 1
        return min(max(position, self.past(index, -self._most)), self.past(index, -self._least))

    def after(self, index: int, time: float) -> int:
        """The same, for a time after `index`."""
        position = bisect_left(self.times, time)
        return max(min(position, self.past(index, self._most)), self.past(index, self._least))

    def past(self, index: int, count: float) -> int:
        """The position beyond `count` heavy operators from `index`. A negative count goes back. It may be infinite."""
        if count == 0:
            return index
        heavy = bisect_left(self._heavy, index) + count
        if count < 0:
            return self._heavy[int(heavy)] if heavy >= 0 else 0
        return self._heavy[int(heavy) - 1] + 1 if heavy - 1 < len(self._heavy) else len(self.times) - 1


def _sink_readers_of_collectives(nodes: list[Node], work: Work) -> list[Node]:
    """Move light work that reads only collectives' results to just before its first use, so that waits can be late."""
    received: set[Value] = set()
    sinks = set()
    for node in nodes:
        tensors = [value for value in node.operands if value in received or value.numel() > 1]  # Scalars do not count.
        if isinstance(node.op, CollectiveOp):
            received.update(node.values)
        elif node.op is arrive or (tensors and received.issuperset(tensors) and not work.flops(node)):
            received.update(node.values)
            sinks.add(node)
    return sink_to_first_use(nodes, sinks)


def sink_to_first_use(nodes: list[Node], sinks: Container[Node]) -> list[Node]:
    """Move each of the `sinks` to just before the first node that needs it, or else to the end."""
    before: dict[Node, int] = {}
    first_use: dict[Value, int] = {}
    for index, node in reversed(list(enumerate(nodes))):
        before[node] = min(first_use.get(value, len(nodes)) for value in node.values) if node in sinks else index
        for operand in node.operands:
            first_use[operand] = min(first_use.get(operand, len(nodes)), before[node])
    return sorted(nodes, key=before.__getitem__)


def _hoist_collectives(nodes: list[Node], graph_outputs: list[Value], work: Work, reach: float) -> list[Node]:
    """Start each collective, with the light work that only prepares it, as soon as its operand is made.

    A large gather, or a repeated collective, holds memory from its start. So it starts only as early as hiding it
    takes.
    """
    clock = _Clock(nodes, work, reach)
    link_needed = [math.inf, math.inf]  # When a later collective takes each link: within a machine, and between them.
    earliest: dict[Node, int] = {}  # For each node that may move, the first position that it may move to.
    wanted: dict[Value, int] = {}  # The first position at which such a node could read each value.
    read_in_place = set(graph_outputs)  # The values that are read by something that does not move.
    for index, node in reversed(list(enumerate(nodes))):
        if isinstance(node.op, CollectiveOp):
            earliest[node] = 0
            if node.op.is_repeat or (node.op.kind == "all_gather" and node.values[0].nbytes > _SMALL_BYTES):
                link = work.costs.spans_nodes(node.op.axes)
                time = min(link_needed[link], clock.times[index]) - _SLACK * work.seconds(node)
                earliest[node] = min(clock.before(index, time), wanted.get(node.values[0], 0) or index)
                link_needed[link] = max(time, clock.times[earliest[node]])
        elif not work.flops(node) and node.op is not arrive and read_in_place.isdisjoint(node.values):
            earliest[node] = min([index, *(wanted[value] for value in node.values if value in wanted)])
        for operand in node.operands:
            if node in earliest:
                wanted[operand] = min(wanted.get(operand, index), earliest[node])
            else:
                read_in_place.add(operand)
    after: dict[Node, int] = {}  # The position that each node is to follow.
    for index, node in enumerate(nodes):
        made = [after[value.node] for value in node.operands if value.node]
        after[node] = max(earliest[node] - 1, -1, *made) if node in earliest else index
    return sorted(nodes, key=after.__getitem__)


def _sink_side_work(nodes: list[Node], work: Work, reach: float) -> list[Node]:
    """Move heavy work that no other heavy work needs, such as a weight's gradient, behind the next urgent collective.

    A value or a collective is urgent if heavy work depends on it.
    """
    urgent: set[Value] = set()
    distance = math.inf  # To the next urgent collective, in heavy operators.
    sinks = set()
    for node in reversed(nodes):
        is_urgent = not urgent.isdisjoint(node.values)
        if isinstance(node.op, CollectiveOp) and is_urgent:
            distance = 0
        if work.flops(node):
            distance += 1
            if not is_urgent and distance <= reach:
                sinks.add(node)
        if is_urgent or work.flops(node):
            urgent.update(node.operands)
    ordered: list[Node] = []
    held: dict[Node, None] = {}
    for node in nodes:
        if node in sinks or any(operand.node in held for operand in node.operands):
            held[node] = None
            continue
        ordered.append(node)
        if isinstance(node.op, CollectiveOp) and not urgent.isdisjoint(node.values):
            ordered += held
            held.clear()
    return ordered + list(held)


@dataclass
class _Bucket:
    """Collectives of one kind that are sent as one. The last three numbers are positions in the list of nodes."""

    members: list[Node] = field(default_factory=list)
    nbytes: int = 0
    is_full: bool = False
    start: int = 0  # That of its last member.
    needed: int = 0  # Where it must be waited for.
    closes: int = 0  # From here on, it takes no more members.


def _split_into_starts_and_waits(
    nodes: list[Node], work: Work, reach: float
) -> tuple[list[Node], dict[Node, CollectiveOp]]:
    """Replace the collectives with a start and a wait for each bucket. Also return the collective of each start.

    A bucket starts where its last member was. It is waited for at its first use or, if that frees a large operand, as
    soon as it is sure to be done.
    """
    costs = work.costs
    clock = _Clock(nodes, work, reach)
    first_use: dict[Value, int] = {}
    for index, node in enumerate(nodes):
        for operand in node.operands:
            first_use.setdefault(operand, index)

    # Each node gets a position, and then 0 if it is a wait, which goes before the node that is there.
    placed: list[tuple[tuple[int, int], Node]] = []
    for index, node in enumerate(nodes):
        if node.op is arrive:
            placed.append(((first_use.get(node.values[0], index), 0), node))
        elif not isinstance(node.op, CollectiveOp):
            placed.append(((index, 1), node))

    spec_of = cache(partial(_spec, costs.mesh))
    collectives = {}
    link_free = [0.0, 0.0]
    for bucket in sorted(_fill_buckets(nodes, first_use, clock, work), key=lambda bucket: bucket.start):
        # The bucket is reported at the source line of its largest member that has one.
        largest = max(bucket.members, key=lambda member: (bool(member.source), member.operands[0].nbytes))
        collective = largest.op
        sent = [member.operands[0] for member in bucket.members]
        spec = spec_of(collective.kind, collective.axes, collective.op, largest.source)
        start, wait = _start_and_wait(largest, sent, spec)
        for member in bucket.members:  # Readers keep their operands, which the wait now makes.
            member.values[0].node = wait
            wait.results.append(member.values[0])
        collectives[start] = collective
        link = costs.spans_nodes(collective.axes)
        seconds = work.collective_seconds(collective, start)
        link_free[link] = max(link_free[link], clock.times[bucket.start]) + seconds
        if collective.kind != "all_gather" and bucket.nbytes > _SMALL_BYTES:
            bucket.needed = min(bucket.needed, clock.after(bucket.start + 1, link_free[link] + (_SLACK - 1) * seconds))
        placed += [((bucket.start, 1), start), ((bucket.needed, 0), wait)]
    return [node for _, node in sorted(placed, key=lambda entry: entry[0])], collectives


def _fill_buckets(nodes: list[Node], first_use: dict[Value, int], clock: _Clock, work: Work) -> list[_Bucket]:
    """Put each collective in the latest bucket of its kind, unless that is full or must have started by then."""
    buckets: list[_Bucket] = []
    filling: dict[tuple[object, torch.device], _Bucket] = {}
    for index, node in enumerate(nodes):
        if not isinstance(node.op, CollectiveOp):
            continue
        travels_alone = node.op.counted or node.op.is_piece
        kind = node if travels_alone else (node.op.kind, node.op.axes, node.op.op)
        key = kind, node.values[0].device
        bucket = filling.get(key)
        if bucket is None or min(bucket.needed, bucket.closes) <= index or bucket.is_full:
            bucket = filling[key] = _Bucket(needed=len(nodes), closes=len(nodes))
            buckets.append(bucket)
        bucket.members.append(node)
        bucket.nbytes += max(node.operands[0].nbytes, node.values[0].nbytes)
        bucket.is_full = bucket.nbytes >= work.costs.bucket_bytes(node.op.axes)
        bucket.start = index
        bucket.needed = min(bucket.needed, first_use.get(node.values[0], len(nodes)))
        if bucket.nbytes > _SMALL_BYTES:  # A later member must leave it some compute to hide behind.
            bucket.closes = min(bucket.closes, clock.after(index, math.inf), clock.past(bucket.needed, -1) + 1)
    return buckets


def _spec(mesh: Mesh, kind: str, axes: Axes, op: str, source: str) -> str:
    """The text that describes a collective to the start and wait operators."""
    groups = rank_groups(mesh, axes)
    size = len(groups[0])
    pairs = [(member, size - 1 - member) for member in range(size)] if kind == "permute" else []
    return collective_spec(kind, groups, op=op, source=source, pairs=pairs)


def _start_and_wait(node: Node, given: list[Value], spec: str) -> tuple[Node, Node]:
    """Make the two nodes that send `given` by the collective of `node`. The caller must add the wait's results."""
    collective, source = node.op, node.source
    if collective.counted:
        start = Node(START_ROWS, (*node.operands, spec, collective.counted == "back"), {}, [TICKET], source)
        return start, Node(WAIT_ROWS, (start.values[0], *given, spec, node.values[0].shape[0]), {}, [], source)
    start = Node(START, (given, spec), {}, [TICKET], source)
    return start, Node(WAIT, (start.values[0], given, spec), {}, [], source)


def _fill_waits(nodes: list[Node], collectives: dict[Node, CollectiveOp], work: Work, reach: float) -> list[Node]:
    """Before a wait that would block, run the next starts and heavy operators that do not depend on it."""
    timeline = Timeline(collectives, work, overlaps=True)
    position = {node: index for index, node in enumerate(nodes)}
    fillers = [node for node in nodes if node.op in STARTS or work.flops(node)]
    done: dict[Node, None] = {}

    def unblocked_ancestry(node: Node) -> list[Node] | None:
        """The node and those that must still run before it, in order; or None if one of them would block."""
        found, stack = {node}, [node]
        while stack:
            for operand in stack.pop().operands:
                if operand.node is not None and operand.node not in done and operand.node not in found:
                    if timeline.would_block(operand.node):
                        return None
                    found.add(operand.node)
                    stack.append(operand.node)
        return sorted(found, key=position.__getitem__)

    def run(node: Node) -> None:
        if node not in done:
            done[node] = None
            timeline.run(node)

    passed = 0  # How many of the fillers lie before the current node.
    for node in nodes:
        if node not in done and timeline.would_block(node):
            # Nothing says how late an input in flight will be, so more work goes before it.
            window = 8 * int(reach) if node.op is arrive else int(reach)
            for filler in fillers[passed : passed + window]:
                if filler not in done and timeline.would_block(node):
                    for earlier in unblocked_ancestry(filler) or ():
                        run(earlier)
        run(node)
        if passed < len(fillers) and fillers[passed] is node:
            passed += 1
    return list(done)

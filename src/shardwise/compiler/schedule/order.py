"""Ordering a local graph: starts early, small transfers in buckets, and waits behind work that does not need them."""

import itertools
import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from shardwise.comm.ops import transfer_spec
from shardwise.compiler.schedule.timeline import Timeline
from shardwise.compiler.schedule.work import Work
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.program import START, START_ROWS, STARTS, TICKET, WAIT, WAIT_ROWS, CollectiveOp, Program
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.mesh import Axes, Mesh, rank_groups
from shardwise.ir.rewrite import Rewriter

# How many heavy operators a node may be moved past to hide a wait. Moving further holds memory for longer.
REACH = 8
# A large transfer is given this many times its predicted time, and at least this many heavy operators, to hide behind.
_SLACK, _LEAST_REACH = 3, 2
_SMALL_BYTES = 2**16  # Not worth holding back or waiting for early.


def scheduled(program: Program, work: Work, reach: float) -> Program:
    """With a start and a wait for each bucket. No large transfer is in flight across more than `reach` heavy nodes."""
    rewriter = Rewriter(program.graph)
    graph = rewriter.rewrite()  # A copy, since bucketing changes nodes.
    nodes = _hoist_transfers(_sink_after_transfers(graph.nodes, work), graph.outputs, work, reach)
    nodes = _sink_side_work(nodes, work, min(reach, REACH))
    nodes, transfers = _bucket(nodes, work, reach)
    graph = replace(graph, nodes=_fill_waits(nodes, transfers, work, min(reach, REACH)))
    graph.verify()
    return program.with_graph(graph, rewriter.copied_from, transfers=transfers, unscheduled=program.graph, reach=reach)


def compacted(program: Program, work: Work) -> Program:
    """Still unscheduled, in the order that holds least: sums as early as can be, and gathers as late."""
    nodes = _hoist_transfers(_sink_after_transfers(program.graph.nodes, work), program.graph.outputs, work, 0)
    return replace(program, graph=replace(program.graph, nodes=nodes))


class _Clock:
    """Distances between positions in a list of nodes, in compute time and in heavy operators."""

    def __init__(self, nodes: list[Node], work: Work, reach: float) -> None:
        seconds = (0 if isinstance(node.op, CollectiveOp) else work.seconds(node) for node in nodes)
        self.times = [0.0, *itertools.accumulate(seconds)]
        self._heavy = [index for index, node in enumerate(nodes) if work.flops(node)]
        self._least, self._most = min(_LEAST_REACH, reach), reach

    def before(self, index: int, time: float) -> int:
        """The position at `time`, kept within reach before `index`."""
        return min(
            max(bisect_right(self.times, time) - 1, self.past(index, -self._most)), self.past(index, -self._least)
        )

    def after(self, index: int, time: float) -> int:
        return max(min(bisect_left(self.times, time), self.past(index, self._most)), self.past(index, self._least))

    def past(self, index: int, count: float) -> int:
        """The position beyond `count` heavy operators from `index`, in either direction."""
        place = bisect_left(self._heavy, index) + count - (count > 0)
        if not count or not 0 <= place < len(self._heavy):
            return index if not count else 0 if count < 0 else len(self.times) - 1
        return self._heavy[int(place)] + (count > 0)


def _sink_after_transfers(nodes: list[Node], work: Work) -> list[Node]:
    """Put light work that reads only what transfers give right before its first use, and the waits with it."""
    received: set[Value] = set()
    sinks = set()
    for node in nodes:
        tensors = [value for value in node.operands if value in received or value.numel() > 1]  # Not the rank.
        if isinstance(node.op, CollectiveOp):
            received.update(node.values)
        elif node.op is arrive or (tensors and received.issuperset(tensors) and not work.flops(node)):
            received.update(node.values)
            sinks.add(node)
    before: dict[Node, int] = {}
    first_use: dict[Value, int] = {}
    for index, node in reversed(list(enumerate(nodes))):
        before[node] = min(first_use.get(value, len(nodes)) for value in node.values) if node in sinks else index
        for operand in node.operands:
            first_use[operand] = min(first_use.get(operand, len(nodes)), before[node])
    return sorted(nodes, key=before.__getitem__)


def _hoist_transfers(nodes: list[Node], graph_outputs: list[Value], work: Work, reach: float) -> list[Node]:
    """Start each transfer, with the light work that only prepares it, as soon as its tensor is made.

    A large gather, or a repeat, holds memory from its start, so it is started only as early as hiding it takes.
    """
    clock, link_needed = _Clock(nodes, work, reach), [math.inf, math.inf]
    earliest: dict[Node, int] = {}
    wanted: dict[Value, int] = {}
    read_in_place = set(graph_outputs)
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
    after: dict[Node, int] = {}
    for index, node in enumerate(nodes):
        made = [after[value.node] for value in node.operands if value.node]
        after[node] = max(earliest[node] - 1, -1, *made) if node in earliest else index
    return sorted(nodes, key=after.__getitem__)


def _sink_side_work(nodes: list[Node], work: Work, reach: float) -> list[Node]:
    """Move heavy work that no other heavy work needs, such as a weight's gradient, behind the next urgent transfer."""
    urgent: set[Value] = set()
    distance = math.inf
    sinks = set()
    for node in reversed(nodes):
        leads_on = not urgent.isdisjoint(node.values)
        if isinstance(node.op, CollectiveOp) and leads_on:
            distance = 0
        if work.flops(node):
            distance += 1
            if not leads_on and distance <= reach:
                sinks.add(node)
        if leads_on or work.flops(node):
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
    members: list[Node] = field(default_factory=list)
    nbytes: int = 0
    start: int = 0
    needed: int = 0
    closes: int = 0
    is_full: bool = False


def _bucket(nodes: list[Node], work: Work, reach: float) -> tuple[list[Node], dict[Node, CollectiveOp]]:
    """Merge transfers of a kind. A bucket starts where its last member would.

    It is waited for at its first use or, if that frees a large input, as soon as it is sure to be done.
    """
    costs, clock = work.costs, _Clock(nodes, work, reach)
    first_use: dict[Value, int] = {}
    for index, node in enumerate(nodes):
        for operand in node.operands:
            first_use.setdefault(operand, index)
    buckets: list[_Bucket] = []
    filling: dict[tuple[object, torch.device], _Bucket] = {}
    placed: list[tuple[tuple[int, int], Node]] = []
    for index, node in enumerate(nodes):
        if not isinstance(node.op, CollectiveOp):
            placed.append(((first_use.get(node.values[0], index), 0) if node.op is arrive else (index, 1), node))
            continue
        key = node if node.op.counted or node.op.is_piece else node.op[:3], node.values[0].device
        bucket = filling.get(key)
        if bucket is None or min(bucket.needed, bucket.closes) <= index or bucket.is_full:
            bucket = filling[key] = _Bucket(needed=len(nodes), closes=len(nodes))
            buckets.append(bucket)
        bucket.members.append(node)
        bucket.nbytes += max(node.operands[0].nbytes, node.values[0].nbytes)
        bucket.is_full = bucket.nbytes >= costs.bucket_bytes(node.op.axes)
        bucket.start, bucket.needed = index, min(bucket.needed, first_use.get(node.values[0], len(nodes)))
        if bucket.nbytes > _SMALL_BYTES:  # A later member must leave it some compute to hide behind.
            bucket.closes = min(bucket.closes, clock.after(index, math.inf), clock.past(bucket.needed, -1) + 1)

    spec_of = cache(partial(_spec, costs.mesh))
    transfers = {}
    link_free = [0.0, 0.0]
    for bucket in sorted(buckets, key=lambda bucket: bucket.start):
        largest = max(bucket.members, key=lambda member: (bool(member.source), member.operands[0].nbytes))
        transfer, given = largest.op, [member.operands[0] for member in bucket.members]
        start, wait = _start_and_wait(largest, given, spec_of(*transfer[:3], largest.source))
        for member in bucket.members:  # Users keep their operands, which the wait now makes.
            member.values[0].node = wait
            wait.results.append(member.values[0])
        transfers[start] = transfer
        link, seconds = costs.spans_nodes(transfer.axes), work.transfer_seconds(transfer, start)
        link_free[link] = max(link_free[link], clock.times[bucket.start]) + seconds
        if transfer.kind != "all_gather" and bucket.nbytes > _SMALL_BYTES:
            bucket.needed = min(bucket.needed, clock.after(bucket.start + 1, link_free[link] + (_SLACK - 1) * seconds))
        placed += [((bucket.start, 1), start), ((bucket.needed, 0), wait)]
    return [node for _, node in sorted(placed, key=lambda entry: entry[0])], transfers


def _spec(mesh: Mesh, kind: str, axes: Axes, op: str, source: str) -> str:
    groups = rank_groups(mesh, axes)
    pairs = [(place, len(groups[0]) - 1 - place) for place in range(len(groups[0]))] if kind == "permute" else []
    return transfer_spec(kind, groups, op=op, source=source, pairs=pairs)


def _start_and_wait(node: Node, given: list[Value], spec: str) -> tuple[Node, Node]:
    """The wait is yet to get its results."""
    transfer, source = node.op, node.source
    if transfer.counted:
        start = Node(START_ROWS, (*node.operands, spec, transfer.counted == "back"), {}, [TICKET], source)
        return start, Node(WAIT_ROWS, (start.values[0], *given, spec, node.values[0].shape[0]), {}, [], source)
    start = Node(START, (given, spec), {}, [TICKET], source)
    return start, Node(WAIT, (start.values[0], given, spec), {}, [], source)


def _fill_waits(nodes: list[Node], transfers: dict[Node, CollectiveOp], work: Work, reach: float) -> list[Node]:
    """Before a wait that would block, run upcoming starts and heavy operators that do not depend on it."""
    timeline = Timeline(transfers, work, overlaps=True)
    position = {node: index for index, node in enumerate(nodes)}
    fillers = [node for node in nodes if node.op in STARTS or work.flops(node)]
    done: dict[Node, None] = {}

    def unblocked_ancestry(node: Node) -> list[Node] | None:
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

    passed = 0
    for node in nodes:
        if node not in done and timeline.would_block(node):
            for filler in fillers[passed : passed + int(reach) * (8 if node.op is arrive else 1)]:
                if filler not in done and timeline.would_block(node):
                    for earlier in unblocked_ancestry(filler) or ():
                        run(earlier)
        run(node)
        passed += passed < len(fillers) and fillers[passed] is node
    return list(done)

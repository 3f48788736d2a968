"""Ordering a local graph: starts early, small transfers in buckets, and waits behind work that does not need them."""

import math
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from shardwise.comm.ops import transfer_spec
from shardwise.graph.ir import Graph, Node, TensorType, Value
from shardwise.layout.mesh import rank_groups
from shardwise.lowering.arrival import arrive
from shardwise.lowering.program import Transfer
from shardwise.lowering.work import Work
from shardwise.planner.costs import Costs

START, WAIT = torch.ops.shardwise.start.default, torch.ops.shardwise.wait.default
TICKET = TensorType((1,), torch.float32, torch.device("cpu"))

# How many heavy operators a node may be moved past to hide a wait. Moving further holds memory for longer.
_REACH = 8


def schedule(graph: Graph, preparations: set[Node], costs: Costs) -> tuple[Graph, dict[Node, Transfer]]:
    work = Work(costs)
    nodes = _hoist_transfers(_sink_after_transfers(graph.nodes, work), preparations)
    nodes = _sink_side_work(nodes, work)
    nodes, transfers = _bucket(nodes, costs)
    return replace(graph, nodes=_fill_waits(nodes, transfers, work, costs)), transfers


def _sink_after_transfers(nodes: list[Node], work: Work) -> list[Node]:
    """Put light work that reads only what transfers give right before its first use, and the waits with it."""
    received: set[Value] = set()
    sinks = set()
    for node in nodes:
        if isinstance(node.op, Transfer):
            received.update(node.values)
        elif node.operands and received.issuperset(node.operands) and not work.flops(node):
            received.update(node.values)
            sinks.add(node)
    before: dict[Node, int] = {}
    first_use: dict[Value, int] = {}
    for index, node in reversed(list(enumerate(nodes))):
        before[node] = min(first_use.get(value, len(nodes)) for value in node.values) if node in sinks else index
        for operand in node.operands:
            first_use[operand] = min(first_use.get(operand, len(nodes)), before[node])
    return sorted(nodes, key=before.__getitem__)


def _hoist_transfers(nodes: list[Node], preparations: set[Node]) -> list[Node]:
    """Put each transfer right after the node that makes its tensor. Those of inputs go first, in order of use."""
    after: dict[Node, int] = {}
    for index, node in enumerate(nodes):
        if isinstance(node.op, Transfer) or node in preparations:
            after[node] = max((after[value.node] for value in node.operands if value.node), default=-1)
        else:
            after[node] = index
    return sorted(nodes, key=after.__getitem__)


def _sink_side_work(nodes: list[Node], work: Work) -> list[Node]:
    """Move heavy work that no other heavy work needs, such as a weight's gradient, behind the next urgent transfer."""
    urgent: set[Value] = set()
    distance = math.inf
    sinks = set()
    for node in reversed(nodes):
        leads_on = not urgent.isdisjoint(node.values)
        if isinstance(node.op, Transfer) and leads_on:
            distance = 0
        if work.flops(node):
            distance += 1
            if not leads_on and distance <= _REACH:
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
        if isinstance(node.op, Transfer) and not urgent.isdisjoint(node.values):
            ordered += held
            held.clear()
    return ordered + list(held)


@dataclass
class _Bucket:
    members: list[Node] = field(default_factory=list)
    nbytes: int = 0
    start: int = 0
    needed: int = 0


def _bucket(nodes: list[Node], costs: Costs) -> tuple[list[Node], dict[Node, Transfer]]:
    """Merge transfers of a kind. A bucket starts where its last member would, and is waited for at its first use."""
    first_use: dict[Value, int] = {}
    for index, node in enumerate(nodes):
        for operand in node.operands:
            first_use.setdefault(operand, index)
    buckets: list[_Bucket] = []
    filling: dict[tuple[Transfer, torch.device], _Bucket] = {}
    placed: list[tuple[tuple[int, int], Node]] = []
    for index, node in enumerate(nodes):
        if not isinstance(node.op, Transfer):
            placed.append(((first_use.get(node.values[0], index), 0) if node.op is arrive else (index, 1), node))
            continue
        key = node.op, node.values[0].device
        bucket = filling.get(key)
        if bucket is None or bucket.needed <= index or bucket.nbytes >= costs.bucket_bytes(node.op.axes):
            bucket = filling[key] = _Bucket(needed=len(nodes))
            buckets.append(bucket)
        bucket.members.append(node)
        bucket.nbytes += node.operands[0].nbytes
        bucket.start, bucket.needed = index, min(bucket.needed, first_use.get(node.values[0], len(nodes)))

    groups = cache(lambda axes: rank_groups(costs.mesh, axes))
    transfers = {}
    for bucket in buckets:
        transfer, given = bucket.members[0].op, [member.operands[0] for member in bucket.members]
        source = max(bucket.members, key=lambda member: (bool(member.source), member.operands[0].nbytes)).source
        spec = transfer_spec(transfer.kind, groups(transfer.axes), op=transfer.op, source=source)
        start = Node(START, (given, spec), {}, [TICKET], source)
        wait = Node(WAIT, (start.values[0], given, spec), {}, [], source)
        for member in bucket.members:  # Users keep their operands, which the wait now makes.
            member.values[0].node = wait
            wait.results.append(member.values[0])
        transfers[start] = transfer
        placed += [((bucket.start, 1), start), ((bucket.needed, 0), wait)]
    return [node for _, node in sorted(placed, key=lambda entry: entry[0])], transfers


class Timeline:
    """When a rank reaches each node, and when each transfer ends. Transfers share the link, one after another."""

    def __init__(self, transfers: dict[Node, Transfer], work: Work, costs: Costs, overlaps: bool) -> None:
        self._transfers, self._work, self._costs, self._overlaps = transfers, work, costs, overlaps
        self.now = self.waiting = self._link_free = 0.0
        self._ends: dict[Node | None, float] = {}

    def would_block(self, node: Node) -> bool:
        return node.op is arrive or (node.op is WAIT and self._ends.get(node.operands[0].node, math.inf) > self.now)

    def run(self, node: Node) -> None:
        blocked = 0.0
        if node.op is START:
            kind, axes, _ = self._transfers[node]
            seconds = self._costs.transfer(kind, axes, sum(value.nbytes for value in node.operands))
            self._ends[node] = self._link_free = max(self.now, self._link_free) + seconds
            blocked = 0 if self._overlaps else seconds
        elif node.op is WAIT:
            blocked = max(self._ends[node.operands[0].node] - self.now, 0)
        self.waiting += blocked
        self.now += blocked + self._work.seconds(node)


def _fill_waits(nodes: list[Node], transfers: dict[Node, Transfer], work: Work, costs: Costs) -> list[Node]:
    """Before a wait that would block, run upcoming starts and heavy operators that do not depend on it."""
    timeline = Timeline(transfers, work, costs, overlaps=True)
    position = {node: index for index, node in enumerate(nodes)}
    fillers = [node for node in nodes if node.op is START or work.flops(node)]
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
            for filler in fillers[passed : passed + _REACH * (8 if node.op is arrive else 1)]:
                if filler not in done and timeline.would_block(node):
                    for earlier in unblocked_ancestry(filler) or ():
                        run(earlier)
        run(node)
        passed += passed < len(fillers) and fillers[passed] is node
    return list(done)

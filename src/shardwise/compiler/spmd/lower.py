"""Partitioning a graph: replacing each node with its work on one rank's shards, and the collectives that it needs.

The search has chosen a layout for every operand and result. Where a reader wants another layout than a value was made
in, `route` gives the moves between the two. Each move is a collective, or just a local slice.
"""

import math
from collections.abc import Callable

import torch

from shardwise.compiler.rules.attention import causal_splits
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.search.choices import through_permute
from shardwise.compiler.search.task import Sharding, Task
from shardwise.compiler.spmd import reshard
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.local import local_results, local_type
from shardwise.compiler.spmd.positions import balanced_attention
from shardwise.compiler.spmd.program import TICKET, Cause, CollectiveOp, Program, RuntimeChecks
from shardwise.compiler.spmd.runtime_checks import (
    READ_CODES,
    SAME_LOSS,
    check_vector,
    checksum,
    is_large_activation,
    sample,
    sketch_bits,
)
from shardwise.compiler.spmd.shared_indices import IndexSharingBuilder
from shardwise.ir import ops
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.conditions import distinct
from shardwise.ir.layout.layout import REPLICATED, Layout
from shardwise.ir.layout.mesh import ranks_along, wide_axes
from shardwise.ir.layout.route import Move, route
from shardwise.ir.roles import Role
from shardwise.trees import leaves

aten = torch.ops.aten

# For each assertion (its error's type, its message and its source line), the values that count its failures.
Faults = dict[tuple[str, str, str], list[Value]]


def partition_graph(
    task: Task, sharding: Sharding, factors_of: Callable[[Node], Factors], in_flight: frozenset[int]
) -> Program:
    """Make the program that every rank runs on its own shards. Each collective is one node, yet to be scheduled.

    The inputs at `in_flight` are results of collectives that the caller has started, and the program waits for them.
    """
    lowering = _Lowering(task, sharding, factors_of, in_flight)
    graph = lowering.builder.graph
    trained = [graph.inputs[place].nbytes for place in task.trained_outside]
    if task.graph.device.type == "cpu":
        workspace = 2 * max(trained, default=0)
    else:  # On a GPU, torch's optimizers work on all parameters at once.
        workspace = sum(trained)
    return Program(
        sharding.mesh,
        graph,
        devices=list(lowering.ranks),
        updates=[],
        checks=lowering.checks,
        transfers={},
        in_flight=in_flight,
        origins=lowering.origins,
        backward_checks=lowering.backward_checks,
        conditions=distinct(graph.conditions),
        reserved=math.ceil(task.optimizer_copies * sum(trained)),
        workspace=workspace,
    )


def _devices_needing_the_rank(
    graph: Graph, sharding: Sharding, factors_of: Callable[[Node], Factors]
) -> list[torch.device]:
    """Every device that the graph uses, and also the CPU if causal attention is split by position."""
    values = [*graph.inputs, *graph.constants, *(value for node in graph.nodes for value in node.values)]
    devices = {value.device for value in values}
    strategies = zip(graph.nodes, sharding.strategies, strict=True)
    if any(causal_splits(node, factors_of(node), strategy) for node, strategy in strategies):
        devices.add(torch.device("cpu"))
    return sorted(devices, key=str)


class _Lowering:
    """Builds the local graph when it is created. The task's values are whole tensors, and the builder's are shards."""

    def __init__(
        self, task: Task, sharding: Sharding, factors_of: Callable[[Node], Factors], in_flight: frozenset[int]
    ) -> None:
        self.builder = builder = IndexSharingBuilder()
        self.mesh = sharding.mesh
        self.origins: dict[Value, list[tuple[Value, Layout]]] = {}
        self._reader: Node | None = None  # The node that is being lowered.
        self._made_in: dict[Value, Layout] = {}  # The layout that each value's routes start from.
        self._shards: dict[tuple[Value, Layout], Value] = {}
        self._faults: Faults = {}
        self._reads: list[Value] = []  # The vectors of scalars that Python reads.
        self._sum_dtypes = task.sum_dtypes
        graph = task.graph

        for index, (value, layout) in enumerate(zip(graph.inputs, sharding.arriving, strict=True)):
            self._define(value, layout, builder.new_input(TICKET if index in in_flight else local_type(value, layout)))
        local_inputs = dict(zip(graph.inputs, builder.graph.inputs, strict=True))
        arriving = dict(zip(graph.inputs, sharding.arriving, strict=True))
        named = zip(task.inputs, builder.graph.inputs, strict=True)
        self._zero_padded = {value for input, value in named if input.name in task.zero_padded}
        self.ranks = {
            device: builder.new_rank(device) for device in _devices_needing_the_rank(graph, sharding, factors_of)
        }
        for index in sorted(in_flight):
            value = graph.inputs[index]
            shape, dtype, device = local = local_type(value, arriving[value])
            shard = builder.emit(arrive, local, local_inputs[value], list(shape), dtype, device)
            self._define(value, arriving[value], shard)

        # Arguments that are replicated must be equal on all ranks, and the program checks that.
        used = {*graph.users(), *graph.outputs, *graph.writes.values()}
        to_compare = {
            input: self._fetch(value, REPLICATED)
            for input, value in zip(task.inputs, graph.inputs, strict=True)
            if input.role is Role.DATA and arriving[value] == REPLICATED and value in used and self.mesh.size > 1
        }
        for value, layout in zip(graph.inputs, sharding.held, strict=True):
            self._define(value, layout, self._fetch(value, layout))
        for value, data in graph.constants.items():
            self._define(value, REPLICATED, builder.constant(data, value.type))

        for node, strategy in zip(graph.nodes, sharding.strategies, strict=True):
            builder.source = node.source
            self._reader = node
            if node.op is not aten.permute.default:  # `_fetch` makes a permute for each layout in which it is read.
                self._lower_node(node, factors_of(node), strategy)
        self._reader = None
        for value, layout in zip(graph.outputs, sharding.outputs, strict=True):
            builder.graph.outputs.append(self._fetch_result(value, layout))
        for target, value in graph.writes.items():
            builder.graph.writes[local_inputs[target]] = self._fetch_result(value, arriving[target])

        if task.compares_samples:
            for input, shard in to_compare.items():
                if is_large_activation(shard):
                    to_compare[input] = builder.inline(sample, shard)
        batch = {input.name: shard for input, shard in to_compare.items() if input.gradient_of is None}
        self.checks = self._add_checks(batch, self._faults, self._reads)
        # The caller's own backward made these, and on a GPU that need not give the same bits twice.
        gradients = {input.name: shard for input, shard in to_compare.items() if input.gradient_of is not None}
        checks = self._add_checks(gradients, {}, [], allows_rounding=graph.device.type != "cpu")
        self.backward_checks = None if checks is None else checks._replace(remedy=SAME_LOSS)

    def _lower_node(self, node: Node, factors: Factors, strategy: Layout) -> None:
        layouts = iter(factors.operand_layouts(strategy))
        args, kwargs = node.arguments(lambda operand: self._fetch(operand, next(layouts)))
        if node.op is ops.check:  # A count may stay a partial sum, since a failure on any rank fails all.
            self._faults.setdefault((args[1], args[2], node.source), []).append(args[0])
            return
        if node.op is ops.read:
            self._reads.append(args[0])
            return
        operands = (x for x in leaves((args, kwargs)) if type(x) is Value)
        zero_padded = tuple(through_permute(operand)[0] in self._zero_padded for operand in operands)
        call = self.builder, node, factors, strategy, self.mesh, self.ranks.__getitem__, (args, kwargs)
        shards = balanced_attention(*call) or local_results(*call, zero_padded)
        if node.op is torch.ops.aten._to_copy.default and all(zero_padded):  # As when a quantised weight is widened.
            self._zero_padded.update(shard for shard in shards if shard is not None)
        results = zip(node.values, factors.result_layouts(strategy), shards, strict=True)
        for index, (value, layout, shard) in enumerate(results):
            # Only sums may stay partial. A maximum or a minimum is reduced at once.
            if factors.rule.reduce != "sum" and (axes := factors.reduced_axes(index, strategy)):
                cause = Cause(value, layout, layout, node)
                shard = self._emit_collective(CollectiveOp("all_reduce", axes, factors.rule.reduce, cause), shard)
            self._define(value, layout, shard)

    def _define(self, value: Value, layout: Layout, shard: Value) -> None:
        """Note that `shard` is this rank's part of `value` in `layout`. Other layouts will be made from it."""
        self.origins.setdefault(shard, []).append((value, layout))
        self._made_in[value] = layout
        self._shards[value, layout] = shard

    def _fetch(self, value: Value, layout: Layout) -> Value:
        """Return this rank's shard of `value` in `layout`, and add the moves that make it. Each move is made once."""
        root, order = through_permute(value)
        if order is not None:
            shard = self._fetch(root, layout.renumbered(order))
            return self.builder.emit(aten.permute.default, local_type(value, layout), shard, list(order))
        if (value, layout) not in self._shards:
            moves = route(self._made_in[value], layout, value.shape, self.mesh)
            assert moves is not None, f"{value} cannot go from {self._made_in[value]} to {layout}"
            for move in moves:
                if (value, move.after) not in self._shards:
                    self._shards[value, move.after] = self._move(move, value, self._shards[value, move.before])
        return self._shards[value, layout]

    def _fetch_result(self, value: Value, layout: Layout) -> Value:
        """Fetch an output or a written value. Its collectives get the source line of the node that made it."""
        self.builder.source = value.node.source if value.node else ""
        return self._fetch(value, layout)

    def _move(self, move: Move, value: Value, shard: Value) -> Value:
        """Add the nodes for one move of a route, and return the shard in the move's new layout."""

        def local(function: Callable[..., torch.Tensor], *tensors: Value) -> Value:
            return self.builder.inline(function, move, value.type, self.mesh, *tensors)

        if move.kind == "slice":
            return local(reshard.take_slice, shard, self.ranks[value.device])
        consumer = self.builder.source
        if value.node is not None and move.before.pending:  # Report a reduction at the line that made the partial sum.
            self.builder.source = value.node.source
        collective = CollectiveOp(move.kind, move.axes, cause=Cause(value, move.before, move.after, self._reader))
        dtype = self._sum_dtypes.get(value, value.dtype) if "reduce" in move.kind else value.dtype
        received = self._emit_collective(collective, self.builder.cast(local(reshard.before_collective, shard), dtype))
        self.builder.source = consumer
        return local(reshard.after_collective, self.builder.cast(received, value.dtype))

    def _emit_collective(self, collective: CollectiveOp, given: Value) -> Value:
        shape = given.shape[1:] if collective.kind == "reduce_scatter" else given.shape
        if collective.kind == "all_gather":
            shape = (ranks_along(self.mesh, collective.axes), *shape)
        return self.builder.emit(collective, given.type.reshaped(shape), given)

    def _add_checks(
        self, batch: dict[str, Value], faults: Faults, reads: list[Value], allows_rounding: bool = False
    ) -> RuntimeChecks | None:
        """Add the output that `RuntimeChecks` describes, if there is anything to check. Ranks compare `batch`."""
        builder = self.builder
        builder.source = ""
        summarise = sketch_bits if allows_rounding else checksum
        terms = list(leaves([builder.inline(summarise, shard) for shard in batch.values()]))
        terms += [counts[0] if len(counts) == 1 else builder.inline(sum, counts) for counts in faults.values()]
        if not terms and not reads:
            return None
        vectors = builder.inline(check_vector, terms, reads, list(self.ranks)[-1])
        if self.mesh.size > 1:
            vectors = self._emit_collective(CollectiveOp("all_gather", wide_axes(self.mesh)), vectors)
        builder.graph.outputs.append(vectors)
        return RuntimeChecks(
            output=len(builder.graph.outputs) - 1,
            checksummed=list(batch),
            assertions=list(faults),
            allows_rounding=allows_rounding,
            reads=[(READ_CODES[vector.dtype], vector.numel()) for vector in reads],
        )

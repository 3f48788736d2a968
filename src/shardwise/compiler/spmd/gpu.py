"""The passes that only a GPU's program needs."""

from dataclasses import replace

from shardwise.compiler.search.task import Sharding, Task
from shardwise.compiler.spmd.list_updates import in_lists
from shardwise.compiler.spmd.program import Program
from shardwise.compiler.spmd.replicas import with_identical_replicas
from shardwise.ir import ops
from shardwise.ir.graph import Value
from shardwise.ir.layout.mesh import wide_axes


def sync_replicas(program: Program, task: Task, sharding: Sharding) -> Program:
    """Make each replicated result and update the same on all ranks, bit for bit."""
    graph, axes = program.graph, frozenset(wide_axes(program.mesh))
    border = graph.inputs + graph.outputs
    leaving = list(zip(graph.outputs, sharding.outputs, strict=False))
    for kernel, operands in program.updates:
        layout = sharding.arriving[operands[kernel.written_inputs()[0]]]
        leaving += [(border[at], layout) for at in operands]
    replicated: dict[Value, frozenset[int]] = {}  # The mesh axes along which each value must be identical.
    for value, layout in leaving:
        replicated[value] = replicated.get(value, frozenset()) | axes.difference(layout.used_axes)
    brought = [value for input, value in zip(task.inputs, graph.inputs, strict=False) if input.gradient_of is not None]
    return program.with_graph(*with_identical_replicas(graph, replicated, brought, axes))


def batch_updates(program: Program) -> Program:
    """Join the updates into kernels that each take a list of tensors."""
    border = program.graph.inputs + program.graph.outputs
    patching = [update for update in program.updates if any(_is_patched(border[at]) for at in update.operands)]
    updates = in_lists([update for update in program.updates if update not in patching], border)
    for update in patching:  # These stay apart, since `apply_patches` may drop each one by itself.
        updates += in_lists([update], border)
    return replace(program, updates=updates)


def _is_patched(value: Value) -> bool:
    return value.node is not None and value.node.op is ops.patch

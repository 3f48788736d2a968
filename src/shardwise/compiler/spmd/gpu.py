"""The passes that only a GPU's program needs."""

from dataclasses import replace

from shardwise.compiler.search.task import Sharding, Task
from shardwise.compiler.spmd.list_updates import join_updates
from shardwise.compiler.spmd.program import Program
from shardwise.compiler.spmd.replicas import broadcast_replicas
from shardwise.ir import ops
from shardwise.ir.graph import Value
from shardwise.ir.layout.mesh import wide_axes


def sync_replicas(program: Program, task: Task, sharding: Sharding) -> Program:
    """Make each replicated result and update the same on all ranks, bit for bit."""
    graph = program.graph
    axes = frozenset(wide_axes(program.mesh))
    inputs_and_outputs = graph.inputs + graph.outputs
    leaving = list(zip(graph.outputs, sharding.outputs, strict=False))
    for kernel, operands in program.updates:
        layout = sharding.arriving[operands[kernel.written_inputs()[0]]]
        leaving += [(inputs_and_outputs[at], layout) for at in operands]
    replicated: dict[Value, frozenset[int]] = {}  # The mesh axes along which each value must be identical.
    for value, layout in leaving:
        replicated[value] = replicated.get(value, frozenset()) | axes.difference(layout.used_axes)
    # The caller's own backward has made these, so they may differ by rounding.
    output_gradients = [
        value for input, value in zip(task.inputs, graph.inputs, strict=False) if input.gradient_of is not None
    ]
    return program.with_graph(*broadcast_replicas(graph, replicated, output_gradients, axes))


def batch_updates(program: Program) -> Program:
    """Join the updates into kernels that each take a list of tensors."""
    inputs_and_outputs = program.graph.inputs + program.graph.outputs
    patching = [
        update for update in program.updates if any(_is_patched(inputs_and_outputs[at]) for at in update.operands)
    ]
    updates = join_updates([update for update in program.updates if update not in patching], inputs_and_outputs)
    for update in patching:  # These stay apart, since `apply_patches` may drop each one by itself.
        updates += join_updates([update], inputs_and_outputs)
    return replace(program, updates=updates)


def _is_patched(value: Value) -> bool:
    return value.node is not None and value.node.op is ops.patch

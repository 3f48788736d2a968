"""Writing patches into their input's own memory, so that a write to a cache costs only what it writes.

A patch is a write to part of an input (see `ir/patches.py`). Other writes to state wait until the step's run-time
checks have passed. A patch cannot, since later work may read what it has written. So the program also returns the old
contents, and these are put back if a check fails.

`mark_patches` runs before scheduling and `apply_patches` after it, since the order decides whether a write is safe.
"""

from collections.abc import Collection
from dataclasses import replace

import torch

from shardwise.compiler.spmd.places import PatchIndexer
from shardwise.compiler.spmd.program import Program, Undo, Update
from shardwise.ir import ops
from shardwise.ir.execute import memory_owner, shares_memory
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.patches import patches_of

aten = torch.ops.aten


def mark_patches(graph: Graph) -> Graph:
    """Turn each patch into one `ops.patch` node on the whole input. The graph's values keep their identity."""
    by_first_node = {patch.nodes[0]: patch for patches in patches_of(graph).values() for patch in patches}
    if not by_first_node:
        return graph
    indexer = PatchIndexer()
    for node in graph.nodes:
        arguments = indexer.arguments_for(by_first_node[node]) if node in by_first_node else None
        if arguments is None:
            indexer.graph.nodes.append(node)
        else:
            patch = Node(ops.patch, (node.args[0], *arguments), {}, [], node.source)
            patch.results = node.results
            patch.values[0].node = patch
            indexer.graph.nodes.append(patch)
    return replace(graph, nodes=indexer.graph.nodes).pruned()


def apply_patches(program: Program, scratch: Collection[int]) -> Program:
    """Decide, for a scheduled program, which inputs are patched in place. The result cannot be cut in two any more.

    An input is patched in place unless an outdated version of it is read. Otherwise its patches become `index_put`,
    and an update copies the last version back. The inputs at `scratch` need no undo, since what they held where they
    are patched does not matter.
    """
    graph = program.graph
    if all(node.op is not ops.patch for node in graph.nodes):
        return program
    input_count = len(graph.inputs)
    index_of = {value: index for index, value in enumerate(graph.inputs)}
    is_read = _patchable_inputs(graph)
    for update in program.updates:
        if update.kernel.nodes or len(update.operands) != 2:  # It does more than copy the last version back.
            is_read = {value: reads for value, reads in is_read.items() if index_of[value] not in update.operands}
    patched = sorted(index_of[value] for value in is_read)

    # Drop the updates that copy these inputs back, and the outputs that only they read.
    updates = [update for update in program.updates if set(patched).isdisjoint(update.operands)]
    needed = {index for update in updates for index in update.operands}
    dropped = {index for update in program.updates for index in update.operands if index >= input_count} - needed
    kept = [index for index in range(input_count + len(graph.outputs)) if index not in dropped]
    renumbered = {old: new for new, old in enumerate(kept)}
    outputs = [graph.outputs[index - input_count] for index in kept[input_count:]]

    def as_output(value: Value) -> int:
        if value not in outputs:
            outputs.append(value)
        return outputs.index(value)

    nodes: list[Node] = []
    # Patches that nothing reads go behind every wait, so that a failed collective cannot leave only some of them made.
    last: list[Node] = []
    undos: list[Undo] = []
    # Found first, since the loop changes the operators that `memory_owner` follows.
    targets = {node: memory_owner(node.args[0]) for node in graph.nodes if node.op is ops.patch}
    for node in graph.nodes:
        target = targets.get(node)
        if target is None:
            nodes.append(node)
        elif target not in is_read:
            node.op = aten.index_put.default
            nodes.append(node)
        else:
            section = nodes if is_read[target] else last
            if index_of[target] not in scratch:
                old = Node(aten.index.Tensor, node.args[:2], {}, [node.args[2].type], node.source)
                section.append(old)
                undos.append(Undo(index_of[target], list(map(as_output, node.args[1])), as_output(old.values[0])))
            section.append(node)
    return replace(
        program,
        graph=replace(graph, nodes=nodes + last, outputs=outputs),
        updates=[Update(kernel, [renumbered[index] for index in operands]) for kernel, operands in updates],
        patched=patched,
        undos=undos[::-1],
        unscheduled=None,
    )


def _patchable_inputs(graph: Graph) -> dict[Value, bool]:
    """Find the patched inputs of which only the latest version is ever used, and whether a node reads a patched one.

    An input is its own first version, and each patch's result is the next.
    """
    versions = {value: value for value in graph.inputs}  # For a version or a view of one: that version.
    owners = dict(versions)  # For the same values: the input.
    latest = dict(versions)  # For each input: its latest version so far.
    is_read: dict[Value, bool] = {}
    unsafe: set[Value] = set()

    def use(value: Value, reads: bool) -> None:
        if value not in versions:
            return
        owner = owners[value]
        if versions[value] is not latest[owner]:
            unsafe.add(owner)
        elif reads and owner in is_read:
            is_read[owner] = True

    for node in graph.nodes:
        is_patch = node.op is ops.patch
        for index, operand in enumerate(node.operands):
            use(operand, reads=index > 0 or not is_patch)
        if shares_memory(node) and node.operands[0] in versions:
            parent, result = node.operands[0], node.values[0]
            owner = owners[result] = owners[parent]
            if is_patch:
                versions[result] = latest[owner] = result
                is_read.setdefault(owner, False)
                if any(owners.get(operand) is owner for operand in node.operands[1:]):  # It reads what it overwrites.
                    unsafe.add(owner)
            else:
                versions[result] = versions[parent]
    for value in graph.outputs:
        use(value, reads=False)
    return {owner: reads for owner, reads in is_read.items() if owner not in unsafe}

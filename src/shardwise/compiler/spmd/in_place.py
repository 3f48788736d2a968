"""Patching state in its own memory, so that a write to a cache costs only what it writes.

Later work may read what was written, so this cannot wait for the checks. If they fail, the old values are put back.
"""

from collections.abc import Collection
from dataclasses import replace

import torch

from shardwise.compiler.spmd.places import Places
from shardwise.compiler.spmd.program import Program, Undo, Update
from shardwise.ir import ops
from shardwise.ir.execute import memory_owner, shares_memory
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.patches import patches_of

aten = torch.ops.aten


def with_patches(graph: Graph) -> Graph:
    """Each patch becomes one operator on the whole input. Values keep their identity."""
    outermost = {patch.nodes[0]: patch for patches in patches_of(graph).values() for patch in patches}
    if not outermost:
        return graph
    places = Places()
    for node in graph.nodes:
        if node in outermost and (arguments := places.of(outermost[node])):
            made = Node(ops.patch, (node.args[0], *arguments), {}, [], node.source)
            made.results, node.values[0].node = node.results, made
            node = made
        places.graph.nodes.append(node)
    return replace(graph, nodes=places.graph.nodes).pruned()


def apply_patches(program: Program, scratch: Collection[int]) -> Program:
    """Once it is scheduled: an input is patched in place unless an outdated version of it is read. It is cut no more.

    What the inputs at `scratch` held where they are patched does not matter.
    """
    graph, count = program.graph, len(program.graph.inputs)
    if all(node.op is not ops.patch for node in graph.nodes):
        return program
    places, is_read = {value: place for place, value in enumerate(graph.inputs)}, _in_order(graph)
    for update in program.updates:
        if update.kernel.nodes or len(update.operands) != 2:  # It does more than copy the last version back.
            is_read = {x: reads for x, reads in is_read.items() if places[x] not in update.operands}
    patched = sorted(map(places.__getitem__, is_read))
    updates = [update for update in program.updates if set(patched).isdisjoint(update.operands)]
    needed = {place for update in updates for place in update.operands}
    dropped = {place for update in program.updates for place in update.operands if place >= count} - needed
    kept = [place for place in range(count + len(graph.outputs)) if place not in dropped]
    moved, outputs = {old: new for new, old in enumerate(kept)}, [graph.outputs[at - count] for at in kept[count:]]

    def output(value: Value) -> int:
        if value not in outputs:
            outputs.append(value)
        return outputs.index(value)

    nodes, unread, undos = list[Node](), list[Node](), list[Undo]()
    for node, target in [(node, memory_owner(node.args[0]) if node.op is ops.patch else None) for node in graph.nodes]:
        if target is None or target not in is_read:
            node.op = aten.index_put.default if target else node.op
            nodes.append(node)
            continue
        own = nodes if is_read[target] else unread  # Behind every wait, where a fault of a rank cannot part them.
        if places[target] not in scratch:
            own.append(Node(aten.index.Tensor, node.args[:2], {}, [node.args[2].type], node.source))
            undos.append(Undo(places[target], list(map(output, node.args[1])), output(own[-1].values[0])))
        own.append(node)
    return replace(
        program,
        graph=replace(graph, nodes=nodes + unread, outputs=outputs),
        updates=[Update(kernel, [moved[place] for place in operands]) for kernel, operands in updates],
        patched=patched,
        undos=undos[::-1],
        unscheduled=None,
    )


def _in_order(graph: Graph) -> dict[Value, bool]:
    """The patched inputs of which only the latest version is ever used, and whether a patch is read."""
    versions = {value: value for value in graph.inputs}  # Of those and their views.
    latest, owners = dict(versions), dict(versions)
    is_read, spoilt = dict[Value, bool](), set[Value]()

    def use(value: Value, reads: bool = True) -> None:
        if value in versions and versions[value] is not latest[owners[value]]:
            spoilt.add(owners[value])
        elif value in versions and owners[value] in is_read:
            is_read[owners[value]] |= reads

    for node in graph.nodes:
        for place, operand in enumerate(node.operands):
            use(operand, place > 0 or node.op is not ops.patch)
        if shares_memory(node) and (parent := node.operands[0]) in versions:
            made, owner = node.values[0], owners[parent]
            owners[made], versions[made] = owner, made if node.op is ops.patch else versions[parent]
            if node.op is ops.patch:
                latest[owner] = made
                is_read.setdefault(owner, False)
                spoilt.update(owner for operand in node.operands[1:] if owners.get(operand) is owner)
    for value in graph.outputs:
        use(value, reads=False)
    return {owner: reads for owner, reads in is_read.items() if owner not in spoilt}

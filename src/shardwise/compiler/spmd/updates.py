"""Taking the writes to state out of a graph, together with the element-wise work that leads only to them.

Each group of such writes becomes an `Update`, a small kernel that runs after the main graph. An optimizer does the same
to every parameter, so one compiled kernel serves them all, whatever their shapes. And since updates run last, a step
that fails in a check or a collective has changed nothing. Updating each weight straight after its gradient would give
that up to gain a few milliseconds of a step.
"""

import torch

from shardwise._torch.tracing import OpOverload
from shardwise.compiler.spmd.program import Update
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.layout.sizes import sizes_in

aten = torch.ops.aten

PLACEHOLDER_SHAPE = (2,)


def split_off_updates(graph: Graph) -> tuple[Graph, list[Update]]:
    """Return the main graph and the updates. The main graph has no writes, and also outputs what the updates read."""
    needed_earlier = set(graph.outputs)
    main: list[Node] = []
    deferred: list[Node] = []
    for node in reversed(graph.nodes):
        if _can_be_deferred(node, graph) and node.values[0] not in needed_earlier:
            deferred.append(node)
        else:
            main.append(node)
            needed_earlier.update(node.operands)

    outputs = list(graph.outputs)
    index_of = {value: index for index, value in enumerate(graph.inputs)}
    updates = []
    for part in _connected_parts(deferred[::-1], graph.writes):
        kernel, operands = _as_kernel(part)
        for operand in operands:
            if operand not in index_of:
                index_of[operand] = len(graph.inputs) + len(outputs)
                outputs.append(operand)
        updates.append(Update(kernel, [index_of[operand] for operand in operands]))
    return Graph(graph.inputs, graph.constants, main[::-1], outputs), updates


def _connected_parts(nodes: list[Node], writes: dict[Value, Value]) -> list[Graph]:
    """Group deferred nodes and writes by union-find. They belong together if they share a result or a written input."""
    leader = {value: value for value in [*writes, *(node.values[0] for node in nodes)]}

    def find(value: Value) -> Value:
        while leader[value] is not value:
            leader[value] = leader[leader[value]]
            value = leader[value]
        return value

    pairs = [(node.values[0], operand) for node in nodes for operand in node.operands]
    for first, second in [*pairs, *writes.items()]:
        if second in leader:
            leader[find(first)] = find(second)
    parts: dict[Value, Graph] = {}
    for target, value in writes.items():
        parts.setdefault(find(target), Graph()).writes[target] = value
    for node in nodes:
        parts[find(node.values[0])].nodes.append(node)
    return list(parts.values())


def _can_be_deferred(node: Node, graph: Graph) -> bool:
    """Whether the node is element-wise, on operands that have its own shape or are scalars that nothing writes."""
    if not isinstance(node.op, OpOverload) or len(node.results) != 1 or not node.values[0].ndim:
        return False
    result = node.values[0]
    if any(sizes_in((node.args, node.kwargs))):  # A kernel for any length knows no other size.
        return False
    return (torch.Tag.pointwise in node.op.tags or node.op is aten._to_copy.default) and all(
        operand.device == result.device
        and (operand.shape == result.shape or (not operand.ndim and operand not in graph.writes))
        for operand in node.operands
    )


def _as_kernel(part: Graph) -> tuple[Graph, list[Value]]:
    """Copy a part with placeholder shapes. Also return the main graph's values that the copy's inputs stand for."""
    kernel, operands = Graph(), []
    renamed: dict[Value, Value] = {}

    def generic(value: Value) -> TensorType:
        return value.type.reshaped(PLACEHOLDER_SHAPE if value.ndim else ())

    def rename(value: Value) -> Value:
        if value not in renamed:
            renamed[value] = Value(generic(value))
            kernel.inputs.append(renamed[value])
            operands.append(value)
        return renamed[value]

    for node in part.nodes:
        kernel.nodes.append(Node(node.op, *node.arguments(rename), [generic(node.values[0])]))
        renamed[node.values[0]] = kernel.nodes[-1].values[0]
    kernel.writes = {rename(target): rename(value) for target, value in part.writes.items()}
    return kernel, operands

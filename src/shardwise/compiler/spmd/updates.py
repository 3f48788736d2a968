"""Taking the writes to state out of a graph, with the element-wise work that leads only to them.

An optimizer does the same to every parameter, so one kernel serves them all, whatever their shapes. And since
updates run last, a step that fails in a check or a transfer has changed nothing. Updating each weight straight
after its gradient would give that up for a few milliseconds of a step.
"""

import torch

from shardwise._torch.tracing import OpOverload
from shardwise.compiler.spmd.program import Update
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.layout.sizes import sizes_in

aten = torch.ops.aten

PLACEHOLDER_SHAPE = (2,)


def split_off_updates(graph: Graph) -> tuple[Graph, list[Update]]:
    needed_earlier = set(graph.outputs)
    main: list[Node] = []
    deferred: list[Node] = []
    for node in reversed(graph.nodes):
        if _is_element_wise(node, graph) and node.values[0] not in needed_earlier:
            deferred.append(node)
        else:
            main.append(node)
            needed_earlier.update(node.operands)

    # Work belongs to one update if it shares a deferred value, or state that is written.
    leader: dict[Value, Value] = {value: value for value in [*graph.writes, *(node.values[0] for node in deferred)]}

    def find(value: Value) -> Value:
        while leader[value] is not value:
            leader[value] = leader[leader[value]]
            value = leader[value]
        return value

    pairs = [(node.values[0], operand) for node in deferred for operand in node.operands]
    for first, second in [*pairs, *graph.writes.items()]:
        if second in leader:
            leader[find(first)] = find(second)
    parts: dict[Value, Graph] = {}
    for target, value in graph.writes.items():
        parts.setdefault(find(target), Graph()).writes[target] = value
    for node in reversed(deferred):
        parts[find(node.values[0])].nodes.append(node)

    outputs = list(graph.outputs)
    places = {value: place for place, value in enumerate(graph.inputs)}
    updates = []
    for part in parts.values():
        kernel, operands = _as_kernel(part)
        for operand in operands:
            if operand not in places:
                places[operand] = len(graph.inputs) + len(outputs)
                outputs.append(operand)
        updates.append(Update(kernel, [places[operand] for operand in operands]))
    return Graph(graph.inputs, graph.constants, main[::-1], outputs), updates


def _is_element_wise(node: Node, graph: Graph) -> bool:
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
    """The part with placeholder shapes, and the values that its inputs stand for."""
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

"""Predicting when each intermediate value of a rank's graph holds memory.

Views hold none. Nor do the element-wise results that Inductor fuses into their readers, so we imitate its choices.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.compiler.spmd.program import STARTS, WAITS, Loop, sent_by
from shardwise.ir import ops
from shardwise.ir.builder import before_reshapes
from shardwise.ir.execute import memory_owner
from shardwise.ir.graph import Graph, Node, Value

aten = torch.ops.aten

_FUSIBLE = {aten._to_copy, aten.full, aten.arange, aten.constant_pad_nd, aten.slice_scatter, aten.index_select}
_REDUCTIONS = {aten.sum, aten.amax, aten.amin}


class Life(NamedTuple):
    """When a value holds memory, as indices into the graph's nodes. An output counts as read after the last node."""

    born: int
    reads: list[int]  # In order, and never empty.


def lifetimes(graph: Graph, fuses: bool) -> dict[Value, Life]:
    """Find the life of each value that has memory of its own. `fuses` says whether the back end fuses operators.

    The result also has values that are not in the graph: for the copies of transposed outputs, and for what a loop's
    body holds.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    end = len(graph.nodes)
    reads: dict[Value, set[int]] = {value: {end} for value in [*graph.outputs, *graph.writes.values()]}
    lives = {
        Value(output.type, output.node): Life(end, [end]) for output in graph.outputs if _is_transposed_view(output)
    }
    for index, node in reversed(list(enumerate(graph.nodes))):
        runs_at = {index}  # A view or a fused node really runs in each of its readers.
        for value in node.values:
            read_at = reads.pop(value, None) or {index}
            if node.op is ops.patch:
                continue
            is_free_view = is_view(node) and not _is_read_by_a_loop(read_at, graph.nodes)
            if is_free_view or (fuses and _is_inlined(node, read_at, graph.nodes)):
                runs_at = read_at
            else:  # A collective's results are allocated when it starts.
                born = position[node.operands[0].node] if node.op in WAITS and node.operands[0].node else index
                lives[value] = Life(born, sorted(read_at))
        if isinstance(node.op, Loop):
            lives |= {Value(type, node): Life(index, [index]) for type in node.op.scratch}
        operands = node.operands
        if node.op in STARTS:  # What it sends counts as read by its wait.
            operands = operands[len(sent_by(node)) :]
        for operand in operands:
            if operand.node is not None:
                reads.setdefault(operand, set()).update(runs_at)
    return lives


def memory_profile(
    lives: dict[Value, Life], count: int, nbytes: Callable[[Value], float] = attrgetter("nbytes")
) -> np.ndarray:
    """The bytes held while each of `count` nodes runs, and after the last."""
    sizes = list(map(nbytes, lives))
    gained = np.bincount([life.born for life in lives.values()], sizes, count + 2)
    lost = np.bincount([life.reads[-1] + 1 for life in lives.values()], sizes, count + 2)
    profile: np.ndarray = np.cumsum(gained - lost)[:-1]
    return profile


def held_bytes(graph: Graph, fuses: bool) -> float:
    """The most memory that the graph holds at any time, not counting its inputs."""
    return float(memory_profile(lifetimes(graph, fuses), len(graph.nodes)).max())


def is_view(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and schema_of(node.op).is_view


def _is_transposed_view(value: Value) -> bool:
    """Whether the value is a permuted view of stored memory. As an output, it must then be copied at the end."""
    node = before_reshapes(value).node
    if node is None or node.op is not aten.permute.default:
        return False
    owner = memory_owner(value).node
    return owner is None or not is_element_wise(owner)


def _is_read_by_a_loop(reads: set[int], nodes: list[Node]) -> bool:
    """Whether one of these readers is a loop, which runs outside the graph's code and so gets a copy of a view."""
    return any(index < len(nodes) and isinstance(nodes[index].op, Loop) for index in reads)


def _is_inlined(node: Node, reads: set[int], nodes: list[Node]) -> bool:
    """Whether Inductor computes this node again inside each of its readers, and never stores its result.

    It does so for an element-wise node that has one reader, or that is cheap and itself reads only one tensor.
    """
    if not is_element_wise(node) or (len(reads) > 1 and (len(node.operands) > 1 or _is_expensive(node))):
        return False
    readers = [nodes[index] for index in reads if index < len(nodes)]
    return len(readers) == len(reads) and all(is_element_wise(reader) or _reduces(reader) for reader in readers)


def is_element_wise(node: Node) -> bool:
    """Whether the operator is pointwise, or is one of the others that Inductor fuses in the same way."""
    return isinstance(node.op, OpOverload) and (
        torch.Tag.pointwise in node.op.tags or node.op.overloadpacket in _FUSIBLE
    )


def fuses_with_others(node: Node) -> bool:
    """Whether Inductor generates a loop for the node. For any other, it calls a library or Python."""
    return isinstance(node.op, OpOverload) and node.op.namespace == "aten" and not _is_library_call(node.op.name())


def _is_library_call(name: str) -> bool:
    return name.endswith("mm") or "attention" in name or "convolution" in name


def _is_expensive(node: Node) -> bool:
    return node.op.overloadpacket in (aten.exp, aten.log, aten.sigmoid, aten.tanh, aten.silu)


def _reduces(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and node.op.overloadpacket in _REDUCTIONS

"""When a local graph's temporaries hold memory."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.compiler.spmd.program import STARTS, WAITS, Loop, sent_by
from shardwise.ir import ops
from shardwise.ir.builder import unshaped
from shardwise.ir.execute import memory_owner
from shardwise.ir.graph import Graph, Node, Value

aten = torch.ops.aten

_FUSIBLE = {aten._to_copy, aten.full, aten.arange, aten.constant_pad_nd, aten.slice_scatter, aten.index_select}
_REDUCTIONS = {aten.sum, aten.amax, aten.amin}


class Life(NamedTuple):
    """Positions in the graph's nodes. An output is read after the last."""

    born: int
    reads: list[int]  # In order, and never empty.


def lifetimes(graph: Graph, fuses: bool) -> dict[Value, Life]:
    """Of the values that have memory of their own. If the back end `fuses`, some light results have none."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    reads: dict[Value, set[int]] = {value: {len(graph.nodes)} for value in [*graph.outputs, *graph.writes.values()]}
    lives = {Value(x.type, x.node): Life(len(position), [len(position)]) for x in graph.outputs if _is_transposed(x)}
    for index, node in reversed(list(enumerate(graph.nodes))):
        runs_at = {index}
        for value in node.values:
            own = reads.pop(value, None) or {index}
            if node.op is ops.patch:
                continue
            if (is_view(node) and not _is_copied(own, graph.nodes)) or (fuses and _is_inlined(node, own, graph.nodes)):
                runs_at = own
            else:  # A transfer's results are allocated when it starts.
                born = position[node.operands[0].node] if node.op in WAITS and node.operands[0].node else index
                lives[value] = Life(born, sorted(own))
        if isinstance(node.op, Loop):
            lives |= {Value(type, node): Life(index, [index]) for type in node.op.scratch}
        for operand in node.operands[len(sent_by(node)) if node.op in STARTS else 0 :]:  # Its wait reads those.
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
    """At the peak, besides the inputs."""
    return float(memory_profile(lifetimes(graph, fuses), len(graph.nodes)).max())


def is_view(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and schema_of(node.op).is_view


def _is_transposed(value: Value) -> bool:
    """Of what is stored. As an output it is then copied at the end."""
    node = unshaped(value).node
    if node is None or node.op is not aten.permute.default:
        return False
    owner = memory_owner(value).node
    return owner is None or not is_element_wise(owner)


def _is_copied(reads: set[int], nodes: list[Node]) -> bool:
    return any(index < len(nodes) and isinstance(nodes[index].op, Loop) for index in reads)


def _is_inlined(node: Node, reads: set[int], nodes: list[Node]) -> bool:
    """Inductor works a light result out again in each reader, if it has one reader or itself reads only one tensor."""
    if not is_element_wise(node) or (len(reads) > 1 and (len(node.operands) > 1 or _is_dear(node))):
        return False
    readers = [nodes[index] for index in reads if index < len(nodes)]
    return len(readers) == len(reads) and all(is_element_wise(reader) or _reduces(reader) for reader in readers)


def is_element_wise(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and (
        torch.Tag.pointwise in node.op.tags or node.op.overloadpacket in _FUSIBLE
    )


def fuses_with_others(node: Node) -> bool:
    """Whether Inductor writes a loop for it. Otherwise it calls a library, or Python."""
    return isinstance(node.op, OpOverload) and node.op.namespace == "aten" and not _is_library_call(node.op.name())


def _is_library_call(name: str) -> bool:
    return name.endswith("mm") or "attention" in name or "convolution" in name


def _is_dear(node: Node) -> bool:
    return node.op.overloadpacket in (aten.exp, aten.log, aten.sigmoid, aten.tanh, aten.silu)


def _reduces(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and node.op.overloadpacket in _REDUCTIONS

"""What every rank runs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwise.graph.ir import Graph, Node, Value
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Axes, Mesh


class Transfer(NamedTuple):
    """The operator of a collective's node, until scheduling turns it into a start and a wait."""

    kind: str
    axes: Axes
    op: str = "sum"

    def __str__(self) -> str:
        return f"{self.kind}{list(self.axes)}.{self.op}"


class Update(NamedTuple):
    """An element-wise kernel that changes state in place. Its shapes are placeholders: it takes any one size."""

    kernel: Graph
    operands: list[int]  # Places in the main graph's inputs followed by its outputs.


class Verdict(NamedTuple):
    """The meaning of the output in which every rank sees every rank's checksums, and then its fault counts."""

    output: int
    checksummed: list[str]
    checks: list[tuple[str, str, str]]  # The error's type, its message and the source line.


@dataclass
class Program:
    """`graph` changes nothing. Once all its transfers are done and the verdict is clean, `updates` write the state.

    The graph takes the task's inputs, then the rank as a 0-d tensor on each of `devices`. Its first outputs are the
    task's.
    """

    mesh: Mesh
    graph: Graph
    devices: list[torch.device]
    updates: list[Update]
    verdict: Verdict | None
    transfers: dict[Node, Transfer]  # By start node.
    in_flight: frozenset[int]  # The inputs that are passed as tickets, and waited for inside the graph.
    origins: dict[Value, list[tuple[Value, Layout]]]  # The task's values that a local one is a shard of.

    def __str__(self) -> str:
        kernels = {update.kernel.fingerprint: update.kernel for update in self.updates}
        return "\n\n".join(map(str, [self.graph, *kernels.values()]))

"""What every rank runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

import shardwise.comm.ops  # noqa: F401  Defines the two operators.
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.layout import Layout, Split
from shardwise.ir.layout.mesh import Axes, Mesh

START, WAIT = torch.ops.shardwise.start.default, torch.ops.shardwise.wait.default
START_ROWS, WAIT_ROWS = torch.ops.shardwise.start_rows.default, torch.ops.shardwise.wait_rows.default
STARTS, WAITS = (START, START_ROWS), (WAIT, WAIT_ROWS)
TICKET = TensorType((1,), torch.float32, torch.device("cpu"))


class Cause(NamedTuple):
    """Why a transfer is there, in terms of the task's graph."""

    value: Value
    before: Layout
    after: Layout
    reader: Node | None  # None for the step's own results.


class CollectiveOp(NamedTuple):
    """The operator of a collective's node, until scheduling turns it into a start and a wait.

    A permute pairs the first rank with the last, the second with the last but one, and so on.
    """

    kind: str
    axes: Axes
    op: str = "sum"
    cause: Cause | None = None
    is_repeat: bool = False  # Whether it is made again, so that its first result need not be kept.
    # Of an all-to-all whose second operand holds the rows for each rank, then from each; and if it goes the way back.
    counted: Literal["", "out", "back"] = ""
    is_piece: bool = False  # Of one that was cut so as to start early. It shares no bucket.

    def __str__(self) -> str:
        return f"{self.kind}{list(self.axes)}.{self.op}" + f".{self.counted}" * bool(self.counted)


@dataclass(frozen=True, eq=False)
class Loop:
    """The operator of a node that runs `body` in `count` passes, each on one piece of some dimension.

    The body takes the operands or their pieces, then the totals so far, then the pass's number on each of its devices.
    It gives a piece of each result that has a split. For each other it folds a term into the total, and gives nothing.
    """

    count: int
    body: "Program"
    takes: tuple[Split | None, ...]
    gives: tuple[Split | str, ...]  # "sum", "max" or "min" for a total, or "same" if all passes give that.
    subject: TensorType  # The largest tensor that is never whole.
    seconds: float = 0  # These are for all passes.
    flops: float = 0
    scratch: tuple[TensorType, ...] = ()  # What a pass holds at its peak.
    figures: Any = None  # The `Estimate` of one pass.

    def __str__(self) -> str:
        body = self.body.unscheduled or self.body.graph
        return f"loop{self.count}.{body.fingerprint[:8]}"


class Update(NamedTuple):
    """An element-wise kernel that changes state in place. It takes each tensor as a vector."""

    kernel: Graph
    operands: list[int]  # Places in the main graph's inputs followed by its outputs.

    @property
    def takes_any_length(self) -> bool:
        """Then its shapes are placeholders. A GPU's kernel is for a list of tensors, with their true sizes."""
        return self.kernel.device.type == "cpu"


class Undo(NamedTuple):
    """How to take back a patch of an input. The other fields are places in the main graph's outputs."""

    input: int
    places: list[int]
    old: int


class RuntimeChecks(NamedTuple):
    """The meaning of the output in which every rank sees every rank's checksums, and then its fault counts."""

    output: int
    checksummed: list[str]
    assertions: list[tuple[str, str, str]]  # The error's type, its message and the source line.
    remedy: str = (
        "Every rank must pass the same global batch. If each rank loads its own part, as with a DistributedSampler, "
        "pass sw.from_local({name})."
    )
    allows_rounding: bool = False  # Then each tensor has the two terms of a sketch, in place of a checksum.
    reads: Sequence[
        tuple[str, int]
    ] = ()  # Last come the numbers that Python reads: each vector's `struct` code and length.


@dataclass
class Program:
    """Once the graph's transfers are done and its checks have passed, `updates` write the state.

    The graph itself changes only the inputs at `patched`, and `undos` take that back if a check fails.

    The graph takes the task's inputs, then the rank as a 0-d tensor on each of `devices`. Its first outputs are the
    task's.
    """

    mesh: Mesh
    graph: Graph
    devices: list[torch.device]
    updates: list[Update]
    checks: RuntimeChecks | None
    transfers: dict[Node, CollectiveOp]  # By start node.
    in_flight: frozenset[int]  # The inputs that are passed as tickets, and waited for inside the graph.
    origins: dict[Value, list[tuple[Value, Layout]]]  # The task's values that a local one is a shard of.
    backward_checks: RuntimeChecks | None = None  # On the gradients that are brought to a module's outputs.
    unscheduled: Graph | None = None  # The same work, with one node for each transfer.
    reach: float = math.inf  # What it was scheduled with.
    conditions: Sequence[Condition] = ()  # What lowering assumed of the symbolic sizes.
    patched: Sequence[int] = ()
    undos: Sequence[Undo] = ()
    reserved: int = 0  # Bytes for the state of an optimizer outside.
    workspace: int = 0  # And for its temporaries, after the run.
    history: tuple[tuple[str, "Program"], ...] = ()  # Only for a dump: each pass so far, with its result.

    @property
    def result_count(self) -> int:
        """How many of the graph's outputs are the caller's. The checks' and the updates' follow them."""
        count = len(self.graph.inputs)
        others = [at - count for update in self.updates for at in update.operands if at >= count]
        others += [checks.output for checks in (self.checks, self.backward_checks) if checks]
        return min(others, default=len(self.graph.outputs))

    def bodies(self) -> list["Program"]:
        """Of its loops, at any depth."""
        own = [node.op.body for node in self.graph.nodes if isinstance(node.op, Loop)]
        return [body for outer in own for body in (outer, *outer.bodies())]

    def written_inputs(self) -> list[int]:
        return list(self.patched) + [
            place
            for kernel, operands in self.updates
            for value, place in zip(kernel.inputs, operands, strict=True)
            if value in kernel.writes
        ]

    def with_graph(self, graph: Graph, copied_from: dict[Value, Value], **changes: Any) -> "Program":
        origins = {value: self.origins[value] for value in [*graph.inputs, *graph.constants] if value in self.origins}
        origins |= {new: self.origins[old] for new, old in copied_from.items() if old in self.origins}
        return replace(self, graph=graph, origins=origins, **changes)

    def __str__(self) -> str:
        kernels = {update.kernel.fingerprint: update.kernel for update in self.updates}
        return "\n\n".join(map(str, [self.graph, *kernels.values()]))


def sent_by(node: Node) -> list[Value]:
    """The tensors that a transfer or a start gives to the collective."""
    return node.args[0] if node.op is START else node.operands[:1]

"""The program that every rank runs, and the operators and records that only a lowered graph has.

Lowering makes one node for each collective, with a `CollectiveOp` as its operator. Scheduling then replaces it with a
start and a wait. The start gives a ticket, a small tensor that the wait takes, and the wait gives the results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

import shardwise.comm.ops  # noqa: F401  Defines the operators below.
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.layout import Layout, Split
from shardwise.ir.layout.mesh import Axes, Mesh

START, WAIT = torch.ops.shardwise.start.default, torch.ops.shardwise.wait.default
# These are for an uneven all-to-all, which sends each rank its own number of rows.
START_ROWS, WAIT_ROWS = torch.ops.shardwise.start_rows.default, torch.ops.shardwise.wait_rows.default
STARTS, WAITS = (START, START_ROWS), (WAIT, WAIT_ROWS)
TICKET = TensorType((1,), torch.float32, torch.device("cpu"))


class Cause(NamedTuple):
    """Why a collective is there, in terms of the unsharded graph: `reader` needs `value` in another layout."""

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
    op: str = "sum"  # The reduction, for the kinds that reduce.
    cause: Cause | None = None
    is_repeat: bool = False  # Whether it repeats an earlier one, so that the earlier result need not be kept.
    # Set for an uneven all-to-all, whose second operand holds the number of rows to each rank, and then from each.
    # It says whether the rows go out to their experts or come back.
    counted: Literal["", "out", "back"] = ""
    is_piece: bool = False  # Whether it is one piece of a collective that was cut to start early. It shares no bucket.

    def __str__(self) -> str:
        text = f"{self.kind}{list(self.axes)}.{self.op}"
        return f"{text}.{self.counted}" if self.counted else text


@dataclass(frozen=True, eq=False)
class Loop:
    """The operator of a node that runs `body` `count` times, each time on one piece of some dimension, to save memory.

    The body takes the operands or their pieces, then the running totals, then the iteration's index on each of its
    devices. For each result that has a split, it returns a piece. For each other result it folds a term into the total
    in place, and returns an empty tensor.
    """

    count: int
    body: "Program"
    takes: tuple[Split | None, ...]  # How each operand is cut, or None if every iteration takes it whole.
    # How each result is put together: from pieces, by "sum", "max" or "min", or "same" if all iterations give it alike.
    gives: tuple[Split | str, ...]
    subject: TensorType  # The largest tensor that the loop never holds whole.
    seconds: float = 0  # The predicted time of all iterations.
    flops: float = 0  # Of all iterations too.
    scratch: tuple[TensorType, ...] = ()  # What an iteration holds at its peak.
    figures: Any = None  # The `Estimate` of one iteration.

    def __str__(self) -> str:
        body = self.body.unscheduled or self.body.graph
        return f"loop{self.count}.{body.fingerprint[:8]}"


class Update(NamedTuple):
    """An element-wise kernel that changes state in place, such as one parameter's optimizer step.

    It takes each tensor flattened to a vector.
    """

    kernel: Graph
    operands: list[int]  # Indices into the main graph's inputs followed by its outputs.

    @property
    def takes_any_length(self) -> bool:
        """Whether the kernel's shapes are placeholders. A GPU's kernel has the true sizes of a list of tensors."""
        return self.kernel.device.type == "cpu"


class Undo(NamedTuple):
    """How to take back a patch, a write in place to part of an input, if the step's checks fail."""

    input: int  # The index of that input.
    places: list[int]  # The indices of the graph's outputs that hold the patch's index tensors.
    old: int  # The index of the output that holds what was overwritten.


class RuntimeChecks(NamedTuple):
    """Describes the graph's output that decides whether a run may change the state. Packages store this as a list.

    That output has an int64 vector from each rank, so all ranks decide alike. A vector has the checksums of the tensors
    that must be equal on all ranks, then a count of failures for each assertion, then the scalars that Python reads.
    """

    output: int  # That output's index.
    checksummed: list[str]  # The names of the tensors.
    assertions: list[tuple[str, str, str]]  # The error's type, its message and the source line.
    remedy: str = (  # What to tell the user if a checksum differs.
        "Every rank must pass the same global batch. If each rank loads its own part, as with a DistributedSampler, "
        "pass sw.from_local({name})."
    )
    allows_rounding: bool = False  # If so, each tensor has the two terms of a `sketch` in place of a checksum.
    reads: Sequence[tuple[str, int]] = ()  # For each vector of scalars, its `struct` code and its length.


@dataclass
class Program:
    """What every rank runs: a main graph, its run-time checks, and then the kernels that update the state.

    The updates run only once the graph's collectives are done and its checks have passed. The graph itself changes only
    the inputs at `patched`, and `undos` take that back if a check fails.

    The graph takes the task's inputs, then the rank as a 0-d tensor on each of `devices`. Its first outputs are the
    task's.
    """

    mesh: Mesh
    graph: Graph
    devices: list[torch.device]
    updates: list[Update]
    checks: RuntimeChecks | None
    transfers: dict[Node, CollectiveOp]  # Once it is scheduled: the collective that each start node begins.
    in_flight: frozenset[int]  # The inputs that are passed as tickets, and waited for inside the graph.
    origins: dict[Value, list[tuple[Value, Layout]]]  # For a local value: the task's values that it is a shard of.
    backward_checks: RuntimeChecks | None = None  # For a module: the checks on the gradients of its outputs.
    unscheduled: Graph | None = None  # The same work, with one node for each collective.
    reach: float = math.inf  # Across how many heavy operators the schedule lets a collective be in flight.
    conditions: Sequence[Condition] = ()  # What lowering assumed of the symbolic sizes.
    patched: Sequence[int] = ()
    undos: Sequence[Undo] = ()
    reserved: int = 0  # Bytes for the state of an optimizer that runs outside the program.
    workspace: int = 0  # Bytes for that optimizer's temporaries, which it needs after the run.
    history: tuple[tuple[str, "Program"], ...] = ()  # Only for a dump: each pass so far, with its result.

    @property
    def result_count(self) -> int:
        """How many of the graph's outputs are the caller's. Those for the checks and the updates follow them."""
        count = len(self.graph.inputs)
        others = [at - count for update in self.updates for at in update.operands if at >= count]
        others += [checks.output for checks in (self.checks, self.backward_checks) if checks]
        return min(others, default=len(self.graph.outputs))

    def bodies(self) -> list["Program"]:
        """The bodies of the program's loops, at any depth."""
        own = [node.op.body for node in self.graph.nodes if isinstance(node.op, Loop)]
        return [body for outer in own for body in (outer, *outer.bodies())]

    def written_inputs(self) -> list[int]:
        """The indices of the inputs that a patch or an update changes."""
        return list(self.patched) + [
            place
            for kernel, operands in self.updates
            for value, place in zip(kernel.inputs, operands, strict=True)
            if value in kernel.writes
        ]

    def with_graph(self, graph: Graph, copied_from: dict[Value, Value], **changes: Any) -> "Program":
        """Return this program with a rewritten graph. `copied_from` gives the old value for each new one."""
        origins = {value: self.origins[value] for value in [*graph.inputs, *graph.constants] if value in self.origins}
        origins |= {new: self.origins[old] for new, old in copied_from.items() if old in self.origins}
        return replace(self, graph=graph, origins=origins, **changes)

    def __str__(self) -> str:
        kernels = {update.kernel.fingerprint: update.kernel for update in self.updates}
        return "\n\n".join(map(str, [self.graph, *kernels.values()]))


def sent_by(node: Node) -> list[Value]:
    """The tensors that a collective's node, or its start, sends."""
    return node.args[0] if node.op is START else node.operands[:1]

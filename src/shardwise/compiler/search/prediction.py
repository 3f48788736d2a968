"""The figures that a `Plan` gives about a step, apart from the sharding itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardwise.compiler.search.hardware import Hardware
from shardwise.ir.layout.mesh import Axes, Mesh


@dataclass(frozen=True)
class Collective:
    """One collective of the step, from its start to its wait. It may carry a bucket of several tensors."""

    kind: str
    """One of all_reduce, all_gather, reduce_scatter, all_to_all and permute; on GPUs also broadcast."""
    axes: Axes
    """The mesh axes along which ranks exchange data."""
    bytes: int
    """The size of what each rank gives or gets, whichever is larger."""
    source: str
    """`file:line` of the user's code that needs it. For a bucket, that of the largest tensor."""
    seconds: float
    """Its predicted time on the link."""
    tensors: int
    """How many tensors its bucket carries."""
    reason: str
    """Why it is there, in a sentence. For a bucket, that of the largest tensor."""
    ends_at: float
    """When it ends, in seconds into the step."""
    stall: tuple[float, float]
    """When the rank stops to wait for it, and for how long."""


@dataclass(frozen=True)
class Pieces:
    """A loop, which does some of a rank's work a piece at a time."""

    passes: int
    tensor: str
    """The type of the largest tensor that is never whole because of it."""
    source: str
    """`file:line` of the user's code that makes that tensor."""
    flops: float
    begins_at: float
    """When it begins, in seconds into the step. For a loop inside another, that is in the outer one's first pass."""
    seconds: float
    depth: int
    """How many loops are around it."""


@dataclass(frozen=True)
class Repetition:
    """Heavy work from one source line that several ranks all do, instead of dividing it."""

    operator: str
    source: str
    ranks: int
    flops: float
    """The arithmetic that each rank would be spared if they divided it."""


@dataclass(frozen=True, repr=False)
class Prediction:
    """The fields of a `Plan` that people read."""

    mesh: Mesh
    layouts: dict[str, str]
    """The layout of each parameter, buffer and argument, by name. Each is a valid pin."""
    collectives: list[Collective]
    seconds: float
    waiting_seconds: float
    """The part of `seconds` that goes on collectives which no compute hides."""
    peak_bytes: int
    flops: float
    """The arithmetic of matrix products, convolutions and attention. A multiply-add is 2."""
    fallbacks: list[str]
    """Operators that run whole on every rank, for lack of a rule."""
    hardware: Hardware = field(compare=False)
    gap: float
    """How much cheaper the best plan may be, as a share of this one's cost."""
    timed_out: bool
    fingerprint: str
    """A hash of the graph that the plan is for."""
    memory: int | None
    """The memory budget that the plan keeps to, in bytes for each rank."""
    recomputed_flops: float
    """The part of `flops` that is done a second time, to save memory."""
    peak_parts: dict[str, int]
    """What holds the bytes at the peak, largest first."""
    _memory_curve: list[tuple[float, int]]  # Seconds into the step, and the most bytes held until the next entry.
    _types: dict[str, str]  # The dtype and shape of each tensor in `layouts`, as text.
    assumed: Sequence[str] = field(default=(), compare=False, kw_only=True)
    """The branches on tensors whose values were not known, each with the way that default values would go."""
    loops: Sequence[Pieces] = field(default=(), kw_only=True)
    repeated: Sequence[Repetition] = field(default=(), kw_only=True)
    """The work that several ranks repeat, where it is over 1% of `flops`, largest first."""

    @property
    def sizes(self) -> dict[str, int]:
        """For each variable size, by its name in the printed plan, the value that the figures are for."""
        return {}

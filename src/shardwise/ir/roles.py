"""What the inputs and outputs of a graph are to the step that it was traced from."""

import enum
from typing import NamedTuple


class Role(enum.Enum):
    """The kind of tensor that a graph input stands for."""

    PARAMETER = enum.auto()
    BUFFER = enum.auto()  # Any other tensor that a module or optimizer holds.
    COMPANION = enum.auto()  # A parameter's gradient or optimizer state.
    DATA = enum.auto()  # A tensor among the arguments.
    NUMBER = enum.auto()  # A Python number that changes from call to call.
    RANDOM_KEY = enum.auto()  # The seed of the call's random numbers.


# The roles of tensors that outlive a call, and are therefore stored sharded.
STATE = (Role.PARAMETER, Role.BUFFER, Role.COMPANION)


class Input(NamedTuple):
    """Describes one input of a graph."""

    name: str
    role: Role
    owner: str | None = None  # For a companion with its parameter's shape: that parameter, whose layout it shares.
    aliases: tuple[str, ...] = ()  # Other names of a tied tensor.
    gradient_of: int | None = None  # For the gradient that backward brings to an output: that output's index.

    @property
    def is_named(self) -> bool:
        """Whether a plan lists this input with its layout."""
        return self.role in (Role.PARAMETER, Role.BUFFER, Role.DATA) and self.gradient_of is None


class Output(NamedTuple):
    """Describes one output of a graph."""

    owner: str | None = None  # The input whose layout it takes. An output with no owner is whole on every rank.
    is_returned: bool = False  # Whether the function returns it, so that the `outputs` option applies to it.


class Rows(NamedTuple):
    """Says where the batch is in an output of which each rank gets only its own rows.

    Along `dim`, the output consists of `outer` blocks. Each block has `unit` elements for each row of the input `part`.
    """

    dim: int
    unit: int
    part: int | None  # An input's index. With None, the dimension is split evenly.
    outer: int = 1

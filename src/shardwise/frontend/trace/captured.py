"""A traced step: its graph, where the inputs come from, and where the outputs go.

A *register* is an index among the results of the step's scalar program, which redoes its arithmetic on Python numbers.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.types import Number

from shardwise.frontend.guards.observed import ObservedGuards
from shardwise.frontend.guards.unread import SignatureOutline
from shardwise.frontend.scalars.program import ScalarProgram
from shardwise.frontend.trace.results import Build
from shardwise.ir.graph import Graph
from shardwise.ir.recorder import Draws
from shardwise.ir.roles import Input, Output


class Target(enum.Enum):
    """What an `Effect` assigns to. That decides what its `place` means. Packages store the members' names."""

    HOLDER = enum.auto()  # An attribute or an item. `place` is an index into the signature's namespaces.
    GRAD = enum.auto()  # A tensor's `.grad`. `place` is the tensor's name.
    ADDED_TO_GRAD = enum.auto()  # Likewise, but the value is added to the gradient that is there.
    HISTORY = enum.auto()  # The value is a gradient, which flows on into the autograd history of the argument `place`.
    OPTIMIZER_STATE = enum.auto()  # `place` is an optimizer's name and a parameter's.
    OPTIMIZER_SETTING = enum.auto()  # `place` is an optimizer's name and the index of a group.
    CALL = enum.auto()  # The value is a function with its arguments. `place` is the line, and `key` the kind of call.


class Effect(NamedTuple):
    """An assignment or a call that the step makes in Python, and that is made again after every run."""

    target: Target
    place: Any
    key: Any  # The attribute's name, or the item's key.
    build: Build | None  # Makes the value. With None, the entry is deleted.


class Setting(NamedTuple):
    """An attribute that the step gives a tensor, such as `requires_grad`. It is set again after every run."""

    tensor: str | int  # An input's name, or an output's index.
    attribute: str
    build: Build


class LazyOutput(NamedTuple):
    """An output that is computed only if it is read. In its place, the graph gives the recipe's first input."""

    recipe: Graph  # Computes the output from a smaller tensor and from state.
    state: list[str]  # The names of the recipe's other inputs.
    requires_grad: bool = False
    feeds: Sequence[int] = ()  # The outputs that the step has computed from it.


@dataclass
class Captured:
    """All that a trace has found: the graph, and what Python must do before and after each run of it."""

    graph: Graph
    inputs: list[Input]
    outputs: list[Output]
    result: Build  # Makes what the step returns.
    scalar_program: ScalarProgram
    effects: list[Effect] = field(default_factory=list)
    registers: dict[str, int] = field(default_factory=dict)  # For each NUMBER input, the register of its value.
    counters: dict[str, int] = field(default_factory=dict)  # For an optimizer's step tensor, its new value's register.
    fills: dict[str, Number] = field(default_factory=dict)  # For optimizer state yet to be made, its first value.
    adopted: dict[str, torch.Tensor] = field(default_factory=dict)  # The inputs' tensors that the signature lacks.
    differentiable: list[int] = field(default_factory=list)  # Outputs that the caller might call backward on.
    first_gradient: int | None = None  # If backward was traced too, the outputs from here on are inputs' gradients.
    # For an output that eager would not make contiguous, the order of its dimensions in memory.
    orders: dict[int, list[int]] = field(default_factory=dict)
    settings: list[Setting] = field(default_factory=list)
    dropped: frozenset[str] = frozenset()  # Inputs that the step replaces without looking at them.
    # The branches, by position in the path, for which the trace took the default path without knowing the values.
    default_guesses: frozenset[int] = frozenset()
    outline: SignatureOutline | None = (
        None  # With one, the trace also serves signatures that differ in what it did not read.
    )
    guards: ObservedGuards | None = field(
        default_factory=ObservedGuards
    )  # None if the trace holds only for the call that made it.
    # Inputs whose `.data` the step replaces. True if it also writes to the old memory, or gives that to another input.
    replaced_data: dict[str, bool] = field(default_factory=dict)
    # For the line of an operator that may raise, the user's line that runs it inside a `try` block.
    handlers: dict[str, str] = field(default_factory=dict)
    draws: Draws = field(default_factory=dict)  # The random operators, by their seeds.
    lazy: dict[int, LazyOutput] = field(default_factory=dict)  # By the index of the output.

    def receivers(self) -> list[tuple[str, str]]:
        """Return the names of the inputs that get a gradient or optimizer state, each with a text for what it gets.

        The graph does not show that: two layers' gradients may be computed alike, from the same batch.
        """
        found = [(output.owner, "a gradient or state") for output in self.outputs if output.owner]
        for target, place, key, _ in self.effects:
            if target in (Target.GRAD, Target.ADDED_TO_GRAD, Target.HISTORY):
                found.append((place, "a further gradient" if target is Target.ADDED_TO_GRAD else "a new .grad"))
            elif target is Target.OPTIMIZER_STATE:
                found.append((place[1], f"the optimizer's {key}"))
        return found

    def without_unread_inputs(self) -> "Captured":
        """Drop the inputs for tensors in attributes that the step never read. Later signatures may lack them."""
        unread = self.outline.unread_tensors if self.outline else set()
        kept = [index for index, input in enumerate(self.inputs) if input.name not in unread]
        graph = replace(self.graph, inputs=[self.graph.inputs[index] for index in kept])
        return replace(self, graph=graph, inputs=[self.inputs[index] for index in kept])

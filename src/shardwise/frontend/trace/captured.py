"""A traced step: its graph, where the inputs come from, and where the outputs go."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.types import Number

from shardwise.frontend.guards.observed import Guards
from shardwise.frontend.guards.unread import Outline
from shardwise.frontend.scalars.program import ScalarProgram
from shardwise.frontend.trace.results import Build
from shardwise.ir.graph import Graph
from shardwise.ir.recorder import Draws
from shardwise.ir.roles import Input, Output


class Target(enum.Enum):
    HOLDER = enum.auto()  # `place` is an index into the signature's namespaces.
    GRAD = enum.auto()  # `place` is a tensor's name.
    ADDED_TO_GRAD = enum.auto()  # Likewise. The value is added to the gradient that is there.
    HISTORY = enum.auto()  # `place` names an argument, into whose eager history a gradient flows.
    OPTIMIZER_STATE = enum.auto()  # `place` is an optimizer's name and a parameter's.
    OPTIMIZER_SETTING = enum.auto()  # `place` is an optimizer's name and the index of a group.
    CALL = enum.auto()  # The value is a function with its arguments. `place` is the line, and `key` the kind of call.


class Effect(NamedTuple):
    """An assignment that the step makes in Python, made again after every run. No `build` means a deletion."""

    target: Target
    place: Any
    key: Any
    build: Build | None


class Setting(NamedTuple):
    """An attribute that the step gives a tensor, such as `requires_grad`. It is set again after every run."""

    tensor: str | int  # An input's name, or an output's index.
    attribute: str
    build: Build


class LazyOutput(NamedTuple):
    """An output that is computed only if it is read. In its place, the graph gives the recipe's first input."""

    recipe: Graph
    state: list[str]  # The names of the recipe's other inputs.
    requires_grad: bool = False
    feeds: Sequence[int] = ()  # The outputs that the step has computed from it.


@dataclass
class Captured:
    graph: Graph
    inputs: list[Input]
    outputs: list[Output]
    result: Build
    arithmetic: ScalarProgram
    effects: list[Effect] = field(default_factory=list)
    registers: dict[str, int] = field(default_factory=dict)  # For a NUMBER input, its step in `arithmetic`.
    counters: dict[str, int] = field(default_factory=dict)  # For an optimizer's step tensor, its new value's step.
    fills: dict[str, Number] = field(default_factory=dict)  # For optimizer state yet to be made, its first value.
    adopted: dict[str, torch.Tensor] = field(default_factory=dict)  # Tensors that the signature lacks.
    differentiable: list[int] = field(default_factory=list)  # Outputs that the caller might call backward on.
    first_gradient: int | None = None  # If backward was traced too, the outputs from here on are inputs' gradients.
    orders: dict[int, list[int]] = field(default_factory=dict)  # For an output that eager lays out in another order.
    settings: list[Setting] = field(default_factory=list)
    dropped: frozenset[str] = frozenset()  # Inputs that the step replaces without looking at them.
    ordinary: frozenset[int] = frozenset()  # The places of the decisions that were guessed for ordinary values.
    outline: Outline | None = None  # With one, the trace also serves signatures that differ in what it did not read.
    guards: Guards | None = field(default_factory=Guards)  # None if the trace holds only for the call that made it.
    # Inputs whose `.data` the step replaces. True if it also writes to the old memory, or gives that to another input.
    replaced_data: dict[str, bool] = field(default_factory=dict)
    handlers: dict[str, str] = field(default_factory=dict)  # For an operator's line, that of a `try` block around it.
    draws: Draws = field(default_factory=dict)
    lazy: dict[int, LazyOutput] = field(default_factory=dict)

    def receivers(self) -> list[tuple[str, str]]:
        """The inputs that get a gradient or optimizer state, each with what it gets.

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
        """Later signatures may lack the tensors in attributes that the step never read."""
        unread = self.outline.unread_tensors if self.outline else set()
        kept = [index for index, input in enumerate(self.inputs) if input.name not in unread]
        graph = replace(self.graph, inputs=[self.graph.inputs[index] for index in kept])
        return replace(self, graph=graph, inputs=[self.inputs[index] for index in kept])

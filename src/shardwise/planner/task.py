"""What the search is asked, and what it answers."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardwise.capture.captured import Input, Output
from shardwise.capture.walk import STATE
from shardwise.graph.ir import Graph
from shardwise.layout.layout import Layout, Shape
from shardwise.layout.mesh import Mesh
from shardwise.layout.text import parse_layout


@dataclass(frozen=True)
class Task:
    """A normalised graph and its border."""

    graph: Graph
    inputs: list[Input]
    outputs: list[Output]
    pins: dict[str, str] = field(default_factory=dict)
    # Inputs that are already laid out, as layout text: state sharded by an earlier program, and parts of a batch.
    given: dict[str, str] = field(default_factory=dict)
    # For each output that is not simply whole, the layouts that it may have, as text. None is any plain split.
    wanted: dict[int, str | None] = field(default_factory=dict)

    def with_state_unbound(self) -> "Task":
        data = {input.name for input in self.inputs if input.role not in STATE}
        return replace(self, given={name: text for name, text in self.given.items() if name in data})

    def given_layouts(self, mesh: Mesh) -> dict[int, Layout]:
        named = zip(self.inputs, self.graph.inputs, strict=True)
        return {
            index: _parse(self.given[input.name], value.shape, mesh)
            for index, (input, value) in enumerate(named)
            if input.name in self.given
        }

    def wanted_layout(self, output: int, mesh: Mesh) -> Layout | None:
        text = self.wanted.get(output, "R")
        return None if text is None else _parse(text, self.graph.outputs[output].shape, mesh)


def _parse(text: str, shape: Shape, mesh: Mesh) -> Layout:
    """A single entry stands for every axis, since the mesh may be still to choose."""
    return parse_layout(text if "," in text else ",".join([text] * mesh.ndim), shape, mesh)


class Sharding(NamedTuple):
    mesh: Mesh
    arriving: list[Layout]  # How each input is passed to the program, and how a write to it leaves.
    held: list[Layout]  # How the graph first holds each input. Data may arrive whole and be cut at once.
    strategies: list[Layout]  # For each node, a layout of its rule's factors.
    outputs: list[Layout]
    shown: dict[str, str] | None = None  # The `layouts` of the Plan that holds it, which people may have edited.

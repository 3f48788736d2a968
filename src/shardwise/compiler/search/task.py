"""What the search is asked, and what it answers."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from shardwise._torch.tracing import schema_of
from shardwise.ir.graph import Graph, Node, Value
from shardwise.ir.layout.layout import REPLICATED, Layout, Shape, even_split
from shardwise.ir.layout.mesh import Mesh, wide_axes
from shardwise.ir.layout.sizes import Symbol
from shardwise.ir.layout.text import parse_layout
from shardwise.ir.patches import Patch, patches_of
from shardwise.ir.roles import STATE, Input, Output, Role

_TRAINED = (Role.PARAMETER, Role.COMPANION)


@dataclass(frozen=True)
class Task:
    """A normalised graph and its border."""

    graph: Graph
    inputs: list[Input]
    outputs: list[Output]
    pins: dict[str, str] = field(default_factory=dict)
    # Inputs that are already laid out, as layout text: state sharded by an earlier program, and parts of a batch.
    given: dict[str, str] = field(default_factory=dict)
    # For each output that is not simply whole: its split's dimension, blocks and unit, or None for any plain split.
    wanted: dict[int, tuple[int, int, int] | None] = field(default_factory=dict)
    reduce_dtype: torch.dtype | None = None
    zero_padded: frozenset[str] = frozenset()  # The inputs whose padding the caller keeps at zero.
    # The inputs, besides parameters, whose lasting layout the plan chooses; each with dimensions that stay whole.
    caches: dict[str, tuple[int, ...]] = field(default_factory=dict)
    optimizer_copies: float = 0  # Of each parameter that gets a gradient, which an optimizer outside the step holds.
    # Whether ranks compare only samples of large activations, since the batch that those come from was compared whole.
    compares_samples: bool = False

    @cached_property
    def trained_outside(self) -> list[int]:
        """The places of the parameters that such an optimizer has state for."""
        owners = {output.owner for output in self.outputs} if self.optimizer_copies else ()
        return [at for at, input in enumerate(self.inputs) if input.role is Role.PARAMETER and input.name in owners]

    @cached_property
    def patches(self) -> dict[Value, list[Patch]]:
        return patches_of(self.graph)

    @cached_property
    def patching(self) -> set[Node]:
        """The nodes that only pass a patched input on."""
        return {node for patches in self.patches.values() for patch in patches for node in patch.nodes}

    @cached_property
    def sum_dtypes(self) -> dict[Value, torch.dtype]:
        """For each value on a gradient's way to its parameter, the type in which a sum of it travels, if another.

        Under autocast a weight's gradient is made narrow, and widened after. Summing it narrow would lose more.
        """
        graph, roles = self.graph, {input.name: input.role for input in self.inputs}
        trained = {v for v, input in zip(graph.inputs, self.inputs, strict=True) if input.role in _TRAINED}
        ends = {value: value.dtype for target, value in graph.writes.items() if target in trained}
        owned = zip(graph.outputs, self.outputs, strict=True)
        ends |= {value: value.dtype for value, output in owned if roles.get(output.owner or "") in _TRAINED}
        for node in reversed(graph.nodes):
            if node.values and (dtype := ends.get(node.values[0])) is not None:
                ends |= {value: torch.promote_types(dtype, ends.get(value, dtype)) for value in _same_elements(node)}
        found = {}
        for value, dtype in ends.items():
            asked = self.reduce_dtype if value.numel() > 1 else None  # A lone number may be a norm, for clipping.
            found[value] = asked or torch.promote_types(dtype, value.dtype)
        return {
            v: dtype
            for v, dtype in found.items()
            if dtype != v.dtype and v.dtype.is_floating_point and dtype.is_floating_point
        }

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
        if (wanted := self.wanted.get(output, ())) is None:
            return None
        if not wanted or mesh.size == 1:
            return REPLICATED
        dim, outer, unit = wanted
        return Layout.of([even_split(dim, self.graph.outputs[output].shape[dim], wide_axes(mesh), mesh, outer, unit)])


def _same_elements(node: Node) -> list[Value]:
    """The operands whose elements are those of the result, moved, scaled or added up one for one."""
    schema = schema_of(node.op)
    if schema.is_view or schema.name in ("cat", "stack", "slice_scatter", "select_scatter", "constant_pad_nd"):
        return node.operands
    is_element_wise = torch.Tag.pointwise in node.op.tags or schema.name == "_to_copy"
    return [operand for operand in node.operands if is_element_wise and operand.shape == node.values[0].shape]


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
    symbols: tuple[Symbol, ...] = ()  # Of the graph, if a Plan holds it.

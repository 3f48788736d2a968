"""What the search is asked, a `Task`, and what it answers, a `Sharding`."""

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
    """A normalised graph, with all that constrains the layouts of its inputs and outputs."""

    graph: Graph
    inputs: list[Input]
    outputs: list[Output]
    pins: dict[str, str] = field(default_factory=dict)
    # Inputs that are already laid out, as layout text: state sharded by an earlier program, and parts of a batch.
    given: dict[str, str] = field(default_factory=dict)
    # For each output that is not simply whole: the fields of its `DimCut`, or None if any plain layout will do.
    wanted: dict[int, tuple[int, int, int] | None] = field(default_factory=dict)
    reduce_dtype: torch.dtype | None = None
    zero_padded: frozenset[str] = frozenset()  # The inputs whose padding the caller keeps at zero.
    # The inputs, besides parameters, whose lasting layout the plan chooses; each with dimensions that stay whole.
    caches: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # How many copies of each parameter that gets a gradient are held by an optimizer that runs outside the step.
    optimizer_copies: float = 0
    # Whether ranks compare only samples of large activations, since the batch that those come from was compared whole.
    compares_samples: bool = False

    @cached_property
    def trained_outside(self) -> list[int]:
        """The indices of the parameters for which an optimizer outside the step holds state."""
        if not self.optimizer_copies:
            return []
        owners = {output.owner for output in self.outputs}
        return [at for at, input in enumerate(self.inputs) if input.role is Role.PARAMETER and input.name in owners]

    @cached_property
    def patches(self) -> dict[Value, list[Patch]]:
        """For each input that is written only in part, such as one position of a cache, those writes."""
        return patches_of(self.graph)

    @cached_property
    def patching(self) -> set[Node]:
        """The nodes that only pass a patched input on."""
        return {node for patches in self.patches.values() for patch in patches for node in patch.nodes}

    @cached_property
    def sum_dtypes(self) -> dict[Value, torch.dtype]:
        """For values on a gradient's way to its parameter, the dtype in which ranks sum them, if it is not their own.

        That is `reduce_dtype` if it is given, and otherwise the widest dtype that the value reaches. Under autocast a
        weight's gradient is computed in 16 bits and widened afterwards, and summing it in 16 bits would lose more.
        """
        graph = self.graph
        roles = {input.name: input.role for input in self.inputs}
        trained = {value for value, input in zip(graph.inputs, self.inputs, strict=True) if input.role in _TRAINED}
        final_dtypes = {value: value.dtype for target, value in graph.writes.items() if target in trained}
        for value, output in zip(graph.outputs, self.outputs, strict=True):
            if roles.get(output.owner or "") in _TRAINED:
                final_dtypes[value] = value.dtype
        for node in reversed(graph.nodes):
            if node.values and (dtype := final_dtypes.get(node.values[0])) is not None:
                for operand in _same_elements(node):
                    final_dtypes[operand] = torch.promote_types(dtype, final_dtypes.get(operand, dtype))
        found = {}
        for value, final in final_dtypes.items():
            asked = self.reduce_dtype if value.numel() > 1 else None  # A lone number may be a norm, for clipping.
            dtype = asked or torch.promote_types(final, value.dtype)
            if dtype != value.dtype and value.dtype.is_floating_point and dtype.is_floating_point:
                found[value] = dtype
        return found

    def without_state_layouts(self) -> "Task":
        """Return the task in which the search may choose the state's layouts afresh, however it is laid out now."""
        data = {input.name for input in self.inputs if input.role not in STATE}
        return replace(self, given={name: text for name, text in self.given.items() if name in data})

    def given_layouts(self, mesh: Mesh) -> dict[int, Layout]:
        """Return the layouts of `given` on this mesh, by input index."""
        named = zip(self.inputs, self.graph.inputs, strict=True)
        return {
            index: _parse(self.given[input.name], value.shape, mesh)
            for index, (input, value) in enumerate(named)
            if input.name in self.given
        }

    def wanted_layout(self, output: int, mesh: Mesh) -> Layout | None:
        """Return the layout in which an output must leave the program, or None if the search may choose."""
        if output not in self.wanted:
            return REPLICATED
        wanted = self.wanted[output]
        if wanted is None:
            return None
        if mesh.size == 1:
            return REPLICATED
        dim, outer, unit = wanted
        return Layout.of([even_split(dim, self.graph.outputs[output].shape[dim], wide_axes(mesh), mesh, outer, unit)])


def _same_elements(node: Node) -> list[Value]:
    """Return the operands whose elements become those of the result: moved, scaled or added up one for one."""
    schema = schema_of(node.op)
    if schema.is_view or schema.name in ("cat", "stack", "slice_scatter", "select_scatter", "constant_pad_nd"):
        return node.operands
    is_element_wise = torch.Tag.pointwise in node.op.tags or schema.name == "_to_copy"
    return [operand for operand in node.operands if is_element_wise and operand.shape == node.values[0].shape]


def _parse(text: str, shape: Shape, mesh: Mesh) -> Layout:
    """Parse a layout's text. A single entry stands for every axis, since the mesh may not have been chosen yet."""
    return parse_layout(text if "," in text else ",".join([text] * mesh.ndim), shape, mesh)


class Sharding(NamedTuple):
    """The search's answer: a mesh, and a layout for every input, node and output of a task."""

    mesh: Mesh
    arriving: list[Layout]  # How each input is passed to the program, and how a write to it leaves.
    held: list[Layout]  # How the graph first holds each input. Data may arrive whole and be cut at once.
    strategies: list[Layout]  # For each node, a layout of its rule's factors.
    outputs: list[Layout]
    shown: dict[str, str] | None = None  # The `layouts` of the Plan that holds it, which people may have edited.
    symbols: tuple[Symbol, ...] = ()  # The graph's variable sizes. Set only if a Plan holds the sharding.

"""Checking a sharding from a saved plan before it runs, since the file may have been edited or damaged."""

from collections.abc import Callable

import torch

from shardwise.compiler.moe.rules import expert_parallel_split, expert_parallel_strategies
from shardwise.compiler.rules.factors import Factors
from shardwise.compiler.search.choices import through_permute
from shardwise.compiler.search.cuts import cut_of
from shardwise.compiler.search.task import Sharding, Task
from shardwise.errors import PlanError
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.layout import Layout, Shape, Split, even_split
from shardwise.ir.layout.mesh import Mesh, ranks_along, wide_axes
from shardwise.ir.layout.text import format_layout
from shardwise.ir.roles import Role

EDIT_REMEDY = "To change a plan, pass mesh=, pins= or hardware= to sw.compile in place of plan=, and save the new one."


def verify_sharding(task: Task, sharding: Sharding, factors_of: Callable[[Node], Factors]) -> None:
    """Raise a `PlanError` unless the sharding is a valid one for this task."""
    graph, mesh = task.graph, sharding.mesh
    expected = [len(graph.inputs), len(graph.inputs), len(graph.nodes), len(graph.outputs)]
    found = [len(sharding.arriving), len(sharding.held), len(sharding.strategies), len(sharding.outputs)]
    _require(found == expected, "its number of layouts")
    for input, value, arriving, held in zip(task.inputs, graph.inputs, sharding.arriving, sharding.held, strict=True):
        partial_axes = wide_axes(mesh) if input.role is Role.RANDOM_KEY else ()
        _require(all(_fits(x, value.shape, mesh) and x.pending == partial_axes for x in (arriving, held)), input.name)
    _verify_strategies(task, sharding, factors_of)
    for index, (value, layout) in enumerate(zip(graph.outputs, sharding.outputs, strict=True)):
        _require(_fits(layout, value.shape, mesh) and not layout.pending, "an output")
        if task.outputs[index].owner is None and task.wanted_layout(index, mesh) not in (None, layout):
            raise PlanError("the saved plan was made with another value of outputs=. Pass that one, or plan again.")
    given = task.given_layouts(mesh)
    for index, input in enumerate(task.inputs):
        if input.gradient_of is not None:
            _require(sharding.arriving[index] == sharding.outputs[input.gradient_of], input.name)
        elif input.role is Role.DATA and given.get(index, Layout()) != sharding.arriving[index]:
            raise PlanError(
                f"the saved plan takes {input.name} split in another way. Pass it as it was passed when the plan was "
                "made, or plan again."
            )
    if sharding.shown is not None:
        _verify_shown(task, sharding, sharding.shown, factors_of)


def _verify_strategies(task: Task, sharding: Sharding, factors_of: Callable[[Node], Factors]) -> None:
    """Check that each node's rule allows its strategy, and that one on partial sums is really given partial sums."""
    made: dict[Value, Layout] = dict(zip(task.graph.inputs, sharding.held, strict=True))
    for node, strategy in zip(task.graph.nodes, sharding.strategies, strict=True):
        if node.op is torch.ops.aten.permute.default:
            continue
        factors = factors_of(node)
        _require(_is_allowed(strategy, factors, sharding.mesh), str(node.op))
        if strategy.pending:
            sources = [made.get(through_permute(operand)[0], Layout()) for operand in node.operands]
            are_partial = all(set(strategy.pending) <= set(source.pending) for source in sources)
            _require(factors.rule.linear and bool(sources) and are_partial, str(node.op))
        made.update(zip(node.values, factors.result_layouts(strategy), strict=True))


def _is_allowed(strategy: Layout, factors: Factors, mesh: Mesh) -> bool:
    """Whether the rule allows a strategy. Only one that sends rows to experts may use a mesh axis twice."""
    if any(split.dim not in factors.splittable for split in strategy.splits):
        return False
    experts = expert_parallel_split(factors, strategy)
    plain = strategy if experts is None else strategy.without(experts)
    if not (_fits(plain, factors.sizes, mesh) and factors.is_valid(plain)):
        return False
    return experts is None or strategy in expert_parallel_strategies(factors, plain, mesh)


def _verify_shown(task: Task, sharding: Sharding, shown: dict[str, str], factors_of: Callable[[Node], Factors]) -> None:
    """Check that the layouts which the plan shows are those that would run.

    Data that arrives whole may be shown in the layout in which an operator reads it.
    """
    inputs = list(zip(task.inputs, task.graph.inputs, sharding.held, strict=True))
    layouts = {value: [held] for _, value, held in inputs}
    whole_data = {value for input, value, held in inputs if input.role is Role.DATA and not held.splits}
    for node, strategy in zip(task.graph.nodes, sharding.strategies, strict=True):
        if node.op is not torch.ops.aten.permute.default and not whole_data.isdisjoint(node.operands):
            for operand, layout in zip(node.operands, factors_of(node).operand_layouts(strategy), strict=True):
                if operand in whole_data:
                    layouts[operand].append(layout)
    for input, value, _ in inputs:
        if input.gradient_of is not None:
            continue
        texts = [format_layout(layout, value.shape, sharding.mesh) for layout in layouts[value]]
        for name in (input.name, *input.aliases):
            if name in shown and shown[name] not in texts:
                raise PlanError(
                    f"the saved plan was edited: it shows {name} as {shown[name]}, but its operators are planned for "
                    f"{texts[0]}. To run what it shows, pass mesh=plan.mesh, pins=plan.layouts in place of plan=."
                )


def _fits(layout: Layout, shape: Shape, mesh: Mesh) -> bool:
    """Whether a layout is well formed for this shape and mesh."""
    axes = layout.used_axes
    if len(set(axes)) < len(axes) or not set(axes) <= set(wide_axes(mesh)):
        return False
    return all(_split_fits(split, shape, mesh) for split in layout.splits) and layout.nests(shape)


def _split_fits(split: Split, shape: Shape, mesh: Mesh) -> bool:
    """Whether a split divides an existing dimension into equal blocks, and its ranks together cover a block."""
    return (
        0 <= split.dim < len(shape)
        and 0 < split.outer <= shape[split.dim]
        and shape[split.dim] % split.outer == 0
        and 0 < split.inner <= split.period(shape) <= split.inner * ranks_along(mesh, split.axes)
        and bool(split.axes)
        and _fits_at_all_sizes(split, shape, mesh)
        and list(split.axes) == sorted(split.axes)
    )


def _fits_at_all_sizes(split: Split, shape: Shape, mesh: Mesh) -> bool:
    """A padded split of a variable size must be the even one, which covers the dimension whatever that size is."""
    period = split.period(shape)
    if type(period) is type(split.inner) is int or not split.is_padded(shape, mesh):
        return True
    return split == even_split(split.dim, shape[split.dim], split.axes, mesh, split.outer, cut_of(split, shape).unit)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise PlanError(f"the saved plan is damaged: it does not fit the graph at {what}. Plan again, and save that.")

"""Testing a sharding rule, by playing every rank of a small mesh in one process and comparing with the whole call."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.pipeline import normalise
from shardwise.compiler.rules.factors import Factors, call_key, rule_of
from shardwise.compiler.rules.shard import run_local
from shardwise.compiler.search.cuts import PLAIN, layouts_from
from shardwise.errors import MismatchError, PlanError
from shardwise.ir.builder import Builder, trace
from shardwise.ir.execute import kernel, plain_operators
from shardwise.ir.graph import Graph, Node, TensorType, Value
from shardwise.ir.interpret import interpret
from shardwise.ir.layout.conditions import broken
from shardwise.ir.layout.layout import Layout, Shape
from shardwise.ir.layout.mesh import Mesh, position, rank_groups, ranks_along
from shardwise.ir.layout.sizes import FIXED, Sizes, at
from shardwise.ir.layout.text import format_layout
from shardwise.tensor.shards import Placement, assemble, take_shard
from shardwise.trees import leaves, map_leaves

__all__ = ["check_rule"]

_MESHES = (Mesh(2), Mesh(3), Mesh(2, 2))
_COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def check_rule(op: Callable[..., Any], /, *args: object, mesh: Mesh | int | None = None, **kwargs: object) -> list[str]:
    """Run `op(*args, **kwargs)` in every way that its rule allows, and compare each with the whole call.

    Padding is poisoned, and a linear rule is given partial sums with unequal terms of mixed sign. If `op` is rewritten
    into other operators, or is a function that calls several, then each of those is checked.

    Args:
        op: An operator, or a function of operators that draws no random numbers.
        mesh: The ranks to play. By default 2, then 3, then 2x2, so that most sizes are tried padded and not.

    Returns:
        A description of each strategy that was tried.

    Raises:
        MismatchError: A strategy fails or gives another result. The message names it.
        PlanError: An operator has no rule for this call, or a rule that does not fit it.
    """
    if mesh is None:
        meshes = list(_MESHES)
    else:
        meshes = [mesh if isinstance(mesh, Mesh) else Mesh(mesh)]
    args, kwargs = map_leaves((args, kwargs), Tensor, Tensor.detach)
    graph = _normal_graph(op, args, kwargs)
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    values = dict(zip(graph.inputs, tensors, strict=True)) | graph.constants
    tried: list[str] = []
    seen: set[Hashable] = set()

    def check(node: Node) -> None:
        rule = rule_of(node)
        if rule is None and node.operands:
            raise PlanError(f"{node} has no rule, so it runs whole. Register one with @sw.rule.")
        if node.values and call_key(node) not in seen:
            seen.add(call_key(node))
            for each in meshes:
                tried.extend(_check_node(node, Factors(node, rule), each, values))

    with plain_operators():
        interpret(graph.nodes, values, after=check)
        whole = op(*map_leaves(args, Tensor, Tensor.clone), **map_leaves(kwargs, Tensor, Tensor.clone))
    wanted = [leaf for leaf in leaves(whole) if isinstance(leaf, Tensor)]
    for value, expected in zip(graph.outputs, wanted, strict=True):
        if difference := _difference(values[value], expected, tensors):
            raise MismatchError(f"{op} gives another result once it is traced and rewritten: {difference}")
    return tried


def _normal_graph(op: Callable[..., Any], args: object, kwargs: dict[str, Any]) -> Graph:
    """Trace a call, and rewrite it as the compiler would before the search."""
    args, kwargs = map_leaves((args, kwargs), Tensor, lambda tensor: Value(TensorType.of(tensor)))
    return normalise(trace(op, args, kwargs)[0]).graph


def _check_node(
    node: Node, factors: Factors, mesh: Mesh, values: dict[Value, Tensor], sizes: Sizes = FIXED
) -> Iterator[str]:
    """Run a node under each of its strategies on one mesh, and yield the description of each that is right.

    `values` holds the whole operands and results. `sizes` gives the values of any symbolic sizes.
    """
    operands = [values[operand] for operand in node.operands]
    for strategy in _strategies(factors, mesh):
        name = _describe(node, factors, strategy, mesh)
        try:
            by_rank = _run_ranks(node, factors, strategy, mesh, operands, sizes)
        except Exception as error:
            raise MismatchError(f"{name} raises {type(error).__name__}: {error}") from error
        for index, (value, layout) in enumerate(zip(node.values, factors.result_layouts(strategy), strict=True)):
            layout, whole_type = at((layout, value.type), sizes)
            shards = [results[index] for results in by_rank]
            local = whole_type.reshaped(layout.local_shape(whole_type.shape))
            if (found := TensorType.of(shards[0])) != local:
                raise MismatchError(f"{name} gives {found} on each rank, where the rule promises {local}")
            shards = _all_reduce(shards, mesh, layout.pending, "sum")
            if factors.rule.reduce != "sum":
                shards = _all_reduce(shards, mesh, factors.reduced_axes(index, strategy), factors.rule.reduce)
            for whole in _assemble_replicas(shards, whole_type.shape, layout, mesh):
                if difference := _difference(whole, values[value], operands if strategy.pending else []):
                    raise MismatchError(f"{name} is wrong in result {index}: {difference}")
        yield name


def _strategies(factors: Factors, mesh: Mesh) -> list[Layout]:
    """List the strategies to try, other than the replicated one. Each factor is cut plainly, and as two blocks."""
    cuts = [(factor, PLAIN) for factor in factors.splittable]
    cuts += [(factor, (2, 1)) for factor in factors.splittable if factors.sizes[factor] % 2 == 0]
    may_be_partial = factors.rule.linear and bool(factors.operands)
    return [
        layout for layout in layouts_from(cuts, factors.sizes, mesh, may_be_partial)[1:] if factors.is_valid(layout)
    ]


def _describe(node: Node, factors: Factors, strategy: Layout, mesh: Mesh) -> str:
    """Describe a strategy by the factors that it splits, and by the layouts that it gives the node's tensors."""
    letters = {factor: letter for letter, factor in factors.letters.items()}
    parts = []
    for split in strategy.splits:
        how = "split and padded" if split.is_padded(factors.sizes, mesh) else "split"
        parts.append(f"{letters[split.dim]} {how}")
    if strategy.pending:
        parts.append("partial sums")

    def layouts_text(layouts: list[Layout], shapes: list[Shape]) -> str:
        return " ".join(format_layout(layout, shape, mesh) for layout, shape in zip(layouts, shapes, strict=True))

    before = layouts_text(factors.operand_layouts(strategy), factors.operand_shapes)
    after = layouts_text(factors.result_layouts(strategy), factors.result_shapes)
    return f"{node}, by {factors.rule.equation!r} on {mesh} with {', '.join(parts)} ({before} -> {after})"


def _run_ranks(
    node: Node, factors: Factors, strategy: Layout, mesh: Mesh, operands: list[Tensor], sizes: Sizes
) -> list[list[Tensor]]:
    """Cut the whole operands into each rank's shards, run the node on them, and return each rank's results."""
    generator = torch.Generator().manual_seed(0)
    terms = [_random_terms(operand, ranks_along(mesh, strategy.pending), generator) for operand in operands]
    run = _local_operator(node, factors, strategy, mesh, sizes)
    by_rank = []
    for rank in range(mesh.size):
        wholes = [own[position(mesh, strategy.pending, rank)] for own in terms]
        shards = [
            _poisoned_shard(whole, Placement(mesh, layout), rank)
            for whole, layout in zip(wholes, at(factors.operand_layouts(strategy), sizes), strict=True)
        ]
        returned = run(torch.tensor(rank, device=node.values[0].device), shards)
        by_rank.append([part for part, value in zip(leaves(returned), node.results, strict=True) if value is not None])
    return by_rank


def _local_operator(
    node: Node, factors: Factors, strategy: Layout, mesh: Mesh, sizes: Sizes
) -> Callable[[Tensor, list[Tensor]], Any]:
    """Return the function from a rank and its shards to its results.

    With symbolic sizes it is traced as the compiler would trace it, and that graph is then run at `sizes`.
    """

    def arguments(shards: Sequence[Tensor | Value]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining = iter(shards)
        return node.arguments(lambda _: next(remaining))

    def run_eagerly(rank: Tensor, shards: list[Tensor]) -> Any:
        return run_local(kernel(node.op), factors, strategy, mesh, rank, *arguments(shards))

    if not sizes:
        return run_eagerly

    builder = Builder()
    rank_input = builder.new_input(TensorType((), torch.int64, node.values[0].device))
    layouts = zip(node.operands, factors.operand_layouts(strategy), strict=True)
    inputs = [builder.new_input(value.type.reshaped(layout.local_shape(value.shape))) for value, layout in layouts]
    returned = builder.inline(run_local, node.op, factors, strategy, mesh, rank_input, *arguments(inputs))
    if condition := broken(builder.graph.conditions, sizes):
        raise MismatchError(f"it was traced for {condition.test}")

    def run_traced(rank: Tensor, shards: list[Tensor]) -> Any:
        tensors = dict(zip(builder.graph.inputs, [rank, *shards], strict=True)) | builder.graph.constants
        interpret(builder.graph.nodes, tensors, sizes)
        return map_leaves(returned, Value, tensors.__getitem__)

    return run_traced


def _random_terms(whole: Tensor, count: int, generator: torch.Generator) -> list[Tensor]:
    """Return `count` unequal tensors that add up to `whole`."""
    if whole.dtype == torch.bool:
        return [whole, *[torch.zeros_like(whole)] * (count - 1)]
    shares = [torch.randint(-3, 4, whole.shape, generator=generator, device="cpu") for _ in range(count - 1)]
    terms = [whole.nan_to_num(0, 0, 0) * share.to(whole.device, whole.dtype) for share in shares]
    return [reduce(torch.sub, terms, whole), *terms]


def _poisoned_shard(whole: Tensor, placement: Placement, rank: int) -> Tensor:
    """Return a rank's shard, with padding that shows in the result if it is read.

    That is NaN for floats. Integers may be indices, whose padding is always in range, so they get their own maximum.
    """
    if whole.is_floating_point() or whole.is_complex():
        return take_shard(whole, placement, rank, torch.nan)
    return take_shard(whole, placement, rank, whole.max().item() if whole.numel() else 0)


def _all_reduce(shards: list[Tensor], mesh: Mesh, axes: tuple[int, ...], how: str) -> list[Tensor]:
    """Return what each rank would hold after an all-reduce along `axes`."""
    combined = list(shards)
    for group in rank_groups(mesh, axes):
        total = reduce(_COMBINE[how], [shards[rank] for rank in group])
        for rank in group:
            combined[rank] = total
    return combined


def _assemble_replicas(shards: list[Tensor], shape: Shape, layout: Layout, mesh: Mesh) -> Iterator[Tensor]:
    """Yield the whole tensor once for each group of ranks that holds a full copy, so that every rank is checked."""
    split_axes = tuple(sorted(axis for split in layout.splits for axis in split.axes))
    for group in rank_groups(mesh, split_axes):
        by_rank = {rank: shards[group[position(mesh, split_axes, rank)]] for rank in range(mesh.size)}
        yield assemble(by_rank, shape, Placement(mesh, layout))


def _difference(found: Tensor, expected: Tensor, cancelling: list[Tensor]) -> str:
    """Describe how two tensors differ by more than rounding, or return "" if they do not.

    The tolerance grows with the tensors in `cancelling`, whose large elements may have cancelled in the result.
    """
    rounding = 0.0
    if expected.is_floating_point() or expected.is_complex():
        rounding = torch.finfo(expected.dtype).eps * (8 if expected.itemsize < 4 else 256)
    inexact = [t for t in (expected, *cancelling) if t.numel() and (t.is_floating_point() or t.is_complex())]
    scale = max((float(tensor.abs().nan_to_num(0, 0, 0).max()) for tensor in inexact), default=0.0)
    try:
        torch.testing.assert_close(found, expected, rtol=rounding, atol=rounding * scale, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""

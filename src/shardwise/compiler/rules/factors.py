"""Binding a sharding rule to the shapes of one call.

A rule's letters are its factors. Once they have sizes, they are like the dimensions of one imaginary tensor. A
strategy, which is one way to run the operator on a mesh, is a `Layout` of that tensor. The layouts of the real operands
and results follow from it.
"""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.compiler.rules.pointwise import general_rule
from shardwise.compiler.rules.rule import NODE_RULES, RULES, WHOLE, Rule, whole_rule
from shardwise.errors import PlanError
from shardwise.ir.graph import Node, Value, freeze
from shardwise.ir.layout.conditions import Condition, equated
from shardwise.ir.layout.layout import Layout, Shape, Split
from shardwise.ir.layout.mesh import Axes

Term = tuple[tuple[int, ...], ...]  # For each dimension, its factors from the outermost in.
Strategy = Layout

_DIMENSION = re.compile(r"\(([A-Za-z_]+)\)|([A-Za-z_])")


class SizesMustAgree(Exception):
    """Raised when a rule needs two symbolic sizes to be equal, but the graph writes them differently.

    `equal_sizes.py` catches it, gives the sizes one form, and starts again.
    """

    def __init__(self, conditions: list[Condition]) -> None:
        self.conditions = conditions


class Occurrence(NamedTuple):
    """Where a factor appears in one of a node's tensors."""

    place: int  # The tensor's index among the operands followed by the results.
    dim: int
    outside: int  # The product of the sizes of the factors before it in that dimension.
    inside: int  # And of those after it.


class Factors:
    """A node's rule, bound to the node's shapes. With no rule, every dimension stays whole.

    Factors are numbered in order of appearance. Each `_` is a factor too, which has no letter and cannot be split.

    Attributes:
        sizes: The size of each factor.
        letters: The number of the factor that each letter names. A letter whose dimensions have size 1 is left out.
        terms: The terms of the operands followed by those of the results. `operands` and `results` hold each part.
        splittable: The factors that a strategy may split.
        covering: The operands that have every splittable factor, so that the layout of one determines a strategy.
        occurrences: For each factor, the places where it appears.
        reduced: For each result, the splittable factors that it lacks, and is therefore reduced over.
    """

    def __init__(self, node: Node, rule: Rule | None) -> None:
        self.has_rule = rule is not None
        self.rule = rule or whole_rule(node)
        self.is_view = isinstance(node.op, OpOverload) and schema_of(node.op).is_view
        self.operand_shapes = [value.shape for value in node.operands]
        self.result_shapes = [value.shape for value in node.values]
        # Equal calls share one object, and every layer of a model asks it the same questions.
        self.operand_layouts = cache(self._operand_layouts)
        self.result_layouts = cache(self._result_layouts)
        self.factor_of = cache(self._factor_of)
        try:
            texts = _term_texts(self.rule, node)
            self.terms, self.letters, self.sizes = _number_factors(texts, self.rule, node)
        except ValueError as error:
            raise PlanError(f"the rule {self.rule.equation!r} does not fit {node}: {error}") from None
        count = len(node.operands)
        self.operands, self.results = self.terms[:count], self.terms[count:]

        by_tensor = [[factor for factors in term for factor in factors] for term in self.terms]
        self.splittable = self._find_splittable(node.operands + node.values, by_tensor)
        self.covering = [place for place in range(count) if set(self.splittable) <= set(by_tensor[place])]
        self.occurrences: dict[int, list[Occurrence]] = {factor: [] for factor in range(len(self.sizes))}
        for place, term in enumerate(self.terms):
            for dim, factors in enumerate(term):
                for factor in factors:
                    self.occurrences[factor].append(Occurrence(place, dim, *self._around(factors, factor)))
        self.reduced: list[set[int]] = [
            set() if text == "*" or 0 in value.shape else set(self.splittable) - set(factors)
            for text, value, factors in zip(texts[count:], node.values, by_tensor[count:], strict=True)
        ]

    def layout_of(self, term: Term, strategy: Strategy, partial_axes: Axes = ()) -> Layout:
        """Return the layout that a strategy gives the tensor with this term. It is also a sum over `partial_axes`."""
        splits = []
        for split in strategy.splits:
            for dim, factors in enumerate(term):
                if split.dim in factors:
                    outside, inside = self._around(factors, split.dim)
                    splits.append(Split(dim, outside * split.outer, split.inner * inside, split.axes))
        return Layout.of(splits, strategy.pending + partial_axes)

    def _operand_layouts(self, strategy: Strategy) -> list[Layout]:
        return [self.layout_of(term, strategy) for term in self.operands]

    def _result_layouts(self, strategy: Strategy) -> list[Layout]:
        """A sum over a split factor is left partial. A maximum or minimum is reduced at once, along `reduced_axes`."""
        is_sum = self.rule.reduce == "sum"
        return [
            self.layout_of(term, strategy, self.reduced_axes(index, strategy) if is_sum else ())
            for index, term in enumerate(self.results)
        ]

    def reduced_axes(self, result: int, strategy: Strategy) -> Axes:
        """Return the mesh axes along which the ranks' values of a result must be combined.

        An axis along which rows are sent to experts splits a factor of the result too, and is not among them.
        """
        reduced = self.reduced[result]
        summed = {axis for split in strategy.splits if split.dim in reduced for axis in split.axes}
        kept = {axis for split in strategy.splits if split.dim not in reduced for axis in split.axes}
        return tuple(sorted(summed - kept))

    def is_valid(self, strategy: Strategy) -> bool:
        """Whether splits that fall on the same factor, or on the same dimension of a tensor, nest properly."""
        if len(strategy.splits) < 2:
            return True
        if not strategy.nests(self.sizes):
            return False
        tensors = zip(self.terms, self.operand_shapes + self.result_shapes, strict=True)
        return all(self.layout_of(term, strategy).nests(shape) for term, shape in tensors)

    def strategy_from(self, term: Term, layout: Layout, keep_partial: bool) -> Strategy:
        """Return the strategy that keeps as much as it can of the layout of the operand with this term."""
        strategy = Layout((), layout.pending if keep_partial else ())
        for split in layout.splits:
            found = self.factor_of(term[split.dim], split.outer, split.inner)
            if found is not None:
                extended = strategy.with_split(Split(*found, split.axes))
                if self.is_valid(extended):
                    strategy = extended
        return strategy

    def _factor_of(self, factors: tuple[int, ...], outer: int, unit: int) -> tuple[int, int, int] | None:
        """Find the splittable factor in which a cut falls, among the `factors` of one dimension.

        `outer` and `unit` are as in `DimCut`. Return the factor, and the cut's outer and unit within it.
        """
        for factor in factors:
            outside, inside = self._around(factors, factor)
            if factor in self.splittable and outer % outside == 0 and unit % inside == 0:
                blocks = outer // outside
                if self.sizes[factor] % blocks == 0 and self.sizes[factor] not in (0, blocks):
                    return factor, blocks, unit // inside
        return None

    def _around(self, factors: tuple[int, ...], factor: int) -> tuple[int, int]:
        """Return the products of the sizes outside and inside `factor` in its dimension."""
        at = factors.index(factor)
        return math.prod(self.sizes[f] for f in factors[:at]), math.prod(self.sizes[f] for f in factors[at + 1 :])

    def _find_splittable(self, tensors: list[Value], by_tensor: list[list[int]]) -> list[int]:
        """List the named factors that are longer than 1, and neither in an empty tensor nor twice in one tensor."""
        in_empty: set[int] = set()
        for value, factors in zip(tensors, by_tensor, strict=True):
            if 0 in value.shape:
                in_empty.update(factors)
        return [
            factor
            for factor in self.letters.values()
            if self.sizes[factor] not in (0, 1)
            and factor not in in_empty
            and all(factors.count(factor) < 2 for factors in by_tensor)
        ]


def _term_texts(rule: Rule, node: Node) -> list[str]:
    """Split a rule's equation into one text for each of the node's operands and results."""
    left, arrow, right = rule.equation.replace(" ", "").partition("->")
    # An empty side is the term of one scalar if the node has a tensor there, and otherwise no term at all.
    operands = left.split(",") if left or node.operands else []
    results = right.split(",") if right or node.values else []
    if not arrow or len(operands) != len(node.operands) or len(results) != len(node.values):
        raise ValueError(f"it needs {len(node.operands)} terms before '->' and {len(node.values)} after")
    return operands + results


def _number_factors(texts: list[str], rule: Rule, node: Node) -> tuple[list[Term], dict[str, int], Shape]:
    """Give each factor a number and a size. Return `Factors.terms`, `Factors.letters` and `Factors.sizes`."""
    tensors = node.operands + node.values
    parsed = [_parse(text, value) for text, value in zip(texts, tensors, strict=True)]
    known = dict(rule.sizes)
    for dimensions, value in zip(parsed, tensors, strict=True):
        for names, size in zip(dimensions, value.shape, strict=True):
            if len(names) == 1 and names != WHOLE and known.setdefault(names, size) != size:
                _require_equal(known[names], size, node)
                raise ValueError(f"{names} is both {known[names]} and {size} long")

    numbers: dict[str, int] = {}
    sizes: list[int] = []

    def bind_dimension(names: str, size: int) -> tuple[int, ...]:
        """One factor of the dimension may have no known size yet. It gets what the others leave."""
        unknown = [name for name in names if name not in known]
        product = math.prod(known.get(name, 1) for name in names)
        divisor = product or 1
        fits = not size % divisor if unknown else size == product
        if len(unknown) > 1 or not fits:
            _require_equal(size, size // divisor * product if unknown else product, node)
            raise ValueError(f"({names}) does not make a dimension of {size}; give the factors' sizes")
        factors = []
        for name in names:
            if name in numbers:
                factors.append(numbers[name])
                continue
            factors.append(len(sizes))
            sizes.append(known.get(name, size // divisor))
            if name != WHOLE:
                numbers[name] = factors[-1]
                known[name] = sizes[-1]
        return tuple(factors)

    terms = []
    for text, dimensions, value in zip(texts, parsed, tensors, strict=True):
        # An empty side result, such as flash attention's debug mask, does not make the operator's work empty.
        shape: Sequence[int] = [size or 1 for size in value.shape] if text == "*" else value.shape
        terms.append(tuple(map(bind_dimension, dimensions, shape)))
    return terms, numbers, tuple(sizes)


def _require_equal(first: int, second: int, node: Node) -> None:
    """Raise `SizesMustAgree` if a condition on symbolic sizes can make the two sizes equal."""
    if conditions := equated(first, second, node.source):
        raise SizesMustAgree(conditions)


def _parse(text: str, value: Value) -> list[str]:
    """Split a term's text into the letters of each dimension. A dimension of size 1 is always whole."""
    if text == "*":
        return [WHOLE] * value.ndim
    dims = [compound or single for compound, single in _DIMENSION.findall(text)]
    if len(dims) != value.ndim or _DIMENSION.sub("", text):
        raise ValueError(f"{text!r} does not describe the {value.ndim} dimensions of {value}")
    return [WHOLE if size == 1 else names for names, size in zip(dims, value.shape, strict=True)]


def rule_of(node: Node) -> Rule | None:
    """Return the node's rule, or None if it lacks one. A node with nothing to split does not count as lacking one."""
    name = str(node.op)
    found = _registered_rule(node) if name in RULES else NODE_RULES.get(name, general_rule)(node)
    tensors = node.operands + node.values
    has_nothing_to_split = all(v.numel() in (0, 1) for v in tensors) or all(v.numel() == 0 for v in node.values)
    if found is None and node.values and has_nothing_to_split:
        return whole_rule(node)
    return found


def _registered_rule(node: Node) -> Rule | None:
    """Call a function that `@rule` registered. It may be a user's, so its mistakes are explained."""
    function = RULES[str(node.op)]
    place = f"the rule {getattr(function, '__qualname__', function)}"
    try:
        found = function(*node.args, **node.kwargs)
    except Exception as error:
        raise PlanError(
            f"{place} raised {type(error).__name__} for {node}: {error}. A rule takes the operator's own arguments, "
            "and its tensors have only shape, ndim, dtype, device and numel()."
        ) from error
    if found is not None and not isinstance(found, Rule):
        raise PlanError(f"{place} gave {found!r} for {node}. Return sw.Rule(...), or None to run the call whole.")
    return found


def call_key(node: Node) -> Hashable:
    """Return a key that is equal for nodes that apply one operator to tensors of equal types and equal arguments."""
    return node.op, freeze((node.args, node.kwargs))


def factor_finder() -> Callable[[Node], Factors]:
    """Return a cached function that gives each node's `Factors`, and the same object for equal calls."""
    by_node: dict[Node, Factors] = {}
    by_call: dict[Hashable, Factors] = {}

    def find(node: Node) -> Factors:
        if node not in by_node:
            key = call_key(node)
            if key not in by_call:
                by_call[key] = Factors(node, rule_of(node))
            by_node[node] = by_call[key]
        return by_node[node]

    return find

"""A rule bound to one call's shapes. A strategy is a Layout of its factors; the tensors' layouts follow from it."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from shardwise._torch.tracing import OpOverload, schema_of
from shardwise.compiler.rules.pointwise import general_rule
from shardwise.compiler.rules.rule import NODE_RULES, RULES, WHOLE, Rule, equation
from shardwise.errors import PlanError
from shardwise.ir.graph import Node, Value, freeze
from shardwise.ir.layout.conditions import Condition, equated
from shardwise.ir.layout.layout import Layout, Shape, Split
from shardwise.ir.layout.mesh import Axes

Term = tuple[tuple[int, ...], ...]  # For each dimension, its factors from the outermost in.
Strategy = Layout

_DIMENSION = re.compile(r"\(([A-Za-z_]+)\)|([A-Za-z_])")


class SizesMustAgree(Exception):
    """Two symbolic sizes are one factor, so the graph must give them one form."""

    def __init__(self, conditions: list[Condition]) -> None:
        self.conditions = conditions


class Factors:
    def __init__(self, node: Node, rule: Rule | None) -> None:
        self.has_rule = rule is not None
        self.rule = rule or _whole_rule(node)
        self.is_view = isinstance(node.op, OpOverload) and schema_of(node.op).is_view
        self.operand_shapes = [value.shape for value in node.operands]
        self.result_shapes = [value.shape for value in node.values]
        # Every layer of a model asks the same.
        self.operand_layouts, self.result_layouts = cache(self._operand_layouts), cache(self._result_layouts)
        self.factor_of = cache(self._factor_of)
        try:
            self._bind(node)
        except ValueError as error:
            raise PlanError(f"the rule {self.rule.equation!r} does not fit {node}: {error}") from None

    def layout_of(self, term: Term, strategy: Strategy, pending: Axes = ()) -> Layout:
        splits = []
        for split in strategy.splits:
            for dim, factors in enumerate(term):
                if split.dim in factors:
                    outside, inside = self.around(factors, split.dim)
                    splits.append(Split(dim, outside * split.outer, split.inner * inside, split.axes))
        return Layout.of(splits, strategy.pending + pending)

    def _operand_layouts(self, strategy: Strategy) -> list[Layout]:
        return [self.layout_of(term, strategy) for term in self.operands]

    def _result_layouts(self, strategy: Strategy) -> list[Layout]:
        """Sums stay pending. A maximum or minimum is reduced at once, along `reduced_axes`."""
        is_sum = self.rule.reduce == "sum"
        return [
            self.layout_of(term, strategy, self.reduced_axes(index, strategy) if is_sum else ())
            for index, term in enumerate(self.results)
        ]

    def reduced_axes(self, result: int, strategy: Strategy) -> Axes:
        """Not those along which rows are sent to experts, and which so split a factor of the result too."""
        reduced = self.reduced[result]
        summed, kept = (
            {a for x in strategy.splits if (x.dim in reduced) == side for a in x.axes} for side in (True, False)
        )
        return tuple(sorted(summed - kept))

    def is_valid(self, strategy: Strategy) -> bool:
        terms = zip(self.operands + self.results, self.operand_shapes + self.result_shapes, strict=True)
        return len(strategy.splits) < 2 or (
            strategy.nests(self.sizes) and all(self.layout_of(term, strategy).nests(shape) for term, shape in terms)
        )

    def strategy_from(self, term: Term, layout: Layout, keep_pending: bool) -> Strategy:
        """The strategy that keeps as much as it can of one operand's layout."""
        strategy = Layout((), layout.pending if keep_pending else ())
        for split in layout.splits:
            found = self.factor_of(term[split.dim], split.outer, split.inner)
            if found is not None and self.is_valid(more := strategy.with_split(Split(*found, split.axes))):
                strategy = more
        return strategy

    def _factor_of(self, factors: tuple[int, ...], outer: int, unit: int) -> tuple[int, int, int] | None:
        """The factor that a cut of their dimension falls in, and the cut's outer and unit within that factor."""
        for factor in factors:
            outside, inside = self.around(factors, factor)
            if factor in self.splittable and outer % outside == 0 and unit % inside == 0:
                blocks = outer // outside
                if self.sizes[factor] % blocks == 0 and self.sizes[factor] not in (0, blocks):
                    return factor, blocks, unit // inside
        return None

    def around(self, factors: tuple[int, ...], factor: int) -> tuple[int, int]:
        """The products of the sizes outside and inside `factor` in its dimension."""
        at = factors.index(factor)
        return math.prod(self.sizes[f] for f in factors[:at]), math.prod(self.sizes[f] for f in factors[at + 1 :])

    def _bind(self, node: Node) -> None:
        left, arrow, right = self.rule.equation.replace(" ", "").partition("->")
        sides = [(left, node.operands), (right, node.values)]
        texts = [text for side, values in sides for text in (side.split(",") if side or values else [])]
        values = node.operands + node.values
        if not arrow or len(texts) != len(values) or (left.count(",") + 1 != len(node.operands) and node.operands):
            raise ValueError(f"it needs {len(node.operands)} terms before '->' and {len(node.values)} after")
        terms = [_parse(text, value) for text, value in zip(texts, values, strict=True)]
        known = dict(self.rule.sizes)
        for term, value in zip(terms, values, strict=True):
            for names, size in zip(term, value.shape, strict=True):
                if len(names) == 1 and names != WHOLE and known.setdefault(names, size) != size:
                    _require_equal(known[names], size, node)
                    raise ValueError(f"{names} is both {known[names]} and {size} long")

        self.letters: dict[str, int] = {}
        sizes: list[int] = []

        def bind(names: str, size: int) -> tuple[int, ...]:
            unknown = [name for name in names if name not in known]
            product = math.prod(known.get(name, 1) for name in names)
            if len(unknown) > 1 or (size % (product or 1) if unknown else size != product):
                _require_equal(size, size // (product or 1) * product if unknown else product, node)
                raise ValueError(f"({names}) does not make a dimension of {size}; give the factors' sizes")
            factors = []
            for name in names:
                if name not in self.letters:
                    sizes.append(known.get(name, size // (product or 1)))
                    if name != WHOLE:
                        self.letters[name], known[name] = len(sizes) - 1, sizes[-1]
                factors.append(self.letters.get(name, len(sizes) - 1))
            return tuple(factors)

        # An empty side result, such as flash attention's debug mask, does not make the operator's work empty.
        shapes = [
            [size or 1 for size in v.shape] if text == "*" else v.shape for text, v in zip(texts, values, strict=True)
        ]
        bound = [tuple(map(bind, term, shape)) for term, shape in zip(terms, shapes, strict=True)]
        self.sizes: Shape = tuple(sizes)
        self.operands, self.results = bound[: len(node.operands)], bound[len(node.operands) :]
        flat = [[factor for factors in term for factor in factors] for term in bound]
        in_empty = {
            factor for value, factors in zip(values, flat, strict=True) if 0 in value.shape for factor in factors
        }
        self.splittable = [
            factor
            for factor in self.letters.values()
            if sizes[factor] not in (0, 1)
            and factor not in in_empty
            and all(factors.count(factor) < 2 for factors in flat)
        ]
        self.terms = bound
        # The operands that have every factor: the layout of one says all about a strategy.
        self.covering = [place for place in range(len(self.operands)) if set(self.splittable) <= set(flat[place])]
        self.occurrences: dict[int, list[tuple[int, int, int, int]]] = {factor: [] for factor in range(len(sizes))}
        for place, dims in enumerate(bound):
            for dim, factors in enumerate(dims):
                for factor in factors:
                    self.occurrences[factor].append((place, dim, *self.around(factors, factor)))
        self.reduced = [
            set() if text == "*" or 0 in value.shape else set(self.splittable) - set(factors)
            for text, value, factors in zip(texts, values, flat, strict=True)
        ][len(node.operands) :]


def _require_equal(first: int, second: int, node: Node) -> None:
    if conditions := equated(first, second, node.source):
        raise SizesMustAgree(conditions)


def _parse(text: str, value: Value) -> list[str]:
    if text == "*":
        return [WHOLE] * value.ndim
    dims = [compound or single for compound, single in _DIMENSION.findall(text)]
    if len(dims) != value.ndim or _DIMENSION.sub("", text):
        raise ValueError(f"{text!r} does not describe the {value.ndim} dimensions of {value}")
    return [WHOLE if size == 1 else names for names, size in zip(dims, value.shape, strict=True)]


def rule_of(node: Node) -> Rule | None:
    name = str(node.op)
    found = _registered_rule(node) if name in RULES else NODE_RULES.get(name, general_rule)(node)
    tensors = node.operands + node.values
    has_nothing_to_split = all(v.numel() in (0, 1) for v in tensors) or all(v.numel() == 0 for v in node.values)
    return _whole_rule(node) if found is None and node.values and has_nothing_to_split else found


def _registered_rule(node: Node) -> Rule | None:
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


def _whole_rule(node: Node) -> Rule:
    return Rule(equation(*([WHOLE * value.ndim for value in side] for side in (node.operands, node.values))))


def call_key(node: Node) -> Any:
    """Equal for nodes that differ only in which values they take."""
    return node.op, freeze((node.args, node.kwargs))


def factor_finder() -> Callable[[Node], Factors]:
    """A function that gives each node's Factors, and the same object for equal calls."""
    by_node: dict[Node, Factors] = {}
    by_call: dict[Any, Factors] = {}

    def find(node: Node) -> Factors:
        if node not in by_node:
            key = call_key(node)
            if key not in by_call:
                by_call[key] = Factors(node, rule_of(node))
            by_node[node] = by_call[key]
        return by_node[node]

    return find

"""The `Rule` that says how an operator may be split, and the tables in which rules and rewrites are registered.

An operator either has a rule, or has a rewrite into operators that do, or runs whole on every rank. In a rule's
equation, a term is the text for one tensor, and a factor is one letter.
"""

import string
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from shardwise._torch.tracing import overloads_of, schema_of
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.sizes import planned

LETTERS = string.ascii_letters
WHOLE = "_"  # In a term, a dimension or a part of one that is never split.


@dataclass(frozen=True, eq=False)
class Rule:
    """Which dimensions of an operator's tensors are the same index, written like an einsum: `"mk,kn->mn"`.

    Any factor (letter) can be split over ranks. `_` is a dimension that must stay whole, as is any of size 1.
    `(ab)` is a dimension made of two factors, the outer first. A result that lacks a factor is the sum over it;
    `*` is a result that is the same whatever the split.

    Attributes:
        equation: One term for each tensor argument and each tensor result.
        sizes: The sizes of factors that appear only inside parentheses.
        linear: Whether f(a + a', b + b') = f(a, b) + f(a', b'), so that a partial sum may pass through.
        reduce: How the ranks' results combine over a factor that a result lacks.
        local: `local(shard, *args, **kwargs)` runs on one rank's pieces, if the operator itself cannot.
        flops: The arithmetic of the whole call, if it outweighs reading the tensors.
        fill: What padding is set to before the call, or None if any value there is harmless.
        lookup: Factors that `local` only looks elements up in, so their padding is never read.
    """

    equation: str
    sizes: Mapping[str, int] = field(default_factory=dict)
    linear: bool = False
    reduce: Literal["sum", "max", "min"] = "sum"
    local: Callable[..., Any] | None = None
    flops: float = 0
    fill: float | None = 0
    lookup: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.equation, str):
            raise TypeError(f"a Rule's equation is text such as 'mk,kn->mn', not {self.equation!r}")
        object.__setattr__(self, "flops", planned(self.flops))
        if self.reduce not in ("sum", "max", "min"):
            raise ValueError(f"reduce must be 'sum', 'max' or 'min', not {self.reduce!r}")
        if self.linear not in (True, False) or (self.linear and self.reduce != "sum"):
            raise ValueError("linear is True, for an operator that is linear in all its tensors together, or False")

    @property
    def structure(self) -> str:
        """All of the rule that a plan depends on, as text that is the same in every process."""
        return repr((self.equation, sorted(self.sizes.items()), self.linear, self.reduce, self.flops))


Function = TypeVar("Function", bound=Callable[..., Any])

# By operator name, so that a library's operator can have a rule before that library is imported.
RULES: dict[str, Callable[..., Rule | None]] = {}
NODE_RULES: dict[str, Callable[[Node], Rule | None]] = {}
REWRITES: dict[str, Callable[..., Any]] = {}
RANDOM_REWRITES: dict[str, Callable[..., Any]] = {}


_registered: list[Callable[..., Any]] = []


def rules_version() -> int:
    """Return a number that grows with each registration, so that a rule corrected in a running process takes effect."""
    return len(_registered)


def _registers(table: dict[str, Any], ops: tuple[Any, ...]) -> Callable[[Function], Function]:
    """Make a decorator that enters a function in `table` for each of `ops`: an operator, an overload, or a name."""
    names = []
    for op in ops:
        names += [op] if isinstance(op, str) else [str(overload) for overload in overloads_of(op)]

    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, function))
        _registered.append(function)
        return function

    return register


def rule(*ops: object) -> Callable[[Function], Function]:
    """Register a function that takes an operator's arguments and gives its Rule, or None to run that call whole.

    Tensor arguments have only `shape`, `ndim`, `dtype`, `device` and `numel()`.
    """
    return _registers(RULES, ops)


def node_rule(*ops: object) -> Callable[[Function], Function]:
    """Register a function that takes a graph's node and gives its Rule. It can serve operators of many signatures."""
    return _registers(NODE_RULES, ops)


def rewrite(*ops: object) -> Callable[[Function], Function]:
    """Register a function that computes an operator with simpler ones. It is traced in the operator's place.

    It may call the operator itself, which is then not rewritten again, or return NotImplemented to leave a call alone.
    """
    return _registers(REWRITES, ops)


def random_rewrite(*ops: object) -> Callable[[Function], Function]:
    """Register a rewrite of a random operator. The function takes a seed before the operator's arguments."""
    return _registers(RANDOM_REWRITES, ops)


def named_arguments(node: Node) -> dict[str, Any]:
    """Return a call's arguments by their names in the schema: the given ones in order, then the defaults."""
    parameters = schema_of(node.op).parameters
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | node.kwargs
    return given | {parameter.name: parameter.default for parameter in parameters if parameter.name not in given}


def equation(operands: list[str], results: list[str]) -> str:
    """Join the terms of the operands and of the results into an equation."""
    return f"{','.join(operands)}->{','.join(results)}"


def letters(count: int) -> str:
    """Return a term that gives each of `count` dimensions a factor of its own."""
    return LETTERS[:count]


def equation_for(node: Node, term_of: Callable[[Value], str]) -> str:
    """Write the equation in which each of a node's operands and results has the term `term_of(tensor)`."""
    return equation([term_of(value) for value in node.operands], [term_of(value) for value in node.values])


def whole_rule(node: Node, flops: float = 0) -> Rule:
    """Return the rule by which a node runs whole on every rank."""
    return Rule(equation_for(node, lambda value: WHOLE * value.ndim), flops=flops)


def replace_at(term: str, dims: int | Iterable[int], new: str) -> str:
    """Put `new` in place of the letters at `dims`, in a term that has one letter for each dimension."""
    if not term:
        return term
    chosen = {dim % len(term) for dim in ([dims] if isinstance(dims, int) else dims)}
    return "".join(new if dim in chosen else letter for dim, letter in enumerate(term))


def aligned(term: str, ndim: int) -> str:
    """Return the end of `term` that a tensor of `ndim` dimensions broadcasts against."""
    return term[len(term) - ndim :]

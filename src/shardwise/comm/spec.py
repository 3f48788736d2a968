"""Specs: strings that say which collective to run, among which ranks.

A spec is a `Spec` written as JSON. It is a string so that it can be an argument of an operator in a graph, and graphs
that contain specs are stored in packages.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "permute")
REDUCING_KINDS = ("all_reduce", "reduce_scatter", "reduce")
OPS = ("sum", "max", "min")

_TRANSPOSES = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "broadcast": "reduce",
    "reduce": "broadcast",
}
_GRADIENT = " (gradient)"


@dataclass(frozen=True)
class Spec:
    """A collective without its tensors. `collective_spec` explains the fields."""

    kind: str
    groups: tuple[tuple[int, ...], ...]
    op: str
    source: str
    src: int
    pairs: tuple[tuple[int, int], ...]
    name: str

    @property
    def group_size(self) -> int:
        return len(self.groups[0])

    @property
    def is_internal(self) -> bool:
        """Whether shardwise makes this call for its own purposes. The names of such calls start with "the"."""
        return self.name.startswith("the ")

    def text(self) -> str:
        """Return the string that `parse_spec` reads."""
        return json.dumps(list(vars(self).values()), separators=(",", ":"))

    def result_shape(self, shape: Sequence[int], splits: Sequence[int] = ()) -> tuple[int, ...]:
        """Return the shape of the result for an input of this shape. Sizes may be symbolic."""
        n = self.group_size
        if len(splits):
            return (sum(splits[n:]), *shape[1:])
        if self.kind == "all_gather":
            return (n, *shape)
        if self.kind in ("reduce_scatter", "all_to_all") and (not len(shape) or shape[0] != n):
            raise ValueError(f"{self.kind} among {n} ranks needs a first dimension of {n}, not shape {list(shape)}")
        return tuple(shape[1:] if self.kind == "reduce_scatter" else shape)


def collective_spec(
    kind: str,
    groups: tuple[tuple[int, ...], ...],
    *,
    op: str = "sum",
    source: str = "",
    src: int = 0,
    pairs: Sequence[tuple[int, int]] = (),
    name: str = "",
) -> str:
    """Return the spec of a collective, for `ops.start` and `ops.wait`. This needs no job.

    Args:
        groups: Groups of equal size that each run the collective. A rank takes part in the one that holds it.
        source: The user's line, for messages. The ranks need not agree on it.
        src: The root of a broadcast or reduce, as a position within each group.
        pairs: The (from, to) of a permute, as positions within each group.
        name: What the user called, or what shardwise needs the call for. The ranks must agree on it.
    """
    if kind not in KINDS:
        raise ValueError(f"unknown collective {kind!r}; use one of {', '.join(KINDS)}")
    if op not in OPS:
        raise ValueError(f"unknown reduction {op!r}; use one of {', '.join(OPS)}")
    groups = tuple(tuple(map(int, group)) for group in groups)
    ranks = [rank for group in groups for rank in group]
    if not ranks or min(ranks) < 0 or len(set(ranks)) < len(ranks) or len(set(map(len, groups))) > 1:
        raise ValueError(f"groups must be equal in size and share no rank, but are {groups}")
    n = len(groups[0])
    if not 0 <= src < n:
        raise ValueError(f"src is {src}, but the group's ranks are 0 to {n - 1}")
    ordered = tuple(sorted((int(sender), int(receiver)) for sender, receiver in pairs))
    for ends in zip(*ordered, strict=True):
        if len(set(ends)) < len(ends) or not all(0 <= end < n for end in ends):
            raise ValueError(
                f"pairs must name ranks 0 to {n - 1}, each at most once as sender and once as receiver, "
                f"but are {list(pairs)}"
            )
    return Spec(kind, groups, op, source, int(src), ordered, name).text()


@lru_cache(maxsize=4096)
def parse_spec(text: str) -> Spec:
    kind, groups, op, source, src, pairs, name = json.loads(text)
    return Spec(kind, tuple(map(tuple, groups)), op, source, src, tuple(map(tuple, pairs)), name)


@lru_cache(maxsize=4096)
def transposed_spec(text: str, calls_since: int = 0) -> str:
    """Return the spec of the collective that carries this one's gradient.

    Its name differs, so it never pairs with a forward call on another rank. The name also says how many calls the group
    has made since this one, so it never pairs with the gradient of another call of the same shape either.
    """
    spec = parse_spec(text)
    assert spec.op == "sum", "only sums are linear"
    pairs = tuple(sorted((receiver, sender) for sender, receiver in spec.pairs))
    name = spec.name + _GRADIENT + which_call(calls_since)
    return replace(spec, kind=_TRANSPOSES.get(spec.kind, spec.kind), pairs=pairs, name=name).text()


def which_call(calls_since: int) -> str:
    """Return the suffix for the name of a gradient's collective that says which forward call it belongs to.

    It counts back from the latest call, and not on from the first, so that each step of a loop reuses the same specs.
    """
    return f" [of the last call but {calls_since}]" if calls_since else ""

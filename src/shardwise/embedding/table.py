"""`Table`, the user's description of one embedding table."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

from torch import Tensor

SHARDINGS = ("table", "row", "column", "replicate")


@dataclass(frozen=True)
class Table:
    """Describes an embedding table that has `rows` vectors of `dim` numbers each. It holds no weights.

    Args:
        pooling: Whether a bag gives the "sum" or the "mean" of its vectors.
        sharding: "table" (whole, on one rank), "row", "column", "replicate", or None to let the planner choose.
        features: The keys of a batch that look this table up. By default, the table's own name.
        ids_per_bag: The mean number of ids in a bag. Only the planner reads it.
        ranks: The ranks that hold the table. By default the planner chooses, but a table that you ask to have split by
            "row" or "column" goes on all ranks.
        init: A function that fills a block of whole rows in place. By default, `torch.nn.init.normal_`.
    """

    rows: int
    dim: int
    pooling: str = "sum"
    sharding: str | None = None
    _: KW_ONLY
    features: Sequence[str] | None = None
    ids_per_bag: float = 1.0
    ranks: Sequence[int] | None = None
    init: Callable[[Tensor], Any] | None = None

    def __post_init__(self) -> None:
        for name in ("rows", "dim"):
            size = getattr(self, name)
            if not isinstance(size, Integral) or size < 1:
                raise ValueError(f"a table's {name} must be a whole number above zero, not {size!r}")
            object.__setattr__(self, name, int(size))
        if self.pooling not in ("sum", "mean"):
            raise ValueError(
                f"pooling must be 'sum' or 'mean', not {self.pooling!r}. For vectors that are not pooled, give the "
                "table to sw.embedding.EmbeddingSequences."
            )
        if self.sharding not in (*SHARDINGS, None):
            raise ValueError(f"sharding must be {', '.join(map(repr, SHARDINGS))} or None, not {self.sharding!r}")
        if not (isinstance(self.ids_per_bag, Real) and 0 < float(self.ids_per_bag) < math.inf):
            raise ValueError(f"ids_per_bag must be a number above zero, not {self.ids_per_bag!r}")
        if not (self.init is None or callable(self.init)):
            raise TypeError(f"init must be a function that fills a tensor in place, not {self.init!r}")
        if self.features is not None:
            features = (self.features,) if isinstance(self.features, str) else tuple(self.features)
            if not features or len(set(features)) < len(features) or not all(isinstance(f, str) for f in features):
                raise ValueError(f"features must be one or more different names, not {self.features!r}")
            object.__setattr__(self, "features", features)
        if self.ranks is not None:
            object.__setattr__(self, "ranks", self._checked_ranks(self.ranks))

    def _checked_ranks(self, given: Any) -> tuple[int, ...]:
        if self.sharding not in ("table", "row", "column"):
            raise ValueError("ranks= says where a table goes, so it needs sharding='table', 'row' or 'column'")
        ranks: list[Any] = [given] if isinstance(given, Integral) else list(given)
        if not ranks or len(set(ranks)) < len(ranks) or not all(isinstance(r, Integral) and int(r) >= 0 for r in ranks):
            raise ValueError(f"ranks must be one or more different ranks of the job, not {given!r}")
        if self.sharding == "table" and len(ranks) > 1:
            raise ValueError(f"sharding='table' keeps a table whole on one rank, but ranks is {given!r}")
        return tuple(sorted(map(int, ranks)))


def checked_tables(tables: Mapping[str, Table]) -> dict[str, Table]:
    """Check the user's `tables` argument, and return it as a new dict."""
    if not (isinstance(tables, Mapping) and tables and all(isinstance(t, Table) for t in tables.values())):
        raise TypeError('pass one or more tables by name, as in {"user": sw.embedding.Table(1000, 16)}')
    for name in tables:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"a table's name must be text with no dot in it, as a module's is, not {name!r}")
    return dict(tables)

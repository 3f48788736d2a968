"""Saying why a function was traced again."""

import warnings
from collections.abc import Hashable

from shardwise.frontend.guards.observed import Guard
from shardwise.frontend.guards.signature import Signature, guard_text
from shardwise.frontend.scalars.branch_hints import Path
from shardwise.frontend.stats import Stats
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.layout.conditions import Condition, broken, replaced
from shardwise.ir.layout.sizes import Atom, Size, Symbol
from shardwise.source import levels_to_the_caller, reason_in

WARN_AT_TRACES = 8
_MOST_CAUSES = 4
_LONGEST_VALUE = 48
_LONGEST_ERROR = 400


class Reasons:
    def __init__(self, stats: Stats, warns: bool) -> None:
        self._warns = warns
        self._stats, self._fixed, self._traces = stats, "", 0
        self._last_guards: dict[str, Hashable] = {}
        self._last_path: Path = ()

    def note_fixed(self, what: str, error: Exception) -> None:
        """Record that `what` cannot be variables, because of the error. Later reasons mention it."""
        text = reason_in(str(error))[:_LONGEST_ERROR]
        self._fixed = f"; its {what} cannot be variables, because then {text}"

    def note_trace(self, signature: Signature, trace: Trace, latest: Trace | None, guard: Guard | None) -> None:
        """`latest` is the last trace with the same key, and `guard` the one of its own that broke."""
        stats = self._stats
        stats.traces += 1
        self._traces += 1
        if self._traces == 1 and stats.traces > 1:  # Functions may share their counts, as those of `generate` do.
            stats.reasons.append(f"the first call of {trace.name}, or a change in the sharding rules")
        elif stats.traces > 1:
            condition = latest and broken(latest.graph.conditions, signature.sizes)
            causes = [guard.name] if guard else [condition_text(condition, signature)] if condition else []
            causes = causes or self._changes(signature, trace)
            more = f" and {len(causes) - _MOST_CAUSES} more" * (len(causes) > _MOST_CAUSES)
            stats.reasons.append(f"a change in {', '.join(causes[:_MOST_CAUSES])}{more}{self._fixed}")
        self._last_guards, self._last_path = dict(signature.guards), trace.captured.arithmetic.path
        if self._traces == WARN_AT_TRACES and self._warns:
            warnings.warn(
                f"sw.compile has traced {trace.name} {self._traces} times, most recently because of "
                f"{stats.reasons[-1]}. Use a number or a size that changes only in arithmetic and as an argument of "
                "tensors' operators, or pad batches to a few shapes.",
                stacklevel=levels_to_the_caller(),
            )

    def _changes(self, signature: Signature, trace: Trace) -> list[str]:
        before, now = self._last_guards, dict(signature.guards)
        names = [name for name in now | before if before.get(name, self) != now.get(name, self)]
        if (outline := trace.captured.outline) is not None:
            unread = outline.unread_guards()
            names = [name for name in names if name not in unread] or names
        changed = [_change(name, before, now) for name in names]
        path = trace.captured.arithmetic.path
        if not changed and path != self._last_path:
            forks = (
                [new for new, old in zip(path, self._last_path, strict=False) if new != old] or path or self._last_path
            )
            return [f"the way that the step goes at {forks[0].line}"]
        return changed or trace.captured.arithmetic.guarded_inputs() or ["what another thread shares with it"]


def condition_text(condition: Condition, signature: Signature) -> str:
    """With each symbol as the user would write it."""
    names: dict[object, str] = {symbol: name for name, symbol in signature.positions.items()}
    for name, (shape, strides) in signature.patterns.items():
        names |= {size: f"{name}.shape[{dim}]" for dim, size in enumerate(shape)}
        names |= {stride: f"{name}.stride({dim})" for dim, stride in strides}
    symbols = condition.test.symbols
    named: dict[Atom, Size] = {s: Size.of(Symbol(names.get(s.name, s.name), s.seen, s.seen)) for s in symbols}
    function, sides = condition.relation
    texts = [str(replaced(side, named)) for side in sides]
    test = f" {function} ".join(texts) if function not in ("either", "both") else str(replaced(condition.test, named))
    changed = " or ".join(map(str, named.values()))
    return f"{changed}, since {condition.source or 'the step'} was traced for {test}"


def _change(name: str, *guards: dict[str, Hashable]) -> str:
    old, new = (guard_text(values[name]) if name in values else "nothing" for values in guards)
    return f"{name} (from {old} to {new})" if old != new and max(len(old), len(new)) <= _LONGEST_VALUE else name

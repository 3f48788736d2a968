"""Explaining why a function was traced again, for `sw.stats(step).reasons` and for the warning about many traces."""

import warnings
from collections.abc import Hashable

from shardwise.frontend.guards.observed import Guard
from shardwise.frontend.guards.signature import Signature, guard_text
from shardwise.frontend.scalars.branch_hints import Path
from shardwise.frontend.stats import Stats
from shardwise.frontend.trace.trace import Trace
from shardwise.ir.layout.conditions import Condition, broken, replaced
from shardwise.ir.layout.sizes import Atom, Size, Symbol
from shardwise.source import reason_in, user_stacklevel

WARN_AT_TRACES = 8
# Limits on one reason: how many causes it lists, and how many characters it quotes of a value or an error.
_MOST_CAUSES = 4
_LONGEST_VALUE = 48
_LONGEST_ERROR = 400
_ABSENT = object()


class RetraceReasons:
    """Counts one function's traces in `stats`, and adds a reason for each after the first."""

    def __init__(self, stats: Stats, warns: bool) -> None:
        self._stats = stats
        self._warns = warns
        self._traces = 0  # Of this function. Several may share their `stats`, as those of `generate` do.
        self._why_fixed = ""
        self._last_guards: dict[str, Hashable] = {}
        self._last_path: Path = ()

    def note_fixed(self, what: str, error: Exception) -> None:
        """Record that `what` cannot be variables, because of the error. Later reasons mention it."""
        text = reason_in(str(error))[:_LONGEST_ERROR]
        self._why_fixed = f"; its {what} cannot be variables, because then {text}"

    def note_trace(self, signature: Signature, trace: Trace, previous: Trace | None, guard: Guard | None) -> None:
        """Record a new trace. `previous` is the last one with the same key, and `guard` is its guard that broke."""
        stats = self._stats
        stats.traces += 1
        self._traces += 1
        if self._traces == 1 and stats.traces > 1:
            stats.reasons.append(f"the first call of {trace.name}, or a change in the sharding rules")
        elif stats.traces > 1:
            causes = self._causes(signature, trace, previous, guard)
            listed = ", ".join(causes[:_MOST_CAUSES])
            if len(causes) > _MOST_CAUSES:
                listed += f" and {len(causes) - _MOST_CAUSES} more"
            stats.reasons.append(f"a change in {listed}{self._why_fixed}")
        self._last_guards = dict(signature.guards)
        self._last_path = trace.captured.scalar_program.path
        if self._traces == WARN_AT_TRACES and self._warns:
            warnings.warn(
                f"sw.compile has traced {trace.name} {self._traces} times, most recently because of "
                f"{stats.reasons[-1]}. If a number or a size changes between calls, use it only in arithmetic and as "
                "an argument of tensors' operators, or pad batches to a few shapes.",
                stacklevel=user_stacklevel(),
            )

    def _causes(self, signature: Signature, trace: Trace, previous: Trace | None, guard: Guard | None) -> list[str]:
        """Name what has changed, trying the most specific explanations first."""
        if guard is not None:
            return [guard.name]
        if previous is not None and (condition := broken(previous.graph.conditions, signature.sizes)):
            return [condition_text(condition, signature)]
        if changes := self._changes_in_signature(signature, trace):
            return changes
        path = trace.captured.scalar_program.path
        if path != self._last_path:
            different = [new for new, old in zip(path, self._last_path, strict=False) if new != old]
            fork = (different or path or self._last_path)[0]
            return [f"the way that the step goes at {fork.line}"]
        return trace.captured.scalar_program.guarded_inputs() or ["something that another thread shares with the step"]

    def _changes_in_signature(self, signature: Signature, trace: Trace) -> list[str]:
        """Describe the guards that differ from the last trace's. Unread attributes count only if nothing else does."""
        before, now = self._last_guards, dict(signature.guards)
        names = [name for name in now | before if before.get(name, _ABSENT) != now.get(name, _ABSENT)]
        if trace.captured.outline is not None:
            unread = trace.captured.outline.unread_guards()
            names = [name for name in names if name not in unread] or names
        return [_describe_change(name, before, now) for name in names]


def condition_text(condition: Condition, signature: Signature) -> str:
    """Describe a broken condition on sizes, with each symbol as the user would write it, such as `x.shape[0]`."""
    names: dict[object, str] = {symbol: name for name, symbol in signature.positions.items()}
    for name, (shape, strides) in signature.patterns.items():
        names |= {size: f"{name}.shape[{dim}]" for dim, size in enumerate(shape)}
        names |= {stride: f"{name}.stride({dim})" for dim, stride in strides}
    named: dict[Atom, Size] = {}
    for symbol in condition.test.symbols:
        named[symbol] = Size.of(Symbol(names.get(symbol.name, symbol.name), symbol.seen, symbol.seen))
    function, sides = condition.relation
    if function in ("either", "both"):
        test = str(replaced(condition.test, named))
    else:
        test = f" {function} ".join(str(replaced(side, named)) for side in sides)
    changed = " or ".join(map(str, named.values()))
    return f"{changed}, since {condition.source or 'the step'} was traced for {test}"


def _describe_change(name: str, before: dict[str, Hashable], now: dict[str, Hashable]) -> str:
    """Return a guard's name, with its old and new values if they are short and read differently."""
    old = guard_text(before[name]) if name in before else "nothing"
    new = guard_text(now[name]) if name in now else "nothing"
    if old != new and max(len(old), len(new)) <= _LONGEST_VALUE:
        return f"{name} (from {old} to {new})"
    return name

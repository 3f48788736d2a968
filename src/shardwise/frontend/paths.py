"""Predicting which way the next call of a step will branch, from the earlier calls.

A *path* is the sequence of outcomes of a step's branches on data-dependent scalars (`scalars/branch_hints.py`). Each
path has its own trace, and a call must guess one before it runs. All ranks have the same history, so they guess alike.
"""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from shardwise.errors import TraceError
from shardwise.frontend.scalars.branch_hints import BranchHints, KnownValues, Path, WrongGuess
from shardwise.frontend.scalars.program import UNKNOWN
from shardwise.frontend.trace.captured import Captured
from shardwise.source import capture_error_message

MOST_PATHS = 64  # How many paths are remembered.
MOST_GUESSES = 32  # One call gives up after this many wrong guesses.
_LONGEST_PERIOD = 16  # Of a repeating sequence of paths that is recognised.
# A step also gives up if this many of its recent calls took a path that was new.
_TOO_MANY_NEW = 30
_RECENT_CALLS = 32


class PathHistory:
    """The paths that one function's calls have taken, ranked by how likely the next call is to take each."""

    def __init__(self) -> None:
        self.likely: list[Path] = []  # The likeliest comes first.
        self._ids: dict[Path, int] = {}  # Of the paths that were guessed or taken. The latest used comes last.
        self._next_id = 0
        self._ever_taken = set[int]()
        # These three have an item for each recent call.
        self._taken = deque[int](maxlen=8 * _LONGEST_PERIOD)
        self._were_new = deque[bool](maxlen=_RECENT_CALLS)
        self._were_wrong = deque[bool](maxlen=_RECENT_CALLS)

    @property
    def was_wrong(self) -> bool:
        """Whether any recent call began with a wrong guess."""
        return any(self._were_wrong)

    def was_taken(self, path: Path) -> bool:
        """Whether a call has really taken this path, and not only guessed it."""
        return self._ids.get(path) in self._ever_taken

    def fits(self, captured: Captured, numbers: list[Any], known: KnownValues) -> bool:
        """Whether a new trace of this call would take the same path as `captured` did."""
        path = captured.scalar_program.path
        if not known and (not path or [path] == self.likely[:1]):
            return True
        outcomes = captured.scalar_program.outcomes(numbers, known)
        if outcomes is None:
            return False
        hints = BranchHints(known, self.likely)
        for place, decision in enumerate(path):
            if outcomes[place] is not UNKNOWN:
                continue
            expected = hints.expected(path[:place], decision.line)
            if expected is None:
                if place not in captured.default_guesses:  # A new trace would guess this branch from default values.
                    return False
            elif expected != decision:
                return False
        return True

    def note_guess(self, path: Path) -> None:
        """Record a path that the ranks have agreed to try."""
        if path and path not in self._ids:
            self._ids[path] = self._next_id
            self._next_id += 1
            self.likely.append(path)

    def refusal_after(self, wrong: WrongGuess, guesses: int) -> TraceError | None:
        """Return the error to give up with, if it is time for that, after this many wrong `guesses` in one call."""
        if guesses >= MOST_GUESSES:
            evidence = f"{guesses} guesses of how one call would branch were wrong"
        elif sum(self._were_new) >= _TOO_MANY_NEW:
            evidence = f"it branched in a new way in {_TOO_MANY_NEW} of its last {_RECENT_CALLS} calls"
        else:
            return None
        reason = (
            f"its branches multiply without end: {evidence}, and each way needs its own trace and compilation. A "
            "tensor's value decides a branch, a loop or a size here. Use torch.where or a mask, or do this part "
            "outside the step."
        )
        return TraceError(capture_error_message(reason, [wrong.line]))

    def note_taken(self, path: Path, was_wrong: bool) -> None:
        """Record the path that a call took in the end, and whether it guessed another first. Then rank all anew."""
        path_id = self._ids.pop(path)
        self._ids[path] = path_id  # This moves it to the end.
        self._were_new.append(path_id not in self._ever_taken)
        self._were_wrong.append(was_wrong)
        self._ever_taken.add(path_id)
        self._taken.append(path_id)
        if len(self._ids) > 1:
            while len(self._ids) > MOST_PATHS:
                oldest = next(iter(self._ids))
                self._ever_taken.discard(self._ids.pop(oldest))
            # First comes the path that continues a repeating sequence, then the commonest, then the latest.
            predicted, counts = _predict_next(list(self._taken)), Counter(self._taken)
            ranked = sorted(self._ids.items(), key=lambda entry: (entry[1] == predicted, counts[entry[1]]))
            self.likely = [path for path, _ in reversed(ranked)]


def _predict_next(taken: Sequence[int]) -> int | None:
    """Continue the sequence by the period that has held for longest, if that is long enough not to be chance."""
    best, longest = None, 0
    for period in range(1, min(_LONGEST_PERIOD, len(taken) // 2) + 1):
        held = 0
        while held + period < len(taken) and taken[-1 - held] == taken[-1 - held - period]:
            held += 1
        if held >= max(period, 3) and held > longest:
            best, longest = taken[-period], held
    return best
